"""The one list of passes: from a graph to a plan of scheduled kernels, and from each kernel to tile IR."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jitgrad.autodiff.scans import products_ahead
from jitgrad.engine.devices import device_named
from jitgrad.engine.search import Outcome, Revise, Rig, Runner, search_function
from jitgrad.engine.selection import each_kernel, selected, users_passes
from jitgrad.ir import Ops, UOp
from jitgrad.ir.opcodes import MOVEMENT
from jitgrad.ir.payloads import Function, Index
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.uop import sink
from jitgrad.ir.verify import verify_graph, verify_kernel, verify_tiles
from jitgrad.ops.collective_order import merge_reductions, order_collectives
from jitgrad.ops.contraction import Contraction
from jitgrad.ops.control import share_scans
from jitgrad.ops.custom import Custom
from jitgrad.ops.neural.convolution import Convolution, WeightGradient
from jitgrad.ops.neural.recognition import recognize_layers
from jitgrad.ops.neural.winograd import winograd
from jitgrad.ops.pairing import in_pairs
from jitgrad.rewrite import Pass, PassManager, PatternMatcher, UPat, graph_rewrite
from jitgrad.rewrite.composites import lower_composites
from jitgrad.rewrite.fma import fuse_multiply_add
from jitgrad.rewrite.passes import tallying
from jitgrad.rewrite.simplify import simplify
from jitgrad.rewrite.widening import widen_late
from jitgrad.runtime.recording import phase
from jitgrad.schedule.analysis.matrices import units_for
from jitgrad.schedule.loops import Dots, Schedule
from jitgrad.schedule.passes.attention_fusion import chain_kernels, summed_alike
from jitgrad.schedule.passes.closed_forms import closed_forms
from jitgrad.schedule.passes.code_sharing import share_constants, share_starts
from jitgrad.schedule.passes.fusion import fuse_kernels
from jitgrad.schedule.passes.grouping import group_kernels
from jitgrad.schedule.passes.inplace import drop_copies, update_in_place
from jitgrad.schedule.passes.members import separate_members, suits_one_core
from jitgrad.schedule.passes.ordered import block_ordered
from jitgrad.schedule.passes.overlap import overlap_transfers
from jitgrad.schedule.passes.packing import constant_buffers, prepare_constants, stage_ahead
from jitgrad.schedule.passes.repeats import alternate_buffers, count_apart, hoist_from_loops
from jitgrad.schedule.passes.splitting import limit_arguments, split_reductions
from jitgrad.schedule.plan import Handwritten, Kernel, Plan, Updates, unseal
from jitgrad.schedule.rangeify.kernels import rangeify
from jitgrad.schedule.reshaping import renumber_ranges, simplify_ranges
from jitgrad.settings import Options
from jitgrad.tile.lower import lower_kernel
from jitgrad.tile.maths import expand_maths

_BEFORE_SCHEDULES = 100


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
    winners: bytes | None = None
    """What the search that the options ask for has found. With it, planning again gives the same plan."""
    turns: Index | None = None
    """If the function is the body of a loop that is known to turn so often. Its last result is then the count."""


@dataclass(frozen=True)
class KernelJob:
    """What the tile level's passes need to know besides the IR."""

    target: Target
    options: Options


def _fast_product(ctx: Job, node: UOp) -> UOp | None:
    has_instruction = "avx2" in ctx.target.features
    return in_pairs(node) if ctx.options.optimize >= 3 and has_instruction and type(node.arg) is Contraction else None


def _fast_convolution(ctx: Job, node: UOp) -> UOp | None:
    if not isinstance(node.arg, (Convolution, WeightGradient)):
        return None
    if ctx.options.optimize < 3:
        return None
    operands = (each.toposort(lambda moved: moved.op in MOVEMENT)[0] for each in node.src[:2])
    if units_for(list(operands), ctx.target) != [Dots.THREAD]:  # tensor cores are faster still
        return None
    under = node.src[1].toposort(lambda each: each.op is not Ops.COMPOSITE and each.op is not Ops.REDUCE)
    fixed = all(each.arg.number in ctx.constants for each in under if each.op is Ops.PARAM)
    fixed = fixed and all(each.op not in (Ops.COMPOSITE, Ops.REDUCE) for each in under)
    return winograd(node, fixed, device_named(ctx.target.device).groups_kernels)


fast_algorithms = PatternMatcher(
    [(UPat(Ops.COMPOSITE, name="node"), rule) for rule in (_fast_product, _fast_convolution)]
)
lowerings = PatternMatcher(
    [(UPat.composite(Custom).named("node"), lambda ctx, node: node.arg.lower(ctx.target, *node.src), "lower_custom")]
)


