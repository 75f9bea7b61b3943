"""`dynamic_axes`, and the size-generic kernels that a changing size gets by itself."""

import math

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn, optim
from jitgrad.engine import generic, statistics
from jitgrad.schedule.ranges import LONGEST_KEPT_ROW
from tests.tensor.helpers import assert_close, compiling_at_most, values


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def counted(function, **settings):
    """The jitted function, and one that tells how often it was traced."""
    traces = []

    def traced(*args):
        traces.append(None)
        return function(*args)

    return jg.jit(traced, **settings), lambda: len(traces)


@pytest.mark.filterwarnings("ignore:jit has traced")
@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
@pytest.mark.cpu_only
def test_200_lengths_through_a_softmax_compile_at_most_five_kernels(run):
    f, before = run(lambda x: F.softmax(x, -1)), statistics.kernels_compiled
    for length in range(1, 201):
        assert_close(f(Tensor(x := values(5, length))), softmax(x))
    assert statistics.kernels_compiled - before <= 5


@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
@pytest.mark.cpu_only
def test_extents_and_constants_that_follow_the_sizes(run):
    def f(x, xp):
        flat = xp.concat([x, x[1:]]).reshape(-1)
        return flat * xp.arange(flat.shape[0]) / math.sqrt(x.shape[0]) + x.mean()

    g = run(lambda x: f(x, jg))
    with compiling_at_most(4):
        for rows, columns in (3, 7), (5, 7), (8, 7), (13, 7), (40, 7), (17, 7):
            assert_close(g(Tensor(x := values(rows, columns))), f(x, np))
    for rows, columns in (6, 9), (4, 11), (1, 5), (2, 2), (9, 3):
        assert_close(g(Tensor(x := values(rows, columns))), f(x, np))


@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
@pytest.mark.cpu_only
def test_a_size_that_stays_gets_code_of_its_own(run, monkeypatch):
    monkeypatch.setattr(generic, "_WORK_THAT_REPAYS", 5 * generic._WORK_OF_A_CALL)
    f, compiled = run(lambda x: jg.sinh(x).sum(axis=1) * (2 if run is jg.jit else x[:, 0])), []
    for length in (2, 3, 4, *[5] * 12):
        before = statistics.functions_compiled + statistics.functions_loaded
        f(Tensor(values(3, length))).realize()
        compiled.append(statistics.functions_compiled + statistics.functions_loaded - before)
    assert compiled[:6] == [1, 1, 1, 0, 0, 0] and sum(compiled) == 4


@pytest.mark.cpu_only
def test_the_stretches_of_a_long_chain_share_their_kernels():
    def chain(x, xp):
        for number in range(600):
            x = xp.tanh(x * (2 + number / 1000))
        return x

    before = statistics.kernels_compiled
    assert_close(jg.jit(lambda x: chain(x, jg))(values(5)), chain(values(5), np))
    assert statistics.kernels_compiled - before <= 4


@pytest.mark.parametrize("make", [Tensor, np.asarray])
def test_a_new_length_compiles_and_traces_nothing(make):
    f, traces = counted(lambda x: F.softmax(x, -1), dynamic_axes={0: {0: "rows", -1: "length"}})
    with compiling_at_most(1):
        for length in range(1, 201):
            assert_close(f(make(x := values(length % 7 + 1, length))), softmax(x))
    assert traces() == 1
    assert f(make(values(0, 3))).shape == (0, 3) and f(make(values(2, 3, 4))).shape == (2, 3, 4)
    assert f(make(np.ones((2, 2)))).dtype is jg.float64


def test_rows_on_both_sides_of_the_longest_that_is_kept():
    f = jg.jit(lambda x: F.softmax(x, -1), dynamic_axes={"x": 1})
    for length in (LONGEST_KEPT_ROW - 1, LONGEST_KEPT_ROW, LONGEST_KEPT_ROW + 1, 3 * LONGEST_KEPT_ROW):
        assert_close(f(x := values(3, length)) * length, softmax(x) * length)


