"""A GPU's schedule for a Map, Rows or Ordered kernel: which threads take which steps, and how many each holds.

Neighbouring threads run along the axis that memory does. If that lies within a row, a group shares each row and keeps
it in registers. If it runs across the rows, a group joins in only where they are too few to fill the card.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cached_property

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import coefficient_of, index_of, terms_of, tested_index, upper
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.axes import Axes, never_meeting
from jitgrad.schedule.analysis.contraction import contiguous_axis
from jitgrad.schedule.costs import HEAVY, OP_COSTS
from jitgrad.schedule.loops import Kind, Loop, Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import distance, extent_of, is_tiny, nodes_of, points, power_above

SECTOR_BYTES = 32
"""The least that memory moves."""
BLOCK = 256
"""Threads, where nothing asks for more: several such blocks fit a multiprocessor, whatever registers they take."""
BYTES_IN_FLIGHT = 32
"""For each thread to load at once. With half of an H100's threads resident, that is twice latency times bandwidth."""
ROW_SHARE = 24
"""The most elements of a row for each thread of its group, unless the row is very long."""
MAX_TILE = 16
"""The most elements for each thread in one step of a Map or of a loop, unless they are only four vectors."""
MAX_BLOCK = 512
"""Larger blocks were slower on an H100 in every case: a multiprocessor idles while its only block is at a barrier."""
MAX_HELD_BYTES = 400
"""The most of a row's data in one thread, of the 128 registers that each has in the largest block."""
MAX_UNROLLED = 49
"""Points of tiny axes that are run with no loop: a window of 7 by 7."""
MAX_POINT = 4
"""A last axis this short is one thread's. With a longer one, each access of a warp would touch too many sectors."""
REUSE = 4
"""Rows that run together to share the loads of a reduction."""
MAX_PAIRS = 64
"""Terms that a thread computes in one step of an all-pairs sum, beside which the loop's own instructions vanish."""
MIN_SIDE = 8
"""Threads along an axis of float32 that fill a sector."""
MAX_NESTED = 16
"""An inner reduction this short is unrolled in one thread, which beats shuffles at each step of the outer one."""
OPEN_EXTENT = 1 << 18
"""What to assume of rows whose number has no bound: a schedule for many suits a few better than the other way round."""
MAX_WASTE = 1.13
"""A tile that overhangs its axis by more than an eighth is worth halving."""


