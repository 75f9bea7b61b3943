import math

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import dtypes
from tests.ops.harness import assert_like_numpy, assert_same, run

FLOATS = np.array([-np.inf, -1e3, -2.5, -1, -0.5, -0.0, 0, 1e-40, 0.3, 1, 1.5, 7, np.inf, np.nan])
INTEGERS = np.array([-128, -7, -1, 0, 1, 2, 5, 127], np.int8)
BOOLS = np.array([False, True])

ANY = "abs ceil floor trunc isfinite isinf isnan logical_not real square"
NUMERIC = "negative positive round sign conj"
REAL = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 reciprocal sin sinh sqrt tan tanh"
ANY_PAIR = """add multiply maximum minimum floor_divide remainder equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor isclose"""
REAL_PAIR = "subtract divide pow atan2 hypot copysign logaddexp"
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"


def cases(names, *arrays):
    return [pytest.param(name, array, id=f"{name}-{array.dtype}") for name in names.split() for array in arrays]


@pytest.mark.parametrize(
    ("name", "x"),
    cases(ANY, FLOATS, INTEGERS, BOOLS)
    + cases(NUMERIC, FLOATS, INTEGERS, INTEGERS.view(np.uint8))
    + cases(REAL + " signbit", FLOATS, FLOATS.astype(np.float32))
    + cases("bitwise_invert", INTEGERS, BOOLS),
)
def test_unary(name, x):
    assert_like_numpy(name, x)


@pytest.mark.parametrize(
    ("name", "x"),
    cases(ANY_PAIR, FLOATS, INTEGERS, BOOLS) + cases(REAL_PAIR, FLOATS) + cases(BITWISE, INTEGERS, BOOLS),
)
def test_binary(name, x):
    assert_like_numpy(name, x[:, None], x)
    assert_like_numpy(name, x, x[-1].item())
    assert_like_numpy(name, x[-1].item(), x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nextafter_is_exact(dtype):
    x = FLOATS.astype(dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(ops.nextafter, x[:, None], x), np.nextafter(x[:, None], x))


def test_functions_beyond_numpy():
    assert_same(run(ops.erf, FLOATS), np.vectorize(math.erf)(FLOATS))
    assert_same(run(ops.rsqrt, np.array([4, 16])), np.float32([0.5, 0.25]))
    assert_same(run(ops.bitcast, INTEGERS, dtypes.uint8), INTEGERS.view(np.uint8))
    assert_same(run(ops.astype, np.array([-1.7, 2.9]), "int16"), np.int16([-1, 2]))


def test_clip():
    assert_like_numpy("clip", FLOATS[:, None, None], FLOATS[:, None], FLOATS)
    for limits in [(-1, None), (None, 2), (None, None), (3, 1), (-1000, 3), (0, 1000)]:
        assert_like_numpy("clip", FLOATS, *limits)
        assert_like_numpy("clip", INTEGERS, *limits)


def test_where():
    assert_like_numpy("where", BOOLS[:, None], FLOATS, 2)
    assert_like_numpy("where", INTEGERS, 1, 0)
    assert_same(run(ops.where, BOOLS, 1, 0.5), np.float32([0.5, 1]))


def test_isclose_can_equate_nans():
    assert_like_numpy("isclose", FLOATS[:, None], FLOATS, rtol=0.4, atol=0.1, equal_nan=True)
