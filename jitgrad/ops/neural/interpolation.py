"""Resampling of the axes after (N, C), one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.payloads import Index
from jitgrad.ops import nodes
from jitgrad.ops.arguments import PerAxis, as_float, as_int, as_tuple, per_axis, require_rank
from jitgrad.ops.manipulation import repeat
from jitgrad.ops.neural.pooling import AdaptiveAveragePool
from jitgrad.ops.promotion import as_floating

__all__ = ["interpolate"]

_NAME = "interpolate"
_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}
_NEAREST_OFFSETS = {"nearest": 0.0, "nearest-exact": 0.5}


def _centres(count: int, offset: float, step: float, dtype: DType) -> UOp:
    """Where each of the result's pixels lies among the input's."""
    return (nodes.iota(count).cast(dtype) + offset) * step


def _below(places: UOp, extent: Index) -> UOp:
    return places.cast(dtypes.int64).minimum(nodes.extent_value(extent - 1)).maximum(0)


def _nearest(x: UOp, axis: int, count: int, step: float, offset: float) -> UOp:
    """Places are rounded in float32, as PyTorch's are."""
    times, rest = divmod(count, as_int(_NAME, "an extent", x.shape[axis]))
    if not rest and step == 1 / times:
        return repeat(x, times, axis=axis)
    return nodes.take(x, _below(_centres(count, offset, step, dtypes.float32), x.shape[axis]), axis)


def _linear(x: UOp, axis: int, places: UOp) -> UOp:
    """Whole rows of `x` are blended from memory, or else each would repeat the gathers along the axes after them."""
    x, first = nodes.stored(x) if axis < len(x.shape) - 1 else x, _below(places, x.shape[axis])
    before, after = nodes.take(x, first, axis), nodes.take(x, _below(first + 1, x.shape[axis]), axis)
    share = nodes.along((places - first.cast(x.dtype)).minimum(1), before.shape, axis)
    return before * (1 - share) + after * share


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
    x = input if mode in _NEAREST_OFFSETS else nodes.widen(as_floating(input))
    # Only the last axis is gathered element by element, so it goes first, before the others have grown.
    for axis, (extent, count) in reversed([*enumerate(zip(extents, counts, strict=True), 2)]):
        step = 1 / factors[axis - 2] if factors and not recompute_scale_factor else extent / count
        if count == extent:
            continue
        if mode in _NEAREST_OFFSETS:
            x = _nearest(x, axis, count, step, _NEAREST_OFFSETS[mode])
        elif align_corners:
            x = _linear(x, axis, _centres(count, 0, (extent - 1) / max(count - 1, 1), x.dtype))
        else:
            x = _linear(x, axis, (_centres(count, 0.5, step, x.dtype) - 0.5).maximum(0))
    return x.cast(input.dtype) if input.dtype.is_float else x
