"""Breakpoints, steps and watches at each level, and the search for a NaN's source."""

import inspect
import tracemalloc

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn, optim
from jitgrad import kernel as k
from jitgrad.ir import Ops
from jitgrad.rewrite import UPat

LEVELS = ("graph", "schedule", "tile")
X = np.array([[4, 1, 0.5], [2, 3, 9]], np.float32)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def spread(x):
    shifted = x - 1
    roots = jg.sqrt(shifted)
    return (roots * 2).sum(axis=1)


def finished(debugger):
    assert debugger.resume() is None
    return debugger.results


def test_steps_give_each_operation_with_its_operands_and_line():
    debugger = jg.debug(spread, X + 1)
    assert debugger.stop is debugger.results is None
    stops = list(iter(debugger.step, None))
    assert [stop.operation for stop in stops] == ["sub", "sqrt", "mul", "reduce", "reshape"]
    assert [stop.name for stop in stops] == ["v1", "v2", "v3", "v4", "v5"]
    np.testing.assert_array_equal(stops[0].operands["x"], X + 1)
    np.testing.assert_array_equal(stops[1].value, np.sqrt(X))
    assert stops[1].lines == ((__file__, line_of(spread, "sqrt")),)
    assert "v2: float32[2, 3] = sqrt(v1)" in debugger.listing()
    assert "v2: float32[2, 3] = sqrt(v1)" in repr(stops[1])
    assert "roots = jg.sqrt(shifted)" in repr(stops[1])
    assert debugger.step() is None


@pytest.mark.parametrize("what", [Ops.SQRT, "sqrt", "SQRT", "v2", UPat(Ops.SQRT, src=(UPat(Ops.SUB),))])
def test_a_breakpoint_stops_before_the_rest_has_run(what):
    debugger = jg.debug(spread, X + 1)
    debugger.break_on(what)
    assert debugger.resume().name == "v2"
    np.testing.assert_array_equal(debugger["v1"], X)
    np.testing.assert_array_equal(debugger["x"], X + 1)
    with pytest.raises(KeyError, match="v3 has not been computed"):
        debugger["v3"]
    np.testing.assert_allclose(finished(debugger)[0], 2 * np.sqrt(X).sum(axis=1), rtol=1e-6)


