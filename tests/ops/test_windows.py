"""Convolution and pooling against loops over the windows."""

import math
import random

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import Ops
from tests.ops.harness import assert_same, lowered, normal, param, run


def taps_inside(place, taps, extents, stride, padding, dilation):
    """The taps of one window that fall inside the image, each with the pixel it falls on."""
    for tap in np.ndindex(*taps):
        pixel = np.multiply(place, stride) + np.multiply(tap, dilation) - padding
        if np.all((pixel >= 0) & (pixel < extents)):
            yield tap, tuple(pixel)


def dense(weight, groups):
    """A grouped weight as one with zeros between the groups."""
    features, channels, *taps = weight.shape
    blocks = np.einsum("gfc...,gh->gfhc...", weight.reshape(groups, -1, channels, *taps), np.eye(groups))
    return blocks.reshape(features, groups * channels, *taps)


@pytest.mark.parametrize("seed", range(60))
def test_convolution_and_its_transpose(seed):
    rng = random.Random(seed)
    rank, groups = rng.randint(1, 2), rng.randint(1, 3)
    taps, stride, dilation, padding, spare = (
        np.array([rng.randint(*limits) for _ in range(rank)]) for limits in [(1, 4), (1, 4), (1, 3), (0, 3), (0, 6)]
    )
    reach = dilation * (taps - 1) + 1
    extents = np.maximum(reach - 2 * padding, 1) + spare
    places, leftover = np.divmod(extents + 2 * padding - reach + stride, stride)
    image, features = normal(2, 2 * groups, *extents), normal(2, 3 * groups, *places)
    weight, bias = normal(3 * groups, 2, *taps), normal(3 * groups)
    forward, backward, matrices = np.zeros_like(features), np.zeros_like(image), dense(weight, groups)
    for place in np.ndindex(*places):
        forward[..., *place] = bias
        for tap, pixel in taps_inside(place, taps, extents, stride, padding, dilation):
            forward[..., *place] += image[..., *pixel] @ matrices[..., *tap].T
            backward[..., *pixel] += features[..., *place] @ matrices[..., *tap]
    settings = {"stride": list(stride), "padding": list(padding), "dilation": list(dilation), "groups": groups}
    assert_same(run(getattr(ops, f"conv{rank}d"), image, weight, bias, **settings), forward)
    transpose = getattr(ops, f"conv_transpose{rank}d")
    assert_same(run(transpose, features, weight, output_padding=list(leftover), **settings), backward)


def test_named_padding_without_a_batch():
    x, weight = normal(1, 7), normal(1, 1, 4)
    assert_same(run(ops.conv1d, x, weight, padding="valid")[0], np.correlate(x[0], weight[0, 0]))
    assert_same(run(ops.conv1d, x, weight, padding="same")[0], np.correlate(np.pad(x[0], (1, 2)), weight[0, 0]))


def products(node):
    return [each.src[0] for each in lowered(node)[0].toposort() if each.op is Ops.REDUCE]


def test_a_transposed_convolution_multiplies_no_inserted_zeros():
    result = ops.conv_transpose2d(param(2, 4, 5, 5), param(4, 6, 3, 3), stride=2, padding=1, output_padding=1)
    assert sum(math.prod(product.shape) for product in products(result)) == 2 * 4 * 5 * 5 * 6 * 3 * 3


def test_phases_that_read_the_same_features_share_a_product():
    assert len(products(ops.conv_transpose2d(param(2, 4, 5, 5), param(4, 6, 8, 8), stride=8))) == 1


@pytest.mark.parametrize(
    ("size", "stride", "padding", "ceil_mode", "places"),
    [
        (2, 2, 0, False, (3, 4)),
        (2, 2, 0, True, (4, 4)),
        (2, 2, 1, True, (4, 5)),
        (3, 2, 1, False, (4, 4)),
        (3, 2, 1, True, (4, 5)),
        (3, 1, 0, False, (5, 6)),
        (1, 3, 0, True, (3, 3)),
    ],
)
def test_pooling(size, stride, padding, ceil_mode, places):
    x = normal(2, 7, 8) - 3
    x[0, 2, 2] = np.nan
    greatest, mean, padded_mean, total = np.zeros((4, 2, *places))
    for place in np.ndindex(*places):
        values = [x[:, *pixel] for _, pixel in taps_inside(place, (size, size), (7, 8), stride, padding, 1)]
        padded = list(taps_inside(place, (size, size), np.add((7, 8), 2 * padding), stride, 0, 1))
        greatest[:, *place], total[:, *place] = np.max(values, 0), np.sum(values, 0)
        mean[:, *place], padded_mean[:, *place] = np.mean(values, 0), np.sum(values, 0) / len(padded)
    assert_same(run(ops.max_pool2d, x, size, stride, padding, ceil_mode=ceil_mode), greatest)
    assert_same(run(ops.avg_pool2d, x, size, stride, padding, ceil_mode), padded_mean)
    assert_same(run(ops.avg_pool2d, x, size, stride, padding, ceil_mode, count_include_pad=False), mean)
    assert_same(run(ops.avg_pool2d, x, size, stride, padding, ceil_mode, divisor_override=3), total / 3)


def test_dilated_pooling_of_integers():
    x = np.int8([[[-5, 9, -7, 9, -6]]])
    assert_same(run(ops.max_pool2d, x, (1, 2), (1, 2), dilation=2), np.int8([[[-5, -6]]]))


def test_windows_that_tile_are_reshapes():
    assert Ops.WINDOW not in {node.op for node in lowered(ops.max_pool2d(param(1, 7, 8), 2))[0].toposort()}


@pytest.mark.parametrize("size", [(1, 1), (3, 4), (4, 3), (6, 8), (7, 11), (None, 2)])
def test_adaptive_pooling(size):
    x, counts = normal(2, 3, 6, 8), (size[0] or 6, size[1])
    expected = np.zeros((2, 3, *counts))
    for place in np.ndindex(*counts):
        runs = [slice(i * n // k, -(-(i + 1) * n // k)) for i, n, k in zip(place, (6, 8), counts, strict=True)]
        expected[..., *place] = x[..., *runs].mean((-1, -2))
    assert_same(run(ops.adaptive_avg_pool2d, x, size), expected)
