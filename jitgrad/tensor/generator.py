"""The process's random state: a seed, and how many draws have been made since it was set."""

from __future__ import annotations

_state = [0, 0]


def reserve(count: int) -> tuple[int, int]:
    """The seed, and the first of `count` counters that nobody else gets."""
    seed, first = _state
    _state[1] = first + count  # with no call since the read, so no other thread has run
    return seed, first


def restart(seed: int, drawn: int = 0) -> None:
    _state[:] = seed, drawn
