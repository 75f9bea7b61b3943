"""exp, and the functions built on it: expm1, the hyperbolic functions and erf.

All write `x = n * ln(2) + r` for a whole `n`, and use a polynomial for `exp(r)`.
"""

from __future__ import annotations

import math

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.limits import LOOKUP_FEATURES
from jitgrad.ir.target import Target
from jitgrad.tile.maths import coefficients
from jitgrad.tile.maths.floats import (
    Nearest,
    bits_of_power,
    copysign,
    has_close_estimates,
    has_float_instructions,
    nearest,
    odd_series,
    polynomial,
    take_off,
)

_LOG2_E = 1 / math.log(2)


def exp(x: UOp, target: Target) -> UOp:
    if has_close_estimates(x, target):
        return _estimated_exp(x)
    n, r = _reduce(clamp_exponent(x))
    return _scale(polynomial(r, (1, *coefficients.EXP[x.dtype])), n, target)


def _estimated_exp(x: UOp) -> UOp:
    """`2**n` stays a normal float, and what is left of the exponent takes the result on to a denormal, 0 or inf."""
    top = x.dtype.max_exponent
    n = nearest(x.maximum((1 - top) / _LOG2_E).minimum(top / _LOG2_E), _LOG2_E, bias=top)
    high = x.dtype.convert(_LOG2_E)  # it rounds down, so an infinite x meets no inf - inf
    rest = x.fma(_LOG2_E - high, x.fma(high, -n.whole))
    return rest.unary(Ops.EXP2_ESTIMATE) * (n.bits << x.dtype.fraction_bits).bitcast(x.dtype)


def precise_exp(x: UOp, target: Target, tail: UOp | None = None, factor: float = 1) -> UOp:
    """`factor * exp(x + tail)` within an ulp, for a clamped `x`, a tiny `tail` and a `factor` that is a power of 2."""
    n, r = _reduce(x)
    series = (factor * each for each in (1, 1, *coefficients.EXPM1[x.dtype]))
    return _scale(polynomial(r if tail is None else r + tail, tuple(series)), n, target)


def clamp_exponent(x: UOp) -> UOp:
    """`x`, kept within reach of `_scale` where `exp(x)` is infinite or 0 anyway."""
    limit = round((x.dtype.max_exponent + x.dtype.fraction_bits + 4) * math.log(2))
    return x.maximum(-limit).minimum(limit)


def _reduce(x: UOp) -> tuple[Nearest, UOp]:
    n = nearest(x, _LOG2_E, bias=2 * x.dtype.max_exponent)
    return n, take_off(x, n.whole, coefficients.LN2[x.dtype])


def _scale(value: UOp, n: Nearest, target: Target) -> UOp:
    """`value * 2**n`, for an `n` from `_reduce`."""
    dtype = value.dtype
    if has_float_instructions(target):
        return value.apply(Ops.SCALE, value, n.whole)
    # 2**n may be no normal float, but each half of it is, and `n.bits` holds both halves' biases.
    first = (n.bits << (dtype.fraction_bits - 1)) & bits_of_power(dtype, dtype.max_exponent + 1)
    second = (n.bits << dtype.fraction_bits) - first
    return value * first.bitcast(dtype) * second.bitcast(dtype)


def _moderate_expm1(x: UOp) -> UOp:
    """For an `x` no further from 0 than about `_saturation`."""
    n = nearest(x, _LOG2_E, bias=x.dtype.max_exponent)
    power = (n.bits << x.dtype.fraction_bits).bitcast(x.dtype)
    # float32 happens to hold ln(2) to a thirtieth of an ulp, which is enough for so small an `n`.
    r = take_off(x, n.whole, coefficients.LN2[x.dtype][: 1 if x.dtype is dtypes.float32 else 2])
    return power.fma((r * r).fma(polynomial(r, coefficients.EXPM1[x.dtype]), r), power - 1)


def _saturation(x: UOp) -> float:
    """From where `exp(-x)` is lost beside 1."""
    return (x.dtype.fraction_bits + 4) * math.log(2)


def expm1(x: UOp, target: Target) -> UOp:
    limit = _saturation(x)
    moderate = _moderate_expm1(x.maximum(-limit))
    return copysign((x > limit).where(exp(x, target), moderate), x)


def _half_exp(x: UOp, target: Target) -> UOp:
    """`exp(abs(x)) / 2`, which is finite a little beyond `exp` itself."""
    return precise_exp(clamp_exponent(abs(x)), target, factor=0.5)


def cosh(x: UOp, target: Target) -> UOp:
    half = _half_exp(x, target)
    return half + 0.25 / half


def sinh(x: UOp, target: Target) -> UOp:
    half = _half_exp(x, target)
    return copysign((abs(x) < 1).where(odd_series(x, x * x, coefficients.SINH), half - 0.25 / half), x)


def tanh(x: UOp, target: Target) -> UOp:
    size = abs(x).minimum(_saturation(x) / 2)
    grown = _moderate_expm1(size + size)
    return copysign(grown / (grown + 2), x)


def erf(x: UOp, target: Target) -> UOp:
    for count, feature in LOOKUP_FEATURES.items():
        if x.dtype is dtypes.float32 and feature in target.features:
            return copysign(_piecewise(abs(x), *coefficients.ERF_PIECES[count]), x)
    size = abs(x).minimum(coefficients.ERF_LIMIT[x.dtype])
    return copysign(_moderate_expm1(size * polynomial(size, coefficients.ERF_EXPONENT[x.dtype])), x)


def _piecewise(x: UOp, width: float, columns: tuple[tuple[float, ...], ...]) -> UOp:
    """A polynomial about each multiple of `width` from 0 up, and a constant beyond the last."""
    x = x.minimum((len(columns[0]) - 0.501) * width)  # just short of rounding to a piece that is not there
    piece = nearest(x, 1 / width)
    looked_up = [UOp(Ops.LOOKUP, x.dtype, (piece.bits,), column) for column in columns]
    return polynomial(take_off(x, piece.whole, (width,)), looked_up)
