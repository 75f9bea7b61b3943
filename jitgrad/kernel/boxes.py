"""Moves boxes between a GPU's memories while its threads work: the operands of a loop's products, and the result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from jitgrad.ir import UOp, dtypes
from jitgrad.ir.affine import TRUE, index_of, lower, minimum, node_of, nonnegative
from jitgrad.ir.instructions import CHUNK_BYTES, Await, Queue
from jitgrad.ir.payloads import Index
from jitgrad.kernel.blocks import Block, Box, flat
from jitgrad.kernel.statements import Loop, Product, Store, extents, flattened, reads_in, values_of
from jitgrad.schedule.analysis.matrices import copies_for, map_axes
from jitgrad.schedule.loops import Copies, Dots, Pipeline
from jitgrad.schedule.ranges import load, new_range
from jitgrad.tile.builder import State
from jitgrad.tile.pipelined.dots import Dot
from jitgrad.tile.pipelined.feeds import Corner, Feed, Ring
from jitgrad.tile.pipelined.parts import feed_for, outgoing_length, store_boxes
from jitgrad.tile.pipelined.sheets import Sheet
from jitgrad.tile.scope import Scope
from jitgrad.tile.walk import Binding

_Side: TypeAlias = tuple[UOp, int]
"""A product's result, and 0 for its left operand or 1 for its right."""
_ALIGNMENT_BYTES = 1024  # what aligning one more sheet may cost


class _Places:
    """Boxes as the compiler's own products see them: a LOAD over whole axes, and a corner at which those start."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.origins: dict[UOp, Index] = {}
        self.batch: dict[UOp, Index] = {}

    def add(self, box: Box) -> tuple[UOp, list[UOp]] | None:
        """The LOAD, and the ranges of the box's rows and columns. None unless it starts at a whole chunk."""
        array, first = box.array, len(self.origins) + len(self.batch)
        if box.corner[-1] % (CHUNK_BYTES // array.dtype.itemsize) != 0 or any(extents(array)[n] < 2 for n in box.axes):
            return None
        axes = [new_range(first + number, extent) for number, extent in enumerate(array.shape)]
        for number, (axis, origin) in enumerate(zip(axes, box.corner, strict=True)):
            (self.origins if number in box.axes else self.batch)[axis] = origin
        return load(self.block.memories[array], flat(array, list(map(index_of, axes)))), [axes[n] for n in box.axes]

    def corner(self, given: Mapping[UOp, UOp] = {}, live: UOp = TRUE) -> Corner:
        def resolved(origin: Index) -> Index:
            return index_of(self.block.resolve(node_of(origin), given))

        scope = Scope(self.block.builder)
        for axis, origin in self.batch.items():
            scope = scope.bind(axis, Binding(resolved(origin), resolved(origin)))
        return Corner(scope, {axis: resolved(origin) for axis, origin in self.origins.items()}, live)


class Operands:
    """Those that are boxes are copied some passes ahead. One that does not move with the counter is copied once."""

    def __init__(self, block: Block, loop: Loop, dots: Mapping[UOp, Dot | None], start: Index, stop: Index) -> None:
        self.block, self.loop, self.start, self.passes = block, loop, start, stop - start
        builder, self.places = block.builder, _Places(block)
        products = [(each, dot) for each in loop.body if isinstance(each, Product) and (dot := dots[each.result])]
        lag = any(dot.by_groups for _, dot in products)
        # The copy engine's signals are set up once, and a block may not end before it has waited for them.
        by_engine = lag and not builder.in_loop and lower(self.passes) > 0
        copies = Copies.BOXES if by_engine else copies_for(Dots.THREAD, block.target)
        self.pipeline = Pipeline(Dots.GROUP if lag else Dots.THREAD, copies, max(loop.stages, 2 + lag))
        self.feeds: dict[_Side, tuple[Feed, bool]] = {}
        for (product, dot), side in itertools.product(products if loop.stages > 1 else (), (0, 1)):
            self._add(product, dot, side)
        moving, fixed = ([feed for feed, moves in self.feeds.values() if moves is each] for each in (True, False))
        if moving and builder.in_loop:
            builder.barrier()  # other warps may still be reading the slots
        self.ring = Ring(moving, self._corner, self.pipeline.slots, int(lag), fixed) if moving else None

    def _add(self, product: Product, dot: Dot, side: int) -> None:
        operand, shape = product.operands[side]
        if not ((box := self.block.box_of(operand, shape)) and (found := self.places.add(box))):
            return
        value, sizes = found[0].cast(product.result.dtype), {found[1][n]: shape[n] for n in (side, 1 - side)}
        moves = any(self.loop.counter in node_of(each).toposort() for each in box.corner)
        feed = feed_for(dot, self.pipeline, value, sizes, self.pipeline.slots if moves else 1, is_left=not side)
        if feed.sheet.layout.lines * feed.sheet.layout.length % self.block.builder.threads == 0:
            self.feeds[product.result, side] = feed, moves

    def _corner(self, number: Index) -> Corner:
        """Past the last pass, the counter stays within its bounds, on which the boxes rely."""
        counter, live = self.loop.counter, nonnegative(self.passes - 1 - number)
        return self.places.corner({counter: node_of(minimum(self.start + number, counter.vmax))}, live)

    def step(self, number: Index, work: Callable[[dict[_Side, Sheet]], State]) -> State:
        """Run one pass, given where its operands lie."""

        def in_slot(slot: Index) -> State:
            return work({side: feed.sheet.slot(slot if moves else 0) for side, (feed, moves) in self.feeds.items()})

        return self.ring.step(number, in_slot) if self.ring else work({})

    def finish(self) -> None:
        if self.ring:
            self.ring.finish()


def store_box(block: Block, statement: Store, dot: Dot, value: Callable[[], UOp]) -> bool:
    """Let the copy engine write 16-bit sums, if that is a kernel's last statement and the only one on its output."""
    body, array, places = block.source.body, statement.place.src[0], _Places(block)
    if not (dot.by_groups and array.dtype in dtypes.HALVES and statement is body[-1] and statement.mask is TRUE):
        return False
    others = reads_in(*(each for other in flattened(body[:-1]) for each in values_of(other)))
    if any(place.src[0] is array for place in others) or not (box := block.box_of(statement.place, statement.shape)):
        return False
    if not ((found := places.add(box)) and (axes := map_axes(found[0], *reversed(found[1])))):
        return False
    tile, length = value(), outgoing_length(dot.width)
    needed = block.builder.shared_bytes + dot.height * length * array.dtype.itemsize + _ALIGNMENT_BYTES
    if fits := needed <= block.target.max_scratch_bytes:
        store_boxes(dot, tile, found[0], axes, places.corner(), length)
        block.builder.issue(Await(queue=Queue.STORES, pending=0))
    return fits
