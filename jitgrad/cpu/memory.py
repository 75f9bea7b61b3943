"""The memory of one tensor on the CPU."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jitgrad.cpu.blocks import POOL
from jitgrad.ir import dtypes
from jitgrad.ir.dtypes import DType
from jitgrad.runtime.pool import Pool
from jitgrad.runtime.storage import Storage


class Buffer(Storage):
    """Aligned to 64 bytes."""

    __slots__ = ()
    device = "cpu"

    @staticmethod
    def pool() -> Pool:
        return POOL

    @classmethod
    def from_numpy(cls, array: NDArray[Any], dtype: DType) -> Self:
        buffer = cls.allocator(dtype, array.shape)()
        np.copyto(buffer.view(), array, casting="equiv" if dtype is dtypes.bfloat16 else "unsafe")
        return buffer

    def view(self) -> NDArray[Any]:
        """A writable array over the memory, which keeps this buffer alive."""
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.address, False), "shape": self.shape, "typestr": self.dtype.storage.str}


allocator = Buffer.allocator
