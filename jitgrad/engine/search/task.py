"""What is searched: given a scheduled plan, its kernels in canonical form, so that equal ones are searched once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.passes.packing import constant_buffers
from jitgrad.schedule.plan import Kernel, Plan
from jitgrad.schedule.space import Task

Revise = Callable[[Plan, Target], Plan]


@dataclass(frozen=True)
class Use:
    """A task in a plan. `buffers` gives the plan's buffer for each of the task's."""

    task: Task
    buffers: Mapping[UOp, UOp]


def uses_in(plan: Plan, target: Target) -> dict[Kernel, Use]:
    """The plan's own kernels that run at each call, in order. Loops and groups have plans of their own."""
    constants, uses = constant_buffers(plan), {}
    for step in plan.steps:
        if isinstance(step, Kernel) and step.schedule and not step.writes <= constants:
            canonical, buffers = step.canonical()
            assert canonical.schedule is not None
            fixed = frozenset(name for name, buffer in buffers.items() if buffer in constants)
            uses[step] = Use(Task(canonical.body, canonical.schedule, target, fixed), buffers)
    return uses


def with_winners(winners: Mapping[Task, Schedule], plan: Plan, target: Target) -> Plan:
    changed = {
        kernel: replace(kernel, schedule=replace(winners[use.task].over(use.buffers), cycles=use.task.default.cycles))
        for kernel, use in uses_in(plan, target).items()
        if use.task in winners
    }
    return plan.with_steps(changed.get(step, step) if isinstance(step, Kernel) else step for step in plan.steps)
