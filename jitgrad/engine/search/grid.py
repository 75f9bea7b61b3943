"""What each name in the option `grid` does to a schedule."""

from __future__ import annotations

from collections.abc import Callable

from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.space import Space


def _rows(space: Space, schedule: Schedule, count: int) -> Schedule:
    axis = space.row_axis(schedule)
    return space.with_tile(schedule, axis, count) if axis else schedule


def _vectors(space: Space, schedule: Schedule, rows: int | None = None, lanes: int | None = None) -> Schedule:
    for axis in space.vector_axes(schedule):
        schedule = space.with_tile(schedule, axis, rows, lanes)
    return schedule


GRID_EDITS: dict[str, Callable[[Space, Schedule, int], Schedule]] = {
    "rows": _rows,
    "vectors": _vectors,
    "depth": Space.with_depth,
    "lanes": lambda space, schedule, lanes: _vectors(space, schedule, lanes=lanes),
    "tasks": Space.with_tasks,
}
"""In the order that they are made. One that does not apply to a kernel changes nothing."""
