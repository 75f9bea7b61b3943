"""What search gains: `python -m benchmarks.search [ROW ...]` times workloads with and without it.

The row `naive_matmul` starts a product from three scalar loops on one thread, in place of the heuristics' schedule.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import jitgrad as jg
from benchmarks.contestants import load
from benchmarks.workloads import select
from jitgrad.cpu.memory import Buffer
from jitgrad.engine import Compiled
from jitgrad.engine.compiled import target_for
from jitgrad.engine.pipeline import Job
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.settings import current_options
from jitgrad.tensor.transforms.jit import trace_function

NAIVE = "naive_matmul"
ROWS = (
    *(NAIVE, "softmax", "gravity", "nearest_centre", "large_matmul", "depthwise_3x3", "causal_attention"),
    *("resnet18", "mlp_step", "transformer_step"),
)
NAIVE_SIDE = 300
ROUNDS = 21
ROUND_SECONDS = 0.02

Repeat = Callable[[int], None]
"""Makes so many calls."""


def workload(name: str) -> Repeat:
    function, arguments = load(name)
    function(*arguments)
    options = current_options()

    def repeat(count: int) -> None:
        with jg.options(**vars(options)):
            for _ in range(count):
                function(*arguments)

    return repeat


def naive_matmul() -> Repeat:
    def unscheduled(plan, target):
        return plan.with_steps(replace(kernel, schedule=Axes(kernel).plain()) for kernel in plan.steps)

    a, b = np.random.default_rng(0).random((2, NAIVE_SIDE, NAIVE_SIDE), np.float32)
    function, options = trace_function(jg.matmul, (a, b), {})[0], current_options()
    executable = Compiled(Job(function, target_for(options), options, revise=unscheduled)).bind()
    buffers = [Buffer.from_numpy(array, jg.float32) for array in (a, b, np.zeros_like(a))]

    def repeat(count: int) -> None:
        for _ in range(count):
            executable.call(*(buffer.address for buffer in buffers))

    repeat(1)
    np.testing.assert_allclose(buffers[2].view(), a @ b, rtol=1e-5)
    return repeat


def seconds(repeat: Repeat, count: int) -> float:
    repeat(1)
    start = time.perf_counter()
    repeat(count)
    return (time.perf_counter() - start) / count


def compare(name: str, **search: object) -> str:
    """The two take turns, and the gain is the middle of the rounds' ratios."""
    calls = []
    for changes in ({"beam": 0}, search):
        start = time.perf_counter()
        with jg.options(cache_dir="off", **changes):
            calls.append(naive_matmul() if name == NAIVE else workload(name))
    took = time.perf_counter() - start
    counts = [max(1, int(ROUND_SECONDS / seconds(call, 1))) for call in calls]
    rounds = [list(map(seconds, calls, counts)) for _ in range(ROUNDS)]
    before, after = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    gain = statistics.median(default / searched for default, searched in rounds)
    return f"{name:<20}{before:>12,.1f}{after:>12,.1f}{gain:>9.2f}x{took:>10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="workloads or groups of `python -m benchmarks`")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=current_options().search_seconds, help="for each search")
    arguments = parser.parse_args()
    try:
        rows = [NAIVE] * (NAIVE in arguments.rows) + select([row for row in arguments.rows if row != NAIVE])
        current_options().changed(beam=arguments.beam, search_seconds=arguments.seconds)
    except ValueError as error:
        parser.error(str(error))
    print(f"{'':<20}{'default us':>12}{'searched us':>12}{'gain':>10}{'compile s':>10}")
    for row in rows:
        print(compare(row, beam=arguments.beam, search_seconds=arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
