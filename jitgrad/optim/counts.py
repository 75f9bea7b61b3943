"""How many updates each parameter of a group has had, kept in one tensor so that a compiled step can count."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from jitgrad.tensor import Tensor


class StepCounts:
    """A parameter without a gradient sits a step out, so the counts of a group can differ.

    They seldom do. Parameters that have always moved together all read the count of the first of them, so that what
    follows from a count is computed once, and the updates of equally shaped parameters are the same kernel.
    """

    def __init__(self, counts: Sequence[int], device: str | None) -> None:
        self.counts = Tensor(np.array(counts, np.int64), device=device)
        self.leaders = _first_equal(counts)

    def advance(self, moving: Sequence[bool]) -> dict[int, Tensor]:
        """Count a step of the `moving` parameters. Gives the new count of each of their leaders."""
        self.counts.assign(self.counts + (1 if all(moving) else np.array(moving, np.int64)))
        if (leaders := _first_equal(zip(self.leaders, moving, strict=True))) != self.leaders:
            self.leaders = leaders  # which fails the guards of any step that was traced with the old ones
        return {place: self.counts[place] for place, leader in enumerate(leaders) if leader == place and moving[place]}


def _first_equal(values: Iterable[Hashable]) -> tuple[int, ...]:
    """For each value, the place of the first that equals it."""
    first: dict[Hashable, int] = {}
    return tuple(first.setdefault(value, place) for place, value in enumerate(values))
