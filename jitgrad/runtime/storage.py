"""The memory of one tensor, on any device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from types import MethodType
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from jitgrad.ir import dtypes
from jitgrad.ir.dtypes import DType
from jitgrad.runtime.pool import Block, Pool


class Storage:
    """Uninitialised, row-major memory, which returns to its device's pool when this dies. Each device has a subclass.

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

    device: ClassVar[str]

    def __new__(cls, dtype: DType, shape: tuple[int, ...]) -> Self:
        return cls.allocator(dtype, shape)()

    @classmethod
    def allocator(cls, dtype: DType, shape: tuple[int, ...]) -> Callable[[], Self]:
        """A function that gives a new buffer at each call, with the sizes worked out beforehand."""
        return _allocator(cls, dtype, shape)

    @staticmethod
    def pool() -> Pool:
        raise NotImplementedError

    @classmethod
    def from_numpy(cls, array: NDArray[Any], dtype: DType) -> Self:
        buffer = _allocator(cls, dtype, array.shape)()
        buffer.write(array)
        return buffer  # type: ignore[no-any-return]

    def write(self, array: NDArray[Any]) -> None:
        """Take any array of this shape, converted as `astype` would. For bfloat16 it holds the bits, as uint16."""
        raise NotImplementedError

    def view(self) -> NDArray[Any]:
        """The contents as an array of `dtype.storage`: over the memory if the host can reach it, or else a copy."""
        raise NotImplementedError

    def copy(self) -> Self:
        return self.from_numpy(self.view(), self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would copy the address, and two buffers would return one block.
        return self.from_numpy, (self.view(), self.dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype!r}, {self.shape})"


def copy_converted(target: NDArray[Any], source: NDArray[Any], dtype: DType) -> NDArray[Any]:
    np.copyto(target, source, casting="equiv" if dtype is dtypes.bfloat16 else "unsafe")
    return target


def _new_allocator(kind: type[Storage], dtype: DType, shape: tuple[int, ...]) -> Callable[[], Any]:
    if shape and min(shape) < 0:
        raise ValueError(f"cannot allocate a tensor of shape {shape}: an extent is negative")
    nbytes, pool = math.prod(shape) * dtype.itemsize, kind.pool()
    blocks = pool.size_class(nbytes)
    take, release, blank = blocks.idle.pop, blocks.release, object.__new__

    def fresh() -> Block:
        try:
            return pool.fresh(blocks.size)
        except MemoryError:
            tensor = f"a {dtype} tensor of shape {shape} on {kind.device}"
            raise MemoryError(f"cannot allocate {nbytes:,} bytes for {tensor}") from None

    def allocate() -> Storage:
        try:
            block = take()
        except IndexError:
            block = fresh()
        buffer = blank(kind)
        buffer.__del__ = MethodType(release, block)
        buffer.address = block.address
        buffer.dtype = dtype
        buffer.shape = shape
        buffer.nbytes = nbytes
        return buffer

    return allocate


_allocator: Callable[..., Callable[[], Any]] = lru_cache(maxsize=1024)(_new_allocator)
