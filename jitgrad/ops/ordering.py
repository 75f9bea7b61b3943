"""Sorting and searching. Values become unsigned keys of the same order, and results are gathered by place."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp, affine, dtypes
from jitgrad.ir.payloads import Composite, Index, Span
from jitgrad.ir.shapes import element_count
from jitgrad.ops import merging, nodes
from jitgrad.ops.arguments import as_axis, as_int, require_shape
from jitgrad.ops.gathering import take, take_along_axis
from jitgrad.ops.manipulation import moveaxis
from jitgrad.ops.promotion import Operand, promote

__all__ = ["argsort", "places_of_top", "searchsorted", "sort", "true_places_first"]

_PLACE_BITS = 32
_LONGEST_COUNTED = 320
"""Up to this length, comparing all pairs of a row is faster than merging."""
_FEW_COMPARISONS = 1 << 20
"""So many take under 0.1 ms, which is not worth compiling a merge for."""


def _keys(x: UOp, descending: bool = False, nan_first: bool = False) -> UOp:
    """uint32 or uint64 that ascend in the order asked for. The two zeros are equal, and so are all NaNs."""
    unsigned, signed = (dtypes.uint64, dtypes.int64) if x.dtype.bits == 64 else (dtypes.uint32, dtypes.int32)
    x, sign = nodes.widen(nodes.detach(x)), 1 << (unsigned.bits - 1)
    if x.dtype.is_float:
        keys = (x < 0).where(~x.bitcast(unsigned), x.bitcast(unsigned) | sign)
        return x.ne(x).where(0 if nan_first else unsigned.highest, ~keys if descending else keys)
    keys = x.cast(signed).bitcast(unsigned) ^ sign if x.dtype.kind == "int" else x.cast(unsigned)
    return ~keys if descending else keys


def _lengthened(keys: UOp, length: Index) -> UOp:
    return nodes.pad(keys, {1: Span(0, 1, length)}, UOp.const(keys.dtype, keys.dtype.highest))


def _pick(matrix: UOp, places: UOp) -> UOp:
    return nodes.gather(matrix, (nodes.positions(places.shape, 0), places))


def _order(keys: UOp) -> UOp:
    """The stable order of each row of a matrix. A key and its place make one uint64, so wide keys take two rounds."""
    if keys.dtype is dtypes.uint64:
        by_low = _order(keys.cast(dtypes.uint32))
        return _pick(by_low, _order(_pick((keys >> 32).cast(dtypes.uint32), by_low)))
    rows, length = keys.shape
    counts = affine.upper(length) <= _LONGEST_COUNTED or affine.upper(rows * length * length) <= _FEW_COMPARISONS
    keys = keys if counts else _lengthened(keys, merging.padded_length(length))
    packed = keys.cast(dtypes.uint64) << _PLACE_BITS | nodes.positions(keys.shape, 1).cast(dtypes.uint64)
    ordered = merging.sorted_by_counting(nodes.stored(packed)) if counts else merging.sorted_by_merging(packed)
    return nodes.narrow(ordered, 1, 0, length).cast(dtypes.uint32).cast(dtypes.int64)


def _order_of_least(keys: UOp, count: Index) -> UOp:
    """The start of `_order`. The least keys lie in the blocks with the least minima, and only those are sorted."""
    rows, length = keys.shape
    # Blocks of about this size make the two sorts equally long.
    size = 1 << round(math.log2(length / count) / 2) if isinstance(length, int) and isinstance(count, int) else 1
    if size < 4:
        return nodes.narrow(_order(keys), 1, 0, count)
    blocks = affine.ceil_div(length, size)
    keys = _lengthened(keys, blocks * size)
    minima = nodes.drop_axes(nodes.reduce(Ops.MIN, nodes.reshape(keys, (rows, blocks, size)), (2,)), (2,))
    best = _least_of_fewer(minima, count)
    best = nodes.stored(_pick(best, _order(best.cast(dtypes.uint32))))  # as they lie, so that ties keep their order
    places = nodes.along(best, (rows, count, size), 0) * size + nodes.positions((rows, count, size), 2)
    candidates, places = (nodes.reshape(each, (rows, count * size)) for each in (_pick(keys, places), places))
    return _pick(places, _least_of_fewer(candidates, count))


def _least_of_fewer(keys: UOp, count: Index) -> UOp:
    """A second round of blocks pays where it spares a merge or many comparisons, and leaves none to merge."""
    rows, length = map(affine.upper, keys.shape)
    is_long = length > _LONGEST_COUNTED or rows * length * length > 4 * _FEW_COMPARISONS
    if is_long and length <= _LONGEST_COUNTED**2 // (2 * affine.upper(count)):
        return _order_of_least(keys, count)
    return nodes.narrow(_order(keys), 1, 0, count)


@dataclass(frozen=True)
class Order(Composite):
    """The places of the least keys along the last axis, in stable order: as many as the shape has room for."""

    def decompose(self, *sources: UOp) -> UOp:
        (keys,) = sources
        matrix = nodes.reshape(keys, (element_count(keys.shape[:-1]), keys.shape[-1]))
        return nodes.reshape(_order_of_least(matrix, self.shape[-1]), self.shape)


def _places(name: str, keys: UOp, axis: int, count: Index | None = None) -> UOp:
    along = as_axis(name, axis, len(keys.shape))
    if affine.lower(keys.shape[along]) > 1 << _PLACE_BITS:
        raise ValueError(f"{name}: an axis can have at most 2**{_PLACE_BITS} elements, not {keys.shape[along]}")
    keys = moveaxis(keys, along, -1)
    shape = (*keys.shape[:-1], keys.shape[-1] if count is None else count)
    if 0 in shape or keys.shape[-1] == 1:
        return moveaxis(nodes.full(shape, 0, dtypes.int64), -1, along)
    return moveaxis(UOp(Ops.COMPOSITE, dtypes.int64, (keys,), Order(shape)), -1, along)


def argsort(x: UOp, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> UOp:
    """The places that sort `x` along an axis. NaN comes last, and equal values always keep their order."""
    return _places("argsort", _keys(x, descending), axis)


def sort(x: UOp, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> UOp:
    """`x` sorted along an axis. NaN comes last, and equal values always keep their order."""
    order = _places("sort", _keys(x, descending), axis)
    along = as_axis("sort", axis, len(x.shape))
    bounded = order.maximum(0).minimum(nodes.extent_value(x.shape[along] - 1))  # which spares it a check
    return take_along_axis(x, bounded, along)


def places_of_top(x: UOp, k: int, axis: int, largest: bool) -> UOp:
    """Where the `k` largest or smallest values along an axis are, from the most extreme on. NaN is the largest."""
    extent = x.shape[as_axis("topk", axis, len(x.shape))]
    if not 0 <= as_int("topk", "k", k) <= affine.lower(extent):
        raise ValueError(f"topk: cannot take {k} values from an axis of extent {extent}")
    return _places("topk", _keys(x, descending=largest, nan_first=largest), axis, int(k))


def searchsorted(x1: UOp, x2: Operand, /, side: str = "left", sorter: UOp | None = None) -> UOp:
    """Where each of `x2` would go in the sorted vector `x1`: before its equals, or on the "right" of them.

    `sorter` gives the places that sort `x1`, if it is not sorted itself.
    """
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    if len(x1.shape) != 1:
        raise ValueError(f"searchsorted: needs a vector to search, not a tensor of shape {x1.shape}")
    require_shape("searchsorted", "sorter", sorter, x1.shape)
    known, sought = promote("searchsorted", x1 if sorter is None else take(x1, sorter), x2)
    (length,) = known.shape

    def passes(count: UOp, known: UOp, sought: UOp) -> UOp:
        limit = nodes.extent_value(length)
        last, key = _keys(nodes.gather(known, ((count.minimum(limit) - 1).maximum(0),))), _keys(sought)
        return (count <= limit) & (last < key if side == "left" else last <= key)

    if length == 0 or 0 in sought.shape:
        return nodes.full(sought.shape, 0, dtypes.int64)
    reach = UOp.const(dtypes.int64, 1 << (min(affine.upper(length), 2**62).bit_length() - 1))
    return merging.bisect(passes, sought.shape, reach, nodes.detach(known), nodes.detach(sought))


def true_places_first(mask: UOp) -> UOp:
    """The places of the true elements in row-major order, and then the others. The shape is that of a flat mask."""
    flat = nodes.flatten(mask)
    places, counts = nodes.iota(*flat.shape), nodes.cumulative(Ops.ADD, flat.cast(dtypes.int64), 0)
    from_end = nodes.extent_value(flat.shape[0] - 1) - (places - counts)
    return nodes.scatter(nodes.full(flat.shape, 0, dtypes.int64), places, (flat.where(counts - 1, from_end),))