def _rangeify(graph: UOp, job: Job) -> Plan:
    def plan_loop(function: Function, updates: Updates, constants: frozenset[int], turns: Index | None) -> Plan:
        return _planned(Job(function, job.target, job.options, updates, constants, job.revise, turns=turns))

    plan = rangeify(Function(job.function.params, graph.src), job.updates, job.constants, job.target, plan_loop)
    return plan if job.turns is None else count_apart(plan)


def _group_kernels(plan: Plan, job: Job) -> Plan:
    if not (device := device_named(job.target.device)).groups_kernels:
        return chain_kernels(plan, lambda k: bool(device.propose_schedule(k, job.target, frozenset(), False).pipeline))
    return group_kernels(plan, job.target, lambda inner: _run_plan_passes(inner, _for_one_block(job)))


def _for_one_block(job: Job) -> Job:
    return replace(job, target=replace(job.target, cores=1), turns=None)


def _separate_members(plan: Plan, job: Job) -> Plan:
    if job.turns is None or not device_named(job.target.device).groups_kernels:
        return plan
    passes = selected(PLAN_PASSES, "schedule", job.options, job.target)
    later = PassManager((step for step in passes.passes if step.priority > _BEFORE_SCHEDULES), _VERIFIERS)
    counter, verify = plan.inputs[len(job.updates) - 1], bool(job.options.verify)
    return separate_members(plan, counter, job.turns, job.target, lambda p: later.run(p, _for_one_block(job), verify))


def _each_kernel(change: Callable[[UOp], UOp]) -> Callable[[Plan, Job], Plan]:
    return lambda plan, job: each_kernel(plan, change)


def _choose_schedules(may_pack: bool) -> Callable[[Plan, Job], Plan]:
    def run(plan: Plan, job: Job) -> Plan:
        constants = constant_buffers(plan)
        is_light = job.turns is not None and suits_one_core(plan, job.target)

        def scheduled(kernel: Kernel) -> Kernel:
            canonical, buffers = kernel.canonical()
            fixed = frozenset(name for name, buffer in buffers.items() if buffer in constants)
            target = replace(job.target, cores=1) if is_light and not kernel.writes <= constants else job.target
            return replace(kernel, schedule=_proposal(canonical.body, target, fixed, may_pack).over(buffers))

        steps = [scheduled(s) if isinstance(s, Kernel) and not s.schedule else s for s in plan.steps]
        return plan.with_steps(summed_alike(steps))

    return run


@lru_cache(maxsize=1024)
def _proposal(body: UOp, target: Target, constants: frozenset[UOp], may_pack: bool) -> Schedule:
    return device_named(target.device).propose_schedule(Kernel(body), target, constants, may_pack)


def _expand_maths(tiles: TileKernel, job: KernelJob) -> TileKernel:
    return replace(tiles, body=expand_maths(tiles.body, job.target))


def _lower(kernel: Kernel, job: KernelJob) -> TileKernel:
    assert kernel.schedule is not None
    if isinstance(kernel, Handwritten):
        (launch,) = kernel.body.src
        tiles: TileKernel = launch.arg.tiles(launch.src, job.target)
        return tiles
    return lower_kernel(kernel.body, kernel.schedule)


def _verify_plan(plan: Plan) -> None:
    for step in (*plan.preparation, *plan.steps):
        if isinstance(step, Kernel):
            verify_kernel(step.body)


_VERIFIERS: dict[str, Callable[[Any], None]] = {
    "graph": lambda graph: verify_graph(graph.src),
    "schedule": _verify_plan,
    "tile": verify_tiles,
}


def _at(priority: float, *passes: Pass) -> list[Pass]:
    """A user's pass finds its place by these numbers, which docs/rewriting.md lists."""
    return [replace(step, priority=priority) for step in passes]


def _with_target(change: Callable[[Plan, Target], Plan]) -> Callable[[Plan, Job], Plan]:
    return lambda plan, job: change(plan, job.target)


STAGING_PASSES = PassManager(
    _at(
        300,
        Pass("stage ahead", "schedule", lambda plan, job: stage_ahead(plan)),
        Pass("schedule the staging", "schedule", _choose_schedules(may_pack=False)),
        Pass("hoist from loops", "schedule", lambda plan, job: hoist_from_loops(plan), optimize=1),
        Pass("prepare constants", "schedule", lambda plan, job: prepare_constants(plan), optimize=1),
    ),
    _VERIFIERS,
)
"""A search also runs these on each candidate."""

