"""From a `Program` to a builtin function that runs it: the table for the native routine, and what keeps it valid."""

from __future__ import annotations

import ctypes
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate

from jitgrad.cpu import routine
from jitgrad.cpu.blocks import ALIGNMENT
from jitgrad.cpu.memory import Buffer
from jitgrad.cpu.native import load_procedures
from jitgrad.cpu.pool import POOL_ADDRESS, grow_pool
from jitgrad.cpu.routine import VIEW_BYTES, Base, Field, Header, Kind, Spare
from jitgrad.cpu.sharing import MAX_THREADS
from jitgrad.cpu.targets import host_target
from jitgrad.errors import CompilerError
from jitgrad.ir import dtypes
from jitgrad.llvm.procedures import WORD_BYTES
from jitgrad.runtime.lifetime import immortal
from jitgrad.runtime.program import HostCall, Jump, Launch, Operand, Program, Require, Step
from jitgrad.runtime.recording import RECORDING

# Cycles: a few microseconds, which no other thread misses, whereas taking back a contended GIL takes milliseconds.
_TINY_WORK = 20_000
_METH_FASTCALL = 0x80
_WORD_MASK = (1 << 64) - 1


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


def load_program(program: Program) -> Callable[..., None]:
    """The builtin that runs `program`. Each argument is an `int` address, or a C-contiguous buffer such as an array."""
    threads = max((_threads(step, program) for step in program.steps if isinstance(step, Launch)), default=1)
    if threads > 1 and program.scratch_bytes > host_target().max_scratch_bytes:
        raise CompilerError(f"a program needs {program.scratch_bytes} bytes of scratch, more than a worker has")
    loops = any(isinstance(step, Jump) and step.to <= number for number, step in enumerate(program.steps))
    layout = _workspace_layout(program)
    objects = {
        Header.WRONG_COUNT: f"wrong number of arguments: this compiled function takes {program.arguments}",
        Header.GROW_POOL: partial(grow_pool, threads),
        Header.ALLOCATE: partial(_allocate_workspace, layout[Header.WORKSPACE_BYTES]),
        Header.TIMED: program.timed,
    }
    header = {
        Header.ARGUMENTS: program.arguments,
        Header.RELEASES_GIL: loops or program.work > _TINY_WORK,
        Header.THREADS: threads,
        Header.POOL: POOL_ADDRESS,
        Header.SPARE: _SPARE_ADDRESS,
        Header.RECORDING: ctypes.addressof(RECORDING if program.timed else _NEVER),
        # A size that no word holds must still fail to be allocated.
        **{field: min(size, sys.maxsize) for field, size in layout.items()},
        **{field: id(thing) for field, thing in objects.items()},
    }
    hosted = {step: partial(_call_host, step) for step in program.steps if isinstance(step, HostCall)}
    table = array("Q", [header[field] for field in Header] + _encode_steps(program, hosted))
    # The program holds its messages and its owners.
    owner = (table.buffer_info()[0], table, objects, hosted, program)
    builtin: Callable[..., None] = _new_builtin(_method_address(), owner, 0)
    return builtin


def _call_host(step: HostCall, operands: int) -> None:
    step.function(*(ctypes.c_uint64 * len(step.operands)).from_address(operands))


@cache
def _method_address() -> int:
    function = load_procedures(routine.PROCEDURES).address(routine.enter.__name__)
    return ctypes.addressof(immortal(_MethodDefinition(b"call", function, _METH_FASTCALL, None)))


def _threads(launch: Launch, program: Program) -> int:
    return max(1, min(launch.tasks, program.threads, MAX_THREADS))


def _operands(step: Step) -> Sequence[Operand]:
    if isinstance(step, Launch | HostCall):
        return step.operands
    return (step.flag,) if isinstance(step, Require) else (step.unless or _FALSE,)


def _workspace_layout(program: Program) -> dict[Header, int]:
    """Where each part of the workspace starts. No two share a cache line."""
    starts = (Header.OPERANDS, Header.VIEWS, Header.SCRATCH, Header.ARENA, Header.WORKSPACE_BYTES)
    sizes = (
        (Base.ARGUMENTS + program.arguments) * WORD_BYTES,
        max((len(_operands(step)) for step in program.steps), default=0) * WORD_BYTES,
        program.arguments * VIEW_BYTES,
        program.scratch_bytes,
        program.arena_bytes,
    )
    return dict(zip(starts, accumulate(size + -size % ALIGNMENT for size in sizes), strict=True))


def _allocate_workspace(size: int) -> tuple[int, Buffer]:
    try:
        buffer = Buffer(dtypes.uint8, (size,))
    except MemoryError:
        raise MemoryError(f"cannot allocate {size:,} bytes for a compiled function's intermediate values") from None
    return buffer.address, buffer


def _encode_steps(program: Program, hosted: Mapping[HostCall, object]) -> list[int]:
    bases: dict[int | str, int] = {"literal": Base.LITERAL, "arena": Base.ARENA}
    bases.update((number, Base.ARGUMENTS + number) for number in range(program.arguments))
    words: list[int] = []
    starts = []
    for step in program.steps:
        starts.append(len(words))
        if isinstance(step, Launch) and step.tasks == 0:
            continue
        operands = _operands(step)
        words += (*_step_fields(step, program, hosted), len(operands))
        for base, offset in operands:
            words += (bases[base], offset & _WORD_MASK)
    starts.append(len(words))
    for start, step in zip(starts, program.steps, strict=False):
        if isinstance(step, Jump):
            words[start + Field.SUBJECT] = (starts[step.to] - start) * WORD_BYTES & _WORD_MASK
    return [*words, Kind.END, 0]


def _step_fields(step: Step, program: Program, hosted: Mapping[HostCall, object]) -> tuple[Kind, int, int, int]:
    """A step's kind, subject, tasks and threads. A jump's distance is filled in once all steps have their places."""
    if isinstance(step, Launch):
        return Kind.LAUNCH, step.address, step.tasks, _threads(step, program)
    if isinstance(step, HostCall):
        return Kind.HOST, id(hosted[step]), 0, 0
    return (Kind.REQUIRE, id(step.message), 0, 0) if isinstance(step, Require) else (Kind.JUMP, 0, 0, 0)
