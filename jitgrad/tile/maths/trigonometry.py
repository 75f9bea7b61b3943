"""The circular functions and their inverses.

sin, cos and tan write `x = quadrant * pi/2 + r` with `r` within pi/4. Only the quadrant's last two bits matter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.tile.maths import coefficients
from jitgrad.tile.maths.floats import (
    SIGNED,
    UNSIGNED,
    bits_of,
    copysign,
    nearest,
    odd_series,
    polynomial,
    rarely,
    sqrt,
    take_off,
)

_SPARE_BITS = 7
"""A quadrant with this many bits fewer than the dtype is found to 1%, which is what the polynomials allow for."""


def sin(x: UOp, target: Target) -> UOp:
    return _times_sign(_periodic(abs(x), _sine), bits_of(x))


def cos(x: UOp, target: Target) -> UOp:
    return _periodic(abs(x), lambda quadrant, r: _sine(quadrant + 1, r))


def tan(x: UOp, target: Target) -> UOp:
    return _times_sign(_periodic(abs(x), _tangent), bits_of(x))


def _sine(quadrant: UOp, r: UOp) -> UOp:
    square = r * r
    cosine = polynomial(square, (1, *coefficients.COS[r.dtype]))
    value = (quadrant & 1).eq(0).where(odd_series(r, square, coefficients.SIN), cosine)
    return _times_sign(value, quadrant << (r.dtype.bits - 2))


def _tangent(quadrant: UOp, r: UOp) -> UOp:
    value = odd_series(r, r * r, coefficients.TAN)
    return (quadrant & 1).eq(0).where(value, -1 / value)


def _times_sign(x: UOp, integer: UOp) -> UOp:
    return (bits_of(x) ^ (integer & integer.dtype.lowest)).bitcast(x.dtype)


def _periodic(x: UOp, finish: Callable[[UOp, UOp], UOp]) -> UOp:
    """`finish(quadrant, r)` for an `x` that is not negative."""
    quadrant = nearest(x, 2 / math.pi)
    near = finish(quadrant.bits, take_off(x, quadrant.whole, coefficients.HALF_PI[x.dtype]))
    return rarely(x > 2.0 ** (x.dtype.fraction_bits - _SPARE_BITS), finish(*_reduce_large(x)), near)


def _reduce_large(x: UOp) -> tuple[UOp, UOp]:
    """Payne and Hanek's reduction: `x / (2 * pi)` modulo 1, in fixed point, from the digits of 2/pi that matter."""
    dtype, word = x.dtype, UNSIGNED[x.dtype]
    size, width = dtype.bits, dtype.fraction_bits
    bits = x.bitcast(word)
    mantissa = (bits & ((1 << width) - 1)) | (1 << width)
    # Earlier digits only add whole turns.
    first, second, third = _window(
        coefficients.TWO_OVER_PI[dtype], (bits >> width) - (dtype.max_exponent + width + 2 - size)
    )
    middle = mantissa * second
    low = middle + _high_product(mantissa, third)
    turns = mantissa * first + _high_product(mantissa, second) + (low < middle).cast(word)
    quadrant = ((turns + (1 << (size - 3))) >> (size - 2)).bitcast(SIGNED[dtype])
    # The bits below the quadrant's are a signed number, whose magnitude converts without cancellation.
    high = (turns << 2).bitcast(SIGNED[dtype])
    negative = high >> (size - 1)
    magnitude = (high ^ negative) >> 2
    head = magnitude.cast(dtype)
    below = ((low ^ negative.bitcast(word)) >> 1).bitcast(SIGNED[dtype]).cast(dtype)
    tail = below.fma(2.0 ** (1 - size), (magnitude - head.cast(SIGNED[dtype])).cast(dtype))
    unit, unit_low, _ = (piece * 2.0 ** (2 - size) for piece in coefficients.HALF_PI[dtype])
    r = head.fma(unit, head.fma(unit_low, tail * unit))
    return quadrant, _times_sign(r, negative) + (x - x)  # NaN for inf


def _window(digits: tuple[int, ...], start: UOp) -> list[UOp]:
    """Three words of a long number from bit `start` on, picked by a barrel shifter since there is no memory here."""
    size = start.dtype.bits
    words = [UOp.const(start.dtype, digit) for digit in digits]
    while len(words) > 4:
        step = 1 << ((len(words) - 4).bit_length() - 1)
        skips = (start & (step * size)).ne(0)
        kept = words[: step + 3]
        words = [skips.where(words[i + step], word) if i + step < len(words) else word for i, word in enumerate(kept)]
    shift = start & (size - 1)
    return [(word << shift) | (following >> (size - shift)) for word, following in itertools.pairwise(words)]


def _high_product(a: UOp, b: UOp) -> UOp:
    """The upper word of the product of two unsigned words."""
    half = a.dtype.bits // 2
    mask = (1 << half) - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    carried = a_high * b_low + ((a_low * b_low) >> half)
    return a_high * b_high + (carried >> half) + ((a_low * b_high + (carried & mask)) >> half)


def _quarter_turns_less(count: int, angle: UOp) -> UOp:
    """`count * pi/2 - angle`."""
    high, low, _ = coefficients.HALF_PI[angle.dtype]
    return count * high - (angle - count * low)


def _arcsine_kernel(x: UOp) -> tuple[UOp, UOp]:
    """Whether `abs(x)` is above 1/2; then `acos(abs(x))`, or else `asin(abs(x))`."""
    size = abs(x)
    outer = size > 0.5
    square = outer.where(size.fma(-0.5, 0.5), x * x)
    angle = odd_series(outer.where(sqrt(square), size), square, coefficients.ASIN)
    return outer, outer.where(angle + angle, angle)


def asin(x: UOp, target: Target) -> UOp:
    outer, angle = _arcsine_kernel(x)
    return copysign(outer.where(_quarter_turns_less(1, angle), angle), x)


def acos(x: UOp, target: Target) -> UOp:
    outer, angle = _arcsine_kernel(x)
    return outer.where((x < 0).where(_quarter_turns_less(2, angle), angle), _quarter_turns_less(1, copysign(angle, x)))


def _first_quadrant(ratio: UOp, steep: UOp) -> UOp:
    """The angle whose tangent, or where `steep` whose cotangent, is `ratio`, from 0 to 1."""
    angle = odd_series(ratio, ratio * ratio, coefficients.ATAN)
    return steep.where(_quarter_turns_less(1, angle), angle)


def atan(x: UOp, target: Target) -> UOp:
    size = abs(x)
    steep = size > 1
    return copysign(_first_quadrant(steep.where(1 / size, size), steep), x)


def atan2(y: UOp, x: UOp, target: Target) -> UOp:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = steep.where(run, rise) / steep.where(rise, run)
    ratio = rise.eq(run).where(rise.ne(0).cast(x.dtype), ratio)  # two zeros or two infinities
    angle = _first_quadrant(ratio, steep)
    return copysign((bits_of(x) < 0).where(_quarter_turns_less(2, angle), angle), y)