PLAN_PASSES = PassManager(
    _at(
        _BEFORE_SCHEDULES,
        Pass("closed forms", "schedule", _each_kernel(lambda body: graph_rewrite(body, closed_forms)), optimize=1),
        Pass("simplify ranges", "schedule", _each_kernel(simplify_ranges), optimize=1),
        Pass("drop copies", "schedule", lambda plan, job: drop_copies(plan), optimize=1),
        Pass("split reductions", "schedule", _with_target(split_reductions)),
        Pass("block scans and scatters", "schedule", _with_target(block_ordered)),
        Pass("limit arguments", "schedule", _with_target(limit_arguments)),
        Pass("fuse kernels", "schedule", _with_target(fuse_kernels), optimize=2),
        Pass("update in place", "schedule", lambda plan, job: update_in_place(plan)),
        Pass("number ranges", "schedule", _each_kernel(renumber_ranges)),
        Pass("separate members", "schedule", _separate_members, optimize=3),
        Pass("share starts", "schedule", _with_target(share_starts), optimize=1),
        Pass("share constants", "schedule", _with_target(share_constants), optimize=1),
    )
    + _at(
        200,
        Pass("choose schedules", "schedule", _choose_schedules(may_pack=True)),
        Pass("revise schedules", "schedule", lambda plan, job: job.revise(plan, job.target) if job.revise else plan),
    )
    + list(STAGING_PASSES.passes)
    + _at(math.inf, Pass("alternate buffers", "schedule", lambda plan, job: alternate_buffers(plan), optimize=2))
    + _at(math.inf, Pass("overlap transfers", "schedule", lambda plan, job: overlap_transfers(plan), optimize=1)),
    _VERIFIERS,
)
"""These also run on the kernels of each group."""

DECOMPOSE = Pass("decompose", "graph", lowerings + fast_algorithms + lower_composites, priority=100)

FUNCTION_PASSES = PassManager(
    [
        Pass("share scans", "graph", lambda graph, job: share_scans(graph), priority=100, optimize=1),
        Pass("products ahead", "graph", products_ahead, priority=100, optimize=2),
        Pass("recognize layers", "graph", lambda graph, job: recognize_layers(graph), priority=100, optimize=2),
        Pass("merge reductions", "graph", lambda graph, job: merge_reductions(graph), priority=100),
        DECOMPOSE,
        Pass("order collectives", "graph", lambda graph, job: order_collectives(graph), priority=100),
        Pass("simplify", "graph", simplify, priority=200, optimize=1),
        Pass("widen late", "graph", widen_late, priority=300, optimize=1),
        Pass("fuse multiply-adds", "graph", lambda graph, job: fuse_multiply_add(graph), priority=300, optimize=1),
        Pass("rangeify", "schedule", _rangeify),
        Pass("group kernels", "schedule", _group_kernels, optimize=3),
    ],
    _VERIFIERS,
)
"""These come first, and then `PLAN_PASSES`."""

KERNEL_PASSES = PassManager(
    [
        Pass("build tiles", "tile with maths", _lower),
        Pass("expand maths", "tile", _expand_maths, priority=-math.inf),
    ],
    _VERIFIERS,
)


def _run_plan_passes(plan: Plan, job: Job) -> Plan:
    plan = selected(PLAN_PASSES, "schedule", job.options, job.target).run(plan, job, bool(job.options.verify))
    return unseal(plan)


def _planned(job: Job) -> Plan:
    job = _revised(job, _search(job)) if job.options.beam or job.options.grid else job
    passes = selected(FUNCTION_PASSES, "graph", job.options, job.target)
    for step in users_passes(job.options, "graph", job.target):
        if step.priority >= DECOMPOSE.priority:  # what it builds may be composite too
            passes.add(DECOMPOSE, priority=step.priority)
    return _run_plan_passes(passes.run(sink(job.function.results), job, bool(job.options.verify)), job)


def _revised(job: Job, revise: Revise) -> Job:
    """The job without a search, and with one more change to its schedules."""
    first, options = job.revise or (lambda plan, target: plan), replace(job.options, beam=0, grid=())
    return replace(job, options=options, revise=lambda plan, target: revise(first(plan, target), target))


def _search(job: Job) -> Outcome:
    """Starts from the schedules that the job would have had."""
    device = Runner(lambda kernel, target: _tiles(kernel, target, job.options), device_named(job.target.device))
    rig = Rig(device, lambda plan, target: STAGING_PASSES.run(plan, replace(job, target=target)))
    return search_function(lambda revise: _planned(_revised(job, revise)), rig, job.options, job.winners)


def with_search_done(job: Job) -> Job:
    """The job with its `winners`, if it asks for a search and has none."""
    if job.winners is not None or not (job.options.beam or job.options.grid):
        return job
    with phase("rewriting", "search"), tallying(job.options.passes):
        return replace(job, winners=_search(job).entry)


@phase("rewriting", "planning")
def plan_function(job: Job) -> Plan:
    with tallying(job.options.passes):
        return _planned(job)


def build_tiles(kernel: Kernel, target: Target, options: Options) -> TileKernel:
    with tallying(options.passes):
        return _tiles(kernel, target, options)


def _tiles(kernel: Kernel, target: Target, options: Options) -> TileKernel:
    passes = selected(KERNEL_PASSES, "tile", options, target)
    tiles: TileKernel = passes.run(kernel, KernelJob(target, options), bool(options.verify))
    if options.verify and target.is_gpu:
        verify_tiles(tiles, target)
    return tiles
