"""The spelling of LLVM types, constants and instructions.

A value is a scalar (`lanes` of 1) or one vector of any width, which LLVM cuts into registers. A bool is `i1`, and
16-bit floats are their bits in an `i16`. Intrinsics are not declared: LLVM then reports one that it does not know.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

from jitgrad.ir import dtypes
from jitgrad.ir.dtypes import DType, Scalar

_ELEMENTS = {dtype: f"i{dtype.bits}" for dtype in dtypes.ALL} | {
    dtypes.bool: "i1",
    dtypes.float32: "float",
    dtypes.float64: "double",
}


def type_of(dtype: DType, lanes: int = 1) -> str:
    return _ELEMENTS[dtype] if lanes == 1 else f"<{lanes} x {_ELEMENTS[dtype]}>"


def suffix_of(dtype: DType, lanes: int = 1) -> str:
    """How an overloaded intrinsic's name spells the type: `v16f32`."""
    element = f"f{dtype.bits}" if dtype in (dtypes.float32, dtypes.float64) else _ELEMENTS[dtype]
    return element if lanes == 1 else f"v{lanes}{element}"


def constant(dtype: DType, value: Scalar, lanes: int = 1) -> str:
    """`value`, which the dtype holds exactly, in every lane."""
    if lanes > 1:
        return f"splat ({_ELEMENTS[dtype]} {constant(dtype, value)})"
    if dtype is dtypes.float16:
        return str(struct.unpack("h", struct.pack("e", value))[0])
    if dtype is dtypes.bfloat16:
        return str(struct.unpack("i", struct.pack("f", value))[0] >> 16)
    return "0x" + struct.pack(">d", value).hex().upper() if dtype.is_float else str(int(value))


def constant_vector(dtype: DType, values: Iterable[Scalar]) -> str:
    return "<" + ", ".join(f"{_ELEMENTS[dtype]} {constant(dtype, value)}" for value in values) + ">"


class Code:
    """A run of instructions. Runs of one function share `numbers`, so that their values' names differ."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self.lines: list[str] = []

    def value(self, instruction: str) -> str:
        """Append an instruction, and give the name of its result."""
        name = f"%v{next(self.numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def effect(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def shuffle(self, dtype: DType, lanes: int, first: str, second: str, picks: Iterable[int]) -> str:
        """Lanes picked from two vectors laid end to end. `second` may be "poison"."""
        order = [f"i32 {pick}" for pick in picks]
        vector = f"<{lanes} x {_ELEMENTS[dtype]}>"
        mask = f"<{len(order)} x i32> <{', '.join(order)}>"
        return self.value(f"shufflevector {vector} {first}, {vector} {second}, {mask}")
