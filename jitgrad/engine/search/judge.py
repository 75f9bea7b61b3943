"""The judge of one task: it checks and times candidates until its time is up, and then names the winner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from jitgrad.engine.search.race import MIN_ROUNDS, clearly_faster, ratio, take_turns
from jitgrad.engine.search.trials import WARM_SECONDS, Bench, Run
from jitgrad.schedule.loops import Schedule

FINALISTS = 4
SCREENING_ROUNDS = 3
FAR = 1.25
"""Times that differ by this factor can be told apart at a glance."""
MOVE_COST = 1.005
"""What each move must gain to be worth keeping. Without it a search wanders after noise."""


@dataclass(frozen=True)
class Candidate:
    """`moves` made it from the default. One that the bench refused takes for ever."""

    schedule: Schedule
    seconds: float
    moves: tuple[str, ...] = ()

    @property
    def score(self) -> float:
        return self.seconds * MOVE_COST ** len(self.moves)


class Judge:
    """A machine's speed drifts, so candidates are timed beside a yardstick: the default, until one is far faster."""

    def __init__(self, bench: Bench, deadline: float, observe: Callable[[Judge], None]) -> None:
        self.bench, self.deadline, self.observe = bench, deadline, observe
        seconds = bench.last_seconds
        for _ in range(SCREENING_ROUNDS if seconds < WARM_SECONDS else 1):
            seconds = min(seconds, self._sample(bench.default, seconds))
        self.default = self.leader = Candidate(bench.task.default, seconds)
        self.candidates = {self.default.schedule: self.default}
        self._yardstick = bench.default, seconds

    @property
    def expired(self) -> bool:
        """Whether what is left of the time is needed for the final."""
        final = 2 * MIN_ROUNDS * (self.default.seconds + FINALISTS * self.leader.seconds)
        return time.perf_counter() + final * (self.leader is not self.default) > self.deadline

    @property
    def refused(self) -> int:
        return sum(math.isinf(candidate.seconds) for candidate in self.candidates.values())

    def best(self, count: int) -> list[Candidate]:
        right = (candidate for candidate in self.candidates.values() if math.isfinite(candidate.seconds))
        return sorted(right, key=lambda candidate: candidate.score)[:count]

    def measure(self, parent: Candidate, move: str, schedule: Schedule) -> Candidate:
        if schedule not in self.candidates:
            candidate = Candidate(schedule, math.inf, (*parent.moves, move))
            run = self.bench.checked(schedule)
            self.candidates[schedule] = self._timed(candidate, run) if run else candidate
            self.observe(self)
        return self.candidates[schedule]

    def _timed(self, candidate: Candidate, run: Run) -> Candidate:
        candidate = replace(candidate, seconds=self._screen(run))
        if self.leader.score / FAR < candidate.score < self.leader.score:  # most such leads are luck
            candidate = replace(candidate, seconds=max(candidate.seconds, self._screen(run)))
        if candidate.score < self.leader.score:
            self.leader = candidate
        if candidate.seconds * FAR < self._yardstick[1]:
            self._yardstick = run, candidate.seconds
        return candidate

    def _sample(self, run: Run, expected: float) -> float:
        return self.bench.rig.seconds([run], expected)[0]

    def _screen(self, run: Run) -> float:
        yardstick, seconds = self._yardstick
        expected, ours, theirs = self.bench.last_seconds, [], []
        for turn in range(SCREENING_ROUNDS):
            ours.append(self._sample(run, min(expected, seconds * FAR**4)))
            theirs.append(self._sample(yardstick, seconds))
            expected, found = min(ours), min(ours) / min(theirs)
            steady = turn > 0 or min(ours + theirs) > WARM_SECONDS  # one interrupt can spoil a short sample
            if steady and not 1 / FAR**2 < found < FAR:
                break
        return seconds * min(ours) / min(theirs)

    def winner(self) -> Candidate:
        """The best few race the default afresh, as the fastest of many noisy times is partly luck."""
        finalists = [candidate for candidate in self.best(FINALISTS) if candidate.score < self.default.score]
        if not finalists:
            return self.default
        rivals = [partial(self._sample, self.bench.load(c.schedule), c.seconds) for c in (self.default, *finalists)]
        theirs, *samples = take_turns(rivals, self.deadline)
        clear = [
            replace(candidate, seconds=self.default.seconds * ratio(ours, theirs))
            for candidate, ours in zip(finalists, samples, strict=True)
            if clearly_faster(ours, theirs)
        ]
        return min(clear, key=lambda candidate: candidate.score, default=self.default)
