"""`vmap`, against a Python loop over the batch."""

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn
from tests.tensor.helpers import assert_close, interpreted, values


def written(x, y):
    x = x * 1
    x[y.argmax() % 3, 1:] = y[0, :3]
    return x


def halving(x, y):
    return jg.while_loop(lambda s: abs(s).sum() > 1, lambda s: s / 2, x) + y


def searching(x, y):
    return x[jg.while_loop(lambda i: y[i % 3, i] + i < 2.5 - 9 * (i == 3), lambda i: i + 1, 0) % 3]


FUNCTIONS = {
    "elementwise": lambda x, y: jg.where(x > 0, x * y[0], y.sum()) + 1,
    "movement": lambda x, y: jg.pad(jg.concat([x.T[::-1], y.reshape(4, 3)], axis=1)[1:, ::2], 1),
    "reductions": lambda x, y: x.max(axis=0) * jg.cumulative_sum(y, axis=1) + x.argmax(axis=1)[:, None],
    "products": lambda x, y: F.linear(x @ y.T, y.T, x[0]),
    "gather": lambda x, y: jg.take(x, y.argmax(axis=0), axis=0) * x[y.argmax() % 3, 0],
    "sort": lambda x, y: jg.sort(x, axis=0) + jg.searchsorted(jg.sort(y[0]), x),
    "scatter": written,
    "scatter_add": lambda x, y: jg.scatter_add(x, (y > 0).astype(jg.int64), y, axis=0),
    "own gradients": lambda x, y: F.layer_norm(F.softmax(x, 1) + F.relu(x * 0), (4,), y[0], y[1]) * y,
    "loss": lambda x, y: F.cross_entropy(x, y.argmax(axis=1)),
    "convolution": lambda x, y: F.max_pool2d(F.conv2d(x[None, None], y.reshape(3, 1, 2, 2), padding=1), 2),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True),
    "scan": lambda x, y: jg.scan(lambda c, r: ((c[0] + 1, jg.sin(c[1]) * r), c[1] * c[0]), (0, y[0]), x)[1],
    "cond": lambda x, y: jg.cond(y[0, 0] > 0, lambda: jg.sqrt(y[0, 0]) * x, lambda: y * y),
    "cond with a check": lambda x, y: jg.cond(y.argmax() < 3, lambda: x[y.argmax()], lambda: y[0]),
    "checkpoint": jg.checkpoint(lambda x, y: jg.sin(x * y)),
    "vmap": lambda x, y: jg.vmap(lambda a: jg.vmap(lambda b: F.softmax(a * b, 0) @ b)(y))(x),
    "while": halving,
    "while with a check": searching,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_rule_with_its_gradient(name, axes):
    f, batches = FUNCTIONS[name], (values(3, 3, 4), values(3, 3, 4, seed=3))
    arrays = [whole[0] if axis is None else whole for whole, axis in zip(batches, axes, strict=True)]

    def looped(*args):
        return jg.stack(
            [f(*(x if axis is None else x[n] for x, axis in zip(args, axes, strict=True))) for n in range(3)]
        )

    def with_gradients(g):
        if "while" in name:
            return g
        both = jg.value_and_grad(lambda *args: (jg.sin(y := g(*args)).sum(), y), (0, 1), has_aux=True)
        return lambda *args: jg.concat([each.reshape(-1) for part in both(*args) for each in part])

    actual, expected = (interpreted(with_gradients(g), *arrays) for g in (jg.vmap(f, axes), looped))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
def test_axes_over_containers(run):
    def f(pair, scale, *, shift):
        return {"sum": pair["a"] + pair["b"] * scale + shift, "rest": (pair["b"] * 2, 7)}

    mapped = jg.vmap(f, ({"a": -1, "b": None}, None), {"sum": 1, "rest": (None, 0)})
    a, b, shift = values(2, 5), values(2), values(5)
    result = run(mapped)({"b": Tensor(b), "a": a}, 3.0, shift=shift)
    assert_close(result["sum"], a + b[:, None] * 3 + shift)
    assert_close(result["rest"][0], b * 2)
    assert result["rest"][1].tolist() == [7] * 5


def test_per_sample_gradients():
    def loss(weights, image, label):
        features = F.relu(F.conv2d(image[None], weights["filters"])).reshape(1, -1)
        return F.cross_entropy(features @ weights["head"], label[None])

    weights = {"filters": Tensor(values(2, 1, 3, 3)), "head": Tensor(values(8, 3))}
    images, labels = values(4, 1, 4, 4), np.array([0, 2, 1, 1])
    gradients, one = jg.jit(jg.vmap(jg.grad(loss), (None, 0, 0)))(weights, images, labels), jg.jit(jg.grad(loss))
    for name, actual in gradients.items():
        expected = [one(weights, images[n], labels[n, ...])[name].numpy() for n in range(4)]
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-5)


def test_backward_reaches_a_module_through_a_jitted_function():
    layer, x = nn.Linear(3, 2), values(5, 3)
    jg.vmap(jg.jit(layer))(x).sum().backward()
    assert_close(layer.weight.grad, np.tile(x.sum(0), (2, 1)))


def test_compiled_control_flow():
    x, y = values(3, 3, 4), values(3, 3, 4, seed=3)
    for name in ("scan", "cond with a check", "while"):
        mapped = jg.vmap(FUNCTIONS[name])
        assert_close(mapped(x, y), interpreted(mapped, x, y))


def test_draws_differ_across_the_batch_and_follow_the_seed():
    draws = jg.vmap(jg.vmap(lambda: Tensor.rand(2), axis_size=3), axis_size=4)
    jg.manual_seed(1)
    first = draws().numpy()
    assert first.shape == (4, 3, 2) and len({*first.ravel(), *draws().numpy().ravel()}) == 48
    jg.manual_seed(1)
    assert_close(jg.jit(draws)(), first)


def test_a_bad_index_in_any_member_raises():
    with pytest.raises(IndexError):
        jg.vmap(lambda row, i: row[i])(jg.ones((2, 3)), Tensor([0, 3])).numpy()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jg.vmap(jg.add)(jg.ones(2), jg.ones(3)), ValueError, r"vmap: .* sizes \[2, 3\]"),
        (lambda: jg.vmap(jg.add, (0,))(jg.ones(2), jg.ones(2)), ValueError, "vmap: in_axes does not match"),
        (lambda: jg.vmap(jg.exp, None)(jg.ones(2)), ValueError, "vmap: no argument has an axis"),
        (lambda: jg.vmap(jg.exp, 1)(jg.ones(2)), ValueError, "vmap: axis 1 is out of range"),
        (lambda: jg.vmap(jg.exp, 0, None)(jg.ones(2)), ValueError, "vmap: out_axes is None"),
        (lambda: jg.vmap(Tensor(0.0).assign)(jg.ones(2)), jg.TracingError, "vmap: a tensor from outside"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
