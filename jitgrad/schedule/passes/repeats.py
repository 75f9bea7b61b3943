"""Keeps each turn of a loop short: takes plans with loops or of loops' bodies, and gives them with less in a turn."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from jitgrad.ir import UOp
from jitgrad.schedule.passes.inplace import copied
from jitgrad.schedule.plan import Group, Kernel, Plan, Repeat, Step, by_number
from jitgrad.schedule.ranges import estimate

MIN_ALTERNATED = 1024
"""A copy of fewer elements takes about as long as starting its kernel."""


def count_apart(body: Plan) -> Plan:
    """In a kernel of its own, the count of the turns goes up in place once the others have read it."""
    count = body.outputs[-1]
    return body.with_steps(
        replace(step, alone=True) if isinstance(step, Kernel) and count in step.writes else step for step in body.steps
    )


def hoist_from_loops(plan: Plan) -> Plan:
    """What a loop's body prepares from operands that it does not change is done before the loop, which then takes
    the results as further operands."""
    return plan.expanded(lambda step: _hoisted(step, plan))


def _hoisted(step: Step, plan: Plan) -> Iterator[Step]:
    if isinstance(step, Repeat) and (early := step.body.preparation):
        condition, body = step.condition, step.body
        written = by_number({memory for each in early for memory in each.writes})
        outside = {memory: plan.new_buffer(memory.dtype, memory.arg.size) for memory in written}
        names = dict(zip(body.inputs, step.operands, strict=True)) | outside
        yield from (each.renamed(names) for each in early)
        read = {memory for each in body.steps for memory in each.reads}
        passed = [memory for memory in written if memory in read]
        unread = (condition.new_buffer(memory.dtype, memory.arg.size) for memory in passed)
        step = replace(
            step,
            operands=(*step.operands, *map(outside.__getitem__, passed)),
            condition=replace(condition, inputs=(*condition.inputs, *unread)),
            body=replace(body, inputs=(*body.inputs, *passed), preparation=()),
        )
    yield step


def alternate_buffers(plan: Plan) -> Plan:
    """A body that cannot write its state in place, such as a stencil, ends by copying it back. If the turns are known,
    each does two steps instead, there and back."""
    return plan.expanded(lambda step: _alternated(step, plan))


def _copies_back(body: Plan) -> dict[UOp, tuple[UOp, Step]]:
    """By its source, the destination and the step of each copy at a body's end."""
    writers, found = body.writer_counts(), {}
    for step in reversed(body.steps):
        if (copy := copied(step)) is None or copy[0] in body.inputs:
            break
        if writers[copy[1]] == 1 and estimate(copy[1].arg.size) >= MIN_ALTERNATED:
            found[copy[0]] = copy[1], step
    return found


def _alternated(step: Step, plan: Plan) -> Iterator[Step]:
    if isinstance(step, Repeat) and isinstance(step.turns, int) and (copies := _copies_back(body := step.body)):
        if step.turns % 2:
            yield from _again(body.steps, dict(zip(body.inputs, step.operands, strict=True)), plan)
        dropped = {copy for _, copy in copies.values()}
        there = [each for each in body.steps if each not in dropped]
        names = {memory: memory for memory in body.inputs}
        for new, (old, _) in copies.items():
            names[new], names[old] = old, new
        twice = body.with_steps([*there, *_again(there, names, body)])
        step = replace(step, body=twice, turns=step.turns // 2)
    yield step


def _again(steps: Sequence[Step], names: Mapping[UOp, UOp], plan: Plan) -> list[Step]:
    """The steps over other buffers: those in `names`, and otherwise new ones of `plan`."""
    local = {memory for step in steps if isinstance(step, Group) for memory in step.local}
    used = by_number(local.union(*(step.reads | step.writes for step in steps)))
    renamed = {memory: names.get(memory) or plan.new_buffer(memory.dtype, memory.arg.size) for memory in used}
    return [step.renamed(renamed) for step in steps]
