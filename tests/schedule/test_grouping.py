"""Chains of kernels that run block by block: attention, stencils, and Winograd's convolution."""

import math
import random
from dataclasses import replace

import pytest

from jitgrad import ops
from jitgrad.autodiff import gradients
from jitgrad.engine.pipeline import plan_function
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Function
from jitgrad.schedule.plan import Group, varies_by_block
from tests.engine.programs import Program
from tests.engine.running import TARGETS, assert_close, expected, job_for, param, randn, run_native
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


def test_random_programs_with_a_cache_small_enough_to_group():
    groups, target = 0, replace(TARGET, l2_bytes=16 << 10)
    for seed in range(60):
        program = Program(seed, (2, 24, 33, 64, 70, 100, 129), 20_000)
        chain = random.Random(seed).choices([program.move_stencil, program.move_matmul, program.move_center], k=3)
        node = program.pool[-1]
        for move in chain:
            following = move(node) if all(node.shape) else None
            node = following if following and program.is_exact(following) else node
        function = Function(tuple(program.params), (node, *program.function.results[1:]))
        job = job_for(function, target)
        groups += any(isinstance(step, Group) for step in plan_function(job).steps)
        assert_close(run_native(job, program.arrays), expected(function, program.arrays))
    assert groups >= 5
