"""Rules that replace a division or a power by a constant with cheaper operations."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitgrad.ir import dtypes
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat
from jitgrad.rewrite.simplify.values import filled


def divide_by_power_of_two(x: UOp, c: UOp) -> UOp | None:
    """The reciprocal is exact. It must be normal too, as a denormal factor is slow."""
    fraction, exponent = math.frexp(abs(c.arg))
    return x * (1 / c.arg) if fraction == 0.5 and abs(exponent - 1) < x.dtype.max_exponent else None


def quotient_as_shift(x: UOp, c: UOp) -> UOp | None:
    return x >> (c.arg.bit_length() - 1) if c.arg > 0 and c.arg.bit_count() == 1 else None


def remainder_as_mask(x: UOp, c: UOp) -> UOp | None:
    return x & (c.arg - 1) if c.arg > 0 and c.arg.bit_count() == 1 else None


def _by_squaring(x: UOp, exponent: int) -> UOp:
    power = x
    for bit in f"{exponent:b}"[1:]:
        power = power * power * x if bit == "1" else power * power
    return power


def integer_power(x: UOp, c: UOp) -> UOp | None:
    return _by_squaring(x, c.arg) if c.arg > 0 else None


def _root(x: UOp) -> UOp:
    """`x ** 0.5`, which unlike a square root is `inf` at `-inf` and `0.0` at `-0.0`."""
    return abs(x.eq(-math.inf).where(math.inf, x).unary(Ops.SQRT))


# Each rounds at most three times, counting twice a value that is squared, which keeps it within 3 ulp. Negative powers
# take the reciprocal first, because `x * x` overflows while `x ** -2` is still a denormal.
_FLOAT_POWERS: dict[float, Callable[[UOp], UOp]] = {
    1: lambda x: x,
    2: lambda x: _by_squaring(x, 2),
    3: lambda x: _by_squaring(x, 3),
    4: lambda x: _by_squaring(x, 4),
    -1: lambda x: 1 / x,
    -2: lambda x: _by_squaring(1 / x, 2),
    -3: lambda x: 1 / x / x / x,
    0.5: _root,
    1.5: lambda x: abs(x) * _root(x),
    2.5: lambda x: x * x * _root(x),
    -0.5: lambda x: 1 / _root(x),
    -1.5: lambda x: 1 / _root(x) / abs(x),
}


def float_power(x: UOp, c: UOp) -> UOp | None:
    return _FLOAT_POWERS[c.arg](x) if c.arg in _FLOAT_POWERS else None


_float, _integer, _c = UPat.var("x", dtypes.FLOATS), UPat.var("x", dtypes.INTEGERS), UPat.cvar("c")

strength_rules = PatternMatcher(
    [
        (_float / _c, divide_by_power_of_two),
        (_integer // _c, quotient_as_shift),
        (_integer % _c, remainder_as_mask),
        ((UPat() ** 0).named("node"), lambda node: filled(node, 1), "power_of_zero"),
        (_integer**_c, integer_power),
        (_float**_c, float_power),
    ]
)
