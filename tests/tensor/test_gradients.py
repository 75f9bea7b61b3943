"""`backward`, `grad` and `no_grad`."""

from collections import namedtuple

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor
from tests.tensor.helpers import address, assert_close, compiling_at_most, values


def leaf(*numbers):
    return Tensor(numbers, requires_grad=True)


def test_gradients_accumulate_in_leaves():
    x, unused = leaf(1.0, 2.0), leaf(1.0)
    (x * x).sum().backward()
    first = x.grad
    (x * 3).backward(Tensor([1.0, 10.0]))
    assert (first.tolist(), x.grad.tolist(), unused.grad) == ([2, 4], [5, 34], None)
    assert not x.grad.requires_grad


@pytest.mark.parametrize("read", [Tensor.realize, Tensor.numpy, repr, np.asarray])
def test_reading_never_cuts_a_gradient(read):
    x = jg.full(2, 3.0, requires_grad=True)
    y = x * x
    read(y)
    read(x)
    loss = (y * x).sum()
    read(loss)
    loss.backward()
    assert x.grad.tolist() == [27, 27]


def test_backward_frees_the_graph():
    x = leaf(2.0)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert (x.grad.item(), loss.item(), loss.requires_grad, loss.uop.src) == (8, 4, False, ())
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_create_graph():
    x = leaf(2.0)
    (x**3).sum().backward(create_graph=True)
    slope, x.grad = x.grad, None
    slope.sum().backward()
    assert_close(x.grad, [12])


def test_a_gradient_uses_the_values_of_its_time():
    x, scale = leaf(2.0), Tensor([5.0])
    loss = (x * x * scale).sum().realize()
    with jg.no_grad():
        x += 100
    scale[0] = 0
    jg.realize(x, scale)
    loss.backward()
    assert (x.grad.item(), x.item()) == (20, 102)


def test_gradients_flow_through_writes():
    x, y = leaf(1.0, 2.0), jg.zeros(3)
    y[1:] = x
    y *= y
    y.sum().backward()
    assert x.grad.tolist() == [2, 4]


def test_no_grad_and_detach():
    x = leaf(1.0)
    with jg.no_grad():
        assert not (x * 2).requires_grad
        assert not x[...].requires_grad
        with jg.enable_grad():
            assert (x * 2).requires_grad
    assert not jg.no_grad()(lambda: x + 1)().requires_grad
    (x * x.detach() + Tensor(x)).sum().backward()
    assert x.grad.item() == 1
    assert not x.requires_grad_(False).exp().requires_grad


def test_no_grad_is_a_decorator_and_can_be_entered_again():
    x, block = leaf(1.0), jg.no_grad()

    @block
    def doubles():
        yield x * (yield x * 2)

    for _ in range(2):
        with block:
            assert not (x * 2).requires_grad
    generator = doubles()
    assert [each.requires_grad for each in (next(generator), x * 2, generator.send(3))] == [False, True, False]
    assert not jg.no_grad(lambda: x + 1)().requires_grad


def test_a_tensor_made_to_require_gradients_is_a_leaf():
    x = leaf(1.0, 2.0)
    y = Tensor([x[1], x[0]], requires_grad=True)
    y.sum().backward()
    assert (y.is_leaf, (y * 2).is_leaf, y.grad.tolist(), x.grad) == (True, False, [1, 1], None)


def test_a_repeated_backward_builds_no_gradients(monkeypatch):
    x, y = leaf(1.0, 2.0), leaf(3.0, 4.0)
    pairs = [(x, y, 2.0), (x, x, 2.0), (x, y.detach(), 2.0), (x, y, 3.0)]
    for _ in range(2):
        for (a, b, scale), expected in zip(pairs, ([6, 8], [4, 8], [6, 8], [9, 12]), strict=True):
            x.grad = None
            (a * b * scale).sum().backward()
            assert x.grad.tolist() == expected
        monkeypatch.setattr(jg.autodiff, "gradients", None)


def test_a_training_loop_compiles_once_and_updates_in_place():
    data, expected = values(8, 3), np.ones(3, np.float32)
    w, losses, expected_losses = Tensor(expected, requires_grad=True), [], []
    before = address(w)
    with compiling_at_most(2):
        for _ in range(8):
            w.grad = None
            losses.append(((data @ w) ** 2).mean())
            losses[-1].backward()
            with jg.no_grad():
                w -= 0.1 * w.grad
            w.realize()
            expected_losses.append(((data @ expected) ** 2).mean())
            expected = expected - 0.1 * 2 * data.T @ (data @ expected) / 8
        assert_close([loss.item() for loss in losses], expected_losses)
    assert address(w) == before


def test_grad_of_any_order():
    third = jg.grad(jg.grad(jg.grad(jg.sin)))(1.0)
    assert_close(third, -np.cos(1.0))
    assert not third.requires_grad


def test_nested_grads_keep_their_variables_apart():
    assert jg.grad(lambda x: x * jg.grad(lambda y: x + y)(x))(1.0).item() == 1
    assert jg.grad(lambda x: jg.grad(lambda y: x * y * y)(x))(3.0).item() == 12


def test_argnums_containers_and_aux():
    Pair = namedtuple("Pair", "a b")

    def loss(x, tree, scale):
        return (x * tree["pair"].a).sum() * scale, {"x": x + 1, "name": "aux"}

    tree = {"pair": Pair(Tensor([3.0]), [np.ones(2, np.float32), None])}
    (value, aux), (of_tree, of_x) = jg.value_and_grad(loss, (1, 0), has_aux=True)(Tensor([2.0]), tree, scale=2)
    assert (value.item(), aux["x"].item(), aux["name"], of_x.item()) == (12, 3, "aux", 6)
    assert (of_tree["pair"].a.item(), of_tree["pair"].b[0].tolist(), of_tree["pair"].b[1]) == (4, [0, 0], None)
    assert not any(each.requires_grad for each in (value, aux["x"], of_x))


def test_grad_allows_python_control_flow_and_writes():
    def f(x):
        x *= 2
        return x * x if x > 0 else -x

    x = Tensor(3.0)
    with jg.no_grad():
        assert (jg.grad(f)(x).item(), jg.grad(f)(-x).item(), x.item()) == (24, -2, 3)


def test_backward_through_grad():
    w = leaf(3.0)
    jg.grad(lambda x: (w * w * x).sum())(Tensor([1.0])).sum().backward()
    assert w.grad.item() == 6


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: Tensor(1.0).backward(), RuntimeError, "does not require"),
        (lambda: (leaf(1.0, 2.0) * 2).backward(), ValueError, "needs a `gradient`"),
        (lambda: (leaf(1.0, 2.0) * 2).backward([1.0]), ValueError, "gradient has shape"),
        (lambda: setattr(leaf(1.0), "grad", jg.zeros(2)), ValueError, r"cannot be float32 of shape \(2,\)"),
        (lambda: jg.grad(lambda x: x)(jg.nn.ReLU()), TypeError, "not ReLU"),
        (lambda: jg.grad(lambda x: x)(1), TypeError, "int64"),
        (lambda: jg.grad(lambda x: x)(jg.ones(2)), TypeError, "single float"),
        (lambda: jg.grad(lambda x: (x, x))(1.0), TypeError, "not tuple"),
        (lambda: jg.grad(lambda x: x, has_aux=True)(1.0), TypeError, "a pair"),
        (lambda: jg.grad(lambda x: x, 1)(1.0), TypeError, "argnums"),
        (lambda: jg.grad(lambda x: x, (0, -1))(1.0), ValueError, "twice"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()
