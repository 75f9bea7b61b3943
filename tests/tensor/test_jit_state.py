"""Python state under `jit`: what is guarded, what is repeated at each call, and what happens only when tracing."""

import argparse
import functools
import queue
import threading
import types
import weakref
from collections import deque

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, nn
from jitgrad.tensor import runtime_scalar

SCALE = 1.0
WEIGHT = None


def scaled(x):
    return x * SCALE


class Base:
    factor = 1.0

    def apply(self, x):
        return x * self.factor


class Model(Base):
    def __call__(self, x):
        return super().apply(x)


class Slotted:
    __slots__ = ("factor",)

    @property
    def doubled(self):
        return self.factor * 2 / 2


def in_cell():
    factor = 1.0

    def change(value):
        nonlocal factor
        factor = value

    return lambda x: x * factor, change


def in_global():
    return lambda x: scaled(x), functools.partial(globals().__setitem__, "SCALE")


def in_attribute():
    model = Model()
    return model, lambda value: setattr(model, "factor", value)


def in_class():
    class Own(Model):
        pass

    Own.factor = 1.0
    return Own().apply, lambda value: setattr(Own, "factor", value)


def in_slot():
    holder = Slotted()
    return lambda x: x * holder.doubled, lambda value: setattr(holder, "factor", value)


def in_module():
    module = types.ModuleType("configuration")
    return lambda x: x * module.factor, lambda value: setattr(module, "factor", value)


def in_namespace():
    settings, name = argparse.Namespace(), "factor"
    return lambda x: x * getattr(settings, name), lambda value: setattr(settings, name, value)


def in_thread_local():
    local = threading.local()
    return lambda x: x * local.factor, lambda value: setattr(local, "factor", value)


def in_containers():
    tree = {"a": [deque()]}
    return lambda x: x * tree["a"][0][0][1], lambda value: tree["a"].__setitem__(0, deque([(0, value)]))


def in_long_list():
    items = [0.0] * 100
    return lambda x: x * items[70], lambda value: items.__setitem__(70, value)


def in_default_and_partial():
    box = [1.0]
    return functools.partial(lambda unused, x, box=box: x * box[0], None), lambda value: box.__setitem__(0, value)


def in_decorated():
    function, change = in_cell()
    return jg.no_grad()(jg.jit(function)), change


PLACES = [
    *(in_cell, in_global, in_attribute, in_class, in_slot, in_module, in_namespace, in_containers, in_long_list),
    *(in_default_and_partial, in_decorated, in_thread_local),
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", [float, Tensor])
def test_state_is_guarded_and_settles(place, kind):
    function, change = place()
    traces = []
    f = jg.jit(lambda x: (traces.append(None), function(x))[1])
    for value in (2.0, 3.0, 4.0, 5.0, 6.0, 7.0):
        change(kind(value))
        assert f(Tensor(1.0)).item() == value
    assert len(traces) <= 3


def test_attributes_may_come_and_go():
    model = Model()
    f = jg.jit(lambda x: model(x) + (10 if hasattr(model, "extra") else 0))
    x = Tensor(1.0)
    assert f(x).item() == 1
    model.factor = 2.0
    assert f(x).item() == 2
    model.extra = None
    assert f(x).item() == 12
    del model.extra, model.factor
    assert f(x).item() == 1


def test_modules_are_guarded():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)), Tensor([1.0, 2.0])
    f = jg.jit(model)
    changes = (
        model.train,
        model.eval,
        lambda: setattr(model[0], "weight", nn.Parameter(jg.ones(2, 2))),
        lambda: model.append(nn.Tanh()),
        model.train,
    )
    for change in changes:
        change()
        assert f(x).tolist() == pytest.approx(model(x).tolist())


def test_functions_as_arguments_take_turns():
    traces = []
    f = jg.jit(lambda g, x: (traces.append(None), g(x))[1])
    functions = (jg.negative, abs, nn.ReLU(), nn.Identity())
    assert [f(g, Tensor(-1.0)).item() for g in functions * 2] == [1, 1, 0, -1] * 2
    assert len(traces) == len(functions)


def test_sets_are_guarded():
    active = {"a"}
    f = jg.jit(lambda x: x + ("b" in active))
    assert f(Tensor(0)).item() == 0
    active ^= {"a", "b"}
    assert f(Tensor(0)).item() == 1


