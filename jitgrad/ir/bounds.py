"""Interval analysis: the bounds of an integer or bool node, given those of its sources."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from jitgrad.ir.opcodes import MOVEMENT, Ops
from jitgrad.ir.payloads import Index

if TYPE_CHECKING:
    from jitgrad.ir.uop import UOp

Bounds: TypeAlias = tuple[Any, Any]


def bounds_of(node: UOp) -> Bounds:
    """A result that may wrap around can be any value of its dtype."""
    dtype = node.dtype
    if node.op is Ops.CONST and node.arg == node.arg:
        return node.arg, node.arg
    if dtype.kind == "void":
        return 0, 0
    found = None if dtype.is_float else unwrapped_bounds(node)
    if found is None or found[0] < dtype.lowest or found[1] > dtype.highest:
        return dtype.lowest, dtype.highest
    return found


def unwrapped_bounds(node: UOp) -> Bounds | None:
    """The bounds if integers had no width, where they are known."""
    if node.op in _OF_NODE:
        return _OF_NODE[node.op](node)
    if node.op in _OF_SOURCES and not any(source.dtype.is_float for source in node.src):
        return _OF_SOURCES[node.op](*(source.bounds for source in node.src))
    return None


def product_bounds(coefficient: int, factors: Iterable[UOp]) -> Bounds:
    low = high = coefficient
    for factor in factors:
        least, greatest = factor.bounds
        if low == high:
            low, high = (low * least, low * greatest) if low > 0 else (low * greatest, low * least)
        else:
            low, high = _corners(int.__mul__, (low, high), (least, greatest))
    return low, high


def _corners(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
    values = (function(a[0], b[0]), function(a[0], b[1]), function(a[1], b[0]), function(a[1], b[1]))
    return min(values), max(values)


def _hull(*intervals: Bounds) -> Bounds:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _below(extent: Index) -> Bounds:
    return 0, max((extent if isinstance(extent, int) else extent.bounds[1]) - 1, 0)


def _affine(node: UOp) -> Bounds:
    constant, terms = node.arg
    parts = [product_bounds(coefficient, (node.src[place] for place in places)) for coefficient, places in terms]
    return constant + sum(low for low, _ in parts), constant + sum(high for _, high in parts)


def _reduce(node: UOp) -> Bounds | None:
    source = node.src[0]
    if node.arg.op is Ops.ARGMAX:
        return _below(source.shape[node.arg.axes[0]])
    filled = all(isinstance(extent, int) and extent > 0 for extent in source.shape)
    return source.bounds if filled and node.arg.op in (Ops.MAX, Ops.MIN) else None


def _cast(node: UOp) -> Bounds | None:
    return None if node.src[0].dtype.is_float else node.src[0].bounds


def _not(node: UOp) -> Bounds:
    ones = -1 if node.dtype.kind == "int" else node.dtype.highest
    return ones - node.src[0].vmax, ones - node.src[0].vmin


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    return 0, min(a[1], b[1] - 1) if a[0] >= 0 else b[1] - 1


def _positive(b: Bounds) -> Bounds:
    return max(b[0], 1), max(b[1], 1)


def _shift(function: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds | None]:
    return lambda a, b: _corners(function, a, b) if b[0] >= 0 and b[1] < 64 else None


def _and(a: Bounds, b: Bounds) -> Bounds | None:
    limits = [high for low, high in (a, b) if low >= 0]
    return (0, min(limits)) if limits else None


def _or(a: Bounds, b: Bounds) -> Bounds | None:
    return (0, (1 << max(a[1], b[1]).bit_length()) - 1) if min(a[0], b[0]) >= 0 else None


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


_OF_NODE: dict[Ops, Callable[[UOp], Bounds | None]] = {
    **dict.fromkeys((*MOVEMENT, Ops.GATHER, Ops.CHECK, Ops.STORED, Ops.DETACH), lambda node: node.src[0].bounds),
    **dict.fromkeys((Ops.PAD, Ops.SPREAD), lambda node: _hull(node.src[0].bounds, (0, 0))),
    Ops.SIZE: lambda node: (node.arg.low, node.arg.high),
    Ops.IOTA: lambda node: _below(node.shape[0]),
    Ops.THREAD: lambda node: _below(node.arg),
    Ops.RANGE: lambda node: _below(node.src[0].vmax),
    Ops.VARIABLE: lambda node: node.arg.bounds,
    Ops.AFFINE: _affine,
    Ops.REDUCE: _reduce,
    Ops.CAST: _cast,
    Ops.NOT: _not,
}

_OF_SOURCES: dict[Ops, Callable[..., Bounds | None]] = {
    Ops.NEG: lambda a: (-a[1], -a[0]),
    Ops.ABS: lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    Ops.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    Ops.SUB: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    Ops.MUL: lambda a, b: _corners(int.__mul__, a, b),
    Ops.FLOORDIV: lambda a, b: _corners(int.__floordiv__, a, b) if b[0] > 0 else None,
    Ops.MOD: lambda a, b: _remainder(a, b) if b[0] > 0 else None,
    Ops.IDIV: lambda a, b: _corners(int.__floordiv__, a, _positive(b)),
    Ops.IMOD: lambda a, b: _remainder(a, _positive(b)),
    Ops.MAX: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    Ops.MIN: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    Ops.SHL: _shift(int.__lshift__),
    Ops.SHR: _shift(int.__rshift__),
    Ops.AND: _and,
    Ops.OR: _or,
    Ops.XOR: _or,
    Ops.LT: lambda a, b: (a[1] < b[0], a[0] < b[1]),
    Ops.LE: lambda a, b: (a[1] <= b[0], a[0] <= b[1]),
    Ops.EQ: _equal,
    Ops.NE: lambda a, b: (not _equal(a, b)[1], not _equal(a, b)[0]),
    Ops.WHERE: lambda condition, a, b: _hull(a, b),
    Ops.CONCAT: _hull,
}
