"""Operators on integers that stand for `(integer - zero) * scale`. Their products are exact, in int32."""

from __future__ import annotations

from typing import Any

from jitgrad import ops
from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.shapes import element_count
from jitgrad.onnx.operators.common import axis_of, matmul, scalar
from jitgrad.onnx.operators.windows import convolve
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes


def _spread(setting: UOp, x: UOp, axis: int, block_size: int = 0) -> UOp:
    """A scale or zero for all of `x`, for each place along an axis or for each block, shaped to broadcast."""
    if element_count(setting.shape) == 1:
        return scalar(setting)
    along = axis_of(x, axis)
    if block_size:
        return nodes.narrow(ops.repeat(setting, block_size, along), along, 0, x.shape[along])
    return setting if len(setting.shape) > 1 else ops.reshape(setting, (-1,) + (1,) * (len(x.shape) - 1 - along))


def _centred(x: UOp, zero: UOp | None, axis: int, block_size: int = 0) -> UOp:
    wide = x.cast(dtypes.int32)
    return wide if zero is None else ops.subtract(wide, _spread(zero, x, axis, block_size).cast(dtypes.int32))


def _saturated(x: UOp, zero: UOp) -> UOp:
    moved = ops.add(ops.round(nodes.widen(x)), zero)
    return ops.clip(moved, zero.dtype.lowest, zero.dtype.highest).cast(zero.dtype)


def _quantize(
    step: Step,
    x: UOp,
    scale: UOp,
    zero: UOp | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> UOp:
    dtype = precision or (scale.dtype if scale.dtype.is_float else dtypes.float32)
    ratio = ops.divide(x.cast(dtype), _spread(scale, x, axis, block_size).cast(dtype))
    offset = UOp.const(output_dtype or dtypes.uint8, 0) if zero is None else _spread(zero, x, axis, block_size)
    return _saturated(ratio, offset)


def _dequantize(
    step: Step,
    x: UOp,
    scale: UOp,
    zero: UOp | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> UOp:
    values = ops.multiply(_centred(x, zero, axis, block_size), nodes.widen(_spread(scale, x, axis, block_size)))
    return values.cast(output_dtype or scale.dtype)


def _quantize_dynamically(step: Step, x: UOp) -> tuple[UOp, UOp, UOp]:
    low, high = nodes.reduce_all(Ops.MIN, x).minimum(0), nodes.reduce_all(Ops.MAX, x).maximum(0)
    scale = low.eq(high).where(1, (high - low) / dtypes.uint8.highest)
    zero = _saturated(-low / scale, UOp.const(dtypes.uint8, 0))
    return _saturated(x / scale, zero), scale, zero


def _integer_product(step: Step, a: UOp, b: UOp, a_zero: UOp | None = None, b_zero: UOp | None = None) -> UOp:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


def _quantized_product(
    step: Step, a: UOp, a_scale: UOp, a_zero: UOp, b: UOp, b_scale: UOp, b_zero: UOp, scale: UOp, zero: UOp
) -> UOp:
    factor = ops.divide(ops.multiply(_spread(a_scale, a, -2), _spread(b_scale, b, -1)), scalar(scale))
    return _saturated(ops.multiply(_integer_product(step, a, b, a_zero, b_zero), nodes.widen(factor)), scalar(zero))


def _integer_convolution(
    step: Step,
    x: UOp,
    w: UOp,
    x_zero: UOp | None = None,
    w_zero: UOp | None = None,
    bias: UOp | None = None,
    **rest: Any,
) -> UOp:
    return convolve(step, _centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **rest)


def _quantized_convolution(step: Step, *inputs: UOp, **rest: Any) -> UOp:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    totals = _integer_convolution(step, x, w, x_zero, w_zero, *bias, **rest)
    return _saturated(ops.multiply(totals, scalar(x_scale) * _spread(w_scale, totals, 1) / scalar(scale)), scalar(zero))


OPERATORS: dict[str, Operator] = {
    "ConvInteger": _integer_convolution,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _integer_product,
    "QLinearConv": _quantized_convolution,
    "QLinearMatMul": _quantized_product,
    "QuantizeLinear": _quantize,
}
