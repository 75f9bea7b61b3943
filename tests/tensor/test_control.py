"""`scan`, `cond` and `checkpoint`, against the Python loops and branches that they stand for."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, nn, optim
from jitgrad.engine import compile_function
from jitgrad.engine.link import Linker
from jitgrad.runtime.program import Operand
from jitgrad.settings import current_options
from jitgrad.tensor.transforms.jit import trace_function
from tests.tensor.helpers import assert_close, compiling_at_most, interpreted, values

both_ways = pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])


def looped(f, carry, xs, reverse=False):
    ys = {}
    for place in sorted(range(len(xs)), reverse=reverse):
        carry, ys[place] = f(carry, xs[place])
    return carry, jg.stack([ys[place] for place in range(len(xs))])


@both_ways
@pytest.mark.parametrize(("length", "reverse"), [(1, False), (7, True), (203, False), (203, True)])
def test_scan_carries_and_stacks(run, length, reverse):
    def step(carry, x):
        total = carry["total"] + x[0]
        return {"count": carry["count"] + 1, "total": total}, (total * x[1], None)

    rows, factors = values(length, 3).round(), np.arange(length, dtype=np.float32)
    carry, (ys, nothing) = run(lambda *xs: jg.scan(step, {"total": jg.zeros(3), "count": 0}, xs, reverse=reverse))(
        rows, factors
    )
    totals = rows[::-1].cumsum(0)[::-1] if reverse else rows.cumsum(0)
    assert carry["count"].item() == length and nothing is None
    assert_close(carry["total"], rows.sum(0))
    assert_close(ys, totals * factors[:, None])


def test_scan_by_length_and_of_nothing():
    assert jg.scan(lambda c, _: (c * 2, c), 1, length=4)[1].tolist() == [1, 2, 4, 8]
    carry, ys = jg.scan(lambda c, x: (c + x, c), jg.ones(2), jg.zeros((0, 2)))
    assert carry.tolist() == [1, 1] and ys.shape == (0, 2)


@both_ways
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_has_the_gradients_of_a_python_loop(run, reverse):
    def gradients(scan):
        def loss(w, h, xs):
            last, ys = scan(lambda h, x: (jg.tanh(h @ w + x), (h * x.detach()).sum()), h, xs, reverse=reverse)
            return last.sum() + (ys * ys).sum()

        return run(jg.grad(loss, (0, 1, 2)))(values(3, 3) / 2, values(3, seed=1), values(4, 3, seed=2))

    for actual, expected in zip(gradients(jg.scan), gradients(looped), strict=True):
        assert_close(actual, expected.numpy())


def test_gradients_of_any_order_through_nested_control_flow():
    def f(x):
        def outer(carry, power):
            inner = jg.scan(lambda c, _: (c * x, None), carry, length=2)[0]
            return jg.cond(power > 0, lambda: inner * x, lambda: inner), None

        return jg.scan(outer, 1.0, 1 - jg.arange(2))[0]

    assert jg.grad(f)(2.0).item() == 5 * 2**4
    for expected in (2**5, 5 * 2**4, 20 * 2**3, 60 * 2**2):
        assert interpreted(f, np.float32(2)) == expected
        f = jg.grad(f)


@both_ways
def test_backward_reaches_the_parameters_of_a_module(run):
    cell, xs = nn.Linear(3, 3), Tensor(values(4, 2, 3))

    def gradient(scan):
        cell.zero_grad()
        run(lambda: scan(lambda h, x: (cell(h + x).tanh(), h), jg.zeros((2, 3)), xs)[1].sum().backward())()
        return cell.weight.grad.numpy()

    assert_close(gradient(jg.scan), gradient(looped))


def test_a_gradient_shares_the_forward_scan_and_no_index_is_checked():
    both = jg.value_and_grad(lambda xs: jg.scan(lambda c, x: (c * x, c), 1.0, xs)[1].sum())
    text = jg.inspect_ir(both, values(5), level="all")
    assert text["schedule"].count("while") == 2 and "check" not in text["schedule"]


@both_ways
def test_scan_assigns_and_draws(run):
    count = Tensor(0)

    def step(carry, _):
        count.assign(count + 1)
        return carry, Tensor.rand()

    draws = run(lambda: jg.scan(step, None, length=5)[1])
    assert len({*draws().tolist(), *draws().tolist()}) == 10 == count.item()


def test_a_tensor_from_outside_may_gain_a_gradient_and_be_detached_again():
    def f(xs):
        total = Tensor(1.0)
        jg.scan(lambda c, x: (c, total.assign(total * x + total.detach())), 0.0, xs)
        return total

    assert jg.grad(f)(Tensor([2.0, 3.0, 4.0])).tolist() == [12, 12, 12]


def test_a_scan_of_training_steps():
    def losses(scan):
        jg.manual_seed(0)
        model = nn.Linear(2, 1)
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        def step(carry, x):
            (loss := (model(x) ** 2).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return carry, loss

        return scan(step, None, Tensor(values(4, 3, 2)))[1]

    assert_close(losses(jg.scan), losses(looped).numpy())


def test_functions_may_give_nothing():
    assert jg.scan(lambda c, x: (c, x), None, length=3) == (None, None)
    assert jg.cond(True, lambda: None, lambda: None) is None
    assert jg.checkpoint(lambda x: "nothing")(jg.ones(2)) == "nothing"


def test_the_gradient_of_a_scan_sees_the_same_draws():
    xs = jg.ones(6).requires_grad_()
    ys = jg.scan(lambda c, x: (c, x * Tensor.rand()), None, xs)[1]
    ys.sum().backward()
    assert xs.grad.tolist() == ys.tolist()


@both_ways
def test_cond_runs_one_branch(run):
    table, misses = Tensor([10.0, 20.0]), Tensor(0)

    def missing(i):
        misses.assign(misses + 1)
        return {"value": -1, "found": False}

    look_up = run(lambda i: jg.cond(i < 2, lambda i: {"found": True, "value": table[i]}, missing, i))
    with compiling_at_most(2):
        found = [look_up(Tensor(i)) for i in (1, 5, 0, 7)]
    assert [(each["found"].item(), each["value"].item()) for each in found] == [(1, 20), (0, -1), (1, 10), (0, -1)]
    assert misses.item() == 2


@both_ways
def test_the_branch_that_is_not_taken_adds_nothing_to_a_gradient(run):
    slope = run(jg.grad(lambda x, w: jg.cond(x > 0, lambda x: jg.sqrt(x) * w, lambda x: x * 3, x), (0, 1)))
    assert [each.item() for each in slope(Tensor(4.0), Tensor(8.0))] == [2, 2]
    assert [each.item() for each in slope(Tensor(-4.0), Tensor(8.0))] == [3, 0]


@both_ways
def test_a_checkpoint_changes_no_value_gradient_or_draw(run):
    def outcome(wrapped):
        jg.manual_seed(0)
        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))

        @run
        def step(x):
            y, label = wrapped(lambda x: (block(x), "label"))(x)
            (y * y).sum().backward()
            return y, label

        y, label = step(Tensor(values(6, 4)))
        assert label == "label"
        return y, block[0].weight.grad, block[1].running_mean, Tensor.rand(2)

    for actual, expected in zip(outcome(jg.checkpoint), outcome(lambda f: f), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)


def test_checkpoints_save_memory():
    def arena_bytes(wrapped):
        def loss(weights, x):
            for w in weights:
                x = wrapped(lambda x, w: jg.tanh(jg.tanh(jg.tanh(jg.tanh(x @ w) @ w) @ w) @ w))(x, w)
            return x.sum()

        function = trace_function(jg.grad(loss), ([values(8, 8)] * 8, values(512, 8)), {})[0]
        compiled = compile_function(function, current_options())
        routine = compiled.blueprint.routine
        places = dict.fromkeys(routine.arguments, Operand(0))
        return Linker(compiled.blueprint, compiled.job.target, routine.steps, places, 1).program({}).arena_bytes

    assert arena_bytes(jg.checkpoint) < arena_bytes(lambda f: f) / 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jg.scan(lambda c, x: c, 0.0, jg.ones(2)), TypeError, r"scan: .* a pair \(carry, y\)"),
        (lambda: jg.scan(lambda c, x: (x, x), 0.0, jg.ones((2, 3))), TypeError, "scan: value 0 of the state"),
        (lambda: jg.scan(lambda c, x: (c, x), 0.0, jg.ones(2), length=3), ValueError, r"lengths \[2, 3\] differ"),
        (lambda: jg.scan(lambda c, x: (c, x), 0.0), ValueError, "has neither"),
        (lambda: jg.scan(lambda c, x: (c, x), 0.0, Tensor(1.0)), ValueError, "without axes"),
        (lambda: jg.cond(jg.ones(2) > 0, lambda: 1, lambda: 2), TypeError, "cond: .* a single bool"),
        (lambda: jg.cond(True, lambda: jg.ones(2), lambda: jg.ones(3)), TypeError, "cond: result 0 is float32"),
        (lambda: jg.cond(True, lambda: (1, 2), lambda: 1), TypeError, "cond: both functions must return the same"),
        (lambda: jg.cond(True, 1, 2), TypeError, "cond: expected a function"),
        (lambda: jg.jit(lambda x: x if x > 0 else -x)(Tensor(1.0)), jg.TracingError, "`cond`"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_eager_call_sees_what_has_changed_since_the_last():
    settings = {}

    def run(x):
        def loss(row):
            def step(carry, item):
                return settings["change"](carry * settings["scale"] + item * settings["weight"]), None

            return jg.scan(step, 0.0, row)[0]

        return jg.vmap(jg.grad(loss))(x).numpy()

    x = jg.Tensor(np.ones((2, 3), np.float32))
    for sign, scale, weight in [(1, 2.0, 1), (1, 2.0, 1), (1, 2.0, 5), (1, 3.0, 5), (-1, 3.0, 5), (1, 2.0, 1)]:
        settings.update(change=jg.positive if sign > 0 else jg.negative, scale=scale, weight=jg.Tensor(weight * 1.0))
        np.testing.assert_array_equal(run(x), [sign * weight * (sign * scale) ** np.arange(2, -1, -1)] * 2)
