import math

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import dtypes
from jitgrad.ops.random import threefry
from tests.ops.harness import run

COUNT = 40_000
# The Kolmogorov-Smirnov distance that chance exceeds once in a thousand times, and four standard errors.
DISTANCE, ERROR = 1.95 / math.sqrt(COUNT), 4 / math.sqrt(COUNT)


def draw(function, *arguments, key=1, counter=0):
    return run(function, np.array(key, np.uint64), np.array(counter, np.uint64), *arguments)


def distance_from_uniform(values):
    return np.abs(np.sort(values.astype(np.float64)) - np.linspace(0, 1, len(values))).max()


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers for threefry2x32 with 13 rounds
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0xFD36D048, 0x2D17272C)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_known_answers(counter, key, expected):
    blocks = [[np.array(word, np.uint32) for word in block] for block in (key, counter)]
    assert tuple(run(threefry, *blocks)) == expected


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_uniform(dtype):
    values = draw(ops.uniform, COUNT, dtype).astype(np.float64)
    assert values.min() >= 0 and values.max() < 1
    assert distance_from_uniform(values) < DISTANCE + 2.0 ** -(dtype.fraction_bits + 1)
    assert abs(np.mean(values * 2.0 ** (dtype.fraction_bits + 1) % 2) - 0.5) < ERROR  # the last bit is random too


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_normal(dtype):
    values = draw(ops.normal, COUNT, dtype)
    assert values.dtype == dtype.storage
    assert distance_from_uniform(np.vectorize(math.erfc)(-values / math.sqrt(2)) / 2) < DISTANCE


def test_small_integers_are_even():
    values = draw(ops.integers, -3, 4, COUNT, dtypes.int8)
    assert np.abs(np.bincount(values + 3) / COUNT - np.full(7, 1 / 7)).max() < ERROR / 2


@pytest.mark.parametrize(("low", "high"), [(0, 2**32), (-(2**63), 2**62), (-(2**63), 2**63)])
def test_large_integers_are_even(low, high):
    values = draw(ops.integers, low, high, COUNT)
    assert distance_from_uniform((values.astype(np.float64) - low) / (high - low)) < DISTANCE
    assert abs(np.mean(values % 3 == 0) - 1 / 3) < ERROR / 2


def test_each_key_and_counter_gives_another_stream():
    settings = [(1, 0), (1, 1), (0, 1), (2, 0), (1 + 2**32, 0), (1, 2**32)]
    streams = [draw(ops.uniform, COUNT, key=key, counter=counter) for key, counter in settings]
    assert np.abs(np.corrcoef([*streams, np.roll(streams[0], 1)]) - np.eye(7)).max() < ERROR
    np.testing.assert_array_equal(draw(ops.uniform, (3, 4)).ravel(), streams[0][:12])


def test_dropout():
    x = np.ones(COUNT, np.float32)
    values = draw(ops.dropout, x, 0.75)
    assert set(values) == {0, 4} and abs(np.mean(values == 0) - 0.75) < ERROR / 2
    assert draw(ops.dropout, x, 0).all() and not draw(ops.dropout, x, 1).any()
