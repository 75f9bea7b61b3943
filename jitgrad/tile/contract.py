"""The Contract family: a register tile of sums, fed by operands that are read in place or staged block by block.

for each block of the reduction:
    stage the operands that need it
    for each tile of the task:
        sum over the block in registers
        run the epilogue, or add to the sums in scratch
run the epilogue on the sums in scratch
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import ceil_div, divide, index_of, lower, maximum, minimum, nonnegative, substitute, upper
from jitgrad.ir.payloads import Index
from jitgrad.schedule.analysis.contraction import Contraction
from jitgrad.schedule.loops import Kind, Schedule, Stage
from jitgrad.schedule.ranges import dense_strides, extent_of, narrowed, offset, stride_of
from jitgrad.tile.accumulate import combine, filled
from jitgrad.tile.builder import CACHE_LINE, Builder, State, first_of, positions, shape_of
from jitgrad.tile.scope import Scope
from jitgrad.tile.walk import Block, Interior, Remainder, Tile, Walk, tiles_of


def narrows_last_panel(vectors: int, width: int) -> bool:
    """Whether the last panel gets a narrower tile of its own, because a whole one would waste too much."""
    return 25 * (-vectors % width) > vectors


@dataclass(frozen=True)
class Staging:
    """A block of values in scratch: `outer` axes, then the panels of `axis`, then `inner` axes, then one panel."""

    memory: UOp
    blocks: Mapping[UOp, Block]
    outer: Sequence[UOp]
    inner: Sequence[UOp]
    axis: UOp
    width: int

    def index(self, scope: Scope) -> Index:
        at = {axis: scope.bindings[axis].index - block.origin for axis, block in self.blocks.items()}
        size = self.blocks[self.axis].size
        panel, lane = divide(at[self.axis], self.width) if self.width < size else (0, at[self.axis])
        places = [*(at[axis] for axis in self.outer), panel, *(at[axis] for axis in self.inner), lane]
        shape = [self.blocks[axis].size for axis in (*self.outer, *self.inner)]
        shape[len(self.outer) : len(self.outer)] = [-(-size // self.width)]
        return offset(places, dense_strides((*shape, self.width)))

    def read(self, scope: Scope) -> UOp:
        """Lanes past the end of `axis` hold zeros, as far as the panel goes."""
        masked = self.blocks.keys() - ({self.axis} if scope.bindings[self.axis].valid.shape[-1:] != (1,) else set())
        return scope.builder.load(self.memory, self.index(scope), scope.valid(masked))


class Contract:
    def __init__(self, body: UOp, schedule: Schedule, blocks: Mapping[UOp, Block]) -> None:
        found = Contraction.of_kernel(body)
        assert found is not None
        self.body, self.schedule, self.contraction = body, schedule, found
        self.blocks = dict(blocks)
        self.tiles = tiles_of(schedule)
        self.outer = schedule.axes(Kind.SERIAL)
        self.reduced = schedule.axes(Kind.REDUCE)
        (self.columns,) = schedule.axes(Kind.VECTOR)
        self.lanes = self.tiles[self.columns].lanes
        self.sums: Staging | None = None

    def lower(self, builder: Builder) -> None:
        scope, fold = Scope(builder), self.contraction.fold
        if stage := self.schedule.stage_of(fold):
            others = [axis for axis in self.outer if axis is not self.columns]
            self.sums = self._staging(builder, fold, others, [], self.columns, None)
        self._blocks_of_reduction(scope, self.reduced, 0)
        if stage and self.sums:
            scope.staged[fold] = self.sums.read
            self._copy(scope, stage, self.outer, partial(Scope.store, stores=self.body.src), Remainder.SMALLER)

    def _staging(
        self, builder: Builder, value: UOp, outer: list[UOp], inner: list[UOp], axis: UOp, width: int | None
    ) -> Staging:
        blocks = {a: self.blocks.get(a) or Block(0, upper(extent_of(a))) for a in (*outer, *inner, axis)}
        step = width or self.tiles[axis].size if axis is self.columns else self.lanes
        padded = -(-blocks[axis].size // step) * step
        size = padded * math.prod(blocks[other].size for other in (*outer, *inner))
        return Staging(builder.scratch(value.dtype, size), blocks, outer, inner, axis, width or padded)

    def _blocks_of_reduction(self, scope: Scope, axes: Sequence[UOp], passed: Index) -> None:
        """`passed` is positive after the first block."""
        if not axes:
            return self._one_block(scope, nonnegative(passed - 1))
        axis, size = axes[0], self.schedule.block(axes[0])
        if upper(extent_of(axis)) <= size:
            return self._blocks_of_reduction(scope, axes[1:], passed)

        def one(number: Index, state: State) -> State:
            self.blocks[axis] = Block(number * size, size)
            self._blocks_of_reduction(Scope(scope.builder, {}), axes[1:], passed + number)
            return ()

        scope.builder.loop(0, maximum(ceil_div(self._extent(axis), size), 1), one)

    def _extent(self, axis: UOp) -> Index:
        """An extent that depends on other axes does so only on those that a task has one step of."""
        return substitute(extent_of(axis), {other: self.blocks[other].origin for other in axis.src[0].ranges})

    def _one_block(self, scope: Scope, later: UOp) -> None:
        for operand in self.contraction.operands:
            if stage := self.schedule.stage_of(operand):
                self._stage_operand(scope, stage)
        scope.nest(self.outer, self._walk, partial(self._one_tile, later))

    def _walk(self, scope: Scope, axis: UOp) -> Walk:
        extent, tile = self._extent(axis), self.tiles[axis]
        narrows = not isinstance(extent, int) or narrows_last_panel(-(-extent // tile.lanes), tile.rows)
        remainder = Remainder.ALWAYS if axis is self.columns and not narrows else Remainder.HALVES
        return Walk(extent, tile, self.blocks.get(axis), remainder)

    def _prefetch(self, scope: Scope) -> None:
        """The tiles that share a panel each fetch their share of the one that follows it in memory."""
        right, width = self.contraction.operand_along(self.columns), self.tiles[self.columns].size
        rows = [axis for axis in self.outer if axis not in right.ranges]
        if right in scope.staged or (right := narrowed(right)).op is not Ops.LOAD:
            return
        done, total = self._progress(scope, rows)
        own = math.prod(upper(scope.bindings[axis].index - scope.bindings[axis].start) + 1 for axis in rows)
        line, tallest = CACHE_LINE // right.dtype.itemsize, math.prod(self.tiles[axis].size for axis in rows)
        lines = -(-width // line)
        each = -(-lines * own // max(lower(total), tallest))
        start = first_of(scope.index(index_of(right.src[1])))
        if stride_of(right, self.columns) is not None:  # it lies beside this one, so each takes some lines of each step
            turn = ceil_div(done, tallest) * each % lines
            return scope.builder.prefetch(right.src[0], start + width + (turn + positions(each, 1)) * line)
        step, depth = self._progress(scope, self.reduced)[0], math.prod(map(self.schedule.block, self.reduced))
        stride = (width * own + total - 1) // total
        start += (depth - step) * width + done * (width * depth) // total + step * stride
        for part in range(each):  # memory delivers one stretch faster than every other line of it
            scope.builder.prefetch(right.src[0], start + stride * part // each + positions(1, 1))

    def _progress(self, scope: Scope, axes: Sequence[UOp]) -> tuple[Index, Index]:
        """How many points of the task's blocks of some axes come before this tile, and how many there are."""
        done: Index = 0
        total: Index = 1
        for axis in axes:
            extent, block = self._extent(axis), self.blocks.get(axis)
            origin, length = (block.origin, minimum(block.length, extent)) if block else (0, extent)
            done, total = done * length + scope.bindings[axis].start - origin, total * length
        return done, maximum(total, 1)

    def _one_tile(self, later: UOp, scope: Scope, _: State) -> State:
        fold = self.contraction.fold
        zeros = filled(Ops.ADD, fold.dtype, shape_of(*(scope.bindings[axis].index for axis in self.outer)))

        def step(inner: Scope, state: State) -> State:
            if self.schedule.prefetch:
                self._prefetch(inner)
            return (combine(Ops.ADD, state[0], inner.value(fold.src[0])),)

        (total,) = scope.nest(self.reduced, self._walk, step, (zeros,))
        if self.sums:
            index = self.sums.index(scope)
            earlier = scope.builder.load(self.sums.memory, index, later, again=True)
            scope.builder.store(self.sums.memory, index, total if earlier.op is Ops.CONST else total + earlier)
        else:
            scope.home(fold)[fold] = total
            scope.store(self.body.src)
        return ()

    def _stage_operand(self, scope: Scope, stage: Stage) -> None:
        value, axis = stage.value, stage.axis
        assert axis is not None
        outer, inner = ([a for a in axes if a in value.ranges - {axis}] for axes in (self.outer, self.reduced))
        staging = self._staging(scope.builder, value, outer, inner, axis, stage.width)

        def write(at: Scope) -> None:
            at.builder.store(staging.memory, staging.index(at), at.value(value), at.valid((*outer, *inner)))

        self._copy(Scope(scope.builder), stage, [*outer, *inner, axis], write, Remainder.ALWAYS)
        scope.staged[value] = staging.read

    def _copy(
        self, scope: Scope, stage: Stage, axes: Sequence[UOp], body: Callable[[Scope], None], remainder: Remainder
    ) -> None:
        """Sweep over a block, with vectors along the stage's axis."""
        assert stage.axis is not None
        along = stage.axis
        vectors = self.tiles[along].rows if along is self.columns and not stage.across else 1
        tiles = {along: Tile(vectors, self.lanes), stage.across: Tile(self.lanes, 1, 2)}
        order = [axis for axis in axes if axis not in tiles] + ([along, stage.across] if stage.across else [along])

        def walk(inner: Scope, axis: UOp) -> Walk:
            extent, tile, block = self._extent(axis), tiles.get(axis, Tile()), self.blocks.get(axis)
            multiple = (stage.width or 1) if axis is along else 1
            if stage.across and axis in tiles and extent % max(multiple, tile.size) != 0 and not inner.on_border:
                whole = Interior(0, extent, frozenset())  # a mask for each row makes a transpose five times as slow
                return Walk(extent, tile, block, Remainder.SAME, whole, multiple)
            chosen = remainder if axis is along and not stage.across else Remainder.ALWAYS
            return Walk(extent, tile, block, chosen, multiple=multiple)

        def visit(inner: Scope, _: State) -> State:
            body(inner)
            return ()

        scope.nest(order, walk, visit)
