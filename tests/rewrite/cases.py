"""Expressions that give each simplification rule work to do, for every dtype that they make sense in."""

import itertools

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import node_of, size
from jitgrad.ir.payloads import Reduction, Span, Window
from tests.ir.builders import iota, on, param, reduced, special_values

SHAPE = (6, 8)
SIZES = {"n": 6, "none": 0, "fixed": 3}


def spans(*parts):
    return tuple(Span(*part) for part in parts)


def constants(dtype):
    return [UOp.const(dtype, value) for value in special_values(dtype).tolist()]


def binary_ops(dtype):
    names = "MAX MIN LT LE EQ NE"
    names += "" if dtype is dtypes.bool else " ADD SUB MUL FLOORDIV MOD"
    names += " DIV COPYSIGN" if dtype.is_float else " AND OR XOR"
    names += " SHL SHR POW" if dtype.is_integer else ""
    return [Ops[name] for name in names.split()]


def with_constants(dtype):
    x, scalar = param(0, *SHAPE, dtype=dtype), param(1, dtype=dtype)
    for op, c in itertools.product(binary_ops(dtype), dict.fromkeys(constants(dtype))):
        full = on(c, Ops.EXPAND, SHAPE)
        yield from (x.apply(op, x, full), x.apply(op, c, x), x.apply(op, scalar, full), x.apply(op, full, 3))
        if (inner := x.apply(op, x, 5)).dtype is dtype:
            yield x.apply(op, c, inner)


def with_variables(dtype):
    x, y, scalar = param(0, *SHAPE, dtype=dtype), param(2, *SHAPE, dtype=dtype), param(1, dtype=dtype)
    row, column = (on(param(3, *shape, dtype=dtype), Ops.EXPAND, SHAPE) for shape in [(1, 8), (6, 1)])
    for op in binary_ops(dtype):
        yield from (x.apply(op, *pair) for pair in [(x, x), (row, column), (row, scalar), (row, row)])
    yield from ((~(x < y)).where(x, y), (x < y).where(scalar, scalar), (x < y).where(True, False))
    yield from (UOp.const(dtypes.bool, truth).where(scalar, x) for truth in (True, False))
    yield from (on(x, Ops.CAST), on(x, Ops.BITCAST))
    if dtype is not dtypes.bool:
        yield from (x + -y, x - -y, x.unary(Ops.NEG).unary(Ops.NEG), abs(-x), abs(abs(x)))
    if not dtype.is_float:
        yield ~~x
    for middle, last in itertools.product(dtypes.ALL, repeat=2):
        yield x.cast(middle).cast(last)
        if middle.bits == last.bits == dtype.bits and dtypes.bool not in (middle, last):
            yield x.bitcast(middle).bitcast(last)


def with_bounds(dtype):
    x = param(0, *SHAPE, dtype=dtype)
    for small in (x & 7, (x & 7) + 125, x % 5 - 2, x.maximum(3), on(iota(6, 1), Ops.EXPAND, SHAPE).cast(dtype)):
        yield abs(small)
        for op, limit in itertools.product(binary_ops(dtype), (-3, -2, 0, 2, 5, 6, 7, 8, 127)):
            yield small.apply(op, small, limit)
        yield on(x, Ops.CHECK, "never", reduced(small <= dtype.highest, Ops.AND, 0, 1))
    yield from (iota(1), node_of(size("fixed", 3, 3)))


def movements(x):
    rows, columns = x.shape
    yield from (on(x, Ops.RESHAPE, shape) for shape in [x.shape, (columns, rows)])
    yield from (on(x, Ops.PERMUTE, axes) for axes in [(0, 1), (1, 0)])
    yield from (on(x, Ops.FLIP, axes) for axes in [(), (1,), (0, 1)])
    yield on(x, Ops.EXPAND, tuple(3 if extent == 1 else extent for extent in x.shape))
    yield on(x, Ops.PAD, spans((1, 2, rows * 2 + 1), (0, 1, columns)))
    yield on(x, Ops.SPREAD, Window(0, 1, 1, 1, rows + columns))
    yield on(x, Ops.SHRINK, spans((1, 2, rows // 2), (0, 1, columns)))
    yield on(x, Ops.SHRINK, spans((0, 1, rows), (0, 1, 0)))
    yield on(x, Ops.CONCAT, 1, on(x, Ops.SHRINK, spans((0, 1, rows), (0, 1, 0))), x)
    if isinstance(rows, int) and isinstance(columns, int) and rows >= columns > 0:
        yield on(x, Ops.WINDOW, Window(0, 1, 1, 1, rows - columns + 1))


def moved_twice(dtype):
    sources = [param(0, *shape, dtype=dtype) for shape in [SHAPE, (1, 4), (4, 1), (size("n"), 2)]]
    sources += [on(UOp.const(dtype, value), Ops.EXPAND, (4, 1)) for value in (0, -0.0, 3)]
    for source in sources:
        for once in movements(source):
            yield from movements(once)
    yield on(on(param(0, 2, 3, 4, dtype=dtype), Ops.PERMUTE, (1, 2, 0)), Ops.PERMUTE, (0, 2, 1))
    yield on(on(on(param(1, dtype=dtype), Ops.RESHAPE, (1, 1)), Ops.EXPAND, (1, 2)), Ops.EXPAND, (3, 2))
    yield on(param(0, 4, dtype=dtype), Ops.SCATTER, None, param(1, 0, dtype=dtype), iota(0))


def reductions(dtype):
    ops = [op for op in (Ops.ADD, Ops.MUL, Ops.MAX, Ops.MIN, Ops.AND, Ops.OR) if op in binary_ops(dtype)]
    for extent in (0, 1, 3, size("none"), size("n", 1)):
        x = param(0, 40, extent, dtype=dtype)
        for source in (x, *(on(c, Ops.EXPAND, x.shape) for c in constants(dtype))):
            yield from (reduced(source, op, 1) for op in (*ops, Ops.ARGMAX))
        yield from (on(x, Ops.CUMULATIVE, Reduction(op, (1,))) for op in ops)


SOME = (dtypes.bool, dtypes.int8, dtypes.uint64, dtypes.float32)
FAMILIES = [
    *((family, dtype) for family in (with_constants, with_variables) for dtype in dtypes.ALL),
    *((with_bounds, dtype) for dtype in (dtypes.int8, dtypes.uint8, dtypes.int64)),
    *((reductions, dtype) for dtype in SOME),
    *((moved_twice, dtype) for dtype in (dtypes.int8, dtypes.float32)),
]
