"""The memory of one tensor on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad.cpu.blocks import POOL
from jitgrad.runtime.pool import Pool
from jitgrad.runtime.storage import Storage, copy_converted


class Buffer(Storage):
    """Aligned to 64 bytes."""

    __slots__ = ()
    device = "cpu"

    @staticmethod
    def pool() -> Pool:
        return POOL

    def write(self, array: NDArray[Any]) -> None:
        copy_converted(self.view(), array, self.dtype)

    def view(self) -> NDArray[Any]:
        """A writable array over the memory, which keeps this buffer alive."""
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.address, False), "shape": self.shape, "typestr": self.dtype.storage.str}
