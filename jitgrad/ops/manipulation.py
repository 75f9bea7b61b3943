"""Functions that rearrange, join and split tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from jitgrad.ir import UOp, affine, dtypes
from jitgrad.ir.payloads import Index, Shape
from jitgrad.ir.shapes import element_count, with_extent
from jitgrad.ops import nodes
from jitgrad.ops.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_extent,
    as_index,
    as_int,
    as_shape,
    as_tuple,
    broadcast_shape,
    require_broadcast,
    require_rank,
)
from jitgrad.ops.elementwise import not_equal, subtract
from jitgrad.ops.indexing import slice_axis
from jitgrad.ops.promotion import Operand, promote

__all__ = [
    "broadcast_arrays", "broadcast_to", "concat", "diff", "expand_dims", "flatten", "flip", "matrix_transpose",
    "moveaxis", "permute_dims", "repeat", "reshape", "roll", "split", "squeeze", "stack", "swapaxes", "tile", "unstack",
]  # fmt: skip


def reshape(x: UOp, /, shape: ShapeLike, *, copy: bool | None = None) -> UOp:
    """The elements in row-major order, in a new shape. One extent may be -1. Values never change, so `copy` is moot."""
    wanted = tuple(as_index("reshape", "an extent", extent) for extent in as_tuple(shape))
    if wanted.count(-1) > 1:
        raise ValueError(f"reshape: only one extent of {wanted} can be -1")
    total = element_count(x.shape)
    known = element_count(as_shape("reshape", [extent for extent in wanted if extent != -1]))
    extents = tuple(total // known if extent == -1 and known != 0 else extent for extent in wanted)
    if -1 in extents or element_count(extents) != total:
        raise ValueError(f"reshape: the {total} elements of shape {x.shape} do not fill shape {wanted}")
    return nodes.reshape(x, extents)


def flatten(x: UOp, /, start_dim: int = 0, end_dim: int = -1) -> UOp:
    """`x` with the axes from `start_dim` to `end_dim`, both included, merged into one."""
    shape = x.shape or (1,)
    first, last = as_axis("flatten", start_dim, len(shape)), as_axis("flatten", end_dim, len(shape))
    if first > last:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return nodes.reshape(x, (*shape[:first], element_count(shape[first : last + 1]), *shape[last + 1 :]))


def expand_dims(x: UOp, /, axis: int | Sequence[int] = 0) -> UOp:
    """`x` with a new axis of extent 1 at each given place of the result."""
    for place in sorted(as_axes("expand_dims", axis, len(x.shape) + len(as_tuple(axis)))):
        x = nodes.insert_axis(x, place)
    return x


def squeeze(x: UOp, /, axis: Axes = None) -> UOp:
    """`x` without the given axes of extent 1, or without all such axes."""
    axes = as_axes("squeeze", axis, len(x.shape))
    units = [each for each in axes if x.shape[each] == 1]
    if axis is not None and len(units) < len(axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have extent 1")
    return nodes.drop_axes(x, units)


def permute_dims(x: UOp, /, axes: Sequence[int] | None = None) -> UOp:
    """`x` with its axes in the given order, or reversed."""
    order = as_axes("permute_dims", axes, len(x.shape))
    if len(order) != len(x.shape):
        raise ValueError(f"permute_dims: {axes} does not name every axis of shape {x.shape}")
    return nodes.permute(x, order[::-1] if axes is None else order)


def swapaxes(x: UOp, /, axis1: int, axis2: int) -> UOp:
    """`x` with two axes exchanged."""
    a, b = as_axis("swapaxes", axis1, len(x.shape)), as_axis("swapaxes", axis2, len(x.shape))
    return nodes.permute(x, (b if axis == a else a if axis == b else axis for axis in range(len(x.shape))))


def matrix_transpose(x: UOp, /) -> UOp:
    """`x` with its last two axes exchanged."""
    require_rank("matrix_transpose", x, 2)
    return swapaxes(x, -1, -2)


def moveaxis(x: UOp, source: int | Sequence[int], destination: int | Sequence[int], /) -> UOp:
    """`x` with some axes moved to new places, and the others in their order."""
    moved, places = as_axes("moveaxis", source, len(x.shape)), as_axes("moveaxis", destination, len(x.shape))
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length")
    order = [axis for axis in range(len(x.shape)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return nodes.permute(x, order)


def broadcast_to(x: UOp, /, shape: ShapeLike) -> UOp:
    """`x` repeated along new leading axes, and along its axes of extent 1."""
    extents = as_shape("broadcast_to", shape)
    require_broadcast("broadcast_to", "a tensor", x.shape, extents)
    return nodes.expand(x, extents)


def broadcast_arrays(*arrays: UOp) -> list[UOp]:
    """The tensors, broadcast to one shape."""
    shape = broadcast_shape("broadcast_arrays", *(array.shape for array in arrays))
    return [nodes.expand(array, shape) for array in arrays]


def flip(x: UOp, /, axis: Axes = None) -> UOp:
    """`x` reversed along the given axes, or along all."""
    return nodes.flip(x, as_axes("flip", axis, len(x.shape)))


def roll(x: UOp, /, shift: int | Sequence[int], axis: Axes = None) -> UOp:
    """`x` shifted along axes, or in row-major order. Elements that leave one end enter at the other."""
    if axis is None:
        return nodes.reshape(roll(nodes.flatten(x), shift, 0), x.shape)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: shift {shift} and axis {axis} differ in length")
    for number in range(len(axes) if len(shifts) == 1 else len(shifts)):
        along = as_axis("roll", axes[number % len(axes)], len(x.shape))
        extent = x.shape[along]
        tail = affine.divide(as_index("roll", "shift", shifts[number % len(shifts)]), extent)[1]
        x = nodes.concat([nodes.narrow(x, along, extent - tail, tail), nodes.narrow(x, along, 0, extent - tail)], along)
    return x


def _promoted(name: str, arrays: Sequence[UOp]) -> list[UOp]:
    if not isinstance(arrays, tuple | list):
        raise TypeError(f"{name}: expected a list or tuple of tensors")
    if not arrays:
        raise ValueError(f"{name}: needs at least one tensor")
    return promote(name, *arrays)


def _joined(name: str, pieces: Sequence[UOp], axis: int) -> UOp:
    shape = pieces[0].shape
    for piece in pieces:
        if len(piece.shape) != len(shape) or with_extent(piece.shape, axis, shape[axis]) != shape:
            raise ValueError(f"{name}: shapes {shape} and {piece.shape} may differ only along axis {axis}")
    return nodes.concat(pieces, axis)


def concat(arrays: Sequence[UOp], /, axis: int | None = 0) -> UOp:
    """Tensors joined along an axis. With `axis=None` they are flattened first."""
    pieces = _promoted("concat", arrays)
    if axis is None:
        return nodes.concat([nodes.flatten(piece) for piece in pieces], 0)
    return _joined("concat", pieces, as_axis("concat", axis, len(pieces[0].shape)))


def stack(arrays: Sequence[UOp], /, axis: int = 0) -> UOp:
    """Tensors of one shape, joined along a new axis."""
    pieces = _promoted("stack", arrays)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise ValueError(f"stack: shapes {pieces[0].shape} and {piece.shape} differ")
    place = as_axis("stack", axis, len(pieces[0].shape) + 1)
    return nodes.concat([nodes.insert_axis(piece, place) for piece in pieces], place)


def unstack(x: UOp, /, axis: int = 0) -> tuple[UOp, ...]:
    """The slices of `x` along an axis, each without that axis."""
    along = as_axis("unstack", axis, len(x.shape))
    count = as_int("unstack", "the number of slices", x.shape[along])
    return tuple(nodes.drop_axes(nodes.narrow(x, along, place, 1), (along,)) for place in range(count))


def split(x: UOp, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[UOp]:
    """`x` cut along an axis: into that many equal parts, or before each of the given places."""
    along = as_axis("split", axis, len(x.shape))
    if not hasattr(indices_or_sections, "__len__"):
        sections = as_int("split", "the number of sections", indices_or_sections)
        if sections < 1 or x.shape[along] % sections != 0:
            raise ValueError(f"split: an axis of extent {x.shape[along]} does not make {sections} equal parts")
        extent = x.shape[along] // sections
        return [nodes.narrow(x, along, part * extent, extent) for part in range(sections)]
    cuts = (None, *as_tuple(indices_or_sections), None)
    return [slice_axis("split", x, along, slice(start, stop)) for start, stop in pairwise(cuts)]


def _repeated(x: UOp, outer: Shape, inner: Shape) -> UOp:
    """Each axis of `x` whole `outer` times over, with each element `inner` times in a row."""
    triples = list(zip(outer, x.shape, inner, strict=True))
    spaced = nodes.reshape(x, tuple(extent for own in x.shape for extent in (1, own, 1)))
    repeated = nodes.expand(spaced, tuple(extent for triple in triples for extent in triple))
    return x if repeated is spaced else nodes.reshape(repeated, tuple(map(element_count, triples)))


def tile(x: UOp, repetitions: ShapeLike, /) -> UOp:
    """`x` whole, repeated along each axis. The shorter of its shape and `repetitions` gets leading ones."""
    counts = tuple(as_extent("tile", "a repetition", count) for count in as_tuple(repetitions))
    ones = (1,) * max(len(counts), len(x.shape))
    return _repeated(nodes.reshape(x, ones[len(x.shape) :] + x.shape), ones[len(counts) :] + counts, ones)


def repeat(x: UOp, repeats: Index | Sequence[int], /, axis: int | None = None) -> UOp:
    """Each element repeated along an axis, or in row-major order. `repeats` is one count, or one for each element."""
    if axis is None:
        x, axis = nodes.flatten(x), 0
    along = as_axis("repeat", axis, len(x.shape))
    counts = [as_extent("repeat", "a count", count) for count in as_tuple(repeats)]
    if len(counts) == 1:
        ones = (1,) * len(x.shape)
        return _repeated(x, ones, with_extent(ones, along, counts[0]))
    if len(counts) != x.shape[along]:
        raise ValueError(f"repeat: {len(counts)} counts do not match an axis of extent {x.shape[along]}")
    runs = [
        nodes.expand(nodes.narrow(x, along, place, 1), with_extent(x.shape, along, count))
        for place, count in enumerate(counts)
    ]
    return nodes.concat(runs or [x], along)


def diff(x: UOp, /, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None) -> UOp:
    """Differences of neighbours along an axis, taken `n` times, after joining `prepend` and `append` to the ends."""
    along = as_axis("diff", axis, len(x.shape))
    if as_int("diff", "n", n) < 0:
        raise ValueError(f"diff: n cannot be negative, but is {n}")
    edge = with_extent(x.shape, along, 1)
    pieces = promote("diff", *(piece for piece in (prepend, x, append) if piece is not None))
    x = _joined("diff", [piece if piece.shape else nodes.expand(piece, edge) for piece in pieces], along)
    difference = not_equal if x.dtype is dtypes.bool else subtract
    for _ in range(n):
        x = difference(slice_axis("diff", x, along, slice(1, None)), slice_axis("diff", x, along, slice(-1)))
    return x
