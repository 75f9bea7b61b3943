"""Where the time goes, for whoever is recording. The compiler marks its phases here, and timed programs their runs."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jitgrad.ir.uop import Origin
from jitgrad.runtime.lifetime import immortal

_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<jitgrad")


@dataclass(slots=True)
class Span:
    """A stretch of one thread's time, in seconds of `time.perf_counter`. The spans of a thread nest."""

    phase: str
    name: str
    thread: int
    start: float
    end: float = 0.0
    result: Any = None
    """What the work has to tell, such as the times of a run's kernels."""


logs: dict[int, list[Span]] = {}
"""The list of spans of each recording that is open."""
RECORDING = immortal(ctypes.c_int64())
"""The number of open recordings, where native code can read it."""


@contextmanager
def recording() -> Iterator[list[Span]]:
    """A list that takes every thread's spans as they end."""
    log: list[Span] = []
    try:
        logs[id(log)] = log
        RECORDING.value = len(logs)
        yield log
    finally:
        del logs[id(log)]
        RECORDING.value = len(logs)


@contextmanager
def phase(kind: str, name: str = "") -> Iterator[Span]:
    """Count a block's time towards a phase, but for that of the phases inside it. It also decorates a function."""
    span = Span(kind, name or kind, threading.get_ident(), time.perf_counter())
    try:
        yield span
    finally:
        span.end = time.perf_counter()
        for log in list(logs.values()):
            log.append(span)


def users_line() -> Origin:
    """The innermost line of this thread's stack that is not jitgrad's."""
    frame = sys._getframe(1)
    while (file := frame.f_code.co_filename).startswith(_OUR_FILES) and frame.f_back is not None:
        frame = frame.f_back
    return Origin(file, frame.f_lineno)
