"""Tensors made from shapes and numbers: constants, ranges, triangles and grids."""

from __future__ import annotations

import math

from jitgrad.ir import DType, Ops, UOp, affine, dtypes
from jitgrad.ir.payloads import Index
from jitgrad.ops import nodes
from jitgrad.ops.arguments import (
    ShapeLike,
    as_extent,
    as_float,
    as_index,
    as_shape,
    require_broadcast,
    require_rank,
)
from jitgrad.ops.elementwise import equal, less_equal
from jitgrad.ops.promotion import Operand, as_dtype, common_dtype, convert

__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "linspace", "meshgrid", "ones", "ones_like", "tril",
    "triu", "zeros", "zeros_like",
]  # fmt: skip


def _filled(name: str, shape: ShapeLike, value: Operand, dtype: DType) -> UOp:
    extents, fill = as_shape(name, shape), convert(name, value, dtype)
    require_broadcast(name, "a fill value", fill.shape, extents)
    return nodes.expand(fill, extents)


def full(shape: ShapeLike, fill_value: Operand, dtype: DType | None = None) -> UOp:
    """A tensor of one value. A Python float makes float32 and a Python int makes int64."""
    return _filled("full", shape, fill_value, as_dtype(dtype, common_dtype("full", (fill_value,))))


def zeros(shape: ShapeLike, dtype: DType | None = None) -> UOp:
    """A tensor of zeros, float32 by default."""
    return _filled("zeros", shape, 0, as_dtype(dtype, dtypes.float32))


def ones(shape: ShapeLike, dtype: DType | None = None) -> UOp:
    """A tensor of ones, float32 by default."""
    return _filled("ones", shape, 1, as_dtype(dtype, dtypes.float32))


def empty(shape: ShapeLike, dtype: DType | None = None) -> UOp:
    """A tensor whose values do not matter, float32 by default."""
    return _filled("empty", shape, 0, as_dtype(dtype, dtypes.float32))


def full_like(x: UOp, /, fill_value: Operand, dtype: DType | None = None) -> UOp:
    """A tensor of one value, with the shape and dtype of `x`."""
    return _filled("full_like", x.shape, fill_value, as_dtype(dtype, x.dtype))


def zeros_like(x: UOp, /, dtype: DType | None = None) -> UOp:
    """Zeros with the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: UOp, /, dtype: DType | None = None) -> UOp:
    """Ones with the shape and dtype of `x`."""
    return full_like(x, 1, dtype)


def empty_like(x: UOp, /, dtype: DType | None = None) -> UOp:
    """A tensor whose values do not matter, with the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


def arange(
    start: Index | float, /, stop: Index | float | None = None, step: float = 1, dtype: DType | None = None
) -> UOp:
    """Evenly spaced values from `start` up to but without `stop`; `arange(n)` counts from 0."""
    if stop is None:
        start, stop = 0, start
    if as_float("arange", "step", step) == 0:
        raise ValueError("arange: step cannot be zero")
    default = common_dtype("arange", (start, stop, step, 0))
    result = as_dtype(dtype, default)
    if default.is_float:
        first, last = as_float("arange", "start", start), as_float("arange", "stop", stop)
        if not math.isfinite(steps := (last - first) / step):
            raise ValueError(f"arange: cannot count from {start} to {stop} in steps of {step}")
        return (nodes.iota(max(math.ceil(steps), 0)).cast(dtypes.float64) * float(step) + first).cast(result)
    origin, end, stride = as_index("arange", "start", start), as_index("arange", "stop", stop), int(step)
    count = affine.maximum(affine.ceil_div(end - origin if stride > 0 else origin - end, abs(stride)), 0)
    for value in (origin, origin + stride * (count - 1)) if count else ():
        convert("arange", value, result if result.is_integer else dtypes.int64)  # raises where a value would wrap
    return nodes.progression(origin, stride, count).cast(result)


def linspace(start: float, stop: float, /, num: Index, dtype: DType | None = None, endpoint: bool = True) -> UOp:
    """`num` evenly spaced values from `start` to `stop`, which is the last of them if `endpoint` is set."""
    first, last = as_float("linspace", "start", start), as_float("linspace", "stop", stop)
    count = as_extent("linspace", "num", num)
    intervals = affine.maximum(count - 1 if endpoint else count, 1)
    places = nodes.iota(count)
    values = places.cast(dtypes.float64) * ((last - first) / nodes.extent_value(intervals, dtypes.float64)) + first
    values = places.eq(nodes.extent_value(intervals)).where(last, values)
    result = as_dtype(dtype, dtypes.float32)
    return (values.unary(Ops.FLOOR) if result.is_integer else values).cast(result)


def eye(n_rows: Index, n_cols: Index | None = None, /, k: int = 0, dtype: DType | None = None) -> UOp:
    """A matrix with ones on diagonal `k`, counted upward from the main one, and zeros elsewhere."""
    shape = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    return equal(nodes.diagonals(shape), as_index("eye", "k", k)).cast(as_dtype(dtype, dtypes.float32))


def tril(x: UOp, /, k: int = 0) -> UOp:
    """The matrices in the last two axes, with zeros above diagonal `k`."""
    require_rank("tril", x, 2)
    return less_equal(nodes.diagonals(x.shape), as_index("tril", "k", k)).where(x, 0)


def triu(x: UOp, /, k: int = 0) -> UOp:
    """The matrices in the last two axes, with zeros below diagonal `k`."""
    require_rank("triu", x, 2)
    return less_equal(as_index("triu", "k", k), nodes.diagonals(x.shape)).where(x, 0)


def meshgrid(*arrays: UOp, indexing: str = "xy") -> list[UOp]:
    """Coordinate grids from vectors. With "ij" vector i runs along axis i; "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors = [nodes.flatten(array) for array in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].shape[0] for axis in axes)
    return [nodes.along(vector, shape, axis) for vector, axis in zip(vectors, axes, strict=True)]
