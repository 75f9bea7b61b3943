"""The `Schedule`: a kernel's loop nest as data, and the edits that make one schedule from another.

An edit knows nothing of the kernel. `legality.check_schedule` says whether its result fits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from jitgrad.errors import ScheduleError
from jitgrad.ir import UOp
from jitgrad.schedule.ranges import reindex


class Kind(Enum):
    THREAD = "thread"
    """The passes are tasks, which threads share out. On a GPU each is a block."""
    SERIAL = "serial"
    REDUCE = "reduce"
    UPCAST = "upcast"
    """The passes are rows of one tile, held in registers together."""
    LOCAL = "local"
    """The passes are threads of a GPU's block, on rows of their own. A later loop's threads are closer together."""
    GROUP = "group"
    """The passes are threads that work on one row together. All such loops of a kernel run on the same threads."""
    VECTOR = "vector"
    """The passes are lanes of a vector."""


@dataclass(frozen=True)
class Loop:
    """A piece of the RANGE `axis`. An axis's first piece has no `count`: it runs for as long as the axis lasts."""

    axis: UOp
    kind: Kind
    count: int | None = None


class Place(Enum):
    """Where a staged value is computed."""

    PROGRAM = "program"
    """By a kernel of its own, ahead of this one."""
    BLOCK = "block"
    """Into a thread's scratch, for one task and one block of the reduction."""
    ROW = "row"
    """Into a thread's scratch, by the first sweep over a row, for the later ones."""


@dataclass(frozen=True)
class Stage:
    """Keep `value` in memory laid out along `axis`, in panels `width` wide if that is given.

    `across` is the axis that the other side of the copy lies along, where that differs: the copy is a transpose.
    Staging a contraction itself keeps its sums in scratch, and runs the epilogue along `axis` once they are whole.
    """

    value: UOp
    place: Place
    axis: UOp | None = None
    width: int | None = None
    across: UOp | None = None


class Dots(Enum):
    """Who multiplies a GPU block's matrices: each thread, or on tensor cores each warp or each four warps."""

    THREAD = "thread"
    WARP = "warp"
    GROUP = "group"


class Copies(Enum):
    """The best way into shared memory that a kernel may use. An operand that does not suit it takes an earlier one."""

    PLAIN = "plain"
    """Through registers."""
    ASYNC = "async"
    BOXES = "boxes"
    """By the copy engine."""


@dataclass(frozen=True)
class Pipeline:
    """How a GPU runs a contraction, or a chain of two. Operands pass through `slots` buffers in shared memory.

    A contraction's axes of one role are fused, and the counts of the innermost are those of the whole.
    """

    dots: Dots
    copies: Copies
    slots: int
    blocks: int = 0
    """If not 0, this many blocks take the tiles in turn, and copy for the next while they finish one."""
    paired: bool = False
    """Whether neighbouring blocks run as a cluster of two, and each fetches half of the right operand for both."""
    resident: int = 1
    """How many blocks must fit a multiprocessor at once, which limits their registers."""


