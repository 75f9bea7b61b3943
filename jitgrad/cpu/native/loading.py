"""What the native routine and the thread pool have in common: how they are loaded, and their clock."""

from __future__ import annotations

from jitgrad.cpu.targets import host_target
from jitgrad.llvm.loader import Compilation, Library
from jitgrad.llvm.procedures import WORD_BYTES, Definition, Procedure, Word, procedures_text
from jitgrad.runtime.lifetime import immortal

_libraries: dict[tuple[Definition, ...], Library] = {}


def compile_procedures(definitions: tuple[Definition, ...], helpers: int = 0) -> Compilation:
    target = host_target()
    return Compilation(procedures_text(definitions, target), target, helpers)


def load_procedures(definitions: tuple[Definition, ...], object_code: bytes | None = None) -> Library:
    """The process's one copy of them. It is compiled here unless it is loaded already or its code is given."""
    if not are_loaded(definitions):
        library = immortal(Library(object_code or compile_procedures(definitions).object_code()))
        _libraries.setdefault(definitions, library)
    return _libraries[definitions]


def are_loaded(definitions: tuple[Definition, ...]) -> bool:
    return definitions in _libraries


def nanoseconds(code: Procedure, clock: int) -> Word:
    """Emit a reading of a POSIX clock."""
    reading = code.stack(2 * WORD_BYTES)
    code.call("clock_gettime", clock, reading)
    return reading[0] * 1_000_000_000 + reading[1]
