"""Sort, top-k, cumulative sum, gather and scatter beside PyTorch: `python -m benchmarks.ordered [OPERATION ...]`."""

import argparse
import time
from functools import partial

import numpy as np
import torch

import jitgrad as jg

SHAPES = ((1_300_021,), (1500, 700), (20_000, 50))
SECONDS = 0.25
K = 20

OPERATIONS = {
    "sort": (lambda x, places: x.sort(), lambda x, places: x.sort().values),
    "argsort": (lambda x, places: x.argsort(), lambda x, places: x.argsort(stable=True)),
    "topk": (lambda x, places: x.topk(K).values, lambda x, places: x.topk(K).values),
    "cumulative_sum": (lambda x, places: x.cumulative_sum(-1), lambda x, places: x.cumsum(-1)),
    "gather": (lambda x, places: x.take_along_axis(places), lambda x, places: x.gather(-1, places)),
    "scatter": (lambda x, places: x.scatter(places, x), lambda x, places: x.scatter(-1, places, x)),
    "scatter_add": (lambda x, places: x.scatter_add(places, x), lambda x, places: x.scatter_add(-1, places, x)),
}


def least_milliseconds(call) -> float:
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    times = []
    while sum(times) < SECONDS or len(times) < 3:
        start = clock()
        call()
        times.append(clock() - start)
    return 1e3 * min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", default=list(OPERATIONS))
    parser.add_argument("--shape", action="append", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, help="one is timed by its CPU time, which a busy machine hardly changes")
    arguments, generator = parser.parse_args(), np.random.default_rng(0)
    threads = arguments.threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    print("| Operation | Shape | jitgrad, ms | PyTorch, ms | Ratio |\n|---|---|---|---|---|")
    for name in arguments.operations:
        for shape in arguments.shape or SHAPES:
            x = generator.standard_normal(shape).astype(arguments.dtype)
            places = generator.random(shape).argsort()  # no place twice, or PyTorch's scatter could keep either write
            ours = partial(jg.jit(OPERATIONS[name][0], threads=threads), jg.asarray(x), jg.asarray(places))
            theirs = partial(OPERATIONS[name][1], torch.from_numpy(x), torch.from_numpy(places))
            np.testing.assert_allclose(ours(), theirs(), rtol=1e-6, atol=1e-4)
            own, other = least_milliseconds(ours), least_milliseconds(theirs)
            print(f"| {name} | {' x '.join(map(str, shape))} | {own:.2f} | {other:.2f} | {other / own:.1f} |")


if __name__ == "__main__":
    main()
