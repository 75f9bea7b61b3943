"""With a run-time extent, an operation and its gradient give what they give for each fixed extent."""

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.autodiff import gradients
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import size
from tests.ops.harness import assert_same, compute, normal, param

KEY = UOp.const(dtypes.uint64, 3)
WEIGHT = ops.normal(KEY, KEY, (2, 1, 3, 2), dtypes.float64)


def image(x):
    return ops.expand_dims(x, 0)


FUNCTIONS = {
    "reshape": lambda x: ops.reshape(x, (2, -1, 2)),
    "extent as a value": lambda x: ops.divide(x, (x.shape[0] * x.shape[0] + 3) // 2),
    "mean": lambda x: ops.mean(x),
    "var": lambda x: ops.var(x, 0, correction=1),
    "prod": lambda x: ops.prod(x, 0),
    "max": lambda x: ops.max(x, 0),
    "cumulative_sum": lambda x: ops.cumulative_sum(x, 0, include_initial=True),
    "softmax": lambda x: ops.softmax(x, 0),
    "matmul": lambda x: ops.matmul(x, ops.matrix_transpose(x)),
    "einsum": lambda x: ops.einsum("ij,kj,kl->il", x, x, x),
    "layer_norm": lambda x: ops.layer_norm(ops.matrix_transpose(x), x.shape[0]),
    "batch_norm": lambda x: ops.batch_norm(x, None, None, training=True),
    "slice": lambda x: ops.getitem(x, slice(1, 4)),
    "strided slice": lambda x: ops.getitem(x, slice(-2, None, -2)),
    "half": lambda x: ops.getitem(x, slice(x.shape[0] // 2)),
    "last": lambda x: ops.getitem(x, -1),
    "assignment": lambda x: ops.setitem(x, slice(-1, None, -2), 7),
    "diff": lambda x: ops.diff(x, axis=0),
    "concat": lambda x: ops.concat([x, ops.flip(x), x]),
    "roll": lambda x: ops.roll(x, 3, 0),
    "tile": lambda x: ops.tile(x, (2, 1)),
    "pad": lambda x: ops.pad(x, 2, constant_values=1),
    "reflect": lambda x: ops.pad(x, 3, "reflect"),
    "tril": lambda x: ops.tril(x),
    "arange": lambda x: ops.matmul(ops.arange(x.shape[0]), x),
    "dropout": lambda x: ops.dropout(KEY, KEY, x),
    "cross_entropy": lambda x: ops.cross_entropy(x, ops.remainder(ops.arange(x.shape[0]), 4)),
    "attention": lambda x: ops.scaled_dot_product_attention(x, x, x, is_causal=True),
    "conv2d": lambda x: ops.conv2d(image(x), WEIGHT, padding=1),
    "strided conv2d": lambda x: ops.conv2d(image(x), WEIGHT, stride=2, padding=1),
    "max_pool2d": lambda x: ops.max_pool2d(image(x), 2),
    "avg_pool2d": lambda x: ops.avg_pool2d(image(x), 3, 2, 1, ceil_mode=True),
    "adaptive_avg_pool2d": lambda x: ops.adaptive_avg_pool2d(image(x), 3),
}


def value_and_gradient(function, extent, values):
    source = param(extent, 4, dtype=dtypes.float64)
    x = UOp(Ops.LEAF, source.dtype, (source,), object())
    y = function(x)
    return compute([y, *gradients([y], [ops.sin(y)], [x])], {source: values}, {"n": len(values)})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_extent(name):
    for extent in (2, 3, 7):
        values = normal(extent, 4)
        expected = value_and_gradient(FUNCTIONS[name], extent, values)
        assert_same(value_and_gradient(FUNCTIONS[name], size("n", low=int(name == "reflect")), values), expected)


def test_an_integer_index_is_checked_when_the_extent_is_known():
    x = param(size("n"))
    with pytest.raises(IndexError, match="out of range for an axis of extent n"):
        compute([ops.getitem(x, 2)], {x: np.zeros(2, np.float32)}, {"n": 2})


def test_what_needs_a_fixed_extent_says_so():
    with pytest.raises(ValueError, match=r"unstack: .* must be known when compiling, but n is a run-time extent"):
        ops.unstack(param(size("n")))
    with pytest.raises(ValueError, match=r"shapes \(n,\) and \(m,\) do not broadcast"):
        ops.add(param(size("n")), param(size("m")))
