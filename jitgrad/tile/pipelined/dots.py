"""The three ways that a GPU's block multiplies matrices: by each thread, by each warp, and by each warpgroup.

Each thread's sums are a tile of rows by vectors by lanes. The left operand is in shared memory, or is such a tile.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.affine import divide, node_of
from jitgrad.ir.instructions import DOT_DEPTH, GROUP, Await, Described, GroupDot, Landed, LoadMatrices, Queue, WarpDot
from jitgrad.ir.payloads import Index
from jitgrad.ir.tiles import WARP
from jitgrad.schedule.loops import Dots
from jitgrad.schedule.ranges import narrowed
from jitgrad.tile.accumulate import combine, filled
from jitgrad.tile.builder import Builder, State, expand, positions, shape_of, slices
from jitgrad.tile.pipelined.sheets import Layout, Sheet
from jitgrad.tile.threads import Team

_MOST_UNROLLED = 16
"""Steps of multiply-adds in a row: with 128 sums, 32 KB of code."""


@dataclass(frozen=True)
class Dot(ABC):
    """`down` by `across` threads share a `height` by `width` matrix of sums. More threads make more such matrices."""

    builder: Builder
    height: int
    width: int
    down: int
    across: int

    lanes: ClassVar[int]
    by_groups: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height // self.down, self.width // (self.across * self.lanes), self.lanes

    @property
    def share(self) -> Index:
        """Which of the block's matrices of sums this thread has a part of."""
        return self.builder.thread // (self.down * self.across)

    @property
    @abstractmethod
    def team(self) -> Team:
        """Threads that have the same rows."""

    @property
    @abstractmethod
    def rows(self) -> Index: ...

    @property
    @abstractmethod
    def columns(self) -> Index:
        """Where each vector starts."""

    def zeros(self, dtype: DType) -> UOp:
        return filled(Ops.ADD, dtype, self.shape)

    def staged(self, operand: UOp) -> UOp:
        """What to keep in shared memory of an operand."""
        return operand

    @abstractmethod
    def layout(self, lines: int, length: int, is_left: bool) -> Layout: ...

    @abstractmethod
    def as_left(self, tile: UOp) -> Sheet | UOp:
        """A tile shaped like the sums, as the left operand of a product with the same rows."""

    @abstractmethod
    def multiply(self, sums: UOp, left: Sheet | UOp, right: Sheet, start: Index, depth: int) -> UOp:
        """Add the products of `depth` steps from `start`. The result must be `settled` before other work reads it."""

    def settled(self, sums: State, pending: int = 0) -> State:
        """These sums, once all but the last `pending` products are done."""
        return sums


