"""Operators that select by value. How many they select is asked for, and becomes a run-time extent."""

from __future__ import annotations

from collections.abc import Sequence

from jitgrad import ops
from jitgrad.ir import UOp, dtypes
from jitgrad.ir.shapes import element_count
from jitgrad.onnx.extents import at_most, fitted, minimum, same
from jitgrad.onnx.operators.common import axis_of, scalar
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Setting, Step
from jitgrad.ops import nodes
from jitgrad.ops.control import function_of, repeat


def _true_places(step: Step, mask: UOp) -> UOp:
    count = step.length(ops.count_nonzero(mask))
    return nodes.full((0,), 0, dtypes.int64) if count == 0 else nodes.narrow(ops.true_places_first(mask), 0, 0, count)


def _coordinates(places: UOp, x: UOp) -> list[UOp]:
    strides = (element_count(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    return [ops.remainder(ops.floor_divide(places, by), extent) for by, extent in zip(strides, x.shape, strict=True)]


def _nonzero(step: Step, x: UOp) -> UOp:
    places = _true_places(step, x.cast(dtypes.bool))
    return ops.stack(_coordinates(places, x)) if x.shape else nodes.full((0, *places.shape), 0, dtypes.int64)


def _compress(step: Step, x: UOp, condition: UOp, axis: int | None = None) -> UOp:
    x, along = (nodes.flatten(x), 0) if axis is None else (x, axis_of(x, axis))
    within = nodes.narrow(condition, 0, 0, minimum(condition.shape[0], x.shape[along]))
    return nodes.take(x, _true_places(step, within), along)


def _top(step: Step, x: UOp, k: Setting, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[UOp, UOp]:
    along, (count,) = axis_of(x, axis), step.indices(k)
    if not (at_most(0, count) and at_most(count, x.shape[along])):
        raise ValueError(f"cannot take {count} values from an axis of extent {x.shape[along]}")
    if isinstance(count, int) and isinstance(x.shape[along], int):
        places = ops.places_of_top(x, count, along, bool(largest))
    else:
        places = nodes.narrow(ops.argsort(x, along, descending=bool(largest)), along, 0, count)
    return ops.take_along_axis(x, places, along), places


def _unique(step: Step, x: UOp, axis: int | None = None, sorted: int = 1) -> tuple[UOp, ...]:
    x, along = (nodes.flatten(x), 0) if axis is None else (x, axis_of(x, axis))
    length = x.shape[along]
    rows = nodes.reshape(ops.moveaxis(x, along, 0), (length, element_count(x.shape[:along] + x.shape[along + 1 :])))
    order = nodes.iota(length)
    for column in reversed(ops.unstack(rows, 1)):
        order = ops.take(order, ops.argsort(ops.take(column, order)))
    earlier = nodes.take(order, (nodes.iota(length) - 1).maximum(0), 0)
    is_first = ops.any(ops.take(rows, order, 0).ne(ops.take(rows, earlier, 0)), 1) | nodes.iota(length).eq(0)
    starts = _true_places(step, is_first)
    firsts, counts = ops.take(order, starts), ops.diff(starts, append=length)
    inverse = ops.scatter(order, order, ops.cumulative_sum(is_first) - 1)
    if not sorted:
        arrival = ops.argsort(firsts)
        firsts, counts, inverse = (
            ops.take(firsts, arrival),
            ops.take(counts, arrival),
            ops.take(ops.argsort(arrival), inverse),
        )
    return ops.take(x, firsts, along), firsts, inverse, counts


def _suppress(
    step: Step,
    boxes: UOp,
    scores: UOp,
    most: UOp | None = None,
    overlap: UOp | None = None,
    least: UOp | None = None,
    center_point_box: int = 0,
) -> UOp:
    """All classes go together. Each pass keeps the best box that is left in each, and drops those that it overlaps."""
    if most is None or same(element_count(scores.shape), 0):
        return nodes.full((0, 3), 0, dtypes.int64)
    first, second = ops.split(nodes.insert_axis(fitted(boxes, (scores.shape[0], scores.shape[2], 4)), 1), 2, -1)
    first, second = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    corners = [nodes.expand(each, (*scores.shape, 2)) for each in (first.minimum(second), first.maximum(second))]

    def advance(params: Sequence[UOp]) -> list[UOp]:
        left, ranks, count, values, low, high, threshold, _ = params
        best = ops.argmax(left.where(values.maximum(-ops.finfo(values).max), values.dtype.lowest), 2, keepdims=True)
        own_low, own_high = (ops.take_along_axis(each, ops.expand_dims(best, -1), 2) for each in (low, high))
        shared = ops.prod((ops.minimum(high, own_high) - ops.maximum(low, own_low)).maximum(0), -1)
        union = ops.add(ops.prod(high - low, -1), ops.prod(own_high - own_low, -1)) - shared
        is_best = nodes.hits(best, values.shape, 2)
        return [left & ~(is_best | (shared / union > threshold)), (left & is_best).where(count, ranks), count + 1]

    left = nodes.full(scores.shape, True, dtypes.bool) if least is None else scores > scalar(least)
    settings = UOp.const(scores.dtype, 0) if overlap is None else scalar(overlap), scalar(most)
    sources = [
        left,
        nodes.full(scores.shape, -1, dtypes.int64),
        UOp.const(dtypes.int64, 0),
        scores,
        *corners,
        *settings,
    ]
    goes_on = function_of(lambda params: [ops.any(params[0]) & (params[2] < params[-1])], sources)
    ranks = repeat(goes_on, function_of(advance, sources), [*map(ops.detach, sources)])[1]
    places = _true_places(step, ranks >= 0)
    order = ops.argsort(places - ops.remainder(places, scores.shape[2]) + ops.take(ranks, places))
    return ops.stack(_coordinates(ops.take(places, order), scores), 1)


OPERATORS: dict[str, Operator] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "NonZero": _nonzero,
    "TopK": _top,
    "Unique": _unique,
}