@dataclass(frozen=True)
class Schedule:
    """`loops` run from the outermost in. With `contract`, the two axes that have UPCAST pieces make a register tile."""

    loops: tuple[Loop, ...]
    stages: tuple[Stage, ...] = ()
    contract: bool = False
    serial: bool = False
    """Whether the THREAD loops run inside one task."""
    prefetch: bool = False
    """Whether to fetch the next panel of a contraction's right operand, or the next row, while working on this one."""
    pipeline: Pipeline | None = None
    cycles: int = field(default=0, compare=False)
    """The heuristics' estimate of the kernel's time on one core."""

    def count(self, axis: UOp, kind: Kind) -> int:
        """The passes of an axis's counted pieces of one kind."""
        return math.prod(loop.count or 1 for loop in self.loops if loop.axis is axis and loop.kind is kind)

    def block(self, axis: UOp) -> int:
        """How much of an axis one pass of its first piece covers."""
        return math.prod(loop.count or 1 for loop in self.loops if loop.axis is axis)

    def axes(self, *kinds: Kind) -> list[UOp]:
        """The axes that have a piece of these kinds, outermost first."""
        return list(dict.fromkeys(loop.axis for loop in self.loops if loop.kind in kinds))

    @property
    def threads(self) -> int:
        """The size of a GPU's block."""
        group = max((loop.count or 1 for loop in self.loops if loop.kind is Kind.GROUP), default=1)
        return group * math.prod(loop.count or 1 for loop in self.loops if loop.kind is Kind.LOCAL)

    def stage_of(self, value: UOp) -> Stage | None:
        return next((stage for stage in self.stages if stage.value is value), None)

    def over(self, values: Mapping[UOp, UOp]) -> Schedule:
        """The same schedule for a kernel in which some nodes have been replaced. Their own stages are dropped."""
        kept = (stage for stage in self.stages if stage.value not in values)
        return replace(self, stages=tuple(replace(stage, value=reindex(stage.value, values)) for stage in kept))

    def tile(self, axis: UOp, count: int) -> Schedule:
        """Make blocks of `count` register tiles: of a parallel axis for each task, or of a contraction's reduction."""
        place = self._walked(axis)
        if all(loop.axis is not axis for loop in self.loops[:place]):
            raise ScheduleError(f"tile: r{axis.arg} is neither parallel nor reduced by a contraction")
        return self._with_loops({place: replace(self.loops[place], count=count)})

    def parallel(self, axis: UOp, count: int | None = 1) -> Schedule:
        """Cut an axis into tasks of `count` register tiles, inside the other cuts. With None, leave it whole."""
        place, cut = self._walked(axis), Loop(axis, Kind.THREAD)
        loops = list(self._with_loops({place: replace(self.loops[place], count=count)}).loops)
        if count is None:
            loops = [loop for loop in loops if loop != cut]
        elif cut not in loops:
            loops.insert(len(self.axes(Kind.THREAD)), cut)
        return replace(self, loops=tuple(loops))

    def reorder(self, *axes: UOp, tasks: bool = False) -> Schedule:
        """Put the axes' loops in this order, in the places that they now have: those in a task, or those over tasks."""
        moved: dict[int, Loop] = {}
        for pieces in (
            [self._pieces(axis, Kind.THREAD) for axis in axes if tasks],
            [[self._walked(axis)] for axis in axes if not tasks],
            [self._pieces(axis, Kind.REDUCE)[:-1] for axis in axes if not tasks],
        ):
            places = [place for own in pieces for place in own]
            moved.update(zip(sorted(places), (self.loops[place] for place in places), strict=True))
        if len(set(axes)) < len(axes):
            raise ScheduleError("reorder: an axis is named twice")
        return self._with_loops(moved)

    def unroll(self, axis: UOp, count: int) -> Schedule:
        """Hold `count` steps of an axis in registers together, or that many vectors if it is vectorised."""
        return self._with_piece(Loop(axis, Kind.UPCAST, count))

    def vectorize(self, axis: UOp, lanes: int) -> Schedule:
        """Run `lanes` steps of an axis as one vector. One lane is no vector."""
        return self._with_piece(Loop(axis, Kind.VECTOR, lanes))

    def cache_read(
        self, value: UOp, place: Place, axis: UOp | None = None, width: int | None = None, across: UOp | None = None
    ) -> Schedule:
        """Compute `value` ahead of its readers, in place of any stage that it has. See `Stage`."""
        return replace(self, stages=(*self.uncached(value).stages, Stage(value, place, axis, width, across)))

    def cache_write(self, fold: UOp, axis: UOp, across: UOp | None = None) -> Schedule:
        """Keep a contraction's sums in scratch, and write them out with vectors along `axis`."""
        return self.cache_read(fold, Place.BLOCK, axis, None, across)

    def uncached(self, value: UOp) -> Schedule:
        return replace(self, stages=tuple(stage for stage in self.stages if stage.value is not value))

    def _pieces(self, axis: UOp, *kinds: Kind) -> list[int]:
        return [place for place, loop in enumerate(self.loops) if loop.axis is axis and loop.kind in kinds]

    def _walked(self, axis: UOp) -> int:
        """The place of the loop that steps along an axis one register tile at a time."""
        if not (places := self._pieces(axis, Kind.SERIAL, Kind.REDUCE)):
            raise ScheduleError(f"the schedule has no loop over r{axis.arg}")
        return places[-1]

    def _with_loops(self, changes: Mapping[int, Loop]) -> Schedule:
        return replace(self, loops=tuple(changes.get(place, loop) for place, loop in enumerate(self.loops)))

    def _with_piece(self, piece: Loop) -> Schedule:
        """A new piece of the register tile is the outermost of its kind. One of a single pass is left out."""
        self._walked(piece.axis)
        loops = list(self.loops)
        if places := self._pieces(piece.axis, piece.kind):
            loops[places[0]] = piece
        else:
            loops.insert(sum(loop.kind not in (piece.kind, Kind.VECTOR) for loop in loops), piece)
        return replace(self, loops=tuple(loop for loop in loops if loop != replace(piece, count=1)))
