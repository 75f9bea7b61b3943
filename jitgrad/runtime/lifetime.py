"""Objects that outlive the interpreter."""

from __future__ import annotations

import ctypes
from typing import TypeVar

T = TypeVar("T")

_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def immortal(thing: T) -> T:
    """Keep `thing` even through the interpreter's shutdown, which native threads and drivers outlast."""
    _add_reference(thing)
    return thing
