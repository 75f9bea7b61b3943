"""Elementwise functions of tensors and scalars, which promote and broadcast their operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.opcodes import COMPARISONS
from jitgrad.ir.payloads import Composite
from jitgrad.ops import nodes
from jitgrad.ops.arguments import broadcast_shape
from jitgrad.ops.promotion import Operand, as_dtype, as_scalar, common_dtype, convert, floating

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bitcast", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj",
    "copysign", "cos", "cosh", "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "greater",
    "greater_equal", "hypot", "imag", "isclose", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p",
    "log2", "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum",
    "multiply", "negative", "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round",
    "rsqrt", "sign", "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

Domain: TypeAlias = Mapping[DType, DType]
"""The dtype that a function computes in, for each dtype that it accepts."""

_ANY: Domain = {dtype: dtype for dtype in dtypes.ALL}
_NUMBERS: Domain = {dtype: dtype for dtype in dtypes.INTEGERS + dtypes.FLOATS}
_BITS: Domain = {dtype: dtype for dtype in (dtypes.bool, *dtypes.INTEGERS)}
_REALS: Domain = {dtype: floating(dtype) for dtype in dtypes.ALL}
_TRUTHS: Domain = dict.fromkeys(dtypes.ALL, dtypes.bool)
_COUNTS: Domain = {**_ANY, dtypes.bool: dtypes.int8}
_SHIFTABLE: Domain = {**_BITS, dtypes.bool: dtypes.int8}

Function = TypeVar("Function", bound=Callable[..., UOp])


def _operands(name: str, domain: Domain, *operands: Operand) -> list[UOp]:
    """The operands in the dtype that the function computes in, each with the result's shape or none."""
    dtype = common_dtype(name, operands)
    if dtype not in domain:
        raise TypeError(f"{name}: not defined for {dtype}")
    return _aligned(name, *(convert(name, operand, domain[dtype]) for operand in operands))


def _aligned(name: str, *operands: UOp) -> list[UOp]:
    shape = broadcast_shape(name, *(operand.shape for operand in operands))
    return [nodes.operand(operand, shape) for operand in operands]


