"""What linking needs of a plan once its kernels are compiled. It holds no kernel's graph, so it can go to disk.

Operands are MEMORY and SIZE nodes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from jitgrad.engine import encoding
from jitgrad.engine.kernels import Binary
from jitgrad.ir import UOp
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
        return Blueprint(_routine(plan, calls), tuple(numbers), used)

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


def _routine(plan: planned.Plan, calls: Mapping[planned.Kernel, Call]) -> Routine:
    def converted(step: planned.Step) -> Step:
        if isinstance(step, planned.Check):
            return Check((step.flag,), step.message)
        if isinstance(step, planned.HostCall):
            return HostCall((step.source, step.result), step.transfer, step.finishes)
        if isinstance(step, planned.Repeat):
            return Repeat(step.operands, _routine(step.condition, calls), _routine(step.body, calls))
        if isinstance(step, planned.Group):
            members = tuple(map(calls.__getitem__, step.kernels))
            return Group(planned.by_number(step.reads | step.writes), members, step.blocks, step.turns)
        assert isinstance(step, planned.Kernel)
        return calls[step]

    needed = {buffer for step in plan.steps for buffer in step.reads}
    prepared = planned.by_number({buffer for step in plan.preparation for buffer in step.writes} & needed)
    steps, preparation = (tuple(map(converted, each)) for each in (plan.steps, plan.preparation))
    return Routine(plan.inputs + plan.outputs, steps, preparation, prepared)
