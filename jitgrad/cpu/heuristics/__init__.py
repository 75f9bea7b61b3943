"""The schedule that the CPU proposes for a kernel, from the facts in the target record."""

from __future__ import annotations

from dataclasses import replace

from jitgrad.cpu.heuristics.contract import ContractPlanner
from jitgrad.cpu.heuristics.sweeps import SweepPlanner
from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel

SWEEP_PENALTY = 1.3
"""A sweep's estimate counts instructions alone, while a contraction's includes moving its operands."""


def propose_schedule(kernel: Kernel, target: Target, constants: frozenset[UOp], may_pack: bool = True) -> Schedule:
    """`constants` are the buffers whose packing costs nothing at each call."""
    axes = Axes(kernel)
    planner: SweepPlanner | ContractPlanner = SweepPlanner(axes, target, may_pack)
    if axes.contraction:
        blocked = ContractPlanner(kernel, axes.contraction, target, constants, may_pack)
        planner = blocked if blocked.cycles < SWEEP_PENALTY * planner.cycles else planner
    return replace(planner.schedule(), cycles=int(planner.cycles), serial=target.cores == 1)
