"""The sum of the profiler's kernel times beside a call's wall time: `python -m benchmarks.profiler [ROW]`."""

import argparse
import os
import statistics
import time
from dataclasses import replace

import jitgrad as jg
from benchmarks.frameworks.jitgrad import Jitgrad
from benchmarks.workloads import draw_case

CALLS = {"cpu": 5, "cuda": 100}
"""In a round. Plain and profiled rounds take turns, so that both meet the same spells of a noisy machine."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", nargs="?", default="resnet18")
    parser.add_argument("--device", choices=CALLS, default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    calls = CALLS[given.device]

    def seconds_a_call() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        jg.synchronize(given.device)
        return (time.perf_counter() - start) / calls

    with jg.options(device=given.device):
        case = replace(draw_case(given.row, 0), device=given.device)
        function, arguments = Jitgrad(case, os.cpu_count() or 1).build(0)
        with jg.profile():
            seconds_a_call()
        rounds = []
        for _ in range(given.rounds):
            plain = seconds_a_call()
            with jg.profile() as profile:
                rounds.append((plain, seconds_a_call(), profile))
    print(profile.table(limit=12))
    kernels = statistics.median(sum(kernel.seconds for kernel in each.kernels) / calls for *_, each in rounds)
    print(f"\nkernels, summed    {kernels * 1e3:8.3f} ms")
    for place, name in enumerate(("a plain call", "a profiled call")):
        wall = statistics.median(each[place] for each in rounds)
        print(f"{name:<19}{wall * 1e3:8.3f} ms, of which the sum is {kernels / wall:.1%}")


if __name__ == "__main__":
    main()
