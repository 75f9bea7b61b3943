"""The native routine: the C function behind every loaded program, and the layout of the table that it reads.

A running call has a *workspace* to itself. It begins with the bases that operands are relative to: zero, the arena's
address, and each argument's. The table says where its other parts lie.
"""

from __future__ import annotations

import sys
import time
from enum import IntEnum

from jitgrad.cpu.memory import ALIGNMENT
from jitgrad.cpu.native.loading import nanoseconds
from jitgrad.cpu.native.sharing import Pool
from jitgrad.llvm.procedures import WORD_BYTES, Procedure, Variable, Word

VIEW_BYTES = 80
"""The size of a `Py_buffer`, which is part of Python's stable ABI. Its first word is the address of the data."""
STACK_BYTES = 16 << 10
"""The largest workspace on the stack: half of the smallest stack that Python gives a thread."""
MAX_SPARE_BYTES = 1 << 30
"""The largest workspace that is kept between calls: the activations of a large training step."""

# Too short for a person to notice, and ten times the wait for a contended GIL.
_SIGNAL_NANOSECONDS = 50_000_000
# Linux's CLOCK_MONOTONIC_COARSE, which `time` does not name, ticks every few milliseconds and is read in a few cycles.
_COARSE_CLOCK = 6 if sys.platform == "linux" else time.CLOCK_MONOTONIC
# An object's type is the last word of its header.
_TYPE_FIELD = object.__basicsize__ // WORD_BYTES - 1
_CONTIGUOUS_BYTES = 0  # PyBUF_SIMPLE


class Base(IntEnum):
    LITERAL = 0
    ARENA = 1
    ARGUMENTS = 2


class Header(IntEnum):
    """The start of a table. The steps follow."""

    ARGUMENTS = 0
    WRONG_COUNT = 1  # the message for any other number of them
    RELEASES_GIL = 2
    THREADS = 3  # the most that any step wants
    POOL = 4
    GROW_POOL = 5  # a callable that makes the pool that large
    SPARE = 6
    ALLOCATE = 7  # a callable that gives a workspace, as a tuple that starts with its address
    RECORDING = 8  # the address of a word; unless that is zero, the next callable takes the call
    TIMED = 9
    LENT = 10  # the bytes of each thread's scratch in the workspace, or 0 if the workers' own is large enough
    WORKSPACE_BYTES = 11
    OPERANDS = 12  # this and the rest are offsets in the workspace
    VIEWS = 13
    ARENA = 14
    SCRATCH = 15


class Spare(IntEnum):
    """The idle workspace that all programs take turns with, so that it stays mapped and warm. The GIL guards it."""

    WORKSPACE = 0
    BYTES = 1


class Kind(IntEnum):
    LAUNCH = 0
    JUMP = 1
    REQUIRE = 2
    END = 3
    HOST = 4


class Field(IntEnum):
    """The start of a step. A base and an offset follow for each operand; a jump or a requirement has one, its flag."""

    KIND = 0
    SUBJECT = 1  # a launch's kernel, a jump's distance in bytes, a requirement's message, or a host call's function
    TASKS = 2
    OPERANDS = 3


def _first_address(code: Procedure, items: Word) -> Word:
    return code.call("PyLong_AsVoidPtr", code.call("PyTuple_GetItem", items, 0))


def _raise(code: Procedure, error: type[Exception], message: Word) -> None:
    code.call("PyErr_SetObject", code.address_of(f"PyExc_{error.__name__}")[0], message)
    code.give(0)


def _call_python(code: Procedure, function: Word) -> Word:
    result = code.call("PyObject_CallNoArgs", function)
    with code.when(result == 0):
        code.give(0)
    return result


def enter(code: Procedure, owner: Word, arguments: Word, count: Word) -> None:
    """The METH_FASTCALL function. `owner`, its `self`, is a tuple that starts with the table's address."""
    table = _first_address(code, owner)
    with code.when(count != table[Header.ARGUMENTS]):
        _raise(code, TypeError, table[Header.WRONG_COUNT])
    with code.when(table[Header.RECORDING][0] != 0):
        code.give(code.call("PyObject_Vectorcall", table[Header.TIMED], arguments, count, 0))
    with code.when(table[Header.THREADS] > table[Header.POOL][Pool.THREADS_ASKED]):
        code.call("Py_DecRef", _call_python(code, table[Header.GROW_POOL]))
    needed = table[Header.WORKSPACE_BYTES]
    with code.when(needed <= STACK_BYTES):
        code.give(code.call(bind, table, code.stack(STACK_BYTES, ALIGNMENT), arguments))

    spare = table[Header.SPARE]
    workspace, size = code.variable(0), code.variable(0)
    _swap_with_spare(spare, workspace, size)
    with code.when(size < needed):
        code.call("Py_DecRef", workspace)  # It accepts null.
        workspace.set(_call_python(code, table[Header.ALLOCATE]))
        size.set(needed)
    result = code.call(bind, table, _first_address(code, workspace), arguments)
    with code.when((size > spare[Spare.BYTES]) & (size <= MAX_SPARE_BYTES)):
        _swap_with_spare(spare, workspace, size)
    code.call("Py_DecRef", workspace)
    code.give(result)


