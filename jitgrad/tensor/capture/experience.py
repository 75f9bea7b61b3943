"""What a jitted function has learned from its traces: which places change, between calls or by its own doing."""

from __future__ import annotations

import copy
import zlib
from collections import Counter
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from jitgrad.engine import Families
from jitgrad.tensor.lazy.graphs import Variation
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.scalars import same
from jitgrad.tensor.state.snapshot import State, is_atom

_STRUCTURES = 16  # a function whose constants keep changing has one or two


class Experience:
    """A *site* is a hash of the path by which a function reaches a place in its state, so it is alike in all traces."""

    def __init__(self) -> None:
        self.volatile: set[int] = set()
        """The sites that have held different things. Numbers there are inputs, and objects are matched by form."""
        self.rewrites: Counter[int] = Counter()
        """How many traces have left something new, and no tensor, at each site."""
        self.unsteady: WeakValueDictionary[int, Handle] = WeakValueDictionary()
        """By `id`, the tensors that change too often to be worth preparing."""
        self.variation = lru_cache(maxsize=_STRUCTURES)(lambda _structure: Variation())
        """For each structure of graph, which constants have changed from trace to trace."""
        self.families = Families()
        self._last: dict[int, tuple[Any, int | None]] = {}
        """What each site held: a plain value, or else the `id` of an object."""
        self._checksums: dict[int, int] = {}

    def compare(self, state: State) -> bool:
        """Note what differs from the last snapshot. True if state has been replaced that old entries would pin."""
        last, self._last, outdated = self._last, {}, False
        for holder, key, value in state.slots():
            site = holder.site(key)
            now = self._last[site] = (value, None) if is_atom(value) else (None, id(value))
            if site not in self.volatile and site in last and not all(map(same, now, last[site])):
                self.volatile.add(site)
                outdated |= last[site][1] is not None and not holder.found.passed
        # Calls may alternate between arguments, so an array among those counts only if that very array has changed.
        checksums = self._checksums
        self._checksums = {id(x.value) if x.passed else x.site: zlib.crc32(contents) for x, contents in state.arrays}
        return outdated or any(checksums.get(place, now) != now for place, now in self._checksums.items())

    def borrowed(self) -> Experience:
        """A copy for a tool to trace with, so that the jitted function itself learns nothing from that."""
        other = copy.copy(self)
        other.volatile, other.rewrites = set(self.volatile), Counter(self.rewrites)
        other.variation = lambda structure: copy.copy(self.variation(structure))  # type: ignore[assignment]
        return other
