"""The memory of one tensor on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from types import MethodType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad.cpu.blocks import Block, SizeClass, size_class
from jitgrad.ir import dtypes
from jitgrad.ir.dtypes import DType


class Buffer:
    """Uninitialised, row-major memory, aligned to 64 bytes. It returns to a pool when the buffer dies.

    Nothing here refers to a buffer but its views, so its reference count tells who can see the memory.
    """

    # `__del__` is a slot that holds the block, bound to the pool's way of taking it back. For a small block no Python
    # code runs then, which matters because a finalizer swallows any Ctrl-C that arrives inside it.
    __slots__ = ("__del__", "__weakref__", "address", "dtype", "nbytes", "shape")

    __del__: Callable[[], None]
    address: int
    dtype: DType
    nbytes: int
    shape: tuple[int, ...]

    def __new__(cls, dtype: DType, shape: tuple[int, ...]) -> Buffer:
        return allocator(dtype, shape)()

    @staticmethod
    def from_numpy(array: NDArray[Any], dtype: DType) -> Buffer:
        """A copy of any array, converted as `astype` would. For bfloat16 the array holds the bits, as uint16."""
        buffer = Buffer(dtype, array.shape)
        np.copyto(buffer.view(), array, casting="equiv" if dtype is dtypes.bfloat16 else "unsafe")
        return buffer

    def view(self) -> NDArray[Any]:
        """A writable array of `dtype.storage` over the memory, which keeps this buffer alive."""
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.address, False), "shape": self.shape, "typestr": self.dtype.storage.str}

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would copy the address, and two buffers would return one block.
        return Buffer.from_numpy, (self.view(), self.dtype)

    def __repr__(self) -> str:
        return f"Buffer({self.dtype!r}, {self.shape})"


@lru_cache(maxsize=1024)
def allocator(dtype: DType, shape: tuple[int, ...]) -> Callable[[], Buffer]:
    """A function that gives a new `Buffer(dtype, shape)` at each call, with the sizes worked out beforehand."""
    if shape and min(shape) < 0:
        raise ValueError(f"cannot allocate a tensor of shape {shape}: an extent is negative")
    nbytes = math.prod(shape) * dtype.itemsize
    blocks = size_class(nbytes)
    take, release, blank = blocks.idle.pop, blocks.release, object.__new__

    def allocate() -> Buffer:
        try:
            block = take()
        except IndexError:
            block = _fresh_block(blocks, dtype, shape)
        buffer = blank(Buffer)
        buffer.__del__ = MethodType(release, block)
        buffer.address = block.address
        buffer.dtype = dtype
        buffer.shape = shape
        buffer.nbytes = nbytes
        return buffer

    return allocate


def _fresh_block(blocks: SizeClass, dtype: DType, shape: tuple[int, ...]) -> Block:
    try:
        return blocks.fresh()
    except MemoryError:
        nbytes = math.prod(shape) * dtype.itemsize
        raise MemoryError(f"cannot allocate {nbytes:,} bytes for a {dtype} tensor of shape {shape}") from None
