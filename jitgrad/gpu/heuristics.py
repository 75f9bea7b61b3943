"""The schedule that a GPU proposes for a kernel, from the facts in the target record."""

from __future__ import annotations

from jitgrad.gpu.sweep_schedule import SweepPlanner
from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel


def propose_schedule(kernel: Kernel, target: Target, constants: frozenset[UOp], may_pack: bool = True) -> Schedule:
    """`constants` are the buffers whose packing costs nothing at each call."""
    return SweepPlanner(kernel, target).schedule()
