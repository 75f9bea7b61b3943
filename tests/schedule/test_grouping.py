"""Chains of kernels that run block by block: attention, stencils, and Winograd's convolution."""

import functools
import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.autodiff import gradients
from jitgrad.engine import Compiled
from jitgrad.engine.pipeline import plan_function
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Function
from jitgrad.schedule.plan import Group, varies_by_block
from tests.engine.running import TARGETS, assert_close, call, expected, job_for, param, randn, trace
from tests.schedule.test_kernel_counts import TARGET, planned, softmax


def largest_buffer(plan):
    return max(memory.arg.size for step in plan.steps for memory in step.writes)


def by_hand(query, key, value, causal):
    scores = ops.multiply(ops.matmul(query, ops.matrix_transpose(key)), 0.25)
    if causal:
        scores = ops.where(ops.tril(ops.ones(scores.shape[-2:], dtype="bool")), scores, -math.inf)
    return ops.matmul(softmax(scores), value)


def with_gradients(attend):
    def build(*arrays):
        leaves = [UOp(Ops.LEAF, each.dtype, (each,), number) for number, each in enumerate(arrays[:3])]
        result = attend(*leaves, *arrays[3:])
        return result, *gradients([result], [ops.sin(ops.detach(result))], leaves)

    return build


def skips_blocks(group):
    return any(varies_by_block(axis) for kernel in group.kernels for f in kernel.folds for axis in f.bound_ranges)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("attend", [by_hand, lambda *x, causal: ops.scaled_dot_product_attention(*x, is_causal=causal)])
def test_attention_is_one_pass(attend, causal, target):
    arrays = [randn(3, 333, 16, seed=seed) for seed in range(3)]
    (group,) = planned(lambda *x: attend(*x, causal=causal), *arrays, target=target).steps
    assert isinstance(group, Group) and skips_blocks(group) == causal


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ([(2, 400, 16)] * 3, {"is_causal": True}),
        ([(1, 2, 300, 24), (1, 2, 500, 24), (1, 2, 500, 8)], {"is_causal": True}),
        ([(2, 500, 8), (2, 300, 8), (2, 300, 8)], {"is_causal": True}),
        ([(2, 400, 16)] * 3 + [(1, 400)], {}),
        ([(4, 300, 16), (2, 300, 16), (2, 300, 16)], {"enable_gqa": True, "is_causal": True}),
    ],
)
def test_the_gradient_of_attention_keeps_no_scores(shapes, settings):
    build = with_gradients(lambda *x: ops.scaled_dot_product_attention(*x, **settings))
    plan = planned(build, *(randn(*shape, seed=seed) for seed, shape in enumerate(shapes)))
    assert largest_buffer(plan) <= 2 * max(map(math.prod, shapes))


def test_attention_over_16000_tokens_takes_little_memory():
    params = tuple(param(number, (1, 8, 16_000, 64)) for number in range(3))
    function = Function(params, (ops.scaled_dot_product_attention(*params, is_causal=True),))
    (group,) = plan_function(job_for(function, TARGET)).steps
    assert sum(memory.arg.size for memory in group.local) * 4 < 10 << 20


def diffuse(x, steps):
    for _ in range(steps):
        edged = ops.pad(x, [(0, 0)] * (len(x.shape) - 2) + [(1, 1)] * 2)
        inner, before, after = slice(1, -1), slice(-2), slice(2, None)
        for key in ((before, inner), (after, inner), (inner, before), (after, after)):
            x = ops.add(x, ops.multiply(ops.getitem(edged, (..., *key)), 0.1))
    return x


@pytest.mark.parametrize("shape", [(601, 530), (3, 400, 301)])
def test_a_stencil_is_tiled_across_its_steps(shape):
    plan = planned(lambda x: diffuse(x, 3), randn(*shape))
    assert [type(step) for step in plan.steps] == [Group]


