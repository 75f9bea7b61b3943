"""Runs the contestants, one at a time, and gives their figures."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import worker
from benchmarks.answers import tolerance_of
from benchmarks.contestants import CONTESTANTS, US
from benchmarks.floor import Card, Machine
from benchmarks.processes import KEEP_FREED_MEMORY, ContestantError, Process
from benchmarks.results import Entry, Row, judge
from benchmarks.worker import Job
from benchmarks.workloads import draw_case, group_of

ROUNDS = 3
"""The contestants take turns, so that a slow spell of the machine falls on all of them."""
REPEAT_SECONDS = 5
"""Fresh processes that took longer than this are not run again: beside that much, the noise is small."""
CACHE_VARIABLES = ("JITGRAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME")


def race(
    workloads: list[str], contestants: list[str], seed: int, machine: Machine | Card, saved: dict[str, dict[str, Entry]]
) -> Iterator[Row]:
    """A row for each workload. `saved` holds, by workload, the entries of contestants who do not run."""
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(closing(Process(name, {} if name == US else KEEP_FREED_MEMORY)))
            for name in contestants
        }
        for workload in workloads:
            case = draw_case(workload, seed)
            able = (name for name in processes if case.kind in CONTESTANTS[name].kinds and name not in case.without)
            running = {name: processes[name] for name in able}
            jobs = [Job(name, workload, seed, machine.threads) for name in running]
            # On the CPU, getting ready includes timing each variant. A card's time is better not spent on compilers.
            with ThreadPoolExecutor(1 if case.device == "cpu" else len(jobs)) as pool:
                entries = dict(zip(running, pool.map(_enter, running.values(), jobs), strict=True))
            entries = judge(saved.get(workload, {}) | entries, case.kind == "training", tolerance_of(case))
            entries |= _time(running, entries)
            yield Row(group_of(workload), workload, case.sizes, machine.floor(case), entries)


def _enter(process: Process, job: Job) -> Entry:
    try:
        return Entry(process.ask(worker.prepare, job))
    except ContestantError as error:
        return Entry([], fault=str(error))


def _time(processes: dict[str, Process], entries: dict[str, Entry]) -> dict[str, Entry]:
    samples: dict[str, list[float]] = {name: [] for name in processes if not entries[name].fault}
    failed = {}
    for _ in range(ROUNDS):
        for name in list(samples):
            try:
                samples[name] += processes[name].ask(worker.time_round)
            except ContestantError as error:
                failed[name] = Entry([], fault=str(error))
                del samples[name]
    return failed | {name: replace(entries[name], seconds=worker.typical(times)) for name, times in samples.items()}


def best_in_fresh_processes(
    contestant: str, count: int, request: Callable[..., float], argument: Any
) -> list[float | str]:
    """The least of a few rounds, since the first may have to read the contestant's libraries from disk."""
    rounds, end = [], time.monotonic() + REPEAT_SECONDS
    while len(rounds) < ROUNDS and time.monotonic() < end:
        rounds.append(_in_fresh_processes(contestant, count, request, argument))
    faults_first = (sorted(each, key=lambda one: (not isinstance(one, str), one)) for each in zip(*rounds, strict=True))
    return [figures[0] for figures in faults_first]


def _in_fresh_processes(contestant: str, count: int, request: Callable[..., float], argument: Any) -> list[float | str]:
    """A request's figure, or else its fault, in each of several new processes. The first finds its disk cache empty."""
    figures: list[float | str] = []
    with TemporaryDirectory() as cache:
        for _ in range(count):
            with closing(Process(contestant, dict.fromkeys(CACHE_VARIABLES, cache))) as process:
                try:
                    figures.append(process.ask(request, argument))
                except ContestantError as error:
                    figures.append(str(error))
    return figures
