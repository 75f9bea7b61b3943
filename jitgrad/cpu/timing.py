"""How long calls take on the CPU, and the kernel that reads the clock between a program's steps."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from jitgrad.cpu.native.loading import load_procedures, nanoseconds
from jitgrad.llvm.procedures import Procedure, Word


def seconds(calls: Sequence[Callable[[], None]], repeats: int) -> list[float]:
    totals, clock = [0.0] * len(calls), time.perf_counter
    before = clock()
    for _ in range(repeats):
        for place, call in enumerate(calls):
            call()
            after = clock()
            totals[place] += after - before
            before = after
    return [total / repeats for total in totals]


def lap(code: Procedure, operands: Word, first: Word, end: Word, scratch: Word) -> None:
    last, tally, now = operands[0], operands[1], nanoseconds(code, time.CLOCK_MONOTONIC)
    tally[0] = tally[0] + now - last[0]
    tally[1] = tally[1] + 1
    last[0] = now


def lap_kernel() -> int:
    return load_procedures((lap,)).address(lap.__name__)
