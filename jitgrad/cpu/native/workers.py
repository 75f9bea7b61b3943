"""The process's one thread pool: its record, and the starting of workers. `sharing.py` is what they run."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress

from jitgrad.cpu.memory import Block
from jitgrad.cpu.native import sharing
from jitgrad.cpu.native.loading import load_procedures
from jitgrad.cpu.native.sharing import MAX_THREADS, RECORD_BYTES, Pool
from jitgrad.cpu.targets import host_target
from jitgrad.runtime.lifetime import immortal

# The pool's record, a share for each thread, and room to align them.
_memory = immortal(Block((MAX_THREADS + 2) * RECORD_BYTES))
POOL_ADDRESS = _memory.address + -_memory.address % RECORD_BYTES
_pool = (ctypes.c_int64 * len(Pool)).from_address(POOL_ADDRESS)

_AddWorker = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def grow_pool(threads: int) -> None:
    """Start workers until they and a caller make `threads`. If the system refuses some, launches do without."""
    library = load_procedures(sharing.PROCEDURES)
    _pool[Pool.SHARE_OUT] = library.address(sharing.share_out.__name__)
    add_worker = _AddWorker(library.address(sharing.add_worker.__name__))
    with suppress(MemoryError):
        while _pool[Pool.THREADS] < threads:
            scratch = immortal(Block(host_target().max_scratch_bytes))
            if not add_worker(POOL_ADDRESS, scratch.address):
                break
    _pool[Pool.THREADS_ASKED] = max(threads, _pool[Pool.THREADS_ASKED])


def _begin_without_workers() -> None:
    _pool[Pool.THREADS] = _pool[Pool.THREADS_ASKED] = 1
    _pool[Pool.BUSY] = _pool[Pool.LAUNCH] = 0


_begin_without_workers()
# A fork copies no thread but its own: neither the workers nor a caller that has the pool.
os.register_at_fork(after_in_child=_begin_without_workers)
