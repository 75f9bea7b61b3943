"""Takes a call. Traces and plans it without running it, which is where the tools on compiled code start."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from jitgrad.engine.compiled import target_for
from jitgrad.engine.devices import target_named
from jitgrad.engine.pipeline import Job, build_tiles, plan_function
from jitgrad.explore.inputs import inputs_of, sizes_of
from jitgrad.explore.listing import format_plan
from jitgrad.ir import UOp
from jitgrad.ir.printer import format_graph, format_tiles
from jitgrad.ir.tiles import TileKernel
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import assembly, module_text
from jitgrad.rewrite import Observer, observing
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.tensor.transforms.jit import drafted, options_of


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
