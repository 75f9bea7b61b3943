"""A compiled function as the steps that a device runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from jitgrad.ir.payloads import TensorMap
from jitgrad.ir.tiles import TileKernel


class Variable(int):
    """As an operand's offset or a launch's tasks, it stands for the program's value of that number."""

    __slots__ = ()


def value_of(number: int, values: Sequence[int]) -> int:
    return values[number] if type(number) is Variable else number


class Operand(NamedTuple):
    """A 64-bit word: `offset` added to the address of one of the call's arguments, to the arena's, or to nothing."""

    base: int | Literal["arena", "literal"]
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Needs:
    """What each task of a kernel needs besides its operands. Each tensor map comes with its operand's number."""

    scratch_bytes: int = 0
    threads: int = 1
    maps: tuple[tuple[int, TensorMap], ...] = ()

    @staticmethod
    def of(kernel: TileKernel, scratch_bytes: int) -> Needs:
        maps = tuple((kernel.arguments.index(each.memory), each) for each in kernel.maps)
        return Needs(scratch_bytes, kernel.threads, maps)


@dataclass(frozen=True, slots=True)
class Launch:
    """Run tasks 0 to `tasks` - 1 of a kernel, which is what its library's `address` gives.

    On the CPU that is `void (ptr operands, i64 first_task, i64 end_task, ptr scratch)`. The threads share out the
    tasks, and none is given an empty range. On a GPU each task is a block.
    """

    address: Any
    operands: tuple[Operand, ...]
    tasks: int
    needs: Needs = field(default_factory=Needs)


@dataclass(frozen=True, slots=True)
class Jump:
    """Go on at step `to`, which may be the end, unless the byte at `unless` is true. Jumping back heeds Ctrl-C."""

    to: int
    unless: Operand | None = None
    turns: int | None = None
    """If it leaves a loop: how often the byte is true before that, where it is known."""


@dataclass(frozen=True, slots=True)
class Require:
    """End the call with IndexError(message) unless the byte at `flag` is true."""

    flag: Operand
    message: str


@dataclass(frozen=True, slots=True)
class HostCall:
    """Call Python with the words of the operands. On a GPU all earlier steps have been queued, but may not be done."""

    function: Callable[..., None]
    operands: tuple[Operand, ...]


Step: TypeAlias = Launch | Jump | Require | HostCall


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
    timed: Callable[..., None] | None = None
    """Takes the calls in its place while anything is recording."""
    values: Sequence[int] = ()
    """Those of the variables. The steps are the same at all run-time sizes."""

    def without_variables(self) -> Program:
        def bound(step: Step) -> Step:
            def word(operand: Operand) -> Operand:
                return Operand(operand.base, value_of(operand.offset, self.values))

            match step:
                case Launch():
                    operands = tuple(map(word, step.operands))
                    return Launch(step.address, operands, value_of(step.tasks, self.values), step.needs)
                case HostCall():
                    return HostCall(step.function, tuple(map(word, step.operands)))
                case Require():
                    return Require(word(step.flag), step.message)
            return Jump(step.to, step.unless and word(step.unless), step.turns)

        return replace(self, steps=tuple(map(bound, self.steps)), values=()) if self.values else self
