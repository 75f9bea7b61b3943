"""All that a search needs of a device: memory, kernels made ready to run, and a clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jitgrad.cpu.launch import load_program
from jitgrad.cpu.memory import Buffer
from jitgrad.cpu.targets import host_target
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import evaluate
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import Library, compile_object
from jitgrad.runtime.program import Launch, Operand, Program
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel

Call = Callable[[], None]
Sizes = Mapping[str, int]

KEPT_KERNELS = 256
"""Enough for a model's default kernels and the candidates that may still win."""
_LONG_WORK = 10**9  # so that other threads run while a candidate does


class Allocation(Protocol):
    @property
    def address(self) -> int: ...


class Device(Protocol):
    def runs(self, target: Target) -> bool:
        """Whether code for the target can run here."""

    def allocate(self, nbytes: int) -> Allocation: ...

    def write(self, memory: Any, data: NDArray[np.uint8]) -> None: ...

    def read(self, memory: Any) -> NDArray[np.uint8]:
        """The bytes after all calls so far. They may change with the next one."""

    def load(self, runs: Sequence[tuple[Kernel, Sizes]], addresses: Mapping[UOp, int], target: Target) -> Call:
        """A call that runs the kernels in turn, each with its run-time sizes."""

    def seconds(self, calls: Sequence[Call], repeats: int) -> list[float]:
        """Make the calls in turn, `repeats` times over, and give the mean time of each."""


@dataclass(frozen=True)
class _Code:
    library: Library
    address: int
    tiles: TileKernel
    scratch_bytes: int


class Cpu:
    """Candidates are compiled apart from the engine's kernels, so that the losers reach none of its caches."""

    def __init__(self, build_tiles: Callable[[Kernel, Target], TileKernel]) -> None:
        @lru_cache(maxsize=KEPT_KERNELS)
        def compile_kernel(body: UOp, schedule: Schedule | None, target: Target) -> _Code:
            tiles = build_tiles(Kernel(body, schedule=schedule), target)
            emitted = emit_kernel(tiles, tiles.name, target)
            library = Library(compile_object(emitted.text, target))
            return _Code(library, library.address(emitted.symbol), tiles, emitted.scratch_bytes)

        self._compile = compile_kernel

    def runs(self, target: Target) -> bool:
        host = host_target()
        return (target.triple, target.cpu) == (host.triple, host.cpu) and target.features <= host.features

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(dtypes.uint8, (nbytes,))

    def write(self, memory: Buffer, data: NDArray[np.uint8]) -> None:
        memory.view()[:] = data

    def read(self, memory: Buffer) -> NDArray[np.uint8]:
        return memory.view()

    def load(self, runs: Sequence[tuple[Kernel, Sizes]], addresses: Mapping[UOp, int], target: Target) -> Call:
        launches, codes = [], []
        for kernel, sizes in runs:
            form, buffers = kernel.canonical()
            codes.append(code := self._compile(form.body, form.schedule, target))
            words = (sizes[a.arg.name] if a.op is Ops.SIZE else addresses[buffers[a]] for a in code.tiles.arguments)
            operands = tuple(Operand("literal", word) for word in words)
            launches.append(Launch(code.address, operands, evaluate(code.tiles.tasks, sizes)))
        scratch_bytes = max((code.scratch_bytes for code in codes), default=0)
        return load_program(Program(tuple(launches), 0, 0, scratch_bytes, target.cores, _LONG_WORK, tuple(codes)))

    def seconds(self, calls: Sequence[Call], repeats: int) -> list[float]:
        totals, clock = [0.0] * len(calls), time.perf_counter
        before = clock()
        for _ in range(repeats):
            for place, call in enumerate(calls):
                call()
                after = clock()
                totals[place] += after - before
                before = after
        return [total / repeats for total in totals]