def _named(function: Function, name: str, summary: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


def _unary(name: str, op: Ops, domain: Domain, summary: str, keeps: tuple[DType, ...] = ()) -> Callable[[Operand], UOp]:
    """A function that is one node. It leaves values of the dtypes in `keeps` as they are."""

    def function(x: Operand, /) -> UOp:
        if type(x) is not UOp or domain.get(x.dtype) is not x.dtype:
            (x,) = _operands(name, domain, x)
        return x if x.dtype in keeps else UOp(op, x.dtype, (x,))

    return _named(function, name, summary)


def _binary(name: str, op: Ops, domain: Domain, summary: str) -> Callable[[Operand, Operand], UOp]:
    """A function that is one node, with a short path for operands that need no cast and no broadcast."""
    direct = frozenset(dtype for dtype in domain if domain[dtype] is dtype and nodes.operation_for(op, dtype) is op)
    result = dtypes.bool if op in COMPARISONS else None

    def function(x1: Operand, x2: Operand, /) -> UOp:
        if type(x1) is UOp and (dtype := x1.dtype) in direct:
            if type(x2) is UOp:
                if x2.dtype is dtype and (x2.shape == x1.shape or not x2.shape or not x1.shape):
                    return UOp(op, result or dtype, (x1, x2))
            elif dtype.is_float and (type(x2) is float or type(x2) is int):
                return UOp(op, result or dtype, (x1, UOp(Ops.CONST, dtype, (), x2)))
        elif type(x2) is UOp and (dtype := x2.dtype) in direct and dtype.is_float and type(x1) in (float, int):
            return UOp(op, result or dtype, (UOp(Ops.CONST, dtype, (), x1), x2))
        a, b = _operands(name, domain, x1, x2)
        return UOp(nodes.operation_for(op, a.dtype), result or a.dtype, (a, b))

    return _named(function, name, summary)


def _beyond(name: str, x: Operand, other: Operand) -> int:
    """1 or -1 where `x` is an integer above or below all that the dtype of the tensor `other` holds, and else 0."""
    if isinstance(x, UOp) or not isinstance(other, UOp) or not other.dtype.is_integer or not hasattr(x, "__index__"):
        return 0
    value = as_scalar(name, x)
    return (value > other.dtype.highest) - (value < other.dtype.lowest)


def _comparison(name: str, op: Ops, summary: str, swapped: bool = False) -> Callable[[Operand, Operand], UOp]:
    compare = _binary(name, op, _COUNTS, summary)

    def function(x1: Operand, x2: Operand, /) -> UOp:
        if order := _beyond(name, x1, x2) - _beyond(name, x2, x1):
            answer = op is Ops.NE or (op is not Ops.EQ and (order > 0) == swapped)
            return nodes.full(next(x.shape for x in (x1, x2) if isinstance(x, UOp)), answer, dtypes.bool)
        return compare(x2, x1) if swapped else compare(x1, x2)

    return _named(function, name, summary)


_WHOLE = (dtypes.bool, *dtypes.INTEGERS)

abs = _unary("abs", Ops.ABS, _ANY, "The absolute value.", keeps=(dtypes.bool, *dtypes.UNSIGNED))
negative = _unary("negative", Ops.NEG, _NUMBERS, "`-x`.")
positive = _unary("positive", Ops.CAST, _NUMBERS, "`+x`, which is `x`.", keeps=dtypes.ALL)
real = _unary("real", Ops.CAST, _ANY, "The real part, which is `x`.", keeps=dtypes.ALL)
conj = _unary("conj", Ops.CAST, _ANY, "The complex conjugate, which is `x`.", keeps=dtypes.ALL)
floor = _unary("floor", Ops.FLOOR, _ANY, "The greatest whole number not above `x`.", keeps=_WHOLE)
ceil = _unary("ceil", Ops.CEIL, _ANY, "The least whole number not below `x`.", keeps=_WHOLE)
trunc = _unary("trunc", Ops.TRUNC, _ANY, "`x` without its fraction.", keeps=_WHOLE)
round = _unary("round", Ops.ROUND, _ANY, "The nearest whole number; a tie goes to the even one.", keeps=_WHOLE)
bitwise_invert = _unary("bitwise_invert", Ops.NOT, _BITS, "`~x`.")
logical_not = _unary("logical_not", Ops.NOT, _TRUTHS, "Whether `x` is zero or false.")
sqrt = _unary("sqrt", Ops.SQRT, _REALS, "The square root.")
rsqrt = _unary("rsqrt", Ops.RSQRT, _REALS, "`1 / sqrt(x)`.")
exp = _unary("exp", Ops.EXP, _REALS, "The exponential.")
expm1 = _unary("expm1", Ops.EXPM1, _REALS, "`exp(x) - 1`, accurate near zero.")
log = _unary("log", Ops.LOG, _REALS, "The natural logarithm.")
log1p = _unary("log1p", Ops.LOG1P, _REALS, "`log(1 + x)`, accurate near zero.")
log2 = _unary("log2", Ops.LOG2, _REALS, "The logarithm to base 2.")
log10 = _unary("log10", Ops.LOG10, _REALS, "The logarithm to base 10.")
sin = _unary("sin", Ops.SIN, _REALS, "The sine of an angle in radians.")
cos = _unary("cos", Ops.COS, _REALS, "The cosine of an angle in radians.")
tan = _unary("tan", Ops.TAN, _REALS, "The tangent of an angle in radians.")
asin = _unary("asin", Ops.ASIN, _REALS, "The inverse sine, in radians.")
acos = _unary("acos", Ops.ACOS, _REALS, "The inverse cosine, in radians.")
atan = _unary("atan", Ops.ATAN, _REALS, "The inverse tangent, in radians.")
sinh = _unary("sinh", Ops.SINH, _REALS, "The hyperbolic sine.")
cosh = _unary("cosh", Ops.COSH, _REALS, "The hyperbolic cosine.")
tanh = _unary("tanh", Ops.TANH, _REALS, "The hyperbolic tangent.")
asinh = _unary("asinh", Ops.ASINH, _REALS, "The inverse hyperbolic sine.")
acosh = _unary("acosh", Ops.ACOSH, _REALS, "The inverse hyperbolic cosine.")
atanh = _unary("atanh", Ops.ATANH, _REALS, "The inverse hyperbolic tangent.")
erf = _unary("erf", Ops.ERF, _REALS, "The error function.")

add = _binary("add", Ops.ADD, _ANY, "`x1 + x2`.")
subtract = _binary("subtract", Ops.SUB, _NUMBERS, "`x1 - x2`.")
multiply = _binary("multiply", Ops.MUL, _ANY, "`x1 * x2`.")
divide = _binary("divide", Ops.DIV, _REALS, "`x1 / x2`. Integers give float32.")
floor_divide = _binary("floor_divide", Ops.FLOORDIV, _COUNTS, "`x1 // x2`, rounded down. An integer over zero is 0.")
remainder = _binary("remainder", Ops.MOD, _COUNTS, "`x1 % x2`, with the sign of `x2`. An integer modulo zero is 0.")
maximum = _binary("maximum", Ops.MAX, _ANY, "The greater of two values, or NaN if either is.")
minimum = _binary("minimum", Ops.MIN, _ANY, "The lesser of two values, or NaN if either is.")
atan2 = _binary("atan2", Ops.ATAN2, _REALS, "The angle of the point `(x2, x1)`, from -pi to pi.")
hypot = _binary("hypot", Ops.HYPOT, _REALS, "`sqrt(x1**2 + x2**2)`, without overflow on the way.")
copysign = _binary("copysign", Ops.COPYSIGN, _REALS, "The magnitude of `x1` with the sign of `x2`.")
bitwise_and = _binary("bitwise_and", Ops.AND, _BITS, "`x1 & x2`.")
bitwise_or = _binary("bitwise_or", Ops.OR, _BITS, "`x1 | x2`.")
bitwise_xor = _binary("bitwise_xor", Ops.XOR, _BITS, "`x1 ^ x2`.")
bitwise_left_shift = _binary("bitwise_left_shift", Ops.SHL, _SHIFTABLE, "`x1 << x2`.")
bitwise_right_shift = _binary("bitwise_right_shift", Ops.SHR, _SHIFTABLE, "`x1 >> x2`, which keeps the sign.")
logical_and = _binary("logical_and", Ops.AND, _TRUTHS, "Whether both are true or nonzero.")
logical_or = _binary("logical_or", Ops.OR, _TRUTHS, "Whether either is true or nonzero.")
logical_xor = _binary("logical_xor", Ops.XOR, _TRUTHS, "Whether exactly one is true or nonzero.")
_power = _binary("pow", Ops.POW, _COUNTS, "`x1 ** x2`.")

equal = _comparison("equal", Ops.EQ, "`x1 == x2`.")
not_equal = _comparison("not_equal", Ops.NE, "`x1 != x2`.")
less = _comparison("less", Ops.LT, "`x1 < x2`.")
less_equal = _comparison("less_equal", Ops.LE, "`x1 <= x2`.")
greater = _comparison("greater", Ops.LT, "`x1 > x2`.", swapped=True)
greater_equal = _comparison("greater_equal", Ops.LE, "`x1 >= x2`.", swapped=True)


def pow(x1: Operand, x2: Operand, /) -> UOp:
    """`x1 ** x2`."""
    result = _power(x1, x2)
    if result.dtype.is_integer and (exponent := result.src[1]).op is Ops.CONST and exponent.arg < 0:
        raise ValueError(f"pow: an integer cannot be raised to the negative power {exponent.arg}; use a float")
    return result


def imag(x: Operand, /) -> UOp:
    """The imaginary part, which is zero."""
    (x,) = _operands("imag", _ANY, x)
    return nodes.full(x.shape, 0, x.dtype)


def square(x: Operand, /) -> UOp:
    """`x * x`."""
    (x,) = _operands("square", _COUNTS, x)
    return x * x


def reciprocal(x: Operand, /) -> UOp:
    """`1 / x`."""
    return 1 / _operands("reciprocal", _REALS, x)[0]


def sign(x: Operand, /) -> UOp:
    """-1, 0 or 1 as `x` is negative, zero or positive, and NaN for NaN."""
    (x,) = _operands("sign", _NUMBERS, x)
    if x.dtype.is_float:
        return (abs(x) > 0).where(copysign(1, x), abs(x))
    return x.minimum(1) if x.dtype.kind == "uint" else x.minimum(1).maximum(-1)


def _as_signed_bits(x: UOp) -> UOp:
    return x.bitcast(dtypes.BY_NAME[f"int{x.dtype.bits}"])


def signbit(x: Operand, /) -> UOp:
    """Whether the sign bit is set, as it is for -0.0."""
    return _as_signed_bits(_operands("signbit", _REALS, x)[0]) < 0


def isnan(x: Operand, /) -> UOp:
    """Whether `x` is NaN."""
    (x,) = _operands("isnan", _ANY, x)
    return x.ne(x) if x.dtype.is_float else nodes.full(x.shape, False, dtypes.bool)


def isinf(x: Operand, /) -> UOp:
    """Whether `x` is an infinity."""
    (x,) = _operands("isinf", _ANY, x)
    return abs(x).eq(math.inf) if x.dtype.is_float else nodes.full(x.shape, False, dtypes.bool)


def isfinite(x: Operand, /) -> UOp:
    """Whether `x` is neither an infinity nor NaN."""
    (x,) = _operands("isfinite", _ANY, x)
    return abs(x) < math.inf if x.dtype.is_float else nodes.full(x.shape, True, dtypes.bool)


def isclose(a: Operand, b: Operand, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> UOp:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, or the two are the same infinity."""
    reals = {dtype: dtype if dtype.is_float else dtypes.float64 for dtype in dtypes.ALL}
    a, b = map(nodes.widen, _operands("isclose", reals, a, b))
    close = a.eq(b) | (less_equal(abs(a - b), add(atol, multiply(rtol, abs(b)))) & isfinite(b))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def nextafter(x1: Operand, x2: Operand, /) -> UOp:
    """The float next to `x1` in the direction of `x2`."""
    start, goal = _operands("nextafter", _REALS, x1, x2)
    bits = _as_signed_bits(start)
    neighbour = (start < goal).eq(start > 0).where(bits + 1, bits - 1).bitcast(start.dtype)
    least = copysign(UOp.const(bits.dtype, 1).bitcast(start.dtype), goal)
    moved = start.eq(goal).where(goal, start.eq(0).where(least, neighbour))
    return (isnan(start) | isnan(goal)).where(math.nan, moved)


@dataclass(frozen=True)
class LogAddExp(Composite):
    def decompose(self, *sources: UOp) -> UOp:
        a, b = sources
        gap = a.eq(b).where(0, abs(a - b))  # equal infinities have no difference
        return a.maximum(b) + log1p(exp(-gap))


def logaddexp(x1: Operand, x2: Operand, /) -> UOp:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    a, b = _operands("logaddexp", _REALS, x1, x2)
    return nodes.composite(LogAddExp(a.shape or b.shape), a, b)


@dataclass(frozen=True)
class Clip(Composite):
    """The sources are the value, the lower limit and the upper limit."""

    def decompose(self, *sources: UOp) -> UOp:
        x, low, high = sources
        return x.maximum(low).minimum(high)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> UOp:
    """`x` held between two limits, either of which may be None. NaN in any of the three gives NaN."""
    low = None if min is None or _beyond("clip", min, x) < 0 else min
    high = None if max is None or _beyond("clip", max, x) > 0 else max
    dtype = common_dtype("clip", (each for each in (x, low, high) if each is not None))
    limits = dtype.lowest if low is None else low, dtype.highest if high is None else high
    x, low, high = _aligned("clip", *(convert("clip", each, dtype) for each in (x, *limits)))
    if dtype.is_float:
        return nodes.composite(Clip(x.shape or low.shape or high.shape), x, low, high)
    return minimum(maximum(x, low), high)  # plain nodes have bounds, so an index clipped into range needs no check


def where(condition: Operand, x1: Operand, x2: Operand, /) -> UOp:
    """`x1` where the condition holds and `x2` elsewhere."""
    dtype = common_dtype("where", (x1, x2))
    is_mask = isinstance(x1, UOp) and x1.dtype is dtypes.bool and dtype is not dtypes.bool
    if is_mask and isinstance(condition, UOp) and condition.dtype.is_float:  # PyTorch's x.where(condition, y)
        raise TypeError("where: the condition comes first, also as a method: write jg.where(condition, x, y)")
    sources = convert("where", condition, dtypes.bool), convert("where", x1, dtype), convert("where", x2, dtype)
    return UOp(Ops.WHERE, dtype, _aligned("where", *sources))


def astype(x: UOp, dtype: Any, /) -> UOp:
    """`x` converted to a dtype. Floats are truncated to integers."""
    return x.cast(as_dtype(dtype))


def bitcast(x: UOp, dtype: Any, /) -> UOp:
    """The bits of `x`, read as another dtype of the same size."""
    target = as_dtype(dtype)
    if target is not x.dtype and (target.bits != x.dtype.bits or dtypes.bool in (target, x.dtype)):
        raise TypeError(f"bitcast: needs two numeric dtypes of one size, not {x.dtype} and {target}")
    return x.bitcast(target)