class ThreadDot(Dot):
    """Multiply-adds. Pairs of threads read the same vector of each operand, which halves the time of a shared load."""

    lanes = 4

    @property
    def team(self) -> Team:
        return Team(self.across, 2)

    @property
    def _first_row(self) -> Index:
        thread = self.builder.thread
        return (thread // (2 * self.across) % (self.down // 2) * 2 + thread % 2) * self.shape[0]

    @property
    def rows(self) -> Index:
        return self._first_row + positions(self.shape[0], 2)

    @property
    def columns(self) -> Index:
        return (self.builder.thread // 2 % self.across + positions(self.shape[1], 1) * self.across) * self.lanes

    def layout(self, lines: int, length: int, is_left: bool) -> Layout:
        return Layout(lines, length, self.shape[0] if is_left else self.lanes)

    def as_left(self, tile: UOp) -> Sheet:
        sheet = Sheet.new(self.builder, tile, self.layout(self.height, self.width, is_left=True))
        self.builder.store(sheet.memory, sheet.index(self.rows, self.columns + positions(self.lanes, 0)), tile)
        self.builder.barrier()
        return sheet

    def _factors(self, sheet: Sheet, first: Index, count: int, step: Index) -> list[UOp]:
        """Vectors of `count` of an operand's own elements, at each of four steps. All are loaded as whole vectors."""
        if sheet.turned:
            places = (sheet.index(step + more, first + positions(count, 0)) for more in range(self.lanes))
            return [self.builder.load(sheet.memory, place) for place in places]
        square = self.builder.load(
            sheet.memory, sheet.index(first + positions(count, 3), step + positions(self.lanes, 0))
        )
        return slices(UOp(Ops.PERMUTE, square.dtype, (square,), (3, 1, 2, 0)))

    def multiply(self, sums: UOp, left: Sheet | UOp, right: Sheet, start: Index, depth: int) -> UOp:
        assert isinstance(left, Sheet)
        builder, count, run = self.builder, self.shape[0], min(depth, _MOST_UNROLLED)

        def some_steps(turn: Index, state: State) -> State:
            (total,) = state
            for step in (start + turn * run + step for step in range(0, run, self.lanes)):
                ours = self._factors(left, self._first_row, count, step)
                for vector, row in zip(ours, self._factors(right, self.columns, self.lanes, step), strict=True):
                    column = UOp(Ops.PERMUTE, vector.dtype, (expand(vector, (1, 1, count)),), (2, 1, 0))
                    total = combine(Ops.ADD, total, column * row)
                builder.compute([total])
            return (total,)

        return builder.loop(0, depth // run, some_steps, (sums,))[0]


class _FragmentDot(Dot):
    lanes = 2

    @property
    def team(self) -> Team:
        return Team(4, 1)

    @property
    def _corner(self) -> tuple[Index, Index]:
        """Of this warp's sums."""
        below, beside = divide(self.builder.thread // WARP, self.across // 4)
        return below % (self.down // 8) * 8 * self.shape[0], beside * 8 * self.shape[1]

    @property
    def rows(self) -> Index:
        return self._corner[0] + self.builder.thread // 4 % 8 + 8 * positions(self.shape[0], 2)

    @property
    def columns(self) -> Index:
        return self._corner[1] + self.builder.thread % 4 * 2 + 8 * positions(self.shape[1], 1)

    def staged(self, operand: UOp) -> UOp:
        return narrowed(operand)

    def layout(self, lines: int, length: int, is_left: bool) -> Layout:
        return Layout(lines, length)

    def as_left(self, tile: UOp) -> UOp:
        return expand(tile, self.shape)


class WarpMatrixDot(_FragmentDot):
    """`mma.sync`, on fragments."""

    def multiply(self, sums: UOp, left: Sheet | UOp, right: Sheet, start: Index, depth: int) -> UOp:
        for step in range(0, depth, DOT_DEPTH):
            ours = self._load(left, 0, start + step) if isinstance(left, Sheet) else left
            how = WarpDot(self.shape, start=step if ours is left else 0)
            sums = self.builder.issue(how, sums, ours, self._load(right, 1, start + step), dtype=sums.dtype)
        return sums

    def _load(self, sheet: Sheet, side: int, step: Index) -> UOp:
        """The matrices come in the order in which the instruction wants its registers."""
        thread, count = self.builder.thread, self.shape[side]
        row, second, third = thread % 8, thread // 8 % 2, thread // 16 % 2
        down, across = (third, second) if side else (second, third)
        own = self._corner[side] + 16 * positions(count // 2, 2) + 8 * down
        line, place = sheet.oriented(own, step + 8 * across)
        how = LoadMatrices((count, 2, 2), transposed=sheet.turned, below=not side)
        index = node_of(sheet.index(line + row, place))
        return self.builder.issue(how, self.builder.version(sheet.memory), index, dtype=sheet.memory.dtype)


class GroupMatrixDot(_FragmentDot):
    """`wgmma`, which reads shared memory itself, and runs on while its threads do."""

    by_groups = True

    def multiply(self, sums: UOp, left: Sheet | UOp, right: Sheet, start: Index, depth: int) -> UOp:
        first_row, fresh = self.builder.thread // GROUP * (GROUP // 2), sums is self.zeros(sums.dtype)
        ours, *sources = self._described(left, first_row, start) if isinstance(left, Sheet) else (None, left)
        theirs, *others = self._described(right, 0, start)
        how = GroupDot(shape_of(sums), depth=depth, left=ours, right=theirs, fresh=fresh)
        return self.builder.issue(how, sums, *sources, *others, dtype=sums.dtype)

    def _described(self, sheet: Sheet, own: Index, step: Index) -> tuple[Described, UOp, UOp]:
        layout = sheet.layout
        start = node_of(sheet.start + layout.unswizzled(*sheet.oriented(own, step)))
        return (
            Described(layout.width, layout.lines * layout.width, sheet.turned),
            self.builder.version(sheet.memory),
            start,
        )

    def settled(self, sums: State, pending: int = 0) -> State:
        self.builder.issue(Await(queue=Queue.DOTS, pending=pending))
        return tuple(self.builder.issue(Landed(shape_of(each)), each, dtype=each.dtype) for each in sums)


DOTS: dict[Dots, type[Dot]] = {Dots.THREAD: ThreadDot, Dots.WARP: WarpMatrixDot, Dots.GROUP: GroupMatrixDot}
