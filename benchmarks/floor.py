"""The least time that this machine allows a case, from an FMA peak and a bandwidth.

A CPU's are measured with bare LLVM loops. A card's follow from what its driver reports.
"""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from benchmarks.workloads.case import Case
from jitgrad.cpu.memory import Buffer
from jitgrad.cpu.targets import host_target
from jitgrad.ir import dtypes
from jitgrad.llvm.loader import Library, compile_object

CHAINS = 12
"""Independent sums. Two FMA units with four or five cycles of latency need ten, and AVX2 has sixteen registers."""
TRIAL_SECONDS = 0.01
"""Long beside the time that Python takes to wake the threads."""
TRIALS = 8
_MULTIPLY_ADDS = {75: (64, 512), 80: (64, 1024), 86: (128, 512), 90: (128, 2048)}
"""Of a multiprocessor in a cycle, by compute capability: in float32, and in 16 bits on tensor cores."""


def _loop(name: str, lanes: int, step: str) -> str:
    """`name(data, length, turns)` runs `step` on each chain `{c}` at each turn, as `%block` cycles through `data`."""
    vector = f"<{lanes} x float>"

    def each(line: str) -> str:
        return "\n".join(line.format(c=chain, vector=vector, lanes=lanes) for chain in range(CHAINS))

    return f"""
define void @{name}(ptr %data, i64 %length, i64 %turns) "min-legal-vector-width"="{32 * lanes}" {{
entry:
{each("%first{c} = load volatile {vector}, ptr %data, align 4")}
  br label %loop
loop:
  %turn = phi i64 [0, %entry], [%next_turn, %loop]
  %place = phi i64 [0, %entry], [%next_place, %loop]
{each("%sum{c} = phi {vector} [%first{c}, %entry], [%next{c}, %loop]")}
  %block = getelementptr [{CHAINS} x {vector}], ptr %data, i64 %place
{each(step)}
  %following = add i64 %place, 1
  %wraps = icmp eq i64 %following, %length
  %next_place = select i1 %wraps, i64 0, i64 %following
  %next_turn = add i64 %turn, 1
  %more = icmp ult i64 %next_turn, %turns
  br i1 %more, label %loop, label %done
done:
{each("store volatile {vector} %next{c}, ptr %data, align 4")}
  ret void
}}"""


_STEPS = {
    "multiply": "%next{c} = call {vector} @llvm.fma.v{lanes}f32({vector} %first0, {vector} %first1, {vector} %sum{c})",
    "read": """%at{c} = getelementptr {vector}, ptr %block, i64 {c}
               %value{c} = load {vector}, ptr %at{c}, align 4
               %next{c} = fadd {vector} %sum{c}, %value{c}""",
}


class Card:
    """At its highest clocks, which a card does not hold for long on tensor cores."""

    def __init__(self, threads: int) -> None:
        driver = import_module("pycuda.driver")
        driver.init()
        card = driver.Device(0)
        major, minor = card.compute_capability()
        wide, narrow = _MULTIPLY_ADDS.get(10 * major + minor, _MULTIPLY_ADDS[86])
        cycles = card.multiprocessor_count * card.clock_rate * 1e3
        self.threads, self.name = threads, card.name()
        self.peak, self._narrow_peak = 2 * wide * cycles, 2 * narrow * cycles
        self._bandwidth = 2 * card.memory_clock_rate * 1e3 * card.global_memory_bus_width / 8

    def floor(self, case: Case) -> float:
        peak = self._narrow_peak if case.is_narrow else self.peak
        return max(case.operations / peak, case.footprint / self._bandwidth)


class Machine:
    def __init__(self, threads: int) -> None:
        target = host_target()
        lanes = target.vector_bytes // 4
        text = "\n".join(_loop(name, lanes, step) for name, step in _STEPS.items())
        self._library = Library(compile_object(text, target))
        self.threads = threads
        self._block_bytes = CHAINS * target.vector_bytes
        self.name = f"{target.cpu}, {8 * target.vector_bytes}-bit vectors"
        self.peak = max(self._turns_a_second("multiply", 1) for _ in range(5)) * CHAINS * lanes * 2
        """Float32 operations a second. The best of several, as every row leans on it."""

    def bandwidth(self, footprint: int) -> float:
        """Bytes a second, when each thread reads its share of so many bytes over and over."""
        return self._turns_a_second("read", max(1, footprint // self.threads // self._block_bytes)) * self._block_bytes

    def floor(self, case: Case) -> float:
        return max(case.operations / self.peak, case.footprint / self.bandwidth(case.footprint))

    def _turns_a_second(self, name: str, blocks: int) -> float:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        loop: Callable[[int, int, int], None] = signature(self._library.address(name))
        shares = [Buffer(dtypes.float32, (blocks * self._block_bytes // 4,)) for _ in range(self.threads)]
        for share in shares:
            share.view().fill(0)  # pages that were never written are all one page

        def trial(turns: int) -> float:
            start = time.perf_counter()
            list(pool.map(lambda share: loop(share.address, blocks, turns), shares))
            return time.perf_counter() - start

        with ThreadPoolExecutor(self.threads) as pool:
            turns = blocks
            while min(trial(turns), trial(turns)) < TRIAL_SECONDS:
                turns *= 2
            return self.threads * turns / min(trial(turns) for _ in range(TRIALS))
