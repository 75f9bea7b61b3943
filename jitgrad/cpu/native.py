"""What the native routine and the thread pool have in common: how they are loaded, and their clock."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TypeVar

from jitgrad.cpu.targets import host_target
from jitgrad.llvm.loader import Library, compile_object
from jitgrad.llvm.procedures import WORD_BYTES, Definition, Procedure, Word, procedures_text

T = TypeVar("T")

_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def immortal(thing: T) -> T:
    """Keep `thing` even through the interpreter's shutdown, which native threads outlast."""
    _add_reference(thing)
    return thing


def load_procedures(definitions: Sequence[Definition]) -> Library:
    target = host_target()
    return immortal(Library(compile_object(procedures_text(definitions, target), target)))


def nanoseconds(code: Procedure, clock: int) -> Word:
    """Emit a reading of a POSIX clock."""
    reading = code.stack(2 * WORD_BYTES)
    code.call("clock_gettime", clock, reading)
    return reading[0] * 1_000_000_000 + reading[1]
