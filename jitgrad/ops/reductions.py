"""Reductions and cumulative sums. `axis` is one axis, several, or None for all; `keepdims` leaves them as extent 1."""

from __future__ import annotations

from collections.abc import Sequence

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.payloads import Span, identity
from jitgrad.ops import nodes
from jitgrad.ops.arguments import Axes, as_axes, as_axis, as_float
from jitgrad.ops.elementwise import exp, isfinite, log, sqrt
from jitgrad.ops.promotion import as_dtype, as_floating, floating

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum", "logsumexp", "max", "mean",
    "min", "prod", "std", "sum", "var",
]  # fmt: skip

_ACCUMULATORS = {"bool": dtypes.int64, "int": dtypes.int64, "uint": dtypes.uint64}


def _finished(reduced: UOp, axes: Sequence[int], keepdims: bool) -> UOp:
    return reduced if keepdims else nodes.drop_axes(reduced, axes)


def _reduced(name: str, op: Ops, x: UOp, axis: Axes, keepdims: bool) -> UOp:
    axes = as_axes(name, axis, len(x.shape))
    if op in (Ops.MAX, Ops.MIN):
        _require_elements(name, x, axes)
    return _finished(nodes.reduce(op, x, axes), axes, keepdims)


def _require_elements(name: str, x: UOp, axes: Sequence[int]) -> None:
    if nodes.count(x.shape, axes) == 0:
        raise ValueError(f"{name}: an empty axis of shape {x.shape} has no extreme value")


def _accumulated(x: UOp, dtype: DType | None) -> UOp:
    return x.cast(as_dtype(dtype, _ACCUMULATORS.get(x.dtype.kind, x.dtype)))


def sum(x: UOp, /, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> UOp:
    """The sum. Integers and bools are summed in 64 bits unless `dtype` says otherwise."""
    return _reduced("sum", Ops.ADD, _accumulated(x, dtype), axis, keepdims)


def prod(x: UOp, /, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> UOp:
    """The product. Integers and bools are multiplied in 64 bits unless `dtype` says otherwise."""
    return _reduced("prod", Ops.MUL, _accumulated(x, dtype), axis, keepdims)


def max(x: UOp, /, axis: Axes = None, keepdims: bool = False) -> UOp:
    """The greatest value, or NaN if there is one. Equal maxima share the gradient."""
    return _reduced("max", Ops.MAX, x, axis, keepdims)


def min(x: UOp, /, axis: Axes = None, keepdims: bool = False) -> UOp:
    """The least value, or NaN if there is one. Equal minima share the gradient."""
    return _reduced("min", Ops.MIN, x, axis, keepdims)


def any(x: UOp, /, axis: Axes = None, keepdims: bool = False) -> UOp:
    """Whether some value is true or nonzero."""
    return _reduced("any", Ops.OR, x.cast(dtypes.bool), axis, keepdims)


def all(x: UOp, /, axis: Axes = None, keepdims: bool = False) -> UOp:
    """Whether every value is true or nonzero."""
    return _reduced("all", Ops.AND, x.cast(dtypes.bool), axis, keepdims)


def count_nonzero(x: UOp, /, axis: Axes = None, keepdims: bool = False) -> UOp:
    """How many values are true or nonzero, as int64."""
    return _reduced("count_nonzero", Ops.ADD, x.cast(dtypes.bool).cast(dtypes.int64), axis, keepdims)


def mean(x: UOp, /, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> UOp:
    """The arithmetic mean. Integers and bools give float32 unless `dtype` names another float."""
    axes = as_axes("mean", axis, len(x.shape))
    result = as_dtype(dtype, floating(x.dtype))
    if not result.is_float:
        raise TypeError(f"mean: dtype must be a float dtype, not {result}")
    return _finished(nodes.mean(nodes.widen(x.cast(result)), axes), axes, keepdims).cast(result)


def _variance(name: str, x: UOp, axis: Axes, correction: float, keepdims: bool) -> UOp:
    axes = as_axes(name, axis, len(x.shape))
    variance = nodes.variance(nodes.widen(as_floating(x)), axes, as_float(name, "correction", correction))
    return _finished(variance, axes, keepdims)


def var(x: UOp, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> UOp:
    """The variance: the squared distances from the mean, summed and divided by `n - correction`."""
    return _variance("var", x, axis, correction, keepdims).cast(floating(x.dtype))


def std(x: UOp, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> UOp:
    """The standard deviation: the square root of `var`. Where it is zero, so is its gradient."""
    variance = _variance("std", x, axis, correction, keepdims)
    flat = variance.eq(0)
    return flat.where(0, sqrt(flat.where(1, variance))).cast(floating(x.dtype))


def logsumexp(x: UOp, /, axis: Axes = None, keepdims: bool = False) -> UOp:
    """`log(sum(exp(x)))`, without overflow on the way."""
    axes = as_axes("logsumexp", axis, len(x.shape))
    values = nodes.widen(as_floating(x))
    peak = nodes.detach(nodes.reduce(Ops.MAX, values, axes))
    shift = isfinite(peak).where(peak, 0)
    total = nodes.reduce(Ops.ADD, exp(values - nodes.expand(shift, x.shape)), axes)
    return _finished(log(total) + shift, axes, keepdims).cast(floating(x.dtype))


def _place_of_greatest(name: str, x: UOp, axis: int | None, keepdims: bool) -> UOp:
    values = x.cast(dtypes.uint8) if x.dtype is dtypes.bool else x
    if axis is None:
        _require_elements(name, x, range(len(x.shape)))
        return nodes.reshape(nodes.argmax(nodes.flatten(values), 0), (1,) * len(x.shape) if keepdims else ())
    along = as_axis(name, axis, len(x.shape))
    _require_elements(name, x, (along,))
    return _finished(nodes.argmax(values, along), (along,), keepdims)


def argmax(x: UOp, /, axis: int | None = None, keepdims: bool = False) -> UOp:
    """The place of the first NaN, or else of the first maximum: along an axis, or in row-major order."""
    return _place_of_greatest("argmax", x, axis, keepdims)


def argmin(x: UOp, /, axis: int | None = None, keepdims: bool = False) -> UOp:
    """The place of the first NaN, or else of the first minimum: along an axis, or in row-major order."""
    return _place_of_greatest("argmin", -x if x.dtype.is_float else ~x, axis, keepdims)


def _running(name: str, op: Ops, x: UOp, axis: int | None, include_initial: bool) -> UOp:
    if axis is None and len(x.shape) > 1:
        raise ValueError(f"{name}: needs an axis for a tensor of shape {x.shape}")
    x = x if x.shape else nodes.flatten(x)
    along = as_axis(name, 0 if axis is None else axis, len(x.shape))
    running = nodes.cumulative(op, x, along)
    if not include_initial:
        return running
    return nodes.pad(running, {along: Span(1, 1, x.shape[along] + 1)}, UOp.const(x.dtype, identity(op, x.dtype)))


def cumulative_sum(
    x: UOp, /, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> UOp:
    """The running sum along an axis, which a vector need not name. `include_initial` puts a zero first."""
    return _running("cumulative_sum", Ops.ADD, _accumulated(x, dtype), axis, include_initial)


def cumulative_prod(
    x: UOp, /, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> UOp:
    """The running product along an axis, which a vector need not name. `include_initial` puts a one first."""
    return _running("cumulative_prod", Ops.MUL, _accumulated(x, dtype), axis, include_initial)
