"""The cache of what searches have found, in this process and on disk. An entry is JSON: a schedule for each task."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from jitgrad.engine import disk_cache, encoding
from jitgrad.schedule.loops import Copies, Dots, Kind, Loop, Pipeline, Place, Schedule, Stage
from jitgrad.schedule.space import Task
from jitgrad.settings import Options

REMEMBERED = 4096
"""Entries of a few hundred bytes for each kernel."""

_entries: dict[bytes, bytes] = {}


def recall(tasks: Sequence[Task], options: Options) -> dict[Task, Schedule] | None:
    """The winners, if these tasks have been searched together under these options. A kept default is left out."""
    key = _key(tasks, options)
    return read_entry(tasks, _entries.get(key) or disk_cache.read(key, options))


def remember(tasks: Sequence[Task], winners: Mapping[Task, Schedule], options: Options) -> None:
    if len(_entries) >= REMEMBERED:
        _entries.clear()
    key, entry = _key(tasks, options), entry_of(tasks, winners)
    _entries[key] = entry
    disk_cache.write(key, entry, options)


def entry_of(tasks: Sequence[Task], winners: Mapping[Task, Schedule]) -> bytes:
    return json.dumps([_encoded(task, winners[task]) if task in winners else None for task in tasks]).encode()


def read_entry(tasks: Sequence[Task], entry: bytes | None) -> dict[Task, Schedule] | None:
    """None if there is no entry, or if it is not for these tasks."""
    if entry is not None:
        with suppress(ValueError, TypeError, IndexError):
            pairs = zip(tasks, json.loads(entry), strict=True)
            return {task: _decoded(task, fields) for task, fields in pairs if fields}
    return None


def _key(tasks: Sequence[Task], options: Options) -> bytes:
    return sha256(
        encoding.encode(("search", tuple(tasks), options.beam, options.grid, options.search_seconds))
    ).digest()


def _encoded(task: Task, schedule: Schedule) -> list[Any]:
    """A node is its place in the kernel, which the key fixes."""
    number = {node: place for place, node in enumerate([None, *task.kernel.nodes])}
    loops = [(number[loop.axis], loop.kind.value, loop.count) for loop in schedule.loops]
    stages = [(number[s.value], s.place.value, number[s.axis], s.width, number[s.across]) for s in schedule.stages]
    others = {name: value for name, value in vars(schedule).items() if name not in ("loops", "stages", "pipeline")}
    pipeline = vars(schedule.pipeline) if schedule.pipeline else {}
    return [loops, stages, {name: getattr(value, "value", value) for name, value in pipeline.items()}, others]


def _decoded(task: Task, fields: list[Any]) -> Schedule:
    (loops, stages, pipeline, others), nodes = fields, list[Any]([None, *task.kernel.nodes])
    return Schedule(
        tuple(Loop(nodes[axis], Kind(kind), count) for axis, kind, count in loops),
        tuple(Stage(nodes[v], Place(place), nodes[a], width, nodes[b]) for v, place, a, width, b in stages),
        pipeline=_pipeline(**pipeline) if pipeline else None,
        **others,
    )


def _pipeline(dots: str, copies: str, **others: Any) -> Pipeline:
    return Pipeline(Dots(dots), Copies(copies), **others)
