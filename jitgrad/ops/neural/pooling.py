"""Pooling over the last axis of (N, C, L), or the last two of (N, C, H, W). N may be left out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jitgrad.ir import Ops, UOp, affine, dtypes
from jitgrad.ir.payloads import Composite, Index, Shape
from jitgrad.ops import nodes
from jitgrad.ops.arguments import PerAxis, as_int, as_tuple, per_axis
from jitgrad.ops.neural.activations import Relu, relu
from jitgrad.ops.neural.windows import Slide, window_count, windows
from jitgrad.ops.promotion import as_floating

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d", "avg_pool1d",
    "avg_pool2d", "max_pool1d", "max_pool2d",
]  # fmt: skip

OutputSize: TypeAlias = int | Sequence[int | None]


def _over_taps(op: Ops, patches: UOp, shape: Shape) -> UOp:
    return nodes.reshape(nodes.reduce(op, patches, range(len(shape), len(patches.shape))), shape)


@dataclass(frozen=True)
class FirstMaximum(Composite):
    """The maximum over the axes after the result's, whose gradient goes to the first element that reaches it.

    The second source is the place of each patch's first element that is not padding.
    """

    def decompose(self, *sources: UOp) -> UOp:
        return _over_taps(Ops.MAX, sources[0], self.shape)


@dataclass(frozen=True)
class MaxPool(Composite):
    slides: tuple[Slide, ...]

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        patches = windows(x, self.slides, self.shape[-len(self.slides) :], UOp.const(x.dtype, x.dtype.lowest))
        earliest = UOp.const(dtypes.int32, 0)
        if any(slide.before for slide in self.slides):
            for axis, slide in enumerate(self.slides, len(self.shape) - len(self.slides)):
                outside = nodes.progression(slide.before, -slide.stride, self.shape[axis]).maximum(0)
                skipped = (outside + (slide.dilation - 1)) // slide.dilation
                earliest = earliest * slide.taps + nodes.along(skipped.cast(dtypes.int32), self.shape, axis)
        return nodes.composite(FirstMaximum(self.shape), patches, earliest)


@dataclass(frozen=True)
class AveragePool(Composite):
    slides: tuple[Slide, ...]
    counts_padding: bool
    divisor: int | None

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        totals = _over_taps(Ops.ADD, windows(x, self.slides, self.shape[-len(self.slides) :]), self.shape)
        if self.divisor is not None:
            return totals / self.divisor
        divisor = UOp.const(x.dtype, 1)
        for axis, slide in enumerate(self.slides, len(x.shape) - len(self.slides)):
            sizes = self._sizes(slide, x.shape[axis], self.shape[axis]).cast(x.dtype)
            divisor = divisor * (nodes.along(sizes, self.shape, axis) if sizes.shape else sizes)
        return totals / divisor

    def _sizes(self, slide: Slide, extent: Index, count: Index) -> UOp:
        """How many taps of each window along an axis count."""
        margin = slide.before if self.counts_padding else 0
        if margin == slide.before and affine.upper(slide.covered(count) - extent) <= 2 * margin:
            return nodes.extent_value(slide.taps)
        starts = nodes.progression(-slide.before, slide.stride, count)
        return (starts + slide.taps).minimum(nodes.extent_value(extent + margin)) - starts.maximum(-margin)


@dataclass(frozen=True)
class AdaptiveAveragePool(Composite):
    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        changed = [axis for axis, extent in enumerate(x.shape) if extent != self.shape[axis]]
        even = [axis for axis in changed if x.shape[axis] % self.shape[axis] == 0]
        x = _block_means(x, {axis: self.shape[axis] for axis in even})
        for axis in changed:
            if axis not in even:
                x = _uneven_means(x, axis, self.shape[axis])
        return x


def _block_means(x: UOp, counts: dict[int, Index]) -> UOp:
    """The means of equal blocks, so many along each of some axes."""
    shape: list[Index] = []
    inner: list[int] = []
    for axis, extent in enumerate(x.shape):
        shape.append(counts.get(axis, extent))
        if axis in counts:
            inner.append(len(shape))
            shape.append(extent // counts[axis])
    return nodes.drop_axes(nodes.mean(nodes.reshape(x, tuple(shape)), inner), inner)


def _runs(extent: Index, count: Index) -> tuple[UOp, UOp]:
    """The starts and stops of `count` runs along an axis, each an equal share of it rounded outward."""
    whole, parts = nodes.extent_value(extent), nodes.extent_value(count)
    return nodes.iota(count) * whole // parts, ((nodes.iota(count) + 1) * whole + parts - 1) // parts


def _uneven_means(x: UOp, axis: int, count: Index) -> UOp:
    starts, stops = _runs(x.shape[axis], count)
    space = (*x.shape[:axis], count, *x.shape[axis:])
    places = nodes.positions(space, axis + 1)
    inside = (nodes.along(starts, space, axis) <= places) & (places < nodes.along(stops, space, axis))
    runs = inside.where(nodes.expand(nodes.insert_axis(x, axis), space), 0)
    totals = nodes.drop_axes(nodes.reduce(Ops.ADD, runs, (axis + 1,)), (axis + 1,))
    return totals / nodes.along((stops - starts).cast(x.dtype), totals.shape, axis)


def _require_image(name: str, x: UOp, rank: int) -> None:
    if len(x.shape) - rank not in (1, 2) or 0 in x.shape[-rank:]:
        axes = "L" if rank == 1 else "H, W"
        raise ValueError(f"{name}: the input must be (N, C, {axes}) or (C, {axes}) with some pixels, not {x.shape}")


def _pooled(
    name: str,
    rank: int,
    x: UOp,
    size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> tuple[Shape, tuple[Slide, ...]]:
    """The result's shape, and the slides that make it."""
    _require_image(name, x, rank)
    taps = per_axis(name, "kernel_size", size, rank, 1)
    strides = taps if stride is None else per_axis(name, "stride", stride, rank, 1)
    dilations, paddings = per_axis(name, "dilation", dilation, rank, 1), per_axis(name, "padding", padding, rank, 0)
    slides = tuple(map(Slide, taps, strides, dilations, paddings))
    counts: list[Index] = []
    for slide, extent in zip(slides, x.shape[-rank:], strict=True):
        if 2 * slide.before > slide.taps:
            raise ValueError(f"{name}: padding {padding} is more than half of kernel_size {size}")
        # Rounding up admits a last window that overhangs the padding, provided that it starts before the padding.
        after = min(slide.before + slide.stride - 1, slide.reach - 1) if ceil_mode else slide.before
        counts.append(window_count(name, slide, extent, after))
    return (*x.shape[:-rank], *counts), slides


