"""The steps of a search on a GPU: given a schedule, its neighbours, each under a name that says what changed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jitgrad.gpu.heuristics.contract import PipelinePlanner
from jitgrad.ir import UOp
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.legality import tile_rows, tile_size
from jitgrad.schedule.loops import Kind, Schedule
from jitgrad.schedule.ranges import longest
from jitgrad.schedule.space import Space

Moves = Iterator[tuple[str, Schedule]]

TILINGS_TRIED = 16
"""The heuristics' estimate is rarely so far off that the best tiling is not among this many."""
MOST_ROWS = 16
"""A thread that holds more vectors of each value than this spills its registers."""


def moves_from(space: Space, schedule: Schedule) -> dict[str, Schedule]:
    """All are legal. Attention keeps the schedule that it has."""
    moves: Moves = iter(())
    if schedule.pipeline is None:
        moves = (move for move in _sweep_moves(space.axes, schedule) if space.is_legal(move[1]))
    elif found := space.axes.contraction:
        moves = _tilings(PipelinePlanner(space.kernel, found, space.target, space.task.constants, may_pack=True))
    return {name: changed for name, changed in moves if changed != schedule}


def _sweep_moves(axes: Axes, schedule: Schedule) -> Moves:
    """Twice or half the threads along an axis, or each thread's share of it, or the one at the cost of the other."""
    most = max(MOST_ROWS, *(tile_rows(schedule, nest) for nest in axes.nests))
    for axis in dict.fromkeys(schedule.axes(Kind.VECTOR, Kind.GROUP, Kind.LOCAL)):
        kind = Kind.LOCAL if axis in axes.rows else Kind.GROUP
        for threads_scale, rows_scale in ((1, 2), (1, 0.5), (2, 0.5), (0.5, 2), (2, 1), (0.5, 1)):
            threads = int(schedule.count(axis, kind) * threads_scale)
            rows = int(schedule.count(axis, Kind.UPCAST) * rows_scale)
            if threads and rows:
                changed = _with_threads(schedule, axis, kind, threads).unroll(axis, rows)
                fits = tile_size(changed, axis) <= max(2 * longest(axis), tile_size(schedule, axis))
                if fits and all(tile_rows(changed, nest) <= most for nest in axes.nests):
                    yield f"{threads} threads of {rows} along r{axis.arg}", changed


def _with_threads(schedule: Schedule, axis: UOp, kind: Kind, count: int) -> Schedule:
    """All of a kernel's group loops have the same threads."""
    loops = (
        replace(loop, count=count) if loop.kind is kind and (loop.axis is axis or kind is Kind.GROUP) else loop
        for loop in schedule.loops
    )
    return replace(schedule, loops=tuple(loops))


def _tilings(planner: PipelinePlanner) -> Moves:
    for choice in planner.choices()[:TILINGS_TRIED]:
        dots, height, width, depth, *_ = tiling = choice.tiling
        threads = f"{tiling.down}x{tiling.across}x{tiling.shares} threads" + " in pairs" * choice.paired
        yield f"{dots.value} tile {height}x{width}x{depth} on {threads}", planner.schedule(choice)
