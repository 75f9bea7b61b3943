"""The link step: given a plan, its kernels' code and the run-time sizes, a program for the native routine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from jitgrad.cpu import program
from jitgrad.cpu.groups import Member, Source, launch_group
from jitgrad.cpu.program import Jump, Launch, Operand, Program, Require
from jitgrad.engine.kernels import Binary
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import evaluate
from jitgrad.schedule.arena import Arena
from jitgrad.schedule.plan import Check, Group, Kernel, Plan, Repeat, Step

UNKNOWN_WORK = 10**9
"""For a kernel with run-time sizes, which may take long."""


class Linker:
    def __init__(
        self, binaries: Mapping[Kernel, tuple[Binary, tuple[UOp, ...]]], sizes: Mapping[str, int], threads: int
    ) -> None:
        self.binaries, self.sizes, self.threads = binaries, sizes, threads
        self.steps: list[program.Step] = []
        self.used: list[Binary] = []
        self.work = self.scratch_bytes = 0

    def bytes_of(self, buffer: UOp) -> int:
        return evaluate(buffer.arg.size, self.sizes) * buffer.dtype.itemsize

    def link(self, steps: Sequence[Step], places: Mapping[UOp, Operand], arguments: int) -> Program:
        """`places` has the buffers that are not temporary."""
        self.steps, self.used, self.work, self.scratch_bytes = [], [], 0, 0
        arena_bytes = self._add(steps, places, 0)
        return Program(
            tuple(self.steps), arguments, arena_bytes, self.scratch_bytes, self.threads, self.work, tuple(self.used)
        )

    def arena(self, steps: Sequence[Step], fixed: Mapping[UOp, object]) -> Arena[Hashable]:
        """A loop's own temporaries are one more buffer, which lives for that step."""
        uses: list[list[tuple[Hashable, int]]] = []
        for step in steps:
            buffers = sorted((step.reads | step.writes) - fixed.keys(), key=lambda buffer: buffer.arg.number)
            uses.append([(buffer, self.bytes_of(buffer)) for buffer in buffers])
            if isinstance(step, Repeat):
                plans = (step.condition, step.body)
                inner = (self.arena(plan.steps, dict.fromkeys(plan.inputs + plan.outputs)).size for plan in plans)
                uses[-1] += (step, max(inner)), (step.condition, 1)
        return Arena(uses)

    def _add(self, steps: Sequence[Step], fixed: Mapping[UOp, Operand], base: int) -> int:
        """Append steps whose temporaries lie in the arena from `base` on, and give the bytes that those take."""
        arena = self.arena(steps, fixed)

        def place(buffer: Hashable) -> Operand:
            known = fixed.get(buffer) if isinstance(buffer, UOp) else None
            return known or Operand("arena", base + arena.offsets[buffer])

        for step in steps:
            if isinstance(step, Check):
                self.steps.append(Require(place(step.flag), step.message))
            elif isinstance(step, Repeat):
                self._repeat(step, [place(each) for each in step.operands], place(step.condition), place(step).offset)
            elif isinstance(step, Group):
                self._group(step, place)
            else:
                binary, arguments = self.binaries[step]
                sizes = {a: Operand("literal", self.sizes[a.arg.name]) for a in arguments if a.op is Ops.SIZE}
                operands = tuple(sizes.get(argument) or place(argument) for argument in arguments)
                self.steps.append(Launch(binary.address, operands, evaluate(binary.tasks, self.sizes)))
                self.used.append(binary)
                self.scratch_bytes = max(self.scratch_bytes, binary.scratch_bytes)
                self.work += step.schedule.cycles if step.schedule and not sizes else UNKNOWN_WORK
        return arena.size

    def _group(self, group: Group, place: Callable[[UOp], Operand]) -> None:
        arena = self.arena(group.kernels, dict.fromkeys(group.reads | group.writes))

        def operand(argument: UOp) -> tuple[Source, Operand]:
            if argument in group.local:
                return Source.SCRATCH, Operand("literal", arena.offsets[argument])
            return (Source.TASK, Operand("literal")) if argument.op is Ops.SIZE else (Source.NOTHING, place(argument))

        members = []
        for kernel in group.kernels:
            binary, arguments = self.binaries[kernel]
            members.append(Member(binary.address, list(map(operand, arguments))))
            self.used.append(binary)
            self.scratch_bytes = max(self.scratch_bytes, arena.size + binary.scratch_bytes)
        self.steps.append(launch_group(members, group.blocks, arena.size))
        self.work += UNKNOWN_WORK

    def _repeat(self, loop: Repeat, operands: list[Operand], flag: Operand, base: int) -> None:
        start = len(self.steps)
        self._add(loop.condition.steps, arguments_at(loop.condition, [*operands, flag]), base)
        test, leave = len(self.steps), Jump(0, flag)
        self.steps.append(leave)
        self._add(loop.body.steps, arguments_at(loop.body, operands), base)
        self.steps.append(Jump(start))
        self.steps[test] = replace(leave, to=len(self.steps))


def arguments_at(plan: Plan, places: Sequence[Operand]) -> dict[UOp, Operand]:
    return dict(zip(plan.inputs + plan.outputs, places, strict=True))
