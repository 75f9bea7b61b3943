"""Custom operations: eagerly, under the transforms, with lowerings, and in passes."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor
from jitgrad import kernel as k
from jitgrad.engine import statistics
from jitgrad.extend import custom_op, schedule
from jitgrad.ir import Ops
from jitgrad.rewrite import PatternMatcher, UPat

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
W = np.array([1, -2, 3, 0.5], np.float32)
WAYS = pytest.mark.parametrize("way", [lambda f: f, jg.jit], ids=["eager", "jit"])


def close(found, wanted):
    np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-5, atol=1e-6)


def scaled_square():
    return custom_op(lambda x, w, *, power=2: x**power * w, name="scaled")


@WAYS
def test_the_decomposition_gives_the_value_and_the_gradient(way):
    op = scaled_square()
    close(way(op)(X, W), X**2 * W)
    close(way(lambda x, w: op(x, w, power=3))(X, W), X**3 * W)
    of_x, of_w = way(jg.grad(lambda x, w: op(x, w).sum(), (0, 1)))(X, W)
    close(of_x, 2 * X * W)
    close(of_w, (X**2).sum(0))


@WAYS
@pytest.mark.parametrize("inside", [lambda f: f, jg.checkpoint, jg.jit, jg.vmap, lambda f: jg.vmap(jg.vmap(f))])
def test_a_gradient_of_its_own(way, inside):
    rounded = custom_op(lambda x: x.round())
    rounded.gradient(lambda grad, result, x: grad * (result + 5))
    close(way(jg.grad(lambda x: (inside(rounded)(x) * 2).sum()))(X), 2 * (X.round() + 5))
    x = Tensor(X, requires_grad=True)
    way(inside(rounded))(x).sum().backward()
    close(x.grad, X.round() + 5)


def test_its_gradient_holds_in_a_scan():
    halved = custom_op(lambda x: x * 1)
    halved.gradient(lambda grad, result, x: grad / 2)
    total = jg.grad(lambda x: jg.scan(lambda carry, row: (halved(carry) + row, None), jg.zeros(4), x)[0].sum())
    close(total(X), np.array([[0.25], [0.5], [1]]) * np.ones(4))


def test_a_shared_argument_sums_its_gradient_over_a_batch():
    op = scaled_square()
    op.gradient(lambda grad, result, x, w: (None, grad * x))
    of_x, of_w = jg.grad(lambda x, w: jg.vmap(op, (0, None))(x, w).sum(), (0, 1))(X, W)
    close(of_x, 0 * X)
    close(of_w, X.sum(0))


def test_a_gradient_may_call_its_operation_and_be_differentiated():
    grow = custom_op(lambda x: x.exp())
    grow.gradient(lambda grad, result, x: grad * grow(x) * 2)
    close(jg.grad(jg.grad(jg.grad(grow)))(0.5), 8 * np.exp(0.5))


@WAYS
def test_several_results_and_a_tensor_from_outside(way):
    weight = Tensor(W, requires_grad=True)
    op = custom_op(lambda x: (x * weight, x.argmax(axis=1), x + 1))
    op.gradient(lambda grads, results, x: grads[0] * 7 + grads[2])
    x = Tensor(X, requires_grad=True)
    product, place, _ = way(op)(x)
    product.sum().backward()
    close(place, [3, 3, 3])
    close(x.grad, np.full(X.shape, 7))
    close(weight.grad, X.sum(0))


@WAYS
def test_the_closest_lowering_is_compiled(way):
    device, op = Tensor(X).device, custom_op(lambda x: x + 1)
    function = way(lambda x: op(x))
    close(function(X), X + 1)
    op.lowering(device)(lambda x: op(x) + 10 if x.ndim < 2 or x.shape[0] > 2 else NotImplemented)
    close(function(X), X + 11)
    close(function(X[:2]), X[:2] + 1)
    close(way(jg.vmap(op))(X), X + 11)
    op.lowering("neon", "sm_80")(lambda x: x.sin())
    graphs = {name: jg.inspect_ir(op, X, level="graph", target=name) for name in ("neon", "sm_80", "sm_75")}
    assert ["sin(" in text for text in graphs.values()] == [True, True, False]


@WAYS
def test_changed_state_is_never_stale(way):
    factor = [1.0]
    op = custom_op(lambda x: x * 0)
    op.lowering("cpu", "cuda")(lambda x: x * factor[0])
    op.gradient(lambda grad, result, x: grad * factor[0])
    function = way(jg.value_and_grad(lambda x: op(x).sum()))
    for factor[0] in (1.0, 2.0, 3.0, 4.0):
        value, gradient = function(W)
        close(value, W.sum() * factor[0])
        close(gradient, np.full(4, factor[0]))


@pytest.mark.cpu_only
def test_changing_and_dynamic_sizes():
    op = custom_op(lambda x: x.sum(axis=0))
    op.lowering("cpu")(lambda x: x.mean(axis=0) * x.shape[0] + 1)
    dynamic = jg.jit(lambda x: op(x), dynamic_axes={"x": {0: "rows"}})
    for rows in range(2, 9):
        close(op(ones := np.ones((rows, 3), np.float32)), np.full(3, rows + 1))
        close(dynamic(ones), np.full(3, rows + 1))


def test_an_eager_loop_compiles_once_and_stays_bounded():
    op, x = custom_op(lambda x: x + 1), Tensor(W)
    op(x).realize()
    before = statistics.functions_compiled
    for _ in range(3):
        op(x).realize()
    assert statistics.functions_compiled == before
    for _ in range(600):
        x = op(x)
    assert statistics.functions_compiled > before
    close(x, W + 600)


@WAYS
@pytest.mark.parametrize("priority", [0, 250])
def test_a_pass_builds_it(way, priority):
    op = custom_op(lambda x, *, shift: x.softmax(-1) * Tensor(W) + shift)
    manager = jg.rewrite.PassManager()
    manager.add(PatternMatcher([(UPat(Ops.SIN, src=(UPat.var("x"),)), lambda x: op(x, shift=2))]), priority=priority)
    with jg.options(passes=manager):
        close(way(jg.sin)(X), np.exp(X) / np.exp(X).sum(1, keepdims=True) * W + 2)


@WAYS
def test_a_pass_matches_it(way):
    op, other = scaled_square(), custom_op(lambda x, w: x + w)
    pattern = op.pattern(UPat.var("x"), UPat(), name="y")
    with jg.options(passes=PatternMatcher([(pattern, lambda x, y: x * op.settings(y)["power"])])):
        close(way(lambda x, w: other(op(x, w, power=3), w))(X, W), X * 3 + W)


@k.kernel
def marked_double(x, out):
    out[k.block_id()] = x[k.block_id()] * 2 + 100


@WAYS
def test_a_tile_kernel_is_a_lowering(way):
    op = custom_op(lambda x: x * 2)
    op.lowering("cpu", "cuda")(lambda x: marked_double(x, k.Output(x.shape, x.dtype), grid=x.shape[0]))
    close(way(op)(X), X * 2 + 100)
    close(way(jg.vmap(op))(np.stack([X, -X])), np.stack([X, -X]) * 2 + 100)
    close(way(jg.grad(lambda x: (op(x) ** 2).sum()))(X), 4 * (X * 2 + 100))
    rules = PatternMatcher([(UPat(Ops.SIN, src=(UPat.var("x"),)), lambda x: op(x))])
    with jg.options(passes=[rules, schedule(lambda nest: nest.unroll(nest.axes[0], 2))]):
        close(way(lambda x: jg.sin(x) + 1)(X), X * 2 + 101)


def test_a_pass_cannot_add_inputs():
    weight = Tensor(W)
    op = custom_op(lambda x: x * weight)
    rules = PatternMatcher([(UPat(Ops.SIN, src=(UPat.var("x"),)), lambda x: op(x))])
    with pytest.raises(jg.TracingError, match="make them arguments"):
        jg.jit(jg.sin, passes=rules)(X)


def with_lowering(function):
    (op := custom_op(lambda x: x + 1, name="next")).lowering("cpu")(function)
    return op(X)


def with_gradient(function):
    (op := custom_op(lambda x: x + 1, name="next")).gradient(function)
    return jg.grad(lambda x: op(x).sum())(X)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: custom_op(3), TypeError, "expected a function"),
        (lambda: custom_op(lambda x: 3)(X), TypeError, "must return a tensor"),
        (lambda: custom_op(lambda x: x + Tensor.rand(4))(X), jg.TracingError, "draw at random"),
        (lambda: scaled_square()(X, W, power=Tensor(2)), TypeError, "tensors go by position"),
        (lambda: scaled_square().lowering("gpu"), ValueError, "unknown target 'gpu'"),
        (lambda: scaled_square().lowering(jg.sin), TypeError, "names of targets"),
        (lambda: with_lowering(lambda x: x[0]), TypeError, r"next: the lowering for cpu gives float32 of shape \(4,\)"),
        (lambda: with_gradient(lambda grad, y, x: (grad, grad)), TypeError, "2 values for 1 arguments"),
        (lambda: with_gradient(lambda grad, y, x: grad[0]), TypeError, "argument 0 has shape"),
    ],
)
def test_mistakes(action, error, message):
    with pytest.raises(error, match=message):
        action()
