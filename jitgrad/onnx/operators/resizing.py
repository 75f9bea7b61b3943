"""Resize and Upsample, one axis at a time. Places are computed in the image's own precision, float32 at least."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

from jitgrad import ops
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.payloads import Index
from jitgrad.onnx.extents import follows
from jitgrad.onnx.operators.common import chosen
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Setting, Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axes, as_int

_TIE = 1e-6  # a few float32 roundings, by which a place that lies halfway may miss that
_LARGEST_DENOMINATOR = 1024  # of the fraction that a scale stands for; audio is thinned out by a few hundred


@dataclass(frozen=True)
class _Axis:
    """`scale` is None where only run-time extents give it. The region runs from `start` to `end`, as shares."""

    extent: Index
    count: Index
    scale: float | None
    start: float
    end: float

    def sources(self, transformation: str, dtype: DType) -> UOp:
        """Where each of the result's pixels lies among the input's."""
        old, new = nodes.extent_value(self.extent, dtype), nodes.extent_value(self.count, dtype)
        scale, places = (
            new / old if self.scale is None else UOp.const(dtype, self.scale),
            nodes.iota(self.count).cast(dtype),
        )
        centres, spread = (places + 0.5) / scale - 0.5, places * (old - 1) / (new - 1).maximum(1)
        formulas = {
            "align_corners": spread,
            "asymmetric": places / scale,
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (old - new / scale) / 2,
            "pytorch_half_pixel": (new > 1).where(centres, 0),
            "tf_crop_and_resize": (new > 1).where(spread, (old - 1) / 2) * (self.end - self.start)
            + (old - 1) * self.start,
            "tf_half_pixel_for_nn": (places + 0.5) / scale,
        }
        return chosen("coordinate_transformation_mode", transformation, formulas)


_ROUNDINGS: dict[str, Callable[[UOp], UOp]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - (0.5 + _TIE)),
    "round_prefer_ceil": lambda x: ops.floor(x + (0.5 + _TIE)),
    "floor": ops.floor,
    "ceil": ops.ceil,
}
_REPEATS = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (centres, f"round_prefer_{way}")
        for centres in ("half_pixel", "pytorch_half_pixel")
        for way in ("floor", "ceil")
    ),
}
"""The ways in which a whole scale repeats each pixel."""


def _linear_weight(distance: UOp) -> UOp:
    return (1 - abs(distance)).maximum(0)


def cubic_weight(distance: UOp, a: float = -0.75) -> UOp:
    """Keys' cubic convolution kernel."""
    x = abs(distance)
    return (x <= 1).where((x * (a + 2) - (a + 3)) * x * x + 1, (x < 2).where((((x - 5) * x + 8) * x - 4) * a, 0))


def clamped(places: UOp, extent: Index) -> UOp:
    """Whole numbers as places in range. NaN becomes any of those."""
    return places.cast(dtypes.int64).minimum(nodes.extent_value(extent - 1)).maximum(0)


def _blended(x: UOp, axis: int, sources: UOp, kernel: Callable[[UOp], UOp], reach: int, exclude: bool) -> UOp:
    """Whole rows of `x` are blended from memory, or else each would repeat the gathers along the axes after them."""
    x, extent = nodes.stored(x) if axis < len(x.shape) - 1 else x, x.shape[axis]
    taps = [ops.floor(sources) + offset for offset in range(1 - reach, reach + 1)]
    weights = [kernel(tap - sources) for tap in taps]
    if exclude:
        weights = [
            clamped(tap, extent).cast(tap.dtype).eq(tap).where(w, 0) for tap, w in zip(taps, weights, strict=True)
        ]
    total, rows = reduce(ops.add, weights), [nodes.take(x, clamped(tap, extent), axis) for tap in taps]
    return reduce(
        ops.add, (row * nodes.along(w / total, row.shape, axis) for row, w in zip(rows, weights, strict=True))
    )


def _scaled(extent: Index, scale: float) -> Index:
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale must be above 0, not {scale}")

    def count(extent: int) -> int:
        return int(dtypes.float32.convert(extent * scale))

    ratio = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    formula = extent * ratio.numerator // ratio.denominator
    if not isinstance(extent, int) and follows(formula, count, extent):
        return formula
    return count(as_int("scales", "an extent", extent))


