"""Python's operators as operations, shared by nodes and patterns."""

from __future__ import annotations

from typing import Self

from jitgrad.ir.dtypes import Scalar
from jitgrad.ir.opcodes import Ops


class Operators:
    """Builds, and folds nothing. `==` stays identity: use `eq` and `ne`."""

    __slots__ = ()

    def apply(self, op: Ops, *operands: Self | Scalar) -> Self:
        """The elementwise `op` of all the `operands`, of which this is one."""
        raise NotImplementedError

    def unary(self, op: Ops) -> Self:
        """An elementwise operation of this operand alone, such as `Ops.EXP`."""
        return self.apply(op, self)

    def eq(self, other: Self | Scalar) -> Self:
        """`Ops.EQ` of the two, since `==` compares identity."""
        return self.apply(Ops.EQ, self, other)

    def ne(self, other: Self | Scalar) -> Self:
        """`Ops.NE` of the two, since `!=` compares identity."""
        return self.apply(Ops.NE, self, other)

    def maximum(self, other: Self | Scalar) -> Self:
        """`Ops.MAX`: the greater of the two, or NaN if either is."""
        return self.apply(Ops.MAX, self, other)

    def minimum(self, other: Self | Scalar) -> Self:
        """`Ops.MIN`: the lesser of the two, or NaN if either is."""
        return self.apply(Ops.MIN, self, other)

    def where(self, if_true: Self | Scalar, if_false: Self | Scalar) -> Self:
        """`Ops.WHERE`: `if_true` where this is true, and `if_false` elsewhere."""
        return self.apply(Ops.WHERE, self, if_true, if_false)

    def fma(self, factor: Self | Scalar, addend: Self | Scalar) -> Self:
        """`Ops.FMA`: `self * factor + addend`."""
        return self.apply(Ops.FMA, self, factor, addend)

    def __neg__(self) -> Self:
        return self.apply(Ops.NEG, self)

    def __invert__(self) -> Self:
        return self.apply(Ops.NOT, self)

    def __abs__(self) -> Self:
        return self.apply(Ops.ABS, self)

    def __lt__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.LT, self, other)

    def __le__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.LE, self, other)

    def __gt__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.LT, other, self)

    def __ge__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.LE, other, self)

    def __add__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.ADD, self, other)

    def __radd__(self, other: Scalar) -> Self:
        return self.apply(Ops.ADD, other, self)

    def __sub__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.SUB, self, other)

    def __rsub__(self, other: Scalar) -> Self:
        return self.apply(Ops.SUB, other, self)

    def __mul__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.MUL, self, other)

    def __rmul__(self, other: Scalar) -> Self:
        return self.apply(Ops.MUL, other, self)

    def __truediv__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.DIV, self, other)

    def __rtruediv__(self, other: Scalar) -> Self:
        return self.apply(Ops.DIV, other, self)

    def __floordiv__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.FLOORDIV, self, other)

    def __rfloordiv__(self, other: Scalar) -> Self:
        return self.apply(Ops.FLOORDIV, other, self)

    def __mod__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.MOD, self, other)

    def __rmod__(self, other: Scalar) -> Self:
        return self.apply(Ops.MOD, other, self)

    def __pow__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.POW, self, other)

    def __rpow__(self, other: Scalar) -> Self:
        return self.apply(Ops.POW, other, self)

    def __and__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.AND, self, other)

    def __rand__(self, other: Scalar) -> Self:
        return self.apply(Ops.AND, other, self)

    def __or__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.OR, self, other)

    def __ror__(self, other: Scalar) -> Self:
        return self.apply(Ops.OR, other, self)

    def __xor__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.XOR, self, other)

    def __rxor__(self, other: Scalar) -> Self:
        return self.apply(Ops.XOR, other, self)

    def __lshift__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.SHL, self, other)

    def __rlshift__(self, other: Scalar) -> Self:
        return self.apply(Ops.SHL, other, self)

    def __rshift__(self, other: Self | Scalar) -> Self:
        return self.apply(Ops.SHR, self, other)

    def __rrshift__(self, other: Scalar) -> Self:
        return self.apply(Ops.SHR, other, self)
