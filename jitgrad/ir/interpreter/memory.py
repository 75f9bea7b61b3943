"""The flat arrays behind MEMORY nodes, with every access checked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitgrad.errors import CompilerError
from jitgrad.ir.interpreter.arrays import Sizes, extent_of, scattered
from jitgrad.ir.interpreter.elementwise import OF_OPERANDS
from jitgrad.ir.interpreter.numbers import Array, from_storage, to_storage
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.uop import UOp


class CheckedMemory:
    """The caller's array for global memory, where bfloat16 may be float32 or bits; a new one for any other."""

    def __init__(self, node: UOp, given: Mapping[UOp, Array], sizes: Sizes) -> None:
        self.dtype = node.dtype
        self.name = f"{node.arg.space} memory {node.arg.number}"
        size = extent_of(node.arg.size, sizes)
        scratch = node.arg.space != "global"
        if not scratch and (node not in given or given[node].ndim != 1 or len(given[node]) < size):
            raise ValueError(f"{self.name} needs a flat array of {size} elements")
        self.elements = np.zeros(size, node.dtype.storage) if scratch else given[node][:size]
        self.written = np.zeros(size, bool) if scratch else None

    def load(self, index: Array, mask: Array) -> Array:
        if mask.ndim == 0 and mask:
            return self._read(index)
        index, mask = np.broadcast_arrays(index, mask)
        found = self._read(index[mask])
        result = np.zeros(index.shape, found.dtype)
        result[mask] = found
        return result

    def store(self, index: Array, value: Array, mask: Array, accumulate: bool) -> None:
        """The operands broadcast together, and their elements are written in row-major order."""
        index, value, mask = np.broadcast_arrays(index, value, mask)
        places, order = np.unique(index[mask], return_inverse=True)
        self._check_bounds("store", places)
        old = self._read(places) if accumulate else np.zeros(len(places), value.dtype)
        new = scattered(old, order, value[mask], self.dtype, accumulate)
        self.elements[places] = to_storage(new, self.dtype) if self.elements.dtype == self.dtype.storage else new
        if self.written is not None:
            self.written[places] = True

    def combine(self, op: Ops, index: Array, value: Array, mask: Array) -> None:
        """An atomic write."""
        index, value, mask = np.broadcast_arrays(index, value, mask)
        self._read(index[mask])
        ufunc: Any = OF_OPERANDS[op]
        ufunc.at(self.elements, index[mask], value[mask])

    def _read(self, places: Array) -> Array:
        self._check_bounds("load", places)
        if self.written is not None and not (written := self.written[places]).all():
            raise CompilerError(f"a load reads element {places[~written].flat[0]} of {self.name} before it is written")
        return from_storage(np.asarray(self.elements[places]), self.dtype)

    def _check_bounds(self, access: str, places: Array) -> None:
        outside = places.view(np.uint64) >= len(self.elements)  # a negative place is huge as unsigned
        if outside.any():
            raise CompilerError(
                f"a {access} at {places[outside].flat[0]} is outside the {len(self.elements)} elements of {self.name}"
            )


class Traffic:
    """Which thread has read, and which has written, each element of a shared memory since the last barrier."""

    NONE, SEVERAL = -1, -2

    def __init__(self, memory: CheckedMemory) -> None:
        self.name = memory.name
        self.readers, self.writers = (np.full(len(memory.elements), self.NONE) for _ in range(2))

    def clear(self) -> None:
        self.readers[:] = self.writers[:] = self.NONE

    def note(self, thread: Array, index: Array, mask: Array, writes: bool) -> None:
        thread, index, mask = np.broadcast_arrays(thread, index, mask)
        threads, places, users = thread[mask], index[mask], self.writers if writes else self.readers
        earlier = users[places]
        users[places] = threads
        users[places[(users[places] != threads) | ((earlier != self.NONE) & (earlier != threads))]] = self.SEVERAL
        for others in (self.writers, self.readers) if writes else (self.writers,):
            if (races := (others[places] != self.NONE) & (others[places] != threads)).any():
                raise CompilerError(f"threads race for element {places[races][0]} of {self.name}: it needs a barrier")


def open_memories(nodes: list[UOp], given: Mapping[UOp, Array], sizes: Sizes) -> dict[UOp, CheckedMemory]:
    """The memory behind each MEMORY and AFTER among `nodes`, which are listed sources first."""
    memories: dict[UOp, CheckedMemory] = {}
    for node in nodes:
        if node.op in (Ops.MEMORY, Ops.AFTER):
            memories[node] = memories[node.src[0]] if node.src else CheckedMemory(node, given, sizes)
    return memories
