"""Reductions that have a closed form."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import (
    coefficient_of,
    index_of,
    lower,
    maximum,
    minimum,
    node_of,
    ranges_of,
    tested_index,
    within,
)
from jitgrad.ir.payloads import identity
from jitgrad.rewrite import PatternMatcher, UPat
from jitgrad.schedule.rangeify.expressions import exact_index
from jitgrad.schedule.ranges import extent_of, fold, nodes_of, reindex


def _without(node: UOp, axis: UOp, value: UOp) -> UOp:
    return fold(node.arg, value, [other for other in node.bound_ranges if other is not axis])


def _times(value: UOp, count: UOp) -> UOp:
    """The sum of `count` copies, which for no copies is zero whatever the value."""
    total = value * count.cast(value.dtype)
    total = total + 0 if value.dtype.is_float else total  # a sum starts from +0.0
    return total if count.vmin > 0 else (count > 0).where(total, 0)


def fold_of_nothing(node: UOp) -> UOp | None:
    empty = any(extent_of(axis) == 0 for axis in node.bound_ranges)
    return UOp.const(node.dtype, 0 if node.arg is Ops.ARGMAX else identity(node.arg, node.dtype)) if empty else None


def unused_range(node: UOp) -> UOp | None:
    """Summing what does not vary is a product, and its maximum is itself."""
    value = node.src[0]
    for axis in node.bound_ranges:
        if axis not in value.ranges:
            if node.arg is Ops.ADD:
                return _times(_without(node, axis, value), axis.src[0])
            if node.arg is not Ops.MUL and lower(extent_of(axis)) > 0:
                return _without(node, axis, value)
    return None


def sum_of_positions(node: UOp) -> UOp | None:
    """The sum of an arithmetic progression of integers."""
    index = exact_index(node.src[0])
    for axis in node.bound_ranges if index is not None and node.dtype is dtypes.int64 else ():
        assert index is not None
        step, count = coefficient_of(index, axis), extent_of(axis)
        first = index - step * index_of(axis)
        if isinstance(count, int) and axis not in ranges_of((first, step)):
            return _without(node, axis, node_of(first) * count + node_of(step) * (count * (count - 1) // 2))
    return None


def sum_over_interval(node: UOp, condition: UOp, value: UOp) -> UOp | None:
    """Summing a fixed value on one side of a bound multiplies it by that side's length."""
    tested = tested_index(condition)
    for axis in node.bound_ranges if tested is not None else ():
        assert tested is not None
        sign, extent = coefficient_of(tested, axis), extent_of(axis)
        rest = tested - sign * index_of(axis)
        if sign in (1, -1) and axis not in value.ranges | ranges_of([rest]):
            count = minimum(maximum(extent + rest if sign == 1 else rest + 1, 0), extent)
            return _without(node, axis, _times(value, node_of(count)))
    return None


def one_hot_pick(node: UOp, position: UOp, wanted: UOp, value: UOp) -> UOp | None:
    """Summing a value where a range equals an index reads it at that index."""
    for axis in node.bound_ranges:
        extent = extent_of(axis)
        if exact_index(position) != index_of(axis) or axis in wanted.ranges or lower(extent) < 1:
            continue
        if wanted.dtype is dtypes.uint64 or any(axis in inner.ranges for inner in nodes_of(value, Ops.FOLD)):
            continue
        place = index_of(wanted.cast(dtypes.int64))
        safe = node_of(place).maximum(0).minimum(node_of(extent - 1))
        picked = reindex(value, {axis: safe}, free=axis)
        return _without(node, axis, within(place, extent).where(_times(picked, node_of(1)), 0))
    return None


def scan_of_constant(node: UOp, value: UOp, axis: UOp) -> UOp | None:
    return _times(value, node_of(index_of(axis) + 1)) if axis not in value.ranges else None


def _selected(node: UOp) -> tuple[UOp, UOp] | None:
    """The condition and value of a sum's terms, if the rest are zero."""
    term = node.src[0]
    if term.op is Ops.WHERE and term.src[2].op is Ops.CONST and term.src[2].arg == 0:
        return term.src[0], term.src[1]
    if term.op is Ops.CAST and term.src[0].dtype is dtypes.bool:
        return term.src[0], UOp.const(term.dtype, 1)
    return None


def selective_sum(node: UOp) -> UOp | None:
    if (selected := _selected(node)) is None:
        return None
    condition, value = selected
    if condition.op is Ops.EQ and condition.src[0].dtype.is_integer:
        left, right = condition.src
        return one_hot_pick(node, left, right, value) or one_hot_pick(node, right, left, value)
    return sum_over_interval(node, condition, value)


closed_forms = PatternMatcher(
    [
        (UPat(Ops.FOLD, name="node"), fold_of_nothing),
        (UPat(Ops.FOLD, name="node"), unused_range),
        (UPat(Ops.FOLD, arg=Ops.ADD, name="node"), sum_of_positions),
        (UPat(Ops.FOLD, arg=Ops.ADD, name="node"), selective_sum),
        (UPat(Ops.SCAN, src=(UPat.var("value"), UPat.var("axis")), arg=Ops.ADD, name="node"), scan_of_constant),
    ]
)
