"""Takes a linked program, and runs it with a reading of the device's clock between its steps.

`profile` and `debug=2` both show these times. The kernels, their order and their memory are the program's own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitgrad.engine.devices import device_named
from jitgrad.engine.pipeline import Job, plan_function
from jitgrad.errors import LateInterrupt
from jitgrad.ir import dtypes
from jitgrad.ir.affine import evaluate
from jitgrad.ir.uop import Origin
from jitgrad.runtime.program import Jump, Launch, Operand, Program, Require
from jitgrad.runtime.recording import phase, users_line
from jitgrad.schedule.analysis.census import census, kernels_of, working_steps
from jitgrad.schedule.analysis.naming import kernel_name, loop_counts
from jitgrad.schedule.loops import Kind
from jitgrad.schedule.plan import Group, HostCall, Kernel, Plan, Step

_COLOURS = {Kind.THREAD: 34, Kind.SERIAL: 37, Kind.REDUCE: 31, Kind.UPCAST: 33, Kind.VECTOR: 32}
"""ANSI blue, white, red, yellow and green."""

# The rows of a run's tallies: the last reading, the time between steps, two laps with nothing in them, and the steps.
_LAST, _BETWEEN, _EMPTY, _STEPS = 0, 1, (2, 3), 4
_ROW_BYTES = 16


class Run(NamedTuple):
    """One call. For each of the stopwatch's steps, its time and how often it ran, which in a loop is not once."""

    stopwatch: Stopwatch
    seconds: NDArray[np.float64]
    counts: NDArray[np.int64]
    caller: Origin


class Stopwatch:
    """Is called as the program is. Until then it does no work, and it does not keep the plan alive."""

    def __init__(self, program: Program, job: Job, plan: Plan | None, sizes: Mapping[str, int], prepares: bool) -> None:
        self.program, self.job, self.sizes, self.prepares = program, job, sizes, prepares
        self.device = device_named(job.target.device)
        self._plan = ref(plan) if plan else None

    @cached_property
    def linked(self) -> list[Any]:
        """The steps that are timed."""
        return [step for step in self.program.without_variables().steps if not isinstance(step, Jump | Require)]

    def steps(self, replan: Callable[[Job], Plan] = plan_function) -> list[Step]:
        """What those were made from.

        Code from the disk cache has no plan. Eager code's may have no source lines, or those of equal code elsewhere.
        """
        plan = self._plan() if self._plan else None
        lines = {origin for kernel in plan.kernels() for origin in kernel.origins} if plan else set()
        if plan is None or lines.isdisjoint(result.origin for result in self.job.function.results):
            plan = replan(self.job)
        return list(working_steps(plan.preparation if self.prepares else plan.steps))

    @cached_property
    def _call(self) -> Callable[..., None]:
        with phase("other", "profiler"):
            return self.device.load_program(_with_laps(self.program, self.device.lap_kernel()))

    def __call__(self, *arguments: Any) -> None:
        self.run(*arguments)

    def run(self, *arguments: Any) -> Run:
        """Returns once the device is done."""
        call, done = self._call, list[None]()
        self.device.synchronize()  # an earlier call's IndexError must not pass for this one's
        tallies = self.device.storage.from_numpy(np.zeros((_STEPS + len(self.linked), 2), np.int64), dtypes.int64)
        try:
            with phase("running") as span:
                done += starmap(call, [(*arguments, tallies.address)])  # one step, which Ctrl-C cannot break into
                rows = tallies.view()
            counts, lap = rows[_STEPS:, 1].copy(), rows[_EMPTY, 0].min()
            run = span.result = Run(self, np.maximum(rows[_STEPS:, 0] - lap * counts, 0) / 1e9, counts, users_line())
            return run
        except KeyboardInterrupt:
            if done:
                raise LateInterrupt from None
            raise

    @cached_property
    def _labels(self) -> list[tuple[str, int, int]]:
        labels = []
        for step in self.steps():
            padding, (flops, _, traffic) = " " * (40 - len(step_name(step, self.sizes))), census(step, self.sizes)
            labels.append((step_name(step, self.sizes, sys.stderr.isatty()) + padding, flops, traffic.total()))
        return labels

    def report(self, *arguments: Any) -> None:
        """Run, and print a line for each step."""
        labels, (_, times, counts, _) = self._labels, self.run(*arguments)
        for (name, *amounts), seconds, count in zip(labels, times, counts, strict=True):
            rates = (count * amount / max(seconds, 1e-9) / 1e9 for amount in amounts)
            line = "{}{:10.1f} us {:8.1f} GFLOP/s {:7.1f} GB/s".format(name, seconds * 1e6, *rates)
            print(line + f" in {count} turns" * (int(count) != 1), file=sys.stderr)


def _with_laps(program: Program, kernel: Any) -> Program:
    """It takes the tallies as one more argument."""

    def lap(row: int) -> Launch:
        return Launch(kernel, tuple(Operand(program.arguments, each * _ROW_BYTES) for each in (_LAST, row)), 1)

    steps: list[Any] = []
    places, row, follows_lap = [], _STEPS, False
    for step in program.steps:
        places.append(len(steps))
        if isinstance(step, Jump | Require):
            steps.append(step)
            follows_lap = False
        else:
            steps += [lap(_BETWEEN)] * (not follows_lap) + [step, lap(row)]
            row, follows_lap = row + 1, True
    places.append(len(steps))
    steps = [replace(step, to=places[step.to]) if isinstance(step, Jump) else step for step in steps]
    return replace(program, steps=(*steps, *map(lap, (_BETWEEN, *_EMPTY))), arguments=program.arguments + 1)


def step_name(step: Step, sizes: Mapping[str, int], coloured: bool = False) -> str:
    """A kernel's name, with its loops coloured by kind if asked; a group's is `blocks x first + second`."""
    if isinstance(step, HostCall):
        return step.name
    names = " + ".join(_name(kernel, coloured) for kernel in kernels_of(step))
    return f"{evaluate(step.blocks, sizes)} x {names}" if isinstance(step, Group) else names


def _name(kernel: Kernel, coloured: bool) -> str:
    assert kernel.schedule is not None
    name = kernel_name(kernel.body, kernel.schedule)
    counts = (f"\x1b[{_COLOURS[kind]}m{count}\x1b[0m" for kind, count in loop_counts(kernel.schedule))
    return "_".join([name[0], *counts]) if coloured else name
