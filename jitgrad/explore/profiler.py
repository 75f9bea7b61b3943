"""Takes a block of any code. Gives where its time went: by phase of the compiler, and kernel by kernel."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jitgrad.engine.atomic import replacing
from jitgrad.engine.pipeline import Job, plan_function
from jitgrad.engine.stopwatch import Run, Stopwatch
from jitgrad.explore.analysis import KernelCost, costs_of
from jitgrad.explore.picture import Point, draw_rooflines
from jitgrad.explore.roofline import Roofline, roofline_here
from jitgrad.explore.tables import format_lines, format_table, scaled
from jitgrad.rewrite import Observer, PassRun, observing
from jitgrad.runtime.device import Residency
from jitgrad.runtime.program import Launch
from jitgrad.runtime.recording import Span, recording
from jitgrad.schedule.plan import Plan, Step
from jitgrad.tensor.lifting import forget_shortcuts

PHASES = ("tracing", "rewriting", "LLVM", "loading", "running", "other")

_Key = tuple[int, bool]
"""A compiled function, whatever sizes it is bound to, or the preparation of its weights."""


@dataclass(frozen=True)
class KernelTime(KernelCost):
    """A kernel's calls in a block. `seconds` is their total, and `flops` and `bytes` are those of a mean call."""

    device: str
    calls: int
    seconds: float
    prepares: bool
    """Whether it lays out a weight, which is done again only when that changes."""
    residency: Residency | None
    """On a GPU, its `registers`, `shared_bytes` and `occupancy`."""

    @property
    def roofline_share(self) -> float:
        """The time that the roofline allows over the time that it took: 1 is the best that the machine can do."""
        return self.calls * self.least_seconds / self.seconds if self.seconds else 0.0


class Profile:
    """What `profile` has recorded. It can be read once the block has ended. Printed, it is a table."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans, self._start, self._end = spans, time.perf_counter(), 0.0

    @property
    def seconds(self) -> float:
        """The block's wall time."""
        if not self._end:
            raise RuntimeError("profile: the results can be read only after the `with` block has ended")
        return self._end - self._start

    @cached_property
    def phases(self) -> dict[str, float]:
        """Seconds of "tracing", "rewriting", "LLVM", "loading", "running" and "other". Threads' times are added."""
        wall, totals = self.seconds, dict.fromkeys(PHASES, 0.0)
        around: defaultdict[int, list[Span]] = defaultdict(list)
        for span in self._in_order:
            outer = around[span.thread]
            while outer and outer[-1].end <= span.start:
                outer.pop()
            totals[span.phase] += span.end - span.start
            totals[outer[-1].phase if outer else "other"] -= span.end - span.start
            outer.append(span)
        return totals | {"other": max(totals["other"] + wall, 0.0)}

    @cached_property
    def kernels(self) -> tuple[KernelTime, ...]:
        """Those that ran, in the order of their first calls."""
        return tuple(kernel for kernels in self._functions.values() for kernel in kernels if kernel.calls)

    @cached_property
    def _in_order(self) -> list[Span]:
        start, end = self._start, self._start + self.seconds  # another thread's work may have begun earlier
        spans = (replace(span, start=max(span.start, start), end=min(span.end, end)) for span in self._spans)
        return sorted(spans, key=lambda span: (span.start, -span.end))

    @cached_property
    def _functions(self) -> dict[_Key, list[KernelTime]]:
        runs: defaultdict[_Key, list[Run]] = defaultdict(list)
        for span in self._in_order:
            if span.result is not None:
                runs[_key(span.result)].append(span.result)
        plans: dict[int, Plan] = {}

        def replan(job: Job) -> Plan:
            return plans.get(id(job)) or plans.setdefault(id(job), plan_function(job))

        return {key: list(_kernel_times(each, each[0].stopwatch.steps(replan))) for key, each in runs.items()}

    def summary(self) -> str:
        """The wall time and the phases, in one line."""
        phases = ", ".join(f"{name} {scaled(seconds, 's')}" for name, seconds in self.phases.items() if seconds)
        return f"{scaled(self.seconds, 's')}: {phases}"

    def table(self, limit: int | None = 30) -> str:
        """The phases, and then the `limit` kernels that took longest."""
        if limit is not None and limit < 0:
            raise ValueError(f"table: limit must be None or from 0 up, not {limit}")
        lines = [self.summary(), *map(str, self._rooflines)]
        return "\n".join([*lines, _format_kernels(self.kernels, limit) if self.kernels else "no kernel was timed"])

    def __str__(self) -> str:
        return self.table()

    @cached_property
    def _rooflines(self) -> list[Roofline]:
        return list({kernel.roofline.name: kernel.roofline for kernel in self.kernels}.values())

    def roofline_svg(self) -> str:
        """A picture of each kernel's rate over its intensity, under the machine's limits. It needs no other file."""
        points = (
            Point(k, k.calls * k.flops / k.seconds, k.seconds, k.roofline_share)
            for k in self.kernels
            if k.flops and k.seconds
        )
        return draw_rooflines(list(points))

    def save_roofline(self, path: str | os.PathLike[str]) -> None:
        """Write `roofline_svg()` to a file."""
        _save(path, self.roofline_svg())

    def chrome_trace(self) -> dict[str, Any]:
        """Phases, passes and kernels in the Trace Event format. A loop's kernel is one event for all its turns."""
        events: list[dict[str, Any]] = []

        def add(name: str, kind: str, thread: int, start: float, seconds: float, **facts: object) -> None:
            times = {"ts": (start - self._start) * 1e6, "dur": seconds * 1e6}
            events.append({"name": name, "cat": kind, "ph": "X", "pid": 0, "tid": thread, **times, "args": facts})

        threads: dict[int, int] = {}
        for span in self._in_order:
            thread, start = threads.setdefault(span.thread, len(threads)), span.start
            add(span.name, span.phase, thread, start, span.end - start)
            if (run := span.result) is not None:
                timed = zip(self._functions[_key(run)], run.seconds.tolist(), run.counts.tolist(), strict=True)
                for k, seconds, count in (each for each in timed if each[2]):
                    facts = {"source": format_lines(k.lines), "device": k.device, "flops": k.flops, "bytes": k.bytes}
                    add(k.name, "kernel", thread, start, seconds, calls=count, **facts)
                    start += seconds
        return {"traceEvents": events}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write `chrome_trace()` to a file for Perfetto or chrome://tracing."""
        _save(path, json.dumps(self.chrome_trace()))


