"""Skip the part of a block that a mask hides, such as the keys after a block of queries in causal attention.

Beyond some bound a condition on positions is false all over the block. If the constants that this leaves are the
identities of the reductions that they reach, that part need not be computed. NaN and infinity there no longer spread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import coefficient_of, index_of, maximum, minimum, node_of, ranges_of, tested_index, upper
from jitgrad.ir.payloads import Index, identity
from jitgrad.schedule.plan import Kernel, varies_by_block
from jitgrad.schedule.ranges import extent_of, new_range, reindex, stride_of


class Live(NamedTuple):
    """Of an axis of `extent` steps, those from `start` up to `stop` may pass a condition."""

    start: Index
    stop: Index
    extent: Index


def _live_parts(condition: UOp) -> Iterator[tuple[UOp, Live]]:
    """For each whole axis in a condition `0 <= index`, where the block leaves it a chance to hold."""
    index = tested_index(condition)
    steps = {axis: coefficient_of(index, axis) for axis in condition.ranges} if index is not None else {}
    for axis, sign in steps.items():
        extent = extent_of(axis)
        assert index is not None
        is_whole = not varies_by_block(axis)
        if sign in (1, -1) and is_whole and all(isinstance(step, int) for step in steps.values()):
            best = index - sum((step * index_of(other) for other, step in steps.items()), start=0)
            best += sum(max(upper(step), 0) * other.vmax for other, step in steps.items() if other is not axis)
            if varies_by_block(node_of(best)) and not ranges_of([best]):
                start = maximum(minimum(-best, extent), 0) if sign == 1 else 0
                yield axis, Live(start, extent if sign == 1 else minimum(best + 1, extent), extent)


def _sum(*terms: Any) -> Any:
    return -math.inf if -math.inf in terms else None


def _product(a: Any, b: Any) -> Any:
    return 0 if 0 in (a, b) else -math.inf if a == -math.inf and b is not None and b > 0 else None


_HIDDEN: dict[Ops, Callable[..., Any]] = {
    Ops.WHERE: lambda condition, a, b: (a if a == b else None) if condition is None else a if condition else b,
    Ops.AND: lambda a, b: False if a is False or b is False else None,
    Ops.NOT: lambda a: not a if isinstance(a, bool) else None,
    Ops.ADD: _sum,
    Ops.SUB: lambda a, b: _sum(a),
    Ops.CAST: lambda a: 0 if a == 0 else None,
    Ops.NEG: lambda a: 0 if a == 0 else None,
    Ops.MUL: _product,
    Ops.FMA: lambda a, b, c: _sum(_product(a, b), c),
    Ops.DIV: lambda a, b: 0 if a == 0 else _product(a, b) if a == -math.inf else None,
    Ops.EXP: lambda a: 0 if a == -math.inf else None,
}
"""An operation's value in the hidden part, given its sources' there. None is an unknown value."""


def vanishes_without(value: UOp, condition: UOp) -> bool:
    """Whether a value is zero wherever a condition fails."""
    values: dict[UOp, Any] = {condition: False}
    for node in value.toposort():
        if node.op is Ops.CONST or node.op in _HIDDEN:
            values[node] = node.arg if node.op is Ops.CONST else _HIDDEN[node.op](*map(values.get, node.src))
    return bool(values.get(value) == 0)


def _hidden_values(kernel: Kernel, axis: UOp, live: Live, known: Mapping[UOp, tuple[Any, Index]]) -> dict[UOp, Any]:
    values: dict[UOp, Any] = {}
    for node in kernel.nodes:
        if node.op is Ops.CONST:
            values[node] = node.arg
        elif node.op is Ops.LOAD and node.src[0] in known and stride_of(node, axis) == known[node.src[0]][1]:
            values[node] = known[node.src[0]][0]
        elif node.op is Ops.LE and (axis, live) in _live_parts(node):
            values[node] = False
        elif node.op in _HIDDEN and axis in node.ranges:
            values[node] = _HIDDEN[node.op](*map(values.get, node.src))
    return values


def _runs_along(load: UOp, live: Live, stride: Index) -> UOp | None:
    """The range by which a load reads the whole masked axis of a buffer, in order."""
    whole = [axis for axis in load.ranges if extent_of(axis) == live.extent and stride_of(load, axis) == stride]
    return whole[0] if len(whole) == 1 else None


def _axes_to_cut(kernels: Sequence[Kernel], local: frozenset[UOp], live: Live) -> dict[Kernel, set[UOp]] | None:
    known: dict[UOp, tuple[Any, Index]] = {}
    cuts: dict[Kernel, set[UOp]] = {}
    for kernel in kernels:
        (store,) = kernel.body.src
        found = [_runs_along(load, live, known[load.src[0]][1]) for load in kernel.loads if load.src[0] in known]
        found += (
            axis for node in kernel.nodes if node.op is Ops.LE for axis, part in _live_parts(node) if part == live
        )
        cuts[kernel] = {axis for axis in found if axis}
        if None in found or len(cuts[kernel]) > 1:
            return None
        for axis in cuts[kernel]:
            values = _hidden_values(kernel, axis, live, known)
            for node in (node for node in kernel.folds if axis in node.bound_ranges):
                if node.arg is Ops.ARGMAX or values.get(node.src[0]) != identity(node.arg, node.dtype):
                    return None
            if axis in store.bound_ranges:
                if (
                    values.get(store.src[2]) is None
                    or store.src[0] not in local
                    or not (step := stride_of(store, axis))
                ):
                    return None
                known[store.src[0]] = values[store.src[2]], step
    for kernel in reversed(kernels):  # what only the live part reads need not be computed beyond it either
        (store,) = kernel.body.src
        loads = [(reader, load) for reader in kernels for load in reader.loads if load.src[0] is store.src[0]]
        for axis in store.bound_ranges if store.src[0] in local and not cuts[kernel] else ():
            step, rebound = stride_of(store, axis), any(axis in node.bound_ranges for node in kernel.folds)
            if step and not rebound and all(_runs_along(load, live, step) in cuts[reader] for reader, load in loads):
                cuts[kernel] = {axis}
    return cuts


def skip_masked(kernels: Sequence[Kernel], local: frozenset[UOp]) -> list[Kernel]:
    """`local` are the buffers that only these kernels use."""
    conditions = (node for kernel in kernels for node in kernel.nodes if node.op is Ops.LE)
    for live in dict.fromkeys(part for condition in conditions for _, part in _live_parts(condition)):
        if cuts := _axes_to_cut(kernels, local, live):
            return [_cut(kernel, cuts[kernel], live) for kernel in kernels]
    return list(kernels)


def _cut(kernel: Kernel, axes: set[UOp], live: Live) -> Kernel:
    parts = {axis: new_range(axis.arg, maximum(live.stop - live.start, 0)) for axis in axes}
    values = {axis: node_of(live.start + index_of(part)) for axis, part in parts.items()}
    return replace(kernel, body=reindex(kernel.body, values, {axis: (part,) for axis, part in parts.items()}))
