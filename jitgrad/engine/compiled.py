"""A compiled function, and what it becomes once its run-time sizes are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import starmap
from typing import Any

from jitgrad.cpu.memory import release_pages
from jitgrad.engine import disk_cache, encoding
from jitgrad.engine.blueprint import Blueprint, Check, Step
from jitgrad.engine.devices import CPU, device_named, running_target
from jitgrad.engine.kernels import compile_kernels, helpers_for, statistics
from jitgrad.engine.link import Linker, arguments_at, padded_bytes
from jitgrad.engine.native import loading_runtime
from jitgrad.engine.pipeline import Job, plan_function, with_search_done
from jitgrad.engine.selection import users_passes
from jitgrad.engine.stopwatch import Stopwatch
from jitgrad.engine.world import shared_cores
from jitgrad.errors import DeviceError, LateInterrupt
from jitgrad.ir import DType, Ops
from jitgrad.ir.affine import evaluate, node_of
from jitgrad.ir.payloads import Function
from jitgrad.ir.target import Target
from jitgrad.ir.uop import toposort
from jitgrad.rewrite.graph import without_collector
from jitgrad.runtime.program import HostCall, Launch, Operand
from jitgrad.runtime.recording import phase
from jitgrad.schedule.plan import Plan, Updates
from jitgrad.settings import Options

CACHED_FUNCTIONS = 64
"""The functions compiled last keep their code even if nothing else refers to them."""
CACHED_BINDINGS = 256
RELEASED_BYTES = 64 << 10
"""A smaller weight is packed in less time than releasing its pages takes."""


@dataclass(frozen=True)
class Executable:
    """Arguments are addresses on the device, or objects with the buffer protocol, which a GPU only reads.

    `call(*params, *outputs, prepared)` takes its last argument only if `prepared_bytes` is not zero.
    `prepare(*params, prepared)` fills that memory, at first and whenever a constant parameter has changed.
    A GPU only queues a call, and the next wait raises its IndexError. `call_and_check` waits if there may be one.
    """

    outputs: tuple[tuple[DType, tuple[int, ...]], ...]
    call: Callable[..., None]
    call_and_check: Callable[..., None]
    prepare: Callable[..., None] | None
    prepared_bytes: int


class Compiled:
    """A job's machine code. Given a blueprint it runs no pass, and has no `plan`."""

    def __init__(self, job: Job, blueprint: Blueprint | None = None, plan: Plan | None = None) -> None:
        self.job = job
        self.plan: Plan | None = None
        on_cpu = job.target.device == CPU.name
        with loading_runtime(job.options, helpers_for(job.target)) if on_cpu else nullcontext():
            if blueprint is None:
                plan = self.plan = plan or without_collector(plan_function, job)
                kernels = [*plan.with_steps(plan.preparation).kernels(), *plan.kernels()]
                blueprint = Blueprint.of(plan, without_collector(compile_kernels, kernels, job.target, job.options))
                statistics.functions_compiled += 1
        self.blueprint = blueprint
        self.kernels = tuple(blueprint.routine.calls())
        extents = (node_of(n) for each in job.function.params + job.function.results for n in each.shape)
        self._sizes = [node for node in toposort(extents) if node.op is Ops.SIZE]
        self._bindings: dict[tuple[tuple[str, int], ...], Executable] = {}
        updated = {result for result, _ in job.updates}
        self._outputs = [result for number, result in enumerate(job.function.results) if number not in updated]
        self._defers = not on_cpu and any(isinstance(step, Check) for step in blueprint.routine.steps)
        self._linked: tuple[Linker, Callable[..., None] | None, int] | None = None
        """The call's linker, and `prepare` with its bytes, which are the same at all sizes."""

    def bind(self, sizes: Mapping[str, int] | None = None) -> Executable:
        key = tuple(sorted(sizes.items())) if sizes else ()
        if (executable := self._bindings.get(key)) is None:
            if len(self._bindings) >= CACHED_BINDINGS:
                self._bindings.clear()
            executable = self._bindings[key] = self._bind(dict(key))
        return executable

    @phase("loading", "linking")
    def _bind(self, sizes: dict[str, int]) -> Executable:
        for node in self._sizes:
            if not node.vmin <= sizes.get(node.arg.name, -1) <= node.vmax:
                raise ValueError(
                    f"size {node.arg.name} must be from {node.vmin} to {node.vmax}, not {sizes.get(node.arg.name)}"
                )
        linker, prepare, prepared_bytes = self._linked = self._linked or self._link(sizes)
        program = linker.program(sizes)
        stopwatch = Stopwatch(program, self.job, self.plan, sizes, False)
        call = stopwatch.report if self.job.options.debug >= 2 else linker.load(replace(program, timed=stopwatch))
        outputs = tuple((result.dtype, tuple(evaluate(n, sizes) for n in result.shape)) for result in self._outputs)
        checked = partial(_call_and_wait, call, linker.device.synchronize) if self._defers else call
        return Executable(outputs, call, checked, prepare, prepared_bytes)

    def _link(self, sizes: dict[str, int]) -> tuple[Linker, Callable[..., None] | None, int]:
        routine, alignment = self.blueprint.routine, device_named(self.job.target.device).alignment
        places = arguments_at(routine, list(map(Operand, range(len(routine.arguments)))))
        offsets, size = {}, 0
        for buffer in routine.prepared:
            offsets[buffer] = size
            size += evaluate(padded_bytes(buffer.arg.size, buffer.dtype.itemsize, alignment), sizes) or alignment

        def linker(steps: Sequence[Step], last: int) -> Linker:
            prepared = {buffer: Operand(last, offset) for buffer, offset in offsets.items()}
            return Linker(self.blueprint, self.job.target, steps, places | prepared, last + bool(offsets))

        prepare = self._preparing(linker(routine.preparation, len(self.job.function.params)), sizes) if size else None
        return linker(routine.steps, len(routine.arguments)), prepare, size

    def _preparing(self, linker: Linker, sizes: dict[str, int]) -> Callable[..., None]:
        """Each weight of a mapped file leaves memory as soon as it is packed, so no model is there twice."""
        program, inputs = linker.program(sizes), self.blueprint.routine.arguments
        steps: list[Any] = []
        for step in program.steps:
            steps.append(step)
            for operand in step.operands if isinstance(step, Launch) and linker.device is CPU else ():
                if isinstance(operand.base, int) and operand.base in self.job.constants:
                    size = evaluate(inputs[operand.base].arg.size, sizes) * inputs[operand.base].dtype.itemsize
                    steps += [HostCall(release_pages, (operand, Operand("literal", size)))] * (size >= RELEASED_BYTES)
        stopwatch = Stopwatch(program, self.job, self.plan, sizes, True)
        return linker.device.load_program(replace(program, steps=tuple(steps), timed=stopwatch))


