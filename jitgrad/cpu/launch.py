"""From a `Program` to a builtin function that runs it: the table for the native routine, and what keeps it valid."""

from __future__ import annotations

import ctypes
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from operator import itemgetter

from jitgrad.cpu.memory import ALIGNMENT, Buffer
from jitgrad.cpu.native import routine
from jitgrad.cpu.native.loading import load_procedures
from jitgrad.cpu.native.routine import MAX_SPARE_BYTES, VIEW_BYTES, Base, Field, Header, Kind, Spare
from jitgrad.cpu.native.sharing import MAX_THREADS
from jitgrad.cpu.native.workers import POOL_ADDRESS, grow_pool
from jitgrad.cpu.targets import host_target
from jitgrad.ir import dtypes
from jitgrad.llvm.procedures import WORD_BYTES
from jitgrad.runtime.lifetime import immortal
from jitgrad.runtime.program import HostCall, Jump, Launch, Operand, Program, Require, Step, Variable, value_of
from jitgrad.runtime.recording import RECORDING

# Cycles: a few microseconds, which no other thread misses, whereas taking back a contended GIL takes milliseconds.
_TINY_WORK = 20_000
_METH_FASTCALL = 0x80
_WORD_MASK = (1 << 64) - 1
_NAMED_BASES = {"literal": Base.LITERAL, "arena": Base.ARENA}
_in_order = itemgetter(*Header)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_SPARE_ADDRESS = ctypes.addressof(immortal((ctypes.c_int64 * len(Spare))()))
_NEVER = immortal(ctypes.c_int64(0))
_FALSE = Operand("literal", ctypes.addressof(immortal(ctypes.c_bool(False))))


class Table:
    """Steps in the routine's words, but for the values of their variables."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.hosted = {n: partial(_call_host, step) for n, step in enumerate(steps) if isinstance(step, HostCall)}
        self.loops = any(isinstance(step, Jump) and step.to <= number for number, step in enumerate(steps))
        self.most_operands = max(map(len, map(_operands, steps)), default=0)
        words = _encode_steps(steps, self.hosted)
        self.words = array("Q", [word & _WORD_MASK for word in words])
        self.variables = [(place, word) for place, word in enumerate(words, len(Header)) if type(word) is Variable]
        tasks = (step.tasks for step in steps if isinstance(step, Launch))
        self.tasks = list({(type(count), count): count for count in tasks}.values())

    def load(self, program: Program) -> Callable[..., None]:
        """The builtin that runs it. Each argument is an `int` address, or a C-contiguous buffer such as an array."""
        tasks = max([1, *[value_of(count, program.values) for count in self.tasks]])
        threads = min(tasks, program.threads, MAX_THREADS)
        scratch = program.scratch_bytes + -program.scratch_bytes % ALIGNMENT
        if lent := scratch * (scratch > host_target().max_scratch_bytes):  # a group's grows with the run-time sizes
            threads = min(threads, max(MAX_SPARE_BYTES // lent, 2))
        layout = _workspace_layout(program, self.most_operands, max(scratch, lent * threads))
        objects = {
            Header.WRONG_COUNT: f"wrong number of arguments: this compiled function takes {program.arguments}",
            Header.GROW_POOL: partial(grow_pool, threads),
            Header.ALLOCATE: partial(_allocate_workspace, layout[Header.WORKSPACE_BYTES]),
            Header.TIMED: program.timed,
        }
        header = {
            Header.ARGUMENTS: program.arguments,
            Header.RELEASES_GIL: self.loops or program.work > _TINY_WORK,
            Header.THREADS: threads,
            Header.LENT: min(lent, sys.maxsize),
            Header.POOL: POOL_ADDRESS,
            Header.SPARE: _SPARE_ADDRESS,
            Header.RECORDING: ctypes.addressof(RECORDING if program.timed else _NEVER),
            # A size that no word holds must still fail to be allocated.
            **{field: min(size, sys.maxsize) for field, size in layout.items()},
            **{field: id(thing) for field, thing in objects.items()},
        }
        table, values = array("Q", _in_order(header)) + self.words, program.values
        for place, variable in self.variables:
            table[place] = values[variable] & _WORD_MASK
        # The program holds its messages and its owners.
        owner = (table.buffer_info()[0], table, objects, self.hosted, program)
        builtin: Callable[..., None] = _new_builtin(_method_address(), owner, 0)
        return builtin


def load_program(program: Program) -> Callable[..., None]:
    return Table(program.steps).load(program)


def _call_host(step: HostCall, operands: int) -> None:
    step.function(*(ctypes.c_uint64 * len(step.operands)).from_address(operands))


@cache
def _method_address() -> int:
    function = load_procedures(routine.PROCEDURES).address(routine.enter.__name__)
    return ctypes.addressof(immortal(_MethodDefinition(b"call", function, _METH_FASTCALL, None)))


def _operands(step: Step) -> Sequence[Operand]:
    if isinstance(step, Launch | HostCall):
        return step.operands
    return (step.flag,) if isinstance(step, Require) else (step.unless or _FALSE,)


def _workspace_layout(program: Program, most_operands: int, scratch_bytes: int) -> dict[Header, int]:
    """Where each part of the workspace starts. No two share a cache line."""
    starts = (Header.OPERANDS, Header.VIEWS, Header.SCRATCH, Header.ARENA, Header.WORKSPACE_BYTES)
    sizes = (
        (Base.ARGUMENTS + program.arguments) * WORD_BYTES,
        most_operands * WORD_BYTES,
        program.arguments * VIEW_BYTES,
        scratch_bytes,
        program.arena_bytes,
    )
    return dict(zip(starts, accumulate(size + -size % ALIGNMENT for size in sizes), strict=True))


def _allocate_workspace(size: int) -> tuple[int, Buffer]:
    try:
        buffer = Buffer(dtypes.uint8, (size,))
    except MemoryError:
        raise MemoryError(f"cannot allocate {size:,} bytes for a compiled function's intermediate values") from None
    return buffer.address, buffer


def _encode_steps(steps: Sequence[Step], hosted: Mapping[int, object]) -> list[int]:
    words: list[int] = []
    starts = []
    for number, step in enumerate(steps):
        starts.append(len(words))
        operands = _operands(step)
        words += (*_step_fields(step, hosted.get(number)), len(operands))
        for base, offset in operands:
            words += (_NAMED_BASES[base] if isinstance(base, str) else Base.ARGUMENTS + base, offset)
    starts.append(len(words))
    for start, step in zip(starts, steps, strict=False):
        if isinstance(step, Jump):
            words[start + Field.SUBJECT] = (starts[step.to] - start) * WORD_BYTES
    return [*words, Kind.END, 0]


def _step_fields(step: Step, hosted: object) -> tuple[Kind, int, int]:
    """A step's kind, subject and tasks. A jump's distance is filled in once all steps have their places."""
    if isinstance(step, Launch):
        return Kind.LAUNCH, step.address, step.tasks
    if isinstance(step, HostCall):
        return Kind.HOST, id(hosted), 0
    return (Kind.REQUIRE, id(step.message), 0) if isinstance(step, Require) else (Kind.JUMP, 0, 0)
