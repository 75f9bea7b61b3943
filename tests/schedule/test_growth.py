"""Graphs that repeat a step many times give kernels of bounded size, whatever the step."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import ops
from jitgrad.ir import Ops
from jitgrad.rewrite import Pass
from jitgrad.schedule.costs import MAX_NODES
from jitgrad.schedule.rangeify.expressions import MAX_DIVISIONS
from jitgrad.schedule.ranges import nodes_of
from tests.engine.running import randn
from tests.schedule.test_kernel_counts import planned


def normalised(x, axis):
    return ops.divide(x, ops.sum(ops.abs(x), axis=axis, keepdims=True))


STEPS = {
    "crossed reshapes": ((6, 35), lambda x, first: ops.add(ops.reshape(ops.matrix_transpose(x), (6, 35)), 1)),
    "tiny products": ((3, 3), lambda x, first: ops.matmul(normalised(first, 0), x)),
    "tiny vectors": ((3,), lambda x, first: ops.matmul(x, ops.multiply(ops.outer(first, first), 0.1))),
    "rows and columns": ((30, 30), lambda x, first: normalised(normalised(x, 0), 1)),
    "rolls": ((20, 30), lambda x, first: ops.multiply(ops.add(ops.roll(x, 1, axis=0), ops.roll(x, -1, axis=1)), 0.5)),
    "gathers": ((40,), lambda x, first: ops.take(x, ops.astype(ops.multiply(ops.tanh(first), 39), "int64"))),
}


@pytest.mark.parametrize(("shape", "step"), STEPS.values(), ids=STEPS)
def test_sixty_steps(shape, step):
    def build(first):
        x = first
        for _ in range(60):
            x = step(x, first)
        return x

    assert max(len(kernel.nodes) for kernel in planned(build, randn(*shape)).kernels()) < 2 * MAX_NODES


@pytest.mark.parametrize("constants", [(), (1,)])
def test_a_python_loop_over_slices_compiles_its_step_once(constants):
    def build(inputs, weight):
        state, states = ops.getitem(inputs, 0), []
        for step in range(1, 40):
            state = ops.tanh(ops.add(ops.linear(state, ops.getitem(weight, step)), ops.getitem(inputs, step)))
            states.append(state)
        return ops.stack(states, axis=1)

    plan = planned(build, randn(40, 20, 33), randn(40, 33, 33) / 10, constants=constants)
    assert len({kernel.canonical()[0].body for kernel in (*plan.preparation, *plan.kernels())}) <= 6


@pytest.mark.parametrize("turn", [lambda i: (i * 7 + 3) % 997, lambda i: i // 3 + i % 5 * 7 + i % 11])
def test_rounds_of_arithmetic_on_positions_do_not_grow_one_index(turn):
    def hashed(xp, table):
        places = xp.arange(1000)
        for _ in range(40):
            places = turn(places)
        return table[places]

    def few_divisions(plan, job):
        assert all(len(nodes_of(kernel.body, Ops.IDIV, Ops.IMOD)) <= 2 * MAX_DIVISIONS for kernel in plan.kernels())
        return plan

    table = np.arange(1000, dtype=np.float32)
    function = jg.jit(lambda table: hashed(jg, table), passes=Pass("count", "schedule", few_divisions))
    np.testing.assert_array_equal(function(table).numpy(), hashed(np, table))
