"""The way to the card: pycuda in the primary context, and `libcuda` itself for the few calls that pycuda lacks.

All work goes to the default stream, which PyTorch and CuPy also use unless told otherwise. It runs in the order in
which it was given, so memory may be given out again as soon as the last work on it is queued.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import ref

import numpy as np

from jitgrad.errors import DeviceError
from jitgrad.gpu.targets import OLDEST_CAPABILITY, Card, target_of
from jitgrad.runtime.lifetime import immortal

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OLDEST_DRIVER = 12_000
_OUT_OF_MEMORY = 2
_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had used it. Start the process with "
    "multiprocessing's 'spawn' method, or keep its tensors on the CPU"
)


class Receipt(NamedTuple):
    key: int
    token: object
    """The resource is freed when this dies. It is an array because the cycle collector does not track those: it clears
    the weak references to all that it finds in a dead cycle, even to a block that a finalizer returns to the pool."""


class Driver:
    """The first visible card. pycuda aborts a thread that ends in a context, so only `on_card` functions enter it."""

    def __init__(self, pycuda: Any, library: Any) -> None:
        self.pycuda, self.library = pycuda, library
        pycuda.init()
        device, facts = pycuda.Device(0), pycuda.device_attribute
        major, minor = device.compute_capability()
        self.version: int = pycuda.get_driver_version()
        if major * 10 + minor < OLDEST_CAPABILITY:
            raise DeviceError(f"{device.name()} has compute capability {major}.{minor}, and jitgrad needs 7.5 or more")
        if self.version < _OLDEST_DRIVER:
            raise DeviceError(f"the NVIDIA driver is for CUDA {self.version // 1000}, and jitgrad needs 12 or later")
        card = Card(
            major * 10 + minor,
            device.get_attribute(facts.MULTIPROCESSOR_COUNT),
            device.get_attribute(facts.MAX_THREADS_PER_MULTIPROCESSOR),
            device.get_attribute(facts.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
            device.get_attribute(facts.L2_CACHE_SIZE),
            1e3 * device.get_attribute(facts.CLOCK_RATE),  # clocks are in kHz, and the bus moves its bits twice a cycle
            2e3
            * device.get_attribute(facts.MEMORY_CLOCK_RATE)
            * device.get_attribute(facts.GLOBAL_MEMORY_BUS_WIDTH)
            / 8,
        )
        self.target = target_of(card)
        self.memory_bytes: int = device.total_memory()
        self.context = device.retain_primary_context()
        self.lock = threading.RLock()
        self.is_capturing = False
        """While it is, the driver refuses to wait. Only a signal handler can get in then."""
        self.held: dict[int, tuple[Any, ref[Any]]] = {}
        self.dropped: list[ref[Any]] = []

    def hold(self, resource: object) -> Receipt:
        """Keep the only reference to `resource`, and drop it in the context, once the receipt has died.

        pycuda leaks what dies in another thread, and aborts over what dies in a forked child.
        """
        token = np.empty(0)
        watcher = ref(token, self.dropped.append)
        self.held[id(watcher)] = resource, watcher
        return Receipt(id(watcher), token)

    def resource(self, receipt: Receipt) -> Any:
        return self.held[receipt.key][0]

    def free_dropped(self) -> None:
        while watchers := self.dropped[:]:
            del self.dropped[: len(watchers)]
            self.pycuda.Context.synchronize()  # queued work may still use them
            for watcher in watchers:
                self.held.pop(id(watcher), None)

    def check(self, status: int) -> None:
        """Raise for what a function of `library` returned, unless that is success."""
        if status:
            text = ctypes.pointer(ctypes.c_char_p())
            self.library.cuGetErrorString(status, text)
            raise _failure(status == _OUT_OF_MEMORY, (text[0] or b"unknown error").decode())

    def leave(self) -> None:
        """At exit: leave a context that Ctrl-C has left entered, and keep daemon threads out for good."""
        self.lock.acquire()
        while self.pycuda.Context.get_current() == self.context:
            self.context.pop()


def _failure(out_of_memory: bool, reason: object) -> Exception:
    return MemoryError("the GPU is out of memory") if out_of_memory else DeviceError(f"CUDA failed: {reason}")


class _Process:
    driver: Driver | None = None
    is_forked = False
    starting = threading.Lock()


def driver() -> Driver:
    """The process's driver, which starts at the first call."""
    if _Process.driver is None:
        if _Process.is_forked:
            raise DeviceError(_FORKED)
        with _Process.starting:
            if _Process.driver is None:
                _Process.driver = immortal(_start())
    return _Process.driver


def _start() -> Driver:
    try:
        pycuda = import_module("pycuda.driver")
    except ModuleNotFoundError:
        raise DeviceError("device 'cuda' needs pycuda: pip install 'jitgrad[cuda]'") from None
    except ImportError as error:
        raise DeviceError(f"device 'cuda' needs an NVIDIA driver, and pycuda cannot load one: {error}") from None
    try:
        return Driver(pycuda, ctypes.CDLL("libcuda.so.1"))
    except (pycuda.Error, OSError) as error:
        advice = f". {_FORKED}" if "initialization error" in str(error) else ""
        raise DeviceError(f"device 'cuda' is not available: {error}{advice}") from None


def _after_fork() -> None:
    _Process.is_forked |= _Process.driver is not None or _Process.starting.locked()
    _Process.driver = None


def _at_exit() -> None:
    if _Process.driver is not None:
        _Process.driver.leave()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)


def on_card(function: Callable[Concatenate[Driver, Arguments], Result]) -> Callable[Arguments, Result]:
    """Run the function in the card's context, one thread at a time, with the driver as its first argument."""

    @wraps(function)
    def entered(*arguments: Any) -> Result:
        card = _Process.driver or driver()
        with card.lock:
            card.context.push()
            try:
                if card.dropped and not card.is_capturing:
                    card.free_dropped()
                return function(card, *arguments)  # type: ignore[call-arg]
            except card.pycuda.Error as error:
                raise _failure(isinstance(error, card.pycuda.MemoryError), error) from None
            finally:
                card.context.pop()

    return entered  # type: ignore[return-value]
