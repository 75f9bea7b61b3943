"""The stabilising pass: values and gradients far from zero, against float64."""

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor
from jitgrad.extend import stabilize

X = np.array([[-200, 0.5, 200], [300, 301, -1], [-3, -2, 1]], np.float32)
LABELS = np.array([0, 2, 1])


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=1, keepdims=True)


def by_hand(x):
    weights = jg.exp(x)
    return jg.log(weights / weights.sum(axis=1)[:, None])


def shifted_by_hand(x):
    weights = jg.exp(x - x.max(axis=1, keepdims=True))
    return jg.log(weights / weights.sum(axis=1, keepdims=True))


CASES = {
    "softmax": (lambda x: F.softmax(x, 1).log(), log_softmax),
    "by hand": (by_hand, log_softmax),
    "shifted by hand": (shifted_by_hand, log_softmax),
    "picked": (lambda x: x.softmax(1)[jg.arange(3), LABELS].log(), lambda x: log_softmax(x)[np.arange(3), LABELS]),
    "mapped": (jg.vmap(lambda row: row.softmax().log()), log_softmax),
    "scanned": (lambda x: jg.scan(lambda c, row: (c, row.softmax().log()), jg.zeros(()), x)[1], log_softmax),
    "softplus": (lambda x: jg.log(1 + jg.exp(x)), lambda x: np.logaddexp(x, 0)),
    "log1p": (lambda x: jg.log1p(jg.exp(x)), lambda x: np.logaddexp(x, 0)),
    "two": (lambda x: jg.log(x.exp() + x.T.exp()), lambda x: np.logaddexp(x, x.T)),
    "sum": (lambda x: x.exp().sum(axis=1).log(), lambda x: np.logaddexp.reduce(x, axis=1)),
    "logsumexp": (lambda x: jg.logsumexp(x, axis=1), lambda x: np.logaddexp.reduce(x, axis=1)),
    "sigmoid": (lambda x: x.sigmoid().log(), lambda x: -np.logaddexp(-x, 0)),
    "complement": (lambda x: (1 - x.sigmoid()).log(), lambda x: -np.logaddexp(x, 0)),
    "sigmoid by hand": (lambda x: jg.log(1 / (1 + jg.exp(-x))), lambda x: -np.logaddexp(-x, 0)),
    "complement by hand": (lambda x: jg.log(1 - 1 / (1 + jg.exp(-x))), lambda x: -np.logaddexp(x, 0)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("jitted", [False, True])
def test_values_and_gradients(name, jitted):
    function, reference = CASES[name]
    both = lambda x: (function(x), jg.grad(lambda x: function(x).sum())(x))  # noqa: E731
    with jg.options(passes=() if jitted else stabilize):
        value, gradient = (each.numpy() for each in (jg.jit(both, passes=stabilize) if jitted else both)(Tensor(X)))
    wide, steps = X.astype(np.float64), np.eye(9).reshape(9, 3, 3) * 1e-5
    slopes = [(reference(wide + step).sum() - reference(wide - step).sum()) / 2e-5 for step in steps]
    np.testing.assert_allclose(value, reference(wide), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gradient.ravel(), slopes, atol=1e-5)


@pytest.mark.parametrize("name", ["softmax", "by hand", "softplus", "sigmoid"])
def test_float16(name):
    function, reference = CASES[name]
    found = jg.jit(function, passes=stabilize)(X.astype(np.float16)).numpy()
    np.testing.assert_allclose(found, reference(X.astype(np.float64)), rtol=1e-3, atol=1e-3)


def test_it_is_off_by_default_and_outlasts_other_constants():
    x = Tensor(X, requires_grad=True)
    assert np.isinf(jg.log(1 + x.exp()).numpy()).any()
    with jg.options(passes=stabilize):
        assert np.isinf(jg.log(2 + x.exp()).numpy()).any()
        assert np.isfinite(jg.log(1 + x.exp()).numpy()).all()
        jg.log(1 + x.exp()).sum().backward()
    assert np.isfinite(x.grad.numpy()).all()


def test_a_sum_along_the_wrong_axis_is_no_softmax():
    x = X / 100
    found = jg.jit(lambda x: jg.log(x.exp() / x.exp().sum(axis=1)), passes=stabilize)(x)
    np.testing.assert_allclose(found.numpy(), np.log(np.exp(x) / np.exp(x).sum(axis=1)), rtol=1e-5, atol=1e-6)
