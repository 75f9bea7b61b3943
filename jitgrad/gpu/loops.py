"""Loops that the host does not wait for at each pass.

A pass ends with a kernel of one thread that reads the loop's condition. When that fails it sets the call's guard, so
the passes that were queued beyond the last one return at once. The host queues as many as it expects, and then looks.
Where the passes are counted it queues none too many, so several of them share one test.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from jitgrad.gpu.checks import flag_test
from jitgrad.gpu.driver import Driver, on_card
from jitgrad.gpu.graphs import Bases, Run
from jitgrad.gpu.library import builtin_kernel
from jitgrad.gpu.memory import download
from jitgrad.gpu.parameters import Parameters
from jitgrad.ir.target import Target
from jitgrad.runtime.program import Launch, Operand

KERNELS_PER_GRAPH = 32
"""Short passes are joined up to this many kernels, beside which the gap between two graphs is small."""
MOST_SECONDS = 0.05
"""Of work queued at once, since Ctrl-C must wait for it."""
MOST_PASSES = 256
"""Queued at once, unless they are counted. Those past a loop's end cost about a microsecond a kernel."""

_TEXT = """
define ptx_kernel void @turn(ptr addrspace(1) %earlier, ptr addrspace(1) %flag, ptr addrspace(1) %guard, i64 %passes) {{
  {test}
  %word = zext i1 %false to i64
  store i64 %word, ptr addrspace(1) %guard, align 8
  %tally = getelementptr i64, ptr addrspace(1) %guard, i64 1
  %old = load i64, ptr addrspace(1) %tally, align 8
  %more = add i64 %old, %passes
  %starts = icmp eq i64 %passes, 0
  %new = select i1 %starts, i64 0, i64 %more
  store i64 %new, ptr addrspace(1) %tally, align 8
  br label %done
done:
  ret void
}}
"""


def turn_text(target: Target) -> str:
    """The kernel leaves two words at the guard: whether the loop has ended, and its passes so far."""
    return _TEXT.format(test=flag_test(target))


@cache
def _kernel(card: Driver) -> Any:
    return builtin_kernel(turn_text(card.target), "turn")


def launch_turn(card: Driver, flag: Operand, guard: Operand, passes: int) -> Launch:
    """The test after so many more passes of a loop; with none, the one before its first."""
    return Launch(_kernel(card), (flag, guard, Operand("literal", passes)), 1)


class Loop:
    """A pass is `body` and then `test(1)`, all guarded. Without `turns`, a call expects as many as the last made."""

    def __init__(
        self, card: Driver, body: list[Parameters], test: Callable[[int], list[Parameters]], turns: int | None
    ) -> None:
        whole = body + test(1)
        self.joined = max(KERNELS_PER_GRAPH // len(body if turns else whole), 1)
        several = body * self.joined + test(self.joined) if turns else whole * self.joined
        self.one, self.several = Run(card, whole), Run(card, several)
        self.turns, self.expected, self.most = turns, turns or 0, 1

    def finish(self, bases: Bases, guard: int) -> None:
        """Return when the loop has ended. Its first test has been queued."""
        state, ended, done = np.empty(2, np.int64), 0, 0
        passes = min(self.expected, self.most)
        while not ended:
            start, before = time.perf_counter(), done
            _queue_passes(self, bases, passes)
            download(state, guard)
            ended, done = state.tolist()
            if done > before:
                in_time = int(MOST_SECONDS * (done - before) / (time.perf_counter() - start)) + 1
                self.most = min(in_time, self.turns or MOST_PASSES)
            passes = min(self.turns - done if self.turns else max(self.expected - done, done // 4 + 1), self.most)
        self.expected = self.turns or done


@on_card
def _queue_passes(card: Driver, loop: Loop, bases: Bases, passes: int) -> None:
    for run, count in zip((loop.several, loop.one), divmod(passes, loop.joined), strict=True):
        for _ in range(count):
            run.queue(bases, [])
