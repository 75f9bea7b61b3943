"""Operators that reduce or accumulate along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from jitgrad import ops
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.shapes import element_count
from jitgrad.onnx.operators.common import axis_of
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Setting, Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axes

Reducer = Callable[[UOp, Sequence[int]], UOp]
"""The axes stay, with extent 1."""

_sum = partial(nodes.reduce, Ops.ADD)


def _real(x: UOp) -> UOp:
    return x if x.dtype.is_float else x.cast(dtypes.float64)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: _sum(ops.abs(x), axes),
    "ReduceL2": lambda x, axes: ops.sqrt(_sum(ops.square(_real(x)), axes)),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: ops.logsumexp(_real(x), axes, keepdims=True),
    "ReduceMax": partial(nodes.reduce, Ops.MAX),
    "ReduceMean": lambda x, axes: nodes.mean(_real(x), axes),
    "ReduceMin": partial(nodes.reduce, Ops.MIN),
    "ReduceProd": partial(nodes.reduce, Ops.MUL),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduction(reducer: Reducer) -> Operator:
    def operator(step: Step, x: UOp, axes: Setting = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> UOp:
        along = as_axes("axes", step.integers(axes) or (() if noop_with_empty_axes else None), len(x.shape))
        result = reducer(nodes.widen(x), along).cast(x.dtype)
        return result if keepdims else nodes.drop_axes(result, along)

    return operator


def _place_of(find: Callable[..., UOp]) -> Operator:
    def operator(step: Step, x: UOp, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> UOp:
        if not select_last_index:
            return find(x, axis, bool(keepdims))
        return ops.subtract(x.shape[axis_of(x, axis)] - 1, find(ops.flip(x, axis), axis, bool(keepdims)))

    return operator


def _running(accumulate: Callable[..., UOp]) -> Operator:
    def operator(step: Step, x: UOp, axis: UOp, exclusive: int = 0, reverse: int = 0) -> UOp:
        along = axis_of(x, step.integer(axis))
        flips = (along,) * reverse
        totals = accumulate(nodes.flip(x, flips), along, x.dtype, bool(exclusive))
        return nodes.flip(nodes.narrow(totals, along, 0, x.shape[along]), flips)

    return operator


def _along_rows(function: Callable[[UOp, int], UOp]) -> Operator:
    """Before version 13, a row runs through all the axes from `axis` on."""

    def operator(step: Step, x: UOp, axis: int | None = None) -> UOp:
        along = axis_of(x, (-1 if step.version >= 13 else 1) if axis is None else axis)
        rows = x if step.version >= 13 else nodes.reshape(x, (*x.shape[:along], element_count(x.shape[along:])))
        return nodes.reshape(function(rows, along), x.shape)

    return operator


def _log_softmax(x: UOp, axis: int) -> UOp:
    """The greatest term of the sum is 1. It is kept apart, so that a probability next to 1 keeps its logarithm."""
    shifted = nodes.widen(x) - ops.detach(nodes.reduce_across(Ops.MAX, nodes.widen(x), (axis,)))
    peaks, others = (_sum(side.where(ops.exp(shifted), 0), (axis,)) for side in (shifted.eq(0), shifted.ne(0)))
    return ops.subtract(shifted, ops.log1p(peaks - 1 + others)).cast(x.dtype)


def _hardmax(x: UOp, axis: int) -> UOp:
    return nodes.hits(ops.argmax(x, axis), x.shape, axis).cast(x.dtype)


def norm(x: UOp, p: float, total: Callable[[UOp], UOp]) -> UOp:
    """The p-norm, given the function that sums its terms."""
    return ops.pow(total(ops.pow(abs(nodes.widen(x)), p)), 1 / p).cast(x.dtype)


def _over_image(reducer: Reducer) -> Operator:
    return lambda step, x: reducer(nodes.widen(x), range(2, len(x.shape))).cast(x.dtype)


def _normalized(step: Step, x: UOp, axis: int = -1, p: int = 2) -> UOp:
    lengths = norm(x, p, lambda terms: _sum(terms, (axis_of(x, axis),)))
    return ops.divide(x, lengths.eq(0).where(1, lengths))


OPERATORS: dict[str, Operator] = {
    **{name: _reduction(reducer) for name, reducer in _REDUCERS.items()},
    "ArgMax": _place_of(ops.argmax),
    "ArgMin": _place_of(ops.argmin),
    "CumProd": _running(ops.cumulative_prod),
    "CumSum": _running(ops.cumulative_sum),
    "GlobalAveragePool": _over_image(nodes.mean),
    "GlobalLpPool": lambda step, x, p=2: norm(x, p, lambda terms: _sum(terms, range(2, len(x.shape)))),
    "GlobalMaxPool": _over_image(_REDUCERS["ReduceMax"]),
    "Hardmax": _along_rows(_hardmax),
    "LogSoftmax": _along_rows(_log_softmax),
    "LpNormalization": _normalized,
    "Softmax": _along_rows(ops.softmax),
}
