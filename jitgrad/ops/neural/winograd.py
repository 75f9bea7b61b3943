"""Winograd's algorithm for 3 x 3 convolutions of stride 1, and for their weights' gradients.

Square tiles of the image and the filters are evaluated at a few points, as polynomials. There a convolution is one
matrix product for each point, with up to four times fewer multiplications.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import ceil_div, lower, upper
from jitgrad.ir.payloads import Shape, Span
from jitgrad.ops import nodes
from jitgrad.ops.contraction import contract
from jitgrad.ops.neural.convolution import Convolution, WeightGradient, biased
from jitgrad.ops.neural.windows import Slide, windows

Matrix = Sequence[Sequence[Fraction]]

TAPS = 3
_POINTS = {2: ("0", "1", "-1"), 4: ("0", "5/8", "-5/8", "3/2", "-3/2")}
"""For each size of tile, beside infinity. The second set is exact in binary, and errs by about 1e-6 in float32."""

TRANSFORM_COST = 20
"""Transforming a value, writing it and reading it back, in multiply-adds."""
UNGROUPED_TRANSFORM_COST = 60
"""The same through memory or another core: kernels over an image of run-time size do not run block by block."""
WEIGHT_COST = 26
"""Fetching a transformed weight, which is usually too far from the core to hide behind a few products."""
MIN_GAIN = 1.1
MAX_WIDENED_FILTERS = 128 * 128
"""16-bit weights take up to eight times their memory once transformed, which for this many is 2.4 MB."""
LIKELY_SIDE = 28
"""Of an image whose size is known only at run time: that of a middle layer."""


@dataclass(frozen=True)
class Transforms:
    image: Matrix
    filter: Matrix
    result: Matrix


@cache
def _transforms(tile: int) -> Transforms:
    points = list(map(Fraction, _POINTS[tile]))
    others = [[other for other in points if other != point] for point in points]
    image = [[*_with_roots(roots), Fraction(0)] for roots in others] + [_with_roots(points)]
    scales = [math.prod(point - other for other in roots) for point, roots in zip(points, others, strict=True)]
    filters = [[power / scale for power in row] for row, scale in zip(_powers(points, TAPS), [*scales, 1], strict=True)]
    return Transforms(image, filters, _transposed(_powers(points, tile)))


def _with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    """The coefficients of the polynomial with these roots, from the constant up."""
    coefficients, zero = [Fraction(1)], Fraction(0)
    for root in roots:
        coefficients = [
            high - root * low for high, low in zip([zero, *coefficients], [*coefficients, zero], strict=True)
        ]
    return coefficients


def _powers(points: Sequence[Fraction], count: int) -> Matrix:
    """What evaluates a polynomial at the points, and at infinity."""
    at_infinity = [Fraction(power == count - 1) for power in range(count)]
    return [[point**power for power in range(count)] for point in points] + [at_infinity]


def _transposed(matrix: Matrix) -> Matrix:
    return list(zip(*matrix, strict=True))


def _transform(x: UOp, matrix: Matrix, axes: tuple[int, int]) -> UOp:
    """Apply a matrix along two axes. It is written out, so that its zeros and ones cost nothing."""
    for axis in axes:
        parts, rows = [nodes.narrow(x, axis, place, 1) for place in range(len(matrix[0]))], []
        for row in matrix:
            (factor, total), *rest = sorted(
                ((c, p) for c, p in zip(row, parts, strict=True) if c), key=lambda t: t[0] != 1
            )
            total = total if factor == 1 else total * float(factor)
            for factor, part in rest:
                total = part.fma(float(factor), total)
            rows.append(total)
        x = nodes.concat(rows, axis)
    return x


def _tiles(image: UOp, size: int, stride: int, before: Sequence[int], counts: Shape) -> UOp:
    """(batch, row, column, size, size, channel), read from a padded copy that has the channels last."""
    spans = {axis + 1: Span(before[axis], 1, stride * (counts[axis] - 1) + size) for axis in (0, 1)}
    padded = nodes.stored(nodes.pad(nodes.permute(image, (0, 2, 3, 1)), spans))
    tiles = windows(nodes.permute(padded, (0, 3, 1, 2)), [Slide(size, stride, 1, 0)] * 2, counts)
    return nodes.permute(tiles, (0, 2, 3, 4, 5, 1))


_PLACES, _POINT = ("batch", "row", "column"), ("down", "across")
_OF_IMAGE, _OF_FEATURES = (*_PLACES, *_POINT, "channel"), (*_PLACES, *_POINT, "feature")
_OF_WEIGHT = (*_POINT, "channel", "feature")


def _best_tile(
    batch: int, channels: int, features: int, sides: Shape, fixed_weights: bool, grouped: bool
) -> int | None:
    places = [side if isinstance(side, int) else LIKELY_SIDE for side in sides]
    transform = TRANSFORM_COST if grouped and all(isinstance(side, int) for side in sides) else UNGROUPED_TRANSFORM_COST

    def cost(tile: int) -> float:
        tiles, points = batch * math.prod(-(-extent // tile) for extent in places), (tile + TAPS - 1) ** 2
        each_weight = max(tiles, WEIGHT_COST) + (0 if fixed_weights else 3 * TRANSFORM_COST)
        return points * (channels * features * each_weight + tiles * (channels + features) * transform)

    best = min(_POINTS, key=cost)
    direct = TAPS**2 * channels * features * max(batch * math.prod(places), WEIGHT_COST)
    return best if min(channels, features) >= 16 and cost(best) * MIN_GAIN < direct else None


def winograd(node: UOp, fixed_weights: bool, grouped: bool = True) -> UOp | None:
    """A Convolution or WeightGradient by this algorithm, if it applies and pays.

    With `fixed_weights`, transforming the weights costs nothing at each call. Unless the device runs kernels
    `grouped`, the transformed images pass through its memory.
    """
    operation, (image, other, *bias) = node.arg, node.src
    result = node.shape if isinstance(operation, Convolution) else other.shape
    slides = operation.slides
    plain = len(slides) == 2 and all((s.taps, s.stride, s.dilation) == (TAPS, 1, 1) and s.before >= 0 for s in slides)
    if not plain or operation.groups > 1 or node.dtype is not dtypes.float32 or 0 in (*result, *image.shape):
        return None
    (batch, features, rows, columns), (_, channels, *extents) = result, image.shape
    narrow = isinstance(operation, Convolution) and other.op is Ops.CAST and other.src[0].dtype in dtypes.HALVES
    if narrow and upper(channels * features) > MAX_WIDENED_FILTERS:
        return None
    if any(upper(s.before + n - out) >= TAPS for s, n, out in zip(slides, extents, (rows, columns), strict=True)):
        return None
    tile = _best_tile(max(lower(batch), 1), lower(channels), lower(features), (rows, columns), fixed_weights, grouped)
    if tile is None:
        return None
    transforms, counts = _transforms(tile), (ceil_div(rows, tile), ceil_div(columns, tile))
    patches = _tiles(image, tile + TAPS - 1, tile, [slide.before for slide in slides], counts)
    of_image = nodes.stored(_transform(patches, transforms.image, (3, 4)))
    if isinstance(operation, WeightGradient):
        of_features = _transform(_tiles(other, tile, tile, (0, 0), counts), _transposed(transforms.result), (3, 4))
        sums = contract(of_image, _OF_IMAGE, nodes.stored(of_features), _OF_FEATURES, _OF_WEIGHT)
        gradient = _transform(nodes.stored(sums), _transposed(transforms.filter), (0, 1))
        return nodes.permute(nodes.stored(gradient), (3, 2, 0, 1))
    weight = nodes.stored(_transform(nodes.stored(nodes.permute(other, (2, 3, 1, 0))), transforms.filter, (0, 1)))
    products = nodes.stored(contract(of_image, _OF_IMAGE, weight, _OF_WEIGHT, _OF_FEATURES))
    tiles = nodes.stored(nodes.permute(_transform(products, transforms.result, (3, 4)), (0, 1, 3, 2, 4, 5)))
    whole = nodes.permute(nodes.reshape(tiles, (batch, counts[0] * tile, counts[1] * tile, features)), (0, 3, 1, 2))
    return biased(nodes.shrink(whole, {2: Span(0, 1, rows), 3: Span(0, 1, columns)}), bias)
