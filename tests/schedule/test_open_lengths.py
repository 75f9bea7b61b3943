"""Attention, products and convolutions whose batch or length is known only at run time."""

import math
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine import Compiled
from jitgrad.ir import Ops
from jitgrad.ir.affine import evaluate, size
from jitgrad.ir.payloads import Function
from jitgrad.schedule.plan import Group
from tests.engine.running import TARGETS, assert_close, call, expected, job_for, param, randn, run_interpreted
from tests.schedule.test_grouping import by_hand, skips_blocks, with_gradients
from tests.schedule.test_kernel_counts import TARGET

B, N, M = (size(name, 1) for name in "bnm")


def compile_for(build, *shapes, target=TARGET, constants=()):
    params = tuple(param(number, shape) for number, shape in enumerate(shapes))
    results = build(*params)
    function = Function(params, results if isinstance(results, tuple) else (results,))
    return Compiled(job_for(function, replace(target, cores=2), constants=constants))


def arrays_for(compiled, sizes):
    shapes = ([evaluate(extent, sizes) for extent in each.shape] for each in compiled.job.function.params)
    return [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def check_at(compiled, **sizes):
    arrays = arrays_for(compiled, sizes)
    assert_close(call(compiled, arrays, sizes), expected(compiled.job.function, arrays, sizes))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_of_any_length_is_one_pass(causal, target):
    compiled = compile_for(lambda *x: by_hand(*x, causal), (B, 2, N, 16), *[(B, 2, M, 16)] * 2, target=target)
    few, many = compiled.plan.steps
    assert all(isinstance(group, Group) and skips_blocks(group) == causal for group in (few, many))
    for b, n, m in (1, 1, 1), (2, 5, 7), (1, 64, 33), (3, 70, 130), (1, 131, 600):
        check_at(compiled, b=b, n=n, m=m)


def test_its_memory_grows_with_the_length_and_not_its_square():
    (group,) = compile_for(ops.scaled_dot_product_attention, *[(N, 64)] * 3).plan.steps
    assert sum(evaluate(memory.arg.size, {"n": 16_000}) for memory in group.local) * 4 < 10 << 20


def test_keys_too_many_for_a_workers_scratch():
    check_at(compile_for(ops.scaled_dot_product_attention, (2, N, 2), *[(2, M, 2)] * 2), n=5, m=140_000)


def test_its_tiles_stay_inside_their_buffers():
    compiled = compile_for(lambda *x: by_hand(*x, True), *[(2, N, 8)] * 3)
    arrays = arrays_for(compiled, sizes := {"n": 67})
    found = run_interpreted(compiled.job, arrays, sizes, tiles=True)
    assert_close(found, expected(compiled.job.function, arrays, sizes))


def test_its_gradient():
    attend = with_gradients(lambda *x: ops.scaled_dot_product_attention(*x, is_causal=True))
    compiled = compile_for(attend, *[(B, 2, N, 16)] * 3)
    for b, n in (1, 1), (2, 9), (1, 150):
        check_at(compiled, b=b, n=n)


def test_long_attention_over_any_batch_is_one_pass():
    compiled = compile_for(ops.scaled_dot_product_attention, *[(B, 4, 300, 16)] * 3)
    assert [type(step) for step in compiled.plan.steps] == [Group]
    check_at(compiled, b=1)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_layers_keep_both_threads_busy_from_one_row_up(target):
    def layers(x, first, second):
        return ops.matmul(ops.gelu(ops.matmul(x, first)), second)

    compiled = compile_for(layers, (B, N, 200), (200, 600), (600, 200), target=target, constants=(1, 2))
    assert len(compiled.kernels) == 2
    assert all(evaluate(kernel.tasks, {"b": 1, "n": 1}) >= 2 for kernel in compiled.kernels)
    for b, n in *((1, n) for n in range(1, 16)), (1, 129), (3, 87), (2, 193):
        check_at(compiled, b=b, n=n)


@pytest.mark.parametrize("taps", [1, 3])
def test_a_batch_of_one_image_keeps_both_threads_busy(taps):
    def layer(x, weight):
        return ops.max_pool2d(ops.relu(ops.conv2d(x, weight, padding=taps // 2)), 2)

    compiled = compile_for(layer, (B, 64, 56, 56), (64, 64, taps, taps), constants=(1,))
    largest = sorted(compiled.kernels, key=lambda kernel: kernel.cycles)[len(compiled.kernels) // 2 :]
    assert all(evaluate(kernel.tasks, {"b": 1}) >= 2 for kernel in largest)
    check_at(compiled, b=1)
    check_at(compiled, b=2)


def random_weighing(choose, query, key, value):
    """Scores under a band of any slant, weighed in some way, and multiplied again."""
    scores = ops.matmul(query, ops.matrix_transpose(key))
    ones = ops.ones(scores.shape[-2:], dtype="bool")
    below, above = ops.tril(ones, k=choose.choice([0, 5, -70])), ops.triu(ones, k=choose.choice([-40, 3]))
    seen = choose.choice([below, above, ops.logical_and(below, above), ones])
    if choose.random() < 0.6:
        weights = ops.softmax(ops.where(seen, scores, choose.choice([-math.inf, -math.inf, -2.0])))
    else:
        weights = ops.where(seen, ops.tanh(scores), choose.choice([0.0, 0.0, 1.0]))
    result = choose.choice([ops.matmul(weights, value), ops.matmul(ops.matrix_transpose(weights), query)])
    return choose.choice(
        [result, result, (result, weights), (result, ops.sum(weights, axis=-1)), ops.max(weights, axis=-1)]
    )


def test_random_chains(seeds=range(10)):
    groups = 0
    for seed in seeds:
        choose = random.Random(seed)
        batch, rows, keys = choose.choice([(), (B,), (3,), (B, 2)]), choose.choice([N, N, 300]), choose.choice([N, M])
        shapes = (*batch, rows, 12), (*batch, keys, 12), (*batch, keys, choose.choice([12, 40]))
        compiled = compile_for(partial(random_weighing, choose), *shapes, target=choose.choice(list(TARGETS.values())))
        groups += any(isinstance(step, Group) for step in compiled.plan.steps)
        for most in (9, 70, 300):
            with np.errstate(invalid="ignore"):
                check_at(compiled, b=choose.randint(1, 3), n=choose.randint(1, most), m=choose.randint(1, most))
    assert groups >= len(seeds) / 4


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_rows_on_either_side_of_each_kind_of_length(target):
    compiled = compile_for(lambda x: (ops.softmax(x), ops.var(x, axis=-1)), (3, N), target=target)
    for n in (edge + step for edge in (256, 512, 1024, 2048, 32768) for step in (0, 1)):
        check_at(compiled, n=n)


@pytest.mark.parametrize("sides", [(N, M), (9, 11)], ids=["open", "fixed"])
def test_padding_reads_a_reshaped_image_without_divisions(sides):
    def normed_convolution(x, weight):
        groups = ops.reshape(ops.conv2d(x, weight, padding=1), (B, 2, 4 * math.prod(sides)))
        centred = ops.subtract(groups, ops.mean(groups, axis=2, keepdims=True))
        return ops.conv2d(ops.reshape(centred, x.shape), weight, padding=1)

    compiled = compile_for(normed_convolution, (B, 8, *sides), (8, 8, 3, 3))
    assert not any(node.op in (Ops.IDIV, Ops.IMOD) for kernel in compiled.plan.kernels() for node in kernel.nodes)
    check_at(compiled, b=2, n=7, m=10)


def test_winograd_takes_an_image_of_any_size():
    def convolve(x, weight):
        return ops.conv2d(x, weight, padding=1)

    compiled = compile_for(convolve, (B, 64, N, M), (64, 64, 3, 3), constants={1})
    (product,) = (node for kernel in compiled.plan.kernels() for node in kernel.folds)
    assert [axis.vmax + 1 for axis in product.bound_ranges] == [64]  # the channels, and no taps
    for b, n, m in [(1, 1, 1), (2, 4, 9), (1, 14, 3)]:
        x, weight = arrays = arrays_for(compiled, sizes := {"b": b, "n": n, "m": m})
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0,), (0,), (1,), (1,)]), (3, 3), (2, 3))
        wanted = np.einsum("bcyxij,fcij->bfyx", windows, weight, dtype=np.float64)
        assert np.linalg.norm(call(compiled, arrays, sizes)[0] - wanted) < 1e-5 * np.linalg.norm(wanted)