def _fitting(length: int, most: int, least: int = 1) -> int:
    """The greatest power of two up to `most` that leaves little of its last tile idle, but no fewer than `least`."""
    count = min(power_above(length), 1 << max(most, 1).bit_length() - 1)
    while count > least and -(-length // count) * count > MAX_WASTE * length:
        count //= 2
    return count


class SweepPlanner:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target, self.axes = kernel, target, Axes(kernel)
        self.order = self.axes.in_memory_order
        self.traffic = {each: points(_axes_of(each)) * each.src[0].dtype.itemsize for each in kernel.accesses}
        """The bytes that each access moves, if the caches catch its repeats."""
        self.hottest = max(sorted(self.axes.nests, key=lambda nest: sorted(axis.arg for axis in nest)), key=points)
        self.free = [axis for axis in self.order if axis not in self.axes.in_order and axis not in self.axes.deciding]
        """The axes that threads may run along."""
        self.lanes: dict[UOp, int] = {}
        self.held: dict[UOp, int] = {}
        """The rows of each thread's tile."""
        self.threads: dict[UOp, int] = {}
        """Along each axis, closest together first."""
        self.adjacent: UOp | None = None
        """The axis whose rows lie next to one another in a thread."""

    def schedule(self) -> Schedule:
        self._unroll_short_axes()
        if self.free:
            choices = (self._is_all_pairs and self._rows) or reversed(self.free)
            # With no rows there is one block, whose time is that of the steps that it takes in turn.
            cost = self._sectors if self.axes.rows else lambda axis: -points([axis])
            fast = min(choices, key=lambda axis: (axis not in self.hottest, cost(axis)))
            (self._across_rows if fast in self.axes.rows else self._along_rows)(fast)
            self._fill_block()
        rows, stored = [axis for axis in self.order if axis in self.axes.rows], self.axes.stored
        loops = [Loop(axis, Kind.THREAD) for axis in rows]
        loops += (Loop(a, Kind.SERIAL if a in stored else Kind.REDUCE, 1 if a in rows else None) for a in self.order)
        pieces = [Loop(axis, Kind.UPCAST, count) for axis, count in self.held.items() if axis is not self.adjacent]
        pieces += (Loop(a, Kind.LOCAL if a in rows else Kind.GROUP, n) for a, n in reversed(self.threads.items()))
        pieces += (Loop(axis, Kind.UPCAST, count) for axis, count in self.held.items() if axis is self.adjacent)
        pieces += (Loop(axis, Kind.VECTOR, count) for axis, count in self.lanes.items())
        return Schedule((*loops, *(piece for piece in pieces if piece.count != 1)))

    # Facts about the kernel, and about the choices so far.

    def _heavy(self, axis: UOp) -> list[UOp]:
        """The accesses that move a fair part of the data that lies along an axis."""
        along = {access: moved for access, moved in self.traffic.items() if axis in _axes_of(access)}
        return [access for access, moved in along.items() if 8 * moved >= max(along.values())]

    @cached_property
    def _weight(self) -> int:
        return sum(OP_COSTS.get(node.op, 0) for node in self.kernel.nodes if node.ranges)

    @cached_property
    def _looped(self) -> list[UOp]:
        """The loads of the busiest loop within a row."""
        inner = self.hottest.intersection(self.free) - self.axes.rows
        return [load for load in self.kernel.loads if not load.ranges.isdisjoint(inner)]

    @cached_property
    def _is_all_pairs(self) -> bool:
        """Whether many rows each reduce over the same data, so that arithmetic and not memory sets the pace."""
        work, threads = points(self.hottest), self.target.cores * self.target.threads_per_core
        reused = all(MIN_SIDE * REUSE * points(load.ranges) <= work for load in self._looped)
        return bool(self._looped) and reused and work >= BLOCK * threads

    @property
    def _rows(self) -> list[UOp]:
        """The free row axes, innermost first."""
        return [axis for axis in reversed(self.free) if axis in self.axes.rows]

    @property
    def _rows_held(self) -> int:
        return math.prod(self.held.get(axis, 1) * self.lanes.get(axis, 1) for axis in self.axes.rows)

    @property
    def _block(self) -> int:
        group = max((count for axis, count in self.threads.items() if axis not in self.axes.rows), default=1)
        return group * math.prod(self.threads.get(axis, 1) for axis in self.axes.rows)

    def _steps(self, axis: UOp) -> int:
        """The tiles that cover an axis."""
        size = math.prod(chosen.get(axis, 1) for chosen in (self.lanes, self.held, self.threads))
        is_open = axis in self.axes.rows and upper(extent_of(axis)) > max(points([axis]), OPEN_EXTENT)
        return max(-(-(OPEN_EXTENT if is_open else points([axis])) // size), 1)

    @property
    def _blocks(self) -> int:
        return math.prod(map(self._steps, self.axes.rows))

    @property
    def _spare(self) -> float:
        """How many times over the kernel's threads fill half of the card, which is enough to keep memory busy."""
        return 2 * self._blocks * self._block / (self.target.cores * self.target.threads_per_core)

    def _sectors(self, axis: UOp) -> float:
        """The bytes that memory moves with neighbouring threads along an axis; more if it is shorter than a sector."""
        total = 0
        for access, moved in self.traffic.items():
            total += moved * max(min(distance(access, axis), SECTOR_BYTES // access.src[0].dtype.itemsize), 1)
        return total * max(MIN_SIDE / max(points([axis]), 1), 1)

    def _aligned_lanes(self, axis: UOp, skipped: Collection[UOp] = ()) -> int:
        """The widest vectors along an axis that each of its heavy accesses can move with one instruction."""
        accesses = [access for access in self._heavy(axis) if access not in skipped]
        lanes = min(power_above(points([axis])), 8 if accesses else 1)
        for access in accesses:
            index, mask = index_of(access.src[1]), access.mask
            if not coefficient_of(index, axis) == distance(access, axis) == 1 or axis in mask.ranges:
                return 1
            widest = 1 if access.arg and access.arg.atomic else self.target.vector_bytes // access.src[0].dtype.itemsize
            lanes = math.gcd(lanes, widest, *terms_of(index - index_of(axis)).values())
        return lanes

    def _row_bytes(self, axis: UOp) -> int:
        """The registers that one step of an axis fills with what it loads, in bytes."""
        loads = [access for access in self._heavy(axis) if access.op is Ops.LOAD]
        return sum(max(load.dtype.itemsize, 4) for load in loads) or 4

    def _inner_axes(self, first: UOp | None = None) -> list[UOp]:
        """Axes within a row that never meet, so that one group can run along each: `first`, and then the longest."""
        inner = sorted((a for a in self.free if a not in self.axes.rows), key=lambda a: (a is not first, -points([a])))
        return never_meeting(inner, self.axes.nests)

    # Choices.

    def _unroll_short_axes(self) -> None:
        """Those within a row, and tiny rows that come last, share some work, or choose among the parts of a stack."""
        folds = self.kernel.folds
        inner = (node for outer in folds for node in nodes_of(outer.src[0], Ops.FOLD) if node.ranges - outer.ranges)
        nested = {axis for node in inner for axis in node.bound_ranges if points([axis]) <= MAX_NESTED}
        stacked = {
            node.src[0].ranges
            for node in self.kernel.nodes
            if node.op is Ops.WHERE and tested_index(node.src[0]) is not None
        }
        for axis in reversed(self.free):
            extent, shares = extent_of(axis), any(axis not in node.ranges for node in folds)
            leaves_warps = self._blocks >= points([axis]) * self.target.cores * self.target.warp_size
            is_stack = frozenset([axis]) in stacked and leaves_warps
            is_point = is_stack or ([axis] == self._rows[:1] and points([axis]) <= MAX_POINT)
            wanted = axis not in self.axes.scanned and (axis not in self.axes.rows or shares or is_point)
            fits = isinstance(extent, int) and 0 < extent * math.prod(self.held.values()) <= MAX_UNROLLED
            if wanted and fits and (is_tiny(axis) or axis in nested):
                self.held[axis] = upper(extent)
        self.free = [axis for axis in self.free if axis not in self.held]

    def _along_rows(self, fast: UOp) -> None:
        inner = self._inner_axes(fast)
        self.lanes = {axis: self._aligned_lanes(axis) for axis in inner}
        vectors, lanes = self._steps(fast), self.lanes[fast]
        if self.axes.scanned:
            group = _fitting(vectors, BLOCK if self._spare * BLOCK >= 1 else MAX_BLOCK, MIN_SIDE)
            return self._share(inner, group, False)
        revisits = len(self.kernel.folds) > 1 or fast in self.axes.stored
        group = max(
            power_above(vectors * lanes / ROW_SHARE), _fitting(vectors, 2 * MIN_SIDE // min(lanes, 2), MIN_SIDE)
        )
        group = min(group, MAX_BLOCK if revisits or self._spare * BLOCK < 1 else BLOCK)
        while group < min(vectors, BLOCK) and 4 * group * self._spare < 1:
            group *= 2
        self._share(inner, group, revisits)
        if self._rows and self._steps(fast) == 1:  # a thread with little of a short row takes several
            wanted = BYTES_IN_FLIGHT // (self._row_bytes(fast) * lanes * math.prod(self.held.values()))
            self.held[self._rows[0]] = _fitting(self._steps(self._rows[0]), min(wanted, int(self._spare / 2)))

    def _share(self, inner: list[UOp], group: int, revisits: bool) -> None:
        """Give a group the axes within a row. One that is swept again is held whole if it fits; others are loops."""
        taken = math.prod(self.held.values()) * math.prod(self.lanes.get(axis, 1) for axis in self.axes.rows)
        room = max(MAX_TILE, 4 * max(self.lanes.values(), default=1)) // (2 if self._weight > 2 * HEAVY else 1) // taken
        for axis in inner:
            self.threads[axis], lanes = group, self.lanes.get(axis, 1)
            steps, is_bounded = self._steps(axis), upper(extent_of(axis)) <= points([axis])
            if axis not in self.axes.scanned:
                whole = revisits and is_bounded and steps * lanes * taken * self._row_bytes(axis) <= MAX_HELD_BYTES
                self.held[axis] = steps if whole else max(min(steps, room // lanes), 1)
        room //= self.held.get(inner[0], 1) * self.lanes.get(inner[0], 1)
        for axis in reversed(self.free):  # so that each step of a short axis's loop has several loads under way
            if axis in self.hottest and axis not in (*inner, *self.axes.rows, *self.axes.stored):
                self.held[axis] = _fitting(points([axis]), room)
                room //= self.held[axis]

    def _across_rows(self, fast: UOp) -> None:
        inner = self._inner_axes()
        strided = [a for a in self._heavy(fast) if distance(a, fast) > 4 and contiguous_axis(a) in self._rows]
        # A small kernel is soonest done by many threads, and a large stack leaves no registers for vectors.
        if self._spare * points(inner[:1]) >= 2 and self._rows_held <= MAX_TILE:
            self.lanes[fast] = self._aligned_lanes(fast, strided)
        if strided and not inner and (partner := contiguous_axis(strided[0])):
            return self._transpose(fast, partner)
        if self._is_all_pairs:
            return self._pair_up(fast, inner)
        group = self._side_by_side(fast, inner, BLOCK, 1)
        if inner:
            self._share(inner, group, len(self.kernel.folds) > 1)
        else:
            self._keep_memory_busy(fast)

    def _side_by_side(self, fast: UOp, inner: list[UOp], block: int, fill: int) -> int:
        """Put threads along `fast`, and give the group that then takes `_spare` up to `fill` in blocks of this size."""
        side = MIN_SIDE // (2 if self.lanes.get(fast, 1) > 1 or self._is_all_pairs else 1)
        # A group's results meet in shared memory, which has room for a small tile from each thread.
        group, most = 1, min(points(inner[:1]) // 2, block // side) if self._rows_held <= MAX_TILE else 1
        while group * self._spare < fill and 2 * group <= most:
            group *= 2
        steps, room = self._steps(fast), block // group
        # Short rows are left whole, or each block would take a part of every sector.
        self.threads[fast] = _fitting(steps, room, side if steps > 2 * self.target.warp_size else room)
        return group

    def _pair_up(self, fast: UOp, inner: list[UOp]) -> None:
        """Each thread takes a few rows that share loads, and several neighbouring steps, which it loads as vectors.

        Small tiles in small blocks were fastest: the more warps are resident, the better they hide the loads.
        """
        count = 2 if self.held else REUSE
        for axis in self._rows:
            shares = any(axis not in load.ranges for load in self._looped)
            if shares and self._rows_held <= REUSE and self.lanes.get(axis, 1) == 1:
                self.held[axis] = _fitting(points([axis]), count)
        steps, group = MAX_PAIRS // math.prod(self.held.values()), self._side_by_side(fast, inner, BLOCK // 2, 2)
        self.threads.update(dict.fromkeys(inner, group))
        self.adjacent, self.held[inner[0]] = inner[0], _fitting(self._steps(inner[0]), min(steps, MAX_TILE // 2))

    def _transpose(self, fast: UOp, partner: UOp) -> None:
        """Each thread turns a small block in its registers, and a warp covers whole sectors both ways."""
        others = [access for access in self.traffic if contiguous_axis(access) is not partner]
        self.adjacent, self.held[partner] = partner, max(self._aligned_lanes(partner, others), 4)
        self.threads[fast] = _fitting(self._steps(fast), MIN_SIDE * (1 if self.lanes.get(fast, 1) > 1 else 2), MIN_SIDE)
        self.threads[partner] = _fitting(self._steps(partner), BLOCK // self._block)

    def _keep_memory_busy(self, fast: UOp) -> None:
        """Give each thread several vectors of a large Map, as long as its code stays short.

        In a stencil they are neighbouring rows, which share loads.
        """
        loads = [access for access in self._heavy(fast) if access.op is Ops.LOAD]
        loaded = sum(memory.dtype.itemsize for memory in {load.src[0] for load in loads}) or 4
        elements = min(power_above(BYTES_IN_FLIGHT / loaded), MAX_TILE if self._weight <= 4 * HEAVY else 4)
        axes = self._rows
        if len(axes) > 1 and (self.kernel.folds or len(loads) > 2 * len({load.src[0] for load in loads})):
            self.adjacent, elements = next(axis for axis in axes if axis is not fast), min(elements, REUSE)
            axes = [self.adjacent]
            if math.prod(self.held.values()) <= MAX_TILE:  # a larger window's vectors would not fit the registers
                elements *= self.lanes.get(fast, 1)
        wanted = min(elements // self._rows_held, int(self._spare / 2))
        for axis in axes:
            self.held[axis] = _fitting(self._steps(axis), wanted)
            wanted //= self.held[axis]

    def _fill_block(self) -> None:
        """Add rows up to a whole block, or to a smaller one where that gives more multiprocessors work."""
        warp = self.target.warp_size
        for axis in self._rows:
            most = min(BLOCK // self._block, max(self._blocks // self.target.cores, 2 * warp // self._block))
            self.threads[axis] = self.threads.get(axis) or _fitting(self._steps(axis), most)
        if (short := warp // self._block) > 1:
            self.threads.update({axis: self.threads[axis] * short for axis in self._rows[:1] or list(self.threads)})


def _axes_of(access: UOp) -> frozenset[UOp]:
    return access.src[1].ranges
