"""Takes a plan whose steps have their final order. Gives it with each transfer finished as late as can be, so that the
kernels in between run while its bytes travel."""

from __future__ import annotations

from jitgrad.ir import UOp
from jitgrad.schedule.plan import HostCall, Plan, Step, by_number, may_fail


def overlap_transfers(plan: Plan) -> Plan:
    """No transfer stays under way across a check or a loop, where the call could end and give up its memory."""
    steps: list[Step] = []
    put_off: dict[UOp, HostCall] = {}
    """The waits that have not been placed yet, by the buffer that their transfer fills."""
    reading: dict[UOp, set[UOp]] = {}
    """For each buffer that is being sent, the results of those transfers."""
    for step in plan.steps:
        if isinstance(step, HostCall) and step.finishes:
            put_off[step.result] = step
            reading.setdefault(step.source, set()).add(step.result)
            continue
        needed = step.reads.union(step.writes, *(reading.pop(memory, ()) for memory in step.writes))
        due = list(put_off) if may_fail(step) and not isinstance(step, HostCall) else needed & put_off.keys()
        steps += (*map(put_off.pop, by_number(due)), step)
    return plan.with_steps([*steps, *put_off.values()])
