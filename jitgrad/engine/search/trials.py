"""Running schedules on scratch buffers: one kernel alone, with its answer checked, or a plan's kernels in turn."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad.engine.search.data import length_of, seeded, sizes_for
from jitgrad.engine.search.runner import Call, Runner
from jitgrad.engine.search.task import Revise, Use
from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp
from jitgrad.ir.interpreter.numbers import from_storage
from jitgrad.runtime.storage import Storage
from jitgrad.schedule.arena import Arena
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import BLOCK, Kernel, Plan, Step
from jitgrad.schedule.ranges import nodes_of
from jitgrad.schedule.space import Task

IndexData = Mapping[UOp, NDArray[Any]]

SAMPLE_SECONDS = 3e-4
"""A shorter call is repeated to fill this time, after a run that warms the caches and wakes the threads."""
WARM_SECONDS = 5e-3
"""A call longer than this warms the caches by itself."""
MARGIN_BYTES = 256
"""Around each buffer, and compared with the answer, to catch a store that strays by a few vectors."""
TOLERANCE = 1e-4
"""Relative to the largest value: ten times what two orders of summing may differ by, and far less than a lost term."""


@dataclass(frozen=True)
class Run:
    """A schedule that is ready to call. `memory` holds what it stages ahead."""

    call: Call
    memory: Sequence[Storage]


@dataclass(frozen=True)
class Rig:
    """`stage` runs the passes that follow the choice of schedules."""

    device: Runner
    stage: Revise

    def upload(self, data: NDArray[Any]) -> Storage:
        memory = self.device.allocate(data.nbytes)
        memory.write(data.view(np.uint8))
        return memory

    def load(self, task: Task, schedule: Schedule, addresses: Mapping[UOp, int]) -> Run:
        """The call includes the schedule's packing kernels, but for those of constants, which run here."""
        kernel, target = replace(task.kernel, schedule=schedule), task.target
        reads, writes, numbers = tuple(kernel.reads), tuple(kernel.writes), itertools.count(len(addresses))
        plan = self.stage(Plan((kernel,), reads, writes, constants=task.constants, numbers=numbers), target)
        staged = {buffer for step in (*plan.preparation, *plan.steps) for buffer in step.writes} - kernel.writes
        memory = {buffer: self.device.allocate(length_of(buffer) * buffer.dtype.itemsize) for buffer in staged}
        addresses = {**addresses, **{buffer: own.address for buffer, own in memory.items()}}
        settings = sizes_for(task.body)
        early, late = _kernels(plan.preparation), _kernels(plan.steps)
        if any(sizes_for(each.body)[0] for each in early):  # each size has a layout of its own
            early, late = [], early + late
        if early:
            self.device.load([(each, settings[0]) for each in early], addresses, target)()
        call = self.device.load([(each, sizes) for sizes in settings for each in late], addresses, target)
        return Run(call, tuple(memory.values()))

    def seconds(self, runs: Sequence[Run], expected: float) -> list[float]:
        """One sample of each run's time, when they run in turn and take about `expected` together."""
        calls = [run.call for run in runs]
        if expected < WARM_SECONDS:
            self.device.seconds(calls, 1)
        return self.device.seconds(calls, math.ceil(SAMPLE_SECONDS / max(expected, 1e-7)))


def _kernels(steps: Iterable[Step]) -> list[Kernel]:
    return [step for step in steps if isinstance(step, Kernel)]


class Bench:
    """One task's buffers, and the answer that its default schedule leaves in them."""

    def __init__(self, task: Task, indices: IndexData, rig: Rig) -> None:
        self.task, self.rig = task, rig
        self._fill(indices, positive=False)
        if not all(np.isfinite(from_storage(values, m.dtype)).all() for m, values in self._wanted.items()):
            self._fill(indices, positive=True)

    def _fill(self, indices: IndexData, positive: bool) -> None:
        kernel = self.task.kernel
        self._initial, self._memory = {}, {}
        for buffer in kernel.reads | kernel.writes:
            margin = MARGIN_BYTES // buffer.dtype.itemsize
            data = seeded(buffer, length_of(buffer) + 2 * margin, positive)
            if buffer in indices:
                data[margin:-margin] = indices[buffer]
            self._memory[buffer] = self.rig.upload(data)
            if buffer in kernel.writes:
                self._initial[buffer] = data
        self.default = self.load(self.task.default)
        self._wanted = {buffer: values.copy() for buffer, values in self._answer(self.default).items()}

    def load(self, schedule: Schedule) -> Run:
        addresses = {buffer: memory.address + MARGIN_BYTES for buffer, memory in self._memory.items()}
        return self.rig.load(self.task, schedule, addresses)

    def _answer(self, run: Run) -> dict[UOp, NDArray[Any]]:
        device = self.rig.device
        for buffer, data in self._initial.items():
            self._memory[buffer].write(data.view(np.uint8))
        (self.last_seconds,) = device.seconds([run.call], 1)
        return {buffer: self._memory[buffer].view().view(buffer.dtype.storage) for buffer in self._initial}

    def checked(self, schedule: Schedule) -> Run | None:
        """None unless it compiles and gives the default's answer. `last_seconds` is what that took, from cold."""
        try:
            run = self.load(schedule)
        except CompilerError as error:
            message = f"jitgrad could not compile the candidate {self.task.name(schedule)}, and searches on: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None
        answer = self._answer(run)
        return run if all(_agree(buffer, answer[buffer], self._wanted[buffer]) for buffer in answer) else None


