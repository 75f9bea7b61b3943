"""Takes the compiler's own passes and the options. Gives the passes to run: by level and target, with the user's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jitgrad.engine.devices import require_target_names
from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import upper
from jitgrad.ir.printer import format_type
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.verify import verify_graph, verify_kernel, verify_tiles
from jitgrad.ir.verify.addresses import verify_addresses
from jitgrad.rewrite import Pass, PassManager, PatternMatcher, graph_rewrite
from jitgrad.rewrite.passes import passes_in
from jitgrad.rewrite.simplify.values import may_raise
from jitgrad.schedule.legality import check_schedule
from jitgrad.schedule.plan import Kernel, Plan
from jitgrad.settings import Options

LEVELS: dict[str, type] = {"graph": UOp, "schedule": Plan, "tile": TileKernel}
"""The levels at which a user's pass can run, and what it takes and gives there."""


def each_kernel(plan: Plan, change: Callable[[UOp], UOp]) -> Plan:
    """The plan with its own kernels' bodies changed. Those in loops and groups go through the passes on their own."""
    return plan.with_steps(replace(s, body=change(s.body)) if isinstance(s, Kernel) else s for s in plan.steps)


def users_passes(options: Options, level: str, target: Target) -> list[Pass]:
    """Those of one level that are for this target."""
    passes = passes_in(options.passes)
    for step in passes:
        if step.level not in LEVELS:
            raise ValueError(f"pass {step.name}: unknown level {step.level!r}; the levels are {', '.join(LEVELS)}")
        require_target_names(step.targets, f"pass {step.name}: ")
    return [step for step in passes if step.level == level and _applies(step, options, target)]


def selected(own: PassManager, level: str, options: Options, target: Target) -> PassManager:
    """Those of `own` that the options and the target call for, and the user's of `level`."""
    manager = PassManager((step for step in own.passes if _applies(step, options, target)), own.verifiers)
    for step in users_passes(options, level, target):
        manager.add(replace(step, run=partial(run_checked, step)))
    return manager


def _applies(step: Pass, options: Options, target: Target) -> bool:
    return step.optimize <= options.optimize and not (step.targets and set(step.targets).isdisjoint(target.names))


def run_checked(step: Pass, ir: Any, context: Any) -> Any:
    """Run a user's pass. What it gives is always verified, since code from a broken IR could write anywhere."""
    try:
        result = _run(step, ir, context)
    except Exception as error:
        error.add_note(f"in pass {step.name}")
        raise
    if not isinstance(result, kind := LEVELS[step.level]):
        raise TypeError(f"pass {step.name} must return a {kind.__name__}, not {type(result).__name__}")
    try:
        _CHECKS[step.level](ir, result, context)
    except CompilerError as error:
        raise CompilerError(f"after pass {step.name}: {error}") from None
    return result


def _run(step: Pass, ir: Any, context: Any) -> Any:
    if not isinstance(step.run, PatternMatcher) or isinstance(ir, UOp):
        return step(ir, context)
    rewrite = partial(graph_rewrite, matcher=step.run, ctx=context)
    return each_kernel(ir, rewrite) if isinstance(ir, Plan) else replace(ir, body=rewrite(ir.body))


def _check_graph(before: UOp, after: UOp, context: Any) -> None:
    if after.op is not Ops.SINK or [(n.dtype, n.shape) for n in after.src] != [(n.dtype, n.shape) for n in before.src]:
        old, new = (", ".join(map(format_type, n.src if n.op is Ops.SINK else ())) for n in (before, after))
        raise CompilerError(f"the graph must stay a SINK of the results ({old}), but gives ({new})")
    verify_graph(after.src)
    known = set(before.toposort())
    inputs = set(context.function.params) if context else known
    for node in after.toposort():
        if node.op in (Ops.PARAM, Ops.BUFFER) and node not in inputs:
            raise CompilerError(f"the graph reads a {format_type(node)} {node.op.name} that is not among its inputs")
        if node.op in (Ops.GATHER, Ops.SCATTER) and node not in known:
            _check_indices(node)


def _check_indices(node: UOp) -> None:
    """An index under a CHECK may be anything, since the call ends before it is used."""
    shape = node.src[0].shape
    for index, extent in zip(node.src[len(node.src) - len(shape) :], shape, strict=True):
        if (index.vmax < 0 or index.vmin >= upper(extent) > 0) and 0 not in index.shape and not may_raise(index):
            raise CompilerError(f"a {node.op.name} has indices from {index.vmin} to {index.vmax} for {extent} elements")


def _check_plan(before: Plan, after: Plan, context: Any) -> None:
    if (after.inputs, after.outputs) != (before.inputs, before.outputs):
        raise CompilerError("the plan must keep its inputs and its outputs")
    known = {(step.body, step.schedule) for step in before.steps if isinstance(step, Kernel)}
    for step in after.steps:
        if isinstance(step, Kernel) and (step.body, step.schedule) not in known:
            verify_kernel(step.body)
            verify_addresses(step.body)
            if step.schedule:
                check_schedule(step, step.schedule, context.target)


def _check_tiles(before: TileKernel, after: TileKernel, context: Any) -> None:
    if not set(after.arguments) <= set(before.arguments):
        raise CompilerError("a tile kernel cannot take other arguments than it was given")
    verify_tiles(after, context.target)
    verify_addresses(after)


_CHECKS: dict[str, Callable[[Any, Any, Any], None]] = {
    "graph": _check_graph,
    "schedule": _check_plan,
    "tile": _check_tiles,
}
