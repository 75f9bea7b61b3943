"""`bincount`, `histogram`, `segment_sum` and `index_add` beside NumPy, and the gradient of `interpolate`."""

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F

generator = np.random.default_rng(0)
WHOLE, REAL = generator.integers(0, 9, 500), generator.standard_normal(500).astype(np.float32)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64"])
def test_bincount(dtype):
    x = WHOLE.astype(dtype)
    np.testing.assert_array_equal(jg.bincount(x), np.bincount(x))
    np.testing.assert_allclose(jg.bincount(x, REAL, 12), np.bincount(x, REAL, 12), atol=1e-4)


def test_bincount_of_nothing():
    assert jg.bincount(WHOLE[:0]).tolist() == []
    assert jg.bincount(WHOLE[:0], minlength=2).tolist() == [0, 0]


def test_bincount_is_traced_with_a_length():
    rows = WHOLE.reshape(5, 100)
    counts = jg.jit(jg.vmap(lambda x: x.bincount(length=9)))(jg.asarray(rows))
    np.testing.assert_array_equal(counts, [np.bincount(row, minlength=9) for row in rows])
    with pytest.raises(jg.TracingError, match="length="):
        jg.jit(lambda x: jg.bincount(x))(jg.asarray(WHOLE))


@pytest.mark.parametrize("stray", [-1, 9, 10, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("weights", [None, [1.0, 2.0]])
def test_bincount_refuses_what_has_no_bin(stray, weights):
    with pytest.raises(IndexError, match="bincount"):
        jg.bincount([3, stray], weights, length=9).realize()


@pytest.mark.parametrize(
    ("x", "settings"),
    [
        (REAL, {}),
        (WHOLE, {"bins": 8}),
        (np.arange(11) / 10, {"range": (0, 1)}),
        (np.array([np.nan, np.inf, -np.inf, 1, -1, 2], np.float32), {"bins": 3, "range": (-1, 1)}),
        (REAL.reshape(20, 25), {"bins": 7, "range": (-1, 2), "weights": REAL.reshape(20, 25) ** 2, "density": True}),
        (REAL, {"bins": [-1, 0, 0.1, 3], "density": True}),
        (WHOLE, {"bins": np.array([1, 2, 2, 8])}),
        (np.ones(3), {"bins": 4}),
        (REAL[:0], {"bins": 2}),
    ],
)
def test_histogram(x, settings):
    for found, expected in zip(jg.histogram(x, **settings), np.histogram(x, **settings), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_histogram_is_traced():
    counts, _ = jg.jit(lambda x: x.histogram(6))(jg.asarray(REAL))
    np.testing.assert_array_equal(counts, np.histogram(REAL, 6)[0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jg.bincount(REAL), TypeError, "needs integers"),
        (lambda: jg.bincount([[1]]), ValueError, "needs a vector"),
        (lambda: jg.bincount([1], [1, 2]), ValueError, "weights must have shape"),
        (lambda: jg.histogram(REAL, 0), ValueError, "number of bins"),
        (lambda: jg.histogram(REAL, "auto"), TypeError, "bins must be an integer"),
        (lambda: jg.histogram(REAL, range=(1, 0)), ValueError, "in order"),
        (lambda: jg.histogram([1.0, np.nan])[0].realize(), IndexError, "needs a range"),
        (lambda: jg.histogram(REAL, [1, 0])[0].realize(), IndexError, "must ascend"),
        (lambda: jg.segment_sum(REAL, [0], 1), ValueError, "must begin with"),
        (lambda: jg.segment_sum([1.0], [-1], 2).realize(), IndexError, "out of range"),
        (lambda: jg.index_add(REAL, 0, [1, 2], [1, 2, 3]), ValueError, "a source of shape"),
        (lambda: jg.index_add(REAL, 0, [500], 1).realize(), IndexError, "out of range"),
    ],
)
def test_mistakes(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_segment_sum_and_its_gradient():
    data, ids, seeds = REAL.reshape(100, 5), WHOLE[:100], REAL[:50].reshape(10, 5)
    np.testing.assert_allclose(jg.segment_sum(data, ids, 10), np.eye(10)[ids].T @ data, atol=1e-5)
    gradient = jg.grad(lambda data: (jg.segment_sum(data, ids, 10) * seeds).sum())(jg.asarray(data))
    np.testing.assert_array_equal(gradient, seeds[ids])


def test_index_add_and_its_gradient():
    x, index, source = REAL[:24].reshape(2, 4, 3), np.array([3, 0, -1]), REAL[-18:].reshape(2, 3, 3)
    expected = x.copy()
    np.add.at(expected, (slice(None), index), -2 * source)
    np.testing.assert_allclose(jg.asarray(x).index_add(1, index, source, alpha=-2), expected, atol=1e-6)
    gradient = jg.grad(lambda source: (jg.index_add(x, 1, index, source, alpha=-2) * x).sum())(jg.asarray(source))
    np.testing.assert_array_equal(gradient, -2 * x[:, index])


@pytest.mark.parametrize(("extent", "count"), [(37, 23), (11, 64), (50, 3), (1, 4), (6, 1), (40, 20), (9, 18)])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "corners"])
def test_the_gradient_of_interpolate_is_its_transpose(mode, extent, count):
    settings = {"mode": "linear", "align_corners": True} if mode == "corners" else {"mode": mode}
    matrix = F.interpolate(jg.eye(extent)[None], count, **settings).numpy()[0]
    seeds = REAL[:count]
    gradient = jg.grad(lambda x: (F.interpolate(x, count, **settings) * seeds).sum())(jg.zeros((1, 1, extent)))
    np.testing.assert_allclose(gradient[0, 0], matrix @ seeds, atol=1e-5)
