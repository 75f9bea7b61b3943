"""Work that is done ahead of its kernel: operands laid out anew, and whatever depends on constant inputs alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import ceil_div, divide, index_of, node_of, nonnegative
from jitgrad.schedule.loops import Place, Stage
from jitgrad.schedule.plan import Kernel, Plan, Step, may_fail, spill, writes_only
from jitgrad.schedule.ranges import extent_of, guard_loads, new_range, nodes_of, reindex
from jitgrad.schedule.reshaping import renumber_ranges, simplify_ranges, unused_numbers


def stage_ahead(plan: Plan) -> Plan:
    """Give each stage at `Place.PROGRAM` a kernel of its own, which has no schedule yet."""
    return plan.expanded(lambda step: _with_packing(step, plan))


def _with_packing(step: Step, plan: Plan) -> Iterator[Step]:
    if isinstance(step, Kernel) and (schedule := step.schedule):
        loads: dict[UOp, UOp] = {}
        for stage in schedule.stages:
            if stage.place is Place.PROGRAM:
                written, loads[stage.value] = _pack(stage, step, plan)
                need = "wants it in another order" if stage.value.op is Ops.LOAD else "would compute it many times"
                packing = Kernel.of(written, like=step, reason=f"the kernel that reads it {need}")
                yield replace(packing, body=renumber_ranges(simplify_ranges(packing.body)))
        if loads:
            step = replace(step, body=reindex(step.body, loads), schedule=schedule.over(loads))
    yield step


def _pack(stage: Stage, kernel: Kernel, plan: Plan) -> tuple[UOp, UOp]:
    """The store that packs a value in the order that its kernel's loops read it, and the load of the result."""
    assert kernel.schedule is not None and stage.axis is not None
    value, axis = stage.value, stage.axis
    depth = {loop.axis: place for place, loop in enumerate(kernel.schedule.loops)}
    others = sorted(value.ranges - {axis}, key=lambda other: depth[other])
    if stage.width is None:
        return spill(value, [*others, axis], plan)
    numbers = unused_numbers(kernel.body)
    panel = new_range(next(numbers), ceil_div(extent_of(axis), stage.width))
    lane = new_range(next(numbers), stage.width)
    place = index_of(panel) * stage.width + index_of(lane)
    value = reindex(value, {axis: node_of(place)})
    value = guard_loads(value, lane, nonnegative(extent_of(axis) - 1 - place))
    reduced = {bound for node in kernel.folds for bound in node.bound_ranges}
    order = [*(a for a in others if a not in reduced), panel, *(a for a in others if a in reduced), lane]
    written, read = spill(value, order, plan)
    which, within = divide(index_of(axis), stage.width)
    return written, reindex(read, {panel: node_of(which), lane: node_of(within)})


def constant_buffers(plan: Plan) -> frozenset[UOp]:
    """The constant inputs, and the temporaries that kernels compute from those alone."""
    if not plan.constants:
        return frozenset()
    constant = set(plan.constants)
    writers = plan.writer_counts()
    changing = {*plan.inputs, *plan.outputs}
    for step in plan.steps:
        if may_fail(step):  # a kernel after a check may rely on it for its addresses
            changing.update(
                m for later in plan.steps if isinstance(later, Kernel) and _gathers(later) for m in later.writes
            )
            break
    for step in plan.steps:
        alone = all(writers[memory] == 1 for memory in step.writes) and step.writes.isdisjoint(changing)
        if isinstance(step, Kernel) and alone and step.reads <= constant and not _varies_by_size(step):
            constant |= step.writes
    return frozenset(constant)


def _varies_by_size(kernel: Kernel) -> bool:
    return not dict(kernel.given).keys() >= set(nodes_of(kernel.body, Ops.SIZE))


def _gathers(kernel: Kernel) -> bool:
    return any(node.op is Ops.LOAD for access in kernel.accesses for node in access.src[1].toposort())


def prepare_constants(plan: Plan) -> Plan:
    """Move the kernels that depend on constants alone out of the call, so that weights are packed once."""
    constant = constant_buffers(plan)
    early = [step for step in plan.steps if writes_only(step, constant)]
    moved = set(early)
    return replace(plan.with_steps(step for step in plan.steps if step not in moved), preparation=tuple(early))
