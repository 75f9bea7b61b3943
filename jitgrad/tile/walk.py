"""The loops over one axis: whole tiles, then what is left, with the interior kept apart from the border."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from jitgrad.ir import UOp
from jitgrad.ir.affine import (
    TRUE,
    ceil_div,
    coefficient_of,
    from_terms,
    index_of,
    lower,
    maximum,
    minimum,
    node_of,
    nonnegative,
    terms_of,
    tested_index,
    upper,
)
from jitgrad.ir.payloads import Index
from jitgrad.schedule.loops import Kind, Schedule
from jitgrad.schedule.ranges import estimate
from jitgrad.tile.builder import Builder, State, positions, thread_number
from jitgrad.tile.threads import Team


@dataclass(frozen=True)
class Tile:
    """An axis's part of a tile: `rows` along the tile axis `place` from the end, each of `lanes` elements.

    On a GPU the threads of a `team` have one such part each. They take the rows in turn, unless those are `adjacent`.
    """

    rows: int = 1
    lanes: int = 1
    place: int = 1
    team: Team = Team()  # noqa: RUF009 (frozen)
    thread: Index = 0
    adjacent: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.lanes * self.team.count

    @property
    def offsets(self) -> Index:
        row, member = positions(self.rows, self.place), self.team.member(self.thread)
        vector = member * self.rows + row if self.adjacent else row * self.team.count + member
        return vector * self.lanes + positions(self.lanes, 0)

    @property
    def run(self) -> tuple[int, int]:
        """The length and the place of the tile axis along which a thread's elements are next to one another."""
        return (self.rows, self.place) if self.adjacent and self.lanes == 1 else (self.lanes, 0)

    @property
    def places(self) -> list[int]:
        return [self.place] * (self.rows > 1) + [0] * (self.lanes > 1)


@dataclass(frozen=True)
class Block:
    """The part of an axis from `origin`, a multiple of its `length`, for that many elements or to the axis's end."""

    origin: Index
    size: int
    """The most that it may be."""
    share: Index | None = None
    """Its length, where that is decided at run time."""

    @property
    def length(self) -> Index:
        return self.size if self.share is None else self.share


@dataclass(frozen=True)
class Binding:
    """Where a tile lies on an axis. Its elements past the end are not `valid`."""

    index: Index
    start: Index
    valid: UOp = TRUE
    border: bool = False
    held: frozenset[UOp] = frozenset()
    """The kernel's conditions that are true all over the tile."""


@dataclass(frozen=True)
class Interior:
    start: Index
    stop: Index
    conditions: frozenset[UOp]


class Remainder(Enum):
    """How to run what whole tiles leave over."""

    SMALLER = auto()
    """In a smaller tile."""
    HALVES = auto()
    """The same, but if its length is not known yet, in masked tiles of half the rows and not row by row."""
    SAME = auto()
    """In a masked tile of the same shape."""
    ALWAYS = auto()
    """By masking every tile, which keeps the code short."""


Body = Callable[[Binding, State], State]


