"""The schedules that a search may try for a kernel: which are worth compiling, and edits that keep one consistent."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from jitgrad.ir import Ops, UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.analysis.contraction import (
    reduction_in_blocks,
    transposed_against,
    writing_axis,
)
from jitgrad.schedule.analysis.naming import kernel_name
from jitgrad.schedule.costs import OP_COSTS
from jitgrad.schedule.legality import objection, reduction_blocks, scratch_bytes, tile_rows, tile_size
from jitgrad.schedule.loops import Kind, Place, Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import extent_of, longest
from jitgrad.schedule.tasks import FORK_CYCLES, cut, tile_count

CODE_BUDGET = 2000
"""Instructions in one copy of a register tile's code. Beyond this LLVM takes tenths of a second."""
SHARED_CYCLES = 20 * FORK_CYCLES
"""A longer kernel keeps its threads. Fewer could win only on a busy machine, and a winner is kept for good."""


@dataclass(frozen=True)
class Task:
    """`default` is the schedule to beat. Packing the `constants` costs nothing at each call."""

    body: UOp
    default: Schedule
    target: Target
    constants: frozenset[UOp] = frozenset()

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel(self.body)

    def name(self, schedule: Schedule | None = None) -> str:
        return kernel_name(self.body, schedule or self.default)


class Space:
    def __init__(self, task: Task) -> None:
        self.task, self.target, self.kernel, self.axes = task, task.target, task.kernel, Axes(task.kernel)
        sizes = [node.dtype.itemsize for node in self.kernel.nodes if node.dtype.is_float and node.ranges]
        widest = max(4, *sizes) if sizes else max(m.dtype.itemsize for m in self.kernel.reads | self.kernel.writes)
        self.lanes = self.target.vector_bytes // widest
        self._most_code = max(CODE_BUDGET, 2 * self._code(task.default))
        self._most_scratch = max(4 * self.target.l2_bytes, scratch_bytes(self.axes, task.default))
        long = task.default.cycles > SHARED_CYCLES
        self._least_threads = min(self._threads(task.default), self.target.cores) if long else 1

    def _threads(self, schedule: Schedule) -> int:
        return 1 if schedule.serial else self.tasks(schedule)

    def _code(self, schedule: Schedule) -> int:
        nodes = (node for node in self.kernel.nodes if node.op in OP_COSTS or node.op in (Ops.LOAD, Ops.FOLD))
        return sum(OP_COSTS.get(node.op, 1) * tile_rows(schedule, node.ranges) for node in nodes)

    def is_legal(self, schedule: Schedule) -> bool:
        return objection(self.axes, schedule, self.target) is None

    def is_sensible(self, schedule: Schedule) -> bool:
        """Legal, quick to compile, with stages that could stay in a cache, and with work for the threads."""
        if not self.is_legal(schedule) or self._code(schedule) > self._most_code:
            return False
        fits = scratch_bytes(self.axes, schedule) <= self._most_scratch
        return fits and self._threads(schedule) >= self._least_threads

    # Reading a schedule.

    def vector_axes(self, schedule: Schedule) -> list[UOp]:
        return schedule.axes(Kind.VECTOR)

    def row_axis(self, schedule: Schedule) -> UOp | None:
        """The stored axis that has the register tile's rows, or else the innermost one that could."""
        vectors = self.vector_axes(schedule)
        free = [axis for axis in schedule.axes(Kind.SERIAL) if axis not in vectors and axis in self.axes.rows]
        return max(reversed(free), key=lambda axis: schedule.count(axis, Kind.UPCAST), default=None)

    def tiles(self, schedule: Schedule, axis: UOp) -> int:
        return tile_count(axis, tile_size(schedule, axis))

    def blocks(self, schedule: Schedule, axis: UOp) -> int:
        return tile_count(axis, schedule.block(axis)) if axis in schedule.axes(Kind.THREAD) else 1

    def tasks(self, schedule: Schedule) -> int:
        return math.prod(self.blocks(schedule, axis) for axis in schedule.axes(Kind.THREAD))

    def depth(self, schedule: Schedule) -> int:
        return math.prod(min(schedule.block(axis), longest(axis)) for axis in self.axes.reduced)

    # Changing one.

    def with_tile(self, schedule: Schedule, axis: UOp, rows: int | None = None, lanes: int | None = None) -> Schedule:
        """Another part in the register tile for an axis. It keeps its number of blocks, and its panels follow."""
        blocks = self.blocks(schedule, axis)
        lanes = lanes or schedule.count(axis, Kind.VECTOR)
        rows = min(rows or schedule.count(axis, Kind.UPCAST), -(-longest(axis) // lanes))
        schedule = schedule.vectorize(axis, lanes).unroll(axis, rows)
        stages = (replace(s, width=rows * lanes) if s.axis is axis and s.width else s for s in schedule.stages)
        schedule = replace(schedule, stages=tuple(stages))
        return self.with_blocks(schedule, axis, blocks) if axis in schedule.axes(Kind.THREAD) else schedule

    def with_blocks(self, schedule: Schedule, axis: UOp, blocks: int) -> Schedule:
        return self._with_count(schedule, axis, -(-self.tiles(schedule, axis) // max(blocks, 1)))

    def _with_count(self, schedule: Schedule, axis: UOp, count: int) -> Schedule:
        """An axis whose extent is not known stays cut, since it may be far longer than it is taken to be."""
        whole = count >= self.tiles(schedule, axis) and isinstance(extent_of(axis), int) and not schedule.contract
        return schedule.parallel(axis, None if whole else count)

    def with_tasks(self, schedule: Schedule, tasks: int) -> Schedule:
        order = schedule.axes(Kind.THREAD if schedule.contract else Kind.SERIAL)
        steps = {axis: tile_size(schedule, axis) for axis in order if axis in self.axes.rows}
        for axis, count in cut(steps, max(tasks, 1)).items():
            schedule = self._with_count(
                schedule, axis, 1 if schedule.contract and axis in self.axes.deciding else count
            )
        return schedule

    def with_depth(self, schedule: Schedule, depth: int) -> Schedule:
        """Cut a contraction's reduction into even blocks of at most `depth` products, outer axes first."""
        if not schedule.contract:
            return schedule
        for axis, block in reduction_in_blocks(schedule.axes(Kind.REDUCE), max(depth, 1), self.lanes).items():
            schedule = schedule.tile(axis, block)
        unstaged = reduction_blocks(self.axes, schedule) > 1 and not schedule.stage_of(self.kernel.folds[0])
        return self.with_sums(schedule) if unstaged else schedule

    def with_sums(self, schedule: Schedule) -> Schedule:
        """Keep a contraction's sums in scratch, to write them as memory has them."""
        (columns,) = self.vector_axes(schedule)
        along = writing_axis(self.kernel.body.src[0], columns)
        return schedule.cache_write(self.kernel.folds[0], along, None if along is columns else columns)

    def with_copy(self, schedule: Schedule, value: UOp, place: Place, axis: UOp, panels: bool = False) -> Schedule:
        """Stage a value along an axis, by transposes if its source lies along another."""
        across = transposed_against(value, axis)
        return schedule.cache_read(value, place, axis, tile_size(schedule, axis) if panels else None, across)