class _PassSpans(Observer):
    def __init__(self, log: list[Span]) -> None:
        self.log, self.starts = log, list[float]()

    def pass_started(self, name: str, level: str, before: Any) -> None:
        self.starts.append(time.perf_counter())

    def pass_finished(self, run: PassRun) -> None:
        self.log.append(Span("rewriting", run.name, threading.get_ident(), self.starts.pop(), time.perf_counter()))


@contextmanager
def profile() -> Iterator[Profile]:
    """Time all that jitgrad does in a block, in every thread: `with jg.profile() as p: ...`, and then `print(p)`.

    Nothing is traced or compiled again, and results keep their bits. Each call waits until its device is done.
    """
    with recording() as log, observing(_PassSpans(log)):
        forget_shortcuts()
        result = Profile(log)
        try:
            yield result
        finally:
            result._end = time.perf_counter()


def _save(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _key(run: Run) -> _Key:
    return id(run.stopwatch.job), run.stopwatch.prepares


def _kernel_times(runs: Sequence[Run], steps: Sequence[Step]) -> Iterator[KernelTime]:
    """Of runs with one key. Each stopwatch has its own run-time sizes."""
    first, seconds = runs[0].stopwatch, np.sum([run.seconds for run in runs], axis=0).tolist()
    roofline, counts = roofline_here(first.job.target), defaultdict[Stopwatch, Any](int)
    for run in runs:
        counts[run.stopwatch] += run.counts
    by_sizes = (zip(each.tolist(), costs_of(steps, key.sizes, roofline), strict=True) for key, each in counts.items())
    for linked, time_taken, *works in zip(first.linked, seconds, *by_sizes, strict=True):
        calls, cost = sum(count for count, _ in works), works[0][1]
        amounts = [(count * each.flops, count * each.other_operations, count * each.bytes) for count, each in works]
        flops, others, moved = (sum(column) // max(calls, 1) for column in zip(*amounts, strict=True))
        known = cost.name, cost.lines or (runs[0].caller,), flops, others, moved, cost.level, cost.step, roofline
        residency = first.device.residency(linked) if isinstance(linked, Launch) else None
        yield KernelTime(*known, first.device.name, calls, time_taken, first.prepares, residency)


def _format_kernels(kernels: Sequence[KernelTime], limit: int | None) -> str:
    total = sum(kernel.seconds for kernel in kernels)
    heads = ["kernel", "source", "calls", "time", "of all", "FLOPs", "bytes", "GFLOP/s", "GB/s", "roofline", "bound"]
    heads += ["registers", "shared", "occupancy"] * any(kernel.residency for kernel in kernels)

    def row(name: str, lines: str, some: Sequence[KernelTime], *more: str) -> list[str]:
        seconds = sum(kernel.seconds for kernel in some)
        cells = [name, lines, str(sum(k.calls for k in some)), scaled(seconds, "s"), f"{seconds / (total or 1):.1%}"]
        return [*cells, *more, *[""] * len(heads)][: len(heads)]

    def kernel_row(k: KernelTime) -> list[str]:
        rates = (f"{k.calls * amount / k.seconds / 1e9:.1f}" if k.seconds else "" for amount in (k.flops, k.bytes))
        cells = [scaled(k.flops), scaled(k.bytes, "B"), *rates, f"{k.roofline_share:.0%}", k.bound]
        if used := k.residency:
            cells += str(used.registers), scaled(used.shared_bytes, "B"), f"{used.occupancy:.0%}"
        return row("(weights) " * k.prepares + k.name, format_lines(k.lines), [k], *cells)

    slowest = sorted(kernels, key=lambda kernel: -kernel.seconds)
    rows = list(map(kernel_row, slowest[:limit]))
    if rest := slowest[len(rows) :]:
        rows.append(row(f"{len(rest)} more", "", rest))
    return format_table(heads, [*rows, row("all", "", kernels)], ("kernel", "source", "bound"))