def test_what_views_and_weak_references_show_is_guarded():
    settings, layer = {"gain": 1}, jg.nn.Identity()
    frozen, gains, owner = types.MappingProxyType(settings), settings.values(), weakref.ref(layer)
    fs = [jg.jit(lambda x: x * frozen["gain"]), jg.jit(lambda x: x * sum(gains)), jg.jit(lambda x: x * owner().gain)]
    for settings["gain"] in (1, 2, 3):
        layer.gain = settings["gain"]
        assert [f(Tensor(1)).item() for f in fs] == [layer.gain] * 3


def test_an_iterator_that_would_stand_still_is_reported():
    batches = iter([1, 2])
    with pytest.warns(RuntimeWarning, match=r"calls next\(\)"):
        jg.jit(lambda x: x * next(batches))(Tensor(1))


def test_arrays_changed_in_place_are_noticed():
    array = np.zeros(4, np.float32)
    f = jg.jit(lambda x: x + array[::2] + float(array.sum()))
    for value in (1, 2, 3):
        array[:] = value
        assert f(Tensor([0.0, 0.0])).tolist() == [5 * value] * 2


def test_what_no_code_names_is_not_guarded():
    class Trainer:
        def __init__(self):
            self.weight, self.history, self.traces = Tensor(2.0), [], []

        @jg.jit
        def step(self, x):
            self.traces.append(None)
            return x * self.weight

    trainer = Trainer()
    for n in range(4):
        trainer.history.append(trainer.step(Tensor(1.0)).item())
        trainer.label = str(n)
    assert (trainer.history, len(trainer.traces)) == ([2] * 4, 2)
    other = Trainer()
    other.weight += 1
    assert (other.step(Tensor(1.0)).item(), trainer.step(Tensor(1.0)).item()) == (3, 2)


def test_records_of_calls_are_kept_only_when_tracing():
    calls, log, counts = 0, [], {"n": 0}

    @jg.jit
    def f(x):
        nonlocal calls
        calls += 1
        counts["n"] += 1
        log.append(f"trace {calls}")
        return x + 1

    for shape in (1, 2, 1, 2, 1):
        f(jg.ones(shape))
    assert (calls, type(calls), counts, log) == (2, int, {"n": 2}, ["trace 1", "trace 2"])


def test_other_records_stop_tracing_too():
    seen, tally = {}, np.zeros(1)

    @jg.jit
    def f(x):
        seen[len(seen)] = object()
        tally[0] += 1
        return x + 1

    for _ in range(20):
        f(Tensor(1))
    assert len(seen) == tally[0] <= 4


def rebinding(state, x):
    state.h = state.h * 0.5 + x
    return state.h


def rebinding_a_tree(state, x):
    state.pair = (state.pair[1], {"sum": state.pair[0]["sum"] + x})
    return state.pair[0]["sum"]


def made_lazily(state, x):
    if state.lazy is None:
        state.lazy = jg.zeros_like(x)
    state.lazy += x
    return state.lazy * 2


def made_under_a_key(state, x):
    slot = state.table.setdefault(state.h, {})
    if not slot:
        slot.update(step=0, moment=jg.zeros_like(x))
    slot["step"] += 1
    slot["moment"] = slot["moment"] * 0.5 + x
    return slot["moment"] / (1 - 0.5 ** slot["step"])


def made_as_an_object(state, x):
    if state.lazy is None:
        state.lazy = Model()
        state.lazy.factor = Tensor.rand(requires_grad=True)
    state.lazy(x).backward()
    return state.lazy.factor.grad * state.lazy.factor


def counting(state, x):
    state.count += 1
    return x * state.count if state.count % 2 else x


def toggling(state, x):
    state.flag = not state.flag
    return x if state.flag else -x


def sliding(state, x):
    state.window.append(x * 2)
    return sum(state.window)


def logging_tensors(state, x):
    state.log.append(x * 2)
    return x


def rebinding_a_global(state, x):
    global WEIGHT
    WEIGHT = x if WEIGHT is None else WEIGHT - x
    return WEIGHT


