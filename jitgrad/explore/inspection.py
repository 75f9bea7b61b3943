"""A function's IR at each level, as text."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, overload

from jitgrad.engine.compiled import target_for
from jitgrad.engine.devices import target_named
from jitgrad.engine.pipeline import Job, build_tiles, plan_function
from jitgrad.ir import UOp
from jitgrad.ir.printer import format_graph, format_kernel, format_tiles
from jitgrad.ir.tiles import TileKernel
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import assembly, module_text
from jitgrad.rewrite import Pass
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Check, Group, Kernel, Plan, Repeat, Step
from jitgrad.settings import current_options
from jitgrad.tensor.tracing import trace_function
from jitgrad.tile.lower import kernel_name

Level = Literal["graph", "schedule", "tile", "llvm", "target"]
LEVELS = ("graph", "schedule", "tile", "llvm", "target")


@overload
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: Literal["all"], target: str = ..., **kwargs: Any
) -> dict[str, str]: ...
@overload
def inspect_ir(f: Callable[..., Any], /, *args: Any, level: Level = ..., target: str = ..., **kwargs: Any) -> str: ...
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: str = "schedule", target: str = "cpu", **kwargs: Any
) -> str | dict[str, str]:
    """What `jit` would compile for `f(*args, **kwargs)`, without running it or changing any tensor.

    `level` is "graph", "schedule", "tile", "llvm" or "target" (one module of assembly), or "all" for a dict of them.
    `target` is "cpu" for this machine, or "avx2", "avx512" or "neon"; "cuda" for its card, or "sm_75", "sm_80" or
    "sm_90a", which need no card.
    """
    if level not in (*LEVELS, "all"):
        raise ValueError(f"inspect_ir: unknown level {level!r}; the levels are {', '.join(LEVELS)} and all")
    options = current_options()
    machine = target_for(options, target_named(target))
    function, updates, constants = trace_function(f, args, kwargs)
    levels = _Levels(Job(function, machine, options, updates, constants))
    texts: dict[str, str] = {name: getattr(levels, name)() for name in LEVELS if level in (name, "all")}
    return texts if level == "all" else texts[level]


class _Levels:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.plan = plan_function(job, self._keep_graph)

    def _keep_graph(self, step: Pass, ir: Any, seconds: float) -> None:
        if step.level == "graph":
            self.results: Sequence[UOp] = ir.src

    @cached_property
    def tiles(self) -> list[TileKernel]:
        """One for each distinct kernel."""
        kernels = (*(step for step in self.plan.preparation if isinstance(step, Kernel)), *self.plan.kernels())
        forms = {(form.body, form.schedule): form for form, _ in map(Kernel.canonical, kernels)}
        return [build_tiles(form, self.job.target, self.job.options) for form in forms.values()]

    @cached_property
    def functions(self) -> str:
        return "\n".join(emit_kernel(t, f"{t.name}__{n}", self.job.target).text for n, t in enumerate(self.tiles))

    def graph(self) -> str:
        return format_graph(self.results)

    def schedule(self) -> str:
        return format_plan(self.plan)

    def tile(self) -> str:
        return "\n\n".join(map(format_tiles, self.tiles))

    def llvm(self) -> str:
        return module_text(self.functions, self.job.target)

    def target(self) -> str:
        return assembly(self.functions, self.job.target)


def format_plan(plan: Plan) -> str:
    parts = [f"takes {_names(plan.inputs)}; gives {_names(plan.outputs)}"]
    if plan.preparation:
        parts.append("when a weight has changed:\n" + _indented(map(_format_step, plan.preparation)))
    return "\n\n".join([*parts, *map(_format_step, plan.steps)])


def _format_step(step: Step) -> str:
    if isinstance(step, Check):
        return f"check {_names([step.flag])}: {step.message!r}"
    if isinstance(step, Repeat):
        condition, body = (_indented(iter([format_plan(plan)])) for plan in (step.condition, step.body))
        return f"loop over {_names(step.operands)}, while:\n{condition}\ndo:\n{body}"
    if isinstance(step, Group):
        local = _names(sorted(step.local, key=lambda buffer: buffer.arg.number))
        head = f"for each of {step.blocks} blocks, with {local} in scratch:"
        return f"{head}\n{_indented(map(_format_step, step.kernels))}"
    assert step.schedule is not None
    lines = ", ".join(f"{os.path.basename(origin.file)}:{origin.line}" for origin in sorted(step.origins))
    notes = [f"from {lines}"] * bool(lines) + [f"stored because {step.reason}", *_format_schedule(step.schedule)]
    text = "\n".join([*(f"# {note}" for note in notes), format_kernel(step.body)])
    return f"kernel {kernel_name(step.body, step.schedule)}:\n{textwrap.indent(text, '    ')}"


def _format_schedule(schedule: Schedule) -> Iterator[str]:
    loops = (f"{loop.kind.value} r{loop.axis.arg}" + f" x{loop.count}" * bool(loop.count) for loop in schedule.loops)
    yield "loops: " + (", ".join(loops) or "none")
    for stage in schedule.stages:
        along = f" along r{stage.axis.arg}" if stage.axis else ""
        yield f"stages a {stage.value.op.name.lower()}{along} for each {stage.place.value}"


def _names(buffers: Sequence[UOp]) -> str:
    return ", ".join(f"m{buffer.arg.number}" for buffer in buffers) or "nothing"


def _indented(parts: Iterator[str]) -> str:
    return textwrap.indent("\n\n".join(parts), "    ")
