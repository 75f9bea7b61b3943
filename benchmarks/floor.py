"""The least time that this machine allows a case, from an FMA peak and a bandwidth.

A CPU's are measured with bare LLVM loops. A card's follow from what its driver reports.
"""

from importlib import import_module

from benchmarks.workloads.case import Case
from jitgrad.cpu import peaks
from jitgrad.cpu.targets import host_target
from jitgrad.explore.roofline import multiply_adds


class Card:
    """At its highest clocks, which a card does not hold for long on tensor cores."""

    def __init__(self, threads: int) -> None:
        driver = import_module("pycuda.driver")
        driver.init()
        card = driver.Device(0)
        major, minor = card.compute_capability()
        units = multiply_adds(10 * major + minor)
        cycles = card.multiprocessor_count * card.clock_rate * 1e3
        self.threads, self.name = threads, card.name()
        self.peak, self._narrow_peak = 2 * units["float32"] * cycles, 2 * units["tensor cores"] * cycles
        self._bandwidth = 2 * card.memory_clock_rate * 1e3 * card.global_memory_bus_width / 8

    def floor(self, case: Case) -> float:
        peak = self._narrow_peak if case.is_narrow else self.peak
        return max(case.operations / peak, case.footprint / self._bandwidth)


class Machine:
    def __init__(self, threads: int) -> None:
        target = host_target()
        self.threads = threads
        self.name = f"{target.cpu}, {8 * target.vector_bytes}-bit vectors"
        self.peak = max(peaks.peak_flops(threads) for _ in range(5))
        """Float32 operations a second. The best of several, as every row leans on it."""

    def bandwidth(self, footprint: int) -> float:
        """Bytes a second, when each thread reads its share of so many bytes over and over."""
        return peaks.bandwidth(self.threads, footprint)

    def floor(self, case: Case) -> float:
        return max(case.operations / self.peak, case.footprint / self.bandwidth(case.footprint))
