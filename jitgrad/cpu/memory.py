"""The memory of one tensor on the CPU, and the pool that recycles it so that its pages stay mapped."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from typing import IO, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from jitgrad.ir import DType
from jitgrad.runtime.pool import Pool
from jitgrad.runtime.storage import Storage, copy_converted

LEAST_MAPPED_BYTES = 4 << 20
"""A mapping holds a file descriptor, of which a process often has only 1,024. A smaller file is read in about 1 ms."""

_addresses: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()

ALIGNMENT = 64
"""A cache line, and the widest vector."""
HUGE_PAGE_BYTES = 2 << 20
LARGE_IDLE_BYTES = 256 << 20
"""The results of a call on tens of millions of values."""


class Block:
    """Memory of the process alone, which goes back to the system when the block dies."""

    __slots__ = ("_memory", "address", "idle_since", "size")

    def __init__(self, size: int) -> None:
        alignment = ALIGNMENT if size < HUGE_PAGE_BYTES else HUGE_PAGE_BYTES
        memory = _reserve(size + alignment) if size >= HUGE_PAGE_BYTES else np.empty(size + alignment, np.uint8).data
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        padding = -start % alignment
        if isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # The kernel may be built without huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE, padding, size)
        self._memory = memory
        self.address = start + padding
        self.size = size
        self.idle_since = 0


def _reserve(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError from None


POOL = Pool(Block, ALIGNMENT, LARGE_IDLE_BYTES)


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


class Mapped(Buffer):
    """A row-major part of a file's mapping, which is never written: a writer takes a copy first.

    It lies wherever the file has it. x86-64 and AArch64 both load from any address.
    """

    __slots__ = ("array", "frugal")
    array: NDArray[Any]
    frugal: bool
    """Whether many such weights are rather read where they lie than packed, which is faster but takes memory."""

    def __new__(cls, dtype: DType, array: NDArray[Any], frugal: bool = True) -> Self:
        buffer = object.__new__(cls)
        buffer.frugal = frugal
        buffer.array, buffer.address = array, array.__array_interface__["data"][0]
        buffer.dtype, buffer.shape, buffer.nbytes = dtype, array.shape, array.nbytes
        return buffer

    @classmethod
    def from_numpy(cls, array: NDArray[Any], dtype: DType) -> Any:
        return Buffer.from_numpy(array, dtype)

    def view(self) -> NDArray[Any]:
        """A read-only array over the file."""
        return self.array.view()


def map_file(file: IO[bytes]) -> memoryview:
    """The whole of an open file that is not empty, to be read only."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _addresses[mapping] = np.frombuffer(mapping, np.uint8).ctypes.data
    return memoryview(mapping)


def release_pages(address: int, size: int) -> None:
    """If those bytes lie in a mapped file, give their memory back to the system. Reading them fetches them again."""
    for mapping in filter(None, (reference() for reference in _addresses.keyrefs())):
        if 0 <= (offset := address - _addresses[mapping]) < len(mapping):
            with suppress(OSError):  # The process may have locked its memory.
                mapping.madvise(mmap.MADV_DONTNEED, offset - offset % mmap.PAGESIZE, size + offset % mmap.PAGESIZE)


def download(array: NDArray[Any], address: int) -> None:
    ctypes.memmove(array.ctypes.data, address, array.nbytes)


def upload(address: int, data: memoryview) -> None:
    ctypes.memmove(address, data.tobytes(), data.nbytes)
