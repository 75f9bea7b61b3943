"""A compiled function as the steps that the native routine walks. Sizes are bound: every number here is an `int`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class Operand:
    """A 64-bit word: `offset` added to the address of one of the call's arguments, to the arena's, or to nothing."""

    base: int | Literal["arena", "literal"]
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Launch:
    """Run tasks 0 to `tasks` - 1 of the kernel at `address`, shared out among the threads if there are several.

    A kernel is `void (ptr operands, i64 first_task, i64 end_task, ptr scratch)`, and is never given an empty range.
    """

    address: int
    operands: tuple[Operand, ...]
    tasks: int


@dataclass(frozen=True, slots=True)
class Jump:
    """Go on at step `to`, which may be the end, unless the byte at `unless` is true. Jumping back heeds Ctrl-C."""

    to: int
    unless: Operand | None = None


@dataclass(frozen=True, slots=True)
class Require:
    """End the call with IndexError(message) unless the byte at `flag` is true."""

    flag: Operand
    message: str


Step: TypeAlias = Launch | Jump | Require


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    arguments: int
    arena_bytes: int
    scratch_bytes: int
    """For each thread. Scratch and the arena are aligned to 64 bytes."""
    threads: int
    work: int
    """A rough count of the cycles that a call takes on one core."""
    owners: tuple[object, ...] = ()
    """What must outlive the program: the libraries that hold its kernels."""
