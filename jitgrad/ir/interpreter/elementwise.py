"""What each elementwise operation computes. All three interpreters and constant folding read this one table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir import dtypes
from jitgrad.ir.dtypes import Scalar
from jitgrad.ir.interpreter.numbers import Array, from_storage, fused_multiply_add, rounded, to_storage, widened
from jitgrad.ir.opcodes import MATHS, Ops
from jitgrad.ir.uop import UOp


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.float_power(base, exponent)  # `power` takes a lone 0.5 for a square root, which differs at -inf
    # A negative power of an integer is truncated: only 1 and -1 leave anything.
    return np.where(
        exponent >= 0, np.power(base, np.maximum(exponent, 0)), np.power(base, exponent & 1) * (abs(base) == 1)
    )


def _scale(x: Array, power: Array) -> Any:
    reach = 1 << 12  # past every float's range, and within that of `ldexp`'s integers
    return np.where(np.isnan(power), power, np.ldexp(x, np.clip(power, -reach, reach).astype(np.int32)))


def _exponent(x: Array) -> Any:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(abs(x)))


def _mantissa(x: Array) -> Any:
    mantissa = np.where(np.isinf(x) | (x == 0), 1, np.frexp(x)[0])
    return np.where(x < 0, np.nan, np.where(mantissa < 0.75, 2 * mantissa, mantissa))


def _flushed(x: Array) -> Any:
    return np.where(abs(x) < np.finfo(np.float32).smallest_normal, x * 0, x)


OF_OPERANDS: dict[Ops, Callable[..., Any]] = {
    Ops.NEG: np.negative,
    Ops.NOT: np.invert,
    Ops.ABS: np.abs,
    Ops.SQRT: np.sqrt,
    Ops.FLOOR: np.floor,
    Ops.CEIL: np.ceil,
    Ops.TRUNC: np.trunc,
    Ops.ROUND: np.rint,
    Ops.ADD: np.add,
    Ops.SUB: np.subtract,
    Ops.MUL: np.multiply,
    Ops.DIV: np.divide,
    Ops.FLOORDIV: np.floor_divide,
    Ops.MOD: np.remainder,
    Ops.MAX: np.maximum,
    Ops.MIN: np.minimum,
    Ops.AND: np.bitwise_and,
    Ops.OR: np.bitwise_or,
    Ops.XOR: np.bitwise_xor,
    Ops.SHL: np.left_shift,
    Ops.SHR: np.right_shift,
    Ops.COPYSIGN: np.copysign,
    Ops.PAIR_DOT: lambda a, b: (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16),
    Ops.LT: np.less,
    Ops.LE: np.less_equal,
    Ops.EQ: np.equal,
    Ops.NE: np.not_equal,
    Ops.WHERE: np.where,
    Ops.FMA: fused_multiply_add,
    Ops.EXP: np.exp,
    Ops.EXPM1: np.expm1,
    Ops.LOG: np.log,
    Ops.LOG1P: np.log1p,
    Ops.LOG2: np.log2,
    Ops.LOG10: np.log10,
    Ops.SIN: np.sin,
    Ops.COS: np.cos,
    Ops.TAN: np.tan,
    Ops.ASIN: np.arcsin,
    Ops.ACOS: np.arccos,
    Ops.ATAN: np.arctan,
    Ops.SINH: np.sinh,
    Ops.COSH: np.cosh,
    Ops.TANH: np.tanh,
    Ops.ASINH: np.arcsinh,
    Ops.ACOSH: np.arccosh,
    Ops.ATANH: np.arctanh,
    Ops.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Ops.RSQRT: lambda x: 1 / np.sqrt(x),
    Ops.POW: _power,
    Ops.ATAN2: np.arctan2,
    Ops.HYPOT: np.hypot,
    Ops.IDIV: np.floor_divide,
    Ops.IMOD: np.remainder,
    Ops.RARELY: np.where,
    Ops.SCALE: _scale,
    Ops.EXPONENT: _exponent,
    Ops.MANTISSA: _mantissa,
    Ops.RSQRT_ESTIMATE: lambda x: 1 / np.sqrt(x),
    Ops.EXP2_ESTIMATE: lambda x: _flushed(np.exp2(widened(x))),
}
"""Functions of the operands alone. The result is then rounded to the node's dtype. Maths functions get float64."""


def _cast(node: UOp, value: Array) -> Array:
    if node.src[0].dtype.is_float and node.dtype.is_integer:
        value = widened(value)
        value = np.where(value >= 2.0**63, value.astype(np.uint64), value.astype(np.int64).astype(np.uint64))
    return rounded(value, node.dtype)


def _bitcast(node: UOp, value: Array) -> Array:
    stored = to_storage(value, node.src[0].dtype)
    return stored != 0 if node.dtype is dtypes.bool else from_storage(stored.view(node.dtype.storage), node.dtype)


def _affine(node: UOp, *atoms: Array) -> Array:
    total, terms = node.arg
    for term, places in terms:
        for place in places:
            term = term * atoms[place]
        total = total + term
    return np.asarray(total, np.int64)


OF_NODE: dict[Ops, Callable[..., Array]] = {
    Ops.CONST: lambda node: rounded(node.arg, node.dtype),
    Ops.CAST: _cast,
    Ops.BITCAST: _bitcast,
    Ops.AFFINE: _affine,
    Ops.LOOKUP: lambda node, index: rounded(node.arg, node.dtype)[index % len(node.arg)],
}
"""Functions that also read the node, and give an array of its dtype."""


def compute_elementwise(node: UOp, operands: Sequence[Array]) -> Array:
    """The value of `node`, given those of its sources. The caller silences NumPy's warnings."""
    op = node.op
    if op in OF_NODE:
        return np.asarray(OF_NODE[op](node, *operands))
    return rounded(OF_OPERANDS[op](*(map(widened, operands) if op in MATHS else operands)), node.dtype)


@np.errstate(all="ignore")
def fold_constants(node: UOp, constants: Sequence[UOp]) -> Scalar:
    """The value of an elementwise `node` whose sources hold these constants."""
    value: Scalar = compute_elementwise(node, [compute_elementwise(each, ()) for each in constants]).item()
    return value
