"""Operators that read an image between its pixels, at coordinates that a tensor gives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from jitgrad import ops
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Index, Shape
from jitgrad.onnx.extents import fitted
from jitgrad.onnx.operators.common import chosen, item
from jitgrad.onnx.operators.resizing import clamped, cubic_weight
from jitgrad.onnx.operators.windows import Sliding
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_int, require_shape
from jitgrad.ops.indexing import checked_index

Taps = list[tuple[UOp, UOp]]
"""Along one axis, the pixels that a coordinate reads, as whole floats, with their weights."""


def _linear_taps(place: UOp) -> Taps:
    below = ops.floor(place)
    return [(below, below + 1 - place), (below + 1, place - below)]


def _cubic_taps(place: UOp) -> Taps:
    return [(tap := ops.floor(place) + offset, cubic_weight(tap - place)) for offset in range(-1, 3)]


_TAPS: dict[str, Callable[[UOp], Taps]] = {
    "nearest": lambda place: [(ops.round(place), UOp.const(place.dtype, 1))],
    **dict.fromkeys(("linear", "bilinear"), _linear_taps),
    **dict.fromkeys(("cubic", "bicubic"), _cubic_taps),
}


def _terms(x: UOp, shape: Shape, leading: Sequence[UOp], axes: Sequence[Taps]) -> Iterator[UOp]:
    """Each pixel that is read, times its weight, for the batch and channel `leading`. Outside the image lie zeros."""
    for corner in itertools.product(*axes):
        places = [clamped(tap, extent) for (tap, _), extent in zip(corner, x.shape[2:], strict=True)]
        inside = reduce(
            ops.logical_and, (n.cast(tap.dtype).eq(tap) for n, (tap, _) in zip(places, corner, strict=True))
        )
        pixels = nodes.gather(x, [nodes.expand(index, shape) for index in (*leading, *places)])
        yield ops.where(inside, ops.multiply(nodes.widen(pixels), reduce(ops.multiply, (w for _, w in corner))), 0)


def _grid_sample(
    step: Step, x: UOp, grid: UOp, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> UOp:
    grid = fitted(grid, (x.shape[0], *grid.shape[1:]))
    require_shape("GridSample", "the grid", grid, (x.shape[0], *grid.shape[1 : len(x.shape) - 1], len(x.shape) - 2))
    grid, margin = nodes.widen(grid), 0 if align_corners else 0.5

    def taps(coordinate: UOp, extent: Index) -> Taps:
        last = nodes.extent_value(extent - 1, grid.dtype)
        span = last + 2 * margin

        def padded(place: UOp) -> UOp:
            phase = (place + margin) % (span * 2).maximum(1)
            mirrored = phase.minimum(span * 2 - phase) - margin
            ways = {"zeros": place, "border": ops.clip(place, 0, last), "reflection": ops.clip(mirrored, 0, last)}
            return chosen("padding_mode", padding_mode, ways)

        place = nodes.insert_axis((coordinate + 1) / 2 * span - margin, 1)
        if (find := chosen("mode", mode, _TAPS)) is _cubic_taps:
            return [(padded(tap), weight) for tap, weight in find(place)]
        return find(padded(place))

    shape = x.shape[:2] + grid.shape[1:-1]
    axes = [taps(item(grid, -1 - axis, -1), extent) for axis, extent in enumerate(x.shape[2:])]
    return reduce(ops.add, _terms(x, shape, [nodes.positions(shape, axis) for axis in (0, 1)], axes)).cast(x.dtype)


def _align_regions(
    step: Step,
    x: UOp,
    regions: UOp,
    samples: UOp,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
) -> UOp:
    """The axes are the region, the channel, and for both the height and the width a bin and the points in it."""
    way = coordinate_transformation_mode or ("half_pixel" if step.version >= 16 else "output_half_pixel")
    shift = chosen("coordinate_transformation_mode", way, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    corners = nodes.widen(regions) * spatial_scale - shift
    shape, axes, counted = [regions.shape[0], x.shape[1]], [], []
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (ops.reshape(item(corners, side + 1 - axis, 1), (-1, 1, 1, 1, 1, 1)) for side in (0, 2))
        size = (end - start if shift else (end - start).maximum(1)) / bins
        points = ops.full_like(size, sampling_ratio) if sampling_ratio else ops.ceil(size)
        most = sampling_ratio or step.length(nodes.reduce_all(Ops.MAX, points).maximum(1))
        shape += (bins, most)
        layout = (1, 1, 1, 1, bins, most) if axis else (1, 1, bins, most, 1, 1)
        bin_, point = (nodes.positions(layout, 2 * axis + n).cast(corners.dtype) for n in (2, 3))
        place = ops.add(start, ops.multiply(ops.add(bin_, ops.divide(point + 0.5, points.maximum(1))), size))
        extent = nodes.extent_value(x.shape[2 + axis], corners.dtype)
        near = (place >= -1) & (place <= extent)
        axes.append([(tap, near.where(weight, 0)) for tap, weight in _linear_taps(ops.clip(place, 0, extent - 1))])
        counted.append(ops.less(point, points))
    space, is_counted = tuple(shape), ops.logical_and(*counted)
    batch = checked_index(step.node.label, fitted(samples, space[:1]), x.shape[0])
    terms = _terms(x, space, [nodes.along(batch, space, 0), nodes.positions(space, 1)], axes)
    count = ops.sum(is_counted, (3, 5))
    if chosen("mode", mode, {"avg": True, "max": False}):
        return ops.divide(ops.sum(ops.where(is_counted, reduce(ops.add, terms), 0), (3, 5)), count.maximum(1)).cast(
            x.dtype
        )
    peaks = ops.max(ops.where(is_counted, reduce(ops.maximum, terms), corners.dtype.lowest), (3, 5))
    return ops.where(count > 0, peaks, 0).cast(x.dtype)


def _deformed_convolution(
    step: Step,
    x: UOp,
    weight: UOp,
    offsets: UOp,
    bias: UOp | None = None,
    mask: UOp | None = None,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **sliding: Any,
) -> UOp:
    """The patches have as axes the batch, the offsets' group, its channels, the taps and the places."""
    slides, _, counts = Sliding(weight.shape[2:], **sliding).over(x)
    rank, channels = len(slides), as_int("DeformConv", "the channels", x.shape[1])
    points = (x.shape[0], offset_group, 1, *weight.shape[2:], *counts)
    shape = (*points[:2], channels // offset_group, *points[3:])
    moves = ops.reshape(nodes.widen(offsets), (*points[: 3 + rank], rank, *counts))
    axes = []
    for axis, slide in enumerate(slides):
        usual = (
            nodes.positions(points, 3 + rank + axis) * slide.stride + nodes.positions(points, 3 + axis) * slide.dilation
        )
        axes.append(_linear_taps(ops.add(item(moves, axis, 3 + rank), usual - slide.before)))
    channel = nodes.positions(shape, 1) * (channels // offset_group) + nodes.positions(shape, 2)
    patches = reduce(ops.add, _terms(x, shape, [nodes.positions(shape, 0), channel], axes))
    patches = patches if mask is None else ops.multiply(patches, ops.reshape(mask, points))
    filters = ops.reshape(weight, (group, weight.shape[0] // group, -1))
    features = ops.matmul(filters, ops.reshape(patches, (x.shape[0], group, filters.shape[2], -1)))
    result = nodes.reshape(features, (x.shape[0], weight.shape[0], *counts))
    return (result if bias is None else ops.add(result, nodes.along(bias, result.shape, 1))).cast(x.dtype)


OPERATORS: dict[str, Operator] = {
    "DeformConv": _deformed_convolution,
    "GridSample": _grid_sample,
    "RoiAlign": _align_regions,
}
