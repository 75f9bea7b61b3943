"""How operands reach a GPU's shared memory, and the ring of slots that lets copies run ahead of the work on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import FALSE, TRUE, all_of, divide, minimum, node_of, nonnegative, upper
from jitgrad.ir.instructions import (
    GROUP,
    Arrive,
    Await,
    AwaitSignal,
    Commit,
    Copy,
    CopyBox,
    MeetPair,
    Publish,
    Queue,
    ResetSignal,
    Stagger,
)
from jitgrad.ir.payloads import Index
from jitgrad.schedule.analysis.matrices import map_axes, run_length, tensor_map
from jitgrad.schedule.loops import Copies
from jitgrad.schedule.ranges import extent_of
from jitgrad.tile.builder import State, select
from jitgrad.tile.pipelined.sheets import PADDING, Sheet, Spread
from jitgrad.tile.scope import Scope
from jitgrad.tile.walk import Binding

SHORTEST_COPY = 4  # bytes

Delivery: TypeAlias = Callable[[Sheet, tuple[UOp, UOp] | None], object]
"""Finishes a copy, given its destination and the signal that boxes count toward."""


@dataclass(frozen=True)
class Corner:
    """Where a block's matrices begin. `scope` binds the batch. Past the last step, a corner is not `live`."""

    scope: Scope
    origins: Mapping[UOp, Index]
    live: UOp = TRUE

    def bind(self, scope: Scope, axis: UOp, offset: Index, size: int, lanes: Index = 0) -> Scope:
        """`scope` with an axis at `offset` in the block, which covers `size` steps of it."""
        start, extent = self.origins[axis] + offset, self.scope.index(extent_of(axis))
        inside = extent % size == self.origins[axis] % size == 0 and upper(self.origins[axis] - extent) < 0
        whole = extent % (upper(lanes) + 1) == 0
        valid = TRUE if inside else nonnegative(extent - 1 - (start if whole else start + lanes))
        return scope.bind(axis, Binding(start + lanes, start, valid))

    def coordinates(self, axes: Sequence[UOp], shift: Index) -> list[UOp]:
        """In a tensor map over `axes`, `shift` further along the first."""
        first, *rest = (self.origins[a] if a in self.origins else self.scope.bindings[a].index for a in axes)
        return [node_of(each) for each in (first + shift, *rest)]