def _call_and_wait(call: Callable[..., None], wait: Callable[[], None], *arguments: object) -> None:
    wait()  # an earlier call's IndexError must not pass for this one's, after which nothing has been written
    done: list[None] = []
    try:
        done += starmap(call, [arguments])  # one step, so Ctrl-C comes either from within the call or after `done`
        wait()
    except KeyboardInterrupt:
        if done:
            raise LateInterrupt from None
        raise


def _disk_key(job: Job, plan: Plan | None) -> bytes | None:
    """None if the job is not for the disk cache. `debug` is there to show the compiling.

    A user's passes could depend on anything, so they always run, and the plan that they lead to stands for them.
    """
    if job.options.debug or disk_cache.folder_of(job.options) is None or users_passes(job.options, "tile", job.target):
        return None
    try:
        return encoding.encode(
            (replace(job, options=replace(job.options, cache_dir="", passes=()), winners=None), plan)
        )
    except encoding.NotPlainError:  # such as a user's composite, whose decomposition could depend on anything
        return None


def target_for(options: Options, target: Target | None = None) -> Target:
    """The host, or `target`, with the cores that the options allow, or else with this rank's share of them."""
    target, threads = target or CPU.target(), options.threads or shared_cores[0]
    return replace(target, cores=min(threads, target.cores)) if threads and target.device == CPU.name else target


@lru_cache(maxsize=CACHED_FUNCTIONS)
@phase("loading", "disk cache")
def compile_function(
    function: Function,
    options: Options,
    updates: Updates = (),
    constants: frozenset[int] = frozenset(),
    device: str = "cpu",
) -> Compiled:
    """`updates` pairs results with the parameters that they are written over; `constants` seldom change.

    An updated parameter overlaps no other argument. Every index check and loop runs before any update is written.
    """
    job = Job(function, target_for(options, running_target(device, options.target)), options, updates, constants)
    plan = plan_function(job := with_search_done(job)) if options.passes else None
    key = _disk_key(job, plan)
    if key and (entry := disk_cache.read(key, options)):
        with suppress(DeviceError):  # a driver may refuse what a newer one has compiled
            winners, _, code = entry.partition(b"\n")  # the search's own cache may have lost or replaced them
            blueprint = Blueprint.from_bytes(code, device_named(device))
            statistics.functions_loaded += 1
            return Compiled(replace(job, winners=winners or None), blueprint)
    compiled = Compiled(job := with_search_done(job), plan=plan)
    if key:
        disk_cache.write(key, (job.winners or b"") + b"\n" + compiled.blueprint.to_bytes(), options)
    return compiled
