"""From a `Program` to a function that queues it on the GPU. The host takes part only in host calls and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count, repeat
from operator import is_not
from typing import Any

import numpy as np

from jitgrad.errors import LateInterrupt
from jitgrad.gpu.checks import launch_check
from jitgrad.gpu.driver import Driver, on_card
from jitgrad.gpu.graphs import Bases, Run
from jitgrad.gpu.loops import Loop, launch_turn
from jitgrad.gpu.memory import ALIGNMENT, IDLE_SHARE, INLINE_BYTES, GpuBuffer, download, upload
from jitgrad.gpu.parameters import Parameters, base_number
from jitgrad.ir import dtypes
from jitgrad.runtime.program import HostCall, Jump, Launch, Operand, Program, Require, Step
from jitgrad.runtime.recording import logs

_NO_GUARD = Operand("literal")
_GUARD = Operand("arena", -ALIGNMENT)  # a workspace holds the guard, and then the arena
_HOST_ALIGNMENT = 16  # the widest access of a kernel
_ADDRESSES_ONLY = frozenset({int})


def load_program(program: Program) -> Callable[..., None]:
    """Each argument of the function is an `int` address on the card, or a C-contiguous buffer that is only read."""
    program = program.without_variables()
    queue: Callable[[tuple[Any, ...], list[int]], None]
    if any(isinstance(step, Jump | HostCall) for step in program.steps):
        queue = _Stopping(program).walk
    else:
        queue = partial(_queue_straight, program, _run_of(program.steps, program.arguments))

    def call(*arguments: Any) -> None:
        if logs and program.timed:
            return program.timed(*arguments)
        last: list[int] = []  # gets an item when the last run is queued, which is the one that writes over arguments
        try:
            queue(arguments, last)
        except KeyboardInterrupt:
            if last:
                raise LateInterrupt from None
            raise

    return call


@on_card
def _run_of(card: Driver, steps: Sequence[Step], arguments: int, flag: Operand | None = None) -> Run:
    return Run(card, _launches(card, steps, arguments, flag, passes=0))


@on_card
def _loop_of(card: Driver, steps: Sequence[Step], arguments: int, leave: Jump) -> Loop:
    """`steps` are the body, the jump back, and the condition."""
    (back,) = (number for number, step in enumerate(steps) if isinstance(step, Jump))
    test = partial(_launches, card, steps[back:], arguments, leave.unless)
    return Loop(card, _launches(card, steps[:back], arguments, None, passes=1), test, leave.turns)


def _launches(
    card: Driver, steps: Sequence[Step], arguments: int, flag: Operand | None, passes: int
) -> list[Parameters]:
    """With a `flag` they end in a loop's test, after so many `passes`. Within a loop the guard is already in use."""
    launches, guard = [], _GUARD if passes else _NO_GUARD
    for step in steps:
        if isinstance(step, Require):
            launches.append(Parameters(card, launch_check(step, _GUARD), guard, arguments))
            guard = _GUARD
        elif isinstance(step, Launch) and step.tasks:
            launches.append(Parameters(card, step, guard, arguments))
    if flag:
        launches.append(Parameters(card, launch_turn(card, flag, _GUARD, passes), guard, arguments))
    return launches