STEPS = [
    *(rebinding, rebinding_a_tree, made_lazily, made_under_a_key, made_as_an_object, counting, toggling, sliding),
    *(logging_tensors, rebinding_a_global),
]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("as_argument", [False, True])
def test_changes_to_state_are_those_of_the_plain_function(step, as_argument):
    def run(wrap):
        global WEIGHT
        WEIGHT = None
        jg.manual_seed(0)
        state = types.SimpleNamespace(h=Tensor(1.0), lazy=None, table={}, count=0, flag=False, log=[])
        state.pair, state.window = ({"sum": Tensor(0.0)}, {"sum": Tensor(1.0)}), deque(maxlen=2)
        traces = []
        if as_argument:
            f = functools.partial(wrap(lambda state, x: (traces.append(None), step(state, x))[1]), state)
        else:
            f = wrap(lambda x: (traces.append(None), step(state, x))[1])
        results = [f(Tensor(float(n))) for n in range(8)]
        return [float(each) for each in (*results, state.h, state.count, state.flag, *state.log)], len(traces)

    (expected, _), (actual, traces) = run(lambda function: function), run(jg.jit)
    assert actual == pytest.approx(expected, rel=1e-6)
    assert traces <= 3


def test_a_growing_cache_gives_the_right_results():
    keys = []

    @jg.jit
    def f(x):
        keys.append(x + 1)
        return sum(keys)

    assert [f(Tensor(n)).item() for n in range(3)] == [1, 3, 6]
    keys.clear()
    assert f(Tensor(7)).item() == 8


def test_rebound_state_stays_differentiable():
    state = types.SimpleNamespace(h=Tensor(1.0), w=Tensor(2.0, requires_grad=True))
    step = jg.jit(lambda: setattr(state, "h", state.h * state.w))
    for _ in range(3):
        step()
    state.h.backward()
    assert state.w.grad.item() == 12


def test_runtime_scalars_never_trace_again():
    group, traces = {"rate": 1, "pair": (0.5, 0.25), "decay": 0.0}, []

    @jg.jit
    def f(x):
        traces.append(None)
        rate, pair, decay = (runtime_scalar(group, name) for name in group)
        return x * rate + (1 - pair[0]) * pair[1] + (decay if decay != 0 else 0)

    with jg.options():
        for rate in (1, 0.5, np.float64(0.25)):
            group.update(rate=rate, pair=(rate, 2.0))
            assert f(Tensor(4.0)).item() == 4 * rate + (1 - rate) * 2
    assert len(traces) == 1
    for group["decay"] in (1.0, 2.0):
        assert f(Tensor(4.0)).item() == 2.5 + group["decay"]
    assert len(traces) == 2


def test_a_runtime_scalar_may_also_be_read_and_written_directly():
    group = {"rate": 1.0}
    read = jg.jit(lambda x: x * runtime_scalar(group, "rate") + group["rate"])

    @jg.jit
    def write(x, step):
        group["rate"] = 1 / step
        return x * runtime_scalar(group, "rate")

    for step in (1, 2, 4, 8):
        assert write(Tensor(1.0), step).item() == group["rate"] == 1 / step
        assert read(Tensor(1.0)).item() == 2 / step


def test_a_failed_trace_restores_everything():
    w, array = Tensor(1.0, requires_grad=True), np.zeros(1)
    state = types.SimpleNamespace(h=w, count=0, log=[], table={"a": 1})

    @jg.jit
    def f(x):
        (w * x).backward()
        w.assign(5.0)
        state.h, state.count, state.new = x * 2, state.count + 1, x
        state.log.append(x)
        state.table.clear()
        array[0] = 1
        raise KeyError("failed")

    with pytest.raises(KeyError, match="failed"):
        f(Tensor(2.0))
    assert (w.item(), w.grad, array[0], state.h is w) == (1, None, 0, True)
    assert (state.count, state.log, state.table, hasattr(state, "new")) == (0, [], {"a": 1}, False)


def test_a_leaked_tensor_says_so():
    box = queue.SimpleQueue()
    jg.jit(lambda x: box.put(x * 2))(Tensor(1.0))
    leaked = box.get() + 1
    for use in (Tensor.item, jg.jit(lambda x: x + 1), jg.jit(lambda _: leaked + 1)):
        with pytest.raises(jg.TracingError, match="has no value outside"):
            use(leaked)


def test_endless_tracing_is_reported():
    f = jg.jit(lambda name: None)
    with pytest.warns(RuntimeWarning, match="has traced"):
        for number in range(60):
            f(str(number))
