import numpy as np
import pytest

from jitgrad import ops
from tests.ops.harness import assert_like_numpy, assert_same, normal, run

X = normal(3, 1, 4)
SPOILED = np.array([[1, np.nan, 3, np.nan], [2, 5, 5, -np.inf], [0, 0, 0, 0]])
WHOLE = [np.int8([[-128, 127, 127], [3, -128, -128]]), np.uint8([[0, 255, 255], [3, 0, 0]]), normal(2, 3) > 0]


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "any", "all", "count_nonzero", "mean", "var", "std"])
def test_reductions(name):
    for axis in (None, 0, 1, (-1, 0), ()):
        for keepdims in (False, True):
            assert_like_numpy(name, X, axis=axis, keepdims=keepdims)
    assert_like_numpy(name, SPOILED, axis=1)
    assert_like_numpy(name, np.array(2.0))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "cumulative_sum"])
def test_integers_and_bools(name):
    for x in WHOLE:
        assert_like_numpy(name, x, axis=1)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_places_of_extremes(name):
    for axis in (None, 0, -1):
        assert_like_numpy(name, SPOILED, axis=axis)
        assert_like_numpy(name, X.astype(np.float16), axis=axis, keepdims=True)


@pytest.mark.parametrize("name", ["sum", "prod", "any", "all"])
def test_an_empty_axis_gives_the_identity(name):
    assert_like_numpy(name, normal(0, 2), axis=0)


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
def test_cumulative(name):
    assert_like_numpy(name, X, axis=-1, include_initial=True)
    assert_like_numpy(name, normal(5))
    assert_like_numpy(name, normal(0), include_initial=True)
    assert_like_numpy(name, WHOLE[0], axis=0, dtype=np.int8)


def test_dtypes():
    assert_like_numpy("sum", WHOLE[0], dtype=np.int8)
    assert_like_numpy("sum", WHOLE[2], dtype=np.bool_)
    assert_same(run(ops.mean, WHOLE[1]), np.float32(85.5))


def test_halves_accumulate_in_float32():
    x = np.full(5000, 100, np.float16)
    assert_same(run(ops.mean, x), np.float16(100))
    assert_same(run(ops.cumulative_sum, x / 100)[-1], np.float16(5000))
    assert_same(run(ops.std, np.float16([-1000, 1000])), np.float16(1000))


def test_variance_far_from_zero():
    assert_same(run(ops.var, np.float32([1e6 - 1, 1e6, 1e6 + 1]), correction=1), np.float32(1))
    assert np.isnan(run(ops.var, normal(1), correction=2))


def test_logsumexp():
    x = np.array([[-np.inf, -np.inf], [1000, 1000], [np.inf, 0], [np.nan, 0], [-1, 2]])
    with np.errstate(invalid="ignore"):
        assert_same(run(ops.logsumexp, x, 1), np.logaddexp(x[:, 0], x[:, 1]))
    assert run(ops.logsumexp, normal(0)) == -np.inf