def _max_pool(x: UOp, shape: Shape, slides: tuple[Slide, ...]) -> UOp:
    if x.op is Ops.COMPOSITE and isinstance(x.arg, Relu):  # the two commute, and this order has less to keep
        return relu(nodes.composite(MaxPool(shape, slides), x.src[0]))
    return nodes.composite(MaxPool(shape, slides), x)


def max_pool1d(
    input: UOp,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> UOp:
    """The maximum of each window, or NaN if it has one. The stride defaults to the window's size."""
    return _max_pool(input, *_pooled("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode))


def max_pool2d(
    input: UOp,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> UOp:
    """The maximum of each window, or NaN if it has one. The stride defaults to the window's size."""
    return _max_pool(input, *_pooled("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode))


def avg_pool1d(
    input: UOp,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> UOp:
    """The mean of each window. The stride defaults to the window's size."""
    shape, slides = _pooled("avg_pool1d", 1, input, kernel_size, stride, padding, 1, ceil_mode)
    return nodes.composite(AveragePool(shape, slides, bool(count_include_pad), None), as_floating(input))


def avg_pool2d(
    input: UOp,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> UOp:
    """The mean of each window. The stride defaults to the window's size."""
    shape, slides = _pooled("avg_pool2d", 2, input, kernel_size, stride, padding, 1, ceil_mode)
    divisor = None if divisor_override is None else as_int("avg_pool2d", "divisor_override", divisor_override)
    if divisor == 0:
        raise ValueError("avg_pool2d: divisor_override cannot be zero")
    return nodes.composite(AveragePool(shape, slides, bool(count_include_pad), divisor), as_floating(input))


def _adapted(name: str, rank: int, x: UOp, output_size: OutputSize) -> Shape:
    _require_image(name, x, rank)
    wanted = as_tuple(output_size)
    sizes = per_axis(name, "output_size", [1 if size is None else size for size in wanted], rank, 1)
    counts = (x.shape[axis] if wanted[axis % len(wanted)] is None else sizes[axis] for axis in range(-rank, 0))
    return (*x.shape[:-rank], *counts)


def _adaptive_max_pool(name: str, rank: int, x: UOp, output_size: OutputSize) -> UOp:
    """Windows that are shorter than the longest repeat their last element."""
    shape, first = _adapted(name, rank, x, output_size), len(x.shape) - rank
    extents, counts = ([as_int(name, "an extent", n) for n in each[first:]] for each in (x.shape, shape))
    if all(extent % count == 0 for extent, count in zip(extents, counts, strict=True)):
        taps = [extent // count for extent, count in zip(extents, counts, strict=True)]
        return _max_pool(x, shape, tuple(Slide(each, each, 1, 0) for each in taps))
    for axis, extent, count in zip(range(first, first + 2 * rank, 2), extents, counts, strict=True):
        space = count, -(-extent // count) + 1
        starts, stops = (nodes.along(each, space, 0) for each in _runs(extent, count))
        x = nodes.take(x, (starts + nodes.positions(space, 1)).minimum(stops - 1), axis)
    patches = nodes.permute(x, (*range(first), *range(first, len(x.shape), 2), *range(first + 1, len(x.shape), 2)))
    return nodes.composite(FirstMaximum(shape), patches, UOp.const(dtypes.int32, 0))


def adaptive_avg_pool1d(input: UOp, output_size: OutputSize) -> UOp:
    """The means of windows that cover the input evenly. None in `output_size` keeps that axis."""
    shape = _adapted("adaptive_avg_pool1d", 1, input, output_size)
    return nodes.composite(AdaptiveAveragePool(shape), as_floating(input))


def adaptive_avg_pool2d(input: UOp, output_size: OutputSize) -> UOp:
    """The means of windows that cover the input evenly. None in `output_size` keeps that axis."""
    shape = _adapted("adaptive_avg_pool2d", 2, input, output_size)
    return nodes.composite(AdaptiveAveragePool(shape), as_floating(input))


def adaptive_max_pool1d(input: UOp, output_size: OutputSize) -> UOp:
    """The maxima of the windows of `adaptive_avg_pool1d`."""
    return _adaptive_max_pool("adaptive_max_pool1d", 1, input, output_size)


def adaptive_max_pool2d(input: UOp, output_size: OutputSize) -> UOp:
    """The maxima of the windows of `adaptive_avg_pool2d`."""
    return _adaptive_max_pool("adaptive_max_pool2d", 2, input, output_size)
