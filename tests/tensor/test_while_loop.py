"""`while_loop`, eagerly and under `jit`."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor
from tests.tensor.helpers import address, assert_close, compiling_at_most

both_ways = pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])


@both_ways
def test_containers_and_captured_tensors(run):
    step = Tensor([1.0, 2.0])

    @run
    def f(x, limit):
        def body(state):
            return {"x": state["x"] + step * 2, "n": state["n"] + 1, "done": True}

        return jg.while_loop(lambda state: state["x"].sum() < limit, body, {"n": 0, "done": False, "x": x})

    with compiling_at_most(3):
        for limit, count in ((10.0, 2), (-1.0, 0), (31.0, 6), (50.0, 9)):
            state = f(Tensor([0.0, 0.0]), limit)
            assert (state["n"].item(), state["done"].item()) == (count, count > 0)
            assert state["x"].tolist() == [2 * count, 4 * count]


@both_ways
def test_nested_loops(run):
    @run
    def triangles(n):
        def add_triangle(outer):
            inner = jg.while_loop(lambda s: s[0] <= outer[0], lambda s: (s[0] + 1, s[1] + s[0] * n), (0, 0))
            return outer[0] + 1, outer[1] + inner[1]

        return jg.while_loop(lambda outer: outer[0] < n, add_triangle, (0, 0))[1]

    assert triangles(Tensor(5)).item() == 5 * (0 + 1 + 3 + 6 + 10)


@both_ways
def test_the_body_may_assign_to_outside_tensors(run):
    squares = jg.zeros(5, jg.int64)

    def body(i):
        squares[i] += i * i
        return i + 1

    fill = run(lambda n: jg.while_loop(lambda i: i < n, body, 0))
    fill(Tensor(4))
    fill(Tensor(5))
    assert squares.tolist() == [0, 2, 8, 18, 16]
    with pytest.raises(IndexError):
        fill(Tensor(6))
    assert squares.tolist() == [0, 2, 8, 18, 16]


@both_ways
def test_index_checks_hold_only_for_steps_that_run(run):
    x = Tensor([1.0, 2.0, 3.0])
    total = run(lambda n, j: jg.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] + x[s[0]] * x[j]), (0, 0.0)))
    assert total(Tensor(3), Tensor(1))[1].item() == 12
    assert total(Tensor(0), Tensor(9))[1].item() == 0
    with pytest.raises(IndexError):
        total(Tensor(4), Tensor(1))[1].item()


def test_a_function_with_a_loop_writes_in_place():
    cache = jg.zeros(4, jg.int64).realize()
    before = address(cache)

    @jg.jit
    def step(place):
        cache[place] = jg.while_loop(lambda n: n < 10, lambda n: n * 2, place + 1)

    for place in range(4):
        step(Tensor(place))
    assert (cache.tolist(), address(cache)) == ([16, 16, 12, 16], before)


def test_each_step_draws_afresh():
    def fill():
        def body(state):
            state[1][state[0]] = Tensor.rand()
            return state[0] + 1, state[1]

        return jg.while_loop(lambda state: state[0] < 8, body, (0, jg.zeros(8)))[1]

    results = []
    for function in (fill, jg.jit(fill)):
        jg.manual_seed(1)
        results.append(function().tolist() + function().tolist())
    assert results[0] == results[1]
    assert len(set(results[0])) == 16


def test_gradients_inside_the_body():
    slope = jg.grad(lambda x: x * x - 2)
    root = jg.while_loop(lambda x: abs(x * x - 2) > 1e-6, lambda x: x - (x * x - 2) / slope(x), 1.0)
    assert_close(root, np.sqrt(2))


def test_gradients_through_a_loop_are_refused():
    x = Tensor(1.0, requires_grad=True)
    with pytest.raises(NotImplementedError, match="while_loop"):
        jg.while_loop(lambda y: y < 9, lambda y: y * 2, x).backward()


@pytest.mark.parametrize(
    ("condition", "body", "message"),
    [
        (lambda x: x, lambda x: x, "single bool, not float32"),
        (lambda x: x < 1, lambda x: (x, x), "expected a single value, got a tuple of 2"),
        (lambda x: x < 1, lambda x: x[None], r"value 0 .* float32 of shape \(1,\)"),
        (lambda x: x < 1, lambda x: x > 0, "into bool"),
        (lambda x: x < 1, lambda x: x + 1 if x > 0 else x, "`where"),
        (lambda x: x.assign(x + 1) < 1, lambda x: x, "cannot assign"),
        (lambda x: x < 1, lambda x: jg.manual_seed(0), "manual_seed"),
    ],
)
def test_bad_functions(condition, body, message):
    with pytest.raises(TypeError, match=message):
        jg.while_loop(condition, body, 0.0)
