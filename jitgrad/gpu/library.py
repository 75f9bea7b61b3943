"""From LLVM IR text to a cubin, by way of PTX and the driver's compiler, and from a cubin to kernels on the card."""

from __future__ import annotations

import ctypes
from typing import Any

from jitgrad.errors import CompilerError
from jitgrad.gpu.driver import Driver, Receipt, driver, on_card
from jitgrad.gpu.targets import occupancy
from jitgrad.ir.target import Target
from jitgrad.llvm.background import Errand
from jitgrad.llvm.loader import assembly
from jitgrad.runtime.device import Residency
from jitgrad.runtime.lifetime import immortal
from jitgrad.runtime.program import Launch

_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6  # of CUjit_option
_PTX_INPUT = 1
_LOG_BYTES = 4096


class Compilation:
    """A module on its way to a cubin. The driver takes far longer than LLVM, and up to `helpers` threads share that."""

    def __init__(self, text: str, target: Target, helpers: int = 0) -> None:
        self._card, self._ptx = driver(), assembly(text, target).encode()
        self._log, self._cubin = ctypes.create_string_buffer(_LOG_BYTES), b""
        self._errand = Errand(self._assemble, helpers)

    @property
    def is_ready(self) -> bool:
        return self._errand.is_done

    def object_code(self) -> bytes:
        self._errand.finish()
        if self._log.value and not self._cubin:
            raise CompilerError(f"the driver cannot compile for {self._card.target.name}: {self._log.value.decode()}")
        self._card.check(self._status)
        return self._cubin

    def _assemble(self) -> None:
        """pycuda's linker keeps its cubin to itself. This needs no lock, as it queues nothing."""
        library, size = self._card.library, ctypes.pointer(ctypes.c_size_t())
        state, cubin = ctypes.c_void_p(), ctypes.c_void_p()
        options = (ctypes.c_int * 2)(_ERROR_LOG, _ERROR_LOG_BYTES)
        values = (ctypes.c_void_p * 2)(ctypes.addressof(self._log), _LOG_BYTES)
        length = ctypes.c_size_t(len(self._ptx) + 1)
        library.cuCtxPushCurrent_v2(ctypes.c_void_p(self._card.context.handle))
        try:
            self._status = (
                library.cuLinkCreate_v2(len(options), options, values, ctypes.pointer(state))
                or library.cuLinkAddData_v2(state, _PTX_INPUT, self._ptx, length, b"jitgrad", 0, None, None)
                or library.cuLinkComplete(state, ctypes.pointer(cubin), size)
            )
            if not self._status:
                self._cubin = ctypes.string_at(cubin, size[0])
        finally:
            if state:
                library.cuLinkDestroy(state)
            library.cuCtxPopCurrent_v2(ctypes.pointer(ctypes.c_void_p()))


class Library:
    """A cubin, loaded on the card."""

    def __init__(self, object_code: bytes) -> None:
        self.object_code = object_code
        self._functions: dict[str, Any] = {}
        self._receipt = _load(object_code)

    def address(self, name: str) -> Any:
        """pycuda's function for a kernel, which is valid for as long as the library lives."""
        if name not in self._functions:
            self._functions[name] = _function(self._receipt, name)
        return self._functions[name]


def builtin_kernel(text: str, name: str) -> Any:
    """One of the runtime's own kernels, which stays loaded. The driver keeps a cache for PTX that it is given."""
    return immortal(Library(assembly(text, driver().target).encode() + b"\0")).address(name)


@on_card
def residency(card: Driver, launch: Launch) -> Residency:
    facts = card.pycuda.function_attribute
    registers, fixed_bytes = map(launch.address.get_attribute, (facts.NUM_REGS, facts.SHARED_SIZE_BYTES))
    shared_bytes = fixed_bytes + launch.needs.scratch_bytes
    return Residency(registers, shared_bytes, occupancy(card.target, launch.needs.threads, registers, shared_bytes))


@on_card
def _load(card: Driver, image: bytes) -> Receipt:
    return card.hold(card.pycuda.module_from_buffer(image))


@on_card
def _function(card: Driver, receipt: Receipt, name: str) -> Any:
    return card.resource(receipt).get_function(name)
