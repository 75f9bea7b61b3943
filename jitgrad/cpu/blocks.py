"""Blocks of private, aligned memory, and the bounded pool that recycles them so that their pages stay mapped.

Blocks come back from finalizers, which run in any thread and between any two lines, so there is no lock: a block
belongs to whoever pops it from a deque, and that is atomic.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

ALIGNMENT = 64
"""A cache line, and the widest vector."""
HUGE_PAGE_BYTES = 2 << 20

SMALL_BYTES = 32 << 10
"""Up to this size, filling a block takes about as long as counting it against a shared limit would."""
SMALL_IDLE_BYTES = 1 << 20
"""The most that lies idle in each class of small blocks."""
LARGE_IDLE_BYTES = 256 << 20
"""The most that lies idle in all other classes together: the results of a call on tens of millions of values."""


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


@dataclass(frozen=True, slots=True)
class SizeClass:
    """The blocks of one size. Take the last of `idle`, or else a `fresh` one, and `release` it afterwards."""

    size: int
    idle: deque[Block]
    release: Callable[[Block], None]

    def fresh(self) -> Block:
        try:
            return Block(self.size)
        except MemoryError:
            _large.shrink_to(0)
            return Block(self.size)


class _LargeClasses:
    """The classes that share one limit. The block that has been idle longest goes first."""

    def __init__(self) -> None:
        self.idle: dict[int, deque[Block]] = {}
        self._clock = itertools.count()
        # Taking a block does not lower this, so it only says when to count properly.
        self._idle_bytes_at_most = 0

    def release(self, block: Block) -> None:
        block.idle_since = next(self._clock)
        self.idle[block.size].append(block)
        self._idle_bytes_at_most += block.size
        if self._idle_bytes_at_most > LARGE_IDLE_BYTES:
            self.shrink_to(LARGE_IDLE_BYTES)

    def shrink_to(self, limit: int) -> None:
        classes = self.idle.copy()
        self._idle_bytes_at_most = sum(size * len(blocks) for size, blocks in classes.items())
        with suppress(IndexError, ValueError):  # Another thread has taken the block in question.
            while self._idle_bytes_at_most > limit:
                oldest = min(filter(None, classes.values()), key=lambda blocks: blocks[0].idle_since)
                freed = oldest.popleft().size
                self._idle_bytes_at_most -= freed


_large = _LargeClasses()
_classes: dict[int, SizeClass] = {}


def size_class(nbytes: int) -> SizeClass:
    """The class that serves `nbytes`. There are four to each doubling, so at most a fifth of a block is spare."""
    if nbytes > LARGE_IDLE_BYTES:
        nowhere: deque[Block] = deque(maxlen=0)
        return SizeClass(nbytes, nowhere, nowhere.append)
    step = max(ALIGNMENT, 1 << nbytes.bit_length() >> 3)
    size = nbytes + -nbytes % step or ALIGNMENT
    return _classes.get(size) or _classes.setdefault(size, _new_class(size))


def _new_class(size: int) -> SizeClass:
    if size > SMALL_BYTES:
        return SizeClass(size, _large.idle.setdefault(size, deque()), _large.release)
    # A block's Python objects take about 512 bytes of their own.
    idle: deque[Block] = deque(maxlen=SMALL_IDLE_BYTES // (size + 512))
    return SizeClass(size, idle, idle.append)