def _targets(
    step: Step, extents: Sequence[Index], scales: Setting | None, sizes: UOp | None, policy: str
) -> list[tuple[Index, float | None]]:
    """The count and the scale of each axis."""
    factors, counts = () if scales is None else step.floats(scales), () if sizes is None else step.indices(sizes)
    if sorted((len(factors), len(counts))) != [0, len(extents)]:
        raise ValueError(f"it needs either scales or sizes for {len(extents)} axes, not {factors} and {counts}")
    if factors:
        return [(_scaled(extent, factor), factor) for extent, factor in zip(extents, factors, strict=True)]
    ratios = [_ratio(count, extent) for count, extent in zip(counts, extents, strict=True)]
    if pick := chosen("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}):
        fixed = [as_int("sizes", "an extent", extent) for extent in extents]
        scale = pick(count / extent for count, extent in zip(step.integers(counts), fixed, strict=True))
        return [(int(extent * scale + 0.5), scale) for extent in fixed]
    return list(zip(counts, ratios, strict=True))


def _ratio(count: Index, extent: Index) -> float | None:
    if isinstance(count, int) and isinstance(extent, int):
        return count / extent if extent else 1.0
    return whole if isinstance(whole := count // extent, int) and whole * extent == count else None


def _resize(
    step: Step,
    x: UOp,
    roi: UOp | None = None,
    scales: Setting | None = None,
    sizes: UOp | None = None,
    *,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> UOp:
    along, way = as_axes("axes", axes, len(x.shape)), coordinate_transformation_mode
    targets = _targets(step, [x.shape[axis] for axis in along], scales, sizes, keep_aspect_ratio_policy)
    crops = way == "tf_crop_and_resize"
    region = step.floats(roi) if crops and roi is not None else (0.0,) * len(along) + (1.0,) * len(along)
    wide = dtypes.float64 if x.dtype is dtypes.float64 else dtypes.float32
    kernels = {"nearest": None, "linear": (_linear_weight, 1), "cubic": (lambda x: cubic_weight(x, cubic_coeff_a), 2)}
    blend: Any = chosen("mode", mode, kernels)
    result, inside = x.cast(wide) if blend else x, []
    # Only the last axis is gathered element by element, so it goes first, before the others have grown.
    for number, axis in sorted(enumerate(along), key=lambda pair: -pair[1]):
        line = _Axis(x.shape[axis], *targets[number], region[number], region[number + len(along)])
        if (line.scale, line.start, line.end) == (1, 0, 1):
            continue
        sources = line.sources(way, wide)
        inside += [(axis, (sources >= 0) & (sources <= nodes.extent_value(line.extent - 1, wide)))] * crops
        if blend:
            kernel, reach = _stretched(blend[0], blend[1], line, antialias)
            result = _blended(result, axis, sources, kernel, reach, bool(exclude_outside))
        elif (way, nearest_mode) in _REPEATS and line.scale and line.scale % 1 == 0:
            result = ops.repeat(result, int(line.scale), axis)
        else:
            nearest = chosen("nearest_mode", nearest_mode, _ROUNDINGS)(sources)
            result = nodes.take(result, clamped(nearest, line.extent), axis)
    for axis, mask in inside:
        result = ops.where(nodes.along(mask, result.shape, axis), result, extrapolation_value)
    if blend and x.dtype.is_integer:
        result = ops.clip(ops.round(result), x.dtype.lowest, x.dtype.highest)
    return result.cast(x.dtype)


def _stretched(
    kernel: Callable[[UOp], UOp], reach: int, line: _Axis, antialias: int
) -> tuple[Callable[[UOp], UOp], int]:
    """Against aliasing, the kernel widens as the image shrinks."""
    if not antialias:
        return kernel, reach
    scale = min(line.scale or as_int("sizes", "a size", line.count) / as_int("sizes", "an extent", line.extent), 1)
    return lambda distance: kernel(distance * scale), math.ceil(reach / scale)


def _upsample(step: Step, x: UOp, scales: Setting, mode: str = "nearest") -> UOp:
    """Also the first version of Resize, which rounds up along the axes that shrink."""
    factors = step.floats(scales)
    settings: dict[str, Any] = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "asymmetric"}
    x = _resize(step, x, None, [min(factor, 1) for factor in factors], nearest_mode="ceil", **settings)
    return _resize(step, x, None, [max(factor, 1) for factor in factors], nearest_mode="floor", **settings)


def _resize_by_version(step: Step, *inputs: Any, **settings: Any) -> UOp:
    return _resize(step, *inputs, **settings) if step.version > 10 else _upsample(step, *inputs, **settings)


OPERATORS: dict[str, Operator] = {
    "Resize": _resize_by_version,
    "Upsample": _upsample,
}
