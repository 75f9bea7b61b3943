"""What the maths functions share: the bits of float32 and float64 nodes, polynomials, and exact steps.

Every rounding in this package is deliberate: its expansions must not be reassociated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.target import Target

SIGNED = {dtypes.float32: dtypes.int32, dtypes.float64: dtypes.int64}
UNSIGNED = {dtypes.float32: dtypes.uint32, dtypes.float64: dtypes.uint64}


def has_float_instructions(target: Target) -> bool:
    """Whether the target has SCALE, EXPONENT, MANTISSA and RSQRT_ESTIMATE."""
    return "avx512f" in target.features


def has_close_estimates(x: UOp, target: Target) -> bool:
    """Whether the target's estimates for `x` are within 2 ulp as they are, denormals apart."""
    return target.is_gpu and x.dtype is dtypes.float32


def bits_of(x: UOp) -> UOp:
    return x.bitcast(SIGNED[x.dtype])


def bits_of_power(dtype: DType, exponent: int) -> int:
    """The bits of the normal float `2**exponent`. One past the largest exponent, they are infinity's."""
    return (exponent + dtype.max_exponent) << dtype.fraction_bits


def smallest_normal(dtype: DType) -> float:
    return 2.0 ** (1 - dtype.max_exponent)


def binade(x: UOp) -> UOp:
    """The power of two at or below `abs(x)`, but at least the smallest normal. It is infinite for inf and NaN."""
    exponent_field = bits_of(x) & bits_of_power(x.dtype, x.dtype.max_exponent + 1)
    return exponent_field.bitcast(x.dtype).maximum(smallest_normal(x.dtype))


def copysign(magnitude: UOp, sign: UOp) -> UOp:
    return magnitude.apply(Ops.COPYSIGN, magnitude, sign)


def sqrt(x: UOp) -> UOp:
    return x.unary(Ops.SQRT)


def rarely(condition: UOp, slow: UOp, fast: UOp) -> UOp:
    return UOp(Ops.RARELY, fast.dtype, (condition, slow, fast))


def polynomial(x: UOp, coefficients: Sequence[float | UOp]) -> UOp:
    """By Horner's rule, which takes the fewest instructions; neighbouring vectors hide its latency."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = x.fma(total, coefficient)
    return total


def odd_series(x: UOp, square: UOp, coefficients: dict[DType, tuple[float, ...]]) -> UOp:
    """`x + x**3 * P(x**2)`, whose leading term is exact."""
    return (x * square).fma(polynomial(square, coefficients[x.dtype]), x)


class Nearest(NamedTuple):
    whole: UOp
    """A whole number, as a float."""
    bits: UOp
    """An integer whose lower half holds the same number, plus any bias."""


def nearest(x: UOp, factor: float, bias: int = 0) -> Nearest:
    """`x * factor` rounded to a whole number, if it is well within the dtype's whole numbers."""
    shifter = 1.5 * 2**x.dtype.fraction_bits + bias  # where floats are 1 apart
    shifted = x.fma(factor, shifter)
    return Nearest(shifted - shifter, bits_of(shifted))


def take_off(x: UOp, count: UOp, pieces: Sequence[float]) -> UOp:
    """`x - count * sum(pieces)`. The first step cancels, and so is exact."""
    for piece in pieces:
        x = count.fma(-piece, x)
    return x


def exact_product(a: UOp, b: UOp) -> tuple[UOp, UOp]:
    """The rounded product, and what the rounding lost."""
    product = a * b
    return product, a.fma(b, -product)
