"""The schedule that a GPU proposes for a kernel, from the facts in the target record."""

from __future__ import annotations

from jitgrad.gpu.heuristics.attention import propose_chain
from jitgrad.gpu.heuristics.contract import propose_contraction
from jitgrad.gpu.heuristics.sweeps import SweepPlanner
from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.attention import Chain
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel


def propose_schedule(kernel: Kernel, target: Target, constants: frozenset[UOp], may_pack: bool = True) -> Schedule:
    """`constants` are the buffers whose packing costs nothing at each call."""
    schedule = None
    if contraction := Axes(kernel).contraction:
        schedule = propose_contraction(kernel, contraction, target, constants, may_pack)
    elif chain := Chain.find(kernel.body):
        schedule = propose_chain(chain, target)
    return schedule or SweepPlanner(kernel, target).schedule()
