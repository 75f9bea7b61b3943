"""Powers and roots: pow on floats, with C99's special values, and on integers; rsqrt; hypot."""

from __future__ import annotations

import math
import operator
from functools import reduce

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.target import Target
from jitgrad.rewrite.simplify import strength
from jitgrad.tile.maths.exponentials import clamp_exponent, precise_exp
from jitgrad.tile.maths.floats import (
    binade,
    copysign,
    exact_product,
    has_close_estimates,
    has_float_instructions,
    rarely,
    smallest_normal,
    sqrt,
)
from jitgrad.tile.maths.logarithms import precise_log

_COMMON_EXPONENT_BITS = 6
"""Any base but 0, 1 and -1 overflows every integer type with an exponent that has more bits."""


def _is_never_denormal(x: UOp) -> bool:
    """Whether it ends by adding a constant such as an epsilon: what cancels with that is coarser than a denormal."""
    addends = x.src if x.op is Ops.ADD else x.src[2:] if x.op is Ops.FMA else ()
    least = smallest_normal(x.dtype) * 4.0 ** (x.dtype.fraction_bits + 2)
    return any(addend.op is Ops.CONST and abs(addend.arg) >= least for addend in addends)


def rsqrt(x: UOp, target: Target) -> UOp:
    if has_close_estimates(x, target):
        if _is_never_denormal(x):
            return x.unary(Ops.RSQRT_ESTIMATE)
        root = (abs(x) < smallest_normal(x.dtype)).where(UOp.const(x.dtype, 2**12), 1)
        return (x * root * root).unary(Ops.RSQRT_ESTIMATE) * root
    if x.dtype is not dtypes.float32 or not has_float_instructions(target):
        return 1 / sqrt(x)
    estimate = x.unary(Ops.RSQRT_ESTIMATE)
    miss = (x * estimate).fma(-estimate, 1)  # NaN for 0 and inf, whose estimates are exact
    return miss.eq(miss).where((estimate * 0.5).fma(miss, estimate), estimate)


def hypot(a: UOp, b: UOp, target: Target) -> UOp:
    a, b = abs(a), abs(b)
    unit = binade(a.maximum(b))
    inverse = 1 / unit
    first, second = a * inverse, b * inverse
    return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, sqrt(first.fma(first, second * second)) * unit)


def power(base: UOp, exponent: UOp, target: Target) -> UOp:
    if exponent.op is Ops.CONST and (short := strength.float_power(base, exponent)):
        return short
    size = abs(base)
    high, low = precise_log(size, target)
    product, product_low = exact_product(exponent, high)
    clamped = clamp_exponent(product)
    tail = clamped.eq(product).where(exponent.fma(low, product_low), 0)
    magnitude = (size.eq(1) | exponent.eq(0)).where(1, precise_exp(clamped, target, tail))
    half = exponent * 0.5
    signed = half.unary(Ops.TRUNC).ne(half).where(copysign(magnitude, base), magnitude)
    fractional = ((base < 0) & (base > -math.inf)).where(math.nan, magnitude)
    return exponent.unary(Ops.TRUNC).eq(exponent).where(signed, fractional)


def integer_power(base: UOp, exponent: UOp) -> UOp:
    """The power, wrapped around. A negative exponent gives the reciprocal rounded towards 0, and 0 for a base of 0."""
    dtype = base.dtype
    if exponent.op is Ops.CONST and (short := strength.integer_power(base, exponent)):
        return short
    # Squaring leaves 0, or 1 + d where d * d wraps to 0. From there on the power is 1 + d times the rest.
    steps = max(dtype.bits // 2, _COMMON_EXPONENT_BITS)
    *squares_used, last = _squares(base, steps + 1)
    factors = [(exponent & (1 << bit)).ne(0).where(square, 1) for bit, square in enumerate(squares_used)]
    common = reduce(operator.mul, factors[:_COMMON_EXPONENT_BITS])
    rest = exponent >> steps
    closing = (last.eq(0) & rest.ne(0)).where(0, (last - 1) * rest + 1)
    general = reduce(operator.mul, (*factors[_COMMON_EXPONENT_BITS:], closing), common)
    general = ((exponent < 0) & abs(base).ne(1)).where(0, general)
    return rarely((exponent >> _COMMON_EXPONENT_BITS).ne(0), general, common)


def _squares(base: UOp, count: int) -> list[UOp]:
    squares = [base]
    while len(squares) < count:
        squares.append(squares[-1] * squares[-1])
    return squares
