"""Running a plan one step at a time, to say what each kernel takes. This is what `debug=2` shows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitgrad.engine.link import Linker
from jitgrad.ir import UOp, dtypes
from jitgrad.runtime.device import Device
from jitgrad.runtime.program import Operand
from jitgrad.schedule.census import bytes_moved, operations
from jitgrad.schedule.loops import Kind
from jitgrad.schedule.plan import Check, Group, Kernel, Step
from jitgrad.tile.lower import kernel_name, loop_counts

_COLOURS = {Kind.THREAD: 34, Kind.SERIAL: 37, Kind.REDUCE: 31, Kind.UPCAST: 33, Kind.VECTOR: 32}
"""ANSI blue, white, red, yellow and green."""


@dataclass(frozen=True)
class Stepper:
    """Takes the arguments of the whole program. Its temporaries lie in one more, so that they last between steps."""

    steps: Sequence[Step]
    calls: Sequence[Callable[..., None]]
    arena_bytes: int
    device: Device

    @staticmethod
    def link(steps: Sequence[Step], linker: Linker, places: Mapping[UOp, Operand], arguments: int) -> Stepper:
        """`steps` are those of the plan that the linker's blueprint was made from."""
        compiled = linker.blueprint.routine.steps
        arena = linker.arena(compiled, places)
        temporaries = {key: Operand(arguments, at) for key, at in arena.offsets.items() if isinstance(key, UOp)}
        programs = [linker.link([step], {**places, **temporaries}, arguments + 1) for step in compiled]
        return Stepper(steps, list(map(linker.device.load_program, programs)), arena.size, linker.device)

    def seconds(self, *arguments: Any) -> list[float]:
        """Each step is done before the next is given, so a failed check ends the call on any device."""
        arena = self.device.storage(dtypes.uint8, (self.arena_bytes,))
        return [self.device.seconds([partial(call, *arguments, arena.address)], 1)[0] for call in self.calls]

    def __call__(self, *arguments: Any) -> None:
        for step, seconds in zip(self.steps, self.seconds(*arguments), strict=True):
            if not isinstance(step, Check):
                print(describe(step, seconds, sys.stderr.isatty()), file=sys.stderr)


def describe(step: Step, seconds: float, coloured: bool = False) -> str:
    """One line: the kernel's name, with its loops coloured by kind, and its time and rates."""
    if not isinstance(step, (Kernel, Group)):
        return f"{'while_loop':<40}{seconds * 1e6:10.1f} us"
    kernels, blocks = (step.kernels, step.blocks) if isinstance(step, Group) else ((step,), 1)
    plain, name = (f"{blocks} x " * (blocks > 1) + " + ".join(_name(k, c) for k in kernels) for c in (False, coloured))
    buffers = step.reads | step.writes
    amounts = sum(map(operations, kernels)), sum(bytes_moved(kernel, buffers) for kernel in kernels)
    rates = (blocks * amount / max(seconds, 1e-9) / 1e9 for amount in amounts)
    return "{}{}{:10.1f} us {:8.1f} GFLOP/s {:7.1f} GB/s".format(name, " " * (40 - len(plain)), seconds * 1e6, *rates)


def _name(kernel: Kernel, coloured: bool) -> str:
    assert kernel.schedule is not None
    name = kernel_name(kernel.body, kernel.schedule)
    counts = (f"\x1b[{_COLOURS[kind]}m{count}\x1b[0m" for kind, count in loop_counts(kernel.schedule))
    return "_".join([name[0], *counts]) if coloured else name
