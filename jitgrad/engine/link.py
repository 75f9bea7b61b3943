"""The link step: given a blueprint and the run-time sizes, a program for the device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from jitgrad.cpu.groups import Member, Rounds, Source, launch_group
from jitgrad.engine.blueprint import Blueprint, Call, Check, Group, HostCall, Repeat, Routine, Step
from jitgrad.engine.devices import device_named
from jitgrad.engine.transfers import host_function
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import evaluate
from jitgrad.ir.target import Target
from jitgrad.runtime import program
from jitgrad.runtime.program import Jump, Launch, Operand, Program, Require
from jitgrad.schedule.arena import Arena
from jitgrad.schedule.plan import BLOCK
from jitgrad.schedule.ranges import estimate
from jitgrad.schedule.tasks import FORK_CYCLES

UNKNOWN_WORK = 10**9
"""For a kernel whose buffers do not tell how long it takes."""
SHORT_WORK_POWER = 0.75
"""Short rows cost more for each element: those of 16 about three times what those of 1,000 do."""
AMPLE_WORK = 10**5
"""Past this a program takes every thread and releases the GIL, so the rest need not be counted."""


class Linker:
    def __init__(self, blueprint: Blueprint, sizes: Mapping[str, int], target: Target) -> None:
        self.blueprint, self.sizes, self.target = blueprint, sizes, target
        self.device = device_named(target.device)
        self.steps: list[program.Step] = []
        self.work = self.scratch_bytes = 0
        # Each new length is linked anew, and layers repeat their sizes and kernels.
        self._value = cache(partial(evaluate, sizes=sizes))
        self._symbol = cache(lambda library, symbol: blueprint.libraries[library].address(symbol))
        self._literal = cache(
            lambda node: Operand("literal", sizes[node.arg.name] if node.op is Ops.SIZE else node.arg)
        )

    def bytes_of(self, buffer: UOp) -> int:
        """With the padding that aligns what lies after it."""
        size = self._value(buffer.arg.size) * buffer.dtype.itemsize
        return size + -size % self.device.alignment

    def link(self, steps: Sequence[Step], places: Mapping[UOp, Operand], arguments: int) -> Program:
        """`places` has the buffers that are not temporary."""
        self.steps, self.work, self.scratch_bytes = [], 0, 0
        arena_bytes = self._add(steps, places, 0)
        owners = (self.blueprint.libraries, self.blueprint.binaries)
        # Only the caller's scratch has no limit, and a group's grows with the run-time sizes.
        is_alone = self.work < 2 * FORK_CYCLES or self.scratch_bytes > self.target.max_scratch_bytes
        threads = 1 if self.sizes and is_alone else self.target.cores
        return Program(tuple(self.steps), arguments, arena_bytes, self.scratch_bytes, threads, self.work, owners)

    def arena(self, steps: Sequence[Step], fixed: Collection[UOp]) -> Arena[Hashable]:
        """A loop's own temporaries are one more buffer, which lives for that step."""
        uses: list[list[tuple[Hashable, int]]] = []
        for step in steps:
            buffers = [each for each in step.operands if each not in fixed and each.op is Ops.MEMORY]
            uses.append([(buffer, self.bytes_of(buffer)) for buffer in buffers])
            if isinstance(step, Repeat):
                inner = (self.arena(each.steps, set(each.arguments)).size for each in (step.condition, step.body))
                uses[-1] += (step, max(inner)), (step.condition, self.device.alignment)
        return Arena(uses)

    def _add(self, steps: Sequence[Step], fixed: Mapping[UOp, Operand], base: int) -> int:
        """Append steps whose temporaries lie in the arena from `base` on, and give the bytes that those take."""
        arena = self.arena(steps, fixed)
        places = {key: Operand("arena", base + offset) for key, offset in arena.offsets.items()}
        places.update(fixed.items())

        def place(argument: Hashable) -> Operand:
            return places.get(argument) or self._literal(argument)

        for step in steps:
            if isinstance(step, Check):
                self.steps.append(Require(place(*step.operands), step.message))
            elif isinstance(step, Repeat):
                self._repeat(step, [place(each) for each in step.operands], place(step.condition), place(step).offset)
            elif isinstance(step, HostCall):
                function = host_function(step, self.sizes, self.device)
                self.steps.append(program.HostCall(function, tuple(map(place, step.operands))))
            elif isinstance(step, Group):
                self._group(step, place)
            else:
                operands = tuple(map(place, step.operands))
                self.steps.append(Launch(self._address(step), operands, self._value(step.tasks), step.needs))
                self.scratch_bytes = max(self.scratch_bytes, step.needs.scratch_bytes)
                self.work += self._cycles(step) if self.work < AMPLE_WORK else 0
        return arena.size

    def _cycles(self, call: Call) -> int:
        """A kernel's cycles were counted for likely sizes. Its work grows as its buffers do, or for small ones less."""
        if call.cycles is None or all(each.op is not Ops.SIZE for each in call.operands):
            return UNKNOWN_WORK if call.cycles is None else call.cycles
        sizes = (each.arg.size for each in call.operands if each.op is Ops.MEMORY)
        shares = [self._value(size) / max(estimate(size), 1) for size in sizes if not isinstance(size, int)]
        return int(call.cycles * max(*shares, max(shares) ** SHORT_WORK_POWER)) if shares else UNKNOWN_WORK

    def _address(self, call: Call) -> Any:
        return self._symbol(call.library, call.symbol)

    def _group(self, group: Group, place: Callable[[UOp], Operand]) -> None:
        arena = self.arena(group.calls, set(group.operands))

        def operand(argument: UOp) -> tuple[Source, Operand]:
            if argument in arena.offsets:
                return Source.SCRATCH, Operand("literal", arena.offsets[argument])
            if argument.op is Ops.SIZE and argument.arg.name == BLOCK:
                return Source.TASK, Operand("literal")
            return Source.NOTHING, place(argument)

        members = [Member(self._address(call), list(map(operand, call.operands))) for call in group.calls]
        self.scratch_bytes = max(self.scratch_bytes, *(arena.size + call.needs.scratch_bytes for call in group.calls))
        turns = group.turns
        rounds = Rounds(place(turns.counter), turns.at_once, self._value(turns.total)) if turns else Rounds()
        self.steps.append(launch_group(members, self._value(group.blocks), arena.size, rounds))
        self.work += UNKNOWN_WORK

    def _repeat(self, loop: Repeat, operands: list[Operand], flag: Operand, base: int) -> None:
        start = len(self.steps)
        self._add(loop.condition.steps, arguments_at(loop.condition, [*operands, flag]), base)
        test, leave = len(self.steps), Jump(0, flag)
        self.steps.append(leave)
        self._add(loop.body.steps, arguments_at(loop.body, operands), base)
        self.steps.append(Jump(start))
        self.steps[test] = replace(leave, to=len(self.steps))


def arguments_at(routine: Routine, places: Sequence[Operand]) -> dict[UOp, Operand]:
    return dict(zip(routine.arguments, places, strict=True))
