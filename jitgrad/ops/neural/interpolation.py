"""Resampling of the axes after (N, C), one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import upper
from jitgrad.ir.payloads import Composite, Index
from jitgrad.ir.shapes import with_extent
from jitgrad.ops import nodes
from jitgrad.ops.arguments import PerAxis, as_float, as_int, as_tuple, per_axis, require_rank
from jitgrad.ops.manipulation import repeat
from jitgrad.ops.neural.pooling import AdaptiveAveragePool
from jitgrad.ops.promotion import as_floating

__all__ = ["interpolate"]

_NAME = "interpolate"
_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}
_NEAREST_OFFSETS = {"nearest": 0.0, "nearest-exact": 0.5}
PLACE_ERROR = 2**-21
"""Of a place, relative to the extent: its five roundings to float32, with room to spare."""


@dataclass(frozen=True)
class Resample(Composite):
    """Along an axis, pixel `i` of the result lies at `(i + offset) * step - shift` among the source's.

    It takes the pixel below that place, or `blends` that with the next.
    """

    axis: int
    step: float
    offset: float
    shift: float = 0
    blends: bool = True

    def taps(self, pixels: UOp, extent: Index, dtype: DType) -> list[tuple[UOp, UOp]]:
        """The source's pixels that some of the result's take, with their shares. Places round as PyTorch's do."""
        places = (pixels.cast(dtype if self.blends else dtypes.float32) + self.offset) * self.step
        places, last = (places - self.shift).maximum(0), nodes.extent_value(extent - 1, dtypes.int32)
        first = places.cast(dtypes.int32).minimum(last).maximum(0)
        if not self.blends:
            return [(first, nodes.full(pixels.shape, 1, dtype))]
        share = (places - first.cast(dtype)).minimum(1)
        return [(first, 1 - share), ((first + 1).minimum(last), share)]

    def decompose(self, *sources: UOp) -> UOp:
        (x,), axis = sources, self.axis
        taps = self.taps(nodes.iota(self.shape[axis]), x.shape[axis], x.dtype)
        taken = [nodes.take(x, _table(pixels), axis) for pixels, _ in taps]
        if not self.blends:
            return taken[0]
        before, after = (nodes.along(nodes.stored(share), self.shape, axis) for _, share in taps)
        return taken[0] * before + taken[1] * after

    def transposed(self, gradient: UOp, extent: int) -> UOp:
        """The gradient of the source: each of its pixels gathers from the few of the result's that may take it."""
        axis, count = self.axis, self.shape[self.axis]
        reach = 1 + self.blends + 2 * (slack := (extent + 1) * PLACE_ERROR)
        width = min(int(reach / self.step) + 1, upper(count)) if self.step else count
        own = nodes.positions((width, extent), 1)
        lowest = (own.cast(dtypes.float64) + (self.shift - self.blends - slack)) / (self.step or 1) - self.offset
        first = (lowest.unary(Ops.FLOOR).cast(dtypes.int32) + 1).minimum(
            nodes.extent_value(count - width, dtypes.int32)
        )
        takers = first.maximum(0) + nodes.positions(own.shape, 0).cast(dtypes.int32)
        taps = [(pixels.cast(own.dtype).eq(own), share) for pixels, share in self.taps(takers, extent, gradient.dtype)]
        shares = nodes.stored(reduce(add, (takes.where(share, 0) for takes, share in taps)))
        terms = nodes.take(gradient, _table(takers), axis)
        shares = nodes.along(shares, terms.shape, axis)
        return nodes.drop_axes(nodes.reduce(Ops.ADD, shares.ne(0).where(terms * shares, 0), (axis,)), (axis,))


def _table(pixels: UOp) -> UOp:
    """Indices that are worked out once for all the rows, and kept narrow."""
    return nodes.stored(pixels).cast(dtypes.int64)


def _factors(scale_factor: float | Sequence[float], rank: int) -> list[float]:
    factors = [as_float(_NAME, "scale_factor", each) for each in as_tuple(scale_factor)]
    if len(factors) not in (1, rank) or not all(0 < factor < math.inf for factor in factors):
        raise ValueError(f"{_NAME}: scale_factor must be above 0, once or for each of {rank} axes, not {scale_factor}")
    return factors * (rank // len(factors))


def _check_mode(x: UOp, mode: str, align_corners: bool | None) -> None:
    if mode not in (modes := (*_NEAREST_OFFSETS, *_LINEAR_RANKS, "area")):
        raise ValueError(f"{_NAME}: unknown mode {mode!r}; the modes are {', '.join(modes)}")
    if mode not in _LINEAR_RANKS and align_corners is not None:
        raise ValueError(f"{_NAME}: mode {mode!r} takes no align_corners")
    if mode in _LINEAR_RANKS and len(x.shape) != (rank := _LINEAR_RANKS[mode] + 2):
        raise ValueError(f"{_NAME}: mode {mode!r} needs an input of {rank} dimensions, not one of shape {x.shape}")


def interpolate(
    input: UOp,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> UOp:
    """`input` at another resolution. With `align_corners` the centres of the outermost pixels stay where they are."""
    require_rank(_NAME, input, 3)
    _check_mode(input, mode, align_corners)
    extents = [as_int(_NAME, "an extent", extent) for extent in input.shape[2:]]
    if size is not None and scale_factor is None:
        factors, counts = None, per_axis(_NAME, "size", size, len(extents), 1)
    elif size is None and scale_factor is not None:
        factors = _factors(scale_factor, len(extents))
        counts = tuple(int(extent * factor) for extent, factor in zip(extents, factors, strict=True))
    else:
        raise ValueError(f"{_NAME}: give either size or scale_factor")
    if 0 in extents or 0 in counts:
        raise ValueError(f"{_NAME}: cannot resample shape {input.shape} to {counts}, since both need some pixels")
    if mode == "area":
        return nodes.composite(AdaptiveAveragePool((*input.shape[:2], *counts)), as_floating(input))
    if max(*extents, *counts) >= 2**31:
        raise ValueError(f"{_NAME}: cannot resample shape {input.shape} to {counts}: an axis must be under 2**31 long")
    x = input if mode in _NEAREST_OFFSETS else nodes.widen(as_floating(input))
    # Only the last axis is gathered element by element, so it goes first, before the others have grown.
    for axis, (extent, count) in reversed([*enumerate(zip(extents, counts, strict=True), 2)]):
        step = 1 / factors[axis - 2] if factors and not recompute_scale_factor else extent / count
        if count == extent:
            continue
        shape, (times, rest) = with_extent(x.shape, axis, count), divmod(count, extent)
        if mode in _NEAREST_OFFSETS and not rest and step == 1 / times:
            x = repeat(x, times, axis=axis)
        elif mode in _NEAREST_OFFSETS:
            x = nodes.composite(Resample(shape, axis, step, _NEAREST_OFFSETS[mode], blends=False), x)
        elif align_corners:
            x = nodes.composite(Resample(shape, axis, (extent - 1) / max(count - 1, 1), 0), x)
        else:
            x = nodes.composite(Resample(shape, axis, step, 0.5, 0.5), x)
    return x.cast(input.dtype) if input.dtype.is_float else x
