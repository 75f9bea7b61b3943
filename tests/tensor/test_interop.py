"""Tensors in other libraries: NumPy, einops, and scikit-learn through the Array API."""

import inspect
import os
import subprocess
import sys

import einops
import einops.array_api
import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, dtypes
from tests.tensor.helpers import assert_close, values

SCALING = """
import numpy as np, sklearn, jitgrad as jg
from sklearn.preprocessing import StandardScaler

x = np.random.default_rng(0).normal(5, 3, (40, 4))
x[:, 2], x[3, 0] = 7, np.nan
expected = StandardScaler().fit_transform(x)
with sklearn.config_context(array_api_dispatch=True):
    scaler = StandardScaler()
    scaled = scaler.fit_transform(jg.asarray(x))
    restored = scaler.inverse_transform(scaled)
assert isinstance(scaled, jg.Tensor) and isinstance(scaler.mean_, jg.Tensor)
np.testing.assert_allclose(scaled.numpy(), expected, atol=1e-12)
np.testing.assert_allclose(restored.numpy(), x, atol=1e-12)
"""


@pytest.mark.parametrize("library", [einops, einops.array_api])
@pytest.mark.parametrize(
    "use",
    [
        lambda library, x: library.rearrange(x, "a (b c) d -> (d c) a b", c=2),
        lambda library, x: library.rearrange([x, x], "n a b c -> a (n b) c"),
        lambda library, x: library.reduce(x, "a (b c) d -> b a", "mean", c=3),
        lambda library, x: library.repeat(x, "a b c -> a n b (c m)", n=2, m=3),
        lambda library, x: library.unpack(*library.pack([x, x[:, 0]], "a * c"), "a * c")[1],
        lambda library, x: einops.einsum(x, x, "a i c, a j c -> i j"),
    ],
)
def test_einops(library, use):
    x = values(2, 6, 3)
    assert_close(jg.jit(lambda t: use(library, t))(x), use(einops, x))


def test_scikit_learn():
    """In a process of its own, since SciPy reads its variable once."""
    subprocess.run([sys.executable, "-c", SCALING], env={**os.environ, "SCIPY_ARRAY_API": "1"}, check=True)


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_numpy_takes_a_dtype(dtype):
    assert np.zeros(2, dtype).dtype == Tensor([0, 1], dtype).numpy().dtype


@pytest.mark.cpu_only
@pytest.mark.cpu_only
def test_repr_shows_a_shape_that_the_values_hide():
    assert repr(jg.zeros((0, 3))) == "Tensor([], shape=(0, 3), dtype=float32)"
    assert repr(jg.arange(2000)).endswith("..., 1997, 1998, 1999], shape=(2000,), dtype=int64)")


def test_the_standards_keywords():
    x = jg.ones(2)
    assert jg.astype(x, jg.float32, copy=False, device=x.device) is x is not jg.astype(x, jg.float32)
    with pytest.raises(ValueError, match="not 2031"):
        x.__array_namespace__(api_version="2031.12")
    assert list(inspect.signature(jg.zeros).parameters) == ["shape", "dtype", "device", "requires_grad"]
