"""What a Map, Rows or Ordered kernel costs on a CPU, in vector instructions, for each choice of the vector axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import upper
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.analysis.contraction import contiguous_axis
from jitgrad.schedule.costs import OP_COSTS
from jitgrad.schedule.ranges import distance, is_tiny, points, stride_of
from jitgrad.schedule.tasks import FORK_CYCLES, tile_count

TRANSPOSE_COST = 8
"""For each vector: the load, and a shuffle for each bit of the lane number, at one a cycle."""
LANE_REDUCTION_COST = 14
IN_TURN_COST = 8
"""For each lane of a scatter. Its place and value go through memory, which a few steps of arithmetic do not repay."""
MIN_REUSE = 16
"""A copy in a better layout pays if each element is read this often."""

ACCESSES = (Ops.LOAD, Ops.STORE)
_COUNTED = ELEMENTWISE | {*ACCESSES, Ops.FOLD, Ops.SCAN, Ops.IDIV, Ops.IMOD}


class SweepCosts:
    def __init__(self, axes: Axes, target: Target, may_pack: bool) -> None:
        self.axes, self.kernel, self.may_pack = axes, axes.kernel, may_pack
        self.order = axes.in_memory_order
        self.shared: Counter[UOp] = Counter()
        """For each tiny axis, how much work does not vary along it."""
        self.scopes = self._scopes()
        self.lanes = target.vector_bytes // self._element_bytes()
        self._products = {
            node.src[0] for node in self.kernel.folds if node.arg is Ops.ADD and node.src[0].op is Ops.MUL
        }

    def _scopes(self) -> dict[UOp, frozenset[UOp]]:
        """The loops around each operation, once it is lifted out of those that it does not vary with."""
        depth = {axis: place for place, axis in enumerate(self.order)}
        around = {store: frozenset(store.bound_ranges) for store in self.kernel.body.src}
        scopes = {}
        for node in (node for node in reversed(self.kernel.nodes) if node in around):
            loops = around[node]
            if node.op is not Ops.STORE:
                last = max((depth[axis] for axis in node.ranges), default=-1)
                free = [axis for axis in loops - node.ranges if depth[axis] <= last and is_tiny(axis)]
                self.shared.update(dict.fromkeys(free, points(node.ranges)))
                loops = frozenset(axis for axis in loops if depth[axis] <= last and axis not in free)
            if node.op in _COUNTED:
                scopes[node] = loops = loops.union(node.ranges, node.bound_ranges)
            for source in node.src[: len(node.src) - len(node.bound_ranges)]:
                around[source] = max(around.get(source, frozenset()), loops, key=points)
        return scopes

    def _element_bytes(self) -> int:
        """The size of the values that most of the work is on. Indices are wide, but few."""
        floats = [node.dtype for node in self.scopes if node.dtype.is_float and node.ranges]
        if floats:
            return 8 if dtypes.float64 in floats else 4
        loaded = (node.dtype.itemsize for node in self.kernel.loads)
        return max(1, *loaded, *(min(store.src[0].dtype.itemsize, 4) for store in self.kernel.body.src))

    def turned_with(self, access: UOp, axis: UOp) -> UOp | None:
        """The axis to transpose an access against, if it is not contiguous along the vector axis."""
        if stride_of(access, axis) is None or distance(access, axis) <= 4 or self.packs(access, axis):
            return None
        partner = contiguous_axis(access)
        return partner if partner and self.is_free(partner) and not is_tiny(partner) else None

    def is_free(self, axis: UOp) -> bool:
        """Whether several steps of an axis may be rows of one tile."""
        return axis not in self.axes.in_order and axis not in self.axes.scanned and axis not in self.axes.deciding

    def packs(self, access: UOp, axis: UOp) -> bool:
        """Whether a load is better made from a copy that is contiguous along the vector axis."""
        if not self.may_pack or access.op is not Ops.LOAD or access not in self.scopes or distance(access, axis) <= 1:
            return False
        size = points(access.ranges)
        once = size <= upper(access.src[0].arg.size) and not any(each.src[0].ranges for each in access.ranges)
        return once and points(self.scopes[access]) >= MIN_REUSE * size >= FORK_CYCLES // 4

    def _access_cost(self, access: UOp, axis: UOp) -> float:
        step = distance(access, axis)
        if access.op is Ops.STORE and axis in self.axes.in_order:
            return IN_TURN_COST * self.lanes
        if step <= 1 or self.packs(access, axis):
            return 1 + (step > 1) * TRANSPOSE_COST * points(access.ranges) / max(points(self.scopes[access]), 1)
        if step <= 4:
            return 2 * step
        partner = self.turned_with(access, axis)  # one of seven steps beats a gather, but not a packed copy
        return TRANSPOSE_COST if partner and points([partner]) >= 8 else 2 * self.lanes

    def total(self, axis: UOp | None, rows: Mapping[UOp, int]) -> float:
        """With vectors along `axis`, and so many `rows` of other axes sharing what does not vary along them."""
        share = tile_count(axis, self.lanes) / max(points([axis]), 1) if axis else 1
        total = 0.0
        for node, loops in self.scopes.items():
            varies = axis is not None and (axis in node.ranges or axis in node.bound_ranges)
            each: float = 0 if node in self._products else OP_COSTS.get(node.op, 1)
            if axis and varies and node.op in ACCESSES:
                each = self._access_cost(node, axis)
            elif node.op in (Ops.IDIV, Ops.IMOD):
                each = 16 if varies else 4
            elif node.op is Ops.SCAN and axis in self.axes.scanned:
                each = LANE_REDUCTION_COST
            elif node.op is Ops.FOLD and axis in node.bound_ranges:
                total += LANE_REDUCTION_COST * points(loops.difference(node.bound_ranges))
            sharing = 1
            for other, count in rows.items():
                if other in loops and other not in node.ranges and other not in (*node.bound_ranges, axis):
                    sharing *= count
            total += each * points(loops) * (share if axis in loops else 1) / sharing
        return total
