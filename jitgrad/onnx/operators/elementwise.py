"""Operators that work on each element: arithmetic, logic, casts and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from jitgrad import ops
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.onnx.extents import aligned
from jitgrad.onnx.operators.common import chosen
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes


def _plain(function: Callable[..., UOp]) -> Operator:
    return lambda step, *inputs: function(*aligned(*inputs))


def _variadic(function: Callable[[UOp, UOp], UOp]) -> Operator:
    return lambda step, *inputs: reduce(function, aligned(*inputs))


def _divide(a: UOp, b: UOp) -> UOp:
    """Integers round towards zero. The dividend is moved first, so that a run-time extent needs no remainder."""
    if a.dtype.is_float:
        return ops.divide(a, b)
    if a.dtype.kind == "int":
        a = ops.add(a, ops.where(b < 0, ops.where(a < 0, 0, b + 1), ops.where(a < 0, b - 1, 0)))
    return ops.floor_divide(a, b)


def _mod(step: Step, a: UOp, b: UOp, fmod: int = 0) -> UOp:
    a, b = aligned(a, b)
    if not fmod:
        return ops.remainder(a, b)
    if a.dtype.is_float:
        return ops.copysign(ops.remainder(abs(a), abs(b)), a)
    return ops.subtract(a, ops.multiply(_divide(a, b), b))


def _power(base: UOp, exponent: UOp) -> UOp:
    if base.dtype.is_float:
        wide = nodes.widen(base).dtype if exponent.dtype is not base.dtype else base.dtype
    else:
        wide = dtypes.float64 if exponent.dtype.is_float else base.dtype
    return ops.pow(base.cast(wide), exponent.cast(wide)).cast(base.dtype)


def _cast(step: Step, x: UOp, to: DType, saturate: int = 1, round_mode: str = "up") -> UOp:
    """The last two concern only 8-bit floats."""
    return ops.astype(x, to)


def _bit_cast(step: Step, x: UOp, to: DType) -> UOp:
    source, target = (dtypes.uint8 if each is dtypes.bool else each for each in (x.dtype, to))
    return ops.bitcast(x.cast(source), target).cast(to)


def _clip(step: Step, x: UOp, min: UOp | float | None = None, max: UOp | float | None = None) -> UOp:
    return ops.clip(x, min, max)


def _shift(step: Step, a: UOp, b: UOp, direction: str) -> UOp:
    shifts = {"LEFT": ops.bitwise_left_shift, "RIGHT": ops.bitwise_right_shift}
    return chosen("direction", direction, shifts)(*aligned(a, b))


def _is_infinite(step: Step, x: UOp, detect_negative: int = 1, detect_positive: int = 1) -> UOp:
    return ops.isinf(x) & (x < 0).where(bool(detect_negative), bool(detect_positive))


def hard_sigmoid(x: UOp, alpha: float = 0.2, beta: float = 0.5) -> UOp:
    return ops.hardtanh(x * alpha + beta, 0, 1)


def _selu(step: Step, x: UOp, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> UOp:
    return ops.elu(x, alpha) * gamma


def _shrink(step: Step, x: UOp, bias: float = 0.0, lambd: float = 0.5) -> UOp:
    inner = ops.where(ops.greater(x, lambd), ops.subtract(x, bias), 0)
    return ops.where(ops.less(x, -lambd), ops.add(x, bias), inner).cast(x.dtype)


def softplus(x: UOp) -> UOp:
    return ops.logaddexp(x, 0)


_FUNCTIONS: dict[str, Callable[..., UOp]] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Add": ops.add,
    "And": ops.logical_and,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_invert,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Div": _divide,
    "Equal": ops.equal,
    "Erf": lambda x: ops.erf(x).cast(x.dtype),
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6),
    "IsNaN": ops.isnan,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mish": lambda x: x * ops.tanh(softplus(x)),
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Pow": _power,
    "PRelu": lambda x, slope: ops.where(x < 0, ops.multiply(x, slope), x),
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": softplus,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "Where": ops.where,
    "Xor": ops.logical_xor,
}

OPERATORS: dict[str, Operator] = {
    **{name: _plain(function) for name, function in _FUNCTIONS.items()},
    "BitCast": _bit_cast,
    "BitShift": _shift,
    "Cast": _cast,
    "CastLike": lambda step, x, like, saturate=1, round_mode="up": ops.astype(x, like.dtype),
    "Clip": _clip,
    "Elu": lambda step, x, alpha=1.0: ops.elu(x, alpha),
    "Gelu": lambda step, x, approximate="none": ops.gelu(x, approximate),
    "HardSigmoid": lambda step, x, alpha=0.2, beta=0.5: hard_sigmoid(x, alpha, beta),
    "IsInf": _is_infinite,
    "LeakyRelu": lambda step, x, alpha=0.01: ops.leaky_relu(x, alpha),
    "Max": _variadic(ops.maximum),
    "Mean": lambda step, *inputs: reduce(ops.add, aligned(*inputs)) / len(inputs),
    "Min": _variadic(ops.minimum),
    "Mod": _mod,
    "Selu": _selu,
    "Shrink": _shrink,
    "Sum": _variadic(ops.add),
}
