"""Writing over buffers in place, safely beside other threads, signal handlers and `fork`.

A writer takes the buffers from their terms, makes sure that nothing else refers to either, runs, and hands buffers
back. Python changes threads and runs handlers only at calls and loops, so a line without them is one step.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from sys import getrefcount
from threading import get_ident
from typing import TYPE_CHECKING, Any

from jitgrad.cpu.memory import Mapped
from jitgrad.errors import LateInterrupt
from jitgrad.runtime.storage import Storage
from jitgrad.tensor.lazy.terms import Term, new_term

if TYPE_CHECKING:
    from jitgrad.tensor.lazy.handle import Handle

writes: list[tuple[int, list[Any]]] = []
"""For each write in progress: its thread, and a list of the terms and then of the buffers taken from them."""
forks: list[None] = []
"""An item for each thread that is forking. No write starts meanwhile, since the child could never finish it."""

ALONE = 7
"""The references to a term and its buffer that only one tensor can see. The tensor holds the term. The writer holds
each in a variable and in its write, and counting holds each."""
_IN_THREE_LISTS = 4

set_buffer = vars(Term)["buffer"].__set__


class BeingWritten(Exception):
    """A graph has a term whose buffer a writer has taken."""


def wait_for_writers() -> None:
    """Sleep briefly, so that other threads can finish their writes.

    If this thread is itself writing, the caller is a signal handler. Those run between kernels, never amid their
    stores, so the terms can safely have their buffers back.
    """
    for thread, taken in writes[:]:
        if thread == get_ident():
            for term, buffer in zip(taken, taken[len(taken) // 2 :], strict=False):
                term.buffer = buffer
    time.sleep(1e-4)


def unshare(taken: list[Any], tensors: Sequence[Handle]) -> None:
    """Give a copy to each of a write's tensors whose value something else can see, or a file holds."""
    counts = [*map(getrefcount, taken)]
    for place, (partner, tensor) in enumerate(enumerate(tensors, len(tensors))):
        if counts[place] + counts[partner] > ALONE or type(taken[partner]) is Mapped:
            term, buffer = taken[place], taken[partner]
            copy = buffer.copy()
            private = new_term(term.kind, term.step, term.operands, None, term.weight)
            term.buffer, tensor._term, taken[place], taken[partner] = buffer, private, private, copy


def overwrite(terms: list[Term], buffers: list[Storage], running: Callable[[], Iterator[object]]) -> bool:
    """Take the buffers from terms that no tensor names, and exhaust `running()`, which runs no Python code
    unless it queues a call on the GPU.

    The caller holds each buffer in one other list. If another thread has one too, or if the run fails, the terms get
    them back. False if nothing was run.
    """
    write, returning = (get_ident(), [*terms, *buffers]), map(set_buffer, terms, buffers)
    done: list[object] = []
    writes[:0] = [write]
    try:
        for term in terms:
            term.buffer = None
        if not forks and max(map(getrefcount, buffers)) <= _IN_THREE_LISTS and Mapped not in map(type, buffers):
            steps = running()
            try:
                done += steps
            except LateInterrupt:
                done += steps
                raise
    finally:
        if not done:
            _ = [*returning]
        writes.remove(write)
    return bool(done)


def _before_fork() -> None:
    forks.append(None)
    while any(thread != get_ident() for thread, _ in writes[:]):
        time.sleep(1e-4)


os.register_at_fork(before=_before_fork, after_in_parent=forks.pop, after_in_child=forks.clear)
