"""Each distribution against many of NumPy's draws from it."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, random

COUNT = 20_000
TOLERANCE = 0.02  # by which two samples' distribution functions differ less than once in 1,000 times
WEIGHTS = np.array([0.0, 0.1, 0.6, 0.0, 0.3], np.float32)


@pytest.fixture(autouse=True)
def seeded():
    jg.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("uniform", (-1, 3)), ("normal", (1, 2)), ("exponential", (2,)), ("laplace", (1, 2)), ("gumbel", (1, 2)),
        ("gamma", (0.3, 2)), ("gamma", (40, 2)), ("beta", (0.5, 3)),
    ],
)  # fmt: skip
def test_continuous(name, parameters):
    ours = getattr(random, name)(*parameters, COUNT)
    theirs = np.sort(getattr(np.random.default_rng(0), name)(*parameters, COUNT))
    assert (ours.shape, ours.dtype) == ((COUNT,), jg.float32)
    assert abs(np.searchsorted(theirs, np.sort(ours.numpy())) - np.arange(COUNT)).max() < TOLERANCE * COUNT


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.categorical(jg.log(WEIGHTS), shape=COUNT),
        lambda: random.multinomial(WEIGHTS * 5, COUNT, replacement=True),
        lambda: random.multinomial(np.tile(WEIGHTS, (100, 1)), COUNT // 100, replacement=True),
        lambda: random.multinomial(np.tile(WEIGHTS, (COUNT, 1)), 2)[:, 0],
        lambda: random.choice(5, (2, COUNT // 2), p=WEIGHTS),
    ],
)
def test_classes(draw):
    shares = np.bincount(draw().numpy().ravel(), minlength=5) / COUNT
    np.testing.assert_allclose(shares, WEIGHTS, atol=TOLERANCE)
    assert not shares[WEIGHTS == 0].any()


def test_bernoulli():
    np.testing.assert_allclose(random.bernoulli(WEIGHTS, (COUNT, 5)).numpy().mean(0), WEIGHTS, atol=TOLERANCE)


def test_shuffles_keep_the_items_and_differ_at_each_call():
    shuffle = jg.jit(lambda: random.permutation(50))
    draws = [shuffle().tolist(), shuffle().tolist(), random.choice(50, 50, replace=False).tolist()]
    assert all(sorted(draw) == list(range(50)) != draw for draw in draws) and draws[0] != draws[1]
    columns = random.permutation(np.arange(20).reshape(2, 10), axis=1).numpy()
    assert (columns[1] - columns[0] == 10).all()


def test_parameters_broadcast_and_get_gradients():
    loc, scale = Tensor(np.zeros((2, 1)), requires_grad=True), Tensor([1.0, 2.0, 4.0], requires_grad=True)
    draw = random.normal(loc, scale)
    draw.sum().backward()
    assert (draw.shape, draw.dtype, loc.grad.tolist()) == ((2, 3), jg.float64, [[3], [3]])
    np.testing.assert_allclose(scale.grad, draw.numpy().sum(0) / [1, 2, 4], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("normal", (0, -1)), ("normal", (WEIGHTS, 1, 3)), ("bernoulli", (2,)), ("gamma", (0,)), ("multinomial", ([1], 2))],
)
def test_bad_parameters(name, arguments):
    with pytest.raises(ValueError, match=f"^{name}: "):
        getattr(random, name)(*arguments)


@pytest.mark.parametrize(
    ("weights", "replace", "message"),
    [([1.0, -1.0], False, "negative or NaN"), ([np.nan, 1.0], True, "negative or NaN"), ([0, 0], True, "sum to 0")],
)
def test_weights_that_give_no_class_are_refused(weights, replace, message):
    with pytest.raises(IndexError, match=message):
        random.choice(2, 1, replace, weights).numpy()
