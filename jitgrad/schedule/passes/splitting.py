"""Cut kernels apart: a large reduction into partial ones that threads can share, and a kernel with too many inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import ceil_div, index_of, minimum, node_of
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.attention import Chain
from jitgrad.schedule.analysis.contraction import Contraction, contiguous_axis, main_load, streamed_matrix
from jitgrad.schedule.costs import SERIAL_POINTS
from jitgrad.schedule.plan import Kernel, Plan, Step, arguments_of, spill, varies_by_block
from jitgrad.schedule.rangeify.layout import CHANNEL_UNIT
from jitgrad.schedule.ranges import (
    as_laid_out,
    distance,
    estimate,
    extent_of,
    fold,
    new_range,
    nodes_of,
    points,
    reindex,
)
from jitgrad.schedule.reshaping import unused_numbers

TASKS_PER_CORE = 4
BLOCKS_PER_CORE = 8
"""As many blocks of 256 threads as a multiprocessor holds."""
SLAB_ROWS = 96
"""A matrix that a vector runs down is read in slabs of whole rows. Their sums are about a hundredth more to move."""
LONG_CONTRACTION = 4096
"""From here on, tasks that each read all of an operand cost more than a second kernel does."""


def cut_range(axis: UOp, parts: int, numbers: Iterator[int], unit: int = 1) -> tuple[UOp, list[UOp], Index]:
    """A range over about so many parts of `axis`, one through a part unless that is one step, and where they stand."""
    extent = extent_of(axis)
    chunk = -(-estimate(extent) // parts)
    chunk += -chunk % (64 if chunk > 256 else unit)  # whole vectors
    part = new_range(next(numbers), ceil_div(extent, chunk))
    start = index_of(part) * chunk
    length: Index = chunk if extent % chunk == 0 else minimum(chunk, extent - start)
    inner = [] if length == 1 else [new_range(next(numbers), length)]
    return part, inner, start + sum(map(index_of, inner))


def split_reductions(plan: Plan, target: Target) -> Plan:
    return plan.expanded(lambda step: _split(step, plan, target))


def _split(step: Step, plan: Plan, target: Target) -> Iterator[Step]:
    if isinstance(step, Kernel) and not (target.is_gpu and Chain.find(step.body)):
        stored = step.body.src[0].bound_ranges
        for node in step.body.toposort(lambda node: node.op is not Ops.FOLD):
            axes = [axis for axis in stored if axis in node.ranges]
            if _may_split(node, stored) and (parts := _parts_wanted(node, axes, target)) > 1:
                unit = CHANNEL_UNIT if target.is_gpu else 1
                partial, final = _two_steps(node, axes, parts, unused_numbers(step.body), plan, unit)
                kernel = Kernel.of(*partial, like=step, reason="threads share a long reduction")
                yield replace(kernel, alone=_runs_down_matrix(node, target))
                step = replace(step, body=reindex(step.body, {node: final}))
    yield step


def _may_split(node: UOp, stored: Sequence[UOp]) -> bool:
    """One that is broadcast over some of the stored axes may, unless it is part of the work on a row."""
    if node.op is not Ops.FOLD or not node.ranges <= set(stored):
        return False
    is_apart = len(nodes_of(node, Ops.FOLD)) == 1 and set(stored).isdisjoint(node.bound_ranges)
    return node.ranges == set(stored) or (is_apart and points(node.bound_ranges) > points(stored))


def blocks_wanted(node: UOp, kept: Sequence[UOp], reduced: Sequence[UOp], target: Target) -> int:
    """The parts to cut a reduction or a scan into on a GPU, where a whole block can work on one result."""
    blocks = max(points(kept) // (target.warp_size if contiguous_axis(main_load(node)) in kept else 1), 1)
    share = max(points(inner.src[0].ranges) for inner in nodes_of(node, Ops.FOLD, Ops.SCAN)) // blocks
    if blocks >= 2 * target.cores or share < SERIAL_POINTS // 2:
        return 1
    return min(-(-BLOCKS_PER_CORE * target.cores // blocks), share // (SERIAL_POINTS // 8), points(reduced))


def _shares_of_depth(node: UOp, axes: list[UOp], target: Target) -> int:
    """A skinny product on a GPU: enough parts to give each multiprocessor a tile of 64 by 64, or two."""
    depth = points(node.bound_ranges)
    parts = min(2 * target.cores // max(-(-points(axes) // 64**2), 1), 8 * depth // LONG_CONTRACTION)
    return parts if parts > 3 and depth >= LONG_CONTRACTION else 1


def _runs_down_matrix(node: UOp, target: Target) -> bool:
    """Whether a reduction on a CPU would read a matrix in strips, since its rows are too wide for the registers."""
    row = None if target.is_gpu or varies_by_block(node) else contiguous_axis(streamed_matrix(node))
    room = target.vector_registers // 2 * target.vector_bytes // node.dtype.itemsize
    return row is not None and row in node.ranges and points([row]) > room


def _parts_wanted(node: UOp, axes: list[UOp], target: Target) -> int:
    """More than one if the result has too few elements to give each thread tasks of its own."""
    if target.is_gpu and Contraction.find(node, axes):
        return _shares_of_depth(node, axes, target)
    if target.is_gpu:
        return blocks_wanted(node, axes, node.bound_ranges, target)
    work = max(points(inner.src[0].ranges) for inner in nodes_of(node, Ops.FOLD))
    vector = target.vector_bytes // node.src[0].dtype.itemsize
    if _runs_down_matrix(node, target):
        return min(TASKS_PER_CORE * target.cores, points(node.bound_ranges) // SLAB_ROWS)
    if Contraction.find(node, axes):
        tile = target.vector_registers * vector * (1 if points(node.bound_ranges) < LONG_CONTRACTION else 4)
        tasks, work = points(axes) // tile, work // vector
    else:
        tasks = points(axes) // (16 * vector if contiguous_axis(main_load(node)) in axes else 1)
    if tasks >= 2 * target.cores or target.cores == 1 or points(node.bound_ranges) < 1024:
        return 1
    return min(TASKS_PER_CORE * target.cores, work // (SERIAL_POINTS // 2), points(node.bound_ranges) // 64)


def _two_steps(
    node: UOp, axes: list[UOp], parts: int, numbers: Iterator[int], plan: Plan, unit: int
) -> tuple[list[UOp], UOp]:
    """The stores of the partial results, and the expression that combines them.

    A part of the axis that memory runs along is a multiple of `unit`.
    """
    source = main_load(node)
    long = [axis for axis in node.bound_ranges if points([axis]) >= parts] or list(node.bound_ranges)
    cut = max(long, key=lambda axis: distance(source, axis) if source else 0)
    part, inner, place = cut_range(
        cut, parts, numbers, unit if cut in map(contiguous_axis, nodes_of(node, Ops.LOAD)) else 1
    )
    value = reindex(node.src[0], {cut: node_of(place)}, free=cut)
    reduced = [new for axis in node.bound_ranges for new in (inner if axis is cut else [axis])]
    outer = [part, *as_laid_out(axes, None if _is_product(node) else source)]
    if node.arg is not Ops.ARGMAX:
        written, partial = spill(fold(node.arg, value, reduced), outer, plan)
        return [written], fold(node.arg, partial, [part])
    write_best, best = spill(fold(Ops.MAX, value, reduced), outer, plan)
    write_place, found = spill(
        fold(Ops.ARGMAX, value, reduced) + node_of(place - sum(map(index_of, inner))), outer, plan
    )
    return [write_best, write_place], reindex(found, {part: fold(Ops.ARGMAX, best, [part])})


def _is_product(node: UOp) -> bool:
    return Contraction.find(node, node.ranges) is not None


def limit_arguments(plan: Plan, target: Target) -> Plan:
    return plan.expanded(lambda step: _within_limit(step, plan, target.max_arguments))


def _within_limit(step: Step, plan: Plan, limit: int) -> Iterator[Step]:
    """Store the widest expression that fits, for as long as the kernel takes too many buffers."""
    while isinstance(step, Kernel) and len(arguments_of(step.body)) > limit:
        taken: dict[UOp, frozenset[UOp]] = {}
        for node in step.nodes:
            own = [node] if node.op in (Ops.MEMORY, Ops.SIZE) else []
            taken[node] = frozenset(own).union(*(taken[source] for source in node.src))
        values = [node for node in step.nodes if node.dtype.itemsize and node.op not in (Ops.MEMORY, Ops.SCAN)]
        widest = max((node for node in values if len(taken[node]) < limit), key=lambda node: len(taken[node]))
        written, read = spill(widest, sorted(widest.ranges, key=lambda axis: axis.arg), plan)
        yield Kernel.of(written, like=step, reason="its reader would take too many buffers")
        step = replace(step, body=reindex(step.body, {widest: read}))
    yield step
