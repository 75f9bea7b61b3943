"""A stand-in for pycuda and `libcuda`, so that everything around the kernels can be tested without a card.

Its kernels are the CPU's. As on a card, work waits in a queue until something waits for it, addresses mean nothing
to the host, and calls need the context.
"""

import ctypes
import itertools
import struct
import threading
import time
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from jitgrad.cpu.memory import Block
from jitgrad.engine import devices
from jitgrad.gpu import driver
from jitgrad.llvm.loader import Library

MEMORY_BYTES = 1 << 30
TAG = 1 << 60
"""What an address on the card has above the host's address of the same bytes."""
counts = Counter()

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_queue, _captured, _objects, _numbers, _thread = deque(), [], {}, itertools.count(1), threading.local()


class Error(Exception):
    pass


class OutOfMemoryError(Error):
    pass


def _call(name):
    assert getattr(_thread, "depth", 0), f"{name} outside the context"
    counts[name] += 1


def _host(address):
    assert address >= TAG, "a host address was given to the card"
    return address - TAG


def _drain():
    _call("wait")
    assert not counts["open captures"]
    while _queue:
        _queue.popleft()()


class Context:
    handle = 1
    synchronize = staticmethod(_drain)

    def push(self):
        _thread.depth = getattr(_thread, "depth", 0) + 1

    def pop(self):
        _thread.depth -= 1

    @staticmethod
    def get_current():
        return _CONTEXT if getattr(_thread, "depth", 0) else None


class Allocation:
    def __init__(self, size):
        _call("allocate")
        if counts["bytes"] + size > MEMORY_BYTES:
            raise OutOfMemoryError
        self.block, self.size = Block(size + 256), size
        counts["bytes"] += size

    def __int__(self):
        return self.block.address + -self.block.address % 256 + TAG

    def __del__(self):
        if hasattr(self, "block"):
            _call("free")
            assert not _queue, "memory was freed under queued work"
            counts["bytes"] -= self.size


class Event:
    def record(self):
        self.done = False
        _queue.append(partial(setattr, self, "done", True))

    def synchronize(self):
        while not getattr(self, "done", True):
            _queue.popleft()()

    def time_till(self, other):
        assert self.done and other.done
        return 1.0


def _upload(address, data):
    _call("upload")
    source = np.frombuffer(data, np.uint8)
    source = source if any(np.shares_memory(source, each) for each in _pinned) else source.copy()
    _queue.append(partial(ctypes.memmove, _host(address), source.ctypes.data_as(ctypes.c_void_p), len(source)))


def _download(array, address):
    _drain()
    ctypes.memmove(array.ctypes.data, _host(address), array.nbytes)


def _pin(length, dtype, mem_flags=0):
    _pinned.append(np.zeros(length, dtype))
    return _pinned[-1]


def _require(earlier, flag, guard, report, number):
    if not _is_set(earlier):
        failed = ctypes.c_int32.from_address(_host(guard)).value = not ctypes.c_bool.from_address(_host(flag)).value
        if failed and not ctypes.c_int64.from_address(report).value:
            ctypes.c_int64.from_address(report).value = number


def _turn(earlier, flag, guard, passes):
    if not _is_set(earlier):
        state = (ctypes.c_int64 * 2).from_address(_host(guard))
        state[:] = not ctypes.c_bool.from_address(_host(flag)).value, passes and state[1] + passes


def _lap(guard, last, tally):
    if _is_set(guard):
        return
    last, tally = (np.ctypeslib.as_array((ctypes.c_int64 * 2).from_address(_host(each))) for each in (last, tally))
    now = time.perf_counter_ns()
    tally += now - last[0], 1
    last[0] = now


def _is_set(guard):
    return guard and ctypes.c_int32.from_address(_host(guard)).value


class Function:
    def __init__(self, library, name):
        self.library, self.name = library, name

    def prepare(self, kinds):
        self.format = "".join(kinds)
        return self

    def set_attribute(self, name, value):
        pass

    def get_attribute(self, name):
        _call("attribute")
        return {"registers": 72, "shared": 0}[name]

    def prepared_async_call(self, grid, block, stream, *arguments, shared_size=0):
        _call("launch")
        if self.name != "pause":
            assert stream
            _captured.append([self, grid[0], shared_size, struct.pack(self.format, *arguments)])

    def run(self, tasks, scratch_bytes, packed):
        words = struct.unpack(f"{len(packed) // 8}q", packed)
        if own := {"require": _require, "turn": _turn, "lap": _lap}.get(self.name):
            own(*words)
        elif not _is_set(words[0]):
            operands = [word if word < 1 << 40 else _host(word) for word in words[1:]]
            scratch, kernel = Block(scratch_bytes + 1), _KERNEL(self.library.address(self.name))
            kernel((ctypes.c_int64 * len(operands))(*operands), 0, tasks, scratch.address)


