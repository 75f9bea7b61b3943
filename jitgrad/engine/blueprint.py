"""What linking needs of a plan once its kernels are compiled. It holds no kernel's graph, so it can go to disk.

Operands are MEMORY and SIZE nodes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from jitgrad.engine import encoding
from jitgrad.engine.kernels import Binary
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Index, TensorMap, Transfer
from jitgrad.runtime.device import Device, Library
from jitgrad.runtime.program import Needs
from jitgrad.schedule import plan as planned


@dataclass(frozen=True, slots=True)
class Call:
    """A launch of the kernel `symbol`, which is in the blueprint's library of that number."""

    operands: tuple[UOp, ...]
    library: int
    symbol: str
    tasks: Index
    needs: Needs
    cycles: int | None


@dataclass(frozen=True, slots=True)
class Check:
    operands: tuple[UOp]
    message: str


@dataclass(frozen=True, slots=True)
class Group:
    """The buffers of the `calls` that are not among `operands` lie in a thread's scratch."""

    operands: tuple[UOp, ...]
    calls: tuple[Call, ...]
    blocks: Index
    turns: planned.Turns | None


@dataclass(frozen=True, slots=True)
class Repeat:
    operands: tuple[UOp, ...]
    condition: Routine
    body: Routine
    turns: int | None


@dataclass(frozen=True, slots=True)
class HostCall:
    operands: tuple[UOp, UOp]
    """The source and the result."""
    transfer: Transfer
    finishes: bool


Step: TypeAlias = Call | Check | Group | Repeat | HostCall


@dataclass(frozen=True, slots=True)
class Routine:
    """`arguments` are a plan's inputs and then its outputs. `prepared` are what `preparation` leaves for `steps`."""

    arguments: tuple[UOp, ...]
    steps: tuple[Step, ...]
    preparation: tuple[Step, ...]
    prepared: tuple[UOp, ...]
    recipe: str = ""
    """Routines with the same one, unless it is empty, prepare the same bytes from the same `ingredients`."""

    def ingredients(self) -> tuple[int, ...]:
        """The numbers of the arguments that the preparation reads, in the order that it first does."""
        numbers = {buffer: number for number, buffer in enumerate(self.arguments)}
        read = dict.fromkeys(each for step in self.preparation for each in step.operands)
        return tuple(numbers[each] for each in read if each in numbers)

    def calls(self) -> Iterator[Call]:
        """All the kernels of a run, those in loops and groups too."""
        for step in self.steps:
            if isinstance(step, Repeat):
                yield from (*step.condition.calls(), *step.body.calls())
            elif not isinstance(step, Check | HostCall):
                yield from step.calls if isinstance(step, Group) else (step,)


@dataclass(frozen=True, eq=False)
class Blueprint:
    routine: Routine
    libraries: tuple[Library, ...]
    binaries: tuple[Binary, ...] = ()
    """Kernels that were compiled in this process. Other functions can share them for as long as they are held."""

    @staticmethod
    def of(plan: planned.Plan, binaries: Mapping[planned.Kernel, tuple[Binary, tuple[UOp, ...]]]) -> Blueprint:
        used = tuple(binary for binary, _ in binaries.values())
        numbers = {library: number for number, library in enumerate(dict.fromkeys(each.library for each in used))}
        calls = {}
        for kernel, (binary, operands) in binaries.items():
            cycles = kernel.schedule.cycles if kernel.schedule else None
            library = numbers[binary.library]
            calls[kernel] = Call(operands, library, binary.symbol, binary.tasks, binary.needs, cycles)
        routine = _routine(plan, calls)
        if routine.prepared:
            with suppress(encoding.NotPlainError):
                routine = replace(routine, recipe=_recipe(plan, routine))
        return Blueprint(routine, tuple(numbers), used)

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the object code."""
        objects = [library.object_code for library in self.libraries]
        return b"".join([encoding.encode((self.routine, tuple(map(len, objects)))), b"\n", *objects])

    @staticmethod
    def from_bytes(data: bytes, device: Device) -> Blueprint:
        start = data.index(b"\n") + 1
        records = (Routine, Call, Check, Group, Repeat, HostCall, Needs, TensorMap, Transfer, planned.Turns)
        routine, lengths = encoding.decode(data[:start], records)
        libraries = []
        for length in lengths:
            libraries.append(device.load(data[start : start + length]))
            start += length
        return Blueprint(routine, tuple(libraries))


def _recipe(plan: planned.Plan, routine: Routine) -> str:
    """A digest of the preparation, which leaves out how its buffers happen to be numbered."""
    buffers = dict.fromkeys(each for step in routine.preparation for each in step.operands if each.op is Ops.MEMORY)
    inputs, names = set(plan.inputs), {buffer: number for number, buffer in enumerate(buffers)}
    forms = (kernel.canonical()[0] for kernel in plan.with_steps(plan.preparation).kernels())
    parts = (
        tuple((form.body, form.schedule) for form in forms),
        tuple(tuple(names.get(each, each) for each in step.operands) for step in routine.preparation),
        tuple(buffer in inputs for buffer in buffers),
        tuple(map(names.get, routine.prepared)),
    )
    return hashlib.sha256(encoding.encode(parts)).hexdigest()


def _routine(plan: planned.Plan, calls: Mapping[planned.Kernel, Call]) -> Routine:
    def converted(step: planned.Step) -> Step:
        if isinstance(step, planned.Check):
            return Check((step.flag,), step.message)
        if isinstance(step, planned.HostCall):
            return HostCall((step.source, step.result), step.transfer, step.finishes)
        if isinstance(step, planned.Repeat):
            turns = step.turns if isinstance(step.turns, int) else None
            return Repeat(step.operands, _routine(step.condition, calls), _routine(step.body, calls), turns)
        if isinstance(step, planned.Group):
            members = tuple(map(calls.__getitem__, step.kernels))
            return Group(planned.by_number(step.reads | step.writes), members, step.blocks, step.turns)
        assert isinstance(step, planned.Kernel)
        return calls[step]

    needed = {buffer for step in plan.steps for buffer in step.reads}
    prepared = planned.by_number({buffer for step in plan.preparation for buffer in step.writes} & needed)
    steps, preparation = (tuple(map(converted, each)) for each in (plan.steps, plan.preparation))
    return Routine(plan.inputs + plan.outputs, steps, preparation, prepared)
