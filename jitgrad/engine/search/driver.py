"""The search of a whole function: weigh its kernels, share the time among them, and confirm the winners together."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jitgrad.engine.search.data import index_data
from jitgrad.engine.search.judge import Judge
from jitgrad.engine.search.progress import Progress
from jitgrad.engine.search.race import MIN_ROUNDS, clearly_faster, ratio, take_turns
from jitgrad.engine.search.strategies import MAX_BEAM, beam_search, grid_search, tree_search
from jitgrad.engine.search.task import Revise, Use, uses_in, with_winners
from jitgrad.engine.search.trials import Bench, Rehearsal, Rig
from jitgrad.engine.search.winners import entry_of, read_entry, recall, remember
from jitgrad.ir.target import Target
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Plan
from jitgrad.schedule.space import Space, Task
from jitgrad.settings import Options

Winners = dict[Task, Schedule]

MIN_SECONDS = 0.4
"""About ten candidates. A kernel whose share of the time is less gets this much, and the lightest get none."""
MIN_SHARE = 0.005
"""Nothing that could be gained on less of a function's time than this could be measured."""
CONFIRMING_SHARE = 0.1
"""The most of the time limit that confirming the winners gets, unless its fewest rounds take longer."""


class _Found(NamedTuple):
    plan: Plan
    target: Target
    uses: list[Use]


@dataclass(frozen=True)
class Outcome:
    """The change to a function's schedules that a search has chosen. `entry` is the same as one line of JSON."""

    winners: Winners
    entry: bytes

    def __call__(self, plan: Plan, target: Target) -> Plan:
        return with_winners(self.winners, plan, target)


def search_function(
    plan: Callable[[Revise], object], rig: Rig, options: Options, entry: bytes | None = None
) -> Outcome:
    """The change to a function's schedules that makes it fastest, or the one that an earlier search's `entry` holds.

    `plan` plans the function. It passes each plan in it, those of loops and groups too, through what it is given,
    as soon as that plan's kernels have their schedules.
    """
    plans: list[_Found] = []

    def collect(found: Plan, target: Target) -> Plan:
        if rig.device.runs(target):
            plans.append(_Found(found, target, list(uses_in(found, target).values())))
        return found

    deadline = time.perf_counter() + options.search_seconds
    plan(collect)
    tasks = [use.task for each in plans for use in each.uses]
    winners = read_entry(tasks, entry) if tasks else {}
    if winners is None and (winners := recall(tasks, options)) is None:
        winners = _Search(plans, rig, options, deadline).run()
        remember(tasks, winners, options)
    return Outcome(winners, entry_of(tasks, winners))


class _Search:
    def __init__(self, plans: Sequence[_Found], rig: Rig, options: Options, deadline: float) -> None:
        self.rig, self.options, self.deadline = rig, options, deadline
        self.progress = Progress(always=options.debug > 0)
        tasks = dict.fromkeys(use.task for each in plans for use in each.uses)
        self.indices = {task: data for task in tasks if (data := index_data(task.kernel)) is not None}
        cores = max(each.target.cores for each in plans)
        self.rehearsals = [
            Rehearsal(each.plan, safe, self.indices, rig, cores)
            for each in plans
            if (safe := [use for use in each.uses if use.task in self.indices])
        ]

    def _rehearse(self, winners: Mapping[Task, Schedule]) -> dict[Task, float]:
        times: dict[Task, float] = defaultdict(float)
        for rehearsal in self.rehearsals:
            for task, seconds in rehearsal.seconds(winners):
                times[task] += seconds
        return times

    def run(self) -> Winners:
        first, start = self._rehearse({}), time.perf_counter()
        weights = {task: min(seconds, first[task]) for task, seconds in self._rehearse({}).items()}
        least = 2 * MIN_ROUNDS * (time.perf_counter() - start)
        reserve = max(least, min(10 * least, CONFIRMING_SHARE * self.options.search_seconds))
        total, found = sum(weights.values()), self._search_all(weights, self.deadline - reserve)
        winners, gain = self._confirmed(found)
        self.progress.done(len(winners), len(weights), total, total * gain)
        return winners

    def _search_all(self, weights: Mapping[Task, float], deadline: float) -> Winners:
        """The heaviest first. Each has its part of the time that is left, so what one does not use goes to the rest."""
        least = MIN_SHARE * sum(weights.values())
        tasks = sorted((task for task in weights if weights[task] >= least), key=lambda task: -weights[task])
        winners: Winners = {}
        for place, task in enumerate(tasks):
            now, part = time.perf_counter(), weights[task] / sum(weights[other] for other in tasks[place:])
            if (known := recall([task], self.options)) is not None:
                winners |= known
            elif now < deadline:
                own = min(now + max((deadline - now) * part, MIN_SECONDS), deadline)
                winners |= self._search_one(task, own, partial(self.progress.update, place, len(tasks)))
        return winners

    def _search_one(self, task: Task, deadline: float, observe: Callable[[Judge], None]) -> Winners:
        space, beam = Space(task), self.options.beam
        judge = Judge(Bench(task, self.indices[task], self.rig), deadline, observe)
        if self.options.grid:
            grid_search(space, judge, self.options.grid)
        if beam:
            (beam_search if beam <= MAX_BEAM else tree_search)(space, judge, beam)
        finished, winner = not judge.expired, judge.winner()
        self.progress.kernel_done(judge, winner)
        winners = {task: winner.schedule} if winner.moves else {}
        if finished:  # or else a function in which it weighs more should search it again
            remember([task], winners, self.options)
        return winners

    def _confirmed(self, winners: Winners) -> tuple[Winners, float]:
        """Those that still win among the other kernels, if the whole is then faster; and its time over the default's.

        Alone, a kernel finds its operands in the caches, and leaves nothing there for the next.
        """
        while winners:
            theirs, ours = take_turns([partial(self._rehearse, each) for each in ({}, winners)], self.deadline)
            kept = [task for task in winners if clearly_faster([s[task] for s in ours], [s[task] for s in theirs])]
            if len(kept) == len(winners):
                whole = ratio([sum(s.values()) for s in ours], [sum(s.values()) for s in theirs])
                return (winners, whole) if whole < 1 else ({}, 1.0)
            winners = {task: winners[task] for task in kept}
        return {}, 1.0
