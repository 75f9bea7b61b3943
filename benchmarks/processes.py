"""A process for each contestant, which runs the requests of `worker.py` one at a time."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any
from unittest.mock import patch

from benchmarks.contestants import CONTESTANTS

KEEP_FREED_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
"""Without these glibc hands each large result back to the system, and page faults slow a peer up to four times."""
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
"""They would hold a peer's BLAS to another processor's code."""
_STARTING = threading.Lock()


class ContestantError(Exception):
    """A contestant raised, or its process died."""


class Process:
    """Starts at the first request, and again after a crash."""

    def __init__(self, contestant: str, environment: dict[str, str]) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in UNSET}
        self._environment = inherited | CONTESTANTS[contestant].environment | environment
        self._pool: ProcessPoolExecutor | None = None

    def ask(self, request: Callable[..., Any], *arguments: Any) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            with _STARTING, patch.dict(os.environ, self._environment, clear=True):  # `submit` starts the process
                reply = self._pool.submit(request, *arguments)
            return reply.result()
        except BrokenExecutor:
            self.close()
            raise ContestantError("its process died") from None
        except Exception as error:
            raise ContestantError(f"{type(error).__name__}: {error}".splitlines()[0]) from error

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None
