"""Takes a user's edits of a loop nest. Gives the `Schedule` that they describe, or the reason that there is none."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import overload

from jitgrad.engine.pipeline import Job, build_tiles
from jitgrad.errors import CompilerError, ScheduleError
from jitgrad.extend.nests import Edits, LoopNest
from jitgrad.gpu.heuristics.contract import Choice, PipelinePlanner
from jitgrad.ir import UOp
from jitgrad.ir.verify import verify_tiles
from jitgrad.ops.arguments import require_function
from jitgrad.rewrite import Pass
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.analysis.contraction import transposed_against
from jitgrad.schedule.legality import MAX_RUN, check_schedule, reduction_blocks, tile_size
from jitgrad.schedule.loops import Kind, Loop, Place, Schedule
from jitgrad.schedule.plan import Kernel, Plan
from jitgrad.schedule.ranges import longest, points
from jitgrad.settings import Options

PRIORITY = 250
"""After the heuristics and the search have chosen, and before what a schedule stages ahead gets its kernels."""
_SUGGESTIONS = 6

Edit = Callable[[LoopNest], object]
Targets = str | Sequence[str]


@overload
def schedule(edit: Edit, *, targets: Targets = ()) -> Pass: ...
@overload
def schedule(*, targets: Targets) -> Callable[[Edit], Pass]: ...
def schedule(edit: Edit | None = None, *, targets: Targets = ()) -> Pass | Callable[[Edit], Pass]:
    """Make a pass of a function that edits the `LoopNest` of each kernel. One that it leaves alone keeps its schedule.

    Use it as a decorator. An illegal schedule raises ScheduleError, with the reason, when the function is compiled.
    """
    if edit is None:
        return partial(schedule, targets=targets)
    require_function("schedule", edit)

    def scheduled(kernel: Kernel, job: Job) -> Kernel:
        edit(nest := LoopNest(kernel, job.target))
        if nest.edits == Edits() and nest.kernel is kernel:
            return kernel
        try:
            return replace(nest.kernel, schedule=_legal(nest))
        except ScheduleError as error:
            names = {f"r{axis.arg}": name for name, axis in nest.ranges.items()}
            reason = re.sub(r"\br\d+\b", lambda match: names.get(match[0], match[0]), str(error))
            raise ScheduleError(f"{reason}, in {nest}") from None

    def run(plan: Plan, job: Job) -> Plan:
        return plan.with_steps(scheduled(step, job) if isinstance(step, Kernel) else step for step in plan.steps)

    name = getattr(edit, "__name__", "schedule")
    return Pass(name, "schedule", run, priority=PRIORITY, targets=targets)  # type: ignore[arg-type]


def _legal(nest: LoopNest) -> Schedule:
    axes, edits = Axes(nest.kernel), nest.edits
    blocked = edits.slots or edits.sums or not edits.tiles.keys().isdisjoint(axes.reduced)
    blocked = blocked or any(place is Place.BLOCK for place, _ in edits.reads.values())
    if nest.target.is_gpu and axes.contraction and blocked:
        return _Pipelined(nest, axes).schedule()
    found = _Nested(nest, axes).schedule()
    check_schedule(nest.kernel, found, nest.target)
    return found


class _Nested:
    """Any schedule but a GPU's for a contraction: the edits, made to the plainest one."""

    def __init__(self, nest: LoopNest, axes: Axes) -> None:
        self.axes, self.edits, self.target = axes, nest.edits, nest.target
        self.cycles = nest.kernel.schedule.cycles if nest.kernel.schedule else 0
        vectors = [axis for axis, lanes in self.edits.lanes.items() if lanes > 1]
        tiled = [*vectors, *(axis for axis, count in self.edits.unrolled.items() if count > 1)]
        self.contract = bool(axes.contraction and vectors) and not self.target.is_gpu and {*tiled} <= {*axes.stored}

    def schedule(self) -> Schedule:
        for reason in self._faults():
            raise ScheduleError(reason)
        found = self._staged(self._blocked(self._ordered(self._register_tile())))
        serial = not self.edits.parallel or (self.target.cores == 1 and not self.target.is_gpu)
        return replace(found, serial=serial, prefetch=self.edits.slots == 2, cycles=self.cycles)

    def _faults(self) -> Iterator[str]:
        axes, edits = self.axes, self.edits
        if self.target.is_gpu and edits.slots:
            yield "pipeline: on a GPU only a contraction has one"
        if (edits.slots or 0) > 2 or edits.units:
            yield "pipeline: a CPU fetches one step ahead, so it has at most 2 slots, and no units to choose"
        if edits.threads and not self.target.is_gpu:
            yield "parallel: only a GPU has blocks of threads"
        for axis in axes.reduced:
            if axis in edits.parallel:
                yield f"parallel: r{axis.arg} is reduced, so its steps share their results"
            if axis in edits.tiles and not self.contract:
                yield f"tile: r{axis.arg} is reduced, which only a contraction with a vector of results does in blocks"
        if edits.sums and not self.contract:
            yield "cache_write: only a contraction with a vector of results has sums to keep"
        for order in edits.orders:
            if (reduced := [axis in axes.reduced for axis in order]) != sorted(reduced):
                yield "reorder: a reduction's total stays in a register, so its loop runs inside the result's"

    def _register_tile(self) -> Schedule:
        found = self.axes.plain_contraction() if self.contract else self.axes.plain()
        kinds = {axis: Kind.LOCAL if axis in self.axes.rows else Kind.GROUP for axis in self.edits.threads}
        threads = (Loop(axis, kinds[axis], self.edits.threads[axis]) for axis in self.axes.all if axis in kinds)
        found = replace(found, loops=(*found.loops, *(loop for loop in threads if loop.count != 1)))
        for axis in reversed(self.axes.all):
            found = found.vectorize(axis, self.edits.lanes.get(axis, 1)).unroll(axis, self.edits.unrolled.get(axis, 1))
        return found

    def _ordered(self, found: Schedule) -> Schedule:
        for order in self.edits.orders:
            found = found.reorder(*order).reorder(*order, tasks=True)
        return found

    def _blocked(self, found: Schedule) -> Schedule:
        """A parallel axis without a size gives each core a block, or each of a GPU's blocks one register tile."""
        for axis in found.axes(Kind.SERIAL):
            step, whole = tile_size(found, axis), -(-longest(axis) // tile_size(found, axis))
            if (size := self.edits.tiles.get(axis)) is not None:
                if size % step and size < longest(axis):
                    raise ScheduleError(f"tile: {size} along r{axis.arg} is no multiple of the {step} in registers")
                found = found.parallel(axis, min(-(-size // step), whole))
            elif axis in self.edits.parallel:
                share = -(-points([axis]) // (step * self.target.cores))
                found = found.parallel(axis, 1 if self.target.is_gpu or axis in self.axes.deciding else max(share, 1))
            elif self.contract:
                found = found.parallel(axis, 1 if axis in self.axes.deciding else -(-max(points([axis]), 1) // step))
        room = MAX_RUN
        for axis in reversed(found.axes(Kind.REDUCE)) if self.contract else ():
            size = min(self.edits.tiles.get(axis, room), longest(axis))
            found, room = found.tile(axis, size), max(room // size, 1)
        return found

    def _staged(self, found: Schedule) -> Schedule:
        vectors = found.axes(Kind.VECTOR)
        for value, (place, along) in self.edits.reads.items():
            usual = (*vectors, *reversed(found.axes(Kind.SERIAL, Kind.REDUCE)))
            along = along or next(filter(value.ranges.__contains__, usual), None)
            width = tile_size(found, along) if self.contract and along and along in vectors else None
            layout = () if place is Place.ROW else (along, width, transposed_against(value, along))
            found = found.cache_read(value, place, *layout)
        if self.contract and (self.edits.sums or reduction_blocks(self.axes, found) > 1):
            along = next(filter(None, self.edits.sums), vectors[0])
            found = found.cache_write(self.axes.kernel.folds[0], along, None if along is vectors[0] else vectors[0])
        return found


class _Pipelined:
    """A GPU's instructions fix the shapes of a contraction's tiles. The edits choose among those, by the estimate."""

    def __init__(self, nest: LoopNest, axes: Axes) -> None:
        assert axes.contraction is not None
        self.nest, self.edits = nest, nest.edits
        self.planner = PipelinePlanner(nest.kernel, axes.contraction, nest.target, frozenset(), may_pack=False)
        self.sides = self.planner.roles[0][-1], self.planner.roles[1][-1], self.planner.reduced[-1]

    def schedule(self) -> Schedule:
        for reason in self._faults():
            raise ScheduleError(reason)
        choices = self.planner.choices()
        if not (fitting := [choice for choice in choices if self._fits(choice)]):
            names = " x ".join(f"r{axis.arg}" for axis in self.sides)
            nearest = sorted(choices, key=lambda choice: sum(self._misses(choice)))[:_SUGGESTIONS]
            offers = "; ".join(dict.fromkeys(map(self._described, nearest))) or "none"
            raise ScheduleError(f"{self.nest.target.name} has no such pipeline; the nearest tiles of {names}: {offers}")
        choice = fitting[0]
        if self.edits.slots not in (None, choice.slots):
            choice = choice._replace(slots=self.edits.slots, resident=1)
        found = self.planner.schedule(choice)
        check_schedule(self.nest.kernel, found, self.nest.target)
        try:
            tiles = build_tiles(replace(self.nest.kernel, schedule=found), self.nest.target, Options())
            verify_tiles(tiles, self.nest.target)
        except CompilerError as error:
            raise ScheduleError(f"pipeline: {str(error).partition(': ')[2]}") from None
        return found

    def _faults(self) -> Iterator[str]:
        edits = self.edits
        if edits.orders:
            yield "reorder: a GPU's pipeline walks its tiles in an order of its own, which suits the second cache"
        if any(stage != (Place.BLOCK, None) for stage in edits.reads.values()) or any(edits.sums):
            yield "a GPU's pipeline copies its operands for each block, and chooses their layout and that of its sums"
        if not edits.parallel.isdisjoint(self.planner.reduced):
            yield "parallel: the steps of a reduced axis share their results"

    def _misses(self, choice: Choice) -> Iterator[bool]:
        found, edits = self.planner.schedule(choice), self.edits
        yield edits.units not in (None, choice.tiling.dots)
        yield bool(edits.sums) and not found.stage_of(self.planner.contraction.fold)
        yield from (found.block(axis) != size for axis, size in edits.tiles.items())
        yield from (_threads(found, axis) != count for axis, count in edits.threads.items())
        yield from (found.count(axis, Kind.VECTOR) != lanes for axis, lanes in edits.lanes.items())
        yield from (found.count(axis, Kind.UPCAST) != count for axis, count in edits.unrolled.items())

    def _fits(self, choice: Choice) -> bool:
        return not any(self._misses(choice))

    def _described(self, choice: Choice) -> str:
        dots, height, width, depth, down, across, shares = choice.tiling
        return f"{height} x {width} x {depth} on {down} x {across} x {shares} threads, with units {dots.value!r}"


def _threads(found: Schedule, axis: UOp) -> int:
    return found.count(axis, Kind.LOCAL) * found.count(axis, Kind.GROUP)
