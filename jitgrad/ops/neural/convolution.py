"""Convolution, its transpose and its weights' gradient: three composites, each of whose gradients are the other two.

An image is (batch, channels, *places) and a weight is (features, channels of a group, *taps). A convolution takes an
image to features, and its transpose takes features back to an image.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import product

from jitgrad.ir import UOp, affine
from jitgrad.ir.payloads import Composite, Index, Shape, Span
from jitgrad.ops import nodes
from jitgrad.ops.arguments import PerAxis, as_int, per_axis, require_shape
from jitgrad.ops.contraction import Labels, contract
from jitgrad.ops.elementwise import add
from jitgrad.ops.neural.windows import Slide, window_count, windows
from jitgrad.ops.promotion import promote

__all__ = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"]


@dataclass(frozen=True)
class Sliding(Composite):
    """What the three composites share."""

    slides: tuple[Slide, ...]
    groups: int

    def grouped(self, x: UOp, axis: int) -> UOp:
        """`x` with an axis split into groups, if there are several."""
        if self.groups == 1:
            return x
        return nodes.reshape(x, (*x.shape[:axis], self.groups, x.shape[axis] // self.groups, *x.shape[axis + 1 :]))

    def labels(self) -> tuple[Labels, Labels, Labels]:
        """Those of the image's windows, of the weight and of the features, each split into groups."""
        group = ("group",) * (self.groups > 1)
        places, taps = ([(kind, axis) for axis in range(len(self.slides))] for kind in ("place", "tap"))
        image = ("batch", *group, "channel", *places, *taps)
        return image, (*group, "feature", "channel", *taps), ("batch", *group, "feature", *places)


def biased(x: UOp, bias: list[UOp]) -> UOp:
    return add(x, nodes.along(bias[0], x.shape, 1)) if bias else x


@dataclass(frozen=True)
class Convolution(Sliding):
    """The sources are the image, the weight and perhaps a bias."""

    def decompose(self, *sources: UOp) -> UOp:
        image, weight, *bias = sources
        of_image, of_weight, of_features = self.labels()
        patches = windows(self.grouped(image, 1), self.slides, self.shape[2:])
        features = contract(patches, of_image, self.grouped(weight, 0), of_weight, of_features)
        return biased(nodes.reshape(features, self.shape), bias)


@dataclass(frozen=True)
class WeightGradient(Sliding):
    """The sources are the image and the features' gradient."""

    def decompose(self, *sources: UOp) -> UOp:
        image, features = sources
        of_image, of_weight, of_features = self.labels()
        patches = windows(self.grouped(image, 1), self.slides, features.shape[2:])
        return nodes.reshape(contract(self.grouped(features, 1), of_features, patches, of_image, of_weight), self.shape)


@dataclass(frozen=True)
class _Phases:
    """Neighbouring remainders of an image's places by the stride, which one window over the features serves.

    Phase `p` of them meets the taps `first + p`, `first + p + step`, and so on. `slide` runs through those backward.
    """

    count: int
    first: int
    step: int
    slide: Slide


