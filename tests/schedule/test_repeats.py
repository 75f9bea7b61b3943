"""Loops: what leaves them, which run block by block, and what their gradients keep."""

from dataclasses import replace

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import ops
from jitgrad.autodiff import gradients
from jitgrad.engine.pipeline import plan_function
from jitgrad.ir import Ops, UOp
from jitgrad.ir.uop import sink
from jitgrad.ops.control import Branch, Scan, call, function_of, without_leaves
from jitgrad.schedule.analysis.contraction import Contraction
from jitgrad.schedule.loops import Kind
from jitgrad.schedule.passes import members
from jitgrad.schedule.passes.inplace import copied
from jitgrad.schedule.plan import Group, Repeat
from tests.engine.running import assert_close, expected, job_for, param, randn, trace
from tests.schedule.test_kernel_counts import TARGET, planned


def scan(step, carries, stack, *shared, reverse=False):
    """`step` takes the carries, a slice and the shared values. It gives the next carries and the rows."""
    function = function_of(lambda params: step(*params), [*carries, param(0, stack.shape[1:]), *shared])
    return call(Scan(stack.shape[:1], function, len(carries), reverse), [*carries, stack, *shared])


def loops(plan):
    return [step for step in plan.steps if isinstance(step, Repeat)]


def blocks(loop):
    return next((step.blocks for step in loop.body.steps if isinstance(step, Group) and step.turns), None)


def products(plan):
    return sum(Contraction.of_kernel(kernel.body) is not None for kernel in plan.kernels())


def cell(h, x, w):
    return [ops.tanh(ops.add(x, ops.matmul(h, ops.matrix_transpose(w))))] * 2


def recurrent(h, xs, w):
    return scan(cell, [h], xs, w)


def recurrent_arrays(batch, width=48, steps=40):
    return randn(batch, width), randn(steps, batch, width, seed=1), randn(width, width, seed=2) / width


@pytest.mark.parametrize("constants", [(), (2,)])
def test_a_weight_is_packed_before_the_loop_or_before_the_call(constants):
    plan = planned(recurrent, *recurrent_arrays(16), constants=constants)
    (loop,) = loops(plan)
    assert not any(stage.value.op is Ops.LOAD for kernel in loop.body.kernels() for stage in kernel.schedule.stages)
    packing = [step for step in plan.preparation or plan.steps if step.reads == {plan.inputs[2]}]
    assert len(packing) == 1 and bool(plan.preparation) == bool(constants)


def test_a_loop_that_widens_its_weight_is_still_counted():
    h, xs, w = recurrent_arrays(16)
    (loop,) = loops(planned(lambda h, xs, w: recurrent(h, xs, w.cast(h.dtype)), h, xs, w.astype(np.float16)))
    assert loop.turns == len(xs)


def test_invariants_leave_nested_loops():
    def outer(h, xs, w):
        return scan(lambda h, x, w: cell(h, x, ops.softmax(w, -1))[:1], [h], xs, w)

    h, xs, w = recurrent_arrays(5, steps=20)
    (loop,) = loops(planned(lambda h, xs, w: scan(outer, [h], xs, w), h, xs.reshape(4, 5, 5, 48), w))
    assert not any(node.op is Ops.EXP for kernel in loop.body.kernels() for node in kernel.nodes)


@pytest.mark.parametrize("taken", [False, True])
def test_a_branch_keeps_its_work(taken):
    def heavy(flag, x):
        side = function_of(lambda params: [ops.exp(ops.sum(ops.matmul(params[1], params[1]), axis=0))], [flag, x])
        return call(Branch((), side, side), [flag, x])

    plan = planned(heavy, np.array(taken), randn(30, 30) / 30)
    assert products(plan) == sum(products(loop.body) for loop in loops(plan)) == 2


def test_a_stack_is_not_cleared():
    plan = planned(recurrent, *recurrent_arrays(3))
    assert [step for step in plan.steps if plan.outputs[1] in step.writes] == loops(plan)


def with_clock(h, t, x, w):
    return [ops.add(ops.multiply(h, 0.9), ops.sin(ops.multiply(x, t))), ops.add(t, 0.01)]


def with_softmax(h, t, x, w):
    return [ops.softmax(ops.add(ops.matmul(h, w), x), -1), t, ops.sum(h, axis=1)]


