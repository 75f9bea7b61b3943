"""NumPy's `%` and `//` on floats, from a remainder that is exact for every pair of operands."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp
from jitgrad.ir.target import Target
from jitgrad.tile.maths.floats import binade, bits_of, bits_of_power, copysign, exact_product, rarely


def remainder(a: UOp, b: UOp, target: Target) -> UOp:
    rest, wrong_side = _truncated_remainder(a, b)
    return copysign(wrong_side.where(rest + b, rest), b)


def floor_divide(a: UOp, b: UOp, target: Target) -> UOp:
    rest, wrong_side = _truncated_remainder(a, b)
    near = (a - rest) / b
    near = wrong_side.where(near - 1, near)
    below = near.unary(Ops.FLOOR)
    ratio = a / b
    return b.eq(0).where(ratio, copysign((near - below > 0.5).where(below + 1, below), ratio))


def _truncated_remainder(a: UOp, b: UOp) -> tuple[UOp, UOp]:
    """C's `fmod`, and whether it lies on the other side of 0 from `b`."""
    dividend, divisor = abs(a), abs(b)
    quotient = (dividend / divisor).unary(Ops.TRUNC)  # at most 1 too large, while it is small
    near = (dividend < divisor).where(dividend, (-quotient).fma(divisor, dividend))
    signed = rarely(quotient >= 2.0**a.dtype.fraction_bits, _distant_residue(dividend, divisor), near)
    rest = copysign((signed < 0).where(signed + divisor, signed), a)
    return rest, rest.ne(0) & ((a < 0) ^ (b < 0))


def _distant_residue(a: UOp, b: UOp) -> UOp:
    """A value congruent to `a` modulo `b` and smaller than `b`, for `a >= b >= 0`.

    With whole mantissas, `a` is `digits * 2**distance` in units of `b`'s last place. The power of two is found modulo
    `b`'s mantissa by repeated squaring.
    """
    dtype = a.dtype
    width = dtype.fraction_bits
    a_unit, b_unit = binade(a), binade(b)
    digits, modulus = a / a_unit * 2.0**width, b / b_unit * 2.0**width
    distance = (bits_of(a_unit) - bits_of(b_unit)) >> width

    def residue(value: UOp) -> UOp:
        return (-(value / modulus).unary(Ops.ROUND)).fma(modulus, value)

    def product(first: UOp, second: UOp) -> UOp:
        """Exact, since residues are at most about half the modulus."""
        high, low = exact_product(first, second)
        return residue(high) + low

    steps = (2 * dtype.max_exponent // width).bit_length()  # leaves a first power that is below 2**width
    power = residue((((distance >> steps) << width) + bits_of_power(dtype, 0)).bitcast(dtype))
    for bit in reversed(range(steps)):
        square = product(power, power)
        power = residue((distance & (1 << bit)).ne(0).where(square + square, square))
    return residue(product(power, residue(digits))) * 2.0**-width * b_unit
