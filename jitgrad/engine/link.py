"""The link step: takes a blueprint's steps, and gives a program for the device at any run-time sizes.

Buffers are placed and steps are written once. New sizes only give new values to the variables in them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from jitgrad.cpu.native.groups import Member, Rounds, Source, launch_group
from jitgrad.engine.blueprint import Blueprint, Call, Check, Group, HostCall, Repeat, Routine, Step
from jitgrad.engine.devices import device_named
from jitgrad.engine.formulas import Formulas
from jitgrad.engine.transfers import host_function
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import ceil_div, index_of
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.runtime import program
from jitgrad.runtime.program import Jump, Launch, Operand, Program, Require, Variable, value_of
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


class Layout(NamedTuple):
    """Where some temporaries start, where the last of them ends, and how many bytes they take at likely sizes."""

    offsets: Mapping[Hashable, int]
    end: int
    likely_bytes: int


def padded_bytes(length: Index, itemsize: int, alignment: int) -> Index:
    """A buffer's size, with the padding that aligns what lies after it."""
    return ceil_div(length * itemsize, alignment) * alignment


class Linker:
    """`places` has the buffers that are not temporary."""

    def __init__(
        self, blueprint: Blueprint, target: Target, steps: Sequence[Step], places: Mapping[UOp, Operand], arguments: int
    ) -> None:
        self.blueprint, self.target, self.arguments = blueprint, target, arguments
        self.device, self._formulas = device_named(target.device), Formulas()
        self._steps: list[program.Step] = []
        self._scratch: list[tuple[int, int]] = []
        """For each kernel, the bytes of its group's temporaries and of its own scratch."""
        self._work = 0
        self._varying_work: Counter[frozenset[tuple[int, int]]] = Counter()
        """Cycles at likely sizes, by the lengths of a kernel's buffers: each one's variable and likely value."""
        self._symbol = cache(lambda library, symbol: blueprint.libraries[library].address(symbol))
        self._bytes = cache(self._measure)
        self._arena_bytes = self._add(steps, places, 0)
        self._scratch_bytes = self._formulas.highest(self._scratch)
        self.steps = tuple(self._steps)
        self.load = self.device.loader(self.steps)

    def program(self, sizes: Mapping[str, int]) -> Program:
        values, work = self._formulas.values(sizes), self._work
        for lengths, cycles in self._varying_work.items():
            if work >= AMPLE_WORK:
                break
            share = max(values[length] / likely for length, likely in lengths)
            work += int(cycles * max(share, share**SHORT_WORK_POWER))
        arena, scratch = value_of(self._arena_bytes, values), value_of(self._scratch_bytes, values)
        threads = 1 if sizes and work < 2 * FORK_CYCLES else self.target.cores
        owners = (self.blueprint.libraries, self.blueprint.binaries)
        return Program(self.steps, self.arguments, arena, scratch, threads, work, owners, None, values)

    def _measure(self, length: Index, itemsize: int) -> tuple[int, int]:
        """A buffer's bytes, and their likely number."""
        size = padded_bytes(length, itemsize, self.device.alignment)
        return self._formulas.of(size), estimate(size)

    def _lay_out(self, steps: Sequence[Step], fixed: Collection[UOp], base: int) -> Layout:
        """Buffers keep the order that they have at likely sizes. A loop's own temporaries are one more buffer."""
        highest, sizes = self._formulas.highest, dict[Hashable, tuple[int, int]]()
        uses: list[list[Hashable]] = []
        for step in steps:
            buffers = [each for each in step.operands if each not in fixed and each.op is Ops.MEMORY]
            sizes.update((each, self._bytes(each.arg.size, each.dtype.itemsize)) for each in buffers)
            uses.append([*buffers])
            if isinstance(step, Repeat):
                inner = [self._lay_out(each.steps, set(each.arguments), 0) for each in (step.condition, step.body)]
                sizes[step] = highest((each.end, 0) for each in inner), max(each.likely_bytes for each in inner)
                sizes[step.condition] = self._bytes(1, 1)
                uses[-1] += step, step.condition
        varies = type(base) is Variable or any(type(size) is Variable for size, _ in sizes.values())
        least = self.device.alignment * varies
        arena = Arena([[(key, max(sizes[key][1], least)) for key in keys] for keys in uses])
        if not varies:
            return Layout({key: base + offset for key, offset in arena.offsets.items()}, base + arena.size, arena.size)
        offsets: dict[Hashable, int] = {}
        for key, lower in arena.beneath().items():
            offsets[key] = highest([(offsets[each], sizes[each][0]) for each in lower] or [(base, 0)])
        return Layout(offsets, highest((offset, sizes[key][0]) for key, offset in offsets.items()), arena.size)

    def _add(self, steps: Sequence[Step], fixed: Mapping[UOp, Operand], base: int) -> int:
        """Append steps whose temporaries lie in the arena from `base` on, and give where those end."""
        layout = self._lay_out(steps, fixed, base)
        places = {key: Operand("arena", offset) for key, offset in layout.offsets.items()}
        places.update(fixed.items())

        def place(argument: Any) -> Operand:
            return places.get(argument) or Operand("literal", self._formulas.of(index_of(argument)))

        for step in steps:
            if isinstance(step, Check):
                self._steps.append(Require(place(*step.operands), step.message))
            elif isinstance(step, Repeat):
                self._repeat(step, [place(each) for each in step.operands], place(step.condition), place(step).offset)
            elif isinstance(step, HostCall):
                function, sizes = host_function(step, self.device)
                self._steps.append(program.HostCall(function, tuple(map(place, (*step.operands, *sizes)))))
            elif isinstance(step, Group):
                self._group(step, place)
            else:
                operands, tasks = tuple(map(place, step.operands)), self._formulas.of(step.tasks)
                self._steps.append(Launch(self._symbol(step.library, step.symbol), operands, tasks, step.needs))
                self._scratch.append((0, step.needs.scratch_bytes))
                self._count_work(step)
        return layout.end

    def _count_work(self, call: Call) -> None:
        """A kernel's cycles were counted for likely sizes. Its work grows as its buffers do, or for small ones less."""
        lengths = {each.arg.size for each in call.operands if each.op is Ops.MEMORY}
        varying = frozenset((self._formulas.of(n), max(estimate(n), 1)) for n in lengths if not isinstance(n, int))
        if call.cycles is not None and all(each.op is not Ops.SIZE for each in call.operands):
            self._work += call.cycles
        elif call.cycles is not None and varying:
            self._varying_work[varying] += call.cycles
        else:
            self._work += UNKNOWN_WORK

    def _group(self, group: Group, place: Callable[[UOp], Operand]) -> None:
        layout, number = self._lay_out(group.calls, set(group.operands), 0), self._formulas.of

        def operand(argument: UOp) -> tuple[Source, Operand]:
            if argument in layout.offsets:
                return Source.SCRATCH, Operand("literal", layout.offsets[argument])
            if argument.op is Ops.SIZE and argument.arg.name == BLOCK:
                return Source.TASK, Operand("literal")
            return Source.NOTHING, place(argument)

        members = [Member(self._symbol(c.library, c.symbol), list(map(operand, c.operands))) for c in group.calls]
        self._scratch += [(layout.end, call.needs.scratch_bytes) for call in group.calls]
        turns = group.turns
        rounds = Rounds(place(turns.counter), turns.at_once, number(turns.total)) if turns else Rounds()
        self._steps.append(launch_group(members, number(group.blocks), layout.end, rounds))
        self._work += UNKNOWN_WORK

    def _repeat(self, loop: Repeat, operands: list[Operand], flag: Operand, base: int) -> None:
        start = len(self._steps)
        self._add(loop.condition.steps, arguments_at(loop.condition, [*operands, flag]), base)
        test, leave = len(self._steps), Jump(0, flag, loop.turns)
        self._steps.append(leave)
        self._add(loop.body.steps, arguments_at(loop.body, operands), base)
        self._steps.append(Jump(start))
        self._steps[test] = replace(leave, to=len(self._steps))


def arguments_at(routine: Routine, places: Sequence[Operand]) -> dict[UOp, Operand]:
    return dict(zip(routine.arguments, places, strict=True))
