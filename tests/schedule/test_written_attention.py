"""Attention, norms and GELU as exporters write them out get the kernels of the operations by name."""

import math

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine.devices import target_named
from jitgrad.engine.pipeline import plan_function
from jitgrad.ir import Ops
from jitgrad.tile.sweeps import stored_in_passing
from tests.engine.running import check, job_for, randn, trace
from tests.schedule.test_kernel_counts import TARGET, planned, softmax


def scaled_once(query, key, value, mask, softmax=ops.softmax):
    scores = ops.divide(ops.matmul(query, ops.matrix_transpose(key)), math.sqrt(32))
    return ops.matmul(softmax(ops.add(scores, mask)), value)


def with_plain_softmax(*arrays):
    return scaled_once(*arrays, softmax)


def scaled_twice_and_guarded(query, key, value, mask):
    scores = ops.matmul(ops.multiply(query, 32**-0.25), ops.multiply(ops.matrix_transpose(key), 32**-0.25))
    weights = ops.softmax(ops.add(scores, mask))
    return ops.matmul(ops.where(ops.isnan(weights), 0, weights), value)


FORMS = [scaled_once, with_plain_softmax, scaled_twice_and_guarded]


def inputs(length, dtype=np.float32):
    mask = np.where(randn(2, 1, 1, length) > 0.5, -np.inf, 0).astype(dtype)
    return *(randn(2, 3, length, 32, seed=seed, dtype=dtype) for seed in range(3)), mask


def outline(build, arrays, target):
    plan = plan_function(job_for(trace(build, *arrays), target))
    return len(plan.steps), [(len(kernel.folds), len(kernel.writes)) for kernel in plan.kernels()]


@pytest.mark.parametrize("length", [50, 300])
@pytest.mark.parametrize("form", FORMS)
def test_it_has_the_kernels_of_the_operation(form, length):
    check(form, *inputs(length))
    assert outline(form, inputs(length), TARGET) == outline(ops.scaled_dot_product_attention, inputs(length), TARGET)


@pytest.mark.parametrize(
    ("form", "dtype"), [*((form, np.float32) for form in FORMS), (FORMS[0], np.float16), (FORMS[2], np.float16)]
)
def test_it_is_one_kernel_on_a_gpu(form, dtype):
    arrays, target = inputs(300, dtype), target_named("sm_90a")
    steps, _ = outline(form, arrays, target)
    assert steps <= outline(ops.scaled_dot_product_attention, arrays, target)[0] + 2 * (dtype is np.float16)
    plan = plan_function(job_for(trace(form, *arrays), target))
    assert max(memory.arg.size for step in plan.steps for memory in step.writes) <= arrays[0].size


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan, -3.4e38])
def test_rows_that_see_nothing_or_too_much_keep_their_answers(form, value):
    *arrays, mask = inputs(40)
    mask[1] = value
    with np.errstate(invalid="ignore"):
        check(form, *arrays, mask)


@pytest.mark.parametrize(
    "shapes",
    [[(7, 8), (9, 8), (9,)], [(8,), (9, 8), (9, 5)], [(1, 1, 8), (1, 9, 8), (4, 9, 5)], [(7, 8), (1, 8), (1, 5)]],
)
@pytest.mark.parametrize("axis", [0, -1])
def test_any_product_with_a_softmax_keeps_its_answer(shapes, axis):
    def build(query, key, value):
        return ops.matmul(ops.softmax(ops.matmul(query, ops.matrix_transpose(key)), axis), value)

    check(build, *(randn(*shape, seed=seed) for seed, shape in enumerate(shapes)))


def erf_gelu(x):
    return ops.multiply(ops.multiply(x, ops.add(ops.erf(ops.divide(x, math.sqrt(2))), 1)), 0.5)


@pytest.mark.parametrize("activation", [erf_gelu, ops.gelu, ops.silu])
def test_an_activation_that_reads_its_input_twice_finishes_the_product(activation):
    def layers(x, first, bias, second):
        return ops.matmul(activation(ops.add(ops.matmul(x, first), bias)), second)

    first, second = planned(
        layers, randn(70, 96), randn(96, 384), randn(384), randn(384, 384), constants=(1, 2, 3)
    ).steps
    assert {Ops.ERF, Ops.EXP} & {node.op for node in first.nodes} and len(second.reads) == 2
    assert activation is ops.silu or Ops.DIV not in {node.op for node in first.nodes}


def test_a_norm_written_with_a_power_is_one_kernel():
    def norm(x):
        centred = ops.subtract(x, ops.mean(x, axis=-1, keepdims=True))
        return ops.divide(centred, ops.sqrt(ops.add(ops.mean(ops.pow(centred, 2.0), axis=-1, keepdims=True), 1e-12)))

    (kernel,) = planned(norm, randn(40, 384)).steps
    assert Ops.POW not in {node.op for node in kernel.nodes}


@pytest.mark.parametrize("shape", [(5, 3), (33, 70), (3, 40_000)])
@pytest.mark.parametrize("axis", [0, 1])
def test_weights_are_stored_by_the_sweep_that_sums_them(shape, axis):
    def build(x):
        weights = ops.exp(ops.subtract(x, ops.max(x, axis=axis, keepdims=True)))
        return weights, ops.sum(weights, axis=axis)

    kernels = list(planned(build, randn(*shape)).kernels())
    assert shape != (33, 70) or [len(stored_in_passing(kernel.body)) for kernel in kernels] == [1]
