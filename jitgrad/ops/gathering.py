"""Reads and writes along one axis, at places that a tensor gives. Negative places count from the end."""

from __future__ import annotations

from jitgrad.ir import UOp
from jitgrad.ir.shapes import with_extent
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axis, common_shape, require_broadcast
from jitgrad.ops.elementwise import multiply
from jitgrad.ops.indexing import checked_index
from jitgrad.ops.promotion import Operand, convert

__all__ = ["index_add", "scatter", "scatter_add", "take", "take_along_axis"]


def take(x: UOp, indices: UOp, /, axis: int | None = None) -> UOp:
    """The slices of `x` at `indices` along an axis, or its elements at those places in row-major order."""
    if axis is None:
        x, axis = nodes.flatten(x), 0
    along = as_axis("take", axis, len(x.shape))
    return nodes.take(x, checked_index("take", indices, x.shape[along]), along)


def index_add(x: UOp, /, axis: int, index: UOp, source: Operand, *, alpha: Operand = 1) -> UOp:
    """`x` with slices added: for `axis=0`, each `alpha * source[i]` is added to `result[index[i]]`."""
    along = as_axis("index_add", axis, len(x.shape))
    shape = (*x.shape[:along], *index.shape, *x.shape[along + 1 :])
    factors = [convert("index_add", each, x.dtype) for each in (source, alpha)]
    for what, factor in zip(("a source", "alpha"), factors, strict=True):
        require_broadcast("index_add", what, factor.shape, shape)
    values = nodes.expand(multiply(*factors), shape)
    return nodes.add_slices(x, values, checked_index("index_add", index, x.shape[along]), along)


def _indices_along(name: str, x: UOp, indices: UOp, axis: int) -> list[UOp]:
    along = as_axis(name, axis, len(x.shape))
    shape = common_shape((with_extent(x.shape, along, 1), indices.shape))
    if len(indices.shape) != len(x.shape) or shape is None:
        raise ValueError(f"{name}: indices of shape {indices.shape} must match shape {x.shape} apart from axis {axis}")
    places = nodes.expand(checked_index(name, indices, x.shape[along]), shape)
    return [places if each == along else nodes.along(nodes.iota(n), shape, each) for each, n in enumerate(x.shape)]


def take_along_axis(x: UOp, indices: UOp, /, axis: int = -1) -> UOp:
    """Elements picked along an axis: for `axis=1`, `result[i, j]` is `x[i, indices[i, j]]`."""
    return nodes.gather(x, _indices_along("take_along_axis", x, indices, axis))


def _writes(name: str, x: UOp, indices: UOp, values: Operand, axis: int) -> tuple[UOp, list[UOp]]:
    places, written = _indices_along(name, x, indices, axis), convert(name, values, x.dtype)
    require_broadcast(name, "a value", written.shape, places[0].shape)
    return nodes.expand(written, places[0].shape), places


def scatter(x: UOp, indices: UOp, values: Operand, /, axis: int = -1) -> UOp:
    """`x` with elements replaced: for `axis=1`, `result[i, indices[i, j]]` is `values[i, j]`, and the last wins."""
    return nodes.scatter(x, *_writes("scatter", x, indices, values, axis))


def scatter_add(x: UOp, indices: UOp, values: Operand, /, axis: int = -1) -> UOp:
    """`x` with values added: for `axis=1`, each `values[i, j]` is added to `result[i, indices[i, j]]`."""
    return nodes.scatter_add(x, *_writes("scatter_add", x, indices, values, axis))
