"""Operators for products and normalization."""

from __future__ import annotations

from jitgrad import ops
from jitgrad.ir import UOp, dtypes
from jitgrad.onnx.operators.common import add, axis_of, matmul, multiply
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_int
from jitgrad.ops.neural.windows import Slide, windows


def _gemm(
    step: Step,
    a: UOp,
    b: UOp,
    c: UOp | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> UOp:
    def scaled(x: UOp, factor: float) -> UOp:
        return x if factor == 1 else ops.multiply(x if x.dtype.is_float else x.cast(dtypes.float64), factor)

    left = ops.matrix_transpose(a) if transA and len(a.shape) > 1 else a
    result = scaled(matmul(nodes.widen(left), nodes.widen(ops.matrix_transpose(b) if transB else b)), alpha)
    return (result if c is None or beta == 0 else add(result, scaled(nodes.widen(c), beta))).cast(a.dtype)


def _layer_norm(
    step: Step, x: UOp, scale: UOp, bias: UOp | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[UOp, UOp, UOp]:
    axes = range(axis_of(x, axis), len(x.shape))
    shape = x.shape[axes[0] :]
    if all(each is None or each.shape == shape for each in (scale, bias)):
        result = ops.layer_norm(x, shape, scale, bias, epsilon)
    else:
        result = multiply(ops.layer_norm(x, shape, eps=epsilon), scale)
        result = result if bias is None else add(result, bias)
    statistics = nodes.mean(nodes.widen(x), axes), ops.rsqrt(nodes.variance(nodes.widen(x), axes) + epsilon)
    return result, statistics[0].cast(dtypes.float32), statistics[1].cast(dtypes.float32)


def _rms_norm(step: Step, x: UOp, scale: UOp, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> UOp:
    return multiply(ops.rms_norm(x, x.shape[axis_of(x, axis) :], eps=epsilon).cast(scale.dtype), scale)


def _batch_norm(
    step: Step,
    x: UOp,
    scale: UOp,
    bias: UOp,
    mean: UOp,
    variance: UOp,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[UOp, ...]:
    """The running statistics are no parameters, and get no gradient. Unless `spatial`, each place has its own."""
    values = nodes.insert_axis(x, 1) if len(x.shape) == 1 else x if spatial else ops.flatten(x, 1)
    scale, bias, mean, variance = map(nodes.flatten, (scale, bias, ops.detach(mean), ops.detach(variance)))
    training = bool(training_mode or step.outputs > 1)
    result = nodes.reshape(ops.batch_norm(values, mean, variance, scale, bias, training, epsilon), x.shape)
    axes = (0, *range(2, len(values.shape)))
    current = [nodes.flatten(statistic(nodes.widen(values), axes)) for statistic in (nodes.mean, nodes.variance)]
    pairs = zip((mean, variance), current, strict=True)
    running = (ops.add(old * momentum, new * (1 - momentum)).cast(old.dtype) for old, new in pairs)
    return result, *running, *(each.cast(x.dtype) for each in current)


def _group_norm(
    step: Step, x: UOp, scale: UOp, bias: UOp, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> UOp:
    """Before version 21, there was a scale and a bias for each group."""
    scale, bias = (ops.repeat(each, x.shape[1] // each.shape[0]) for each in (scale, bias))
    return ops.group_norm(x, num_groups, scale, bias, epsilon)


def _instance_norm(step: Step, x: UOp, scale: UOp, bias: UOp, epsilon: float = 1e-5) -> UOp:
    return ops.group_norm(x, as_int("scale", "its length", scale.shape[0]), scale, bias, epsilon)


def _local_response_norm(
    step: Step, x: UOp, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> UOp:
    squares = ops.moveaxis(ops.square(nodes.widen(x)), 1, -1)
    near = windows(squares, [Slide(size, 1, 1, (size - 1) // 2)], x.shape[1:2])
    totals = ops.moveaxis(ops.sum(near, -1), -1, 1)
    return (nodes.widen(x) * ops.pow(totals * (alpha / size) + bias, -beta)).cast(x.dtype)


def _determinant(step: Step, x: UOp) -> UOp:
    """Gaussian elimination, with the largest pivot of each column."""
    size = as_int("Det", "the size of the matrix", x.shape[-1])
    if x.shape[-2] != size:
        raise ValueError(f"the matrices of shape {x.shape} are not square")
    rest, result = nodes.widen(x), nodes.full((*x.shape[:-2], 1, 1), 1, nodes.widen(x).dtype)
    for _ in range(size):
        place = ops.argmax(abs(ops.getitem(rest, (..., slice(1)))), -2, keepdims=True)
        row, top = ops.take_along_axis(rest, place, -2), ops.getitem(rest, (..., slice(1), slice(None)))
        swapped = ops.where(ops.equal(nodes.positions(rest.shape, len(x.shape) - 2), place), top, rest)
        pivot = ops.getitem(row, (..., slice(1)))
        factors = ops.divide(ops.getitem(swapped, (..., slice(1))), pivot.eq(0).where(1, pivot))
        rest = ops.getitem(swapped - ops.multiply(factors, row), (..., slice(1, None), slice(1, None)))
        result = result * place.eq(0).where(pivot, -pivot)
    return nodes.reshape(result, x.shape[:-2]).cast(x.dtype)


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch_norm,
    "Det": _determinant,
    "Einsum": lambda step, *inputs, equation: ops.einsum(equation.replace(" ", ""), *inputs).cast(inputs[0].dtype),
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _local_response_norm,
    "MatMul": lambda step, a, b: matmul(a, b),
    "RMSNormalization": _rms_norm,
}