def _agree(buffer: UOp, found: NDArray[Any], wanted: NDArray[Any]) -> bool:
    dtype, margin = buffer.dtype, MARGIN_BYTES // buffer.dtype.itemsize
    if not (differs := found != wanted).any():
        return True
    if not dtype.is_float:
        return False
    inside = from_storage(wanted[margin:-margin], dtype)
    scale = float(np.abs(inside).max(initial=0, where=np.isfinite(inside)))
    tolerance = max(TOLERANCE, 2.0 ** (1 - dtype.fraction_bits)) * scale
    ours, theirs = (from_storage(values[differs], dtype) for values in (found, wanted))
    with np.errstate(all="ignore"):
        return bool(((np.abs(ours - theirs) <= tolerance) | (np.isnan(ours) & np.isnan(theirs))).all())


class Rehearsal:
    """A plan's kernels in their order and with their memory plan, so that each meets the caches as it will in a call.

    Only the times mean anything: each gather takes its indices from `indices`, and not from the kernel before it.
    """

    def __init__(
        self, plan: Plan, uses: Sequence[Use], indices: Mapping[Task, IndexData], rig: Rig, cores: int
    ) -> None:
        self.uses, self.rig = uses, rig
        lasting = {*plan.inputs, *plan.outputs}
        written: set[UOp] = set()
        for use in uses:
            lasting.update({use.buffers[name] for name in use.task.kernel.reads} - written)
            written.update(use.buffers[name] for name in use.task.kernel.writes)
        used = [list(use.buffers.values()) for use in uses]
        arena = Arena([[(b, length_of(b) * b.dtype.itemsize) for b in each if b not in lasting] for each in used])
        self._arena = rig.upload(np.zeros(arena.size, np.uint8))
        self._seeded = {b: rig.upload(seeded(b, length_of(b))) for b in lasting & set(itertools.chain(*used))}
        self._indices = {u.task: {name: rig.upload(data) for name, data in indices[u.task].items()} for u in uses}
        self._addresses = {buffer: self._arena.address + offset for buffer, offset in arena.offsets.items()}
        self._addresses.update((buffer, memory.address) for buffer, memory in self._seeded.items())
        self._calls = [_calls(use.task, cores) for use in uses]
        self._runs: dict[tuple[int, Schedule], Run] = {}
        self._expected = sum(rig.device.seconds([run.call for run in self._load({})], 1))

    def _load(self, schedules: Mapping[Task, Schedule]) -> list[Run]:
        keys = [(place, schedules.get(use.task, use.task.default)) for place, use in enumerate(self.uses)]
        for key, use in zip(keys, self.uses, strict=True):
            if key not in self._runs:
                addresses = {name: self._addresses[buffer] for name, buffer in use.buffers.items()}
                addresses.update((name, memory.address) for name, memory in self._indices[use.task].items())
                self._runs[key] = self.rig.load(use.task, key[1], addresses)
        return [self._runs[key] for key in keys]

    def seconds(self, schedules: Mapping[Task, Schedule]) -> list[tuple[Task, float]]:
        """One sample of each kernel's part in a call, with these schedules in place of the defaults."""
        times = self.rig.seconds(self._load(schedules), self._expected)
        self._expected = min(self._expected, sum(times))
        return [(use.task, each * calls) for use, each, calls in zip(self.uses, times, self._calls, strict=True)]


def _calls(task: Task, cores: int) -> float:
    """How many of a task's timed runs make up its part in one call. The cores share out a group's blocks."""
    blocks = [node.vmax + 1 for node in nodes_of(task.body, Ops.SIZE) if node.arg.name == BLOCK]
    return math.ceil(math.prod(blocks) / cores) / len(sizes_for(task.body))
