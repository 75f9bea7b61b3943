"""A block on a CPU: one thread runs it, with its tiles in scratch.

Each statement becomes a kernel of the schedule level, which is scheduled and lowered as any other is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from jitgrad.engine.devices import device_named
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import FALSE, all_of, index_of, maximum, minimum, node_of, within
from jitgrad.ir.payloads import Index
from jitgrad.ir.uop import sink
from jitgrad.kernel.blocks import Block, Box, flat
from jitgrad.kernel.statements import (
    Barrier,
    Extents,
    Hold,
    Loop,
    Product,
    Reduce,
    Store,
    Wait,
    axes_of,
    bindings,
    extents,
    read,
)
from jitgrad.rewrite import graph_rewrite
from jitgrad.schedule.passes.closed_forms import closed_forms
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import fold, load, new_range, store
from jitgrad.schedule.reshaping import renumber_ranges, simplify_ranges
from jitgrad.tile.builder import State
from jitgrad.tile.lower import lower_tasks
from jitgrad.tile.scope import Scope


def _ranges(shape: Extents) -> list[UOp]:
    return [node_of(axis) for axis in axes_of(shape) if axis != 0]


class CpuBlock(Block):
    def memory(self, array: UOp) -> UOp:
        if array not in self.memories:
            self.memories[array] = self.builder.scratch(array.dtype, math.prod(extents(array)))
        if array not in self.source.inputs:
            self.builder.watch(self.memories[array])
        return self.memories[array]

    def read(self, array: UOp, index: Sequence[Index]) -> UOp:
        return load(self.memory(array), flat(array, index), all_of(map(within, index, array.shape)))

    def computed(self, value: UOp) -> UOp:
        return Scope(self.builder).value(value)

    def _write(self, array: UOp, index: Sequence[Index], value: UOp, axes: Sequence[UOp], mask: UOp | None) -> None:
        """Without a mask, the index is known to lie inside."""
        mask = all_of(() if mask is None else (mask, *map(within, index, array.shape)))
        if mask is not FALSE:
            body = sink([store(self.memory(array), flat(array, index), value, axes, mask)])
            body = renumber_ranges(simplify_ranges(graph_rewrite(body, closed_forms)))
            one_core, propose = replace(self.target, cores=1), device_named(self.target.device).propose_schedule
            lower_tasks(self.builder, body, propose(Kernel(body), one_core, frozenset(), False))

    def _fill(self, array: UOp, value: UOp) -> None:
        self._write(array, axes_of(extents(array)), value, _ranges(extents(array)), None)

    def hold(self, statement: Hold) -> None:
        self._fill(statement.result, self.resolve(statement.value))

    def reduce(self, statement: Reduce) -> None:
        axes = [axis for axis in _ranges(statement.shape) if axis not in _ranges(extents(statement.result))]
        self._fill(statement.result, fold(statement.op, self.resolve(statement.value), axes))

    def store(self, statement: Store) -> None:
        place, value, mask = statement.place, self.resolve(statement.value), self.resolve(statement.mask)
        self._write(place.src[0], self.index(place), value, _ranges(statement.shape), mask)

    def product(self, statement: Product) -> None:
        """Of a box, only the part inside its input is multiplied, so it is read in place and needs no mask."""
        result, boxes = statement.result, [self.box_of(*each) for each in statement.operands]
        if not statement.is_running:
            self._fill(result, self.resolve(statement.start))
        (height, width), sides = extents(result), ((0, 2), (2, 1))
        counts: list[Index] = [height, width, statement.depth]
        for box, side in zip(boxes, sides, strict=True):
            for number, axis in zip(side, box.axes if box else (), strict=False):
                assert box is not None
                counts[number] = minimum(counts[number], maximum(box.array.shape[axis] - self._corner(box)[axis], 0))
        axes = [new_range(number, count) for number, count in enumerate(counts)]
        if 0 in counts:
            return
        factors = []
        for (value, shape), box, side in zip(statement.operands, boxes, sides, strict=True):
            index = [index_of(axes[number]) for number in side]
            factors.append(self._inside(box, index) if box else self.resolve(value, bindings(shape, index)))
        left, right = (factor.cast(result.dtype) for factor in factors)
        place = [index_of(axis) for axis in axes[:2]]
        total = load(self.memory(result), flat(result, place)) + fold(Ops.ADD, left * right, axes[2:])
        self._write(result, place, total, axes[:2], None)

    def _corner(self, box: Box) -> list[Index]:
        return [index_of(self.resolve(node_of(each))) for each in box.corner]

    def _inside(self, box: Box, index: Sequence[Index]) -> UOp:
        place = self._corner(box)
        for axis, step in zip(box.axes, index, strict=True):
            place[axis] += step
        return load(self.memories[box.array], flat(box.array, place))

    def loop(self, statement: Loop) -> None:
        for array, value in zip(statement.carried, statement.initial, strict=True):
            self.hold(Hold(array, value))

        def one_pass(counter: Index, _: State) -> State:
            self.counters[statement.counter] = node_of(counter)
            self.run(statement.body)
            for array, following in zip(statement.carried, statement.following, strict=True):
                if following is not array:
                    self.hold(Hold(array, read(following)))
            return ()

        start, stop = (index_of(self.computed(self.resolve(each))) for each in (statement.start, statement.stop))
        self.builder.loop(start, stop, one_pass, bounds=statement.counter.bounds)

    def wait(self, statement: Wait) -> None:
        """A copy is done when it starts."""

    def barrier(self, statement: Barrier) -> None:
        """Each statement runs for all the threads before the next one does."""