@dataclass(frozen=True)
class Feed:
    """Copies a value into slots like `sheet`, whose lines run `along` one axis. Past the axes' ends they hold zeros."""

    value: UOp
    along: UOp
    across: UOp
    sheet: Sheet
    copies: Copies
    paired: bool = False
    """Whether the other block of a pair wants the same values."""

    @property
    def box_axes(self) -> list[UOp] | None:
        usable = self.copies is Copies.BOXES and self.sheet.layout.swizzled
        return map_axes(self.value, self.along, self.across) if usable else None

    def fetch(self, corner: Corner) -> Delivery:
        """Do what can be done before the slot is free."""
        builder, layout = corner.scope.builder, self.sheet.layout
        if axes := self.box_axes:
            return lambda sheet, signal: self._copy_boxes(corner, axes, sheet, signal)
        longest = math.gcd(run_length(self.value, self.along), 0 if layout.swizzled else PADDING)
        line, place, _ = spread = Spread.over(builder, layout, longest)
        scope = corner.bind(corner.scope, self.across, line, layout.lines)
        direct = self.value.op is Ops.LOAD and spread.width * self.value.dtype.itemsize >= SHORTEST_COPY
        if direct and self.copies is not Copies.PLAIN:
            source = self._source(corner.bind(scope, self.along, place, layout.length), spread.width)
            return lambda sheet, _: builder.issue(
                Copy(width=spread.width), sheet.memory, node_of(sheet.index(line, place)), *source
            )
        scope = corner.bind(scope, self.along, place, layout.length, spread.lanes)
        value = select(scope.valid((self.along, self.across)), scope.value(self.value), UOp.const(self.value.dtype, 0))
        builder.compute([value])
        return lambda sheet, _: builder.store(sheet.memory, sheet.index(line, place) + spread.lanes, value)

    def _source(self, scope: Scope, width: int) -> tuple[UOp, UOp, UOp]:
        memory, index, mask = map(scope.value, self.value.src)
        count, extent = all_of((mask, scope.valid((self.along, self.across)))), scope.index(extent_of(self.along))
        if extent % width != 0:
            count = select(count, node_of(minimum(width, extent - scope.bindings[self.along].start)), node_of(0))
        return memory, index, count

    def _copy_boxes(self, corner: Corner, axes: list[UOp], sheet: Sheet, signal: tuple[UOp, UOp] | None) -> None:
        assert signal is not None
        layout = sheet.layout
        view = tensor_map(self.value, axes, layout.width, layout.lines // (1 + self.paired))
        for place in range(0, layout.length, layout.width):
            start = node_of(sheet.start + layout.unswizzled(0, place))
            sources = (sheet.memory, start, view.memory, corner.live, *signal, *corner.coordinates(axes, place))
            corner.scope.builder.issue(CopyBox(map=view, paired=self.paired), *sources)


class Ring:
    """Step `n` works on slot `n % slots` of each feed, while the copies for the next few are under way.

    Warpgroups have a `lag` of 1: they may still read a slot during the next step, so one fewer is being filled.
    """

    def __init__(
        self,
        feeds: Sequence[Feed],
        corner_of: Callable[[Index], Corner],
        slots: int,
        lag: int,
        once: Sequence[Feed] = (),
    ) -> None:
        """Fill the first slots, and the sheets of feeds that are copied `once`."""
        self.feeds, self.corner_of, self.slots, self.lag, self.ahead = feeds, corner_of, slots, lag, slots - lag
        self.builder = builder = corner_of(0).scope.builder
        everything = [*once, *feeds]
        self.by_threads = any(not feed.box_axes for feed in everything)
        self.queues = self.by_threads and feeds[0].copies is not Copies.PLAIN
        self.signals: UOp | None = None
        self.staggered = False
        if any(feed.box_axes for feed in everything):
            self.signals = builder.shared(dtypes.uint64, self.slots)
            for slot in range(self.slots):
                builder.issue(ResetSignal(), self.signals, node_of(slot))
            builder.issue(Publish())
            self._barrier(ordering=True)
        for feed in once:
            feed.fetch(self.corner_of(0))(feed.sheet, self._signal(0))

        def fill(number: Index, _: State) -> State:
            self._fetch(number)()
            return ()

        builder.loop(0, self.ahead, fill)
        self._meet(self.ahead - 1)

    def step(self, number: Index, work: Callable[[Index], State]) -> State:
        """Run `work(slot)`, and refill the slot that has come free."""
        deliver, (turn, slot) = self._fetch(number + self.ahead), divide(number, self.slots)
        if signal := self._signal(slot):
            self.builder.issue(AwaitSignal(), *signal, node_of(turn % 2))
        state = work(slot)
        if self.staggered:
            self.builder.issue(Stagger(early=False))
        else:
            self._meet(self.ahead - 2)
        deliver()
        return state

    def release(self) -> None:
        """Within a step's work: the slot of the step before is no longer in use.

        Two warpgroups then run half a step apart, so that one has the tensor cores while the other does the rest.
        """
        self.staggered = not self.by_threads and self.builder.threads > GROUP
        if self.staggered:
            self.builder.issue(Stagger(early=True))

    def finish(self) -> None:
        if self.queues:
            self.builder.issue(Await(queue=Queue.COPIES, pending=0))

    def _signal(self, slot: Index) -> tuple[UOp, UOp] | None:
        return (self.signals, node_of(slot)) if self.signals else None

    def _fetch(self, number: Index) -> Callable[[], None]:
        corner, slot = self.corner_of(number), number % self.slots
        deliveries = {feed: feed.fetch(corner) for feed in self.feeds if corner.live is not FALSE}

        def deliver() -> None:
            for feed, delivery in deliveries.items():
                delivery(feed.sheet.slot(slot), self._signal(slot))
            if signal := self._signal(slot):
                self.builder.issue(Arrive(), *signal, corner.live)
            if self.queues:
                self.builder.issue(Commit(queue=Queue.COPIES))

        return deliver

    def _meet(self, pending: int) -> None:
        """Afterwards all threads see what was copied for the next step."""
        if self.queues:
            self.builder.issue(Await(queue=Queue.COPIES, pending=pending))
        if self.by_threads and self.lag:
            self.builder.issue(Publish())
        self._barrier(ordering=self.by_threads)

    def _barrier(self, ordering: bool) -> None:
        """A slot that both blocks of a pair fill is free only when both have done with it."""
        if any(feed.paired for feed in self.feeds):
            self.builder.issue(MeetPair(ordering=ordering))
        else:
            self.builder.barrier()
