"""Small graphs, kernels and tile programs built by hand, and arrays of awkward values."""

import numpy as np

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, ceil_div, index_of, node_of, nonnegative
from jitgrad.ir.interpreter.numbers import rounded
from jitgrad.ir.payloads import Memory, Param, Reduction, Variable, Write
from jitgrad.ir.tiles import Loop, TileKernel
from jitgrad.ir.uop import sink


def param(number, *shape, dtype=dtypes.float32):
    return UOp(Ops.PARAM, dtype, (), Param(number, shape))


def on(source, op, arg=None, *more):
    return UOp(op, source.dtype, (source, *more), arg)


def iota(*shape):
    return UOp(Ops.IOTA, dtypes.int64, (), shape)


def reduced(source, op, *axes):
    return UOp(Ops.REDUCE, dtypes.int64 if op is Ops.ARGMAX else source.dtype, (source,), Reduction(op, axes))


def result(loop, number=0):
    return UOp(Ops.RESULT, loop.src[number].dtype, (loop,), number)


def memory(number, size, dtype=dtypes.float32, space="global"):
    return UOp(Ops.MEMORY, dtype, (), Memory(number, size, space))


def axis(number, extent):
    return index_of(UOp(Ops.RANGE, dtypes.int64, (node_of(extent),), number))


def load(source, index, mask=TRUE):
    return on(source, Ops.LOAD, None, node_of(index), mask)


def store(target, index, value, *ranges, mask=TRUE, **write):
    return UOp(Ops.STORE, dtypes.void, (target, node_of(index), value, mask, *map(node_of, ranges)), Write(**write))


def fold(op, value, *ranges):
    return UOp(Ops.FOLD, dtypes.int64 if op is Ops.ARGMAX else value.dtype, (value, *map(node_of, ranges)), op)


def variable(name, *shape, dtype=dtypes.int64):
    return UOp(Ops.VARIABLE, dtype, (), Variable(name, shape))


def block(*statements):
    return UOp(Ops.BLOCK, dtypes.void, statements)


def loop(counter, stop, *body, carry=()):
    """`carry` holds an (initial, variable, following) for each carried value."""
    parts = tuple(zip(*carry, strict=True)) or ((), (), ())
    return Loop(*parts, counter, node_of(0), node_of(stop), block(*body)).node()


def matmul_kernel(m, k, n):
    a, b, c = memory(0, m * k), memory(1, k * n), memory(2, m * n)
    row, column, step = axis(0, m), axis(1, n), axis(2, k)
    total = fold(Ops.ADD, load(a, row * k + step) * load(b, step * n + column), step)
    return sink([store(c, row * n + column, total, row, column)]), (a, b, c)


def matmul_tiles(m, k, n):
    """One task a row, with four columns at a time staged in scratch."""
    a, b, c, panel = memory(0, m * k), memory(1, k * n), memory(2, m * n), memory(0, 4 * k, space="scratch")
    task, tile, copy, step = map(variable, ("task", "tile", "copy", "step"))
    total, lane = variable("total", 4, dtype=dtypes.float32), index_of(iota(4))
    column = index_of(tile) * 4 + lane
    inside = nonnegative(n - 1 - column)
    stage = loop(copy, k, store(panel, index_of(copy) * 4 + lane, load(b, index_of(copy) * n + column, inside)))
    right = load(on(panel, Ops.AFTER, None, stage), index_of(step) * 4 + lane)
    zeros = on(UOp.const(dtypes.float32, 0), Ops.EXPAND, (4,))
    dot = loop(step, k, carry=[(zeros, total, load(a, index_of(task) * k + index_of(step)).fma(right, total))])
    body = loop(tile, ceil_div(n, 4), stage, dot, store(c, index_of(task) * n + column, result(dot), mask=inside))
    return TileKernel("matmul", (a, b, c), task, m, body), (a, b, c)


def special_values(dtype):
    """Zeros, ones, the ends of the range and, for floats, infinities, NaN and denormals."""
    if dtype.is_float:
        top, least = 2.0**dtype.max_exponent, 2.0 ** (1 - dtype.max_exponent - dtype.fraction_bits)
        sizes = [0.0, least, least * 3, 1 / top, top**-0.6, 0.5, 1.0, 2.0, 3.0, top**0.6, top, top * 1.75, np.inf]
        return rounded([*sizes, *(-size for size in sizes), np.nan], dtype)
    values = [0, 1, 2, 3, 7, 8, -1, -2, -8, dtype.bits, dtype.lowest, dtype.lowest + 1, dtype.highest]
    return np.array([dtype.convert(value) for value in values], dtype.storage)


def random_values(rng, dtype, shape):
    """Half of them special."""
    if dtype.is_float:
        ordinary = rounded(rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 3, shape), dtype)
    else:
        ordinary = rng.integers(dtype.lowest, dtype.highest, shape, dtype.storage, endpoint=True)
    return np.where(rng.random(shape) < 0.5, rng.choice(special_values(dtype), shape), ordinary)


def assert_identical(actual, expected):
    """Equal in dtype, shape and value, with the sign of zero counted and all NaNs alike."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    if actual.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual) & (actual == 0), np.signbit(expected) & (expected == 0))
