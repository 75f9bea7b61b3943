"""What is fused with what. Each program is also checked against the interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine.pipeline import plan_function
from jitgrad.ir import Ops
from jitgrad.schedule.loops import Kind
from jitgrad.schedule.plan import arguments_of
from tests.engine.running import TARGETS, check, job_for, randn, trace

TARGET = replace(TARGETS["avx512"], cores=2)


def planned(build, *arrays, target=TARGET, **settings):
    check(build, *arrays, target=target, **settings)
    return plan_function(job_for(trace(build, *arrays), target, **settings))


def ops_in(plan):
    return {node.op for kernel in plan.kernels() for node in kernel.nodes}


def softmax(x, axis=-1):
    weights = ops.exp(ops.subtract(x, ops.max(x, axis=axis, keepdims=True)))
    return ops.divide(weights, ops.sum(weights, axis=axis, keepdims=True))


def layer_norm(x, weight, bias):
    centred = ops.subtract(x, ops.mean(x, axis=-1, keepdims=True))
    spread = ops.sqrt(ops.add(ops.mean(ops.square(centred), axis=-1, keepdims=True), 1e-5))
    return ops.add(ops.multiply(ops.divide(centred, spread), weight), bias)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("shape", [(1, 7), (3, 4), (64, 64), (33, 10), (5, 31, 129), (1500, 1000), (8, 40_000)])
def test_softmax_and_layer_norm_by_hand_are_one_kernel(shape, target):
    assert len(planned(softmax, randn(*shape), target=target).steps) == 1
    parameters = randn(shape[-1], seed=1), randn(shape[-1], seed=2)
    assert len(planned(layer_norm, randn(*shape), *parameters, target=target).steps) == 1


@pytest.mark.parametrize("shape", [(100, 30), (200, 1000), (4, 50, 600)])
def test_softmax_over_another_axis_is_one_kernel(shape):
    assert len(planned(lambda x: softmax(x, -2), randn(*shape)).steps) == 1


@pytest.mark.parametrize("constants", [(), (1, 2)])
@pytest.mark.parametrize("activation", [ops.relu, ops.gelu])
@pytest.mark.parametrize("shape", [(1, 30, 20), (3, 64, 10), (100, 200, 300), (33, 700, 129), (512, 512, 512)])
def test_linear_bias_and_activation_are_one_kernel(shape, activation, constants):
    rows, inputs, outputs = shape
    arrays = randn(rows, inputs), randn(outputs, inputs, seed=1), randn(outputs, seed=2)
    assert len(planned(lambda x, w, b: activation(ops.linear(x, w, b)), *arrays, constants=constants).steps) == 1


def test_constant_weights_are_packed_outside_the_call():
    plan = planned(ops.linear, randn(50, 100), randn(200, 100), constants=[1])
    assert (len(plan.preparation), len(plan.steps)) == (1, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: (ops.exp(x), ops.add(ops.exp(x), 1)),
        lambda x: (ops.sin(x), ops.cos(x)),
        lambda x: (ops.sum(x, axis=1), ops.max(x, axis=1)),
        lambda x: (ops.add(x, 1), softmax(ops.add(x, 1))),
        lambda x: (ops.matmul(x, ops.matrix_transpose(x)), ops.tanh(ops.matmul(x, ops.matrix_transpose(x)))),
    ],
    ids=["chain", "siblings", "sibling reductions", "residual and norm", "product and activation"],
)
def test_several_results_share_a_kernel(build):
    assert len(planned(build, randn(70, 90)).steps) == 1


def test_an_update_is_the_epilogue_of_its_gradient():
    def step(x, error, weight, momentum):
        momentum = ops.add(ops.multiply(momentum, 0.9), ops.matmul(ops.matrix_transpose(error), x))
        return ops.subtract(weight, ops.multiply(momentum, 0.1)), momentum

    arrays = randn(50, 96), randn(50, 80), randn(80, 96), randn(80, 96, seed=1)
    (kernel,) = planned(step, *arrays, updates=[(0, 2), (1, 3)]).steps
    assert kernel.schedule.contract and kernel.writes <= kernel.reads


def test_pairs_of_points_are_never_stored():
    def pull(position):
        apart = ops.subtract(ops.expand_dims(position, axis=0), ops.expand_dims(position, axis=1))
        strength = ops.rsqrt(ops.add(ops.sum(ops.square(apart), axis=2, keepdims=True), 0.01))
        return ops.sum(ops.multiply(apart, strength), axis=1)

    plan = planned(pull, randn(500, 3))
    assert max(memory.arg.size for kernel in plan.kernels() for memory in kernel.writes) == 1500


@pytest.mark.parametrize(
    "build",
    [
        lambda x, i: ops.sum(ops.broadcast_to(ops.getitem(x, (slice(None), slice(1))), (40, 50)), axis=1),
        lambda x, i: ops.sum(ops.add(ops.multiply(ops.arange(1000), 3), 7)),
        lambda x, i: ops.sum(ops.where(ops.equal(ops.arange(50), i), x, 0), axis=1),
        lambda x, i: ops.sum(ops.tril(ops.ones((40, 50))), axis=1),
        lambda x, i: ops.cumulative_sum(ops.ones(100)),
    ],
    ids=["unused range", "arange", "one-hot pick", "interval", "scan of ones"],
)
def test_sums_with_a_closed_form_have_no_loop(build):
    places = np.random.default_rng(0).integers(-3, 53, (40, 1))
    assert ops_in(planned(build, randn(40, 50), places)).isdisjoint({Ops.FOLD, Ops.SCAN})


def test_a_reshape_leaves_no_division():
    plan = planned(lambda x: ops.exp(ops.reshape(ops.permute_dims(x, (1, 0, 2)), (-1,))), randn(12, 20, 30))
    assert ops_in(plan).isdisjoint({Ops.IDIV, Ops.IMOD})


def test_neighbouring_axes_become_one_loop():
    (kernel,) = planned(lambda x: ops.add(x, 1), randn(12, 20, 3)).steps
    assert len(kernel.body.src[0].bound_ranges) == 1


def test_an_axis_that_nothing_varies_along_is_not_stored():
    def build(x, y):
        heavy = ops.tanh(ops.exp(ops.sin(ops.pad(ops.broadcast_to(x, (300, 200)), ((0, 0), (1, 1))))))
        return ops.sum(heavy, axis=1), ops.sum(ops.multiply(heavy, y), axis=0)

    plan = planned(build, randn(1, 200), randn(300, 202))
    assert max(memory.arg.size for kernel in plan.kernels() for memory in kernel.writes) <= 8 * 300


@pytest.mark.parametrize("reduce", [ops.sum, ops.max, ops.argmax])
def test_a_long_reduction_is_shared_among_threads(reduce):
    first, _ = planned(reduce, randn(1_000_003)).steps
    assert first.schedule.axes(Kind.THREAD)


def test_no_kernel_takes_more_buffers_than_the_target_allows():
    def build(*terms):
        total = terms[0]
        for term in terms[1:]:
            total = ops.add(ops.multiply(total, 0.5), term)
        return total

    plan = planned(build, *(randn(40, seed=seed) for seed in range(30)), target=replace(TARGET, max_arguments=8))
    assert max(len(arguments_of(kernel.body)) for kernel in plan.kernels()) == 8


def test_a_long_chain_is_cut_into_a_few_distinct_kernels():
    def build(x):
        for _ in range(5000):
            x = ops.maximum(ops.subtract(x, 1), -3000)
        return x

    plan = planned(build, np.arange(9000, dtype=np.int32))
    assert len({kernel.canonical()[0].body for kernel in plan.kernels()}) <= 3 < len(plan.steps)


def test_repeated_edges_are_read_in_place():
    def build(x):
        edged = ops.pad(x, 1, mode="edge")
        return ops.subtract(
            ops.getitem(edged, (slice(2, None), slice(1, -1))), ops.getitem(edged, (slice(-2), slice(-2)))
        )

    assert len(planned(build, randn(200, 300)).steps) == 1


def test_a_convolution_keeps_its_channels_last_for_the_next():
    def build(x, first, second):
        return ops.conv2d(ops.relu(ops.conv2d(x, first, padding=2)), second, padding=2)

    plan = planned(build, randn(1, 8, 20, 20), randn(32, 8, 5, 5), randn(32, 32, 5, 5), constants=[1, 2])
    first, _ = (step for step in plan.steps if step.schedule.contract)
    assert not any(stage.across for stage in first.schedule.stages)


def test_each_sweep_of_a_group_norm_has_its_own_vector_axis():
    (kernel,) = planned(lambda x, w: ops.group_norm(x, 2, w, w), randn(16, 8, 16, 16), randn(8)).steps
    assert len(kernel.schedule.axes(Kind.VECTOR)) == 2
