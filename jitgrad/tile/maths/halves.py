"""Conversions between the 16-bit floats and every other dtype, each with a single rounding.

They are integer code, apart from those to and from float32 on targets that have an instruction for it.
"""

from __future__ import annotations

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.dtypes import HALVES, bfloat16, float16, float32, float64, int32, uint16, uint32
from jitgrad.ir.target import Target
from jitgrad.tile.maths.floats import binade, bits_of, bits_of_power

_FLOAT16_FEATURES = frozenset({"f16c", "fp-armv8"})

_DROPPED_BITS = float32.fraction_bits - float16.fraction_bits
_BIAS_GAP = float32.max_exponent - float16.max_exponent
_FLOAT16_SIGN = 0x8000
_FLOAT16_INFINITY = 0x7C00
_NAN_BITS = 0x7FFF
"""A NaN in both formats."""


def convert(x: UOp, dtype: DType, target: Target) -> UOp:
    """`x` cast to `dtype`, where either may be a 16-bit float."""
    if x.dtype is dtype:
        return x
    if x.dtype in HALVES:
        x = _widen(x, target)
    return _narrow(_sticky_float32(x), dtype, target) if dtype in HALVES else x.cast(dtype)


def _has_instructions(dtype: DType, target: Target) -> bool:
    if dtype is bfloat16:
        return target.is_ampere_or_later
    return target.is_gpu or bool(_FLOAT16_FEATURES & target.features)


def _widen(x: UOp, target: Target) -> UOp:
    if x.op is Ops.CONST:
        return UOp.const(float32, x.arg)
    bits = x.bitcast(uint16).cast(uint32)
    if x.dtype is bfloat16:
        return (bits << 16).bitcast(float32)
    if _has_instructions(x.dtype, target):
        return x.cast(float32)
    unsigned = bits & (_FLOAT16_SIGN - 1)
    moved = unsigned << _DROPPED_BITS
    finite = (moved.bitcast(float32) * 2.0**_BIAS_GAP).bitcast(uint32)
    magnitude = (unsigned < _FLOAT16_INFINITY).where(finite, moved | bits_of_power(float32, float32.max_exponent + 1))
    return (magnitude | ((bits & _FLOAT16_SIGN) << 16)).bitcast(float32)


def _narrow(x: UOp, dtype: DType, target: Target) -> UOp:
    if _has_instructions(dtype, target):
        return x.cast(dtype)
    bits = x.bitcast(uint32)
    if dtype is bfloat16:
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    else:
        # Adding a number whose last place is the result's does the rounding.
        size = abs(x).minimum(2.0 ** (float16.max_exponent + 1))
        shifter = binade(size).maximum(2.0 ** (1 - float16.max_exponent)) * 2**_DROPPED_BITS
        magnitude = (((size + shifter) - shifter) * 2.0**-_BIAS_GAP).bitcast(uint32) >> _DROPPED_BITS
        rounded = magnitude | ((bits >> 16) & _FLOAT16_SIGN)
    return x.eq(x).where(rounded, _NAN_BITS).cast(uint16).bitcast(dtype)


def _sticky_float32(x: UOp) -> UOp:
    """`x` as a float32 whose last bit is set if it is inexact, so that a second rounding sees no false tie."""
    if x.dtype is float32 or x.dtype.bits <= 16:
        return x.cast(float32)
    if x.dtype.is_integer and x.dtype.bits == 64:
        dropped = (1 << (x.dtype.bits - float64.fraction_bits - 1)) - 1
        sticky = (x | ((x & dropped) + dropped)) & ~dropped
        x = (abs(x) >> (float64.fraction_bits + 1)).eq(0).where(x, sticky)
    wide = x.cast(float64)
    rounded = wide.cast(float32)
    back = rounded.cast(float64)
    truncated = bits_of(rounded) - (abs(back) > abs(wide)).cast(int32)
    return (truncated | back.ne(wide).cast(int32)).bitcast(float32)
