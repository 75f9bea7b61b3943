"""Tiles as LLVM values: one scalar or vector for each row, and the nested scopes that their code goes into."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from jitgrad.ir import DType, dtypes
from jitgrad.ir.target import Target
from jitgrad.llvm.text import Code, type_of

Shape = tuple[int, ...]


class Value(NamedTuple):
    """The rows of a tile in row-major order. They can be used in the scope at `depth` and those inside it."""

    rows: Sequence[str]
    shape: Shape
    depth: int = 0

    @property
    def lanes(self) -> int:
        return lanes_of(self.shape)


def lanes_of(shape: Shape) -> int:
    return shape[-1] if shape else 1


def row_count(shape: Shape) -> int:
    return math.prod(shape[:-1])


@cache
def row_indices(shape: Shape) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, shape[:-1])))


@cache
def broadcast_rows(source: Shape, result: Shape) -> list[int]:
    """Which row of a tile each row of a broadcast of it is."""
    source = (1,) * (len(result) - len(source)) + source
    number = {index: row for row, index in enumerate(row_indices(source))}
    return [number[tuple(i if n > 1 else 0 for i, n in zip(at, source, strict=False))] for at in row_indices(result)]


@dataclass
class Level:
    code: Code
    guarded: bool
    """Whether it may not run although the level around it does: no load may be lifted out of it."""
    names: list[Hashable] = field(default_factory=list)


_NAME = re.compile(r"%\w+")
_FETCHES = ("load ", "getelementptr ", "insertelement ", "shufflevector ")


def _loads_last(lines: list[str]) -> list[str]:
    """Move each load and broadcast down to its first use, but past no store or branch.

    Operations are written a whole tile at a time, and LLVM keeps their order: without this, a tile's loads would all
    be live at once and push its sums out of the registers.
    """
    ordered: list[str] = []
    waiting: dict[str, str] = {}

    def place(line: str) -> None:
        for name in _NAME.findall(line) if waiting else ():
            if name in waiting:
                place(waiting.pop(name))
        ordered.append(line)

    for line in lines:
        name, _, instruction = line.partition(" = ")
        if not line.startswith("  %"):
            ordered += (*waiting.values(), line)
            waiting.clear()
        elif (instruction.startswith(_FETCHES) and not instruction.endswith(">")) or ".masked.load" in instruction:
            waiting[name.lstrip()] = line
        else:
            place(line)
    return [*ordered, *waiting.values()]


class Scopes:
    """The open scopes of a function. Code goes into the outermost one that has its operands, which lifts invariants."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.numbers = itertools.count()
        self.levels = [Level(Code(self.numbers), False)]
        self.known: dict[Hashable, Value] = {}
        self.floor = 0
        """No code may go further out than this."""

    @property
    def depth(self) -> int:
        return len(self.levels) - 1

    @property
    def guard_depth(self) -> int:
        return max((depth for depth, level in enumerate(self.levels) if level.guarded), default=0)

    def place(self, *operands: Value) -> int:
        return max(self.floor, *(operand.depth for operand in operands)) if operands else self.floor

    def code(self, depth: int) -> Code:
        return self.levels[depth].code

    def remember(self, key: Hashable, value: Value) -> Value:
        self.known[key] = value
        self.levels[value.depth].names.append(key)
        return value

    def once(self, instruction: str, depth: int) -> str:
        """The result of a pure instruction, which is written unless it is in scope already."""
        if (key := (instruction, depth)) not in self.known:
            self.remember(key, Value([self.code(depth).value(instruction)], (), depth))
        return self.known[key].rows[0]

    def open(self, guarded: bool) -> None:
        self.levels.append(Level(Code(self.numbers), guarded))

    def close(self) -> list[str]:
        level = self.levels.pop()
        for key in level.names:
            self.known.pop(key, None)
        return level.code.lines if self.target.is_gpu else _loads_last(level.code.lines)

    def label(self, hint: str) -> str:
        return f"{hint}{next(self.numbers)}"

    def spread(self, value: Value, dtype: DType, shape: Shape) -> list[str]:
        """The rows of a value broadcast to a shape."""
        rows = value.rows
        if value.lanes != lanes_of(shape):
            rows = [self.splat(row, dtype, lanes_of(shape), value.depth) for row in rows]
        return [rows[row] for row in broadcast_rows(value.shape, shape)]

    def splat(self, scalar: str, dtype: DType, lanes: int, depth: int) -> str:
        if not scalar.startswith("%"):
            return f"splat ({type_of(dtype)} {scalar})"
        depth = max(depth, self.floor)
        if (key := (scalar, lanes, depth)) not in self.known:
            code = self.code(depth)
            first = code.value(f"insertelement {type_of(dtype, lanes)} poison, {type_of(dtype)} {scalar}, i32 0")
            vector, zeros = type_of(dtype, lanes), type_of(dtypes.int32, lanes)
            whole = code.value(f"shufflevector {vector} {first}, {vector} poison, {zeros} zeroinitializer")
            self.remember(key, Value([whole], (lanes,), depth))
        return self.known[key].rows[0]