@dataclass(frozen=True)
class Walk:
    extent: Index
    tile: Tile = Tile()
    block: Block | None = None
    remainder: Remainder = Remainder.SMALLER
    interior: Interior | None = None
    """The elements that need no padding. The others are run last."""
    multiple: int = 1
    """With `Remainder.ALWAYS`, go on to a multiple of this."""
    pause: tuple[int, Callable[[State], State]] | None = None
    """A change to the state, to make after at most this many tiles."""

    def run(self, builder: Builder, body: Body, state: State = ()) -> State:
        size, block = self.tile.size, self.block
        if block and block.length % size != 0:
            part = replace(self, extent=minimum(block.length, self.extent - block.origin), block=None, interior=None)

            def shifted(at: Binding, state: State) -> State:
                return body(replace(at, index=at.index + block.origin, start=at.start + block.origin), state)

            return part.run(builder, shifted, state)
        total = ceil_div(ceil_div(self.extent, self.multiple) * self.multiple, size)
        begin, end = (block.origin // size, (block.origin + block.length) // size) if block else (0, total)
        tiles = _Tiles(self, builder, body, begin, end)
        if self.remainder is Remainder.ALWAYS:
            return tiles.run(0, total, state, masked=True)
        if self.interior:
            first = minimum(ceil_div(self.interior.start, size), total)
            last = maximum(self.interior.stop // size, first)
            if upper(last - first) < 2:
                return tiles.run(0, total, state, masked=True)
            return tiles.run_border(first, last, total, tiles.run(first, last, state, masked=False))
        last = self.extent // size
        state = tiles.run(0, last, state, masked=False)
        if self.extent % size == 0:
            return state
        if self.remainder is Remainder.SAME:
            return tiles.run(last, total, state, masked=True)
        return tiles.run_smaller(last, total, state)


@dataclass(frozen=True)
class _Tiles:
    """Runs the tiles of a walk that fall between the numbers `begin` and `end`."""

    walk: Walk
    builder: Builder
    body: Body
    begin: Index
    end: Index

    def visit(self, start: Index, tile: Tile, state: State, masked: bool, border: bool = False) -> State:
        index = start + tile.offsets
        # A GPU moves a vector at once only if a single flag masks it.
        whole = tile.thread != 0 and self.walk.extent % tile.run[0] == 0
        tested = index - positions(*tile.run) if whole else index
        valid = nonnegative(self.walk.extent - 1 - tested) if masked and tile.size > 1 else TRUE
        held = self.walk.interior.conditions if self.walk.interior and not masked else frozenset()
        return self.body(Binding(index, start, valid, border, held), state)

    def run(self, first: Index, last: Index, state: State, masked: bool) -> State:
        tile, bounds = self.walk.tile, (lower(first), upper(last) - 1)
        start, stop = maximum(self.begin, first), minimum(self.end, last)

        def visit(number: Index, state: State) -> State:
            return self.visit(number * tile.size, tile, state, masked)

        if not self.walk.pause:
            return self.builder.loop(start, stop, visit, state, bounds)
        count, change = self.walk.pause

        def run_some(turn: Index, state: State) -> State:
            here = start + turn * count
            there = here + count if (stop - start) % count == 0 else minimum(here + count, stop)
            return change(self.builder.loop(here, there, visit, state, bounds))

        return self.builder.loop(0, ceil_div(stop - start, count), run_some, state)

    def run_smaller(self, last: Index, total: Index, state: State) -> State:
        tile, left = self.walk.tile, self.walk.extent % self.walk.tile.size
        if isinstance(left, int):
            small = replace(tile, rows=-(-left // tile.lanes))
            stop = minimum(self.end, total) - last
            return self.builder.loop(0, stop, lambda _, s: self.visit(last * tile.size, small, s, True), state, (0, 0))
        half = replace(tile, rows=tile.rows // 2)
        if self.walk.remainder is Remainder.HALVES and half.rows > 1 and 2 * half.size >= tile.size - 1:
            stop = minimum((self.end - last) * 2, ceil_div(left, half.size))
            return self.builder.loop(
                0, stop, lambda n, s: self.visit(last * tile.size + n * half.size, half, s, True), state, (0, 1)
            )
        row = replace(tile, rows=1)
        stop = minimum(self.end * tile.rows, ceil_div(self.walk.extent, row.size))
        return self.builder.loop(last * tile.rows, stop, lambda n, s: self.visit(n * row.size, row, s, True), state)

    def run_border(self, first: Index, last: Index, total: Index, state: State) -> State:
        """One loop runs the tiles before the interior and those after it."""
        tile, resume = self.walk.tile, maximum(self.begin, last)
        before = maximum(minimum(self.end, first) - self.begin, 0)
        after = maximum(minimum(self.end, total) - resume, 0)

        def visit(turn: Index, state: State) -> State:
            early, late = self.begin + turn, resume + turn - before
            if before == 0 or after == 0:
                number = early if after == 0 else late
            else:
                number = index_of(nonnegative(turn - before).where(node_of(late), node_of(early)))
            return self.visit(number * tile.size, tile, state, masked=True, border=True)

        return self.builder.loop(0, before + after, visit, state)


def interior_of(axis: UOp, extent: Index, conditions: Iterable[UOp]) -> Interior | None:
    """The stretch of an axis where those conditions `0 <= index` hold that fail only near its ends."""
    start: Index = 0
    stop, held = extent, []
    length = estimate(extent)
    for condition in conditions:
        index = tested_index(condition) or 0
        if not isinstance(step := coefficient_of(index, axis), int) or not step:
            continue
        terms = terms_of(index - step * index_of(axis))
        fixed = from_terms({p: c for p, c in terms.items() if not any(atom.ranges for atom in p)})
        varying = index - step * index_of(axis) - fixed
        least = fixed + lower(varying)
        ends = (-(least // step), extent) if step > 0 else (0, least // -step + 1)
        lost = ends[0] + extent - ends[1]
        if 4 * (lost if isinstance(lost, int) else upper(varying) - lower(varying)) <= length:
            start, stop = maximum(start, ends[0]), minimum(stop, ends[1])
            held.append(condition)
    return Interior(start, stop, frozenset(held)) if held else None


def teams_of(schedule: Schedule) -> dict[UOp, Team]:
    """The threads of a GPU's block that run along each axis."""
    teams: dict[UOp, Team] = {}
    group: Team | None = None
    stride = 1
    for loop in reversed(schedule.loops):
        if loop.kind is Kind.LOCAL or (loop.kind is Kind.GROUP and not group):
            teams[loop.axis] = Team(loop.count or 1, stride)
            group, stride = teams[loop.axis] if loop.kind is Kind.GROUP else group, stride * teams[loop.axis].count
        elif loop.kind is Kind.GROUP and group:
            teams[loop.axis] = group
    return teams


def tiles_of(schedule: Schedule) -> dict[UOp, Tile]:
    """Vector axes share the last two axes of a tile, and each other upcast axis has one of its own."""
    tiles: dict[UOp, Tile] = {}
    places = itertools.count(2)
    for axis in [*reversed(schedule.axes(Kind.UPCAST)), *schedule.axes(*Kind)]:
        rows, lanes = schedule.count(axis, Kind.UPCAST), schedule.count(axis, Kind.VECTOR)
        tiles[axis] = tiles.get(axis) or Tile(rows, lanes, next(places) if rows > 1 and lanes == 1 else 1)
    if teams := teams_of(schedule):
        last = {loop.axis: loop.kind for loop in schedule.loops if loop.kind is not Kind.VECTOR}
        thread = thread_number(schedule.threads)
        for axis, tile in tiles.items():
            adjacent = axis in teams and last[axis] is Kind.UPCAST
            tiles[axis] = replace(tile, team=teams.get(axis, Team()), thread=thread, adjacent=adjacent)
    return tiles