USES = {
    "number": lambda x, xp: x.sum(axis=0) / x.shape[0] + x.shape[0] ** -0.5 + x.size,
    "reshape": lambda x, xp: x.reshape(2 * x.shape[0], -1).T.reshape(-1),
    "slices": lambda x, xp: xp.concat([x[1:] - x[:-1], x[: x.shape[0] // 2], x[-1:], x[x.shape[0] - 1][None]]),
    "creation": lambda x, xp: xp.arange(x.shape[0])[:, None] * x + xp.ones(x.shape) + xp.zeros_like(x),
    "products": lambda x, xp: xp.tril(x @ x.T) @ x,
    "running": lambda x, xp: xp.cumulative_sum(x[::-1], axis=0) + x.var(axis=0) + x.argmax(axis=0),
}


@pytest.mark.parametrize("name", USES)
def test_what_code_may_do_with_a_dynamic_size(name):
    f, traces = counted(lambda x: USES[name](x, jg), dynamic_axes={0: 0})
    for length in (5, 1, 2, 37):
        np.testing.assert_allclose(f(x := values(length, 4)).numpy(), USES[name](x, np), rtol=1e-4, atol=1e-4)
    assert traces() == 1


def test_python_that_needs_a_size_gets_it():
    f, traces = counted(lambda x: x * 2 if x.shape[0] > 3 else x, dynamic_axes={0: 0})
    assert [f(jg.ones(n)).sum().item() for n in (1, 4, 2, 9)] == [1, 8, 2, 18] and traces() == 2
    g = jg.jit(lambda x: x + jg.ones(len(x)), dynamic_axes={"x": 0})
    with pytest.warns(RuntimeWarning, match="needs the sizes of its dynamic axes"):
        assert [g(jg.ones(n)).sum().item() for n in (2, 3)] == [4, 6]


def test_a_loop_whose_state_keeps_its_shape_at_most_sizes_gets_the_size():
    def step(x, _):
        return jg.concat([x[:1], x[2:] + x[:-2], x[-1:]]), None

    f = jg.jit(lambda x: jg.scan(step, x, length=2)[0], dynamic_axes={0: 0})
    with pytest.warns(RuntimeWarning, match="needs the sizes of its dynamic axes"):
        assert f(jg.ones(4)).tolist() == [1, 3, 3, 1]


def test_control_flow_over_a_dynamic_axis():
    def f(xs):
        doubled = jg.vmap(lambda x: jg.cond(x > 0, lambda: x * 2, lambda: x * xs.shape[0]))(xs)
        return jg.scan(lambda c, x: (c + x, c + x), 0.0, doubled, reverse=True)[1].sum()

    g, traces = counted(jg.grad(f), dynamic_axes={0: 0})
    for length in (3, 50, 16):
        assert_close(g(x := values(length)), np.where(x > 0, 2, length) * np.arange(1, length + 1))
    assert traces() == 1


def test_a_training_step_with_a_dynamic_batch():
    def weights(wrapped):
        jg.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        @wrapped
        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

        for size in (6, 1, 19):
            step(Tensor(values(size, 4)), y=Tensor(np.arange(size) % 3))
        return model[0].weight.numpy()

    actual = weights(jg.jit(dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}}))
    assert_close(actual, weights(lambda step: step))


def test_results_stay_differentiable_and_arguments_may_be_written():
    w = Tensor(values(4, 2), requires_grad=True)

    @jg.jit(dynamic_axes={"x": {0: "n"}, "total": {0: "n"}})
    def f(x, total):
        total += 1
        return (x @ w).mean(axis=0)

    for length in (3, 1, 8):
        w.grad, x, total = None, values(length, 4), jg.zeros(length)
        f(x, total).sum().backward()
        assert_close(w.grad, np.tile(x.mean(0)[:, None], 2))
        assert total.tolist() == [1] * length


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ([0], TypeError, "dynamic_axes must be a dict"),
        ({"z": 0}, ValueError, "names the argument 'z'"),
        ({"x": "n"}, TypeError, "a dynamic axis must be an integer"),
        ({"x": 1}, ValueError, "dynamic_axes: axis 1 is out of range"),
        ({"x": {0: "n"}, "y": {0: "n"}}, ValueError, "named 'n' have the sizes 2 and 3"),
    ],
)
def test_errors(axes, error, message):
    with pytest.raises(error, match=message):
        jg.jit(lambda x, y: x.sum() + y.sum(), dynamic_axes=axes)(jg.ones(2), jg.ones(3))
