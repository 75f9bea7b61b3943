"""Comparing times on a noisy machine: rivals take turns, and only samples from the same round are compared."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Sample = TypeVar("Sample")

MIN_ROUNDS, MAX_ROUNDS = 3, 25
CLEAR_GAIN = 0.97
"""Two copies of one kernel differ by up to about this much, through where their code and scratch happen to lie."""


def take_turns(rivals: Sequence[Callable[[], Sample]], deadline: float) -> list[list[Sample]]:
    """Each rival's samples. The order turns round, so that none always follows the same one."""
    samples: list[list[Sample]] = [[] for _ in rivals]
    for turn in range(MAX_ROUNDS):
        if turn >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for place in range(len(rivals))[:: -1 if turn % 2 else 1]:
            samples[place].append(rivals[place]())
    return samples


def ratio(ours: Sequence[float], theirs: Sequence[float], quantile: float = 0.5) -> float:
    """Our time over theirs, which this share of the rounds did not exceed."""
    ratios = sorted(a / max(b, 1e-12) for a, b in zip(ours, theirs, strict=True))
    return ratios[int(quantile * len(ratios))]


def clearly_faster(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """By a margin in the middle round, in three rounds out of four, and at its best, which no noise can improve.

    The margin is at least what their time usually changes by from one round to the next.
    """
    pairs = list(itertools.pairwise(theirs))
    steadiness = ratio(list(map(min, pairs)), list(map(max, pairs)))
    by_a_margin = ratio(ours, theirs) < min(CLEAR_GAIN, steadiness)
    return by_a_margin and ratio(ours, theirs, 0.75) < 1 and min(ours) < min(theirs)
