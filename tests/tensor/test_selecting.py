"""Results whose shape depends on the data: masks, `nonzero`, the unique functions and `repeat`."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor
from tests.tensor.helpers import assert_close, values

X = values(3, 4, 5)
ROWS, PLANE = np.array([True, False, True]), X[0] > 0
KEYS = [
    X > 0, X > 9, ROWS, [True, False, True], (..., PLANE), (1, PLANE), (ROWS, slice(None), 2), (ROWS, [1, -1]),
    (ROWS, slice(None, None, -2), np.arange(5) < 2), (None, ROWS, None, ..., slice(1, 3)), True, False, (0, True),
    (slice(None), np.array(True), [0, 3]), (0, ..., np.arange(5) > 1), np.zeros(0, bool),
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_masks_read_and_write(key):
    assert_close(Tensor(X)[key], X[key])
    for value in (7.0, values(*X[key].shape), values(*X[key].shape[-1:])):
        tensor, expected = Tensor(X), X.copy()
        tensor[key] = expected[key] = value
        assert_close(tensor, expected)


def test_gradients_pass_through_masks():
    x = Tensor(X, requires_grad=True)
    y = x * 1
    y[x > 0] *= 3
    y[x > -1].sum().backward()
    assert_close(x.grad, (X > -1) + 2.0 * (X > 0))


@pytest.mark.parametrize("x", [X.round(), np.zeros((0, 2)), np.array([np.nan, -0.0, 1, 0, np.nan, 1]), ROWS])
def test_nonzero_and_unique(x):
    for name in ("nonzero", "unique_all", "unique_counts", "unique_inverse"):
        for actual, expected in zip(getattr(jg, name)(x), getattr(np, name)(x), strict=True):
            np.testing.assert_array_equal(actual.numpy(), expected, strict=True)
    np.testing.assert_array_equal(jg.unique_values(x), np.unique(x, equal_nan=False))


@pytest.mark.parametrize(("counts", "axis"), [([2, 0, 1, 3], 1), ([2], -1), ([0, 0, 0], 0), (np.arange(60) % 3, None)])
def test_repeat_by_a_tensor(counts, axis):
    assert_close(Tensor(X).repeat(Tensor(counts), axis), X.repeat(counts, axis))


@pytest.mark.parametrize(
    "function", [lambda x: x[x > 0], jg.nonzero, jg.unique_values, lambda x: x[0, 0].repeat(x[0, 0].astype(int))]
)
def test_tracing_explains_itself(function):
    with pytest.raises(jg.TracingError, match="the shape that this selects depends on the values"):
        jg.jit(function)(X)


def test_constant_masks_and_fills_can_be_traced():
    @jg.jit
    def function(x):
        rows = x[ROWS]
        rows[rows < 0] = 0
        return rows

    assert_close(function(X), np.maximum(X[ROWS], 0))


@pytest.mark.parametrize("length", [2, 37])
def test_the_last_write_along_a_row_wins(length):
    written, places = values(50, length), np.random.default_rng(0).integers(-3, 3, (50, length))
    expected = np.zeros((50, 3), np.float32)
    np.put_along_axis(expected, places, written, 1)
    assert_close(jg.zeros(50, 3).scatter(places, written), expected)


def test_bad_input():
    x = Tensor(X)
    with pytest.raises(IndexError, match=r"a mask of shape \(4, 5\) does not match axes of extents \(3, 4\)"):
        x[PLANE]
    with pytest.raises(ValueError, match=r"a value of shape \(3, 1, 1\) does not broadcast to \(2, 4, 5\)"):
        x[ROWS] = Tensor.ones(3, 1, 1)
    with pytest.raises(ValueError, match="a count cannot be negative"):
        x.repeat(Tensor([2, -1, 1]), 0)
    with pytest.raises(ValueError, match="nonzero: needs a tensor with axes"):
        jg.nonzero(1)
