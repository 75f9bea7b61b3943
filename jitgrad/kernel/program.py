"""A recorded kernel as the payload of a graph's node: it gives tile IR for any target."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from jitgrad.engine.devices import CPU
from jitgrad.errors import ScheduleError
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import digits_of, index_of
from jitgrad.ir.interpreter import run_tiles
from jitgrad.ir.interpreter.numbers import from_storage, to_storage
from jitgrad.ir.limits import limit_faults
from jitgrad.ir.payloads import Index, Memory, TileProgram
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel
from jitgrad.kernel.on_cpu import CpuBlock
from jitgrad.kernel.on_gpu import GpuBlock
from jitgrad.kernel.statements import Barrier, Source, Statement, extents
from jitgrad.tile.builder import Builder
from jitgrad.tile.lower import maps_of, task_below
from jitgrad.tile.pipelined.parts import in_bands


@dataclass(frozen=True)
class Program(TileProgram):
    """It is made of plain records, so equal kernels share their code, also through the disk cache."""

    source: Source

    @property
    def memories(self) -> tuple[UOp, ...]:
        """Its buffers as a plan's canonical kernel has them, unless one tensor is passed twice."""
        arrays = enumerate(self.source.arguments)
        return tuple(UOp(Ops.MEMORY, each.dtype, (), Memory(n, math.prod(extents(each)))) for n, each in arrays)

    def tiles(self, memories: tuple[UOp, ...], target: Target) -> TileKernel:
        try:
            return _lowered(self.name, self.source, memories, target)
        except ScheduleError as error:
            raise ScheduleError(f"kernel {self.name}: {error}") from None

    def interpret(self, inputs: list[Any]) -> list[Any]:
        memories, given = self.memories, zip(inputs, self.source.inputs, strict=True)
        arrays = [to_storage(np.asarray(array), like.dtype).ravel() for array, like in given]
        results = [np.zeros(extents(like), like.dtype.storage) for like in self.results]
        flat = dict(zip(memories, [*arrays, *(each.reshape(-1) for each in results)], strict=True))
        run_tiles(self.tiles(memories, CPU.target()), flat)
        return [from_storage(array, like.dtype) for array, like in zip(results, self.results, strict=True)]


@lru_cache(maxsize=64)
def _lowered(name: str, source: Source, memories: tuple[UOp, ...], target: Target) -> TileKernel:
    """Where the hardware has no clusters, one task runs a cluster's blocks in turn, from barrier to barrier."""
    together = 1 if target.is_hopper_or_later else source.cluster
    tasks, threads = math.prod(source.grid) // together, source.threads if target.is_gpu else 1
    task = task_below(tasks)
    builder, kind = Builder(task, threads), GpuBlock if target.is_gpu else CpuBlock
    numbers = (index_of(task) * together + rank for rank in range(together))
    blocks = [kind(builder, source, memories, _ids(source, number, target), target) for number in numbers]
    for phase in _phases(source.body):
        for block in blocks:
            block.run(phase)
    body, arguments = builder.finish(), tuple(dict.fromkeys(memories))
    kernel = TileKernel(name, arguments, task, tasks, body, threads, maps_of(body), source.cluster // together)
    nodes = body.toposort()
    for fault in limit_faults(kernel, nodes, target):
        raise ScheduleError(f"{fault}. Use smaller tiles or fewer stages")
    scratch = sum(n.arg.size * n.dtype.itemsize for n in nodes if n.op is Ops.MEMORY and n.arg.space == "scratch")
    if scratch > target.max_scratch_bytes:
        raise ScheduleError(f"a block's tiles take {scratch:,} bytes, and a CPU allows {target.max_scratch_bytes:,}")
    return kernel


def _ids(source: Source, number: Index, target: Target) -> list[Index]:
    """Row-major, but a GPU's blocks go through the last two axes in bands, so that its cache holds what they share."""
    ids = digits_of(number, source.grid)
    if target.is_gpu and len(ids) > 1 and source.cluster == 1:
        ids[-2:] = in_bands(ids[-2] * source.grid[-1] + ids[-1], *source.grid[-2:])
    return ids


def _phases(body: Sequence[Statement]) -> Iterator[Sequence[Statement]]:
    start = 0
    for place, statement in enumerate(body, 1):
        if statement == Barrier("cluster") or place == len(body):
            yield body[start:place]
            start = place
