"""The `Schedule`: a kernel's loop nest as data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from jitgrad.ir import UOp
from jitgrad.schedule.ranges import reindex


class Kind(Enum):
    THREAD = "thread"
    """The passes are tasks, which threads share out."""
    SERIAL = "serial"
    REDUCE = "reduce"
    UPCAST = "upcast"
    """The passes are rows of one tile, held in registers together."""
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


@dataclass(frozen=True)
class Schedule:
    """`loops` run from the outermost in. With `contract`, the two axes that have UPCAST pieces make a register tile."""

    loops: tuple[Loop, ...]
    stages: tuple[Stage, ...] = ()
    contract: bool = False
    serial: bool = False
    """Whether the THREAD loops run inside one task."""
    cycles: int = field(default=0, compare=False)
    """What its author expects the kernel to take on one core."""

    def count(self, axis: UOp, kind: Kind) -> int:
        """The passes of an axis's counted pieces of one kind."""
        return math.prod(loop.count or 1 for loop in self.loops if loop.axis is axis and loop.kind is kind)

    def block(self, axis: UOp) -> int:
        """How much of an axis one pass of its first piece covers."""
        return math.prod(loop.count or 1 for loop in self.loops if loop.axis is axis)

    def axes(self, *kinds: Kind) -> list[UOp]:
        """The axes that have a piece of these kinds, outermost first."""
        return list(dict.fromkeys(loop.axis for loop in self.loops if loop.kind in kinds))

    def stage_of(self, value: UOp) -> Stage | None:
        return next((stage for stage in self.stages if stage.value is value), None)

    def over(self, values: Mapping[UOp, UOp]) -> Schedule:
        """The same schedule for a kernel in which some nodes have been replaced. Their own stages are dropped."""
        kept = (stage for stage in self.stages if stage.value not in values)
        return replace(self, stages=tuple(replace(stage, value=reindex(stage.value, values)) for stage in kept))