def test_breakpoints_by_line_condition_and_composite():
    debugger = jg.debug(spread, X + 1)
    debugger.break_on(line=line_of(spread, "return"), when=lambda stop: stop.value.size == 2)
    assert debugger.resume().operation == "reduce"
    debugger.clear()
    assert debugger.resume() is None
    debugger = jg.debug(lambda x: F.softmax(x * 2, dim=1) + 1, X)
    debugger.break_on("Softmax")
    np.testing.assert_allclose(debugger.resume().value.sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_breaks_where_a_nan_is_made(level):
    debugger = jg.debug(spread, X, level=level)
    debugger.break_on(when=lambda stop: stop.makes_nan)
    stop = debugger.resume()
    assert stop.operation == "sqrt"
    assert -0.5 in next(iter(stop.operands.values()))
    assert line_of(spread, "sqrt") in [origin.line for origin in stop.lines]
    assert bool(stop.kernel) == (level != "graph")
    assert "sqrt(" in repr(debugger)


@pytest.mark.parametrize("level", LEVELS[1:])
def test_memory_changes_at_the_store(level):
    debugger = jg.debug(lambda x: jg.sqrt(x[:1, :1] + 5), X, level=level)
    debugger.break_on("sqrt")
    debugger.break_on("m1")
    assert debugger.resume().operation == "sqrt"
    assert debugger["m1"].tolist() == [0]
    assert debugger.resume().operation == "store"
    assert debugger["m1"].tolist() == [3]
    assert debugger["x"].tolist() == X.ravel().tolist()


def halve(x):
    return jg.while_loop(lambda x: x.max() > 1, lambda x: x / 3, x)


@pytest.mark.parametrize("level", LEVELS)
def test_a_watch_sees_each_pass_of_a_loop(level):
    debugger = jg.debug(halve, np.array([27], np.float32), level=level)
    seen = debugger.watch("div")
    assert finished(debugger)[0].tolist() == [1]
    assert [stop.value.flat[0] for stop in seen] == [9, 3, 1]


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@k.kernel
def roots(x, out):
    out[:8] = k.sqrt(x[:8])


def by_hand(x):
    return roots(x, k.Output(x.shape), grid=1) + 1


PROGRAMS = {
    "handwritten": (lambda x: by_hand(x * x), (8,)),
    "attention": (attend, (1, 2, 8, 4)),
    "scan": (lambda x: jg.scan(lambda total, row: (total + row, total * row), x[0], x)[1], (5, 3)),
    "branch": (lambda x: jg.cond(x.sum() > 0, jg.exp, jg.tanh, x), (7,)),
    "gradient": (jg.grad(lambda x: jg.tanh(x @ x).sum()), (4, 4)),
    "bfloat16": (lambda x: (x.astype(jg.bfloat16) * 3).astype(jg.float32), (9,)),
    "dynamic": (jg.jit(lambda x: x.sum(axis=0) / x.shape[0], dynamic_axes={"x": {0: "rows"}}), (5, 3)),
    "sort": (lambda x: jg.sort(x)[::2], (9,)),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_those_of_the_compiled_function(name, level):
    function, shape = PROGRAMS[name]
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    (found,) = finished(jg.debug(function, x, level=level))
    np.testing.assert_allclose(found, jg.jit(function)(x).numpy(), rtol=0, atol=1e-5)


@pytest.mark.cpu_only
def test_a_gpu_kernel_needs_no_card():
    debugger = jg.debug(lambda x: (x * x).sum(), np.ones(4096, np.float32), level="tile", target="sm_80")
    exchanges = debugger.watch(Ops.SHUFFLE)
    assert finished(debugger)[0] == 4096
    assert exchanges


@pytest.mark.parametrize("level", LEVELS)
def test_a_training_step_is_the_next_real_one_and_changes_nothing(level):
    jg.manual_seed(3)
    model = nn.Sequential(nn.Dropout(), nn.Linear(3, 2))
    optimizer = optim.Adam(model.parameters(), lr=0.1)

    @jg.jit
    def step(x):
        optimizer.zero_grad()
        (model(x) ** 2).sum().backward()
        optimizer.step()

    step(X)
    before = model[1].weight.numpy()
    results = finished(jg.debug(step, X, level=level))
    np.testing.assert_array_equal(model[1].weight.numpy(), before)
    step(X)
    after = model[1].weight.numpy()
    assert any(each.shape == after.shape and np.allclose(each, after, rtol=0, atol=1e-6) for each in results)


@pytest.mark.parametrize("level", LEVELS)
def test_a_bad_index_ends_the_run(level):
    debugger = jg.debug(lambda x, places: x[places], X, np.array([5]), level=level)
    with pytest.raises(IndexError):
        debugger.resume()
    with pytest.raises(RuntimeError, match="has ended this run"):
        debugger.step()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="unknown level 'llvm'"):
        jg.debug(spread, X, level="llvm")
    with pytest.raises(TypeError, match="expected a function, got Tensor"):
        jg.debug(Tensor(X))
    with pytest.raises(ValueError, match="the tile level has no operation or value 'exp'"):
        jg.debug(spread, X, level="tile").break_on("exp")
    debugger = jg.debug(spread, X)
    for unknown in ("sqr", "v99", "m0"):
        with pytest.raises(ValueError, match=f"watch: the graph level has no operation or value '{unknown}'"):
            debugger.watch(unknown)
    with pytest.raises(TypeError, match="expected an operation"):
        debugger.break_on(12)
    with pytest.raises(KeyError, match="no input or value is named 'y'"):
        debugger["y"]


def test_a_nan_is_traced_to_its_operation():
    source = jg.find_nan(spread, X)
    assert (source.stop.operation, source.index, source.input) == ("sqrt", (0, 2), None)
    assert source.reaches_results and not source.in_gradient
    assert "1 of 6 elements, first at [0, 2], from sqrt(-0.5)" in repr(source)
    assert f"test_debugger.py:{line_of(spread, 'sqrt')}: roots = jg.sqrt(shifted)" in repr(source)
    assert jg.find_nan(spread, X + 1) is None


def test_the_line_is_not_that_of_an_equal_function():
    earlier = jg.jit(lambda x: jg.log(-x))
    earlier(X)

    def later(x):
        return jg.log(-x)

    assert jg.find_nan(later, X).stop.lines[0].line == line_of(later, "return")


def length(x):
    squares = (x * x).sum()
    root = jg.sqrt(squares)
    return root + 1


def by_backward(x):
    x = Tensor(x, requires_grad=True)
    length(x).backward()
    return x.grad


@pytest.mark.parametrize("gradient", [jg.grad(length), by_backward, jg.vmap(jg.grad(length))])
def test_a_nan_in_a_gradient_has_the_line_that_it_is_the_gradient_of(gradient):
    source = jg.find_nan(gradient, np.zeros((2, 3), np.float32))
    assert source.in_gradient
    assert f"at the gradient of test_debugger.py:{line_of(length, 'x * x')}" in repr(source)
    assert "mul(inf, 0.0)" in repr(source) or "mul(0.0, inf)" in repr(source)


def test_a_nan_that_came_in_names_its_input():
    layer, bad = nn.Linear(3, 2), np.where(X == 3, np.nan, X).astype(np.float32)
    source = jg.find_nan(lambda batch: layer(batch["pixels"]), {"pixels": bad})
    assert (source.input, source.index) == ("batch['pixels']", (1, 1))
    assert repr(source).startswith("NaN came in with the input batch['pixels']: 1 of 6 elements")
    with jg.no_grad():
        layer.bias[1] = np.nan
    assert jg.find_nan(lambda x: layer(x), X).input == "layer.bias"


def test_a_nan_that_is_left_out_yields_to_one_that_matters():
    def guarded(x):
        return jg.where(x > 1, jg.log(x - 1), 0)

    harmless = jg.find_nan(guarded, X)
    assert (harmless.stop.operation, harmless.reaches_results) == ("log", False)
    assert "No NaN reaches a result" in repr(harmless)
    assert jg.find_nan(lambda x: guarded(x) + jg.acos(x), X).stop.operation == "acos"
    assert jg.find_nan(lambda x: jg.where(x > 1, jg.log(x - 1), jg.sqrt(-x)), X).stop.operation == "sqrt"


def test_a_nan_is_followed_into_loops_and_not_into_composites():
    def falling(total, row):
        return jg.sqrt(total - row), total

    source = jg.find_nan(lambda x: jg.scan(falling, x[0] + 1, x)[0], X)
    assert (source.stop.operation, source.stop.lines[0].line) == ("sqrt", line_of(falling, "return"))
    masked = np.full((2, 3), -np.inf, np.float32)
    assert jg.find_nan(lambda x: F.softmax(x, dim=1), masked).stop.operation == "Softmax"


def test_a_handwritten_kernel_makes_a_nan_or_passes_one_on():
    assert jg.find_nan(by_hand, -np.ones(8, np.float32)).stop.operation == "kernel"
    assert jg.find_nan(by_hand, np.full(8, np.nan, np.float32)).input == "x"


def test_a_long_chain():
    def chain(x):
        for _ in range(3000):
            x = x - 1
        return jg.log(x)

    assert jg.find_nan(chain, X).stop.name == "v3001"


def test_a_large_product_is_never_whole_in_memory():
    a = np.random.default_rng(0).standard_normal((301, 301)).astype(np.float32)
    debugger = jg.debug(lambda a: a @ a, a)
    tracemalloc.start()
    (found,) = finished(debugger)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, a.astype(np.float64) @ a, rtol=0, atol=1e-4)
    assert peak < 301**3 * 4


def test_a_bfloat16_array_keeps_its_values():
    x = np.array([1.5, -2, 300], pytest.importorskip("ml_dtypes").bfloat16)
    assert jg.debug(lambda x: x + 1, x)["x"].tolist() == [1.5, -2, 300]
