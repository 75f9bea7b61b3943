"""Sliding windows over the last axes of a tensor, which convolution and pooling reduce."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp, affine
from jitgrad.ir.payloads import Index, Shape, Span, Window
from jitgrad.ops import nodes


@dataclass(frozen=True)
class Slide:
    """Along one axis, tap `t` of window `i` is the element `stride * i + dilation * t - before`."""

    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def reach(self) -> int:
        """How many elements lie from a window's first tap to its last."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def tiles(self) -> bool:
        """Whether the windows cover each element once."""
        return self.stride == self.taps == self.reach

    def covered(self, count: Index) -> Index:
        """How many elements lie from the first tap of the first window to the last tap of the last."""
        return self.stride * (count - 1) + self.reach


def window_count(name: str, slide: Slide, extent: Index, after: int) -> Index:
    """How many windows fit along an axis with its padding."""
    padded = slide.before + extent + after
    if affine.upper(padded) < slide.reach:
        raise ValueError(f"{name}: a window that spans {slide.reach} does not fit an axis of {padded} with its padding")
    return affine.maximum((padded - slide.reach) // slide.stride + 1, 0)


def _framed(x: UOp, slides: dict[int, Slide], counts: Shape, fill: UOp | None) -> UOp:
    """`x` cut and padded to just the elements that the windows cover."""
    cuts, borders = {}, {}
    for (axis, slide), count in zip(slides.items(), counts, strict=True):
        covered = slide.covered(count) if slide.reach >= slide.stride else affine.maximum(slide.covered(count), 0)
        skipped, before = affine.minimum(max(-slide.before, 0), x.shape[axis]), max(slide.before, 0)
        kept = affine.minimum(x.shape[axis] - skipped, affine.maximum(covered - before, 0))
        cuts[axis], borders[axis] = Span(skipped, 1, kept), Span(affine.minimum(before, covered), 1, covered)
    return nodes.pad(nodes.shrink(x, cuts), borders, fill)


def windows(x: UOp, slides: Sequence[Slide], counts: Shape, fill: UOp | None = None) -> UOp:
    """`x` with `counts` windows in place of its last axes, and then their taps. Outside `x` lies `fill`, or zero."""
    rank = len(x.shape)
    first = rank - len(slides)
    framed = _framed(x, dict(enumerate(slides, first)), counts, fill)
    taps = tuple(slide.taps for slide in slides)
    if all(slide.tiles for slide in slides):
        tiled = nodes.reshape(framed, x.shape[:first] + sum(zip(counts, taps, strict=True), ()))
        end = len(tiled.shape)
        return nodes.permute(tiled, (*range(first), *range(first, end, 2), *range(first + 1, end, 2)))
    result = nodes.along(framed, framed.shape + taps, 0)
    for number, (slide, count) in enumerate(zip(slides, counts, strict=True)):
        if (slide.taps, slide.stride) != (1, 1):
            window = Window(first + number, rank + number, slide.stride, slide.dilation, count)
            result = UOp(Ops.WINDOW, x.dtype, (result,), window)
    return result