class _Workspace:
    """Memory for a call's guard, arena and host data. It grows as calls need, and otherwise keeps its address."""

    def __init__(self) -> None:
        self.memory: GpuBuffer | None = None
        self.copies: list[GpuBuffer] = []
        """Of the large arguments that lie on the host, until the call is queued."""

    def bases(self, program: Program, arguments: tuple[Any, ...]) -> Bases:
        """Queues the copies of the arguments that lie on the host."""
        if len(arguments) != program.arguments:
            raise TypeError(f"wrong number of arguments: this compiled function takes {program.arguments}")
        if _ADDRESSES_ONLY.issuperset(map(type, arguments)):
            return (*arguments, self._arena(program.arena_bytes), 0)
        bases, joined, offsets = [*arguments, 0, 0], bytearray(), {program.arguments: 0}
        for number in compress(count(), map(is_not, map(type, arguments), repeat(int))):
            data = memoryview(arguments[number])
            if data.nbytes <= INLINE_BYTES:  # one copy takes all of these
                offsets[number] = program.arena_bytes + len(joined)
                joined += data
                joined += bytes(-data.nbytes % _HOST_ALIGNMENT)
            else:
                self.copies.append(copy := GpuBuffer(dtypes.uint8, (data.nbytes,)))
                upload(copy.address, data)
                bases[number] = copy.address
        arena = self._arena(program.arena_bytes + len(joined))
        upload(arena + program.arena_bytes, joined)
        for number, offset in offsets.items():
            bases[number] = arena + offset
        return tuple(bases)

    def _arena(self, size: int) -> int:
        if self.memory is None or self.memory.nbytes < ALIGNMENT + size:
            self.memory = None
            try:
                self.memory = GpuBuffer(dtypes.uint8, (ALIGNMENT + size,))
            except MemoryError:
                values = "a compiled function's intermediate values on cuda"
                raise MemoryError(f"cannot allocate {size:,} bytes for {values}") from None
        return self.memory.address + ALIGNMENT


_spare: list[_Workspace] = []
"""Calls run one after another on the card, so a workspace is free again as soon as its call is queued."""


@on_card
def _queue_straight(card: Driver, program: Program, run: Run, arguments: tuple[Any, ...], last: list[int]) -> None:
    workspace = _spare.pop() if _spare else _Workspace()
    try:
        run.queue(workspace.bases(program, arguments), last)
    finally:
        workspace.copies.clear()
        if program.arena_bytes < card.memory_bytes // IDLE_SHARE:
            _spare.append(workspace)


@on_card
def _queue(card: Driver, run: Run, bases: Bases, queued: list[int]) -> None:
    run.queue(bases, queued)


def _needs_host(step: Step) -> bool:
    return isinstance(step, HostCall) or (isinstance(step, Jump) and step.unless is not None)


def _path(steps: Sequence[Step], start: int) -> tuple[list[Step], int]:
    """The steps that run from `start` without the host, and the number of the step after them."""
    end, passed = start, []
    while end < len(steps) and not _needs_host(step := steps[end]):
        passed.append(step)
        end = step.to if isinstance(step, Jump) else end + 1
    return passed, end


class _Stopping:
    """Other threads queue their work between its runs, so each call has a workspace of its own.

    A run goes on to the next host call or decision, so a loop's body and its condition are one launch. If that is the
    loop's own decision, the card makes it.
    """

    def __init__(self, program: Program) -> None:
        self.program, steps = program, program.steps
        stops = [(n, step) for n, step in enumerate(steps) if _needs_host(step)]
        starts = {0, *(n + 1 for n, _ in stops), *(step.to for _, step in stops if isinstance(step, Jump))}
        paths = {start: _path(steps, start) for start in starts}
        exits = {n: step for n, step in stops if isinstance(step, Jump) and paths[n + 1][1] == n}
        flags = {n: leave.unless for n, leave in exits.items()}
        self.loops = {n: _loop_of(paths.pop(n + 1)[0], program.arguments, leave) for n, leave in exits.items()}
        self.runs = {n: (_run_of(path, program.arguments, flags.get(end)), end) for n, (path, end) in paths.items()}
        """By the number of its first step: each run, and the number of the step that ends it."""

    def walk(self, arguments: tuple[Any, ...], last: list[int]) -> None:
        workspace, flag, steps = _Workspace(), np.empty((), np.bool_), self.program.steps
        bases = workspace.bases(self.program, arguments)

        def address(operand: Operand) -> int:
            return bases[base_number(operand, len(arguments))] + operand.offset

        run, end = self.runs[0]
        while end < len(steps):
            _queue(run, bases, [])
            if isinstance(step := steps[end], HostCall):
                step.function(*map(address, step.operands))
                run, end = self.runs[end + 1]
                continue
            assert isinstance(step, Jump) and step.unless
            if loop := self.loops.get(end):
                loop.finish(bases, address(_GUARD))
                run, end = self.runs[step.to]
            else:
                download(flag, address(step.unless))
                run, end = self.runs[end + 1 if flag else step.to]
        _queue(run, bases, last)
