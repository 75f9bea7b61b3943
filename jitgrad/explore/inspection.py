"""A function's IR at each level, as text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, overload

from jitgrad.engine.blueprint import in_order
from jitgrad.engine.compiled import target_for
from jitgrad.engine.devices import target_named
from jitgrad.engine.pipeline import Job, build_tiles, plan_function
from jitgrad.explore.inputs import inputs_of, sizes_of
from jitgrad.explore.tables import format_lines
from jitgrad.ir import UOp
from jitgrad.ir.printer import format_graph, format_kernel, format_tiles
from jitgrad.ir.tiles import TileKernel
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import assembly, module_text
from jitgrad.rewrite import Observer, observing
from jitgrad.schedule.census import kernels_of
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Check, Group, HostCall, Kernel, Plan, Repeat, Sealed, Step
from jitgrad.tensor.tracing import drafted, options_of
from jitgrad.tile.lower import kernel_name

Level = Literal["graph", "schedule", "tile", "llvm", "target"]
LEVELS = ("graph", "schedule", "tile", "llvm", "target")
_GROUPED = "so that what one kernel passes to the next stays in a core's cache"


@overload
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: Literal["all"], target: str | None = ..., **kwargs: Any
) -> dict[str, str]: ...
@overload
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: Level = ..., target: str | None = ..., **kwargs: Any
) -> str: ...
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: str = "schedule", target: str | None = None, **kwargs: Any
) -> str | dict[str, str]:
    """What `jit` would compile for `f(*args, **kwargs)`, without running it or changing any tensor.

    `level` is "graph", "schedule", "tile", "llvm" or "target" (one module of assembly), or "all" for a dict of them.
    `target` is "cpu" for this machine, or "avx2", "avx512" or "neon"; "cuda" for its card, or "sm_75", "sm_80" or
    "sm_90a", which need no card; or one that you have registered. By default it is the option `target`, or "cpu".
    """
    if level not in (*LEVELS, "all"):
        raise ValueError(f"inspect_ir: unknown level {level!r}; the levels are {', '.join(LEVELS)} and all")
    lowering = Lowering(f, args, kwargs, target)
    texts: dict[str, str] = {name: getattr(lowering, name)() for name in LEVELS if level in (name, "all")}
    return texts if level == "all" else texts[level]


class _LastGraph(Observer):
    """Keeps what the last of the function's own graph passes gave. Those of its loops run inside a later pass."""

    results: Sequence[UOp] | None = None

    def pass_started(self, name: str, level: str, before: Any) -> None:
        if level != "graph" and self.results is None:
            self.results = before.src


class Lowering:
    """One call of a function, traced and planned but not run. Each level's method gives its text."""

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None = None
    ) -> None:
        if not callable(f):
            raise TypeError(f"expected a function and its arguments, got {type(f).__name__}")
        options = options_of(f)
        machine = target_for(options, target_named((options.target or "cpu") if target is None else target))
        with drafted(f, args, kwargs) as draft:
            self.job = Job(draft.function, machine, options, draft.updates, draft.constants)
            self.inputs, self.sizes = inputs_of(draft), sizes_of(draft)
        with observing(_LastGraph()) as last:
            self.plan = plan_function(self.job)
        self.results = last.results or ()
        self._tiles: dict[tuple[UOp, Schedule | None], TileKernel] = {}

    def tiles_of(self, kernel: Kernel) -> TileKernel:
        """Equal kernels share one, whose buffers are numbered in order of use."""
        form, _ = kernel.canonical()
        if (key := (form.body, form.schedule)) not in self._tiles:
            self._tiles[key] = build_tiles(form, self.job.target, self.job.options)
        return self._tiles[key]

    @cached_property
    def tiles(self) -> list[TileKernel]:
        """One for each distinct kernel."""
        kernels = (*self.plan.with_steps(self.plan.preparation).kernels(), *self.plan.kernels())
        return list({id(tiles): tiles for tiles in map(self.tiles_of, kernels)}.values())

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
        parts.append("when a weight has changed:\n" + _indented(map(format_step, plan.preparation)))
    return "\n\n".join([*parts, *map(format_step, plan.steps)])


def format_step(step: Step) -> str:
    if isinstance(step, Check):
        return f"check {_names([step.flag])}: {step.message!r}"
    if isinstance(step, HostCall):
        return f"{step.name} {_names([step.source])} -> {_names([step.result])}"
    if isinstance(step, Repeat):
        condition, body = (_indented(iter([format_plan(plan)])) for plan in (step.condition, step.body))
        return f"loop over {_names(step.operands)}, while:\n{condition}\ndo:\n{body}"
    if isinstance(step, Group):
        head = f"for each of {step.blocks} blocks, with {_names(in_order(step.local))} in scratch:"
        return f"{head}\n    # grouped {_GROUPED}\n{_indented(map(format_step, step.kernels))}"
    if isinstance(step, Sealed):
        return format_step(step.kernel)
    notes = [f"from {format_lines(step.origins)}"] * bool(step.origins)
    for reason in dict.fromkeys((reasons := step.reasons).values()):
        buffers = [memory for memory in reasons if reasons[memory] == reason]
        notes.append(f"{_names(buffers)}{' each' * (len(buffers) > 1)} stored because {reason}")
    notes += _format_schedule(step.schedule) if step.schedule else ()
    text = "\n".join([*(f"# {note}" for note in notes), format_kernel(step.body)])
    name = f" {kernel_name(step.body, step.schedule)}" if step.schedule else ""
    return f"kernel{name}:\n{textwrap.indent(text, '    ')}"


def reason_for(step: Step) -> str:
    """Why what a step gives to later ones is stored."""
    if isinstance(step, HostCall):
        return "it passes between ranks"
    reasons = (reason for k in kernels_of(step) for memory, reason in k.reasons.items() if memory in step.writes)
    return "; ".join(dict.fromkeys(reasons))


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
