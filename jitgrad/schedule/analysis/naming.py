"""Takes a kernel and its schedule. Gives the name that its code, the profiler and the search all know it by."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import ceil_div
from jitgrad.schedule.loops import Kind, Schedule
from jitgrad.schedule.ranges import extent_of, nodes_of


def loop_counts(schedule: Schedule) -> list[tuple[Kind, str]]:
    """The kind and the passes of each loop that has several. `n` is a run-time count."""
    counts = [loop.count or ceil_div(extent_of(loop.axis), schedule.block(loop.axis)) for loop in schedule.loops]
    pairs = zip(schedule.loops, counts, strict=True)
    return [(loop.kind, str(count) if isinstance(count, int) else "n") for loop, count in pairs if count != 1]


def kernel_name(body: UOp, schedule: Schedule) -> str:
    """`r` if it reduces and `e` if not, then the passes of each loop: `r_64_32_16_3`. Users name their own."""
    if body.src[0].op is Ops.KERNEL:
        return str(body.src[0].arg.name)
    kind = "r" if nodes_of(body, Ops.FOLD, Ops.SCAN) else "e"
    return "_".join([kind, *(count for _, count in loop_counts(schedule))])
