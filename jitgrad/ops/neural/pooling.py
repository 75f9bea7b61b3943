"""Pooling over the last two axes of (N, C, H, W) or (C, H, W)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp, affine
from jitgrad.ir.payloads import Composite, Index, Shape
from jitgrad.ops import nodes
from jitgrad.ops.arguments import PerAxis, as_int, as_tuple, per_axis
from jitgrad.ops.neural.activations import Relu, relu
from jitgrad.ops.neural.windows import Slide, window_count, windows
from jitgrad.ops.promotion import as_floating

__all__ = ["adaptive_avg_pool2d", "avg_pool2d", "max_pool2d"]


def _over_taps(op: Ops, patches: UOp, shape: Shape) -> UOp:
    return nodes.reshape(nodes.reduce(op, patches, range(len(shape), len(patches.shape))), shape)


@dataclass(frozen=True)
class FirstMaximum(Composite):
    """The maximum over the axes after the result's, whose gradient goes to the first element that reaches it."""

    def decompose(self, *sources: UOp) -> UOp:
        return _over_taps(Ops.MAX, sources[0], self.shape)


@dataclass(frozen=True)
class MaxPool(Composite):
    slides: tuple[Slide, ...]

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        patches = windows(x, self.slides, self.shape[-len(self.slides) :], UOp.const(x.dtype, x.dtype.lowest))
        return nodes.composite(FirstMaximum(self.shape), patches)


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


def _uneven_means(x: UOp, axis: int, count: Index) -> UOp:
    """The means of `count` runs along an axis, each an equal share of it rounded outward."""
    extent, parts = nodes.extent_value(x.shape[axis]), nodes.extent_value(count)
    starts, stops = nodes.iota(count) * extent // parts, ((nodes.iota(count) + 1) * extent + parts - 1) // parts
    space = (*x.shape[:axis], count, *x.shape[axis:])
    places = nodes.positions(space, axis + 1)
    inside = (nodes.along(starts, space, axis) <= places) & (places < nodes.along(stops, space, axis))
    runs = inside.where(nodes.expand(nodes.insert_axis(x, axis), space), 0)
    totals = nodes.drop_axes(nodes.reduce(Ops.ADD, runs, (axis + 1,)), (axis + 1,))
    return totals / nodes.along((stops - starts).cast(x.dtype), totals.shape, axis)


def _require_image(name: str, x: UOp) -> None:
    if len(x.shape) not in (3, 4) or 0 in x.shape[-2:]:
        raise ValueError(f"{name}: the input must be (N, C, H, W) or (C, H, W) with some pixels, not {x.shape}")


def _pooled(
    name: str, x: UOp, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, ceil_mode: bool
) -> tuple[Shape, tuple[Slide, ...]]:
    """The result's shape, and the slides that make it."""
    _require_image(name, x)
    taps = per_axis(name, "kernel_size", size, 2, 1)
    strides = taps if stride is None else per_axis(name, "stride", stride, 2, 1)
    dilations, paddings = per_axis(name, "dilation", dilation, 2, 1), per_axis(name, "padding", padding, 2, 0)
    slides = tuple(map(Slide, taps, strides, dilations, paddings))
    counts: list[Index] = []
    for slide, extent in zip(slides, x.shape[-2:], strict=True):
        if 2 * slide.before > slide.taps:
            raise ValueError(f"{name}: padding {padding} is more than half of kernel_size {size}")
        # Rounding up admits a last window that overhangs the padding, provided that it starts before the padding.
        after = min(slide.before + slide.stride - 1, slide.reach - 1) if ceil_mode else slide.before
        counts.append(window_count(name, slide, extent, after))
    return (*x.shape[:-2], *counts), slides


def max_pool2d(
    input: UOp,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> UOp:
    """The maximum of each window, or NaN if it has one. The stride defaults to the window's size."""
    shape, slides = _pooled("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode)
    if input.op is Ops.COMPOSITE and isinstance(input.arg, Relu):  # the two commute, and this order has less to keep
        return relu(nodes.composite(MaxPool(shape, slides), input.src[0]))
    return nodes.composite(MaxPool(shape, slides), input)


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
    shape, slides = _pooled("avg_pool2d", input, kernel_size, stride, padding, 1, ceil_mode)
    divisor = None if divisor_override is None else as_int("avg_pool2d", "divisor_override", divisor_override)
    if divisor == 0:
        raise ValueError("avg_pool2d: divisor_override cannot be zero")
    return nodes.composite(AveragePool(shape, slides, bool(count_include_pad), divisor), as_floating(input))


def adaptive_avg_pool2d(input: UOp, output_size: int | Sequence[int | None]) -> UOp:
    """The means of a grid of windows that covers the image. None in `output_size` keeps that axis."""
    name = "adaptive_avg_pool2d"
    _require_image(name, input)
    wanted = as_tuple(output_size)
    sizes = per_axis(name, "output_size", [1 if size is None else size for size in wanted], 2, 1)
    counts = (input.shape[axis] if wanted[axis % len(wanted)] is None else sizes[axis] for axis in (-2, -1))
    return nodes.composite(AdaptiveAveragePool((*input.shape[:-2], *counts)), as_floating(input))
