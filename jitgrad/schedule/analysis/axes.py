"""What each of a kernel's ranges is for, and the plainest schedules that run them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from jitgrad.ir import Ops, UOp
from jitgrad.schedule.analysis.contraction import Contraction, main_load
from jitgrad.schedule.loops import Kind, Loop, Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import as_laid_out, distance, row_axes


@dataclass(frozen=True, eq=False)
class Axes:
    kernel: Kernel

    @cached_property
    def stored(self) -> list[UOp]:
        """The axes that the stores run through."""
        return list(dict.fromkeys(axis for store in self.kernel.body.src for axis in store.bound_ranges))

    @cached_property
    def reduced(self) -> list[UOp]:
        """The axes that only reductions run through."""
        bound = (axis for node in reversed(self.kernel.folds) for axis in node.bound_ranges)
        return [axis for axis in dict.fromkeys(bound) if axis not in self.stored]

    @cached_property
    def all(self) -> list[UOp]:
        """An axis comes after those that its extent depends on."""
        return sorted([*self.stored, *self.reduced], key=lambda axis: len(axis.ranges))

    @cached_property
    def scanned(self) -> frozenset[UOp]:
        """The axes that a scan runs along."""
        return frozenset(node.src[1] for node in self.kernel.nodes if node.op is Ops.SCAN)

    @cached_property
    def in_order(self) -> tuple[UOp, ...]:
        """The axes along which a scatter's writes may collide."""
        store = self.kernel.body.src[0]
        return store.bound_ranges[: store.arg.ordered]

    @cached_property
    def unrollable_in_order(self) -> UOp | None:
        """The innermost of `in_order`. On a CPU it may run in tiles, whose writes are then made one by one."""
        return self.in_order[-1] if self.in_order else None

    @cached_property
    def around_order(self) -> frozenset[UOp]:
        """A scatter's axes that lie further apart in its updates than those in order, and so are best run outside.

        So are those that only share the updates out.
        """
        if not self.in_order:
            return frozenset()
        source, free = main_load(self.kernel.body), set(self.stored).difference(self.in_order)
        furthest = max(distance(source, axis) for axis in self.in_order) if source else 0
        apart = (axis for axis in free if source and distance(source, axis) > furthest > 0)
        return frozenset(free - self.kernel.body.src[0].src[1].ranges).union(apart)

    @cached_property
    def deciding(self) -> frozenset[UOp]:
        """The axes that another axis's extent depends on."""
        return frozenset().union(*(axis.src[0].ranges for axis in self.all))

    @cached_property
    def rows(self) -> frozenset[UOp]:
        """The axes whose points are independent of one another, so that threads can share them."""
        return row_axes(self.kernel.body).difference(self.scanned, self.in_order)

    @cached_property
    def in_memory_order(self) -> list[UOp]:
        """Rows, then the other stored axes, then the reduced ones; each lot in the order that memory has them."""
        widest = max(self.kernel.body.src, key=lambda store: len(store.bound_ranges))
        free = [axis for axis in self.stored if axis not in self.in_order and axis not in self.scanned]
        free.sort(key=lambda axis: (axis not in self.rows, -distance(widest, axis), axis.arg))
        order = [*(axis for axis in free if axis in self.around_order), *self.in_order, *free, *self.scanned]
        for node in reversed(self.kernel.folds):
            source = main_load(node)
            order += as_laid_out(node.bound_ranges, source)
        return sorted(dict.fromkeys(order), key=lambda axis: axis not in self.deciding)

    @cached_property
    def nests(self) -> frozenset[frozenset[UOp]]:
        """Each set of axes that some value or statement varies with."""
        return frozenset(node.ranges.union(node.bound_ranges) for node in self.kernel.nodes)

    @cached_property
    def contraction(self) -> Contraction | None:
        domains = {frozenset(store.bound_ranges) for store in self.kernel.body.src}
        return None if len(domains) > 1 or self.kernel.is_ordered else Contraction.find(self.kernel.body, *domains)

    def plain(self) -> Schedule:
        """One scalar loop for each axis, on one thread. It fits any kernel."""
        return Schedule(tuple(Loop(axis, Kind.SERIAL if axis in self.stored else Kind.REDUCE) for axis in self.all))

    def plain_contraction(self) -> Schedule:
        """The Contract family's loops with blocks of one element. It needs a vector axis and longer blocks."""
        loops = [Loop(axis, Kind.THREAD) for axis in self.stored]
        loops += (Loop(axis, Kind.REDUCE) for axis in self.reduced)
        loops += (Loop(axis, Kind.SERIAL, 1) for axis in self.stored)
        return Schedule((*loops, *(Loop(axis, Kind.REDUCE, 1) for axis in self.reduced)), contract=True)


def never_meeting(axes: Iterable[UOp], nests: Collection[frozenset[UOp]]) -> list[UOp]:
    """Those of the axes that share no nest with one chosen before them, and so can all use the same lanes."""
    chosen: list[UOp] = []
    for axis in axes:
        if not any(axis in nest and other in nest for nest in nests for other in chosen):
            chosen.append(axis)
    return chosen
