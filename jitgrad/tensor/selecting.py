"""Selections and counts by value. Where a shape depends on the data, a count is read, which cannot be traced."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitgrad import ops
from jitgrad.errors import TracingError
from jitgrad.ir import dtypes
from jitgrad.ops.arguments import as_axis, as_int
from jitgrad.tensor import functions
from jitgrad.tensor.creation import arange, asarray, ones, zeros_like
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lifting import lift

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor

__all__ = [
    "bincount",
    "histogram",
    "nonzero",
    "repeat",
    "topk",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]

_places_of_top, _true_places_first, _repeat = lift(ops.places_of_top), lift(ops.true_places_first), lift(ops.repeat)
_counts_in_bins, _even_histogram = lift(ops.counts_in_bins), lift(ops.even_histogram)
_histogram_between = lift(ops.histogram_between)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def topk(x: Any, /, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest or smallest values along an axis, from the most extreme on, and their places.

    NaN counts as the largest. Of equal values, the earlier comes first.
    """
    indices = _places_of_top(x, k, axis, largest)
    return TopK(functions.take_along_axis(x, indices, axis), indices)


def _extent(name: str, count: Tensor, remedy: str = "`where`, `sort` or `topk`") -> int:
    try:
        return int(count)
    except TracingError:
        raise TracingError(
            f"{name}: the shape that this selects depends on the values of a traced tensor. Call it outside the traced "
            f"function, or keep the shape fixed with {remedy}"
        ) from None


def true_places(name: str, mask: Tensor) -> Tensor:
    """The places of the true elements, in row-major order."""
    count = _extent(name, mask.count_nonzero())
    return _true_places_first(mask)[:count]


def places_in_masks(name: str, key: Any, device: str) -> list[Tensor]:
    """The true places of each boolean mask in an index."""
    places = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, bool | np.bool_):
            places.append(arange(int(item), device=device))
        elif isinstance(item, Handle | np.ndarray | list | tuple) and (mask := asarray(item)).dtype is dtypes.bool:
            places.append(true_places(f"{name} with a boolean mask", mask).to(device))
    return places


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """The coordinates of the elements that are true or nonzero, in row-major order: a vector for each axis."""
    mask = asarray(x, dtypes.bool)
    if not mask.shape:
        raise ValueError("nonzero: needs a tensor with axes")
    places = true_places("nonzero", mask)
    if mask.ndim == 1:
        return (places,)
    return tuple(places // math.prod(mask.shape[axis + 1 :]) % extent for axis, extent in enumerate(mask.shape))


def _unique(name: str, x: Any) -> UniqueAll:
    """What a caller drops is never computed."""
    x = asarray(x)
    flat = x.reshape(-1)
    order = flat.argsort()
    ordered = flat[order]
    is_first = functions.concat([ones(min(x.size, 1), dtype=dtypes.bool, device=x.device), ordered[1:] != ordered[:-1]])
    starts = true_places(name, is_first)
    inverse = zeros_like(order).scatter(order, is_first.cumulative_sum() - 1)
    return UniqueAll(ordered[starts], order[starts], inverse.reshape(x.shape), starts.diff(append=x.size))


def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values in order, where each first occurs, which of them each element is, and their counts."""
    return _unique("unique_all", x)


def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values in order, and how often each occurs."""
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values in order, and which of them each element is."""
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Tensor:
    """The distinct values in order. Each NaN is distinct."""
    return _unique("unique_values", x).values


def bincount(x: Any, /, weights: Any = None, minlength: int = 0, *, length: int | None = None) -> Tensor:
    """How often each integer from 0 on occurs in a vector, or the sum of its `weights`.

    The result reaches to the largest value, and has at least `minlength` elements. Or else it has `length`, which `jit`
    needs. A negative value, or one that `length` has no room for, raises IndexError.
    """
    x, least = asarray(x), as_int("bincount", "minlength", minlength)
    if least < 0:
        raise ValueError(f"bincount: minlength cannot be negative, but is {least}")
    if length is None:
        largest = _extent("bincount", x.max(), "`length=`") if x.size and not x.dtype.is_float else -1
        length = max(largest + 1, least)
    return _counts_in_bins(x, weights, length)


def histogram(
    x: Any, /, bins: Any = 10, range: tuple[float, float] | None = None, density: bool = False, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """How many values fall in each bin, or the sum of their `weights`, and the edges of the bins.

    `bins` is the edges, or a number of even bins over `range`, which by default is that of the values. A bin includes
    its lower edge, and the last its upper one too. With `density`, the result integrates to 1.
    """
    if isinstance(bins, list | tuple) or getattr(bins, "ndim", 0) > 0:
        counts, edges = _histogram_between(x, bins if isinstance(bins, Handle) else np.asarray(bins), weights, density)
    else:
        counts, edges = _even_histogram(x, bins, range, weights, density)
    return counts, edges


def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> Tensor:
    """Each element repeated along an axis, or in row-major order. `repeats` is one count, or one for each element."""
    if not isinstance(repeats, Handle | np.ndarray) or not repeats.shape:
        return _repeat(x, repeats, axis)
    items = asarray(x) if axis is not None else functions.reshape(x, -1)
    along, counts = as_axis("repeat", axis or 0, items.ndim), asarray(repeats, device=items.device)
    if not counts.dtype.is_integer:
        raise TypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    if counts.shape not in ((1,), (extent := items.shape[along],)):
        raise ValueError(f"repeat: counts of shape {counts.shape} do not match an axis of extent {extent}")
    counts = counts.astype(dtypes.int64).broadcast_to(extent)
    total = _extent("repeat", functions.where((counts < 0).any(), -1, counts.sum()))
    if total < 0:
        raise ValueError("repeat: a count cannot be negative")
    return items.take(counts.cumulative_sum().searchsorted(arange(total, device=items.device), side="right"), along)
