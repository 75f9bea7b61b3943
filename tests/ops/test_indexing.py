import itertools
import random

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import Ops, dtypes
from tests.ops.harness import assert_like_numpy, assert_same, normal, param, run

X = normal(3, 4, 5, 3)


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def operations(node):
    return {each.op for each in node.toposort()}


def random_key(rng):
    def index(*shape):
        return np.array([rng.randrange(-3, 3) for _ in range(int(np.prod(shape)))]).reshape(shape)

    def limit():
        return rng.choice([None, None, rng.randrange(-6, 7)])

    kinds = [
        lambda: rng.randrange(-3, 3),
        lambda: slice(limit(), limit(), rng.choice([None, 2, -1, -2])),
        lambda: slice(None),
        lambda: index(*rng.choice([(), (2,), (3, 1), (3, 2)])),
    ]
    key = [rng.choice(kinds)() for _ in range(rng.randrange(5))]
    for extra in rng.sample([None, None, ...], rng.randrange(3)):
        key.insert(rng.randrange(len(key) + 1), extra)
    return tuple(key)


@pytest.mark.parametrize("seed", range(10))
def test_random_keys(seed):
    rng = random.Random(seed)
    for _ in range(60):
        key = random_key(rng)
        assert_same(run(ops.getitem, X, key), X[key])
        value = normal(*X[key].shape)
        assert_same(run(ops.setitem, X, key, np.asarray(value)), assigned(X, key, value))


def test_every_slice():
    x, limits = normal(3), [None, *range(-5, 5)]
    for key in itertools.starmap(slice, itertools.product(limits, limits, (1, 2, -1, -2, 2**70))):
        assert_same(run(ops.getitem, x, key), x[key])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (X > 0, 0),
        (X[..., 0] > 0, normal(3)),
        ((slice(1, None), X[0, :, :, 0] > 0), np.array([2.0])),
        ((0, None, X[0, :, 0, 0] > 0, slice(None, None, -2)), normal(3, 3)),
        ((..., np.array([True, False, True])), 1.5),
        (np.array(True), 2),
        (False, 2),
        (1, normal(1, 1, 4, 1, 3)),
        (..., normal(3)),
        (np.zeros(0, np.int64), 1),
    ],
)
def test_masks_and_broadcast_values(key, value):
    assert_same(run(ops.setitem, X, key, value), assigned(X, key, value))


def test_an_assigned_value_takes_the_tensors_dtype():
    assert_same(run(ops.setitem, np.int8([1, 2]), 0, -3.7), np.int8([-3, 2]))
    assert_same(run(ops.setitem, np.int8([1, 2]), slice(1), np.array([9.5])), np.int8([9, 2]))


def test_slices_read_by_movement_and_write_by_scatter():
    x, key = param(4, 6), (1, slice(None, None, -2))
    assert operations(ops.getitem(x, key)) == {Ops.PARAM, Ops.SHRINK, Ops.FLIP, Ops.RESHAPE}
    assert ops.setitem(x, key, 0).op is Ops.SCATTER
    assert Ops.CHECK not in operations(ops.setitem(x, key, 0))


@pytest.mark.parametrize("index", [np.array([0, 3]), np.int8([-4]), np.uint64([2**64 - 1]), np.array(2**40)])
def test_an_index_tensor_out_of_range_raises_when_read(index):
    x = normal(3)
    for function, arguments in [(ops.getitem, ()), (ops.take, ()), (ops.setitem, (0,))]:
        with pytest.raises(IndexError, match="out of range for an axis of extent 3"):
            run(function, x, index, *arguments)


def test_indices_that_bounds_prove_are_not_checked():
    x, any_index = param(256), param(5, dtype=dtypes.int64)
    proven = [ops.arange(-256, 256), param(5, dtype=dtypes.uint8), ops.clip(any_index, 0, 255), ops.argmax(x)]
    for index in [*proven, ops.remainder(any_index, 256)]:
        assert Ops.CHECK not in operations(ops.take(x, index))
    assert Ops.CHECK in operations(ops.take(x, ops.arange(257)))


def test_take():
    index = np.array([[0, -1], [2, 2]], np.int32)
    for axis in (None, 0, 2, -1):
        assert_like_numpy("take", X, index, axis=axis)
    assert_like_numpy("take", X, np.array(1), axis=1)
    assert_like_numpy("take_along_axis", X, np.argsort(X, 1), axis=1)
    assert_like_numpy("take_along_axis", X[0, 0], np.array([[0, -1, 1, 1]]), axis=1)


def test_scatters():
    x, index, values = normal(2, 3), np.array([[0, -1, 0, 2], [1, 1, 1, 0]]), normal(2, 4)
    key = (np.arange(2)[:, None], index)
    assert_same(run(ops.scatter, x, index, values), assigned(x, key, values))
    expected = x.copy()
    np.add.at(expected, key, values)
    assert_same(run(ops.scatter_add, x, index, values, axis=1), expected)
    many = np.zeros(4096, np.int64)
    assert_same(run(ops.scatter_add, np.float16([0, 1]), many, 1), np.float16([4096, 1]))
    assert_same(run(ops.scatter_add, np.array([False, False]), many, True), np.array([True, False]))
