"""Kernels with several outputs: join a kernel to the one that feeds it, or to a sibling that reads the same data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import lru_cache

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, coefficient_of, divide, index_of, lone_atom, node_of, ranges_of
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink
from jitgrad.schedule.analysis.contraction import Contraction, contiguous_axis, main_load, streamed_matrix
from jitgrad.schedule.costs import MAX_FOLDS, MAX_NODES, SERIAL_POINTS, is_worth_sharing, length_of
from jitgrad.schedule.passes.packing import constant_buffers
from jitgrad.schedule.plan import Kernel, Plan, Step, may_fail, writes_only
from jitgrad.schedule.ranges import (
    TINY_EXTENT,
    estimate,
    extent_of,
    new_range,
    nodes_of,
    points,
    reindex,
    row_axes,
)
from jitgrad.schedule.reshaping import simplify_ranges, unused_numbers

LOOK_BACK = 48
"""How many steps back a partner is sought, which keeps the pass linear."""
MAX_STREAMS = 16
"""Beyond this many buffers at once, the prefetchers and the registers for addresses run out."""
TABLE_REUSE = 8
"""A table that is made of positions alone stays one if each entry is read so often, or each row would work it out."""


def fuse_kernels(plan: Plan, target: Target) -> Plan:
    writers = plan.writer_counts()
    constants = constant_buffers(plan)
    ahead: list[Step] = []  # what depends on constants alone is done just once, so it joins nothing else
    rest: list[Step] = []
    for step in plan.steps:
        done = ahead if writes_only(step, constants) else rest
        done.append(step)
        place: int | None = len(done) - 1
        while place is not None:
            place = _join_earlier(done, place, writers, target)
    return drop_dead_stores(plan.with_steps(ahead + rest))


def drop_dead_stores(plan: Plan) -> Plan:
    needed = set(plan.outputs)
    kept: list[Step] = []
    for step in reversed(plan.steps):
        if isinstance(step, Kernel) and not step.writes <= needed:
            step = replace(step, body=sink(store for store in step.body.src if store.src[0] in needed))
        if not isinstance(step, Kernel) or step.body.src:
            kept.append(step)
            needed |= step.reads
    return plan.with_steps(reversed(kept))


def _join_earlier(steps: list[Step], place: int, writers: Counter[UOp], target: Target) -> int | None:
    """Join the kernel at `place` to an earlier one, if any suits, and give the place of the result."""
    late = steps[place]
    if not isinstance(late, Kernel) or late.is_ordered or late.alone:
        return None
    needed: list[Step] = []  # the steps in between that `late` must follow, and what they read and write
    reads: set[UOp] = set()
    writes: set[UOp] = set()
    for back in range(place - 1, max(place - LOOK_BACK, 0) - 1, -1):
        early = steps[back]
        if may_fail(early):
            break
        blocked = _conflicts(early, reads, writes)
        if isinstance(early, Kernel) and not blocked and (joined := _join(early, late, writers, target)):
            others = [step for step in steps[back + 1 : place] if step not in needed]
            steps[back : place + 1] = [*reversed(needed), joined, *others]
            return back + len(needed)
        if blocked or _conflicts(early, late.reads, late.writes):
            needed.append(early)
            reads |= early.reads
            writes |= early.writes
    return None


def _conflicts(first: Step, reads: Set[UOp], writes: Set[UOp]) -> bool:
    """Whether what reads and writes these buffers must stay after a step."""
    return not (first.writes.isdisjoint(reads) and first.writes.isdisjoint(writes) and first.reads.isdisjoint(writes))


def _may_join(early: Kernel, late: Kernel, writers: Counter[UOp], target: Target) -> bool:
    """What can be told without building the joined kernel."""
    passed, folds = early.writes & late.reads, len(early.folds) + len(late.folds)
    if (not passed and early.reads.isdisjoint(late.reads)) or early.is_ordered or early.alone:
        return False
    if any(writers[memory] > 1 for memory in passed) or late.writes & (early.reads | early.writes):
        return False
    if not early.reads and _domain(late.body) > max(TABLE_REUSE * _domain(early.body), SERIAL_POINTS):
        return False
    streams = (early.reads | late.reads | early.writes | late.writes) - passed
    if _length(early.body) + _length(late.body) > MAX_NODES or folds > MAX_FOLDS:
        return False
    if len(streams) > min(MAX_STREAMS, target.max_arguments):
        return False
    if _is_contraction(early.body) or _is_contraction(late.body):
        return folds == 1 and bool(passed)
    return bool(passed) or not (early.folds and late.folds) or _row_count(early.body) == _row_count(late.body)


@lru_cache(maxsize=2 * LOOK_BACK)
def _length(body: UOp) -> int:
    return sum(map(length_of, body.toposort()))


def _domain(body: UOp) -> int:
    return max(points(store.bound_ranges) for store in body.src)


@lru_cache(maxsize=2 * LOOK_BACK)
def _row_count(body: UOp) -> int:
    return points(row_axes(body))


def _join(early: Kernel, late: Kernel, writers: Counter[UOp], target: Target) -> Kernel | None:
    if not _may_join(early, late, writers, target):
        return None
    if passed := early.writes & late.reads:
        stores = {store.src[0]: store for store in early.body.src}
        links = [(stores[load.src[0]], load) for load in late.loads if load.src[0] in passed]
    else:
        source = main_load(late.body)
        alike = (e for e in late.loads if source and (e.src[0], e.ranges) == (source.src[0], source.ranges))
        pairs = [(other, load) for load in alike for other in early.loads if other.src[0] is load.src[0]]
        links = sorted(pairs, key=lambda pair: pair[0].src[1] is not pair[1].src[1])[:1]
    if not links:
        return None
    theirs, ours = max(links, key=lambda link: len(link[0].src[1].ranges))
    for early_hosts in (True, False) if early.folds and not late.folds else (False, True):
        host, guest = (early, late) if early_hosts else (late, early)
        moved = _moved(guest.body, *((ours, theirs) if early_hosts else (theirs, ours)), host.body)
        body = moved and _forwarded(*((early.body, moved) if early_hosts else (moved, late.body)))
        if body and _keeps_its_speed(body := simplify_ranges(body), (early, late), target):
            joined = (*early.reasons.items(), *late.joined_reasons)
            return Kernel(body, early.origins | late.origins, late.reason, joined_reasons=joined)
    return None


@lru_cache(maxsize=2 * LOOK_BACK)
def _is_contraction(body: UOp) -> bool:
    return Contraction.of_kernel(body) is not None


@lru_cache(maxsize=256)
def _digits(access: UOp) -> tuple[list[tuple[UOp, Index]], Index] | None:
    """The ranges of an access with their strides, and its first place, if it visits a dense block once."""
    index = index_of(access.src[1])
    axes = sorted(access.src[1].ranges, key=lambda axis: estimate(coefficient_of(index, axis)))
    digits: list[tuple[UOp, Index]] = []
    stride: Index = 1
    for axis in axes:
        digits.append((axis, stride))
        index, stride = index - index_of(axis) * stride, stride * extent_of(axis)
    return None if ranges_of([index]) or ranges_of([stride]) else (digits, index)


def _moved(guest: UOp, own: UOp, other: UOp, host: UOp) -> UOp | None:
    """The guest's stores over the host's ranges, such that its access `own` falls where the host's `other` does."""
    ours, theirs = _digits(own), _digits(other)
    if own.src[1] is other.src[1]:
        values = {axis: axis for axis in own.src[1].ranges}
    elif ours and theirs and ours[1] == theirs[1] and _span(ours[0]) == _span(theirs[0]):
        place = index_of(other.src[1]) - theirs[1]
        values = {axis: node_of(divide(divide(place, stride)[0], extent_of(axis))[1]) for axis, stride in ours[0]}
    else:
        return None
    host_axes = sorted(other.src[1].ranges, key=lambda axis: axis.arg)
    guest_axes = nodes_of(guest, Ops.RANGE)
    if any(axis.src[0].ranges for axis in guest_axes):
        return guest if all(axis is value for axis, value in values.items()) else None
    binders: dict[UOp, Sequence[UOp]] = {}
    if not all(lone_atom(index_of(value)) in host_axes for value in values.values()):
        bound = {node: set(node.bound_ranges) & values.keys() for node in nodes_of(guest, Ops.STORE, Ops.FOLD)}
        if any(axes and (axes != values.keys() or node.arg is Ops.ARGMAX) for node, axes in bound.items()):
            return None
        binders = dict.fromkeys(values, ()) | {next(iter(values)): host_axes}
    spare = [axis for axis in nodes_of(host, Ops.RANGE) if axis not in host_axes]
    numbers = unused_numbers(guest, host)
    for axis in guest_axes:  # like ranges get one name, so that what the two kernels share is computed once
        if axis not in values:
            twin = next((other for other in spare if other.src == axis.src), None)
            values[axis] = twin or new_range(next(numbers), extent_of(axis))
            spare = [other for other in spare if other is not twin]
    return reindex(guest, values, binders)


