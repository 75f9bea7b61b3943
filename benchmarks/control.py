"""Control flow, changing shapes, long graphs and memory: `python -m benchmarks.control [scan|shapes|chain|memory]`."""

from __future__ import annotations

import gc
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad.engine import statistics

STEPS = 100_000
SCANS: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "running average": (lambda xp, c, x: (c * 0.9 + x,) * 2, ()),
    "sum, nothing stacked": (lambda xp, c, x: (c + x, None), ()),
    "sum of sines": (lambda xp, c, x: (c + xp.sin(x), c), ()),
    "tanh of a scalar": (lambda xp, c, x: (xp.tanh(c * 0.9 + x),) * 2, ()),
    "running average of 4": (lambda xp, c, x: (c * 0.9 + x,) * 2, (4,)),
    "tanh of 16": (lambda xp, c, x: (xp.tanh(c * 0.9 + x),) * 2, (16,)),
    "recurrent cell of 8": (lambda xp, c, x: (xp.tanh(c @ xp.asarray(values(8, 8) / 3) + x),) * 2, (8,)),
}


def values(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def seconds(call: Callable[[], object], count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def race(calls: list[Callable[[], object]], count: int = 1) -> list[float]:
    """The best time of each, over rounds in which they take turns."""
    return [min(times) for times in zip(*([seconds(call, count) for call in calls] for _ in range(15)), strict=True)]


def scan() -> None:
    for name, (step, shape) in SCANS.items():
        xs = values(STEPS, *shape)
        ours = jg.jit(partial(jg.scan, partial(step, jg)))
        calls: list[Callable[[], object]] = [partial(ours, jg.zeros(shape), jg.Tensor(xs))]
        if find_spec("jax"):
            jax = import_module("jax")
            scanned = jax.jit(partial(jax.lax.scan, partial(step, jax.numpy)))
            theirs = partial(scanned, jax.numpy.zeros(shape), jax.numpy.asarray(xs))
            calls.append(partial(lambda wait, call: wait(call()), jax.block_until_ready, theirs))
        times = zip(("jitgrad", "JAX"), race(calls), strict=False)
        print(f"scan, {name}: " + ", ".join(f"{who} {taken / STEPS * 1e9:.1f} ns a step" for who, taken in times))


def softmax(x: jg.Tensor) -> jg.Tensor:
    return F.softmax(x, -1)


def shapes() -> None:
    dynamic = jg.jit(softmax, dynamic_axes={"x": {1: "length"}})
    tensors = [jg.Tensor(values(64, length)) for length in range(8, 208)]
    for name, function in ("eager", softmax), ("jit", jg.jit(softmax)), ("dynamic_axes", dynamic):
        before = statistics.kernels_compiled
        times = sorted(seconds(partial(lambda f, x: f(x).realize(), function, x)) for x in tensors)
        print(
            f"200 lengths, {name}: {statistics.kernels_compiled - before} kernels, {times[100] * 1e6:.0f} us a new one"
        )
    for length in (16, 50, 128, 333, 1000, 4096, 20_000):
        x = jg.Tensor(values(64, length))
        fixed, generic = race([partial(jg.jit(softmax), x), partial(dynamic, x)], 1 + 100_000 // length // 8)
        print(f"softmax (64, {length}): fixed {fixed * 1e6:.1f} us, dynamic {generic / fixed:.2f} times that")


def chain() -> None:
    def long(x: jg.Tensor) -> jg.Tensor:
        for number in range(2500):
            x = jg.sin(x * (1 + number * 1e-6) + 0.1) * 0.99
        return x.sum()

    for name, function in ("eager", jg.value_and_grad(long)), ("jit", jg.jit(jg.value_and_grad(long))):
        print(f"10,000 operations and their gradient, {name}: {seconds(partial(function, jg.ones(64))):.1f} s")


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def memory() -> None:
    x, dynamic = jg.ones((4, 64)), jg.jit(softmax, dynamic_axes={"x": 1})
    numbers = iter(range(10**9))

    def compile_and_drop() -> None:
        number = next(numbers)
        jg.jit(lambda x: x * number + 1)(x)

    runs: dict[str, tuple[Callable[[], object], int]] = {
        "jitted calls": (partial(jg.jit(softmax), x), STEPS),
        "eager calls": (lambda: softmax(x).realize(), STEPS),
        "calls with 2,000 lengths in turn": (lambda: dynamic(np.ones((1, next(numbers) % 2000 + 1))), STEPS // 10),
        "functions compiled and dropped": (compile_and_drop, 2000),
    }
    for name, (call, count) in runs.items():
        seconds(call, 2000)
        before = resident_megabytes()
        seconds(call, count)
        print(f"{count:,} {name}: RSS {before:.1f} MB, then {resident_megabytes():.1f} MB")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "jit has traced")
    parts = {part.__name__: part for part in (scan, shapes, chain, memory)}
    with jg.options(cache_dir="off"):
        for chosen in sys.argv[1:] or parts:
            parts[chosen]()
