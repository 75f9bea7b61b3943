"""Bad input is refused at once, with the operation's name and the cause."""

import re

import pytest

from jitgrad import ops
from jitgrad.ir import dtypes
from tests.ops.harness import param

X, IMAGE, KEY = param(3, 4), param(1, 4, 5, 5), param(dtype=dtypes.uint64)
LABELS, MASK = param(3, dtype=dtypes.int64), param(3, dtype=dtypes.bool)

ERRORS = [
    (ValueError, "add", (X, param(3)), "shapes (3, 4) and (3,) do not broadcast"),
    (TypeError, "add", (X, "1"), "expected a tensor or a real number, not str"),
    (TypeError, "multiply", (X, 1j), "not complex"),
    (TypeError, "subtract", (MASK, MASK), "not defined for bool"),
    (TypeError, "bitwise_and", (X, 1), "not defined for float32"),
    (ValueError, "pow", (LABELS, -1), "negative power"),
    (TypeError, "bitcast", (X, dtypes.int64), "of one size"),
    (ValueError, "zeros", ((2, -1),), "cannot be negative"),
    (TypeError, "zeros", (2.5,), "must be an integer, not 2.5"),
    (OverflowError, "full", (2, 300, dtypes.uint8), "300 is out of range for uint8"),
    (ValueError, "full", (2, float("nan"), dtypes.uint8), "nan is not an integer"),
    (ValueError, "arange", (0, 3, 0), "step cannot be zero"),
    (OverflowError, "arange", (2**63, 2**63 + 2), "out of range for int64"),
    (ValueError, "reshape", (X, (5, -1)), "the 12 elements of shape (3, 4) do not fill shape (5, -1)"),
    (ValueError, "reshape", (X, (-1, -1)), "only one extent"),
    (ValueError, "permute_dims", (X, (0, 0)), "names an axis twice"),
    (ValueError, "broadcast_to", (X, (4,)), "does not broadcast to (4,)"),
    (ValueError, "squeeze", (X, 0), "does not have extent 1"),
    (ValueError, "concat", ([X, param(3, 5)],), "may differ only along axis 0"),
    (ValueError, "stack", ([],), "at least one tensor"),
    (ValueError, "split", (X, 2), "does not make 2 equal parts"),
    (TypeError, "repeat", (X, LABELS), "must be an integer, not a tensor"),
    (ValueError, "pad", (X, 1, "mirror"), "unknown mode"),
    (ValueError, "pad", (X, (1, 2, 3)), "a pair for each of 2 axes"),
    (IndexError, "sum", (X, 2), "axis 2 is out of range for 2 dimensions"),
    (ValueError, "max", (param(0, 2), 0), "empty axis"),
    (ValueError, "argmin", (param(0),), "empty axis"),
    (ValueError, "cumulative_sum", (X,), "needs an axis"),
    (ValueError, "matmul", (X, param(5, 6)), "(3, 4) and (5, 6) do not align"),
    (ValueError, "tensordot", (X, X, 1), "do not match"),
    (ValueError, "einsum", ("ij,jk", X, X), "'j' has extents 4 and 3"),
    (ValueError, "einsum", ("ij->k", X), "must appear in an operand"),
    (ValueError, "einsum", ("ijk", X), "does not fit an operand of shape (3, 4)"),
    (IndexError, "take", (X, X), "indices must be integers"),
    (ValueError, "take_along_axis", (X, LABELS), "must match shape (3, 4)"),
    (ValueError, "integers", (KEY, KEY, 0, 300, 1, dtypes.uint8), "does not fit uint8"),
    (ValueError, "linear", (X, param(4, 3)), "does not fit a weight of shape (4, 3)"),
    (ValueError, "layer_norm", (X, 3), "does not end in normalized_shape (3,)"),
    (ValueError, "batch_norm", (X, param(3), param(3)), "running_mean must have shape (4,)"),
    (TypeError, "cross_entropy", (X, param(3)), "labels must be integers"),
    (ValueError, "cross_entropy", (param(4, 3), LABELS), "must have shape (4,), not (3,)"),
    (ValueError, "mse_loss", (X, X, "average"), "reduction must be"),
    (ValueError, "conv2d", (IMAGE, param(2, 3, 1, 1)), "takes 3 channels, not 4"),
    (ValueError, "conv2d", (IMAGE, param(2, 4, 7, 7)), "a window that spans 7 does not fit"),
    (ValueError, "conv2d", (IMAGE, param(2, 4, 1, 1), None, 2, "same"), "needs a stride of 1"),
    (ValueError, "conv2d", (IMAGE, param(2, 4, 1, 1), None, 0), "stride must be at least 1"),
    (ValueError, "max_pool2d", (IMAGE, 2, 2, 2), "more than half"),
    (ValueError, "scaled_dot_product_attention", (X, X, param(4, 4)), "do not align"),
]


@pytest.mark.parametrize(("error", "name", "arguments", "cause"), ERRORS)
def test_errors(error, name, arguments, cause):
    with pytest.raises(error, match=f"^{name}: .*{re.escape(cause)}"):
        getattr(ops, name)(*arguments)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (3, "3 is out of range for axis 0 of extent 3"),
        ((0, -5), "-5 is out of range for axis 1 of extent 4"),
        ((0, 0, 0), "too many"),
        ((..., ...), "only one ellipsis"),
        (0.5, "not 0.5"),
        (MASK, "depends on its values"),
        ((LABELS, param(2, dtype=dtypes.int64)), "do not broadcast"),
    ],
)
def test_bad_keys(key, cause):
    with pytest.raises(IndexError, match=re.escape(cause)):
        ops.getitem(X, key)


def test_bad_assignments():
    with pytest.raises(ValueError, match=r"a value of shape \(3,\) does not broadcast to \(4,\)"):
        ops.setitem(X, 0, param(3))
    with pytest.raises(IndexError, match="depends on its values"):
        ops.setitem(X, MASK, param(2, 4))
    with pytest.raises(IndexError, match=r"a mask of shape \(3,\) does not match"):
        ops.setitem(X, (..., MASK), 0)
