"""The process's random state: a seed, how many draws have been made since it was set, and which stream they are of."""

from __future__ import annotations

_STREAM_STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, so that nearby seeds and streams share no key

_state = [0, 0]
"""The key, and the number of draws."""
_stream = [0]


def reserve(count: int) -> tuple[int, int]:
    """The key, and the first of `count` counters that nobody else gets."""
    key, first = _state
    _state[1] = first + count  # with no call since the read, so no other thread has run
    return key, first


def restart(seed: int, drawn: int = 0) -> None:
    _state[:] = key_of(seed), drawn


def key_of(seed: int) -> int:
    return (seed + _stream[0] * _STREAM_STEP) % 2**64


def position() -> tuple[int, int]:
    """What `restart` takes to go on from here. The stream is no part of it, so one rank can save it for all."""
    key, drawn = _state
    return (key - key_of(0)) % 2**64, drawn


def choose_stream(number: int) -> None:
    """Draw other values from now on, under any seed. A process starts with stream 0."""
    seed, drawn = position()
    _stream[0] = number
    restart(seed, drawn)
