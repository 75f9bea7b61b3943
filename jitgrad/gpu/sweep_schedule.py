"""A GPU's schedule for a Map, Rows or Ordered kernel: which threads take which steps, and how many each holds.

Neighbouring threads run along the axis that memory does. If that lies within a row, a group shares each row and keeps
it in registers. If it runs across the rows, a group joins in only where they are too few to fill the card.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import coefficient_of, index_of, terms_of, upper
from jitgrad.ir.target import Target
from jitgrad.schedule.axes import Axes
from jitgrad.schedule.contraction import contiguous_axis
from jitgrad.schedule.cost import HEAVY, OP_COSTS
from jitgrad.schedule.loops import Kind, Loop, Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import distance, extent_of, is_tiny, points

SECTOR_BYTES = 32
"""The least that memory moves."""
BLOCK = 256
"""Threads, where nothing asks for more: several such blocks fit a multiprocessor, whatever registers they take."""
BYTES_IN_FLIGHT = 32
"""For each thread to load at once. With half of an H100's threads resident, that is twice latency times bandwidth."""
ROW_SHARE = 16
"""The elements of a row that each thread of its group holds, unless the row is very long or the rows are few."""
MAX_HELD = 32
"""The most elements of a row in one thread: a block of 1024 threads has 64 registers for each."""
MAX_UNROLLED = 49
"""Points of tiny axes that are run with no loop: a window of 7 by 7."""
REUSE = 4
"""Rows that run together to share the loads of a reduction."""
MIN_SIDE = 8
"""Threads along an axis of float32 that fill a sector."""
MAX_WASTE = 1.13
"""A tile that overhangs its axis by more than an eighth is worth halving."""


def _power_above(count: float) -> int:
    return 1 << (max(math.ceil(count), 1) - 1).bit_length()


