"""Takes a plan whose steps have their final order. Gives it with each transfer finished as late as can be, so that the
kernels in between run while its bytes travel."""

from __future__ import annotations

from dataclasses import replace

from jitgrad.ir import UOp
from jitgrad.schedule.plan import HostCall, Plan, Step, may_fail


def overlap_transfers(plan: Plan) -> Plan:
    """None stays under way across a check or a loop, where the call could end and give up its memory."""
    steps: list[Step] = []
    under_way: dict[UOp, HostCall] = {}
    """By result, oldest first."""
    reading: dict[UOp, set[UOp]] = {}
    """By source, their results."""
    for step in plan.steps:
        needed = step.reads.union(step.writes, *(reading.pop(memory, ()) for memory in step.writes))
        ends_all = may_fail(step) and not isinstance(step, HostCall)
        due = list(under_way) if ends_all else sorted(needed & under_way.keys(), key=lambda memory: memory.arg.number)
        steps += (*map(under_way.pop, due), step)
        if isinstance(step, HostCall) and step.transfer.kind != "agree":
            under_way[step.result] = replace(step, finishes=True)
            reading.setdefault(step.source, set()).add(step.result)
    return plan.with_steps([*steps, *under_way.values()])