def with_halves(h, t, x, w):
    low, high = ops.split(ops.matmul(h, w), 2, axis=1)
    return [ops.tanh(ops.add(ops.concat([high, ops.sin(low)], axis=1), x)), ops.multiply(t, 0.5), t]


def with_rolled_features(h, t, x, w):
    return [ops.tanh(ops.add(ops.roll(h, 1, axis=1), x)), t]


def with_rolled_members(h, t, x, w):
    return [ops.tanh(ops.add(ops.roll(ops.matmul(h, w), 1, axis=0), x)), t]


def with_mean(h, t, x, w):
    return [ops.tanh(ops.add(ops.subtract(ops.matmul(h, w), ops.mean(h, axis=0)), x)), t]


def with_total(h, t, x, w):
    return [cell(h, x, w)[0], ops.add(t, ops.mean(h))]


def with_pairs(h, t, x, w):
    return [ops.tanh(ops.add(ops.matmul(ops.softmax(ops.matmul(h, ops.matrix_transpose(h)), -1), h), x)), t]


APART = (with_clock, with_softmax, with_halves, with_rolled_features)


@pytest.mark.parametrize("step", [*APART, with_rolled_members, with_mean, with_total, with_pairs])
@pytest.mark.parametrize(("batch", "cores", "reverse"), [(37, 2, False), (48, 3, True)])
def test_members_that_never_meet_run_apart(step, batch, cores, reverse, monkeypatch):
    monkeypatch.setattr(members, "PAUSE_WORK", 1)  # so that the loop pauses, and its last stretch is short
    h, xs, w = recurrent_arrays(batch, steps=43)
    target, clock = replace(TARGET, cores=cores), np.array(1, np.float32)
    plan = planned(lambda h, t, xs, w: scan(step, [h, t], xs, w, reverse=reverse), h, clock, xs, w, target=target)
    assert blocks(*loops(plan)) == (cores if step in APART else None)


def test_blocks_of_many_members_fit_the_cache():
    def build(x, xs):
        return scan(lambda x, rate: [ops.add(ops.sin(x), rate)], [x], xs)

    assert blocks(*loops(planned(build, randn(300_001), randn(5), target=replace(TARGET, cores=1)))) > 2


def test_threads_share_weights_that_overflow_the_cache():
    plan = plan_function(job_for(trace(recurrent, *recurrent_arrays(8, 1024, 5)), TARGET))
    assert blocks(*loops(plan)) is None


def differentiated(run):
    def build(*arrays):
        leaves = [UOp(Ops.LEAF, each.dtype, (each,), number) for number, each in enumerate(arrays)]
        results = run(*leaves)
        return gradients(results, [ops.cos(ops.detach(each)) for each in results], leaves)

    return lambda *arrays: list(without_leaves(sink(build(*arrays))).src)


def gated(h, x, w, bias):
    gate, value = ops.split(ops.add(ops.linear(h, w, bias), ops.concat([x, x], axis=1)), 2, axis=1)
    return [ops.multiply(ops.sigmoid(gate), ops.tanh(value))] * 2


def forward_algorithm(h, x, w, bias):
    moves = ops.add(ops.split(w, 2)[0], ops.mean(bias))
    return [ops.add(ops.logsumexp(ops.add(ops.expand_dims(h, axis=2), moves), axis=1), x), h]


@pytest.mark.parametrize(("step", "in_loops"), [(gated, 1), (forward_algorithm, 0)])
def test_a_gradient_computes_no_product_twice_and_keeps_the_members_apart(step, in_loops):
    arrays = (*recurrent_arrays(18, steps=12)[:2], randn(96, 48, seed=2) / 7, randn(96, seed=3))

    def unrolled(h, xs, *shared):
        rows = []
        for x in ops.unstack(xs):
            h, row = step(h, x, *shared)
            rows.append(row)
        return [h, ops.stack(rows)]

    build = differentiated(lambda h, xs, *shared: scan(step, [h], xs, *shared))
    found, wanted = (expected(trace(each, *arrays), arrays) for each in (build, differentiated(unrolled)))
    assert_close(found, wanted)
    assert [(products(loop.body), blocks(loop)) for loop in loops(planned(build, *arrays))] == [(in_loops, 2)] * 2


