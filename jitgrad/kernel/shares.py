"""Which of a GPU block's threads has each element of a tile, and so how they multiply matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jitgrad.errors import ScheduleError
from jitgrad.ir import UOp
from jitgrad.ir.affine import TRUE, all_of, index_of, nonnegative
from jitgrad.ir.instructions import DOT_DEPTH, GROUP
from jitgrad.ir.limits import register_limit
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import WARP
from jitgrad.kernel.statements import (
    Extents,
    Hold,
    Loop,
    Product,
    Reduce,
    Statement,
    axes_of,
    extents,
    flattened,
    reads_in,
)
from jitgrad.schedule.analysis.matrices import units_for
from jitgrad.schedule.legality import MAX_TILE_ROWS
from jitgrad.schedule.loops import Dots
from jitgrad.schedule.ranges import power_above
from jitgrad.tile.builder import Builder, positions, shape_of
from jitgrad.tile.pipelined.dots import DOTS, Dot
from jitgrad.tile.threads import Team
from jitgrad.tile.walk import Tile

LANES = 4
"""Neighbouring elements of a thread: 16 bytes of float32."""
_WIDEST = 256
"""The longest side of a warpgroup's product, and of the copy engine's box."""
_SPARE_REGISTERS = 32
"""A warpgroup's sums cannot spill, and ptxas gives each thread 26 registers besides them."""


@dataclass(frozen=True)
class Side:
    """One axis of a share: the `index` of a thread's elements, which varies along its tile's `places`.

    The rest of the axis is with the `team`, or with threads that make up no team.
    """

    index: Index = 0
    places: tuple[int, ...] = ()
    team: Team | None = Team()  # noqa: RUF009 (frozen)


@dataclass(frozen=True)
class Share:
    """A thread's part of a tile, which may reach past its end. Of threads with the same part, one `owns` it."""

    sides: tuple[Side, ...]
    owns: UOp = TRUE

    @property
    def index(self) -> tuple[Index, ...]:
        return tuple(side.index for side in self.sides)

    @property
    def shape(self) -> Extents:
        return shape_of(*self.index)


