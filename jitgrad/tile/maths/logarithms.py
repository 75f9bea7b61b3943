"""The logarithms, and the inverse hyperbolic functions that are built on them.

All write `x = 2**exponent * (1 + fraction)` with `fraction` from -1/4 to 1/2. The exponent carries the special
values: it is infinite for 0 and inf, and the two are not both numbers for a negative `x` or NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from jitgrad.ir import Ops, UOp
from jitgrad.ir.target import Target
from jitgrad.tile.maths import coefficients
from jitgrad.tile.maths.floats import (
    bits_of,
    bits_of_power,
    copysign,
    exact_product,
    has_float_instructions,
    polynomial,
    rarely,
    smallest_normal,
    sqrt,
)


def _split_normal(x: UOp) -> tuple[UOp, UOp]:
    """The exponent and fraction of a positive, normal `x`."""
    width = x.dtype.fraction_bits
    lowest = bits_of_power(x.dtype, 0) - (1 << (width - 1))  # the bits of 3/4
    above = bits_of(x) - lowest
    mantissa = ((above & ((1 << width) - 1)) + lowest).bitcast(x.dtype)
    return (above >> width).cast(x.dtype), mantissa - 1


def _split(x: UOp, target: Target) -> tuple[UOp, UOp]:
    """The exponent and fraction of any `x`."""
    if has_float_instructions(target):
        mantissa = x.unary(Ops.MANTISSA)
        return x.unary(Ops.EXPONENT) - mantissa.unary(Ops.EXPONENT), mantissa - 1
    width = x.dtype.fraction_bits
    denormal = x < smallest_normal(x.dtype)
    exponent, fraction = _split_normal(denormal.where(x * 2**width, x))
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(denormal.where(exponent - width, exponent), special), fraction


def _logarithm(x: UOp, target: Target, combine: Callable[[UOp, UOp], UOp]) -> UOp:
    """`combine(exponent, log1p(fraction))`."""

    def finish(exponent: UOp, fraction: UOp) -> UOp:
        series = polynomial(fraction, coefficients.LOG1P[x.dtype])
        return combine(exponent, (fraction * fraction).fma(series, fraction))

    general = finish(*_split(x, target))
    if has_float_instructions(target):
        return general
    # Moved up by infinity's distance from the sign bit, the bits of normal positive numbers are the greatest.
    step = 1 << x.dtype.fraction_bits
    return rarely(bits_of(x) + step < 2 * step, general, finish(*_split_normal(x)))


def log(x: UOp, target: Target) -> UOp:
    return _logarithm(x, target, lambda exponent, rest: exponent.fma(math.log(2), rest))


def log2(x: UOp, target: Target) -> UOp:
    return _logarithm(x, target, lambda exponent, rest: rest.fma(1 / math.log(2), exponent))


def log10(x: UOp, target: Target) -> UOp:
    two, two_low = coefficients.LOG10_2[x.dtype]
    e, e_low = coefficients.LOG10_E[x.dtype]

    def combine(exponent: UOp, rest: UOp) -> UOp:
        # The low parts make powers of ten come out whole. `two_low` is negative, so it must not meet an infinity.
        finite = exponent.maximum(-2 * x.dtype.max_exponent).minimum(2 * x.dtype.max_exponent)
        return exponent.fma(two, rest.fma(e, rest.fma(e_low, finite * two_low)))

    return _logarithm(x, target, combine)


def log1p(x: UOp, target: Target) -> UOp:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded  # NaN where the logarithm is infinite
    return copysign(log(rounded, target) + correction.eq(correction).where(correction, 0), x)


def precise_log(x: UOp, target: Target) -> tuple[UOp, UOp]:
    """`log(x)` as a sum, good to a dozen bits beyond the dtype. Where the first is not finite, ignore the second."""
    exponent, fraction = _split(x, target)
    # log1p(fraction) = 2 * atanh(s) = 2 * s + s**3 * (2/3 + s**2 * P(s**2)), for s = fraction / (2 + fraction).
    inverse = 1 / (fraction + 2)
    s = fraction * inverse
    doubled = s + s
    s_low = (-s).fma(fraction, fraction - doubled) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    series = polynomial(square, coefficients.ATANH_TAIL[x.dtype])
    two_thirds, two_thirds_low = coefficients.TWO_THIRDS[x.dtype]
    factor = square.fma(series, two_thirds)
    factor_low = square.fma(series, two_thirds - factor) + two_thirds_low
    rest, low = exact_product(cube, factor)
    low = square_low.fma(s, cube_low).fma(factor, cube.fma(factor_low, low))
    low = s_low.fma(polynomial(square, (2, 2, 2)), low)  # the slope, 2 / (1 - s**2)
    mantissa_log = doubled + rest
    low += (doubled - mantissa_log) + rest
    ln2, ln2_low = coefficients.LN2[x.dtype]
    high = exponent.fma(ln2, mantissa_log)
    return high, exponent.fma(ln2_low, low) + (exponent.fma(ln2, -high) + mantissa_log)


def _log_of_sum(x: UOp, excess: UOp, target: Target) -> UOp:
    """`log1p(excess)`, where `excess` tends to `2 * x` and may overflow on the way."""
    large = x > 2.0 ** (x.dtype.fraction_bits + 1)
    result = log1p(large.where(x, excess), target)
    return large.where(result + math.log(2), result)


def asinh(x: UOp, target: Target) -> UOp:
    size = abs(x)
    return copysign(_log_of_sum(size, size.fma(size / (sqrt(x.fma(x, 1)) + 1), size), target), x)


def acosh(x: UOp, target: Target) -> UOp:
    above = x - 1
    return (x < 1).where(math.nan, _log_of_sum(x, above + sqrt(above.fma(above, above + above)), target))


def atanh(x: UOp, target: Target) -> UOp:
    size = abs(x)
    return copysign(log1p((size + size) / (1 - size), target) * 0.5, x)