def _module(image):
    _call("load")
    return SimpleNamespace(get_function=partial(Function, None if b".entry" in image else Library(image)))


def _handle(thing):
    _objects[number := next(_numbers)] = thing
    return number


class LibCuda:
    """Each function succeeds. A node's handle is its place in its graph, from 1."""

    def __getattr__(self, name):
        function = getattr(LibCuda, f"_{name.removesuffix('_v2')}")
        return lambda *arguments: _call(name) or function(*arguments) or 0

    def _cuStreamBeginCapture(stream, mode):
        _captured.clear()
        counts["open captures"] = 1

    def _cuStreamGetCaptureInfo(stream, state, number, graph, last, length):
        last[0] = ctypes.pointer(ctypes.c_void_p(len(_captured)))

    def _cuStreamUpdateCaptureDependencies(stream, nodes, edges, count, flags):
        assert nodes[0] == len(_captured)

    def _cuStreamEndCapture(stream, graph):
        counts["open captures"] = 0
        graph[0] = _handle(_captured.copy())

    def _cuGraphInstantiateWithFlags(executable, graph, flags):
        executable[0] = _handle([node.copy() for node in _objects[graph.value]])

    def _cuGraphLaunch(executable, stream):
        _queue.extend([partial(Function.run, *node) for node in _objects[executable.value]])

    def _cuGraphKernelNodeGetParams(node, parameters):
        pass

    def _cuGraphExecKernelNodeSetParams(executable, node, parameters):
        _, data, _, size, _ = (ctypes.c_void_p * 5).from_address(parameters[0].extra)
        _objects[executable.value][node.value - 1][3] = ctypes.string_at(data, ctypes.c_size_t.from_address(size).value)

    def _cuGraphDestroy(graph):
        del _objects[graph.value]

    _cuGraphExecDestroy = _cuGraphDestroy


_CONTEXT, _pinned = Context(), []
_CARD = SimpleNamespace(
    name=lambda: "Simulated",
    compute_capability=lambda: (9, 0),
    get_attribute=lambda value: value,
    total_memory=lambda: MEMORY_BYTES,
    retain_primary_context=lambda: _CONTEXT,
)
PYCUDA = SimpleNamespace(
    init=lambda: None,
    Device=lambda number: _CARD,
    get_driver_version=lambda: 13_000,
    device_attribute=SimpleNamespace(
        MULTIPROCESSOR_COUNT=132,
        MAX_THREADS_PER_MULTIPROCESSOR=2048,
        MAX_SHARED_MEMORY_PER_MULTIPROCESSOR=228 << 10,
        L2_CACHE_SIZE=50 << 20,
        CLOCK_RATE=1_980_000,
        MEMORY_CLOCK_RATE=2_619_000,
        GLOBAL_MEMORY_BUS_WIDTH=5120,
    ),
    function_attribute=SimpleNamespace(
        MAX_DYNAMIC_SHARED_SIZE_BYTES=8, NUM_REGS="registers", SHARED_SIZE_BYTES="shared"
    ),
    host_alloc_flags=SimpleNamespace(DEVICEMAP=2),
    Error=Error,
    MemoryError=OutOfMemoryError,
    Context=Context,
    Event=Event,
    Stream=lambda flags: SimpleNamespace(handle=1),
    mem_alloc=Allocation,
    pagelocked_empty=_pin,
    pagelocked_zeros=_pin,
    memcpy_htod_async=_upload,
    memcpy_dtoh=_download,
    memcpy_dtod_async=lambda to, source, size: _queue.append(partial(ctypes.memmove, _host(to), _host(source), size)),
    module_from_buffer=_module,
)
_DRIVER = driver.immortal(driver.Driver(PYCUDA, LibCuda()))


def install(monkeypatch):
    """Put the simulator in the card's place."""
    cpu = devices.CPU
    target = replace(cpu.target(), device="cuda")
    changes = {"propose_schedule": cpu.propose_schedule, "compile": cpu.compile, "runs": cpu.runs, "moves": cpu.moves}
    monkeypatch.setitem(
        devices.DEVICES, "cuda", replace(devices.device_named("cuda"), target=lambda: target, **changes)
    )
    monkeypatch.setattr(driver._Process, "driver", _DRIVER)
