"""All that a search needs of a device: memory, kernels made ready to run, and a clock."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jitgrad.engine.devices import CPU
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import evaluate
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.runtime.device import Device, Library
from jitgrad.runtime.program import Launch, Needs, Operand, Program
from jitgrad.runtime.storage import Storage
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel

Call = Callable[[], None]
Sizes = Mapping[str, int]

KEPT_KERNELS = 256
"""Enough for a model's default kernels and the candidates that may still win."""
_LONG_WORK = 10**9  # so that other threads run while a candidate does


@dataclass(frozen=True)
class _Code:
    library: Library
    address: Any
    tiles: TileKernel
    needs: Needs


class Runner:
    """Candidates are compiled apart from the engine's kernels, so that the losers reach none of its caches."""

    device = CPU

    def __init__(self, build_tiles: Callable[[Kernel, Target], TileKernel], device: Device = CPU) -> None:
        @lru_cache(maxsize=KEPT_KERNELS)
        def compile_kernel(body: UOp, schedule: Schedule | None, target: Target) -> _Code:
            tiles = build_tiles(Kernel(body, schedule=schedule), target)
            emitted = emit_kernel(tiles, tiles.name, target)
            library = device.load(device.compile(emitted.text, target, 0).object_code())
            return _Code(library, library.address(emitted.symbol), tiles, Needs.of(tiles, emitted.scratch_bytes))

        self.device, self._compile = device, compile_kernel

    def runs(self, target: Target) -> bool:
        """Whether code for the target can run here."""
        return self.device.runs(target)

    def allocate(self, nbytes: int) -> Storage:
        return self.device.storage(dtypes.uint8, (nbytes,))

    def load(self, runs: Sequence[tuple[Kernel, Sizes]], addresses: Mapping[UOp, int], target: Target) -> Call:
        """A call that runs the kernels in turn, each with its run-time sizes."""
        launches, codes = [], []
        for kernel, sizes in runs:
            form, buffers = kernel.canonical()
            codes.append(code := self._compile(form.body, form.schedule, target))
            words = (sizes[a.arg.name] if a.op is Ops.SIZE else addresses[buffers[a]] for a in code.tiles.arguments)
            operands = tuple(Operand("literal", word) for word in words)
            launches.append(Launch(code.address, operands, evaluate(code.tiles.tasks, sizes), code.needs))
        scratch_bytes = max((code.needs.scratch_bytes for code in codes), default=0)
        program = Program(tuple(launches), 0, 0, scratch_bytes, target.cores, _LONG_WORK, tuple(codes))
        return self.device.load_program(program)

    def seconds(self, calls: Sequence[Call], repeats: int) -> list[float]:
        """Make the calls in turn, `repeats` times over, and give the mean time of each."""
        return self.device.seconds(calls, repeats)