def _swap_with_spare(spare: Word, workspace: Variable, size: Variable) -> None:
    for field, variable in ((Spare.WORKSPACE, workspace), (Spare.BYTES, size)):
        old = spare[field]
        spare[field] = variable
        variable.set(old)


def bind(code: Procedure, table: Word, workspace: Word, arguments: Word) -> None:
    """Find the arguments' addresses, run the program, and give None, or null with an exception set."""
    workspace[Base.LITERAL] = 0
    workspace[Base.ARENA] = workspace + table[Header.ARENA]
    views = workspace + table[Header.VIEWS]
    view, failed = code.variable(views), code.variable(0)
    with code.count(table[Header.ARGUMENTS]) as index:
        argument = arguments[index]
        is_int = argument[_TYPE_FIELD] == code.address_of("PyLong_Type")
        with code.when(is_int):
            address = code.call("PyLong_AsVoidPtr", argument)
            workspace[index + Base.ARGUMENTS] = address
            with code.when(address == 0):
                failed.set(code.call("PyErr_Occurred"))
        with code.when(~is_int):
            failed.set(code.call("PyObject_GetBuffer", argument, view, _CONTIGUOUS_BYTES).as_c_int())
            code.leave_if(failed != 0)
            workspace[index + Base.ARGUMENTS] = view[0]
            view.set(view + VIEW_BYTES)
        code.leave_if(failed != 0)
    result = code.variable(0)
    with code.when(failed == 0):
        result.set(code.call(run, table, workspace))
    with code.loop():
        code.leave_if(view == views)
        view.set(view - VIEW_BYTES)
        code.call("PyBuffer_Release", view)
    code.give(result)


def run(code: Procedure, table: Word, workspace: Word) -> None:
    """Walk the steps, and do whatever needs Python each time that the walk stops."""
    step = code.variable(table + len(Header) * WORD_BYTES)
    with code.loop():
        thread_state = code.variable(0)
        with code.when(table[Header.RELEASES_GIL] != 0):
            thread_state.set(code.call("PyEval_SaveThread"))
        step.set(code.call(walk, table, workspace, step))
        with code.when(thread_state != 0):
            code.call("PyEval_RestoreThread", thread_state)
        code.leave_if(step[Field.KIND] == Kind.END)
        with code.when(step[Field.KIND] == Kind.REQUIRE):
            _raise(code, IndexError, step[Field.SUBJECT])
        with code.when(code.call("PyErr_CheckSignals").as_c_int() != 0):
            code.give(0)
        distance = code.variable(step[Field.SUBJECT])
        with code.when(step[Field.KIND] == Kind.HOST):
            operands = code.call("PyLong_FromVoidPtr", workspace + table[Header.OPERANDS])
            with code.when(operands == 0):
                code.give(0)
            result = code.call("PyObject_CallOneArg", step[Field.SUBJECT], operands)
            code.call("Py_DecRef", operands)
            with code.when(result == 0):
                code.give(0)
            code.call("Py_DecRef", result)
            distance.set((step[Field.OPERANDS] * 2 + len(Field)) * WORD_BYTES)
        step.set(step + distance)
    none = code.address_of("_Py_NoneStruct")
    code.call("Py_IncRef", none)
    code.give(none)


def walk(code: Procedure, table: Word, workspace: Word, start: Word) -> None:
    """Run from `start`, and give the step that stops it: the end, a host call, a failed requirement, or in time a
    jump back."""
    operands, scratch = workspace + table[Header.OPERANDS], workspace + table[Header.SCRATCH]
    deadline = nanoseconds(code, _COARSE_CLOCK) + _SIGNAL_NANOSECONDS
    step = code.variable(start)
    with code.loop():
        kind, subject = step[Field.KIND], step[Field.SUBJECT]
        code.leave_if(kind == Kind.END)
        following = code.variable(step + len(Field) * WORD_BYTES)
        with code.count(step[Field.OPERANDS]) as index:
            operands[index] = workspace[following[0]] + following[1]
            following.set(following + 2 * WORD_BYTES)
        code.leave_if(kind == Kind.HOST)
        with code.when(kind == Kind.LAUNCH):
            pool, tasks = table[Header.POOL], step[Field.TASKS]
            threads = tasks.at_most(table[Header.THREADS])
            with code.when(threads == 1):
                code.call(subject, operands, 0, tasks, scratch)
            with code.when(threads > 1):
                code.call(pool[Pool.SHARE_OUT], pool, threads, subject, operands, tasks, scratch, table[Header.LENT])
        with code.when(kind != Kind.LAUNCH), code.when(operands[0].byte() == 0):
            code.leave_if(kind == Kind.REQUIRE)
            with code.when(subject <= 0):
                code.leave_if(nanoseconds(code, _COARSE_CLOCK) >= deadline)
            following.set(step + subject)
        step.set(following)
    code.give(step)


PROCEDURES = (enter, bind, run, walk)
