"""Fourier transforms, as products with matrices. A complex tensor is a pair of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from jitgrad import ops
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.payloads import Index, Span
from jitgrad.onnx.extents import minimum
from jitgrad.onnx.operators.common import axis_of, item, scalar
from jitgrad.onnx.operators.windows import Sliding
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Setting, Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_int
from jitgrad.ops.neural.windows import windows

Complex: TypeAlias = tuple[UOp, UOp]

_LONGEST_DIRECT = 512  # the two float32 matrices of a longer transform would not fit a core's cache


def _turns(rows: int, columns: int, period: int, dtype: DType) -> Complex:
    """`exp(-2 pi i row column / period)`."""
    products = nodes.positions((rows, columns), 0) * nodes.positions((rows, columns), 1) % period
    angles = products.cast(dtypes.float64) * (-2 * math.pi / period)
    return ops.cos(angles).cast(dtype), ops.sin(angles).cast(dtype)


def _transform(x: Complex, count: int) -> Complex:
    """The first frequencies of the last axis. A long one is done as a matrix: by columns, and then by rows."""
    *batch, extent = x[0].shape
    length = as_int("DFT", "the length", extent)
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _LONGEST_DIRECT or rows == 1:
        return _times(ops.matmul, x, _turns(length, count, length, x[0].dtype))
    columns = length // rows
    x = _each(lambda part: ops.matrix_transpose(nodes.reshape(part, (*batch, rows, columns))), x)
    x = _times(ops.multiply, _transform(x, rows), _turns(columns, rows, length, x[0].dtype))
    x = _transform(_each(ops.matrix_transpose, x), columns)
    return _each(lambda part: nodes.narrow(ops.flatten(ops.matrix_transpose(part), -2), len(batch), 0, count), x)


def _each(function: Callable[[UOp], UOp], x: Complex) -> Complex:
    return function(x[0]), function(x[1])


def _times(product: Callable[[UOp, UOp], UOp], a: Complex, b: Complex) -> Complex:
    if a[1] is nodes.full(a[1].shape, 0, a[1].dtype):
        return product(a[0], b[0]), product(a[0], b[1])
    return product(a[0], b[0]) - product(a[1], b[1]), product(a[0], b[1]) + product(a[1], b[0])


def _parts(x: UOp, axis: int, length: Index) -> Complex:
    """A signal with this axis last, and cut or padded to a length."""
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis of shape {x.shape} must hold a real part, and perhaps an imaginary one")
    x = nodes.narrow(nodes.widen(x), axis, 0, minimum(x.shape[axis], length))
    x = ops.moveaxis(nodes.pad(x, {axis: Span(0, 1, length)}), axis, -2)
    return item(x, 0, -1), item(x, 1, -1) if x.shape[-1] == 2 else nodes.full(x.shape[:-1], 0, x.dtype)


def _dft(
    step: Step, x: UOp, dft_length: UOp | None = None, axis: Setting | None = None, inverse: int = 0, onesided: int = 0
) -> UOp:
    along = axis_of(x, (-2 if step.version >= 20 else 1) if axis is None else step.integer(axis))
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    length = as_int("DFT", "the length", usual) if dft_length is None else step.integer(dft_length)
    parts: tuple[UOp, ...] = _parts(x, along, length)
    if not inverse:
        parts = _transform((parts[0], parts[1]), length // 2 + 1 if onesided else length)
    else:  # the forward transform, with the parts swapped
        places = nodes.iota(length)
        # Of half a spectrum, each frequency also stands for its mirror image.
        shares = (places.eq(0) | (places * 2).eq(length)).where(1.0, (places * 2 < length).where(2.0, 0.0))
        real, imaginary = (ops.multiply(part, shares if onesided else 1) / length for part in parts)
        parts = _transform((imaginary, real), length)[::-1][: 2 - onesided]
    return ops.moveaxis(ops.stack(parts, -1), -2, along).cast(x.dtype)


def _stft(
    step: Step, x: UOp, frame_step: UOp, window: UOp | None = None, frame_length: UOp | None = None, onesided: int = 1
) -> UOp:
    x = x if len(x.shape) == 3 else ops.expand_dims(x, -1)
    length = step.integer(frame_length) if frame_length else window.shape[0] if window else x.shape[1]
    signal = ops.swapaxes(x, 1, 2)
    slides, _, counts = Sliding((length,), (step.integer(frame_step),)).over(signal)
    frames = windows(signal, slides, counts)
    frames = frames if window is None else ops.multiply(frames, window)
    return _dft(step, ops.moveaxis(frames, 1, -1), None, 2, 0, onesided)


def _mel_weights(step: Step, *inputs: UOp, output_datatype: DType = dtypes.float32) -> UOp:
    """Triangles, whose corners are evenly spaced on the mel scale and rounded down to frequencies of the transform."""
    bands, length = map(step.integer, inputs[:2])
    rate, lowest, highest = (scalar(each).cast(dtypes.float64) for each in inputs[2:])
    low, high = (ops.log10(hertz / 700 + 1) for hertz in (lowest, highest))
    mels = nodes.iota(bands + 2).cast(dtypes.float64) * ((high - low) / (bands + 2)) + low
    corners, shape = ops.floor((ops.pow(10, mels) - 1) * 700 * (length + 1) / rate), (length // 2 + 1, bands)
    left, peak, right = (nodes.expand(nodes.narrow(corners, 0, start, bands), shape) for start in range(3))
    places = nodes.positions(shape, 0).cast(dtypes.float64)
    slopes = (places < peak).where((places - left) / (peak - left), (right - places) / (right - peak))
    return places.eq(peak).where(1, slopes.maximum(0)).cast(output_datatype)


OPERATORS: dict[str, Operator] = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}
