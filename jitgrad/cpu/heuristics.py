"""The schedule that the CPU proposes for a kernel, from the facts in the target record."""

from __future__ import annotations

from dataclasses import replace

from jitgrad.cpu.contract_schedule import ContractPlanner
from jitgrad.cpu.sweep_schedule import SweepPlanner
from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.contraction import Contraction
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel

SWEEP_PENALTY = 1.5
"""A sweep's estimate counts instructions alone, while a contraction's includes moving its operands."""


def propose_schedule(kernel: Kernel, target: Target, constants: frozenset[UOp], may_pack: bool = True) -> Schedule:
    """`constants` are the buffers whose packing costs nothing at each call."""
    schedule, cycles = SweepPlanner(kernel, target, constants, may_pack).schedule()
    domains = {frozenset(store.bound_ranges) for store in kernel.body.src}
    if len(domains) == 1 and not kernel.is_ordered and (contraction := Contraction.find(kernel.body, *domains)):
        planner = ContractPlanner(kernel, contraction, target, constants, may_pack)
        if planner.cycles < SWEEP_PENALTY * cycles:
            schedule, cycles = planner.schedule(), planner.cycles
    return replace(schedule, cycles=int(cycles), serial=target.cores == 1)
