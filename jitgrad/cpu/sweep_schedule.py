"""The CPU's schedule for a Map, Rows or Ordered kernel: the vector axis, the register tile, the tasks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from jitgrad.cpu.tasks import FORK_CYCLES, cut, tasks_wanted, tile_count
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import index_of, upper
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.target import Target
from jitgrad.schedule.axes import Axes
from jitgrad.schedule.contraction import contiguous_axis, main_load
from jitgrad.schedule.cost import HEAVY, OP_COSTS
from jitgrad.schedule.fusion import row_axes
from jitgrad.schedule.loops import Kind, Loop, Place, Schedule, Stage
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import distance, extent_of, is_tiny, points, stride_of
from jitgrad.tile.builder import CACHE_LINE

TRANSPOSE_COST = 8
"""Instructions for each vector: the load and a shuffle for each bit of the lane number."""
LANE_REDUCTION_COST = 14
MAX_UNROLLED = 49
"""Points of a window that are summed with no loop: 7 by 7."""
STENCIL_ROWS = 4
MIN_REUSE = 8
"""A copy in a better layout pays if each element is read this often."""


class SweepPlanner:
    def __init__(self, kernel: Kernel, target: Target, constants: frozenset[UOp], may_pack: bool) -> None:
        self.kernel, self.target, self.constants, self.may_pack = kernel, target, constants, may_pack
        self.stores = kernel.body.src
        scans = [node.src[1] for node in kernel.nodes if node.op is Ops.SCAN]
        self.scanned = scans[0] if scans else None
        self.in_order = list(self.stores[0].bound_ranges[: self.stores[0].arg.ordered])
        self.rows = row_axes(kernel.body) - set(scans)
        self.stored = {axis for store in self.stores for axis in store.bound_ranges}
        self.order = Axes(kernel).in_memory_order
        self.shared: Counter[UOp] = Counter()
        """For each tiny axis, how much work does not vary along it."""
        self.scopes = self._scopes()
        sizes = [node.dtype.itemsize for node in self.scopes if node.op is Ops.LOAD or node.dtype.is_float]
        sizes += [min(store.src[2].dtype.itemsize, 4) for store in self.stores]
        floats = any(node.dtype in dtypes.HALVES or node.dtype is dtypes.float32 for node in self.scopes)
        wide = any(node.dtype is dtypes.float64 and node.ranges for node in self.scopes)
        self.lanes = target.vector_bytes // (8 if wide else 4 if floats else max(sizes))

    def _scopes(self) -> dict[UOp, frozenset[UOp]]:
        """The loops around each operation, once it is lifted out of those that it does not vary with."""
        depth = {axis: place for place, axis in enumerate(self.order)}
        around = {store: frozenset(store.bound_ranges) for store in self.stores}
        scopes = {}
        for node in reversed(self.kernel.nodes):
            if node not in around:
                continue
            last = max((depth[axis] for axis in node.ranges), default=-1)
            loops = around[node] if node.op is Ops.STORE else frozenset(a for a in around[node] if depth[a] <= last)
            if free := {a for a in loops if is_tiny(a) and a not in node.ranges and node.op is not Ops.STORE}:
                self.shared.update(dict.fromkeys(free, points(node.ranges)))
                loops -= free
            if node.op in ELEMENTWISE or node.op in (Ops.LOAD, Ops.STORE, Ops.FOLD, Ops.SCAN, Ops.IDIV, Ops.IMOD):
                scopes[node] = loops = loops | node.ranges | set(node.bound_ranges)
            for source in node.src[: len(node.src) - len(node.bound_ranges)]:
                around[source] = max(around.get(source, frozenset()), loops, key=points)
        return scopes

    def _turned_with(self, access: UOp, axis: UOp) -> UOp | None:
        """The axis to transpose an access against, if it is not contiguous along the vector axis."""
        partner = contiguous_axis(access)
        usable = partner and partner not in self.in_order and partner is not self.scanned and points([partner]) >= 8
        return partner if usable and stride_of(access, axis) is not None and distance(access, axis) > 4 else None

    def _packs(self, access: UOp, axis: UOp) -> bool:
        """Whether a load is better made from a copy that is contiguous along the vector axis."""
        if not self.may_pack or access.op is not Ops.LOAD or distance(access, axis) <= 1:
            return False
        size = points(access.ranges)
        once = size <= upper(access.src[0].arg.size) and not any(a.src[0].ranges for a in access.ranges)
        return once and points(self.scopes[access]) >= MIN_REUSE * size and size * MIN_REUSE >= FORK_CYCLES // 4

    def _access_cost(self, access: UOp, axis: UOp) -> float:
        step = distance(access, axis)
        if step <= 1 or self._packs(access, axis):
            return 1 + (step > 1) * TRANSPOSE_COST * points(access.ranges) / max(points(self.scopes[access]), 1)
        if step <= 4:
            return 2 * step
        return TRANSPOSE_COST if self._turned_with(access, axis) else 2 * self.lanes

    def cost(self, axis: UOp | None) -> float:
        """The instructions that the kernel takes with vectors along `axis`."""
        share = tile_count(axis, self.lanes) / max(points([axis]), 1) if axis else 1
        total = 0.0
        for node, loops in self.scopes.items():
            varies = axis is not None and (axis in node.ranges or axis in node.bound_ranges)
            each: float = OP_COSTS.get(node.op, 1)
            if axis and varies and node.op in (Ops.LOAD, Ops.STORE):
                each = self._access_cost(node, axis)
            elif node.op in (Ops.IDIV, Ops.IMOD):
                each = 16 if varies else 4
            elif node.op is Ops.SCAN and axis is self.scanned:
                each = LANE_REDUCTION_COST
            elif node.op is Ops.FOLD and axis in node.bound_ranges:
                total += LANE_REDUCTION_COST * points(loops.difference(node.bound_ranges))
            total += each * points(loops) * (share if axis in loops else 1)
        return total

    def vector_axes(self) -> list[UOp]:
        """The best axis, and others that help and never meet it in one loop nest."""
        fixed = {*self.in_order, *(other for axis in self.order for other in axis.src[0].ranges)}
        costs = {axis: self.cost(axis) for axis in reversed(self.order) if axis not in fixed}
        scalar = self.cost(None)
        chosen: list[UOp] = []
        nests = {frozenset(loops) for loops in self.scopes.values()}
        for axis in sorted((axis for axis in costs if costs[axis] < scalar), key=lambda axis: costs[axis]):
            if not any(axis in nest and other in nest for nest in nests for other in chosen):
                chosen.append(axis)
        return chosen

    def upcasts(self, vectors: Sequence[UOp]) -> dict[UOp, int]:
        """The rows of the register tile."""
        movable = [a for a in self.order if a not in (*vectors, *self.in_order, self.scanned)]
        movable = [axis for axis in movable if not any(axis in other.src[0].ranges for other in self.order)]
        rows: dict[UOp, int] = {}
        accesses = [node for node in self.scopes if node.op in (Ops.LOAD, Ops.STORE)]
        for access in sorted(accesses, key=lambda access: -points(self.scopes[access])):
            for axis in vectors:
                partner = None if self._packs(access, axis) or rows else self._turned_with(access, axis)
                if partner in movable and partner:
                    rows[partner] = min(self.lanes, 16, 1 << (points([partner]) - 1).bit_length())
        if rows:
            return rows
        for axis in sorted(movable, key=lambda axis: -self.shared[axis]):
            extent = extent_of(axis)
            if isinstance(extent, int) and self._unrolls(axis) and math.prod(rows.values()) * extent <= MAX_UNROLLED:
                rows[axis] = extent
        rows = {axis: rows[axis] for axis in movable if axis in rows}
        light = vectors and self.stored.isdisjoint(rows) and self._weight(s.src[2] for s in self.stores) <= 4 * HEAVY
        if light and (sliding := [a for a in movable if a in self.rows and self._slides(a)]):
            return {sliding[-1]: min(STENCIL_ROWS, points(sliding[-1:]))} | dict(reversed(rows.items()))
        shared = [a for a in movable if a in self.rows and a not in rows and self._shares_loads(a, vectors)]
        if shared and vectors and len(rows) == 0:
            rows[shared[-1]] = min(4, points(shared[-1:]))
        return rows

    def _unrolls(self, axis: UOp) -> bool:
        if axis in self.stored:
            reduced = any(axis in node.bound_ranges for node in self.kernel.folds)
            return is_tiny(axis) and (
                64 * self.shared[axis] >= points(self.stored) or axis is self.order[len(self.stored) - 1] or reduced
            )
        folds = [node for node in self.kernel.folds if axis in node.bound_ranges]
        light = all(self._weight([node.src[0]]) <= HEAVY // 3 for node in folds)
        return is_tiny(axis) or (
            light and points([axis]) <= 9 and all(points(f.bound_ranges) <= MAX_UNROLLED for f in folds)
        )

    def _slides(self, axis: UOp) -> bool:
        """Whether neighbouring steps of an axis read some of the same elements, as the rows of a stencil do."""
        starts = {(load.src[0], index_of(load.src[1])) for load in self.kernel.loads}
        for load in self.kernel.loads:
            if step := stride_of(load, axis):
                windowed = any(
                    a not in self.stored and self._unrolls(a) and stride_of(load, a) == step for a in load.ranges
                )
                if windowed or (len(starts) >= 8 and (load.src[0], index_of(load.src[1]) + step) in starts):
                    return True
        return False

    def _shares_loads(self, axis: UOp, vectors: Sequence[UOp]) -> bool:
        """Whether the rows of an axis, run together, would share loads in the hottest loop of a reduction."""
        hottest = max(map(points, self.scopes.values()))
        hot = [node for node in self.kernel.loads if points(self.scopes[node]) == hottest]
        reduced = [node for node in hot if self.scopes[node] - self.stored]
        return any(axis not in node.ranges and not node.ranges.isdisjoint(vectors) for node in reduced)

    def _weight(self, roots: Iterable[UOp]) -> int:
        nodes = {node for root in roots for node in root.toposort(lambda node: node.op in ELEMENTWISE) if node.ranges}
        return sum(OP_COSTS.get(node.op, node.op is Ops.LOAD) for node in nodes)

    def vectors_per_tile(self, axis: UOp, rows: dict[UOp, int]) -> int:
        """Several vectors at once hide latency, as long as they fit the registers and the code stays short."""
        if axis is self.scanned or any(
            a in self.stored and (count >= 8 or self._slides(a)) for a, count in rows.items()
        ):
            return 1
        held = math.prod(count for other, count in rows.items() if other in self.stored)
        weight = sum(OP_COSTS.get(node.op, 1) for node in self.scopes if axis in node.ranges)
        sums = sum(axis in node.ranges for node in self.kernel.folds if points(node.bound_ranges) > MAX_UNROLLED)
        most = max(1, self.target.vector_registers // (2 * held * max(sums, 1)))
        if weight > 6 * HEAVY or any(count >= 8 for count in rows.values()):
            most = min(most, 1 if weight > 16 * HEAVY or rows else 2)
        most = min(most, 8 if sums and weight <= HEAVY // 2 else 4)
        vectors = tile_count(axis, self.lanes)
        if not isinstance(extent_of(axis), int) or vectors > 16 * most:
            return most
        return -(-vectors // -(-vectors // most))

    def kept_values(self, sizes: dict[UOp, int]) -> Iterator[Stage]:
        """What several sweeps over a row would each compute, if it is heavy and the row fits the cache."""
        sweeps = [[node.src[0]] for node in self.kernel.folds if node.ranges == self.rows]
        sweeps.append([store.src[2] for store in self.stores])
        members = [{n for root in roots for n in root.toposort(lambda n: n.op in ELEMENTWISE)} for roots in sweeps]
        counts = Counter(node for nodes in members for node in nodes)
        room = self.target.l2_bytes // 4
        covered: set[UOp] = set()
        for node in reversed(self.kernel.nodes):
            if counts[node] < 2 or node in covered or node.op not in ELEMENTWISE or not node.ranges > self.rows:
                continue
            size = math.prod(sizes[a] if a in self.rows else upper(extent_of(a)) + sizes[a] for a in node.ranges)
            if self._weight([node]) >= HEAVY // 2 and size * node.dtype.itemsize <= room:
                room -= size * node.dtype.itemsize
                covered.update(node.toposort(lambda n: n.op in ELEMENTWISE))
                yield Stage(node, Place.ROW)

    def _revisits_rows(self, vectors: Sequence[UOp]) -> bool:
        """Whether rows come from beyond the second cache and then stay in the first for several sweeps."""
        sweeps = [node for node in self.kernel.folds if node.ranges == self.rows]
        if len(sweeps) < 2 or not self.rows.isdisjoint(vectors) or (source := main_load(self.kernel.body)) is None:
            return False
        row = points(sweeps[0].bound_ranges) * source.dtype.itemsize
        return 4 * CACHE_LINE <= row <= self.target.l1_bytes // 4 and row * points(self.rows) > self.target.l2_bytes

    def schedule(self) -> tuple[Schedule, float]:
        vectors = self.vector_axes()
        rows = self.upcasts(vectors)
        lanes = {a: min(self.lanes, max(2, 1 << (upper(extent_of(a)) - 1).bit_length())) for a in vectors}
        rows |= {axis: self.vectors_per_tile(axis, rows) for axis in vectors}
        sizes = {axis: rows.get(axis, 1) * lanes.get(axis, 1) for axis in self.order}
        cycles = self.cost(vectors[0] if vectors else None) / 2
        parallel = {axis: sizes[axis] for axis in self.order if axis in self.rows and axis not in self.in_order}
        counts = cut(parallel, tasks_wanted(cycles, self.target))
        for axis in parallel:
            if upper(extent_of(axis)) > points([axis]):  # it may be far longer than it is taken to be
                counts[axis] = max(1, int(tile_count(axis, sizes[axis]) * 8 * FORK_CYCLES / max(cycles, 1)))
            elif counts[axis] == tile_count(axis, sizes[axis]):
                del counts[axis]
        loops = [Loop(axis, Kind.THREAD) for axis in counts]
        loops += (Loop(a, Kind.SERIAL if a in self.stored else Kind.REDUCE, counts.get(a)) for a in self.order)
        loops += (Loop(axis, Kind.UPCAST, count) for axis, count in rows.items() if count > 1)
        loops += (Loop(axis, Kind.VECTOR, count) for axis, count in lanes.items())
        packed = [
            Stage(e, Place.PROGRAM, a)
            for e in self.kernel.loads
            for a in vectors
            if e in self.scopes and self._packs(e, a)
        ]
        return Schedule(
            tuple(loops), (*packed, *self.kept_values(sizes)), prefetch=self._revisits_rows(vectors)
        ), cycles
