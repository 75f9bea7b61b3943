"""Sorting, top-k and searching, at lengths on both sides of each change of algorithm."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, ops
from jitgrad.ir.affine import size
from jitgrad.ir.payloads import Function
from tests.engine.running import job_for, param, run_native
from tests.ops.harness import run
from tests.tensor.helpers import assert_close, values

assert_equal = np.testing.assert_array_equal


def awkward(shape, dtype):
    """With many ties, the dtype's extremes, and for floats NaNs of both signs and both zeros."""
    generator, dtype = np.random.default_rng(0), np.dtype(dtype)
    pool = generator.integers(0, 256, 200 * dtype.itemsize, np.uint8)
    pool = pool > 127 if dtype.kind == "b" else pool.view(dtype)
    if dtype.kind == "f":
        pool[:60] = np.tile([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], 10)
    elif dtype.kind != "b":
        pool[:40] = np.tile(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), 20)
    return generator.choice(pool, shape)


def ranks(x):
    """Integers in the same order, with NaN the greatest."""
    return np.unique(x, return_inverse=True)[1].reshape(x.shape)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "f8"])
def test_every_dtype_sorts_stably_with_nan_last(dtype):
    x = awkward((3, 67), dtype)
    assert_equal(jg.argsort(x), np.argsort(x, stable=True))
    assert_equal(jg.argsort(x, descending=True), np.argsort(np.where(x != x, 1, -ranks(x)), stable=True))
    assert jg.sort(x).numpy().tobytes() == np.take_along_axis(x, np.argsort(x, stable=True), -1).tobytes()


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        *[(shape, -1, "float32") for shape in [(0,), (1,), (0, 300), (1024,), (1025,), (4096,), (70_001,), (40, 321)]],
        ((321, 4, 3), 0, "int16"),
        ((2, 1500), 1, "float64"),
    ],
)
def test_lengths(shape, axis, dtype):
    x = awkward(shape, dtype)
    assert_equal(jg.argsort(x, axis), np.argsort(x, axis, stable=True))


def test_orders_that_empty_one_run_first():
    rising, sort = np.arange(4096, dtype=np.float32), jg.jit(jg.sort)
    for x in (rising, rising[::-1], np.roll(rising, 1000), rising % 64, rising * 0):
        assert_equal(sort(x), np.sort(x))


def test_the_interpreter_and_a_gpu_merge_too(card):
    x = awkward(1100, "int32")
    assert_equal(run(ops.argsort, x), np.argsort(x, stable=True))
    assert_equal(Tensor(x, device="cuda").argsort(), np.argsort(x, stable=True))


def test_one_program_sorts_every_length():
    rows = param(0, (2, size("n")))
    job = job_for(Function((rows,), (ops.sort(rows),)))
    for length in (1, 70, 1100):
        x = values(2, length)
        assert_equal(run_native(job, [x], {"n": length})[0], np.sort(x))


@pytest.mark.parametrize(
    ("shape", "k", "axis", "dtype"),
    [((9,), 0, 0, "f4"), ((9, 2), 9, 0, "f4"), ((5, 701), 7, 1, "f4"), ((50_001,), 90, 0, "f4"), ((301,), 3, 0, "i8")],
)
@pytest.mark.parametrize("largest", [True, False])
def test_topk(shape, k, axis, dtype, largest):
    x = awkward(shape, dtype)
    expected = np.argsort(-ranks(x) if largest else ranks(x), axis, stable=True).take(range(k), axis)
    found = jg.topk(x, k, axis, largest)
    assert_equal(found.indices, expected)
    assert_equal(found.values, np.take_along_axis(x, expected, axis))


def test_gradients_follow_the_values():
    x, weights = values(2, 2000), values(2, 2000, seed=1)
    expected = np.take_along_axis(weights, ranks(x).argsort().argsort(), 1)
    assert_close(jg.jit(jg.grad(lambda t: (t.sort() * weights).sum()))(x), expected)
    assert_close(jg.grad(lambda t: t.topk(3).values.sum())(x), x >= np.sort(x)[:, -3:-2])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("length", "dtype"), [(0, "f4"), (1, "f4"), (64, "f4"), (1000, "i8")])
def test_searchsorted(side, length, dtype):
    known, sought = awkward(length, dtype), awkward((30, 7), dtype)
    expected = np.searchsorted(np.sort(known), sought, side)
    assert_equal(jg.searchsorted(known, sought, side=side, sorter=np.argsort(known)), expected)


def test_searching_for_a_scalar():
    assert jg.searchsorted([1, 2, 3], 2.5).tolist() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.sort(2), "sort: axis 2 is out of range"),
        (lambda x: x.topk(4), "topk: cannot take 4 values from an axis of extent 3"),
        (lambda x: x.searchsorted(1), "searchsorted: needs a vector"),
        (lambda x: x[0].searchsorted(1, side="middle"), "searchsorted: side must be"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(Tensor.ones(2, 3))
