"""What a search says on stderr. A terminal sees a live line and the results; a log sees nothing unless it asks."""

from __future__ import annotations

import shutil
import sys
import time

from jitgrad.engine.search.judge import Candidate, Judge


class Progress:
    """`always` prints the results even where stderr is no terminal."""

    def __init__(self, always: bool) -> None:
        self.stream, self.start, self.candidates = sys.stderr, time.perf_counter(), 0
        self.live = self.stream is not None and self.stream.isatty()
        self.speaks = self.live or (always and self.stream is not None)

    def update(self, place: int, count: int, judge: Judge) -> None:
        self.candidates += 1
        if self.live:
            name, times = judge.bench.task.name(), _change(judge.default.seconds, judge.leader.seconds)
            line = f"jitgrad: searching {place + 1}/{count} {name}: {times}, {len(judge.candidates) - 1} tried"
            columns = shutil.get_terminal_size().columns
            print(f"\r{line[: columns - 1]}\x1b[K", end="", file=self.stream, flush=True)

    def kernel_done(self, judge: Judge, winner: Candidate) -> None:
        task = judge.bench.task
        tried = f"{len(judge.candidates) - 1} tried" + f", {judge.refused} refused" * bool(judge.refused)
        found = f"{task.name(winner.schedule)} ({'; '.join(winner.moves)})" if winner.moves else "kept"
        self._say(f"{task.name()}: {_change(judge.default.seconds, winner.seconds)}, {tried}: {found}")

    def done(self, changed: int, count: int, before: float, after: float) -> None:
        took = f"{self.candidates} schedules in {time.perf_counter() - self.start:.1f} s"
        self._say(f"searched {took}, and changed {changed} of {count} kernels: {_change(before, after)}")

    def _say(self, line: str) -> None:
        if self.speaks:
            print("\r\x1b[K" * self.live + f"jitgrad: {line}", file=self.stream)


def _change(before: float, after: float) -> str:
    return f"{before * 1e6:,.1f} -> {after * 1e6:,.1f} us"