def _phases(slide: Slide) -> list[_Phases]:
    shared = math.gcd(slide.stride, slide.dilation)
    runs: list[_Phases] = []
    for phase in range(slide.stride):
        taps = [tap for tap in range(slide.taps) if (slide.dilation * tap - slide.before - phase) % slide.stride == 0]
        before = (slide.dilation * taps[-1] - slide.before - phase) // slide.stride if taps else 0
        back = Slide(len(taps), 1, slide.dilation // shared, before)
        if runs and runs[-1].slide == back and (not taps or taps[0] == runs[-1].first + runs[-1].count):
            runs[-1] = replace(runs[-1], count=runs[-1].count + 1)
        else:
            runs.append(_Phases(1, taps[0] if taps else 0, slide.stride // shared, back))
    return runs


@dataclass(frozen=True)
class TransposedConvolution(Sliding):
    """The sources are the features, the weight and perhaps a bias.

    Each phase of the image is a convolution of stride 1 with some of the taps, so no zeros are inserted or multiplied.
    """

    def decompose(self, *sources: UOp) -> UOp:
        features, weight, *bias = sources
        steps = tuple(affine.ceil_div(n, slide.stride) for n, slide in zip(self.shape[2:], self.slides, strict=True))
        runs = [_phases(slide) for slide in self.slides]
        pieces = [self._piece(features, weight, phases, steps) for phases in product(*runs)]
        for axis, size in reversed(list(enumerate(map(len, runs)))):
            pieces = [nodes.concat(pieces[at : at + size], 3 + 2 * axis) for at in range(0, len(pieces), size)]
        whole = tuple(count * slide.stride for count, slide in zip(steps, self.slides, strict=True))
        image = nodes.reshape(pieces[0], self.shape[:2] + whole)
        return biased(nodes.shrink(image, {axis: Span(0, 1, n) for axis, n in enumerate(self.shape)}), bias)

    def _piece(self, features: UOp, weight: UOp, phases: tuple[_Phases, ...], steps: Shape) -> UOp:
        """Some phases of the image, with a step and a phase in place of each axis."""
        rank, (batch, channels) = len(phases), self.shape[:2]
        counts, slides = tuple(run.count for run in phases), tuple(run.slide for run in phases)
        if any(slide.taps == 0 for slide in slides):
            piece = nodes.full((batch, channels, *counts, *steps), 0, features.dtype)
        else:
            convolution = Convolution((batch, channels * math.prod(counts), *steps), slides, self.groups)
            piece = nodes.composite(convolution, features, self._turned(weight, phases))
            piece = nodes.reshape(piece, (batch, channels, *counts, *steps))
        return nodes.permute(piece, (0, 1, *(2 + axis + shift for axis in range(rank) for shift in (rank, 0))))

    def _turned(self, weight: UOp, phases: tuple[_Phases, ...]) -> UOp:
        """The weight that takes features to each channel's phases, with their taps flipped."""
        rank, counts = len(phases), tuple(run.count for run in phases)
        picks = [Slide(run.slide.taps, 1, run.step, -run.first) for run in phases]
        picked = self.grouped(nodes.flip(windows(weight, picks, counts), range(2 + rank, 2 + 2 * rank)), 0)
        order = list(range(len(picked.shape)))
        order.insert(-rank, order.pop(self.groups > 1))
        shape = (self.shape[1] * math.prod(counts), weight.shape[0] // self.groups, *picked.shape[-rank:])
        return nodes.reshape(nodes.permute(picked, order), shape)


def _batched(name: str, rank: int, input: UOp, weight: UOp, groups: int) -> UOp:
    if len(input.shape) not in (rank + 1, rank + 2):
        raise ValueError(f"{name}: the input needs {rank + 2} axes, or {rank + 1} without a batch, not {input.shape}")
    if len(weight.shape) != rank + 2 or 0 in weight.shape[2:]:
        raise ValueError(f"{name}: the weight needs {rank + 2} axes and at least one tap, not shape {weight.shape}")
    if as_int(name, "groups", groups) < 1 or weight.shape[0] % groups != 0:
        raise ValueError(f"{name}: a weight of shape {weight.shape} does not divide into {groups} groups")
    return input if len(input.shape) == rank + 2 else nodes.insert_axis(input, 0)


def _require_channels(name: str, x: UOp, weight: UOp, channels: Index) -> None:
    if x.shape[1] != channels:
        advice = ". Move them from the last axis with moveaxis(-1, 1)" * (x.shape[-1] == channels)
        raise ValueError(
            f"{name}: a weight of shape {weight.shape} takes {channels} channels, not {x.shape[1]}: the input, read as "
            f"(batch, channels, ...), is {x.shape}{advice}"
        )


def _slides(name: str, weight: UOp, stride: PerAxis, padding: PerAxis, dilation: PerAxis) -> tuple[Slide, ...]:
    taps = [as_int(name, "the kernel's size", extent) for extent in weight.shape[2:]]
    settings = (("stride", stride, 1), ("dilation", dilation, 1), ("padding", padding, 0))
    return tuple(map(Slide, taps, *(per_axis(name, what, value, len(taps), least) for what, value, least in settings)))


def _applied(name: str, operation: Sliding, x: UOp, weight: UOp, bias: UOp | None, rank: int) -> UOp:
    """The operation's result, without a batch axis unless the user's input, of this rank, had one."""
    require_shape(name, "bias", bias, operation.shape[1:2])
    result = nodes.composite(operation, *promote(name, x, weight, *([] if bias is None else [bias])))
    return nodes.reshape(result, result.shape[-rank:])


def _convolve(
    rank: int,
    input: UOp,
    weight: UOp,
    bias: UOp | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
) -> UOp:
    name = f"conv{rank}d"
    x = _batched(name, rank, input, weight, groups)
    _require_channels(name, x, weight, weight.shape[1] * int(groups))
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or integers, not {padding!r}")
    slides = _slides(name, weight, stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str) and padding == "same":
        if any(slide.stride != 1 for slide in slides):
            raise ValueError(f"{name}: padding='same' needs a stride of 1, not {stride}")
        slides, places = tuple(replace(slide, before=(slide.reach - 1) // 2) for slide in slides), x.shape[2:]
    else:
        places = tuple(window_count(name, slide, n, slide.before) for slide, n in zip(slides, x.shape[2:], strict=True))
    operation = Convolution((x.shape[0], weight.shape[0], *places), slides, int(groups))
    return _applied(name, operation, x, weight, bias, len(input.shape))


def _transpose(
    rank: int,
    input: UOp,
    weight: UOp,
    bias: UOp | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> UOp:
    name = f"conv_transpose{rank}d"
    x = _batched(name, rank, input, weight, groups)
    _require_channels(name, x, weight, weight.shape[0])
    slides, extras = (
        _slides(name, weight, stride, padding, dilation),
        per_axis(name, "output_padding", output_padding, rank, 0),
    )
    places: list[Index] = []
    for slide, count, extra in zip(slides, x.shape[2:], extras, strict=True):
        if extra >= max(slide.stride, slide.dilation):
            raise ValueError(f"{name}: output_padding {output_padding} must be below the stride or the dilation")
        if affine.upper(extent := slide.covered(count) - 2 * slide.before + extra) < 1:
            raise ValueError(f"{name}: padding {padding} leaves nothing of the result for shape {input.shape}")
        places.append(affine.maximum(extent, 0))
    operation = TransposedConvolution((x.shape[0], weight.shape[1] * int(groups), *places), slides, int(groups))
    return _applied(name, operation, x, weight, bias, len(input.shape))


def conv1d(
    input: UOp,
    weight: UOp,
    bias: UOp | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> UOp:
    """The cross-correlation of (N, C, L) or (C, L) with a weight (features, C / groups, taps).

    `padding` is a number of zeros on each side, "valid" for none, or "same" to keep the length.
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: UOp,
    weight: UOp,
    bias: UOp | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> UOp:
    """The cross-correlation of (N, C, H, W) or (C, H, W) with a weight (features, C / groups, height, width).

    `padding` is a number of zeros on each side, "valid" for none, or "same" to keep the size.
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: UOp,
    weight: UOp,
    bias: UOp | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> UOp:
    """The transpose of `conv1d`, for (N, C, L) or (C, L) and a weight (C, features / groups, taps)."""
    return _transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: UOp,
    weight: UOp,
    bias: UOp | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> UOp:
    """The transpose of `conv2d`, for (N, C, H, W) or (C, H, W) and a weight (C, features / groups, height, width)."""
    return _transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)
