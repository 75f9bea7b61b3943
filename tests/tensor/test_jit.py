"""A jitted function returns what the plain one would: arguments, results, tensors from outside, and gradients."""

import dataclasses
import math
from collections import OrderedDict, defaultdict, namedtuple
from functools import partial

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor
from jitgrad.engine import compile_function
from jitgrad.settings import current_options
from jitgrad.tensor.transforms.jit import trace_function
from tests.tensor.helpers import AWKWARD_ARRAYS, address, assert_close, compiling_at_most, values


def counted(function):
    """The jitted function, and a list with an item for each trace."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return jg.jit(traced), traces


def test_results_are_fresh():
    count = Tensor(0)
    step = jg.jit(lambda: (count.assign(count + 1), count * 2))
    results = [step() for _ in range(4)]
    assert [(a.item(), b.item()) for a, b in results] == [(1, 2), (2, 4), (3, 6), (4, 8)]
    same, constant = jg.jit(lambda x: x), jg.jit(lambda: Tensor([1, 2]))
    passed, made = same(count), constant()
    passed.assign(0)
    made[0] = 9
    assert (count.item(), constant().tolist()) == (4, [1, 2])


def test_what_traces_again():
    f, traces = counted(lambda x, y=None, mode="a": x + (1 if y is None else y) if mode == "a" else -x)
    a, b = Tensor([1.0]), Tensor([2.0])
    calls = [
        (lambda: f(a), [2]),
        (lambda: f(Tensor([1.0, 2.0])), [2, 3]),
        (lambda: f(Tensor([1])), [2]),
        (lambda: f(a, b), [3]),
        (lambda: f(a, a), [2]),
        (lambda: f(a, y=b), [3]),
        (lambda: f(a, mode="b"), [-1]),
        (lambda: f(a, mode="a"), [2]),
    ]
    for call, expected in calls * 2:
        assert call().tolist() == expected
    assert len(traces) == len(calls)


Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: Tensor
    name: str


class Box:
    def __init__(self, x):
        self.x = x


def test_nested_arguments_and_results():
    def swap(tree):
        pair, record = tree["items"]
        groups = defaultdict(list, x=[record.x])
        return [Pair(pair.b, pair.a * 2), dataclasses.replace(record, x=-record.x), OrderedDict(b=Box(pair.a)), groups]

    f, traces = counted(swap)
    for n in (1.0, 2.0, 3.0):
        pair, record, boxes, groups = f({"items": (Pair(Tensor(n), None), Record(np.array(n, np.float32), "r"))})
        assert (pair.a, pair.b.item(), record.x.item(), record.name) == (None, 2 * n, -n, "r")
        assert (boxes["b"].x.item(), groups["x"][0].item(), groups["new"]) == (n, n, [])
    assert len(traces) == 1


def test_the_order_of_a_dict_is_part_of_its_structure():
    first = jg.jit(lambda named: next(iter(named.values())))
    assert [first(dict.fromkeys(keys) | {"a": Tensor(1), "b": Tensor(2)}).item() for keys in ("ab", "ba")] == [1, 2]


def test_fresh_objects_as_arguments_settle():
    f, traces = counted(lambda box: box.x + 1)
    assert [f(Box(Tensor(n))).item() for n in range(5)] == [1, 2, 3, 4, 5]
    assert len(traces) == 2


@pytest.mark.parametrize("name", AWKWARD_ARRAYS)
def test_any_array_is_an_argument(name):
    array, f = AWKWARD_ARRAYS[name], jg.jit(lambda x: x * 2)
    for each in (array.copy(), array, array):
        assert_close(f(each), array * 2)


def test_array_arguments_are_never_written_or_kept():
    def f(x):
        old = x[...]
        x += 1
        return old, x

    array = np.zeros(2, np.float32)
    old, new = jg.jit(f)(array)
    assert array.tolist() == [0, 0]
    array[:] = 5
    assert (old.tolist(), new.tolist()) == ([0, 0], [1, 1])


def test_writes_to_aliased_arguments_and_state():
    state = Tensor([0.0])

    def f(a, b):
        a += 1
        return b + state

    jitted = jg.jit(f)
    for places in ((0, 1), (0, 0), (2, 1), (1, 2), (2, 2), (1, 0)):
        outcomes = []
        for function in (f, jitted):
            tensors = [Tensor([10.0]), Tensor([20.0]), state.assign(100.0)]
            outcomes.append([function(*[tensors[place] for place in places]).item(), *map(float, tensors)])
        assert outcomes[0] == outcomes[1]


def test_state_is_written_in_place_unless_something_sees_it():
    cache = jg.zeros(4, 2).realize()
    write, traces = counted(lambda place, row: cache.__setitem__(place, row))
    before = address(cache)
    for place in range(3):
        write(place, np.full(2, place + 1, np.float32))
    assert address(cache) == before
    for witness in (np.asarray, Tensor.detach, lambda x: x * 1):
        write(3, np.zeros(2, np.float32))
        old = witness(cache)
        write(3, np.ones(2, np.float32))
        assert (old[:, 0].tolist(), cache[:, 0].tolist()) == ([1, 2, 3, 0], [1, 2, 3, 1])
    assert len(traces) == 2
    with pytest.raises(IndexError):
        write(4, np.zeros(2, np.float32))
        jg.synchronize()
    assert cache[:, 0].tolist() == [1, 2, 3, 1]


def test_state_may_swap_and_share():
    a, b, c = Tensor([1]), Tensor([2]), Tensor([0])

    @jg.jit
    def step():
        old = a.detach()
        a.assign(a + b)
        b.assign(old)
        c.assign(a)

    for expected in ([3, 1, 3], [4, 3, 4], [7, 4, 7]):
        step()
        assert [a.item(), b.item(), c.item()] == expected


def test_a_scalar_becomes_an_input_once_it_changes():
    f, traces = counted(lambda x, s: x * (s * 2 + 1) if s > 0 else x - np.sqrt(-s))
    x = Tensor([1.0], jg.float64)
    with compiling_at_most(3):
        for s in (1.0, 1.0, 0.1, 0.2, -4.0, -9.0, 0.3):
            assert f(x, s).item() == (s * 2 + 1 if s > 0 else 1 - math.sqrt(-s))
    assert len(traces) == 3


SCALAR_USES = {
    "shape": lambda x, n: jg.ones(n).sum() + x,
    "range": lambda x, n: sum(x for _ in range(n)),
    "math": lambda x, n: x * math.exp(n),
    "key": lambda x, n: x * {1: 5, 2: 6, 3: 7}[n],
    "text": lambda x, n: x * int(f"1{n}"),
    "type": lambda x, n: x * (2 ** (2 - n)) if isinstance(n, int) else None,
    "narrow": lambda x, n: x.astype(jg.uint8) + 85 * n,
    "beyond": lambda x, n: x.astype(jg.uint8) < 100 * n,
    "fill": lambda x, n: jg.full(2, n / 10, dtype=jg.float64),
    "tensor": lambda x, n: Tensor([n, n + 1]) + jg.asarray(n),
    "where": lambda x, n: jg.where(x > 1, n, 0.5).clip(max=n - 1),
    "setting": lambda x, n: (-x).leaky_relu(n / 10),
    "slice": lambda x, n: x[n - 1 : n + 1],
    "array": lambda x, n: x + np.ones(3, np.float32) * n,
}


@pytest.mark.parametrize("use", SCALAR_USES)
def test_scalars_act_as_their_values(use):
    x, plain = Tensor([1, 2, 3]), SCALAR_USES[use]
    f = jg.jit(plain)
    for n in (1, 2, 3, 2):
        actual, expected = f(x, n), plain(x, n)
        assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


def test_equal_scalars_of_other_types_are_told_apart():
    f = jg.jit(lambda s: (1 / (Tensor([1]) * s), s))
    for s in (0.0, -0.0, 0, False, np.float32(0), math.nan, 0.0):
        result, back = f(s)
        assert (repr(result), repr(back)) == (repr(1 / (Tensor([1]) * s)), repr(s))


def test_a_moving_window_and_a_pinned_scalar_stop_compiling():
    x = Tensor(values(20))
    window, traces = counted(lambda i: x[i : i + 4] * 2)
    decay = jg.jit(lambda t: x * math.exp(float(-t)))
    with compiling_at_most(4):
        for i in range(8):
            assert_close(window(i), x.numpy()[i : i + 4] * 2)
            assert_close(decay(i), x.numpy() * math.exp(-i))
    assert len(traces) == 2


def test_functions_of_math_take_changing_numbers():
    cos = math.cos

    def plain(t):
        return Tensor(1.0) * math.exp(-t) * cos(math.pi * t) + math.isnan(t)

    f, traces = counted(plain)
    for t in (0.1, 0.2, 0.7, 0.9, 1.3):
        assert_close(f(t), plain(t).numpy())
    assert len(traces) == 2
    assert math.cos is cos
    parts = jg.jit(lambda t: (math.modf(t), np.modf(t)))
    assert [parts(t) for t in (1.5, 2.5, 2.5)] == [((0.5, 1),) * 2, ((0.5, 2),) * 2, ((0.5, 2),) * 2]


@pytest.mark.parametrize(
    "make", [lambda x: lambda: x, lambda x: map(abs, [x]), lambda x: (n for n in "ab"), lambda x: partial(abs, x + 1)]
)
def test_results_that_could_not_be_made_again_are_refused(make):
    with pytest.raises(jg.TracingError, match="cannot return a"):
        jg.jit(make)(Tensor(1.0))


def test_errors_of_scalar_arithmetic_are_the_plain_ones():
    f = jg.jit(lambda s: Tensor(1.0) * (1 / s))
    assert [f(s).item() for s in (1.0, 2.0)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        f(0.0)


@pytest.mark.parametrize("need", [bool, float, Tensor.item, Tensor.numpy, np.asarray, Tensor.tolist])
def test_python_cannot_have_a_traced_value(need):
    with pytest.raises(jg.TracingError, match=r"`where\(.*`while_loop`"):
        jg.jit(lambda x: need(x + 1))(Tensor(1.0))


def test_python_can_have_shapes_and_constants(capsys):
    f = jg.jit(lambda x: (print(x.realize()), x * jg.arange(len(x)).sum().item())[1])
    assert f(jg.ones(3)).tolist() == f(jg.ones(3)).tolist() == [3, 3, 3]
    assert capsys.readouterr().out.startswith("Tensor(<traced, shape (3,)>, dtype=float32")


def test_draws_are_those_of_the_plain_function():
    def f():
        return Tensor.rand(3) - Tensor.rand(3)

    def seeded():
        jg.manual_seed(5)
        return f()

    runs = []
    for wrap in (lambda function: function, jg.jit):
        jg.manual_seed(2)
        first, second = wrap(f), wrap(seeded)
        runs.append([call().tolist() for call in (first, first, f, second, first, second, f)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_nesting_and_grad():
    square = jg.jit(lambda x: x * x)
    x = Tensor(3.0)
    assert square(x).item() == 9
    assert jg.jit(lambda x: square(x) + square(np.array(2, np.float32)))(x).item() == 13
    assert jg.grad(square)(x).item() == jg.jit(jg.grad(square))(x).item() == 6
    assert jg.grad(jg.jit(jg.grad(square)))(x).item() == 2


def test_results_stay_differentiable():
    def forward(x, scale):
        return (x * w * scale + Tensor.rand(2)) * w

    gradients = []
    for function in (forward, jg.jit(forward)):
        jg.manual_seed(0)
        w, x, batch = Tensor([2.0, 3.0], requires_grad=True), Tensor([1.0, 2.0], requires_grad=True), values(2)
        loss = (function(function(x * 2, 1.0), 2.0) + function(batch, 3.0)).sum()
        batch[:] = 0
        with jg.no_grad():
            w += 1
            assert not function(x, 1.0).requires_grad
        w.realize()
        loss.backward()
        gradients.append([w.grad.numpy(), x.grad.numpy()])
    assert_close(*gradients)


def test_a_long_chain_of_calls_is_followed_and_freed():
    x = Tensor(1.0, requires_grad=True)
    negate, y = jg.jit(lambda x: -x), x
    for _ in range(1500):
        y = negate(y)
    y.backward()
    assert x.grad.item() == 1


@pytest.mark.parametrize("zero", ["before", "after", "never"])
def test_training_steps(zero):
    def step(x):
        if zero == "before":
            w.grad = None
        prediction = x * w
        loss = (prediction**2).sum()
        loss.backward()
        with jg.no_grad():
            w.assign(w - 0.1 * w.grad)
        if zero == "after":
            w.grad = None
        return loss, prediction

    histories = []
    jitted, traces = counted(step)
    for function in (step, jitted):
        w = Tensor([1.0, 2.0], requires_grad=True)
        before = address(w)
        results = [(*function(values(2, seed=seed)), w.grad) for seed in range(4)]
        histories.append([[loss.item(), *(w if grad is None else grad).tolist()] for loss, _, grad in results])
    assert_close(*histories)
    assert not any(loss.requires_grad or prediction.requires_grad for loss, prediction, _ in results)
    assert (len(traces), address(w)) == (2 if zero == "never" else 1, before)


def test_backward_inside_reaches_a_graph_outside():
    w = Tensor(3.0, requires_grad=True)
    finish = jg.jit(lambda hidden: (hidden * hidden).backward())
    finish(w * 2)
    finish(w)
    assert w.grad.item() == 24 + 6


def test_freezing_is_noticed_and_repeated():
    w = Tensor(1.0, requires_grad=True)
    f, traces = counted(lambda: w * 2)
    for wanted in (True, False, True, False):
        w.requires_grad = wanted
        assert f().requires_grad == wanted
    assert len(traces) == 2
    jg.jit(lambda: w.requires_grad_())()
    (w * 2).backward()
    assert w.grad.item() == 2


def test_weights_that_are_only_read_may_still_change():
    x, array = values(64, 64), values(64, 64, seed=1) / 8
    w = Tensor(array)
    f, double = jg.jit(lambda x: x @ (w + 1).T), jg.jit(lambda: w.assign(w * -1))
    assert trace_function(f, (x,), {})[2]
    for change in (double, lambda: w.assign(w * -1)) * 3:
        np.testing.assert_allclose(f(x), x @ (array + 1).T, atol=1e-4)
        change()
        array = -array
    w.data = w.astype(jg.float64)[:8]
    assert (f(x).shape, f(x).dtype) == ((64, 8), jg.float64)


def test_options():
    f, traces = counted(lambda x: x + 1)
    for threads in (0, 1, 1, 0):
        with jg.options(threads=threads):
            f(Tensor(1))
    assert len(traces) == 2
    assert jg.jit(threads=1)(lambda x: x + 1)(Tensor(1)).item() == 2
    with pytest.raises(TypeError, match="unknown option"):
        jg.jit(colour=1)


def test_trace_function_is_what_jit_compiles_and_changes_nothing():
    total, state = Tensor([0.0, 0.0]), {"calls": 0}

    @jg.jit
    def f(x):
        state["calls"] += 1
        state["last"] = total.assign(total + x * Tensor.rand(2))

    jg.manual_seed(0)
    function, updates, constants = trace_function(f, (Tensor([1.0, 1.0]),), {})
    assert (total.tolist(), state, len(updates)) == ([0, 0], {"calls": 0}, 1)
    compile_function(function, current_options(), updates, constants, total.device)
    with compiling_at_most(0):
        f(Tensor([1.0, 1.0]))
    jg.manual_seed(0)
    assert total.tolist() == Tensor.rand(2).tolist()
