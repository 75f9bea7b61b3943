"""What runs in a contestant's own process: each public function is a request that `processes.py` may send."""

import gc
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.answers import norms, sketch
from benchmarks.contestants import CONTESTANTS
from benchmarks.frameworks import Framework, Function
from benchmarks.workloads import draw_case

BATCH_SECONDS = 1e-3
"""Long beside the clock's cost, and short beside the time between a busy machine's interruptions."""
GPU_BATCH_SECONDS = 1e-2
"""Long beside the wait for an idle card to start, and for the news that it has finished."""
WARM_SECONDS = 0.05
ROUND_SECONDS = 0.2
FEWEST_BATCHES = 3
WARM_CALLS = 3
"""tinygrad's third call is the first that runs what it compiled."""
TRAINING_STEPS = 10
IDLE_SECONDS = 0.01


@dataclass(frozen=True)
class Job:
    contestant: str
    workload: str
    seed: int
    threads: int

    def variants(self) -> list[Framework]:
        return CONTESTANTS[self.contestant].framework().variants(draw_case(self.workload, self.seed), self.threads)


def typical(samples: list[float]) -> float:
    """The lower quartile: noise only ever adds time, but the very best batch may be luck."""
    return float(np.quantile(samples, 0.25))


@dataclass(frozen=True)
class Run:
    framework: Framework
    function: Function
    arguments: tuple[Any, ...]

    def results(self) -> list[np.ndarray]:
        with self.framework.mode():
            result = self.function(*self.arguments)
        return [self.framework.numpy(part) for part in (result if isinstance(result, tuple | list) else [result])]

    def answer(self) -> list[float]:
        if self.framework.case.kind == "training":
            return [self.results()[0].item() for _ in range(TRAINING_STEPS)]
        results = [self.results() for _ in range(WARM_CALLS)][-1]
        return norms(results) if self.framework.case.kind == "gradient" else sketch(results)

    def round(self) -> list[float]:
        """The seconds a call in each of many short batches, once caches are warm and threads awake."""
        seconds = BATCH_SECONDS if self.framework.case.device == "cpu" else GPU_BATCH_SECONDS
        with self.framework.mode():
            calls = max(1, round(seconds / min(self._batches(1, WARM_SECONDS, 1))))
            return self._batches(calls, ROUND_SECONDS, FEWEST_BATCHES)

    def _batches(self, calls: int, seconds: float, fewest: int) -> list[float]:
        function, arguments, samples = self.function, self.arguments, []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(samples) < fewest:
            for _ in range(calls):
                function(*arguments)
            self.framework.synchronize()
            samples.append((time.perf_counter() - start) / calls)
        return samples


_prepared: list[Run] = []


def prepare(job: Job) -> list[float]:
    """Compile a workload, keep its fastest variant for `time_round`, and give that variant's answer."""
    _prepared.clear()
    gc.collect()
    variants, trials = job.variants(), []
    for framework in variants:
        run = Run(framework, *framework.build(job.seed))
        answer = run.answer()
        trials.append((typical(run.round()) if len(variants) > 1 else 0, run, answer))
        _wait_until_idle()
    _, run, answer = min(trials, key=lambda trial: trial[0])
    run.results()  # building a later variant may have dropped this one's code
    _prepared.append(run)
    _wait_until_idle()
    return answer


def time_round() -> list[float]:
    samples = _prepared[0].round()
    _wait_until_idle()
    return samples


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow whoever runs next."""
    for _ in range(round(5 / IDLE_SECONDS)):
        used = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - used < IDLE_SECONDS / 10:
            return
    raise RuntimeError("its threads still spin five seconds after its last call")


def import_seconds(contestant: str) -> float:
    """On top of NumPy, in a bare interpreter: this process has much of the standard library loaded already."""
    package = CONTESTANTS[contestant].packages[0]
    script = f"import numpy, time; start = time.perf_counter(); import {package}; print(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()[-1])


def first_call_seconds(job: Job) -> float:
    """From tensors in memory to the first result: tracing, compiling and running."""
    framework = job.variants()[0]
    run = Run(framework, *framework.build(job.seed))
    start = time.perf_counter()
    run.results()
    return time.perf_counter() - start


def peak_megabytes(job: Job, private: bool = False) -> float:
    """Resident memory beyond the imports: data, weights, compiling and the first calls.

    `private` leaves out the pages of libraries' code that the work touched, which processes share.
    """
    framework = job.variants()[0]
    imports, code = _status_megabytes("VmRSS"), _status_megabytes("RssFile")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak that importing reached
    Run(framework, *framework.build(job.seed)).answer()
    return _status_megabytes("VmHWM") - imports - private * (_status_megabytes("RssFile") - code)


def _status_megabytes(field: str) -> float:
    # getrusage would not do: its peak starts at the parent's.
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
