"""The bounded pool that recycles one device's blocks of memory.

Blocks come back from finalizers, which run in any thread and between any two lines, so there is no lock: a block
belongs to whoever pops it from a deque, and that is atomic.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

SMALL_BYTES = 32 << 10
"""Up to this size, filling a block takes about as long as counting it against a shared limit would."""
SMALL_IDLE_BYTES = 1 << 20
"""The most that lies idle in each class of small blocks."""


class Block(Protocol):
    """Memory that goes back to the system when the block dies."""

    address: int
    size: int
    idle_since: int


@dataclass(frozen=True, slots=True)
class SizeClass:
    """The blocks of one size. Take the last of `idle`, or else a fresh one, and `release` it afterwards."""

    size: int
    idle: deque[Block]
    release: Callable[[Block], None]


class Pool:
    """`idle_limit` is the most that lies idle in all the large classes together. What lay longest goes first."""

    def __init__(self, new_block: Callable[[int], Block], alignment: int, idle_limit: int) -> None:
        self.new_block, self.alignment, self.idle_limit = new_block, alignment, idle_limit
        self._classes: dict[int, SizeClass] = {}
        self._large: dict[int, deque[Block]] = {}
        self._clock = itertools.count()
        # Taking a block does not lower this, so it only says when to count properly.
        self._idle_bytes_at_most = 0

    def size_class(self, nbytes: int) -> SizeClass:
        """The class that serves `nbytes`. There are four to each doubling, so at most a fifth of a block is spare."""
        if nbytes > self.idle_limit:
            nowhere: deque[Block] = deque(maxlen=0)
            return SizeClass(nbytes, nowhere, nowhere.append)
        step = max(self.alignment, 1 << nbytes.bit_length() >> 3)
        size = nbytes + -nbytes % step or self.alignment
        return self._classes.get(size) or self._classes.setdefault(size, self._new_class(size))

    def fresh(self, size: int) -> Block:
        try:
            return self.new_block(size)
        except MemoryError:
            self.shrink_to(0)
            return self.new_block(size)

    def shrink_to(self, limit: int) -> None:
        classes = self._large.copy()
        self._idle_bytes_at_most = sum(size * len(blocks) for size, blocks in classes.items())
        with suppress(IndexError, ValueError):  # Another thread has taken the block in question.
            while self._idle_bytes_at_most > limit:
                oldest = min(filter(None, classes.values()), key=lambda blocks: blocks[0].idle_since)
                freed = oldest.popleft().size
                self._idle_bytes_at_most -= freed

    def _new_class(self, size: int) -> SizeClass:
        if size > SMALL_BYTES:
            return SizeClass(size, self._large.setdefault(size, deque()), self._release_large)
        # A block's Python objects take about 512 bytes of their own.
        idle: deque[Block] = deque(maxlen=SMALL_IDLE_BYTES // (size + 512))
        return SizeClass(size, idle, idle.append)

    def _release_large(self, block: Block) -> None:
        block.idle_since = next(self._clock)
        self._large[block.size].append(block)
        self._idle_bytes_at_most += block.size
        if self._idle_bytes_at_most > self.idle_limit:
            self.shrink_to(self.idle_limit)
