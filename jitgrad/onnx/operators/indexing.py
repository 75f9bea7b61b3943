"""Operators that read and write at the places that a tensor gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from jitgrad import ops
from jitgrad.ir import UOp, dtypes
from jitgrad.ir.payloads import Shape
from jitgrad.onnx.extents import at_most, fitted
from jitgrad.onnx.operators.common import axis_of, chosen, item
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axis, as_int, require_shape
from jitgrad.ops.indexing import checked_index


def _gather(step: Step, x: UOp, indices: UOp, axis: int = 0) -> UOp:
    along, known = axis_of(x, axis), step.known(indices)
    extent = x.shape[along]
    if known is not None and known.size == 1 and indices.dtype.is_integer:
        place = known.item() if at_most(0, known.item()) else known.item() + extent
        if not (at_most(0, place) and at_most(place + 1, extent)):
            raise IndexError(f"the index {known.item()} is out of range for an axis of extent {extent}")
        return nodes.reshape(nodes.narrow(x, along, place, 1), x.shape[:along] + indices.shape + x.shape[along + 1 :])
    return nodes.take(x, checked_index(step.node.label, indices, extent), along)


def _element_places(step: Step, x: UOp, indices: UOp, axis: int) -> list[UOp]:
    along = axis_of(x, axis)
    others = ((own, extent) for n, (own, extent) in enumerate(zip(indices.shape, x.shape, strict=False)) if n != along)
    if len(indices.shape) != len(x.shape) or not all(at_most(*pair) for pair in others):
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {x.shape} apart from axis {axis}")
    chosen_places = checked_index(step.node.label, indices, x.shape[along])
    return [chosen_places if n == along else nodes.positions(indices.shape, n) for n in range(len(x.shape))]


def _tuple_places(step: Step, x: UOp, indices: UOp, batch: int) -> tuple[Shape, list[UOp]]:
    """The shape that tuples of indices select after some shared axes, and its places along each axis of `x`."""
    width = as_int("indices", "the last extent", indices.shape[-1])
    shared = zip(indices.shape[:batch], x.shape, strict=False)
    if batch + width > len(x.shape) or not 0 <= batch < len(indices.shape) or not all(at_most(*x) for x in shared):
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {x.shape}")
    shape = indices.shape[:-1] + x.shape[batch + width :]
    picked = (checked_index(step.node.label, item(indices, n, -1), x.shape[batch + n]) for n in range(width))
    return shape, [
        *(nodes.positions(shape, axis) for axis in range(batch)),
        *(nodes.along(places, shape, 0) for places in picked),
        *(nodes.positions(shape, axis) for axis in range(len(indices.shape) - 1, len(shape))),
    ]


def _combining(combine: Callable[[UOp, UOp], UOp], x: UOp, updates: UOp, places: Sequence[UOp]) -> UOp:
    """The updates are sorted by place, and a scan that doubles its reach leaves each place's total in its last."""
    flat = UOp.const(dtypes.int64, 0)
    for extent, index in zip(x.shape, places, strict=True):
        flat = flat * nodes.extent_value(extent) + index
    order = ops.argsort(flat := nodes.flatten(flat))
    flat, totals = ops.take(flat, order), ops.take(nodes.flatten(updates), order)
    count, reach = flat.shape[0], 1
    while at_most(reach + 1, count):
        earlier = (nodes.iota(count) - reach).maximum(0)
        joins = (nodes.iota(count) >= reach) & nodes.take(flat, earlier, 0).eq(flat)
        totals, reach = joins.where(combine(nodes.take(totals, earlier, 0), totals), totals), 2 * reach
    old = nodes.flatten(x)
    return nodes.reshape(nodes.scatter(old, combine(nodes.take(old, flat, 0), totals), [flat]), x.shape)


