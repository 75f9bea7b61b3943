"""Reductions and scans as machine code: their accuracy, NaN, ties and remainders, for each instruction set."""

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine import Compiled
from tests.engine.running import TARGETS, call, check, job_for, randn, trace

pytestmark = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
COUNT = 1_000_003


def run(build, *arrays, target):
    return call(Compiled(job_for(trace(build, *arrays), target)), arrays)[0]


@pytest.mark.parametrize(
    ("shape", "axis"), [((COUNT,), 0), ((COUNT, 3), 0), ((2, COUNT), 1), ((100_003, 70), 0), ((1009, 5, 1013), (0, 2))]
)
def test_the_error_of_a_sum_does_not_grow(shape, axis, target):
    tenths = np.full(shape, 0.1, np.float32)
    found = run(lambda x: ops.sum(x, axis=axis), tenths, target=target)
    np.testing.assert_allclose(found, tenths.sum(axis=axis, dtype=np.float64), rtol=1e-6)


def test_nor_of_a_running_sum_or_a_scatter(target):
    tenths = np.full(COUNT, 0.1, np.float32)
    found = run(ops.cumulative_sum, tenths, target=target)
    np.testing.assert_allclose(found, np.cumsum(tenths, dtype=np.float64), rtol=1e-6)
    bins = np.arange(COUNT) % 3
    found = run(lambda x, bins: ops.scatter_add(ops.zeros(3), bins, x), tenths, bins, target=target)
    np.testing.assert_allclose(found, np.bincount(bins, tenths), rtol=1e-6)


@pytest.mark.parametrize("shape", [(8, COUNT // 4, 32), (200, 30_000, 200)])
def test_nor_of_a_product(shape, target):
    a, b = np.full(shape[:2], 0.1, np.float32), np.ones(shape[1:], np.float32)
    np.testing.assert_allclose(run(ops.matmul, a, b, target=target), a[0].sum(dtype=np.float64), rtol=1e-5)


def test_variance_far_from_zero(target):
    x = randn(50_000, 5) + np.float32(1e4)
    np.testing.assert_allclose(run(lambda x: ops.var(x, axis=0), x, target=target), x.var(0, np.float64), rtol=1e-4)


@pytest.mark.parametrize("length", [3, 31, 32, 33, 200])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_ties_and_infinities(length, axis, target):
    generator = np.random.default_rng(length)
    x = generator.integers(0, 3, (40, length)).astype(np.float32)
    x[:20][generator.random((20, length)) < 2 / length] = np.nan
    x[20], x[21] = -np.inf, np.inf
    x = x if axis else x.T.copy()
    check(lambda x: [f(x, axis=axis) for f in (ops.max, ops.min, ops.argmax, ops.argmin, ops.sum)], x, target=target)


def test_the_first_maximum_of_a_long_row(target):
    x = np.zeros(COUNT, np.float32)
    x[[400_000, 400_001, 900_000]] = 1
    assert run(ops.argmax, x, target=target) == 400_000
    x[[700_017, 999_999]] = np.nan
    assert run(ops.argmax, x, target=target) == 700_017


def test_softmax_of_huge_scaled_values_is_finite(target):
    found = run(lambda x: ops.softmax(ops.multiply(x, 1.1e10)), randn(9, 100), target=target)
    assert set(found.flat) == {0, 1}


@pytest.mark.parametrize("length", [17, 65, 129])
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_a_remainder_of_one_narrow_lane_leaves_its_neighbours(length, dtype, target):
    def build(base, x):
        return ops.setitem(base, (slice(None), slice(length)), ops.astype(x, dtype))

    check(build, np.full((3, length + 5), 9, dtype), np.full((3, length), 7, np.float32), target=target)
