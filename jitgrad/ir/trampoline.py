"""Recursion without Python's stack: a generator yields the generator that it would call, and is sent its result."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")
Steps: TypeAlias = Generator[Any, Any, _Result]


def run_steps(steps: Steps[_Result]) -> _Result:
    calls: list[Steps[Any]] = [steps]
    answer: Any = None
    while calls:
        try:
            calls.append(calls[-1].send(answer))
            answer = None
        except StopIteration as finished:
            calls.pop()
            answer = finished.value
    result: _Result = answer
    return result
