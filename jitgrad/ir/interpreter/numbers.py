"""How values are held: arrays of each dtype, with bfloat16 as rounded float32, and rounding that happens once."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitgrad.ir import dtypes
from jitgrad.ir.dtypes import DType

Array: TypeAlias = NDArray[Any]

_SPLITTER = 2.0**27 + 1  # cuts a float64 into halves whose products are exact
_ORDINARY = 2.0**400  # factors within this of 1, either way, multiply without overflow or denormal parts


def rounded(values: ArrayLike, dtype: DType) -> Array:
    """`values` as an array of `dtype`: floats round to nearest even, and integers wrap."""
    if dtype is not dtypes.bfloat16:
        return np.asarray(values).astype(dtype.storage, copy=False)
    given = np.asarray(values)
    if given.dtype.kind in "iu" and given.itemsize == 8:  # to odd in 53 bits, or float64 could make a tie
        given = np.where(abs(given) < 2**53, given, (given >> 11 | (given & 0x7FF != 0)) << 11)
    exact = given.astype(np.float64)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, 1 - dtype.max_exponent) - dtype.fraction_bits)
    return np.asarray(np.rint(exact / spacing) * spacing, np.float32)


def widened(values: Array) -> Array:
    """Floats as float64, and anything else as it is."""
    return values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values


def to_storage(values: Array, dtype: DType) -> Array:
    """The bytes that memory holds for these values."""
    return np.asarray(values.view(np.uint32) >> 16, np.uint16) if dtype is dtypes.bfloat16 else values


def from_storage(stored: Array, dtype: DType) -> Array:
    """The values that an array stands for. For bfloat16, uint16 elements are the bits."""
    if dtype is dtypes.bfloat16 and stored.dtype == np.uint16:
        return np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
    return rounded(stored, dtype)


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, as a value that rounds to the operands' dtype as the exact result would."""
    if a.dtype.kind != "f":
        return np.asarray(a * b + c)
    if a.dtype != np.float64:
        return _sum_rounded_to_odd(widened(a) * widened(b), widened(c))
    a, b, c = np.broadcast_arrays(a, b, c)
    product, product_error = _exact_product(a, b)
    total, total_error = _exact_sum(product, c)
    inexact = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(inexact, total + _sum_rounded_to_odd(total_error, product_error), total)
    ordinary = (np.maximum(abs(a), abs(b)) < _ORDINARY) & (np.minimum(abs(a), abs(b)) > 1 / _ORDINARY)
    rare = inexact & ~(ordinary & (abs(c) < _ORDINARY**2))
    result[rare] = [_rational_multiply_add(*each) for each in zip(a[rare], b[rare], c[rare], strict=True)]
    return result


def _rational_multiply_add(a: float, b: float, c: float) -> float:
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what rounding lost."""
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


def _exact_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product, and what rounding lost."""
    a_high, b_high = (x * _SPLITTER - (x * _SPLITTER - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _sum_rounded_to_odd(a: Array, b: Array) -> Array:
    """An inexact sum takes the neighbour whose last bit is 1, so that a later rounding never meets a false tie."""
    total, error = _exact_sum(a, b)
    move = (abs(error) > 0) & (np.asarray(total).view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, error)), total)
