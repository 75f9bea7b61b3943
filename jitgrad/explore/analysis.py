"""Takes a function and a target. Gives what each kernel computes and moves, and what is likely to bound it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from jitgrad.engine.stopwatch import step_name
from jitgrad.explore.listing import reason_for
from jitgrad.explore.lowering import Lowering
from jitgrad.explore.roofline import Level, Precision, Roofline, nominal_roofline
from jitgrad.explore.tables import format_lines, format_table, scaled
from jitgrad.ir import dtypes
from jitgrad.ir.uop import Origin
from jitgrad.ops.arguments import require_function
from jitgrad.schedule.analysis.census import census, kernels_of, working_steps
from jitgrad.schedule.loops import Dots
from jitgrad.schedule.plan import Step


@dataclass(frozen=True)
class KernelCost:
    """The work of one call of a kernel, or of a group of kernels that run block by block."""

    name: str
    lines: tuple[Origin, ...]
    """The `file` and `line` of each operation of the user's that is in it."""
    flops: int
    """Floating-point operations. A multiply-add counts two, and a maths function one."""
    other_operations: int
    """About how many more it takes: on integers and booleans, and for the rest of each maths function or division."""
    bytes: int
    """An element counts once if it is read, and once if it is written."""
    level: Level
    """Where those bytes can be at best: its `name` is "L2", "L3" or "memory"."""
    step: Step = field(repr=False, compare=False)
    """Its place in the plan."""
    roofline: Roofline = field(repr=False, compare=False)

    @property
    def reason(self) -> str:
        """Why it was cut where it was."""
        return reason_for(self.step)

    @property
    def intensity(self) -> float:
        """Operations for each byte."""
        return self.flops / max(self.bytes, 1)

    @cached_property
    def precision(self) -> Precision:
        """Which of the roofline's peaks applies."""
        kernels = kernels_of(self.step)
        if any(k.schedule and k.schedule.pipeline and k.schedule.pipeline.dots is not Dots.THREAD for k in kernels):
            return "tensor cores"
        return "float64" if any(node.dtype is dtypes.float64 for k in kernels for node in k.nodes) else "float32"

    @property
    def least_seconds(self) -> float:
        """The time that the roofline allows."""
        return max(self.flops / self.roofline.peaks[self.precision], self.bytes / self.level.bandwidth)

    @property
    def bound(self) -> Literal["compute", "memory", "latency"]:
        """What is likely to take longest: "compute", "memory", or for very little work "latency"."""
        peaks, moving = self.roofline.peaks, self.bytes / self.level.bandwidth
        others = 2 * self.other_operations / peaks["float32"]  # each takes the time of a multiply-add
        computing = self.flops / peaks[self.precision] + others
        if max(computing, moving) < self.roofline.latency:
            return "latency"
        return "compute" if computing > moving else "memory"


@dataclass(frozen=True)
class Analysis:
    """A function's kernels in the order in which they run. Those of a loop count once. Printed, it is a table."""

    kernels: tuple[KernelCost, ...]
    roofline: Roofline

    @property
    def flops(self) -> int:
        """Of all the kernels."""
        return sum(kernel.flops for kernel in self.kernels)

    @property
    def bytes(self) -> int:
        """Of all the kernels."""
        return sum(kernel.bytes for kernel in self.kernels)

    def __str__(self) -> str:
        def row(name: str, lines: str, flops: int, moved: int, seconds: float, bound: str) -> tuple[str, ...]:
            intensity = f"{flops / max(moved, 1):.2f}"
            return name, lines, scaled(flops), scaled(moved, "B"), intensity, scaled(seconds, "s"), bound

        rows = [row(k.name, format_lines(k.lines), k.flops, k.bytes, k.least_seconds, k.bound) for k in self.kernels]
        rows.append(row("all", "", self.flops, self.bytes, math.fsum(k.least_seconds for k in self.kernels), ""))
        heads = "kernel", "source", "FLOPs", "bytes", "FLOPs/byte", "at least", "bound"
        return f"{self.roofline}\n{format_table(heads, rows, ('kernel', 'source', 'bound'))}"


def analyze(f: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Analysis:
    """The FLOPs, bytes, intensity and likely bound of each kernel that `jit` would compile for `f(*args, **kwargs)`.

    Nothing is run, and no tensor changes. `target` is as for `inspect_ir`, and its hardware need not be here.
    """
    require_function("analyze", f)
    return analysis_of(Lowering(f, args, kwargs, target))


def analysis_of(lowering: Lowering) -> Analysis:
    """What is done once for each weight is left out."""
    roofline = nominal_roofline(lowering.job.target)
    return Analysis(tuple(costs_of(list(working_steps(lowering.plan.steps)), lowering.sizes, roofline)), roofline)


def costs_of(steps: Sequence[Step], sizes: Mapping[str, int], roofline: Roofline) -> Iterator[KernelCost]:
    """Of the steps of one call. What no step writes, such as a weight, was last read a whole call ago. So a kernel
    that mostly reads such data finds it in a cache only if all that the call reads in this way fits there."""
    counts, written = [census(step, sizes) for step in steps], {memory for step in steps for memory in step.writes}
    old = [{memory: size for memory, size in each.traffic.items() if memory not in written} for each in counts]
    all_old = sum({memory: size for each in old for memory, size in each.items()}.values())
    for step, (flops, others, traffic), own in zip(steps, counts, old, strict=True):
        lines = tuple(sorted({origin for kernel in kernels_of(step) for origin in kernel.origins}))
        moved = traffic.total()
        level = roofline.level_for(max(moved, all_old) if 2 * sum(own.values()) > moved else moved)
        yield KernelCost(step_name(step, sizes), lines, flops, others, moved, level, step, roofline)
