"""Winograd's convolution is chosen where it pays, and stays within 1e-5 of float64 by norm."""

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.autodiff import gradients
from jitgrad.engine import Compiled
from jitgrad.ir import Ops, UOp
from jitgrad.ops.neural.winograd import winograd
from tests.engine.running import call, expected, job_for, param, randn, trace


def convolve(padding):
    def build(*arrays):
        leaves = [UOp(Ops.LEAF, each.dtype, (each,), number) for number, each in enumerate(arrays)]
        result = ops.conv2d(*leaves, padding=padding)
        return result, *gradients([result], [ops.detach(result)], leaves)

    return build


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(
    ("image", "features", "padding"),
    [((2, 128, 29, 31), 120, 1), ((8, 96, 18, 17), 130, 0), ((40, 256, 6, 5), 200, 1), ((3, 100, 22, 22), 128, (2, 0))],
)
def test_values_and_gradients(image, features, padding, offset):
    arrays = [randn(*image) + offset, randn(features, image[1], 3, 3), randn(features)]
    function = trace(convolve(padding), *arrays)
    assert winograd(function.results[0], fixed_weights=False) is not None
    exact = [array.astype(np.float64) for array in arrays]
    wanted = call(Compiled(job_for(trace(convolve(padding), *exact))), exact)
    for ours, theirs in zip(call(Compiled(job_for(function)), arrays), wanted, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)


def test_both_tile_sizes_agree_with_the_definition():
    for image in ((1, 64, 30, 30), (1, 512, 7, 8)):
        arrays = [randn(*image), randn(image[1], image[1], 3, 3)]
        direct = trace(lambda x, w: ops.conv2d(x, w, padding=1), *arrays)
        fast = trace(lambda x, w: winograd(ops.conv2d(x, w, padding=1), fixed_weights=True), *arrays)
        (ours,), (theirs,) = call(Compiled(job_for(fast)), arrays), expected(direct, arrays)
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("image", "weight", "settings"),
    [
        ((1, 3, 64, 64), (64, 3, 3, 3), {}),
        ((1, 64, 3, 3), (64, 64, 3, 3), {}),
        ((1, 64, 32, 32), (64, 64, 5, 5), {}),
        ((1, 64, 32, 32), (64, 64, 3, 3), {"stride": 2}),
        ((1, 64, 32, 32), (64, 32, 3, 3), {"groups": 2}),
    ],
)
def test_where_it_does_not_apply_or_pay(image, weight, settings):
    assert winograd(ops.conv2d(param(0, image), param(1, weight), **settings), fixed_weights=True) is None
