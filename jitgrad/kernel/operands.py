"""Copies the operands of a loop's products to a GPU's shared memory, some passes ahead of the work on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from jitgrad.ir import UOp
from jitgrad.ir.affine import index_of, lower, minimum, node_of, nonnegative
from jitgrad.ir.instructions import CHUNK_BYTES
from jitgrad.ir.payloads import Index
from jitgrad.kernel.blocks import Block, Box, flat
from jitgrad.kernel.statements import Loop, Product, extents
from jitgrad.schedule.loops import Copies, Dots, Pipeline
from jitgrad.schedule.matrices import copies_for
from jitgrad.schedule.ranges import load, new_range
from jitgrad.tile.builder import State
from jitgrad.tile.dots import Dot
from jitgrad.tile.feeds import Corner, Feed, Ring
from jitgrad.tile.pipelined import feed_for
from jitgrad.tile.scope import Scope
from jitgrad.tile.sheets import Sheet
from jitgrad.tile.walk import Binding

_Side: TypeAlias = tuple[UOp, int]
"""A product's result, and 0 for its left operand or 1 for its right."""


class Operands:
    """Those that are aligned boxes of inputs. One that does not move with the counter is copied once."""

    def __init__(self, block: Block, loop: Loop, dots: Mapping[UOp, Dot | None], start: Index, stop: Index) -> None:
        self.block, self.loop, self.start, self.passes = block, loop, start, stop - start
        builder, self._numbers = block.builder, itertools.count()
        products = [(each, dot) for each in loop.body if isinstance(each, Product) and (dot := dots[each.result])]
        lag = any(dot.by_groups for _, dot in products)
        # The copy engine's signals are set up once, and a block may not end before it has waited for them.
        boxes = lag and not builder.in_loop and lower(self.passes) > 0
        copies = Copies.BOXES if boxes else copies_for(Dots.THREAD, block.target)
        self.pipeline = Pipeline(Dots.GROUP if lag else Dots.THREAD, copies, max(loop.stages, 2 + lag))
        self.origins: dict[UOp, Index] = {}
        self.batch: dict[UOp, Index] = {}
        self.feeds: dict[_Side, tuple[Feed, bool]] = {}
        for (product, dot), side in itertools.product(products if loop.stages > 1 else (), (0, 1)):
            if box := block.box_of(*product.operands[side]):
                self._add(product, dot, side, box)
        moving, fixed = ([feed for feed, moves in self.feeds.values() if moves is each] for each in (True, False))
        if moving and builder.in_loop:
            builder.barrier()  # other warps may still be reading the slots
        self.ring = Ring(moving, self._corner, self.pipeline.slots, int(lag), fixed) if moving else None

    def _add(self, product: Product, dot: Dot, side: int, box: Box) -> None:
        shape, array = product.operands[side][1], box.array
        is_aligned = box.corner[-1] % (CHUNK_BYTES // array.dtype.itemsize) == 0
        if not is_aligned or min(extents(array)[axis] for axis in box.axes) < 2:
            return
        axes = [new_range(next(self._numbers), extent) for extent in array.shape]
        index = [c if isinstance(c, int) and n not in box.axes else index_of(axes[n]) for n, c in enumerate(box.corner)]
        value = load(self.block.memories[array], flat(array, index)).cast(product.result.dtype)
        sizes = {axes[box.axes[number]]: shape[number] for number in (side, 1 - side)}
        moves = any(self.loop.counter in node_of(each).toposort() for each in box.corner)
        feed = feed_for(dot, self.pipeline, value, sizes, self.pipeline.slots if moves else 1, is_left=not side)
        if feed.sheet.layout.lines * feed.sheet.layout.length % self.block.builder.threads == 0:
            self.feeds[product.result, side] = feed, moves
            for number, (axis, origin) in enumerate(zip(axes, box.corner, strict=True)):
                (self.origins if number in box.axes else self.batch)[axis] = origin

    def _corner(self, number: Index) -> Corner:
        """Past the last pass, the counter stays within its bounds, on which the boxes rely."""
        counter = self.loop.counter
        given = {counter: node_of(minimum(self.start + number, counter.vmax))}

        def resolved(origin: Index) -> Index:
            return index_of(self.block.resolve(node_of(origin), given))

        scope = Scope(self.block.builder)
        for axis, origin in self.batch.items():
            scope = scope.bind(axis, Binding(resolved(origin), resolved(origin)))
        origins = {axis: resolved(origin) for axis, origin in self.origins.items()}
        return Corner(scope, origins, nonnegative(self.passes - 1 - number))

    def step(self, number: Index, work: Callable[[dict[_Side, Sheet]], State]) -> State:
        """Run one pass, given where its operands lie."""

        def in_slot(slot: Index) -> State:
            return work({side: feed.sheet.slot(slot if moves else 0) for side, (feed, moves) in self.feeds.items()})

        return self.ring.step(number, in_slot) if self.ring else work({})

    def finish(self) -> None:
        if self.ring:
            self.ring.finish()