def even_share(builder: Builder, shape: Extents, lanes: int = LANES) -> Share:
    """Neighbouring threads take neighbouring vectors. A row stays within a warp, if there are rows enough."""
    size, threads, stride, sides = math.prod(shape), builder.threads, 1, list[Side]()
    lanes = math.gcd(*shape[-1:], lanes, power_above(max(size // threads, 1)))
    for place, extent in enumerate(reversed(shape), 1):
        vectors, most = extent // lanes, threads // stride
        most = min(most, max(WARP, threads // power_above(size // extent))) if place == 1 else most
        team = Team(min(most, power_above(vectors)), stride)
        tile = Tile(-(-vectors // team.count), lanes, place, team, builder.thread)
        sides.insert(0, Side(tile.offsets, tuple(tile.places), team))
        stride, lanes = stride * team.count, 1
    share = Share(tuple(sides), nonnegative(stride - 1 - builder.thread))
    if math.prod(share.shape[:-1]) > MAX_TILE_ROWS:
        raise ScheduleError(f"a tile of shape {shape} does not fit the registers of {threads} threads")
    return share


def _arrangements(
    dots: Dots, threads: int, height: int, width: int, depth: int, registers: int
) -> Iterator[tuple[int, int]]:
    """The numbers of threads down and across with which these units can take a product."""
    for down in (1 << power for power in range(1, threads.bit_length())):
        across, rows = threads // down, height // down
        if dots is Dots.THREAD:
            whole = depth % 4 == 0 and depth % min(depth, DOT_DEPTH) == 0 and width % (4 * across) == 0
            fits = whole and rows == power_above(rows) > 1
        elif dots is Dots.WARP:
            fits = depth % DOT_DEPTH == 0 and down >= 8 and across >= 4 and rows % 2 == width % (4 * across) == 0
        else:
            whole = depth % DOT_DEPTH == width % 32 == threads % GROUP == 0
            has_room = width // 2 + _SPARE_REGISTERS <= registers and max(height, width, depth) <= _WIDEST
            fits = whole and has_room and (rows, across) == (2, 4)
        if fits and height % down == 0 and rows * width // (across * DOTS[dots].lanes) <= MAX_TILE_ROWS:
            yield down, across


def dot_for(builder: Builder, product: Product, target: Target) -> Dot | None:
    """The most powerful units that suit a product's shape, arranged to read the least. None if there are none."""
    (height, width), units = extents(product.result), units_for((product.left, product.right), target)
    registers = register_limit(builder.threads, target)
    for dots in dict.fromkeys([*reversed(units), Dots.THREAD]) if product.result.dtype.is_float else ():
        if found := list(_arrangements(dots, builder.threads, height, width, product.depth, registers)):
            scale = 1 if dots is Dots.THREAD else 2  # a warp is twice as many threads down as across
            best = min(found, key=lambda each: (scale * height // each[0] + width // each[1], sum(each)))
            return DOTS[dots](builder, height, width, *best)
    return None


def share_of(dot: Dot) -> Share:
    team = dot.team if dot.team.count == dot.across else None
    return Share((Side(dot.rows, (2,), None), Side(dot.columns + positions(dot.lanes, 0), (1, 0), team)))


class Shares:
    """The share of each held tile. A tile takes that of one it is made from, so that neither has to move."""

    def __init__(self, builder: Builder, statements: Sequence[Statement], target: Target) -> None:
        self.builder, order = builder, list(flattened(statements))
        self.dots = {each.result: dot_for(builder, each, target) for each in order if isinstance(each, Product)}
        self.held: dict[UOp, Share] = {}
        self.reducing: dict[UOp, Share] = {}
        """For the result of a reduction, the share of what is reduced."""
        for statement in order * 2:  # the second time, the shares of what loops carry are known
            self._assign(statement)

    def suiting(self, shape: Extents, *values: UOp) -> Share:
        """For work on these values. A tile with an element for each thread always lies in the order of the threads."""
        axes, found = [axis for axis in axes_of(shape) if axis != 0], []
        for place in reads_in(*values) if shape != (self.builder.threads,) and axes else ():
            if share := self.held.get(array := place.src[0]):
                spread = [axis for axis, extent in enumerate(extents(array)) if extent > 1]
                index = [index_of(place.src[1 + axis]) for axis in spread]
                if index == axes and [array.shape[axis] for axis in spread] == [n for n in shape if n > 1]:
                    sides = iter(share.sides[axis] for axis in spread)
                    found.append(replace(share, sides=tuple(next(sides) if n > 1 else Side() for n in shape)))
        even = None if found else even_share(self.builder, shape)
        return even or max(found, key=lambda share: any(side.team is None for side in share.sides))

    def _assign(self, statement: Statement) -> None:
        if isinstance(statement, Hold):
            self.held[statement.result] = self.suiting(extents(statement.result), statement.value)
        elif isinstance(statement, Product):
            dot, shape = self.dots[statement.result], extents(statement.result)
            self.held[statement.result] = share_of(dot) if dot else even_share(self.builder, shape)
        elif isinstance(statement, Loop):
            self.held.update(zip(statement.carried, [self.held[each] for each in statement.following], strict=True))
        elif isinstance(statement, Reduce):
            share, kept = self.suiting(statement.shape, statement.value), extents(statement.result)
            if any(side.team is None for side, extent in zip(share.sides, kept, strict=True) if extent == 1):
                share = even_share(self.builder, statement.shape)
            pairs = list(zip(share.sides, kept, strict=True))
            leads = (side.team.leads(self.builder.thread) for side, extent in pairs if extent == 1 and side.team)
            sides = tuple(Side() if extent == 1 else side for side, extent in pairs)
            self.reducing[statement.result] = share
            self.held[statement.result] = Share(sides, all_of((share.owns, *leads)))
