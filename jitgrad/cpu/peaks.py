"""The most that this machine does in a second, measured with bare loops on the pool's threads."""

from __future__ import annotations

import time
from functools import cache

from jitgrad.cpu.launch import load_program
from jitgrad.cpu.memory import Buffer
from jitgrad.cpu.native.loading import load_procedures
from jitgrad.cpu.targets import host_target
from jitgrad.ir import dtypes
from jitgrad.llvm.loader import Library, compile_object
from jitgrad.llvm.procedures import Procedure, Word
from jitgrad.runtime.program import Launch, Operand, Program

CHAINS = 12
"""Independent sums. Two FMA units with four or five cycles of latency need ten, and AVX2 has sixteen registers."""
TRIAL_SECONDS = 0.0005
"""Long beside the time that the threads take to wake, and short enough to fit between a busy machine's other work."""
SEARCH_SECONDS, LEAST_TRIALS = 0.1, 16
"""The best trial of this long a time counts."""

_STEPS = {
    "multiply": "%next{c} = call {v} @llvm.fmuladd.v{lanes}f32({v} %first0, {v} %first1, {v} %sum{c})",
    "read": """%at{c} = getelementptr {v}, ptr %block, i64 {c}
               %value{c} = load {v}, ptr %at{c}, align 4
               %next{c} = fadd {v} %sum{c}, %value{c}""",
}


def _loop(name: str, lanes: int, step: str) -> str:
    """`name(data, length, turns)` runs `step` on each chain `{c}` at each turn, as `%block` cycles through `data`."""
    vector = f"<{lanes} x float>"

    def each(line: str) -> str:
        return "\n".join(line.format(c=chain, v=vector, lanes=lanes) for chain in range(CHAINS))

    return f"""
define void @{name}(ptr %data, i64 %length, i64 %turns) "min-legal-vector-width"="{32 * lanes}" {{
entry:
{each("%first{c} = load volatile {v}, ptr %data, align 4")}
  br label %loop
loop:
  %turn = phi i64 [0, %entry], [%next_turn, %loop]
  %place = phi i64 [0, %entry], [%next_place, %loop]
{each("%sum{c} = phi {v} [%first{c}, %entry], [%next{c}, %loop]")}
  %block = getelementptr [{CHAINS} x {vector}], ptr %data, i64 %place
{each(step)}
  %following = add i64 %place, 1
  %wraps = icmp eq i64 %following, %length
  %next_place = select i1 %wraps, i64 0, i64 %following
  %next_turn = add i64 %turn, 1
  %more = icmp ult i64 %next_turn, %turns
  br i1 %more, label %loop, label %done
done:
{each("store volatile {v} %next{c}, ptr %data, align 4")}
  ret void
}}"""


@cache
def _loops() -> Library:
    target = host_target()
    text = "\n".join(_loop(name, target.vector_bytes // 4, step) for name, step in _STEPS.items())
    return Library(compile_object(text, target))


def loop_over_shares(code: Procedure, operands: Word, first: Word, end: Word, scratch: Word) -> None:
    loop, data, share_bytes, length, turns = (operands[place] for place in range(5))
    with code.count(end - first) as task:
        code.call(loop, data + (first + task) * share_bytes, length, turns)


def peak_flops(threads: int) -> float:
    """Float32 operations a second."""
    return _bytes_a_second("multiply", threads, 0) / dtypes.float32.itemsize * 2


def bandwidth(threads: int, footprint: int) -> float:
    """Bytes a second, when each thread reads its share of so many bytes over and over."""
    return _bytes_a_second("read", threads, footprint)


def _bytes_a_second(name: str, threads: int, footprint: int) -> float:
    block_bytes = CHAINS * host_target().vector_bytes
    blocks = max(1, footprint // threads // block_bytes)
    data = Buffer(dtypes.uint8, (threads * blocks * block_bytes,))
    data.view().fill(0)  # pages that were never written are all one page
    kernel = load_procedures((loop_over_shares,)).address(loop_over_shares.__name__)
    words = [Operand("literal", word) for word in (_loops().address(name), data.address, blocks * block_bytes, blocks)]
    call = load_program(Program((Launch(kernel, (*words, Operand(0)), threads),), 1, 0, 0, threads, 10**9))

    turns, best, trials, deadline = blocks, 0.0, 0, time.perf_counter() + SEARCH_SECONDS
    while trials < LEAST_TRIALS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call(turns)
        seconds, trials = time.perf_counter() - start, trials + 1
        best, turns = max(best, turns / seconds), turns * 2 if seconds < TRIAL_SECONDS else turns
    return threads * best * block_bytes
