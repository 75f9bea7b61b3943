"""The CPU's schedule for a Map, Rows or Ordered kernel: the vector axis, the register tile, the tasks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from jitgrad.cpu.heuristics.sweep_costs import ACCESSES, SweepCosts
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import index_of, upper
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.target import Target
from jitgrad.ir.uop import toposort
from jitgrad.schedule.analysis.axes import Axes, never_meeting
from jitgrad.schedule.analysis.contraction import contiguous_axis, main_load, streamed_matrix
from jitgrad.schedule.costs import HEAVY, OP_COSTS
from jitgrad.schedule.loops import Kind, Loop, Place, Schedule, Stage
from jitgrad.schedule.ranges import (
    bytes_touched,
    estimate,
    extent_of,
    is_open,
    is_tiny,
    kept_extent,
    longest,
    points,
    power_above,
    stride_of,
)
from jitgrad.schedule.tasks import FORK_CYCLES, cut, tasks_wanted, tile_count
from jitgrad.tile.builder import CACHE_LINE
from jitgrad.tile.picking import picked_rows
from jitgrad.tile.sweeps import RUN_LENGTH, stored_in_passing

MAX_UNROLLED = 49
"""Points of a window that are summed with no loop: 7 by 7."""
SHARING_ROWS = 4
"""Rows that share their loads. More than this gain little, and lengthen the code."""
INSTRUCTIONS_A_CYCLE = 2
PAGE_BYTES = 4096
OPEN_TASK_CYCLES = 2 * FORK_CYCLES
"""The size of a task where run-time sizes decide how many there are: the least for which a second thread pays."""
MEMORY_BYTES_A_CYCLE = 8
"""What one core gets from memory."""


def _elementwise_under(roots: Iterable[UOp]) -> list[UOp]:
    """The work of one sweep: what lies under `roots`, down to loads and reductions."""
    return toposort(roots, lambda node: node.op in ELEMENTWISE)


def _weight(roots: Iterable[UOp]) -> int:
    return sum(OP_COSTS.get(node.op, node.op is Ops.LOAD) for node in _elementwise_under(roots) if node.ranges)


class SweepPlanner:
    def __init__(self, axes: Axes, target: Target, may_pack: bool) -> None:
        self.axes, self.kernel, self.target = axes, axes.kernel, target
        self.costs = SweepCosts(axes, target, may_pack)
        self.order, self.scopes = self.costs.order, self.costs.scopes
        self.streamed = [source for node in self.kernel.folds if (source := streamed_matrix(node))]
        for matrix in self.streamed[:1] if not axes.deciding else ():  # each part of it meets all the vectors at once
            self.order = sorted(self.order, key=lambda axis: axis not in axes.rows & matrix.ranges)
        self.vectors = self._vector_axes()
        self.free = [a for a in self.order if self.costs.is_free(a) and a not in (*self.vectors, *axes.around_order)]
        self.rows = self._transposed_rows() or self._scattered_rows() or self._tile_rows()
        self.cycles = self.costs.total(self.vectors[0] if self.vectors else None, self.rows) / INSTRUCTIONS_A_CYCLE

    def _vector_axes(self) -> list[UOp]:
        """The best axis, and others that help and never meet it in one loop nest."""
        fixed = {*self.axes.in_order, *self.axes.around_order, *self.axes.deciding}
        fixed -= {self.axes.unrollable_in_order} & set(self.order[-1:])
        costs = {axis: self.costs.total(axis, {}) for axis in reversed(self.order) if axis not in fixed}
        scalar, nests = self.costs.total(None, {}), set(self.scopes.values())
        helpful = sorted((axis for axis in costs if costs[axis] < scalar), key=lambda axis: costs[axis])

        def total(axes: list[UOp]) -> float:
            return scalar - sum(scalar - costs[axis] for axis in axes)

        # An axis of the rows helps every sweep a little, and shuts out those that would each help one a lot.
        best = never_meeting(helpful, nests)
        within = never_meeting((axis for axis in helpful if axis not in self.axes.rows), nests)
        return within if 2 * total(within) < total(best) else best

    # The rows of the register tile.

    def _transposed_rows(self) -> dict[UOp, int]:
        """A square tile for the busiest access that runs across the vectors."""
        accesses = (node for node in self.scopes if node.op in ACCESSES)
        for access in sorted(accesses, key=lambda access: -points(self.scopes[access])):
            for axis in self.vectors:
                if (partner := self.costs.turned_with(access, axis)) and partner in self.free:
                    return {partner: min(self.costs.lanes, 16, power_above(points([partner])))}
        return {}

    def _scattered_rows(self) -> dict[UOp, int]:
        """A scatter along rows stays in the cache, where counting its steps would take a third of its time."""
        axis = None if self.vectors or self.kernel.body.src[0].arg.accumulate else self.axes.unrollable_in_order
        return {axis: min(4, points([axis]))} if axis and self.axes.around_order and axis is self.order[-1] else {}

    def _tile_rows(self) -> dict[UOp, int]:
        whole: dict[UOp, int] = {}
        for axis in sorted(filter(self._unrolls, self.free), key=lambda axis: -self.costs.shared[axis]):
            if isinstance(extent := extent_of(axis), int) and math.prod(whole.values()) * extent <= MAX_UNROLLED:
                whole[axis] = extent
        whole = {axis: whole[axis] for axis in self.free if axis in whole}
        candidates = [axis for axis in self.free if axis in self.axes.rows] if self.vectors else []
        light = _weight(store.src[2] for store in self.kernel.body.src) <= 4 * HEAVY
        if light and whole.keys().isdisjoint(self.axes.stored) and (sliding := list(filter(self._slides, candidates))):
            # The window's rows go innermost, so that each load is used by all the tile's rows at once.
            return {sliding[-1]: min(SHARING_ROWS, points(sliding[-1:]))} | dict(reversed(whole.items()))
        sharing = [axis for axis in candidates if self._shares_loads(axis)][-2:]
        if len(sharing) == 1 and any(map(self._reads_short_rows, self.streamed)):
            sharing = [axis for axis in sharing if axis not in self.streamed[0].ranges]
        most = SHARING_ROWS if len(sharing) < 2 or self.target.vector_registers > 16 else SHARING_ROWS - 1
        if whole or sharing:
            return whole or {axis: min(most, points([axis])) for axis in sharing}
        # The outer of two nested reductions, as over the centres in a search for the nearest. Each row has its sums.
        short = [node for node in self.kernel.folds if points(node.bound_ranges) <= RUN_LENGTH]
        outer = (axis for axis in self.free if any(axis in node.ranges for node in short))
        return {axis: 3 for axis in outer if axis in self.axes.reduced and self._shares_loads(axis)}

    def _unrolls(self, axis: UOp) -> bool:
        folds = [node for node in self.kernel.folds if axis in node.bound_ranges]
        if axis in self.axes.stored:
            if any(axis in matrix.ranges and axis is not contiguous_axis(matrix) for matrix in self.streamed):
                return False  # the registers go further as one wide strip of a matrix than as several narrow ones
            shares = 64 * self.costs.shared[axis] >= points(self.axes.stored)
            return is_tiny(axis) and (shares or bool(folds) or axis is self.order[len(self.axes.stored) - 1])
        window = all(_weight(f.src[:1]) <= HEAVY // 3 and points(f.bound_ranges) <= MAX_UNROLLED for f in folds)
        return is_tiny(axis) or (window and points([axis]) <= 9)

    def _slides(self, axis: UOp) -> bool:
        """Whether neighbouring steps of an axis read many of the same elements, as the rows of a stencil do."""
        starts = {(load.src[0], index_of(load.src[1])) for load in self.kernel.loads}
        for load in self.kernel.loads:
            if step := stride_of(load, axis):
                taps = (other for other in self.axes.reduced if other in load.ranges and self._unrolls(other))
                if any(stride_of(load, tap) == step for tap in taps):
                    return True
                if len(starts) >= 8 and (load.src[0], index_of(load.src[1]) + step) in starts:
                    return True
        return False

    def _reads_short_rows(self, matrix: UOp) -> bool:
        """Whether a few rows share a page. Memory is a tenth slower if they are read together and not one by one."""
        row = contiguous_axis(matrix)
        length = points([row]) * matrix.dtype.itemsize if row and row in self.axes.reduced else 0
        return PAGE_BYTES // 8 <= length < PAGE_BYTES

    def _shares_loads(self, axis: UOp) -> bool:
        """Whether the rows of an axis, run together, would share vector loads in the hottest loop of a reduction."""
        hottest = max(map(points, self.scopes.values()))
        hot = (node for node in self.kernel.loads if points(self.scopes[node]) == hottest)
        reduced = (node for node in hot if self.scopes[node].difference(self.axes.stored))
        return any(axis not in node.ranges and not node.ranges.isdisjoint(self.vectors) for node in reduced)

    def _vectors_per_tile(self, axis: UOp) -> int:
        """Several vectors at once hide latency, as long as they fit the registers and the code stays short."""
        held = {
            other: count for other, count in self.rows.items() if other in self.axes.stored or count != extent_of(other)
        }
        if axis in self.axes.scanned or any(count >= 8 for count in self.rows.values()) or any(map(self._slides, held)):
            return 1
        weight = sum(OP_COSTS.get(node.op, 1) for node in self.scopes if axis in node.ranges)
        long = (node for node in self.kernel.folds if points(node.bound_ranges) > MAX_UNROLLED)
        sums = sum(axis in node.ranges for node in long)
        fitting = self.target.vector_registers // (2 * math.prod(held.values()) * max(sums, 1))
        if axis in self.axes.rows and axis in map(contiguous_axis, self.streamed) and weight <= HEAVY:
            wanted = fitting  # memory delivers a wide strip of a matrix faster than a narrow one
        elif weight > 6 * HEAVY:
            wanted = 1 if weight > 16 * HEAVY or self.rows else 2
        else:
            wanted = 8 if sums and weight <= HEAVY // 2 else 4
        most, vectors = max(1, min(fitting, wanted)), tile_count(axis, self.costs.lanes)
        if self.costs.lanes > 16 and any(axis in load.src[2].ranges for load in self.kernel.loads):
            most = max(1, min(most, vectors // 8))  # the tile at each end has masks, which are slow for so many lanes
        swept = axis in self.axes.stored and any(axis in node.bound_ranges for node in self.kernel.folds)
        if swept and kept_extent(axis) < upper(extent_of(axis)):
            return min(most, 2)  # a row of unknown length may be short, and each sweep ends in a whole masked tile
        if not isinstance(extent_of(axis), int) or vectors > 16 * most:
            return most
        return -(-vectors // -(-vectors // most))  # tiles of even size leave the least over

    # Memory and tasks.

    def _kept_values(self, sizes: Mapping[UOp, int]) -> Iterator[Stage]:
        """What several sweeps over a row would each compute, if it is heavy and the row fits the cache."""
        rows = self.axes.rows
        sweeps = [[node.src[0]] for node in self.kernel.folds if node.ranges == rows]
        passing = stored_in_passing(self.kernel.body)
        sweeps.append([store.src[2] for store in self.kernel.body.src if store not in passing])
        counts = Counter(node for roots in sweeps for node in _elementwise_under(roots))
        room = self.target.l2_bytes // 4
        covered: set[UOp] = set()
        for node in reversed(self.kernel.nodes):
            if counts[node] < 2 or node in covered or node.op not in ELEMENTWISE or not node.ranges > rows:
                continue
            size = math.prod(sizes[a] if a in rows else kept_extent(a) + sizes[a] for a in node.ranges)
            if _weight([node]) >= HEAVY // 2 and size * node.dtype.itemsize <= room:
                room -= size * node.dtype.itemsize
                covered.update(_elementwise_under([node]))
                yield Stage(node, Place.ROW)

    def _revisits_rows(self) -> bool:
        """Whether rows come from beyond the second cache and then stay in the first for several sweeps."""
        rows, source = self.axes.rows, main_load(self.kernel.body)
        sweeps = [node for node in self.kernel.folds if node.ranges == rows]
        if len(sweeps) < 2 or source is None or not rows.isdisjoint(self.vectors):
            return False
        row = points(sweeps[0].bound_ranges) * source.dtype.itemsize
        return 4 * CACHE_LINE <= row <= self.target.l1_bytes // 4 and row * points(rows) > self.target.l2_bytes

    def _tiles_per_task(self, sizes: Mapping[UOp, int]) -> dict[UOp, int]:
        """For each axis that is cut into tasks."""
        outer = self.axes.around_order if points(self.axes.around_order) >= self.target.cores else self.axes.rows
        row = contiguous_axis(written := self.kernel.body.src[0]) if self.axes.in_order else None
        if row and points([row]) * written.src[0].dtype.itemsize < PAGE_BYTES // 4:
            outer -= {row}  # threads would take the cache lines of each scattered row from one another
        parallel = {axis: sizes[axis] for axis in self.order if axis in outer}
        waiting = sum(points(load.ranges) * load.dtype.itemsize for load in self.streamed) / MEMORY_BYTES_A_CYCLE
        spread = any(bytes_touched([load]) >= self.target.l2_bytes // 4 for load in self.kernel.loads)
        cycles = max(self.cycles, waiting, 2 * FORK_CYCLES * spread, 1)  # so much lies in several cores' caches
        counts = cut(parallel, tasks_wanted(cycles, self.target))
        for axis, size in parallel.items() if any(map(is_open, parallel)) else ():
            tiles = tile_count(axis, size)
            counts[axis] = max(1, int(tiles * OPEN_TASK_CYCLES / cycles))
            cycles *= min(counts[axis] / tiles, 1)
        return {a: count for a, count in counts.items() if is_open(a) or count < tile_count(a, parallel[a])}

    def schedule(self) -> Schedule:
        lanes = {axis: min(self.costs.lanes, max(power_above(longest(axis)), 2)) for axis in self.vectors}
        rows = self.rows | {axis: self._vectors_per_tile(axis) for axis in self.vectors}
        sizes = {axis: rows.get(axis, 1) * lanes.get(axis, 1) for axis in self.order}
        counts = self._tiles_per_task(sizes)
        loops = (
            *(Loop(axis, Kind.THREAD) for axis in counts),
            *(Loop(a, Kind.SERIAL if a in self.axes.stored else Kind.REDUCE, counts.get(a)) for a in self.order),
            *(Loop(axis, Kind.UPCAST, count) for axis, count in rows.items() if count > 1),
            *(Loop(axis, Kind.VECTOR, count) for axis, count in lanes.items()),
        )
        packed = (Stage(e, Place.PROGRAM, a) for e in self.kernel.loads for a in lanes if self.costs.packs(e, a))
        tables = (access.src[0] for access, _ in picked_rows(self.kernel.nodes))
        distant = any(estimate(table.arg.size) * table.dtype.itemsize > self.target.l2_bytes for table in tables)
        prefetch = bool(self.streamed) or distant or self._revisits_rows()
        return Schedule(loops, (*packed, *self._kept_values(sizes)), prefetch=prefetch)
