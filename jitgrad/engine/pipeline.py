"""The one list of passes: from a graph to a plan of scheduled kernels, and from each kernel to tile IR."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jitgrad.engine.devices import device_named
from jitgrad.engine.search import Revise, Rig, Runner, search_function
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Function
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.uop import sink
from jitgrad.ir.verify import verify_graph, verify_kernel, verify_tiles
from jitgrad.ops.control import share_scans
from jitgrad.ops.neural.convolution import Convolution, WeightGradient
from jitgrad.ops.neural.winograd import winograd
from jitgrad.rewrite import Pass, PassManager, PatternMatcher, UPat, graph_rewrite
from jitgrad.rewrite.composites import lower_composites
from jitgrad.rewrite.fma import fuse_multiply_add
from jitgrad.rewrite.simplify import simplify
from jitgrad.rewrite.widening import widen_late
from jitgrad.schedule.algebra import closed_forms
from jitgrad.schedule.chaining import chain_kernels
from jitgrad.schedule.fusion import fuse_kernels
from jitgrad.schedule.grouping import group_kernels
from jitgrad.schedule.inplace import drop_copies, update_in_place
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.ordered import block_ordered
from jitgrad.schedule.packing import constant_buffers, prepare_constants, stage_ahead
from jitgrad.schedule.plan import Kernel, Plan
from jitgrad.schedule.rangeify import Updates, rangeify
from jitgrad.schedule.reshaping import renumber_ranges, simplify_ranges
from jitgrad.schedule.splitting import limit_arguments, split_reductions
from jitgrad.schedule.starts import share_constants, share_starts
from jitgrad.settings import Options
from jitgrad.tile.lower import lower_kernel
from jitgrad.tile.maths import expand_maths

Observer = Callable[[Pass, Any, float], None]


@dataclass(frozen=True)
class Job:
    """What the passes need to know besides the IR."""

    function: Function
    target: Target
    options: Options
    updates: Updates = ()
    constants: frozenset[int] = frozenset()
    revise: Revise | None = None
    """A change to the schedules that the heuristics chose, in the function's plan and in each one inside it."""


def _fast_convolution(ctx: Job, node: UOp) -> UOp | None:
    if not isinstance(node.arg, (Convolution, WeightGradient)) or not device_named(ctx.target.device).uses_winograd:
        return None
    under = node.src[1].toposort(lambda each: each.op is not Ops.COMPOSITE and each.op is not Ops.REDUCE)
    fixed = all(each.arg.number in ctx.constants for each in under if each.op is Ops.PARAM)
    return winograd(node, fixed and all(each.op not in (Ops.COMPOSITE, Ops.REDUCE) for each in under))


fast_algorithms = PatternMatcher([(UPat(Ops.COMPOSITE, name="node"), _fast_convolution)])


def _rangeify(graph: UOp, job: Job) -> Plan:
    def plan_loop(function: Function, updates: Updates) -> Plan:
        return plan_function(Job(function, job.target, job.options, updates, revise=job.revise))

    return rangeify(Function(job.function.params, graph.src), job.updates, job.constants, job.target, plan_loop)


def _group_kernels(plan: Plan, job: Job) -> Plan:
    if not (device := device_named(job.target.device)).groups_kernels:
        return chain_kernels(plan, lambda k: bool(device.propose_schedule(k, job.target, frozenset(), False).pipeline))
    one_core = replace(job, target=replace(job.target, cores=1))
    return group_kernels(plan, job.target, lambda inner: PLAN_PASSES.run(inner, one_core, bool(job.options.verify)))


def _each_kernel(change: Callable[[UOp], UOp]) -> Callable[[Plan, Job], Plan]:
    def run(plan: Plan, job: Job) -> Plan:
        return plan.with_steps(replace(s, body=change(s.body)) if isinstance(s, Kernel) else s for s in plan.steps)

    return run


def _choose_schedules(may_pack: bool) -> Callable[[Plan, Job], Plan]:
    def run(plan: Plan, job: Job) -> Plan:
        constants = constant_buffers(plan)

        def scheduled(kernel: Kernel) -> Kernel:
            canonical, buffers = kernel.canonical()
            fixed = frozenset(name for name, buffer in buffers.items() if buffer in constants)
            return replace(kernel, schedule=_proposal(canonical.body, job.target, fixed, may_pack).over(buffers))

        return plan.with_steps(scheduled(s) if isinstance(s, Kernel) and not s.schedule else s for s in plan.steps)

    return run


