"""Takes a target. Gives its roofline: the least time in which it can do so much arithmetic on so many bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from jitgrad.cpu import peaks
from jitgrad.ir.target import Target

Precision = Literal["tensor cores", "float32", "float64"]

_MULTIPLY_ADDS: dict[int, dict[Precision, int]] = {
    75: {"tensor cores": 512, "float32": 64, "float64": 2},
    80: {"tensor cores": 1024, "float32": 64, "float64": 32},
    86: {"tensor cores": 512, "float32": 128, "float64": 2},
    90: {"tensor cores": 2048, "float32": 128, "float64": 64},
}
_FMA_UNITS = 2  # of a usual CPU core
_CACHE_BYTES_A_CYCLE = 32  # between a core or multiprocessor and the second cache
_CPU_LATENCY, _GPU_LATENCY = 1e-7, 1.5e-6  # about what a kernel takes that does nothing
_LARGEST_CACHE = 64 << 20  # a usual last cache, and the sizes of which it still holds a good part


class Level(NamedTuple):
    """Data of no more than `capacity` bytes could all lie here, and be read at `bandwidth` bytes a second."""

    name: str
    capacity: float
    bandwidth: float


@dataclass(frozen=True)
class Roofline:
    """`peaks` are in operations a second, `levels` run from the fastest, and `latency` is an empty kernel's seconds."""

    name: str
    peaks: Mapping[Precision, float]
    levels: tuple[Level, ...]
    latency: float

    def level_for(self, footprint: int) -> Level:
        """The fastest level that holds so many bytes."""
        return next(level for level in self.levels if footprint <= level.capacity)

    def __str__(self) -> str:
        rates = [f"{peak / 1e9:,.0f} GFLOP/s {precision}" for precision, peak in self.peaks.items()]
        rates += (f"{level.bandwidth / 1e9:,.0f} GB/s {level.name}" for level in self.levels)
        return f"{self.name}: {', '.join(rates)}"


def multiply_adds(capability: int) -> dict[Precision, int]:
    """Of a multiprocessor in a cycle. Tensor cores take 16-bit floats. Any other card counts as a consumer's."""
    return _MULTIPLY_ADDS.get(capability, _MULTIPLY_ADDS[86])


def nominal_roofline(target: Target) -> Roofline:
    """From the record alone."""
    cycles, lanes = target.cores * target.hertz, target.vector_bytes // 4
    units: dict[Precision, int] = {"float32": _FMA_UNITS * lanes, "float64": _FMA_UNITS * lanes // 2}
    if target.is_gpu:
        units = multiply_adds(target.capability)
    cached = Level("L2", target.cores * target.l2_bytes, max(_CACHE_BYTES_A_CYCLE * cycles, target.memory_bandwidth))
    return Roofline(
        f"{target.name}, {target.cores} {'multiprocessor' if target.is_gpu else 'core'}{'s' * (target.cores > 1)}",
        {precision: 2 * count * cycles for precision, count in units.items()},
        (cached, Level("memory", math.inf, target.memory_bandwidth)),
        _GPU_LATENCY if target.is_gpu else _CPU_LATENCY,
    )


def roofline_here(target: Target) -> Roofline:
    """For a target that runs on this machine. A card's record has its driver's clocks, and a CPU is measured."""
    nominal = nominal_roofline(target)
    if target.device != "cpu":
        return nominal
    peak, levels = _measured(target.cores, target.cores * target.l2_bytes)
    return replace(nominal, peaks={"float32": peak, "float64": peak / 2}, levels=levels)


@cache
def _measured(threads: int, second: int) -> tuple[float, tuple[Level, ...]]:
    """Each level is read well inside its bounds."""
    last = max(_LARGEST_CACHE, 2 * second)
    trials = ("L2", second, second // 4), ("L3", last, 2 * second), ("memory", math.inf, 2 * last)
    levels = tuple(Level(name, capacity, peaks.bandwidth(threads, size)) for name, capacity, size in trials)
    return peaks.peak_flops(threads), levels
