"""Element types. There is one object for each, so they compare by identity."""

from __future__ import annotations

import builtins
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

Scalar: TypeAlias = builtins.bool | builtins.int | builtins.float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A type of element, such as `jg.float32`."""

    name: str
    kind: Literal["void", "bool", "int", "uint", "float"]
    itemsize: builtins.int
    fraction_bits: builtins.int = 0

    def __repr__(self) -> str:
        return f"dtypes.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> builtins.bool:
        """As NumPy's dtypes do, it equals its name and NumPy's scalar type: `x.dtype == np.float32`."""
        if type(other) is DType:
            return self is other
        name = other.__name__ if isinstance(other, type) and issubclass(other, np.generic) else other
        return self.name == name if isinstance(name, str) else NotImplemented

    __hash__ = object.__hash__

    def __reduce__(self) -> str:
        return self.name

    @cached_property
    def bits(self) -> builtins.int:
        """The width of an element."""
        return 8 * self.itemsize

    @cached_property
    def is_float(self) -> builtins.bool:
        """Whether it is float16, bfloat16, float32 or float64."""
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> builtins.bool:
        """Whether it is a signed or unsigned integer, which bool is not."""
        return self.kind in ("int", "uint")

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type with the same bytes. NumPy has no bfloat16, whose bits are kept as uint16."""
        return np.dtype("uint16" if self is bfloat16 else self.name)

    @property
    def dtype(self) -> np.dtype[Any]:
        """What NumPy takes this type for, as in `np.zeros(2, x.dtype)`. bfloat16 is read as float32."""
        return (float32 if self is bfloat16 else self).storage

    @cached_property
    def max_exponent(self) -> builtins.int:
        """The power of two of a float's largest binade, which is also its exponent's bias."""
        return (1 << (self.bits - self.fraction_bits - 2)) - 1

    @cached_property
    def lowest(self) -> Scalar:
        """The identity of `max`."""
        return self.convert(-math.inf if self.is_float else -(1 << (self.bits - 1)) if self.kind == "int" else 0)

    @cached_property
    def highest(self) -> Scalar:
        """The identity of `min`."""
        return self.convert(math.inf if self.is_float else (1 << (self.bits - (self.kind == "int"))) - 1)

    def convert(self, value: Scalar) -> Scalar:
        """The Python value that storing `value` in this type leaves: integers wrap, floats round to nearest even."""
        if self.kind == "float":
            if isinstance(value, builtins.int) and self is not float64 and (extra := value.bit_length() - 53) > 0:
                value = (value >> extra | (value % (1 << extra) != 0)) << extra  # to odd, or float() could make a tie
            return self._round(builtins.float(value))
        if self.kind == "bool":
            return builtins.bool(value)
        half = 1 << (self.bits - 1) if self.kind == "int" else 0
        return (builtins.int(value) + half) % (1 << self.bits) - half

    def _round(self, value: builtins.float) -> builtins.float:
        if self is float64 or value == 0 or not math.isfinite(value):
            return value
        exponent = max(math.frexp(value)[1] - 1, 1 - self.max_exponent)
        spacing = math.ldexp(1, exponent - self.fraction_bits)
        size = round(abs(value) / spacing) * spacing
        return math.copysign(size if size < math.ldexp(2, self.max_exponent) else math.inf, value)


void = DType("void", "void", 0)
bool = DType("bool", "bool", 1)
int8 = DType("int8", "int", 1)
int16 = DType("int16", "int", 2)
int32 = DType("int32", "int", 4)
int64 = DType("int64", "int", 8)
uint8 = DType("uint8", "uint", 1)
uint16 = DType("uint16", "uint", 2)
uint32 = DType("uint32", "uint", 4)
uint64 = DType("uint64", "uint", 8)
float16 = DType("float16", "float", 2, fraction_bits=10)
bfloat16 = DType("bfloat16", "float", 2, fraction_bits=7)
float32 = DType("float32", "float", 4, fraction_bits=23)
float64 = DType("float64", "float", 8, fraction_bits=52)
int = int32
float = float32

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGERS = SIGNED + UNSIGNED
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
ALL = (bool, *INTEGERS, *FLOATS)
BY_NAME = {dtype.name: dtype for dtype in ALL}
