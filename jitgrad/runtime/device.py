"""All that the engine needs of a device. `cpu.device` and `gpu.device` each fill in one record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.runtime.program import Launch, Program, Step
from jitgrad.runtime.storage import Storage
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.space import Space


class Compilation(Protocol):
    @property
    def is_ready(self) -> bool: ...

    def object_code(self) -> bytes: ...


class Library(Protocol):
    object_code: bytes

    def address(self, name: str) -> Any:
        """What a `Launch` calls that kernel."""


@dataclass(frozen=True)
class Residency:
    """What a kernel takes of a GPU's multiprocessor."""

    registers: int
    """For each thread."""
    shared_bytes: int
    """For each block."""
    occupancy: float
    """The share of a multiprocessor's threads that those two and the block's size allow to be resident."""


@dataclass(frozen=True, eq=False)
class Device:
    name: str

    # Planning, for any of the device's targets. It needs no hardware.
    propose_schedule: Callable[[Kernel, Target, frozenset[UOp], bool], Schedule]
    groups_kernels: bool
    """Whether a chain of kernels gains by running block by block in one core's cache."""
    """Whether a convolution gains by trading multiplications for traffic."""
    moves: Callable[[Space, Schedule], dict[str, Schedule]]
    """For a search: a schedule's legal neighbours, each under a name that says what changed."""

    # Compiling and running, on the hardware that is here.
    target: Callable[[], Target]
    runs: Callable[[Target], bool]
    compile: Callable[[str, Target, int], Compilation]
    """Takes a module's LLVM IR, and how many threads may help."""
    load: Callable[[bytes], Library]
    loader: Callable[[Sequence[Step]], Callable[[Program], Callable[..., None]]]
    """Takes some steps, and gives what loads any program that has those."""
    storage: type[Storage]
    alignment: int
    download: Callable[[NDArray[Any], int], None]
    """Fills a contiguous array from an address on the device, once the calls so far are done."""
    upload: Callable[[int, memoryview], None]
    synchronize: Callable[[], None]
    """Waits for the calls so far, and raises the IndexError that one of them may have left."""
    seconds: Callable[[Sequence[Callable[[], None]], int], list[float]]
    """Makes the calls in turn, so many times over, and gives the mean time of each."""
    lap_kernel: Callable[[], Any]
    """A kernel of one task, whose operands are the addresses of the clock's last reading and of a tally. It reads the
    clock anew, and adds the nanoseconds since then to the tally's first word and 1 to its second."""
    residency: Callable[[Launch], Residency | None]

    def load_program(self, program: Program) -> Callable[..., None]:
        return self.loader(program.steps)(program)
