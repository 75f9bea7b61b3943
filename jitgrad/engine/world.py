"""The processes of one MPI job. MPI starts only under a launcher, or if the user has loaded mpi4py.

Before any data moves the ranks compare what they are about to do. The end of a process is compared too, so one that
leaves early is found at the others' next collective.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import sys
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from jitgrad.cpu.system import allowed_cores, usable_cores
from jitgrad.errors import DistributedError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")  # MPICH and its kin, Open MPI, srun
_PROCESS_VARIABLE = "JITGRAD_RANK_PROCESS"  # a rank's children inherit the variables above, so it leaves them this
_PATIENT_SECONDS, _NAP_SECONDS = 0.1, 1e-3  # a nap then adds at most a hundredth to the wait
_FORWARDING_SECONDS = 0.2  # a launcher drops the output that it has not passed on when a job is aborted
_MOST_SHOWN = 8

Tensors = tuple[tuple[tuple[str, tuple[int, ...]], ...], ...]
"""The dtype and shape of each tensor, bucket by bucket."""

shared_cores = [0]
"""This rank's share of its host's cores, once MPI has started."""


class World:
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.process = mpi, os.getpid()
        # Copies keep these messages apart from the user's own, and agreements apart from data.
        self.data, self.control = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank: int = self.data.Get_rank()
        self.size: int = self.data.Get_size()
        self.under_way: dict[int, tuple[Any, Any]] = {}
        """The request and the host memory of each transfer, by the address of its result."""
        os.environ[_PROCESS_VARIABLE] = str(self.process)
        shared_cores[0] = self._share_of_cores()
        self._show_error, sys.excepthook = sys.excepthook, self._uncaught
        atexit.register(self._leave)

    def _share_of_cores(self) -> int:
        """Ranks that the launcher has bound to cores of their own keep those. A container's quota is common to all."""
        host, own = self.data.Split_type(self.mpi.COMM_TYPE_SHARED), allowed_cores()
        others = host.allgather(own)
        host.Free()
        rivals = sum(not own.isdisjoint(other) for other in others)
        return max(1, min(len(own) // rivals, usable_cores(cores=len(own.union(*others))) // len(others)))

    def agree(self, turn: int, label: str, tensors: Tensors = ()) -> None:
        """Wait for all ranks. Unless they have given the same arguments, raise on each of them."""
        if os.getpid() != self.process:
            raise DistributedError(f"{label}: a forked child is not a rank")
        own = np.frombuffer(hashlib.blake2b(repr((turn, label, tensors)).encode(), digest_size=8).digest(), np.int64)
        all_ranks = np.empty(self.size, np.int64)
        self._wait(self.control.Iallgather(own, all_ranks), _PATIENT_SECONDS)
        if (all_ranks != own).any():
            for result in list(self.under_way):
                self.finish(result)
            raise DistributedError(_disagreement(self.control.allgather((turn, label, tensors))))

    def start(self, kind: str, root: int, source: Any, result: Any, key: int) -> None:
        """`source` and `result` are bytes in the host's memory."""
        if kind == "broadcast":
            if self.rank == root:
                result[:] = source
            request = self.data.Ibcast(result, root)
        else:
            request = (self.data.Iallgather if kind == "gather" else self.data.Ialltoall)(source, result)
        self.under_way[key] = request, (source, result)
        request.Test()  # most libraries make progress, on all transfers, only while they are called

    def finish(self, key: int) -> Any:
        """The result's bytes, once they are there."""
        self._wait(self.under_way[key][0], float("inf"))
        return self.under_way.pop(key)[1][1]

    def _wait(self, request: Any, busy_seconds: float) -> None:
        """Unlike MPI's own wait, this heeds Ctrl-C and leaves the core to other ranks."""
        deadline = time.monotonic() + busy_seconds
        try:
            while not request.Test():
                os.sched_yield() if time.monotonic() < deadline else time.sleep(_NAP_SECONDS)
        except BaseException as error:  # a request cannot be taken back, and would write to memory that is gone
            self.abort(f"got {error!r} during a collective")

    def abort(self, reason: str) -> NoReturn:
        print(f"jitgrad: rank {self.rank} of {self.size} {reason}, which ends the job", file=sys.stderr, flush=True)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        time.sleep(_FORWARDING_SECONDS)
        self.mpi.COMM_WORLD.Abort(1)
        os._exit(1)

    def _is_running(self) -> bool:
        return os.getpid() == self.process and not self.mpi.Is_finalized()

    def _uncaught(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        self._show_error(kind, error, traceback)
        if self._is_running():
            self.abort(f"raised {kind.__name__}")

    def _leave(self) -> None:
        if self._is_running():
            if self.under_way:
                self.abort("exited during a collective")
            try:
                self.agree(-1, "the end of its program")
            except DistributedError as error:
                print(error, file=sys.stderr)
                self.abort("exited early")


def _disagreement(calls: list[tuple[int, str, Tensors]]) -> str:
    """One line for each different call, with the tensors from the first that differs on."""
    ranks: dict[tuple[int, str, Tensors], list[int]] = {}
    for rank, call in enumerate(calls):
        ranks.setdefault(call, []).append(rank)
    lists = [[f"{dtype} of shape {shape}" for bucket in call[2] for dtype, shape in bucket] for call in ranks]
    alike = next((n for n, each in enumerate(zip(*lists, strict=False)) if len(set(each)) > 1), 0)
    lines = [
        "the ranks must call the same collectives in the same order, on tensors of the same shapes and dtypes, but"
    ]
    for ((turn, label, _), members), tensors in zip(ranks.items(), lists, strict=True):
        who = f"rank {members[0]} is" if len(members) == 1 else f"ranks {_listed(members)} are"
        among = f"{len(tensors)} tensors, among them " * (len(tensors) > 1)
        on = f" on {among}{_listed(tensors[alike:])}" * bool(tensors)
        lines.append(f"  {who} at {label}{on}" + f" (collective number {turn + 1})" * (turn >= 0))
    return "\n".join(lines)


def _listed(items: list[Any]) -> str:
    return ", ".join([*map(str, items[:_MOST_SHOWN]), *["..."] * (len(items) > _MOST_SHOWN)])


def _launched_ranks() -> int:
    """How many ranks a launcher has started, at least. One that speaks PMIx tells only this one's number."""
    sizes = [int(text) for name in _SIZE_VARIABLES if (text := os.environ.get(name, "")).isdecimal()]
    return sizes[0] if sizes else int("PMIX_RANK" in os.environ)


def _is_child_of_a_rank() -> bool:
    return os.environ.get(_PROCESS_VARIABLE, own := str(os.getpid())) != own


def join_job() -> None:
    """Start MPI now if a launcher has started this process. No launcher notices a rank that ends before that, and the
    others would wait for it for ever."""
    if _launched_ranks() and not _is_child_of_a_rank():
        world()


@cache
def world() -> World | None:
    """None if this process is alone."""
    launched = _launched_ranks()
    if launched < 2 and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules:
        return None
    if _is_child_of_a_rank():
        raise DistributedError("this process is a rank's child, and no rank itself: pass it the rank as an argument")
    try:
        mpi = import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise DistributedError(
            f"this process was started as one of several ranks, but mpi4py cannot be loaded ({error}). "
            "Install it with: pip install 'jitgrad[mpi]'"
        ) from None
    if (size := mpi.COMM_WORLD.Get_size()) < launched:
        raise DistributedError(
            f"the launcher started {launched} ranks, but MPI sees {size}: "
            "use the mpiexec that belongs to the MPI library which mpi4py loads"
        )
    return World(mpi) if size > 1 else None