def random_stencils(choose, x):
    """Steps that reach unevenly, with strides and other kinds of border. Some are results too."""
    results = []
    for _ in range(choose.randint(2, 4)):
        rank, stride = len(x.shape), choose.choice([1, 1, 1, 2])
        widths = [(0, 0)] * (rank - 2) + [(choose.randint(0, 3), choose.randint(0, 2)) for _ in range(2)]
        edged = ops.pad(ops.tanh(x), widths, mode=choose.choice(["constant", "constant", "edge", "reflect"]))
        rows, columns = edged.shape[-2] - 2, edged.shape[-1] - 2
        corners = choose.sample(list(itertools.product(range(3), repeat=2)), 4)
        parts = [ops.getitem(edged, (..., slice(i, i + rows, stride), slice(j, j + columns))) for i, j in corners]
        x = functools.reduce(ops.subtract, parts)
        x = ops.subtract(x, ops.max(x, axis=-1, keepdims=True)) if choose.random() < 0.2 else x
        results += [x] * (choose.random() < 0.15)
    return [*results, x]


def random_masked_products(choose, x):
    """Scores under a band of any slant, weighed in some way, and multiplied again."""
    keys = ops.getitem(x, (..., slice(choose.choice([None, -37])), slice(8)))
    scores = ops.matmul(ops.getitem(x, (..., slice(8, 16))), ops.matrix_transpose(keys))
    ones = ops.ones(scores.shape[-2:], dtype="bool")
    below, above = ops.tril(ones, k=choose.choice([0, 0, 5, 70])), ops.triu(ones, k=choose.choice([-40, -100]))
    seen = choose.choice([below, below, above, ops.logical_and(below, above)])
    if choose.random() < 0.6:
        weights = softmax(ops.where(seen, scores, choose.choice([-math.inf, -math.inf, -2.0])))
    else:
        weights = ops.where(seen, ops.tanh(scores), choose.choice([0.0, 0.0, 1.0]))
    result = ops.matmul(weights, keys) if choose.random() < 0.7 else ops.matmul(ops.matrix_transpose(weights), x)
    return choose.choice([[result], [result], [result, weights], [result, ops.sum(weights, axis=-1)]])


@pytest.mark.parametrize("make", [random_stencils, random_masked_products])
def test_random_chains(make, seeds=range(24)):
    groups = 0
    for seed in seeds:
        choose = random.Random(seed)
        x = randn(*choose.choice([(), (2,), (3,)]), choose.randint(150, 260), choose.randint(100, 200))
        function = trace(functools.partial(make, choose), x)
        compiled = Compiled(
            job_for(function, replace(choose.choice(list(TARGETS.values())), l2_bytes=80 << 10, cores=2))
        )
        groups += any(isinstance(step, Group) for step in compiled.plan.steps)
        assert_close(call(compiled, [x]), expected(function, [x]))
    assert groups >= len(seeds) / 4


@pytest.mark.parametrize("size", [1e3, 1e5])
def test_recomputed_weights_sum_to_one_however_large_the_scores(size):
    def build(query, key, value):
        leaf = UOp(Ops.LEAF, value.dtype, (value,), 0)
        result = ops.scaled_dot_product_attention(query, key, leaf)
        return gradients([result], [ops.ones_like(value)], [leaf])

    arrays = [randn(2, 300, 48, seed=seed) * np.float32(size) for seed in range(3)]
    (gradient,) = call(Compiled(job_for(trace(build, *arrays))), arrays)
    np.testing.assert_allclose(gradient.sum(axis=1), 300, rtol=1e-5)


def test_the_layers_after_attention_do_not_take_half_of_it():
    def build(query, key, value, first, second):
        mixed = ops.permute_dims(ops.scaled_dot_product_attention(query, key, value), (1, 0, 2))
        return ops.matmul(ops.relu(ops.matmul(ops.reshape(mixed, (512, 128)), first)), second)

    arrays = [*(randn(4, 512, 32, seed=seed) for seed in range(3)), randn(128, 128), randn(128, 128)]
    assert largest_buffer(planned(build, *arrays, target=replace(TARGETS["avx2"], cores=2))) <= 512 * 128


def test_a_narrow_last_layer_joins_the_group_although_its_result_is_turned():
    def build(x, first, head):
        return ops.cumulative_sum(ops.matmul(ops.relu(ops.matmul(x, first)), head), axis=1)

    arrays = [randn(640, 22, 8), randn(8, 64, seed=1), randn(64, 2, seed=2)]
    function = trace(build, *arrays)
    compiled = Compiled(job_for(function, replace(TARGETS["avx512"], l2_bytes=80 << 10, cores=2)))
    assert largest_buffer(compiled.plan) <= arrays[0].size
    assert_close(call(compiled, arrays), expected(function, arrays))