def test_random_walks_are_the_same_in_blocks():
    def walk(x):
        return jg.scan(lambda x, _: (0.9 * x + jg.Tensor.randn(5000), None), x, None, 30)[0]

    found = []
    for optimize in (2, 3):
        jg.manual_seed(0)
        found.append(jg.jit(walk, optimize=optimize)(jg.zeros(5000)).numpy())
    np.testing.assert_allclose(*found, atol=1e-5)
    assert 2 < found[0].std() < 2.6


@pytest.mark.parametrize(("depth", "columns"), [(72, 200), (64, 208), (33, 192), (9, 70)])
def test_a_short_loop_stages_its_weight_in_each_turn(depth, columns):
    def step(h, x, w):
        return [ops.add(h, ops.matmul(x, ops.matrix_transpose(w)))]

    arrays = randn(30, columns), randn(2, 30, depth, seed=1), randn(columns, depth, seed=2)
    plan = planned(lambda h, xs, w: scan(step, [h], xs, w), *arrays)
    assert [step for step in plan.steps if plan.inputs[2] in step.reads] == loops(plan)


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("side", [40, 700])
def test_a_stencil_is_not_copied_back(steps, side):
    def step(u, v, rate):
        around = ops.add(ops.roll(u, 1, axis=0), ops.roll(v, -1, axis=1))
        blurred = ops.multiply(ops.add(around, ops.roll(around, -1, axis=0)), rate)
        return [blurred, ops.matrix_transpose(v), ops.max(u)]

    arrays = randn(side, side), randn(side, side, seed=1), randn(steps, seed=2)
    (loop,) = loops(planned(lambda u, v, rates: scan(step, [u, v], rates), *arrays))
    assert loop.turns == steps // 2 and not any(map(copied, loop.body.steps))


def test_an_odd_turn_ahead_of_its_loop_brings_no_buffer_of_the_body():
    def step(x, shift):
        return [ops.add(ops.matmul(ops.softmax(ops.matmul(x, ops.matrix_transpose(x)), -1), x), shift)]

    def build(x, shifts, *others):
        return scan(step, [x], shifts)

    for count in range(12):  # each moves the numbers of the outer buffers, of which the state is as large as a block's
        plan = plan_function(job_for(trace(build, randn(1024, 64), randn(3), *[randn(1)] * count), TARGET))
        (group,) = (each for each in plan.steps if isinstance(each, Group))
        assert group.local.isdisjoint(memory for each in plan.steps for memory in each.reads | each.writes)


def test_a_light_turn_stays_on_one_core():
    (loop,) = loops(planned(recurrent, *recurrent_arrays(1, 230, 5)))
    assert not any(kernel.schedule.axes(Kind.THREAD) for kernel in loop.body.kernels())


@pytest.mark.parametrize(("batch", "in_loop"), [(2, 1), (20, 3)])
@pytest.mark.parametrize("reverse", [False, True])
def test_thin_products_of_the_slices_are_done_ahead(batch, in_loop, reverse):
    def step(h, x, w):
        return cell(h, ops.multiply(ops.linear(x, w), ops.matmul(ops.sin(x), w)), w)

    plan = planned(lambda h, xs, w: scan(step, [h], xs, w, reverse=reverse), *recurrent_arrays(batch, steps=9))
    assert products(loops(plan)[0].body) == in_loop


def test_rolls_of_a_stored_value_are_not_copied():
    def build(x):
        column = ops.add(ops.add(x, ops.roll(x, 1, axis=0)), ops.roll(x, -1, axis=0))
        return ops.add(ops.add(column, ops.roll(column, 1, axis=1)), ops.roll(column, -1, axis=1))

    cells = np.random.default_rng(0).integers(0, 256, (90, 693), np.uint8)
    assert len(planned(build, cells).steps) == 2


def test_a_total_is_updated_in_place_beside_a_reduction():
    def build(total, x):
        sums = ops.sum(ops.exp(x), axis=1, keepdims=True)
        return ops.add(total, ops.divide(x, sums)), sums

    assert len(planned(build, randn(30, 50), randn(30, 50, seed=1), updates=[(0, 0)]).steps) == 1
