"""A launch's parameters as the bytes that its kernel takes: the guard, the operands, and then the tensor maps."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from jitgrad.gpu.driver import Driver
from jitgrad.ir.payloads import TensorMap
from jitgrad.runtime.program import Launch, Operand

MAP_BYTES = 128
_MAP_ALIGNMENT = 64
_PARAMETERS_START = 0x210  # in the constant bank of sm_90a. A parameter is aligned there, and not within the bytes.
_DEFAULT_SHARED_BYTES = 48 << 10

_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType's unsigned integers, by size: a copy converts nothing
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_ZEROS = 0, 2, 0


def maps_offset(words: int) -> int:
    """Where the tensor maps start, after this many words."""
    return 8 * words + -(_PARAMETERS_START + 8 * words) % _MAP_ALIGNMENT


def base_number(operand: Operand, arguments: int) -> int:
    """A call's bases are the addresses of its arguments, that of its arena, and last of all 0."""
    return operand.base if isinstance(operand.base, int) else arguments + (operand.base == "literal")


class Parameters:
    """Each word is an offset from one of a call's bases."""

    def __init__(self, card: Driver, launch: Launch, guard: Operand, arguments: int) -> None:
        self.launch = launch
        self.words = [(base_number(each, arguments), each.offset) for each in (guard, *launch.operands)]
        self.encoders = [(place + 1, _MapEncoder(card, each)) for place, each in launch.needs.maps]
        count = len(self.words)
        padding = maps_offset(count) - 8 * count if self.encoders else 0
        self.layout = struct.Struct(f"<{count}q{padding}x" + f"{MAP_BYTES}s" * len(self.encoders))
        launch.address.prepare([f"{self.layout.size}s"])
        if launch.needs.scratch_bytes > _DEFAULT_SHARED_BYTES:
            limit = card.pycuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            launch.address.set_attribute(limit, launch.needs.scratch_bytes)

    def packed(self, bases: Sequence[int]) -> bytes:
        words = [bases[base] + offset for base, offset in self.words]
        return self.layout.pack(*words, *[encoder.encode(words[place]) for place, encoder in self.encoders])

    def launch_on(self, stream: Any, bases: Sequence[int]) -> None:
        launch, needs = self.launch, self.launch.needs
        grid, block = (launch.tasks, 1), (needs.threads, 1, 1)
        launch.address.prepared_async_call(grid, block, stream, self.packed(bases), shared_size=needs.scratch_bytes)


class _MapEncoder:
    def __init__(self, card: Driver, view: TensorMap) -> None:
        itemsize, rank = view.memory.dtype.itemsize, len(view.extents)
        self.card, self.offset = card, view.offset * itemsize
        self.room = ctypes.create_string_buffer(MAP_BYTES + _MAP_ALIGNMENT)
        self.map = ctypes.c_void_p(ctypes.addressof(self.room) + -ctypes.addressof(self.room) % _MAP_ALIGNMENT)
        self.kind = (_MAP_TYPES[itemsize], rank)
        self.geometry = (
            (ctypes.c_uint64 * rank)(*view.extents),
            (ctypes.c_uint64 * rank)(*(stride * itemsize for stride in view.strides[1:])),
            (ctypes.c_uint32 * rank)(*view.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            *(_NO_INTERLEAVE, _SWIZZLES[view.swizzle_bytes], _PROMOTE_128_BYTES, _FILL_ZEROS),
        )

    def encode(self, address: int) -> bytes:
        start = ctypes.c_void_p(address + self.offset)
        self.card.check(self.card.library.cuTensorMapEncodeTiled(self.map, *self.kind, start, *self.geometry))
        return ctypes.string_at(self.map, MAP_BYTES)
