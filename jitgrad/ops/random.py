"""Random tensors as pure functions of a `key` (the seed) and a `counter` (the draw's number), both 0-d uint64.

The generator is Threefry-2x32 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011). It
needs only 32-bit additions, rotations and xors, which every vector unit has. The counter, enciphered under the key,
keys the draw; each element then enciphers its own place.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.payloads import Composite, Shape
from jitgrad.ops import nodes
from jitgrad.ops.arguments import ShapeLike, as_int, as_probability, as_shape
from jitgrad.ops.elementwise import cos, log, sqrt
from jitgrad.ops.promotion import as_dtype, as_floating

__all__ = ["dropout", "integers", "normal", "uniform"]

Block: TypeAlias = tuple[UOp, UOp]

_ROUNDS = 13  # the fewest with which the paper finds that Threefry-2x32 passes BigCrush
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_LOW_WORD = 2**32 - 1


def threefry(key: Block, counter: Block) -> Block:
    """Two uint32 words enciphered under two others."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(_ROUNDS):
        rotation = _ROTATIONS[number % len(_ROTATIONS)]
        a = a + b
        b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        injection, remainder = divmod(number + 1, 4)
        if remainder == 0:
            a, b = a + keys[injection % 3], b + (keys[(injection + 1) % 3] + injection)
    return a, b


def _words(x: UOp) -> Block:
    return x.cast(dtypes.uint32), (x >> 32).cast(dtypes.uint32)


@dataclass(frozen=True)
class RandomWords(Composite):
    """One of the four uint32 words that a draw has for each element. The sources are the key and the counter."""

    word: int

    def decompose(self, *sources: UOp) -> UOp:
        key, counter = map(_words, sources)
        low, high = _words(nodes.flat_positions(self.shape))
        # No place has its top bit set, which leaves that bit to number an element's two blocks.
        return threefry(threefry(key, counter), (low, high | 2**31 if self.word > 1 else high))[self.word % 2]


def _word(key: UOp, counter: UOp, shape: Shape, word: int) -> UOp:
    return UOp(Ops.COMPOSITE, dtypes.uint32, (key, counter), RandomWords(shape, word))


def _fraction(word: UOp, bits: int, dtype: DType) -> UOp:
    """A word's top bits, 31 at most, as a fraction of 1. Vector units convert only signed integers."""
    return (word >> (32 - bits)).cast(dtypes.int32).cast(dtype) * 2.0**-bits


def _float_dtypes(name: str, dtype: DType | None) -> tuple[DType, DType]:
    """The dtype of the result, and the one to compute in."""
    result = as_dtype(dtype, dtypes.float32)
    if not result.is_float:
        raise TypeError(f"{name}: dtype must be a float dtype, not {result}")
    return result, dtypes.float32 if result in dtypes.HALVES else result


def uniform(key: UOp, counter: UOp, shape: ShapeLike, dtype: DType | None = None) -> UOp:
    """Floats drawn evenly from 0 up to but without 1."""
    extents, (result, wide) = as_shape("uniform", shape), _float_dtypes("uniform", dtype)
    bits = result.fraction_bits + 1
    values = _fraction(_word(key, counter, extents, 0), min(bits, 31), wide)
    if bits > 31:
        values = values + _fraction(_word(key, counter, extents, 1), bits - 31, wide) * 2.0**-31
    return values.cast(result)


def normal(key: UOp, counter: UOp, shape: ShapeLike, dtype: DType | None = None) -> UOp:
    """Floats drawn from the normal distribution of mean 0 and variance 1."""
    extents, (result, wide) = as_shape("normal", shape), _float_dtypes("normal", dtype)
    first, second = (_fraction(_word(key, counter, extents, word), 31, wide) for word in (0, 1))
    radius = sqrt(log(first + 2.0**-32) * -2)  # Box and Muller's method; half a step keeps the logarithm finite
    return (radius * cos(second * math.pi)).cast(result)


def integers(key: UOp, counter: UOp, low: int, high: int, shape: ShapeLike, dtype: DType | None = None) -> UOp:
    """Integers drawn evenly from `low` up to but without `high`."""
    extents, result = as_shape("integers", shape), as_dtype(dtype, dtypes.int64)
    least, span = as_int("integers", "low", low), as_int("integers", "high", high) - int(low)
    if result.is_float:
        raise TypeError(f"integers: dtype must be an integer dtype, not {result}")
    if span < 1:
        raise ValueError(f"integers: low must be below high, but they are {low} and {high}")
    if least < result.lowest or least + span - 1 > result.highest:
        raise ValueError(f"integers: the range from {low} to {high} does not fit {result}")
    # The whole part of `span` times a random fraction, by long multiplication. The fraction has at least 32 bits more
    # than the span, which bounds the bias.
    whole = UOp.const(dtypes.uint64, 0)
    for number in range(2 if span <= _LOW_WORD else 4):
        word = _word(key, counter, extents, number).cast(dtypes.uint64)
        whole = word * (span >> 32) + (whole >> 32) + ((word * (span & _LOW_WORD) + (whole & _LOW_WORD)) >> 32)
    return (whole + least).cast(result)


def dropout(key: UOp, counter: UOp, input: UOp, p: float = 0.5) -> UOp:
    """`input` with each element zeroed with probability `p`, and the others scaled by `1 / (1 - p)`."""
    chance = as_probability("dropout", "p", p)
    if chance == 0:
        return input
    x = as_floating(input)
    scale = UOp.const(x.dtype, 1 / (1 - chance) if chance < 1 else 0)
    return x * (uniform(key, counter, x.shape) < chance).where(0, scale)
