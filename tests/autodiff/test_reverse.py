"""The walk, the conventions at kinks and ties, and the forms that gradients take."""

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.autodiff import gradients
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Function, WhileLoop
from jitgrad.ir.uop import Origin, toposort
from tests.ops.harness import assert_same, lowered, normal, param, run

ONE = UOp.const(dtypes.float32, 1)


def leaf(value):
    return UOp(Ops.LEAF, value.dtype, (value,), object())


def slope(function, x, *others):
    def gradient(source, *constants):
        return gradients([function(variable := leaf(source), *constants)], [ONE], [variable])[0]

    return run(gradient, np.asarray(x), *others)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [  # what PyTorch gives
        (ops.relu, [-1, 0, 1], [0, 0, 1]),
        (ops.abs, [-1, 0, 1], [-1, 0, 1]),
        (ops.sign, [-1, 0, 1], [0, 0, 0]),
        (ops.leaky_relu, [0], [0.01]),
        (ops.relu6, [0, 3, 6], [0, 1, 0]),
        (lambda x: ops.clip(x, 0, 6), [-1, 0, 6, 7], [0, 1, 1, 0]),
        (lambda x: ops.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: ops.minimum(x, 0), [-1, 0, 1], [1, 0.5, 0]),
        (ops.max, [2, 1, 2], [0.5, 0, 0.5]),
        (lambda x: ops.max_pool2d(x, 2), [[[1, 2], [2, 2]]], [[[0, 1], [0, 0]]]),
        (lambda x: ops.elu(x, 2), [-1e3, 0, 1e3], [0, 2, 1]),
        (ops.softplus, [-1e3, 0, 1e3], [0, 0.5, 1]),
        (ops.sigmoid, [-1e3, 0, 1e3], [0, 0.25, 0]),
        (ops.silu, [-1e3, 0, 1e3], [0, 0.5, 1]),
        (ops.gelu, [-1e3, 0, 1e3], [0, 0.5, 1]),
        (lambda x: ops.gelu(x, "tanh"), [-1e3, 0, 1e3], [0, 0.5, 1]),
        (lambda x: ops.logaddexp(x, 0), [-np.inf, 0, 1e3], [0, 0.5, 1]),
        (ops.logsumexp, [-np.inf, 1e3, 1e3], [0, 0.5, 0.5]),
        (lambda x: x**0, [0], [0]),
        (lambda x: 0**x, [0, 2], [0, 0]),
        (lambda x: ops.atan2(x, x), [0], [0]),
        (ops.std, [2, 2], [0, 0]),
        (lambda x: ops.binary_cross_entropy(x, ops.ones_like(x)), [0, 1], [-0.5e12, 0]),
        (lambda x: ops.embedding(ops.arange(2), x, padding_idx=-1), [[3], [3]], [[1], [0]]),
    ],
)
def test_kinks_ties_and_saturation(function, x, expected):
    assert_same(slope(function, np.float64(x)), np.float64(expected))


def test_gradients_take_their_leafs_dtype_and_accumulate_in_float32():
    many = np.ones((4096, 2), np.float16)
    assert_same(slope(ops.add, many[0], many), np.float16([4096, 4096]))
    assert_same(slope(ops.multiply, many[0, 0], many), np.float16(8192))
    assert_same(slope(ops.take, many[0], np.zeros(4096, np.int64)), np.float16([4096, 0]))
    assert_same(slope(ops.multiply, np.float32([1]), np.float64([3])), np.float32([3]))


def test_a_bad_label_raises_when_only_the_gradient_is_read():
    for function in (ops.cross_entropy, ops.nll_loss, ops.take):
        with pytest.raises(IndexError, match="out of range"):
            slope(function, normal(2, 3), np.array([0, 6]))


def test_what_gradients_reach():
    x, y, unused = leaf(param(2)), leaf(param(2)), leaf(param(2))
    inner = leaf(x * 3)
    result = inner * ops.detach(y) + (y > 0).cast(y.dtype)
    of_x, of_inner, of_y, of_unused = gradients([result], [ONE], [x, inner, y, unused])
    assert of_x is of_inner * 3 and of_y is None and of_unused is None


def test_several_outputs_add_up():
    def both(source, seed):
        x = leaf(source)
        return gradients([x * 2, x, ops.sum(x)], [seed, ONE, ONE], [x])[0]

    assert_same(run(both, np.zeros(2), np.array([1.0, 10])), np.array([4.0, 22]))


def test_a_node_inside_a_decomposition_may_also_be_read_outside():
    x = normal(4)
    for function in (lambda x: ops.sigmoid(x) * ops.silu(x), lambda x: ops.silu(x) * ops.sigmoid(x)):
        assert_same(slope(function, x), slope(lambda x: x * ops.sigmoid(x) ** 2, x))


def test_long_chains_and_shared_nodes_take_linear_work():
    y = x = leaf(param(2))
    for _ in range(3000):
        y = ops.silu(y + y)
    assert len(toposort(gradients([y], [ONE], [x]))) < 20 * 3000


def test_new_nodes_take_the_forward_line():
    x = leaf(param(7, 11))
    inner = ops.sin(x)
    outer = ops.gelu(inner)
    inner.origin, outer.origin = Origin("model.py", 1), Origin("model.py", 2)
    (gradient,) = gradients([outer], [ONE], [x])
    assert gradient.origin == ops.cos(x).origin == inner.origin
    assert gradient.src[0].origin == outer.origin
    assert x.origin is None


def test_a_loop_is_refused_only_where_the_gradient_needs_it():
    x, other, state = leaf(param()), leaf(param()), param()
    loop = WhileLoop(Function((state,), (state < 9,)), Function((state,), (state * 2,)))
    result = UOp(Ops.RESULT, x.dtype, (UOp(Ops.WHILE, dtypes.void, (x,), loop),), 0) * other
    assert gradients([result], [ONE], [other])[0] is not None
    with pytest.raises(NotImplementedError, match="cannot differentiate through while_loop"):
        gradients([result], [ONE], [x])


def lowered_gradient(result, x):
    return toposort(lowered(*gradients([result], [param(*result.shape, number=9)], [x])))


def test_gradients_of_products_that_share_an_operand_stay_contractions():
    x = leaf(param(2, 3, 4))
    result = ops.linear(x, param(5, 4, number=1)) * ops.linear(x, param(5, 4, number=2))
    sums = [node.src[0] for node in lowered_gradient(result, x) if node.op is Ops.REDUCE]
    assert len(sums) == 4
    assert all(each.op is Ops.MUL and {factor.op for factor in each.src} == {Ops.EXPAND} for each in sums)


def test_gradients_that_need_no_scatter():
    x = leaf(param(2, 3, 8, 8))
    convolved, labels = ops.conv2d(x, param(4, 3, 3, 3), stride=2), param(2, 8, 8, dtype=dtypes.int64)
    for result in (convolved, ops.max_pool2d(x, 2), ops.cross_entropy(x, labels)):
        assert not {Ops.SCATTER, Ops.GATHER, Ops.SPREAD} & {node.op for node in lowered_gradient(result, x)}


def test_a_slice_write_needs_no_search_for_the_last_writer():
    value = leaf(param(2, 3))
    result = ops.setitem(param(5, 4, 6), (slice(1, None, 2), 0, slice(None, None, -2)), value)
    assert Ops.SCATTER not in {node.op for node in lowered_gradient(result, value)}
