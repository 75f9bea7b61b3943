"""Blocks of private, aligned memory, and the pool that recycles them so that their pages stay mapped."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from jitgrad.runtime.pool import Pool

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
