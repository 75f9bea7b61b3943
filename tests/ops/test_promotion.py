import itertools

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import Ops, dtypes
from tests.ops.harness import assert_same, param, run

COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


@pytest.mark.parametrize("family", [dtypes.INTEGERS, (dtypes.float16, dtypes.float32, dtypes.float64)])
def test_dtypes_of_one_family_promote_as_in_numpy(family):
    for a, b in itertools.product(family, repeat=2):
        expected = np.result_type(a.storage, b.storage)
        if a.is_integer and expected.kind == "f":
            with pytest.raises(TypeError, match="no dtype holds both"):
                ops.result_type(a, b)
        else:
            assert ops.result_type(a, b).storage == expected
            assert ops.can_cast(a, b) == np.can_cast(a.storage, b.storage)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (dtypes.int64, dtypes.float16, dtypes.float16),
        (dtypes.bool, dtypes.uint8, dtypes.uint8),
        (dtypes.float16, dtypes.bfloat16, dtypes.float32),
        (dtypes.bfloat16, dtypes.float64, dtypes.float64),
        (dtypes.int8, 100, dtypes.int8),
        (dtypes.int8, np.int64(100), dtypes.int8),
        (dtypes.int64, 0.5, dtypes.float32),
        (dtypes.float16, np.float64(0.5), dtypes.float16),
        (dtypes.bool, 1, dtypes.int64),
        (dtypes.bool, np.True_, dtypes.bool),
        (1, 2.0, dtypes.float32),
    ],
)
def test_mixed_kinds_and_weak_scalars(a, b, expected):
    assert ops.result_type(a, b) is ops.result_type(b, a) is expected
    x, y = (param(3, dtype=each) if isinstance(each, dtypes.DType) else each for each in (a, b))
    assert ops.add(x, y).dtype is ops.multiply(y, x).dtype is expected


def test_a_tensor_without_axes_is_not_weak():
    assert ops.add(param(3), param(dtype=dtypes.float64)).dtype is dtypes.float64


@pytest.mark.parametrize("value", [256, -1, 2**70])
def test_an_integer_out_of_range_raises_but_compares(value):
    x = np.array([0, 7, 255], np.uint8)
    with pytest.raises(OverflowError, match=f"add: {value} is out of range for uint8"):
        run(ops.add, x, value)
    for name in COMPARISONS:
        assert_same(run(getattr(ops, name), x, value), getattr(np, name)(x, value))
        assert_same(run(getattr(ops, name), value, x), getattr(np, name)(value, x))
    assert_same(run(ops.divide, x, value), (x / float(value)).astype(np.float32))


def test_the_common_cases_are_one_node():
    x, y = param(2, 3), param(2, 3, number=1)
    assert ops.add(x, y).src == (x, y)
    assert ops.subtract(1, x).src[0].op is ops.multiply(x, 2.0).src[1].op is Ops.CONST
    assert ops.add(x, param()).src[1] is param()


def test_limits_and_kinds():
    for dtype in (dtypes.float16, dtypes.float32, dtypes.float64):
        for field in ("bits", "eps", "max", "min", "smallest_normal"):
            assert getattr(ops.finfo(dtype), field) == getattr(np.finfo(dtype.storage), field)
    for dtype in dtypes.INTEGERS:
        assert (ops.iinfo(dtype).min, ops.iinfo(dtype).max) == (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
    assert ops.finfo(param(dtype=dtypes.bfloat16)).eps == 2**-7
    assert ops.isdtype(dtypes.uint8, ("real floating", "integral"))
    assert not ops.isdtype(dtypes.bool, "numeric")


def test_ways_to_name_a_dtype():
    assert {ops.as_dtype(each) for each in ("float32", float, np.float32, np.dtype(">f4"))} == {dtypes.float32}
    with pytest.raises(TypeError, match="is not a dtype"):
        ops.as_dtype(np.complex64)
