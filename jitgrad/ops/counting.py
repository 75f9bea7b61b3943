"""Counts and sums of values by the bins or segments that they fall in."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitgrad.ir import Ops, UOp, affine, dtypes
from jitgrad.ir.payloads import Index
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_extent, as_float, as_int, as_tuple, require_shape
from jitgrad.ops.indexing import checked_index
from jitgrad.ops.ordering import searchsorted
from jitgrad.ops.promotion import as_floating

__all__ = ["counts_in_bins", "even_histogram", "histogram_between", "segment_sum"]


def _totals(values: UOp, places: UOp, count: Index) -> UOp:
    """The sums of the values' leading axes by their places, which are in range."""
    values = values.cast(dtypes.int64) if values.dtype is dtypes.bool else values
    return nodes.add_slices(nodes.full((count, *values.shape[len(places.shape) :]), 0, values.dtype), values, places, 0)


def segment_sum(data: UOp, segment_ids: UOp, /, num_segments: Index) -> UOp:
    """`result[k]` is the sum of the `data[i]` whose `segment_ids[i]` is `k`. The ids need not be sorted."""
    count, ids = as_extent("segment_sum", "num_segments", num_segments), segment_ids
    if data.shape[: len(ids.shape)] != ids.shape:
        raise ValueError(f"segment_sum: data of shape {data.shape} must begin with the ids' shape {ids.shape}")
    return _totals(data, checked_index("segment_sum", ids, count, wraps=False), count)


def _tally(places: UOp, weights: UOp | None, count: Index) -> UOp:
    """The counts or weights in so many bins, and in one more that takes the negative places and those past them."""
    unsigned = dtypes.uint32 if places.dtype.bits <= 32 and affine.upper(count) < 2**31 else dtypes.uint64
    places = places.cast(unsigned).minimum(nodes.extent_value(count, unsigned)).cast(dtypes.int64)
    return _totals(nodes.full(places.shape, 1, dtypes.int64) if weights is None else weights, places, count + 1)


def counts_in_bins(x: UOp, weights: UOp | None, length: Index) -> UOp:
    """`bincount` with so many bins."""
    count = as_extent("bincount", "length", length)
    if len(x.shape) != 1:
        raise ValueError(f"bincount: needs a vector, not a tensor of shape {x.shape}")
    if x.dtype.is_float:
        raise TypeError(f"bincount: needs integers, not {x.dtype}; `histogram` counts floats")
    require_shape("bincount", "weights", weights, x.shape)
    if weights is not None:
        places = checked_index("bincount", x.cast(dtypes.int64), count, wraps=False)
        return _totals(as_floating(weights), places, count)
    counts = _tally(x, None, count)  # its spare bin saves a pass over `x` to check it
    strays, message = nodes.narrow(counts, 0, count, 1), f"bincount: a value is out of range for a length of {count}"
    return nodes.check(nodes.narrow(counts, 0, 0, count), strays.eq(0), message)


def _real(x: UOp) -> UOp:
    return nodes.detach(nodes.widen(x) if x.dtype.is_float else x.cast(dtypes.float64))


def _histogram(x: UOp, places: UOp, edges: UOp, weights: UOp | None, density: bool) -> tuple[UOp, UOp]:
    """`places` is the bin of each value that lies between the outer edges."""
    require_shape("histogram", "weights", weights, x.shape)
    count = edges.shape[0] - 1
    first, last = (nodes.reshape(nodes.narrow(edges, 0, end, 1), ()) for end in (0, count))
    places = ((first <= x) & (x <= last)).where(places.minimum(nodes.extent_value(count - 1, places.dtype)), -1)
    totals = nodes.narrow(_tally(nodes.flatten(places), weights and nodes.flatten(weights), count), 0, 0, count)
    if density:
        totals, widths = totals.cast(edges.dtype), nodes.narrow(edges, 0, 1, count) - nodes.narrow(edges, 0, 0, count)
        totals = totals / widths / nodes.reduce_all(Ops.ADD, totals)
    return totals, edges


def histogram_between(x: UOp, edges: UOp, weights: UOp | None, density: bool) -> tuple[UOp, UOp]:
    """`histogram` with the edges of its bins given."""
    if len(edges.shape) != 1 or affine.lower(edges.shape[0]) < 2:
        raise ValueError(f"histogram: bins must be a number or a vector of two edges or more, not shape {edges.shape}")
    dtype = max(_real(x).dtype, _real(edges).dtype, key=lambda each: each.bits)
    x, edges, count = _real(x).cast(dtype), _real(edges).cast(dtype), edges.shape[0] - 1
    ascend = nodes.narrow(edges, 0, 0, count) <= nodes.narrow(edges, 0, 1, count)
    edges = nodes.check(edges, ascend, "histogram: the edges of the bins must ascend")
    return _histogram(x, searchsorted(edges, x, "right") - 1, edges, weights, density)


def _ends(x: UOp, limits: Sequence[float] | None) -> tuple[UOp, UOp]:
    """The outer edges of even bins, in float64. Equal ones move half a unit apart."""
    if limits is None and 0 not in x.shape:
        first, last = (nodes.reduce_all(op, x).cast(dtypes.float64) for op in (Ops.MIN, Ops.MAX))
        finite = (abs(first) < math.inf) & (abs(last) < math.inf)
        first = nodes.check(first, finite, "histogram: the values are not all finite, so it needs a range")
    else:
        ends = [as_float("histogram", "range", each) for each in as_tuple((0, 1) if limits is None else limits)]
        if len(ends) != 2 or not -math.inf < ends[0] <= ends[1] < math.inf:
            raise ValueError(f"histogram: range must be two finite numbers in order, not {limits}")
        first, last = (UOp.const(dtypes.float64, end) for end in ends)
    return first.eq(last).where(first - 0.5, first), first.eq(last).where(last + 0.5, last)


def even_histogram(
    x: UOp, bins: int, limits: Sequence[float] | None, weights: UOp | None, density: bool
) -> tuple[UOp, UOp]:
    """`histogram` with so many bins of one width. Division finds a value's bin, and its edges settle the rounding."""
    if not 0 < (count := as_int("histogram", "bins", bins)) < 2**31:
        raise ValueError(f"histogram: the number of bins must be from 1 to 2**31 - 1, not {count}")
    x, steps = _real(x), nodes.iota(count + 1)
    first, last = _ends(x, limits)
    distances = nodes.stored(steps.cast(dtypes.float64) * ((last - first) / count))  # rounded apart, as NumPy's are
    edges = nodes.stored(steps.eq(count).where(last, distances + first).cast(x.dtype))
    guess = (x.cast(dtypes.float64) - first) * (count / (last - first))
    guess = guess.cast(dtypes.int32).maximum(0).minimum(count - 1)
    below, above = (nodes.gather(edges, (guess.cast(dtypes.int64) + side,)) for side in (0, 1))
    places = guess - (x < below).cast(dtypes.int32) + (above <= x).cast(dtypes.int32)
    return _histogram(x, places, edges, weights, density)