@lru_cache(maxsize=1024)
def _proposal(body: UOp, target: Target, constants: frozenset[UOp], may_pack: bool) -> Schedule:
    return device_named(target.device).propose_schedule(Kernel(body), target, constants, may_pack)


def _verify_plan(plan: Plan) -> None:
    for step in (*plan.preparation, *plan.steps):
        if isinstance(step, Kernel):
            verify_kernel(step.body)


_VERIFIERS: dict[str, Callable[[Any], None]] = {
    "graph": lambda graph: verify_graph(graph.src),
    "schedule": _verify_plan,
    "tile": verify_tiles,
}

STAGING_PASSES = PassManager(
    [
        Pass("stage ahead", "schedule", lambda plan, job: stage_ahead(plan)),
        Pass("schedule the staging", "schedule", _choose_schedules(may_pack=False)),
        Pass("prepare constants", "schedule", lambda plan, job: prepare_constants(plan)),
    ],
    _VERIFIERS,
)
"""A search also runs these on each candidate."""

PLAN_PASSES = PassManager(
    [
        Pass("closed forms", "schedule", _each_kernel(lambda body: graph_rewrite(body, closed_forms))),
        Pass("simplify ranges", "schedule", _each_kernel(simplify_ranges)),
        Pass("drop copies", "schedule", lambda plan, job: drop_copies(plan)),
        Pass("split reductions", "schedule", lambda plan, job: split_reductions(plan, job.target)),
        Pass("block scans and scatters", "schedule", lambda plan, job: block_ordered(plan, job.target)),
        Pass("limit arguments", "schedule", lambda plan, job: limit_arguments(plan, job.target)),
        Pass("fuse kernels", "schedule", lambda plan, job: fuse_kernels(plan, job.target)),
        Pass("update in place", "schedule", lambda plan, job: update_in_place(plan)),
        Pass("number ranges", "schedule", _each_kernel(renumber_ranges)),
        Pass("share starts", "schedule", lambda plan, job: share_starts(plan, job.target)),
        Pass("share constants", "schedule", lambda plan, job: share_constants(plan, job.target)),
        Pass("choose schedules", "schedule", _choose_schedules(may_pack=True)),
        Pass("revise schedules", "schedule", lambda plan, job: job.revise(plan, job.target) if job.revise else plan),
        *STAGING_PASSES.passes,
    ],
    _VERIFIERS,
)
"""These also run on the kernels of each group."""

FUNCTION_PASSES = PassManager(
    [
        Pass("share scans", "graph", lambda graph, job: share_scans(graph)),
        Pass("decompose", "graph", fast_algorithms + lower_composites),
        Pass("simplify", "graph", simplify),
        Pass(
            "widen late", "graph", lambda graph, job: graph_rewrite(graph, widen_late) if job.target.is_gpu else graph
        ),
        Pass("fuse multiply-adds", "graph", lambda graph, job: fuse_multiply_add(graph)),
        Pass("rangeify", "schedule", _rangeify),
        Pass("group kernels", "schedule", _group_kernels),
        *PLAN_PASSES.passes,
    ],
    _VERIFIERS,
)

KERNEL_PASSES = PassManager(
    [
        Pass("build tiles", "tile with maths", lambda kernel, target: lower_kernel(kernel.body, kernel.schedule)),
        Pass("expand maths", "tile", lambda tiles, target: replace(tiles, body=expand_maths(tiles.body, target))),
    ],
    _VERIFIERS,
)


def _searched(job: Job) -> Job:
    """The job with the schedules that a search finds, starting from those that it would have had."""
    settled = replace(job, options=replace(job.options, beam=0, grid=()))

    def then(revise: Revise) -> Job:
        first = job.revise or (lambda plan, target: plan)
        return replace(settled, revise=lambda plan, target: revise(first(plan, target), target))

    device = Runner(lambda kernel, target: build_tiles(kernel, target, job.options), device_named(job.target.device))
    rig = Rig(device, lambda plan, target: STAGING_PASSES.run(plan, replace(settled, target=target)))
    return then(search_function(lambda revise: plan_function(then(revise)), rig, job.options))


def plan_function(job: Job, observe: Observer | None = None) -> Plan:
    job = _searched(job) if job.options.beam or job.options.grid else job
    plan: Plan = FUNCTION_PASSES.run(sink(job.function.results), job, bool(job.options.verify), observe)
    return plan


def build_tiles(kernel: Kernel, target: Target, options: Options) -> TileKernel:
    tiles: TileKernel = KERNEL_PASSES.run(kernel, target, bool(options.verify))
    if options.verify and target.is_gpu:
        verify_tiles(tiles, target)
    return tiles
