"""How long calls take on the card, by events between them; and steps, by a kernel that reads the card's clock."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from jitgrad.gpu.driver import Driver, on_card
from jitgrad.gpu.library import builtin_kernel
from jitgrad.gpu.memory import synchronize
from jitgrad.ir.target import Target
from jitgrad.llvm.frames import wait_for_earlier_kernels

MAX_REPEATS = 16
"""An event is good to a tenth of a microsecond, and nothing interrupts a kernel, so more would tell no more."""
_QUEUEING_NANOSECONDS = 30_000  # twice what the host takes over a call and its event
_BUILDING_NANOSECONDS = 400_000  # a first call also builds its graph

PAUSE = """
define ptx_kernel void @pause(i64 %nanoseconds) {
entry:
  %start = call i64 @llvm.nvvm.read.ptx.sreg.globaltimer()
  br label %wait
wait:
  %now = call i64 @llvm.nvvm.read.ptx.sreg.globaltimer()
  %passed = sub i64 %now, %start
  %early = icmp ult i64 %passed, %nanoseconds
  br i1 %early, label %wait, label %done
done:
  ret void
}
"""
_LAP = """
define ptx_kernel void @lap(ptr addrspace(1) %guard, ptr addrspace(1) %last, ptr addrspace(1) %tally) {{
  {wait}
  %unguarded = icmp eq ptr addrspace(1) %guard, null
  br i1 %unguarded, label %read, label %guarded
guarded:
  %word = load i32, ptr addrspace(1) %guard, align 4
  %going = icmp eq i32 %word, 0
  br i1 %going, label %read, label %done
read:
  %now = call i64 @llvm.nvvm.read.ptx.sreg.globaltimer()
  %before = load i64, ptr addrspace(1) %last, align 8
  %old = load <2 x i64>, ptr addrspace(1) %tally, align 16
  %passed = sub i64 %now, %before
  %added = insertelement <2 x i64> <i64 0, i64 1>, i64 %passed, i32 0
  %new = add <2 x i64> %old, %added
  store <2 x i64> %new, ptr addrspace(1) %tally, align 16
  store i64 %now, ptr addrspace(1) %last, align 8
  br label %done
done:
  ret void
}}
"""


def lap_text(target: Target) -> str:
    """The clock ticks every 32 ns from Hopper on, and about every microsecond before that."""
    return _LAP.format(wait="\n".join(wait_for_earlier_kernels(target)))


@on_card
@cache
def lap_kernel(card: Driver) -> Any:
    return builtin_kernel(lap_text(card.target), "lap")


@cache
def _pause(card: Driver) -> Any:
    return builtin_kernel(PAUSE, "pause").prepare("q")


@on_card
def seconds(card: Driver, calls: Sequence[Callable[[], None]], repeats: int) -> list[float]:
    """The card pauses while the host queues the calls. Otherwise a short kernel's time would be the host's."""
    repeats = min(repeats, MAX_REPEATS)
    events = [card.pycuda.Event() for _ in range(repeats * len(calls) + 1)]
    try:
        _pause(card).prepared_async_call(
            (1, 1), (1, 1, 1), None, _BUILDING_NANOSECONDS + _QUEUEING_NANOSECONDS * len(events)
        )
        events[0].record()
        for number in range(len(events) - 1):
            calls[number % len(calls)]()
            events[number + 1].record()
        synchronize()
        times = [before.time_till(after) / 1e3 for before, after in pairwise(events)]
    finally:
        events.clear()  # here, in the context
    return [sum(times[place :: len(calls)]) / repeats for place in range(len(calls))]
