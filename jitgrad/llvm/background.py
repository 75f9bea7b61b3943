"""Native work that goes on beside Python: given calls that release the GIL, helper threads that run them early.

Helpers only save time. Whoever wants a result runs the call itself if none has, so nothing depends on a helper being
there: it may have failed to start, or been left behind by a fork. Helpers end when there is nothing to do.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

MAX_HELPERS = 4
"""LLVM takes two or three times as long over a kernel as Python does, so more would have nothing to do."""

SEATS = tuple(threading.RLock() for _ in range(MAX_HELPERS + 1))
"""Locks, held while a call runs: one for each helper, and the last for all other threads. A fork takes them all."""

_queue: deque[Errand] = deque()
_helpers: dict[int, threading.Thread] = {}


class Errand:
    """A call that raises nothing, and is made at most once. Up to `helpers` threads work on the waiting ones."""

    def __init__(self, call: Callable[[], None], helpers: int) -> None:
        self._calls = [call]
        self._running = threading.Lock()
        if helpers and threading.main_thread().is_alive():  # the interpreter's exit waits for helpers
            _queue.append(self)
            _call_for_help(min(helpers, MAX_HELPERS))

    @property
    def is_done(self) -> bool:
        return not self._calls and not self._running.locked()

    def finish(self, seat: int = MAX_HELPERS) -> None:
        """Make the call, or wait for the thread that is making it."""
        with SEATS[seat], self._running:
            if self._calls:
                self._calls.pop()()


def _call_for_help(helpers: int) -> None:
    for seat in range(helpers):
        if seat not in _helpers or not _helpers[seat].is_alive():
            # Not a daemon, which might be inside LLVM while the exit tears that down.
            _helpers[seat] = threading.Thread(target=_help, args=(seat,), name="jitgrad compiler", daemon=False)
            try:
                _helpers[seat].start()
            except RuntimeError:  # the system has no thread to spare
                _queue.clear()
            return


def _help(seat: int) -> None:
    with suppress(IndexError):
        while True:
            if (errand := _queue.popleft())._calls:
                errand.finish(seat)
