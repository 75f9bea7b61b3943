"""Operators that slide windows over the axes after the batch and the channels: convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad import ops
from jitgrad.ir import UOp
from jitgrad.ir.payloads import Index, Shape
from jitgrad.ir.shapes import element_count
from jitgrad.onnx.extents import at_most, fitted, fixed
from jitgrad.onnx.operators.common import chosen
from jitgrad.onnx.operators.reductions import norm
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_int, per_axis, require_shape
from jitgrad.ops.neural.convolution import Convolution, TransposedConvolution
from jitgrad.ops.neural.pooling import AveragePool, MaxPool
from jitgrad.ops.neural.windows import Slide, windows
from jitgrad.ops.promotion import promote

_ODD_PAD_FIRST = {"NOTSET": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}


@dataclass(frozen=True)
class Sliding:
    """The attributes that these operators share."""

    kernel_shape: Sequence[Index]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    def slides(self, x: UOp) -> list[tuple[Slide, int]]:
        """For each axis, the slide with the given padding before it, and the padding after."""
        rank = len(self.kernel_shape)
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else (0,) * 2 * rank
        if not rank or len(x.shape) != rank + 2 or len(pads) != 2 * rank:
            raise ValueError(
                f"a window {tuple(self.kernel_shape)} with pads {tuple(pads)} does not fit shape {x.shape}"
            )
        settings = (("kernel_shape", self.kernel_shape), ("strides", self.strides), ("dilations", self.dilations))
        columns = (per_axis("window", what, value or 1, rank, 1) for what, value in settings)  # type: ignore[arg-type]
        return list(zip(map(Slide, *columns, pads[:rank]), pads[rank:], strict=True))

    def over(self, x: UOp) -> tuple[tuple[Slide, ...], tuple[int, ...], Shape]:
        """The slides, the padding after each axis, and how many windows there are along it."""
        odd_first, rows = chosen("auto_pad", self.auto_pad, _ODD_PAD_FIRST), []
        for (slide, after), extent in zip(self.slides(x), x.shape[2:], strict=True):
            if odd_first is not None:
                total = max(slide.reach - 1 - fixed((extent - 1) % slide.stride), 0)
                slide, after = replace(slide, before=(total + odd_first) // 2), (total + 1 - odd_first) // 2
            # Rounding up admits a last window that overhangs the padding, provided that it starts before the padding.
            rounds_up = self.ceil_mode and self.auto_pad == "NOTSET"
            room = slide.before + extent + (min(after + slide.stride, slide.reach) - 1 if rounds_up else after)
            if not at_most(slide.reach, room):
                raise ValueError(f"a window that spans {slide.reach} does not fit shape {x.shape} with its padding")
            rows.append((slide, after, (room - slide.reach) // slide.stride + 1))
        slides, afters, counts = zip(*rows, strict=True)
        return slides, afters, counts


def convolve(
    step: Step,
    x: UOp,
    weight: UOp,
    bias: UOp | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **sliding: Any,
) -> UOp:
    if sum(not isinstance(extent, int) for extent in x.shape[2:]) > 1:
        # Layers of few channels are twice as fast with the sizes, and most models are only ever given one.
        raise ValueError("a convolution is compiled for each size of image")
    slides, _, counts = Sliding(weight.shape[2:], **sliding).over(x)
    x = _with_channels(x, weight, weight.shape[1] * group, group)
    return _applied(Convolution((x.shape[0], weight.shape[0], *counts), slides, group), x, weight, bias)


def _with_channels(x: UOp, weight: UOp, channels: Index, groups: int) -> UOp:
    x = fitted(x, (channels, *x.shape[2:]))
    if groups < 1 or x.shape[1] != channels or weight.shape[0] % groups != 0:
        raise ValueError(f"a weight of shape {weight.shape} in {groups} groups does not fit shape {x.shape}")
    return x


def _applied(operation: Convolution | TransposedConvolution, x: UOp, weight: UOp, bias: UOp | None) -> UOp:
    require_shape("convolution", "bias", bias, operation.shape[1:2])
    return nodes.composite(operation, *promote("convolution", x, weight, *([] if bias is None else [bias])))


def _convolve_transposed(
    step: Step,
    x: UOp,
    weight: UOp,
    bias: UOp | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **sliding: Any,
) -> UOp:
    layout, rank = Sliding(weight.shape[2:], **sliding), len(x.shape) - 2
    odd_first = chosen("auto_pad", layout.auto_pad, _ODD_PAD_FIRST)
    extras = per_axis("window", "output_padding", output_padding or 0, rank, 0)
    slides, extents = [], []
    for axis, (slide, after) in enumerate(layout.slides(x)):
        whole = slide.covered(x.shape[2 + axis]) + extras[axis]
        extent = whole - slide.before - after
        if output_shape or odd_first is not None:
            extent = output_shape[axis - rank] if output_shape else x.shape[2 + axis] * slide.stride
            total = max(as_int("output_shape", "the padding", whole - extent), 0)
            slide = replace(slide, before=(total + (odd_first is not False)) // 2)
        if not at_most(1, extent):
            raise ValueError(f"the padding leaves nothing of the result for shape {x.shape}")
        slides.append(slide)
        extents.append(extent)
    operation = TransposedConvolution((x.shape[0], weight.shape[1] * group, *extents), tuple(slides), group)
    return _applied(operation, _with_channels(x, weight, weight.shape[0], group), weight, bias)


def _max_pool(step: Step, x: UOp, storage_order: int = 0, **sliding: Any) -> tuple[UOp, ...]:
    slides, _, counts = Sliding(**sliding).over(x)
    peaks = nodes.composite(MaxPool(x.shape[:2] + counts, slides), x)
    if step.outputs == 1:
        return (peaks,)
    order = (0, 1, *(reversed if storage_order else list)(range(2, len(x.shape))))
    numbers = nodes.permute(nodes.flat_positions(nodes.permute(x, order).shape), order)
    values, places = (
        ops.flatten(windows(each, slides, counts, UOp.const(each.dtype, each.dtype.lowest)), len(x.shape))
        for each in (x, numbers)
    )
    is_peak = (ops.equal(values, ops.expand_dims(peaks, -1)) | ops.isnan(values)) & (places >= 0)
    return peaks, ops.squeeze(ops.take_along_axis(places, ops.argmax(is_peak, -1, keepdims=True)), -1)


def _totals(x: UOp, slides: tuple[Slide, ...], counts: Shape, divisor: int = 1) -> UOp:
    return nodes.composite(AveragePool(x.shape[: -len(counts)] + counts, slides, True, divisor), x)


def _average_pool(step: Step, x: UOp, count_include_pad: int = 0, **sliding: Any) -> UOp:
    layout = Sliding(**sliding)
    slides, afters, counts = layout.over(x)
    if not layout.ceil_mode and (count_include_pad or not any(afters + tuple(slide.before for slide in slides))):
        return _totals(x, slides, counts, math.prod(slide.taps for slide in slides))
    wide, counted, extents = nodes.widen(x), slides, x.shape[2:]
    if count_include_pad:
        counted = tuple(replace(slide, before=0) for slide in slides)
        extents = tuple(slide.before + n + after for slide, n, after in zip(slides, extents, afters, strict=True))
    sizes = _totals(nodes.full((1, 1, *extents), 1, wide.dtype), counted, counts)
    return ops.divide(_totals(wide, slides, counts), sizes).cast(x.dtype)


def _norm_pool(step: Step, x: UOp, p: int = 2, **sliding: Any) -> UOp:
    slides, _, counts = Sliding(**sliding).over(x)
    return norm(x, p, lambda terms: _totals(terms, slides, counts))


def _unpool(step: Step, x: UOp, places: UOp, output_shape: UOp | None = None, **sliding: Any) -> UOp:
    pairs = zip(Sliding(**sliding).slides(x), x.shape[2:], strict=True)
    shape = (*x.shape[:2], *(slide.covered(count) - slide.before - after for (slide, after), count in pairs))
    shape = shape if output_shape is None else step.indices(output_shape)
    flat = ops.scatter(ops.zeros(element_count(shape), x.dtype), nodes.flatten(places), nodes.flatten(x))
    return ops.reshape(flat, shape)


def _columns_to_image(step: Step, x: UOp, image_shape: UOp, block_shape: UOp, **sliding: Any) -> UOp:
    """A transposed convolution, in which each tap of a block has a channel of its own."""
    block = step.integers(block_shape)
    taps = math.prod(block)
    image = nodes.full((x.shape[0] * (x.shape[1] // taps), 1, *step.indices(image_shape)), 0, x.dtype)
    slides, _, counts = Sliding(block, **sliding).over(image)
    picks = nodes.reshape(ops.eye(taps, dtype=x.dtype), (taps, 1, *block))
    summed = nodes.composite(
        TransposedConvolution(image.shape, slides, 1), ops.reshape(x, (image.shape[0], taps, *counts)), picks
    )
    return nodes.reshape(summed, (x.shape[0], x.shape[1] // taps, *image.shape[2:]))


OPERATORS: dict[str, Operator] = {
    "AveragePool": _average_pool,
    "Col2Im": _columns_to_image,
    "Conv": convolve,
    "ConvTranspose": _convolve_transposed,
    "LpPool": _norm_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _unpool,
}
