"""A maths function's rare side is written once for a tile, however many rows that has."""

import numpy as np
import pytest

import jitgrad as jg


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_each_row_gets_its_own_large_arguments(name, dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(37, 3, 1)) * 10.0 ** rng.integers(0, 18, (37, 3, 1))).astype(dtype)
    scales = np.array([1, 2, 4, 8, 16], dtype)
    found = jg.jit(lambda x, scales: getattr(jg, name)(x * scales))(jg.asarray(x), jg.asarray(scales))
    np.testing.assert_allclose(found.numpy(), getattr(np, name)(x * scales), rtol=4 * np.finfo(dtype).eps)


@pytest.mark.cpu_only
def test_the_rare_side_is_not_repeated():
    def words(shape, scales):
        code = jg.inspect_ir(lambda x, y: jg.sin(x * y), jg.ones(shape), jg.ones(scales), level="llvm")
        return str(code).count(" mul <") + str(code).count(" mul i32")

    assert 0 < words((64, 3, 1), (5,)) <= 2 * words((16,), (16,))