def _fitting(length: int, most: int, least: int = 1) -> int:
    """The greatest power of two up to `most` that leaves little of its last tile idle, but no fewer than `least`."""
    count = min(_power_above(length), 1 << max(most, 1).bit_length() - 1)
    while count > least and -(-length // count) * count > MAX_WASTE * length:
        count //= 2
    return count


class SweepPlanner:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target, self.axes = kernel, target, Axes(kernel)
        self.order = self.axes.in_memory_order
        self.traffic = {node: points(node.ranges | node.src[1].ranges) * node.src[0].dtype.itemsize
                        for node in (*kernel.loads, *kernel.body.src)}  # fmt: skip
        """The bytes that each access moves, if the caches catch its repeats."""
        self.free = [axis for axis in self.order if axis not in self.axes.in_order and axis not in self.axes.deciding]
        self.lanes: dict[UOp, int] = {}
        self.held: dict[UOp, int] = {}
        """The rows of each thread's tile."""
        self.threads: dict[UOp, int] = {}
        """Along each axis, closest together first."""
        self.turned: UOp | None = None
        """The axis of a transpose, whose rows lie next to one another in a thread."""

    def schedule(self) -> Schedule:
        self._unroll_tiny_axes()
        if self.free:
            fast = min(reversed(self.free), key=self._sectors)
            (self._across_rows if fast in self.axes.rows else self._along_rows)(fast)
            self._fill_block()
        rows = [axis for axis in self.order if axis in self.axes.rows]
        loops = [Loop(axis, Kind.THREAD) for axis in rows]
        loops += (
            Loop(a, Kind.SERIAL if a in self.axes.stored else Kind.REDUCE, 1 if a in rows else None) for a in self.order
        )
        pieces = [Loop(axis, Kind.UPCAST, count) for axis, count in self.held.items() if axis is not self.turned]
        pieces += (Loop(a, Kind.LOCAL if a in rows else Kind.GROUP, n) for a, n in reversed(self.threads.items()))
        pieces += (Loop(axis, Kind.UPCAST, count) for axis, count in self.held.items() if axis is self.turned)
        pieces += (Loop(axis, Kind.VECTOR, count) for axis, count in self.lanes.items())
        return Schedule((*loops, *(piece for piece in pieces if piece.count != 1)))

    # Facts about the kernel.

    @cached_property
    def _heavy(self) -> list[UOp]:
        """The accesses that move a fair part of the data."""
        most = max(self.traffic.values())
        return [access for access, moved in self.traffic.items() if 8 * moved >= most]

    @cached_property
    def _weight(self) -> int:
        return sum(OP_COSTS.get(node.op, 0) for node in self.kernel.nodes if node.ranges)

    @property
    def _rows(self) -> list[UOp]:
        """The row axes that threads may run along, innermost first."""
        return [axis for axis in reversed(self.free) if axis in self.axes.rows]

    @property
    def _block(self) -> int:
        group = max((count for axis, count in self.threads.items() if axis not in self.axes.rows), default=1)
        return group * math.prod(count for axis, count in self.threads.items() if axis in self.axes.rows)

    def _steps(self, axis: UOp) -> int:
        """The tiles that cover an axis, as the choices stand."""
        size = math.prod(chosen.get(axis, 1) for chosen in (self.lanes, self.held, self.threads))
        return max(-(-points([axis]) // size), 1)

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

    def _aligned_lanes(self, axis: UOp, accesses: Iterable[UOp]) -> int:
        """The widest vectors along an axis that each of these accesses can move with one instruction."""
        lanes = min(_power_above(points([axis])), 8)
        for access in accesses:
            index, mask = index_of(access.src[1]), access.src[2 if access.op is Ops.LOAD else 3]
            if axis in access.src[1].ranges:
                others = terms_of(index - index_of(axis)).values()
                plain = coefficient_of(index, axis) == distance(access, axis) == 1 and axis not in mask.ranges
                lanes = (
                    math.gcd(lanes, self.target.vector_bytes // access.src[0].dtype.itemsize, *others) if plain else 1
                )
        return lanes

    # Choices.

    def _unroll_tiny_axes(self) -> None:
        """Those that are reduced, or that some work does not vary along. The others may as well be threads."""
        for axis in reversed(self.free):
            extent, is_row = extent_of(axis), axis in self.axes.rows
            wanted = not is_row or any(
                axis in node.bound_ranges or axis not in node.ranges for node in self.kernel.folds
            )
            wanted = (wanted or axis is self._rows[0]) and axis not in self.axes.scanned and is_tiny(axis)
            if wanted and isinstance(extent, int) and 0 < extent * math.prod(self.held.values()) <= MAX_UNROLLED:
                self.held[axis] = extent
        self.free = [axis for axis in self.free if axis not in self.held]

    def _share_loads(self) -> None:
        """Run rows together whose reduction loads the same data, while they are enough for the card."""
        hottest = max(
            (node.src[0].ranges | set(node.bound_ranges) for node in self.kernel.folds), key=points, default=frozenset()
        )
        looped = {axis for axis in hottest - self.axes.rows if axis in self.free}
        for axis in self._rows:
            shares = any(axis not in load.ranges and not load.ranges.isdisjoint(looped) for load in self.kernel.loads)
            reused = all(axis not in load.ranges or load.ranges.isdisjoint(looped) for load in self._heavy)
            room = math.prod(count for other, count in self.held.items() if other in self.axes.rows) <= REUSE
            plenty = points(hottest) >= BLOCK * self.target.cores * self.target.threads_per_core
            if shares and room and plenty and axis not in self.lanes and (reused or self.axes.contraction):
                self.held[axis] = _fitting(points([axis]), REUSE)

    def _inner_axes(self, first: UOp | None) -> list[UOp]:
        """Axes within a row that never meet, so that one group can run along each: `first`, and then the longest."""
        inner = sorted((a for a in self.free if a not in self.axes.rows), key=lambda a: (a is not first, -points([a])))
        chosen: list[UOp] = []
        for axis in inner:
            if not any(axis in nest and other in nest for nest in self.axes.nests for other in chosen):
                chosen.append(axis)
        return chosen

    def _along_rows(self, fast: UOp) -> None:
        inner = self._inner_axes(fast)
        self._share_loads()
        self.lanes = {axis: self._aligned_lanes(axis, self._heavy) for axis in inner}
        vectors, lanes = self._steps(fast), self.lanes[fast]
        if self.axes.scanned:
            self.threads[fast] = _fitting(
                vectors, BLOCK if self._spare * BLOCK >= 1 else self.target.max_threads, MIN_SIDE
            )
            return
        revisits = len(self.kernel.folds) > 1 or fast in self.axes.stored
        most = self.target.max_threads if revisits else BLOCK
        group = min(max(_power_above(vectors * lanes / ROW_SHARE), min(MIN_SIDE, _power_above(vectors))), most)
        if self._shares_rows:
            group = min(group, BLOCK // 2)
        while group < min(vectors, self.target.max_threads) and 4 * group * self._spare < 1:
            group *= 2
        self._share(inner, group, MAX_HELD if revisits and not self._shares_rows else 0)

    @property
    def _shares_rows(self) -> bool:
        """Whether a thread's tile already spans several rows."""
        return math.prod(count for axis, count in self.held.items() if axis in self.axes.rows) > 1

    def _share(self, inner: list[UOp], group: int, most_held: int) -> None:
        """Give a group the axes within a row. Each is held whole if it fits, and is otherwise a loop of short tiles."""
        taken = math.prod(self.held.values())
        for axis in inner:
            self.threads[axis] = group
            lanes = max(self.lanes.get(axis, 1), *(self.lanes.get(row, 1) for row in self.axes.rows), 1)
            steps, short = (
                self._steps(axis),
                max(ROW_SHARE // (2 if self._weight > 2 * HEAVY else 1) // (lanes * taken), 1),
            )
            whole = upper(extent_of(axis)) <= points([axis]) and steps * lanes * taken <= most_held
            self.held[axis] = 1 if axis in self.axes.scanned else steps if whole else min(steps, short)

    def _across_rows(self, fast: UOp) -> None:
        strided = [a for a in self._heavy if distance(a, fast) > 4 and contiguous_axis(a) in self._rows]
        self.lanes[fast] = self._aligned_lanes(fast, (access for access in self._heavy if access not in strided))
        inner = self._inner_axes(None)
        if not inner and self._spare < 1 / 4:  # a small kernel is soonest done by many threads
            self.lanes[fast] = 1
        if strided and not inner and (partner := contiguous_axis(strided[0])):
            return self._transpose(fast, partner, [a for a in strided if contiguous_axis(a) is partner])
        self._share_loads()
        length = points(inner[:1])
        group = 1
        while inner and group * self._spare < 1 and 4 * group <= length and group < self.target.max_threads // MIN_SIDE:
            group *= 2
        self.threads[fast] = _fitting(self._steps(fast), max(BLOCK // group, MIN_SIDE), MIN_SIDE)
        if inner:
            self._share(inner, group, MAX_HELD if len(self.kernel.folds) > 1 else 0)
        else:
            self._keep_memory_busy()

    def _transpose(self, fast: UOp, partner: UOp, accesses: list[UOp]) -> None:
        """Each thread turns a small block in its registers, and a warp covers whole sectors both ways."""
        self.turned, self.held[partner] = partner, max(self._aligned_lanes(partner, accesses), 4)
        self.threads[fast] = _fitting(self._steps(fast), MIN_SIDE if self.lanes[fast] > 1 else 2 * MIN_SIDE, MIN_SIDE)
        self.threads[partner] = _fitting(self._steps(partner), BLOCK // self._block)

    def _keep_memory_busy(self) -> None:
        """Give each thread several vectors of a large Map kernel, as long as its code stays short."""
        loaded = sum(load.dtype.itemsize for load in self._heavy if load.op is Ops.LOAD) or 4
        elements = min(_power_above(BYTES_IN_FLIGHT / loaded), ROW_SHARE if self._weight <= 4 * HEAVY else 4)
        wanted = min(elements // math.prod((*self.lanes.values(), *self.held.values())), int(self._spare / 2))
        for axis in self._rows:
            self.held[axis] = _fitting(self._steps(axis), wanted)
            wanted //= self.held[axis]

    def _fill_block(self) -> None:
        """Add rows up to a whole block, or to a smaller one where that gives more multiprocessors work."""
        for axis in self._rows:
            most = min(
                BLOCK // self._block, max(self._blocks // self.target.cores, 2 * self.target.warp_size // self._block)
            )
            self.threads[axis] = self.threads.get(axis) or _fitting(self._steps(axis), most)
        if (short := self.target.warp_size // self._block) > 1:
            idle = self._rows[:1] or list(self.threads)
            self.threads.update({axis: self.threads[axis] * short for axis in idle})
