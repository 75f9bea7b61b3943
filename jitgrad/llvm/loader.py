"""From LLVM IR text to object code or assembly, and from object code to addresses in this process.

The text is a module's functions and globals. It is taken to be optimised already: only code generation runs on it.
"""

from __future__ import annotations

import ctypes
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
from llvmlite.binding import ffi

from jitgrad.errors import CompilerError
from jitgrad.ir.target import Target
from jitgrad.llvm.background import SEATS, Errand
from jitgrad.llvm.errata import mended

LLVMLITE_VERSION: str = llvmlite.__version__

# Every use of LLVM holds this lock, except code generation, which holds a seat. A fork holds the seats and then the
# lock, so a child never inherits LLVM halfway through a change. The lock is re-entrant because the garbage collector
# may drop a library at any point.
_lock = threading.RLock()
for _held in (_lock, *SEATS):  # the last to be registered is the first to be taken
    os.register_at_fork(before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release)

# What `TargetMachine.emit_object` calls, but outside the one lock that llvmlite puts around every call. LLVM lets
# threads generate code at once if each has its own context and target machine.
_emit_to_memory = ctypes.CFUNCTYPE(
    ffi.LLVMMemoryBufferRef, ffi.LLVMTargetMachineRef, ffi.LLVMModuleRef, ctypes.c_int, ctypes.POINTER(ctypes.c_char_p)
)(("LLVMPY_TargetMachineEmitToMemory", ffi.lib))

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
    return f'target datalayout = "{_data_layout(target)}"\ntarget triple = "{target.triple}"\n\n{text}'


class Compilation:
    """A module on its way to object code. It is parsed at once, and up to `helpers` threads may take it from there.

    A helper waits milliseconds for the GIL after each call into LLVM, so it makes only the long one.
    """

    def __init__(self, text: str, target: Target, helpers: int = 0) -> None:
        self._target = target
        self._handles = _handles_of(self)
        self._machine, self._module = _parse(text, target, self._handles)
        self._error = self._handles.enter_context(ffi.OutputString())
        self._errand = Errand(self._generate, helpers)

    @property
    def is_ready(self) -> bool:
        return self._errand.is_done

    def object_code(self) -> bytes:
        """Finish, and free what LLVM holds. It can be asked for once."""
        self._errand.finish()
        with _lock, self._handles:
            if not self._buffer:
                raise CompilerError(f"LLVM cannot compile for {self._target.name}: {self._error}")
            start, size = ffi.lib.LLVMPY_GetBufferStart(self._buffer), ffi.lib.LLVMPY_GetBufferSize(self._buffer)
            return ctypes.string_at(start, size)

    def _generate(self) -> None:
        self._buffer = _emit_to_memory(self._machine, self._module, True, self._error)
        self._handles.callback(ffi.lib.LLVMPY_DisposeMemoryBuffer, self._buffer)  # it accepts null


def compile_object(text: str, target: Target) -> bytes:
    return Compilation(text, target).object_code()


def assembly(text: str, target: Target) -> str:
    with _lock, ExitStack() as handles:
        machine, module = _parse(text, target, handles)
        with _reported(f"compile for {target.name}"):
            code = str(machine.emit_assembly(module))
    return mended(code) if target.is_gpu else code


def release_freed_memory() -> None:
    """Have glibc give back what LLVM has freed. It would keep several megabytes for each thread that compiled."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class Library:
    """Object code loaded into this process. Its addresses are valid for as long as the library lives."""

    def __init__(self, object_code: bytes) -> None:
        self.object_code = object_code
        self._addresses: dict[str, int] = {}
        with _lock, _reported("load object code"):
            number = next(_library_numbers)
            self._name = f"library{number}"
            self._engine = _engine(number // _LIBRARIES_PER_ENGINE)
            self._trackers = _handles_of(self, self._engine)
            builder = binding.JITLibraryBuilder().add_object_img(object_code).add_current_process()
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
        _start_llvm(native=True)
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


def _parse(text: str, target: Target, handles: ExitStack) -> tuple[Any, Any]:
    """A new target machine and the verified module, which `handles` will close."""
    with _lock, _reported(f"compile for {target.name}"):
        # A context never frees its types and constants, so each module has its own.
        context, machine = handles.enter_context(binding.create_context()), handles.enter_context(_new_machine(target))
        module = handles.enter_context(binding.parse_assembly(module_text(text, target), context))
        module.verify()
        return machine, module


@cache
def _start_llvm(native: bool) -> None:
    """Starting every target would page in megabytes of LLVM that most processes never use."""
    if native:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()


@lru_cache(maxsize=16)
def _data_layout(target: Target) -> str:
    with _lock, _new_machine(target) as machine, machine.target_data as layout:
        return str(layout)


def _new_machine(target: Target) -> Any:
    host = host_processor()
    _start_llvm(native=target.triple == host.triple)
    switches = [f"+{name}" for name in sorted(target.features)]
    if (target.triple, target.cpu) == (host.triple, host.cpu):
        # A processor's name implies features that a hypervisor or the system may have turned off.
        switches += [f"-{name}" for name in sorted(host.missing_features - target.features)]
    # The small code model reaches constants relative to the program counter, which spends no register on them.
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(switches), opt=_CODE_GENERATION_LEVEL, reloc="pic", codemodel="small"
    )
