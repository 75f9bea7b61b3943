"""From LLVM IR text to object code or assembly, and from object code to addresses in this process.

The text is a module's functions and globals. It is taken to be optimised already: only code generation runs on it.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import llvmlite
from llvmlite import binding

from jitgrad.errors import CompilerError
from jitgrad.ir.target import Target

LLVMLITE_VERSION: str = llvmlite.__version__

# Every use of LLVM holds this lock, and so does a fork: a child never inherits LLVM halfway through a change.
# It is re-entrant because the garbage collector may drop a library at any point.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

# On vector kernels, level 1 gives code as fast as 2 and 3 do in a tenth less time; 0 spills every accumulator.
_CODE_GENERATION_LEVEL = 1

# An engine takes 120 KB, and holds on to 9 KB for each library that it has dropped. Here the two are about level.
_LIBRARIES_PER_ENGINE = 16
_library_numbers = itertools.count()


@dataclass(frozen=True)
class Processor:
    """This machine's processor, in LLVM's names."""

    triple: str
    cpu: str
    features: frozenset[str]
    missing_features: frozenset[str]


@cache
def host_processor() -> Processor:
    with _lock:
        known = binding.get_host_cpu_features()
        present = frozenset(name for name in known if known[name])
        return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), present, frozenset(known) - present)


def module_text(text: str, target: Target) -> str:
    """The whole module: `text` under the target's triple and data layout."""
    with _lock, _machine(target).target_data as layout:
        return f'target datalayout = "{layout}"\ntarget triple = "{target.triple}"\n\n{text}'


def compile_object(text: str, target: Target) -> bytes:
    with _verified_module(text, target) as module:
        return bytes(_machine(target).emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _verified_module(text, target) as module:
        return str(_machine(target).emit_assembly(module))


class Library:
    """Object code loaded into this process. Its addresses are valid for as long as the library lives."""

    def __init__(self, object_bytes: bytes) -> None:
        self._addresses: dict[str, int] = {}
        with _lock, _reported("load object code"):
            number = next(_library_numbers)
            self._name = f"library{number}"
            self._engine = _engine(number // _LIBRARIES_PER_ENGINE)
            self._trackers = _handles_of(self, self._engine)
            builder = binding.JITLibraryBuilder().add_object_img(object_bytes).add_current_process()
            self._trackers.enter_context(builder.link(self._engine.jit, self._name))

    def address(self, name: str) -> int:
        """Where the function or global `name` lies. Raises if it, or anything that the code refers to, is missing."""
        with _lock, _reported(f"link {name}"):
            if name not in self._addresses:
                # Closing the tracker that a look-up gives would unload the whole library.
                self._addresses[name] = self._trackers.enter_context(self._engine.jit.lookup(self._name, name))[name]
            return self._addresses[name]


class _Engine:
    """The linker of a run of libraries, which goes when the last of them does."""

    def __init__(self) -> None:
        _start_llvm()
        # JITLink lays a library's sections side by side, as the small code model needs.
        self.jit = _handles_of(self).enter_context(binding.create_lljit_compiler(use_jit_link=True))


@lru_cache(maxsize=1)
def _engine(generation: int) -> _Engine:
    return _Engine()


def _handles_of(owner: object, *needed: object) -> ExitStack:
    """A stack of LLVM's objects that is closed, under the lock, when `owner` dies. `needed` lives until then."""
    handles = ExitStack()
    # Not at exit, when a daemon thread may still be running the code.
    weakref.finalize(owner, _close, handles, *needed).atexit = False
    return handles


def _close(handles: ExitStack, *needed: object) -> None:
    with _lock:
        handles.close()


@contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CompilerError(f"LLVM cannot {action}: {error}") from None


@contextmanager
def _verified_module(text: str, target: Target) -> Iterator[Any]:
    # A context never frees its types and constants, so each module has its own.
    with (
        _lock,
        _reported(f"compile for {target.name}"),
        binding.create_context() as context,
        binding.parse_assembly(module_text(text, target), context) as module,
    ):
        module.verify()
        yield module


@cache
def _start_llvm() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    return _machine_for(target.triple, target.cpu, target.features)


@cache
def _machine_for(triple: str, cpu: str, features: frozenset[str]) -> Any:
    _start_llvm()
    switches = [f"+{name}" for name in sorted(features)]
    host = host_processor()
    if (triple, cpu) == (host.triple, host.cpu):
        # A processor's name implies features that a hypervisor or the system may have turned off.
        switches += [f"-{name}" for name in sorted(host.missing_features - features)]
    # The small code model reaches constants relative to the program counter, which spends no register on them.
    return binding.Target.from_triple(triple).create_target_machine(
        cpu, ",".join(switches), opt=_CODE_GENERATION_LEVEL, reloc="pic", codemodel="small"
    )
