"""The memory plan: offsets for temporary buffers, such that those alive at the same time do not overlap."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

ALIGNMENT = 64
Key = TypeVar("Key", bound=Hashable)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Arena(Generic[Key]):
    """Takes each step's buffers with their sizes in bytes. A buffer lives from its first step to its last."""

    def __init__(self, steps: Sequence[Iterable[tuple[Key, int]]]) -> None:
        self.offsets: dict[Key, int] = {}
        self.size = 0
        self._gaps: list[tuple[int, int]] = []
        uses = self._uses = [dict(step) for step in steps]
        last = self._last = {key: place for place, step in enumerate(uses) for key in step}
        for place, step in enumerate(uses):
            for key, size in step.items():
                if key not in self.offsets:
                    self.offsets[key] = self._take(aligned(size))
            for key, size in step.items():
                if last[key] == place and size:
                    self._release(self.offsets[key], self.offsets[key] + aligned(size))

    def beneath(self) -> dict[Key, list[Key]]:
        """From the lowest buffer up, each with those that are at some time the next below it. None may be empty.

        At other sizes too no buffers overlap, if each starts past the ends of those.
        """
        offset = self.offsets.__getitem__
        beneath: dict[Key, list[Key]] = {key: [] for key in sorted(self.offsets, key=offset)}
        alive: list[Key] = []
        for place, step in enumerate(self._uses):
            for key in step:
                if alive[(rank := bisect.bisect_left(alive, offset(key), key=offset)) : rank + 1] != [key]:
                    alive.insert(rank, key)
                    for lower, upper in pairwise(alive[max(rank - 1, 0) : rank + 2]):
                        beneath[upper].append(lower)
            for key in step:
                if self._last[key] == place:
                    del alive[bisect.bisect_left(alive, offset(key), key=offset)]
        return beneath

    def _take(self, size: int) -> int:
        """The start of the smallest gap that fits; or else of the last gap, if it can grow."""
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
            place = self._gaps.index((start, end))
            self._gaps[place : place + 1] = [(start + size, end)] if start + size < end else []
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def _release(self, start: int, end: int) -> None:
        place = bisect.bisect(self._gaps, (start, end))
        if place < len(self._gaps) and self._gaps[place][0] == end:
            end = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, end))