def _span(digits: list[tuple[UOp, Index]]) -> Index:
    return digits[-1][1] * extent_of(digits[-1][0]) if digits else 1


def _forwarded(early: UOp, late: UOp) -> UOp | None:
    """Both kernels' stores, with the later one's loads of what the earlier stores replaced by the values."""
    stores = {store.src[0]: store for store in early.src}
    values = {}
    for load in nodes_of(late, Ops.LOAD):
        if store := stores.get(load.src[0]):
            if store.src[1] is not load.src[1] or load.src[2] is not TRUE or store.src[3] is not TRUE:
                return None
            values[load] = store.src[2]
    return sink(early.src + reindex(late, values).src)


def _keeps_its_speed(body: UOp, parts: Sequence[Kernel], target: Target) -> bool:
    """Whether a joined kernel is still of one family, computes no reduction twice, and gives the threads work."""
    if len(nodes_of(body, Ops.IDIV, Ops.IMOD)) > sum(len(nodes_of(p.body, Ops.IDIV, Ops.IMOD)) for p in parts):
        return False
    domains = {frozenset(store.bound_ranges) for store in body.src}
    if any(_is_contraction(part.body) for part in parts):
        found = Contraction.of_kernel(body) if len(domains) == 1 else None
        return found is not None and sum(len(part.folds) for part in parts) == 1
    folds = nodes_of(body, Ops.FOLD)
    if not folds:
        return len(domains) == 1
    rows = row_axes(body)
    for store in body.src:
        outermost = (node for node in store.toposort(lambda node: node.op is not Ops.FOLD) if node.op is Ops.FOLD)
        if any(node.ranges not in (rows, frozenset(store.bound_ranges)) for node in outermost):
            return False
    nested = ((outer, inner) for outer in folds for inner in nodes_of(outer.src[0], Ops.FOLD))
    if any(inner.ranges & set(outer.bound_ranges) and not outer.ranges <= inner.ranges for outer, inner in nested):
        return False
    if target.is_gpu and _steps_in_turn(body) > max(TINY_EXTENT, *(_steps_in_turn(part.body) for part in parts)):
        return False
    elements = max(map(points, [*domains, *(node.src[0].ranges for node in folds)]))
    streams = any(streamed_matrix(node) for part in parts for node in part.folds)
    if not streams and not is_worth_sharing(elements, _tasks(body, target), target):
        return True
    enough = target.cores * (2 if target.is_gpu else 1)
    return _tasks(body, target) >= min(enough, max(_tasks(part.body, target) for part in parts))


def _steps_in_turn(body: UOp) -> int:
    """Those that a GPU's thread takes alone in a sweep that stores, where its group runs along just one axis."""
    rows = row_axes(body)
    sweeps = (sorted(points([axis]) for axis in store.bound_ranges if axis not in rows) for store in body.src)
    return max(math.prod(extents[:-1]) for extents in sweeps)


def _tasks(body: UOp, target: Target) -> int:
    """How many tasks a kernel can make. Rows that lie side by side go a few vectors to a thread or block."""
    rows = row_axes(body)
    return max(
        1,
        points(rows) // (max(target.vector_bytes, target.warp_size) if contiguous_axis(main_load(body)) in rows else 1),
    )