def _averaging(x: UOp, updates: UOp, places: Sequence[UOp]) -> UOp:
    wide = dtypes.float64 if x.dtype.is_float else dtypes.uint64 if x.dtype.kind == "uint" else dtypes.int64
    counts = nodes.scatter_add(nodes.full(x.shape, 1, wide), nodes.full(updates.shape, 1, wide), places)
    totals = nodes.scatter_add(x.cast(wide), updates.cast(wide), places)
    return (totals / counts if wide.is_float else totals // counts).cast(x.dtype)


_WRITES: dict[str, Callable[[UOp, UOp, Sequence[UOp]], UOp]] = {
    "none": nodes.scatter,
    "add": nodes.scatter_add,
    "mul": partial(_combining, ops.multiply),
    "max": partial(_combining, ops.maximum),
    "min": partial(_combining, ops.minimum),
    "mean": _averaging,
}


def _written(x: UOp, updates: UOp, shape: Shape, places: Sequence[UOp], reduction: str) -> UOp:
    updates = fitted(updates, shape).cast(x.dtype)
    require_shape("scatter", "updates", updates, shape)
    return x if 0 in shape else chosen("reduction", reduction, _WRITES)(x, updates, places)


def _scatter_elements(step: Step, x: UOp, indices: UOp, updates: UOp, axis: int = 0, reduction: str = "none") -> UOp:
    return _written(x, updates, indices.shape, _element_places(step, x, indices, axis), reduction)


def _scatter_tuples(step: Step, x: UOp, indices: UOp, updates: UOp, reduction: str = "none") -> UOp:
    return _written(x, updates, *_tuple_places(step, x, indices, 0), reduction)


def _tensor_scatter(
    step: Step, cache: UOp, update: UOp, starts: UOp | None = None, axis: int = -2, mode: str = "linear"
) -> UOp:
    along = axis_of(cache, axis)
    places = nodes.positions(update.shape, along)
    if starts is not None:
        places = ops.add(places, ops.reshape(fitted(starts, update.shape[:1]), (-1,) + (1,) * (len(update.shape) - 1)))
    if chosen("mode", mode, {"linear": False, "circular": True}):
        places = ops.remainder(places, cache.shape[along])
    return _scatter_elements(step, cache, places, update, along)


def _one_hot(step: Step, indices: UOp, depth: UOp, values: UOp, axis: int = -1) -> UOp:
    along, count = as_axis("axis", axis, len(indices.shape) + 1), step.length(ops.maximum(depth, 0))
    places = indices.cast(dtypes.int64)
    places = (places < 0).where(places + nodes.extent_value(count), places)
    hits = nodes.hits(places, (*indices.shape[:along], count, *indices.shape[along:]), along)
    return ops.where(hits, item(values, 1), item(values, 0))


def reversed_prefixes(x: UOp, lengths: UOp, batch_axis: int, time_axis: int) -> UOp:
    """`x` with the first `lengths` steps of each sample in reverse."""
    lengths = ops.clip(fitted(lengths, (x.shape[batch_axis],)).cast(dtypes.int64), 0, x.shape[time_axis])
    require_shape("sequence_lens", "it", lengths, (x.shape[batch_axis],))
    times, ends = nodes.positions(x.shape, time_axis), nodes.along(lengths, x.shape, batch_axis)
    sources = (times < ends).where(ends - 1 - times, times)
    return nodes.gather(x, [sources if n == time_axis else nodes.positions(x.shape, n) for n in range(len(x.shape))])


OPERATORS: dict[str, Operator] = {
    "Gather": _gather,
    "GatherElements": lambda step, x, indices, axis=0: nodes.gather(x, _element_places(step, x, indices, axis)),
    "GatherND": lambda step, x, indices, batch_dims=0: nodes.gather(x, _tuple_places(step, x, indices, batch_dims)[1]),
    "OneHot": _one_hot,
    "ReverseSequence": lambda step, x, lengths, batch_axis=1, time_axis=0: reversed_prefixes(
        x, lengths, axis_of(x, batch_axis), axis_of(x, time_axis)
    ),
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_tuples,
    "TensorScatter": _tensor_scatter,
}
