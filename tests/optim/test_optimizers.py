"""The optimizers against their textbook rules in NumPy, eagerly and inside a jitted step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitgrad as jg
from jitgrad import Tensor, engine, nn, optim

SHAPES = [(3, 5), (4,), (4,)]
ALL = (True, True, True)
eager_and_jit = pytest.mark.parametrize("transform", [lambda function: function, jg.jit], ids=["eager", "jit"])


def sgd(value, gradient, state, group):
    gradient = gradient + group["weight_decay"] * value
    if momentum := group["momentum"]:
        state["v"] = momentum * state["v"] + (1 - group["dampening"]) * gradient if state else gradient
        gradient = gradient + momentum * state["v"] if group["nesterov"] else state["v"]
    return value - group["lr"] * gradient


def adam(value, gradient, state, group, decoupled=False):
    (beta1, beta2), decay = group["betas"], group["weight_decay"] * value
    value, gradient = (value - group["lr"] * decay, gradient) if decoupled else (value, gradient + decay)
    state["t"] = state.get("t", 0) + 1
    state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * gradient
    state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * gradient**2
    state["peak"] = np.maximum(state.get("peak", 0), state["v"])
    mean, power = state["m"] / (1 - beta1 ** state["t"]), state["peak" if group["amsgrad"] else "v"]
    return value - group["lr"] * mean / (np.sqrt(power / (1 - beta2 ** state["t"])) + group["eps"])


RULES = {optim.SGD: sgd, optim.Adam: adam, optim.AdamW: lambda *arguments: adam(*arguments, decoupled=True)}
STATEFUL = [(optim.SGD, {"momentum": 0.9, "dampening": 0.3}), (optim.Adam, {})]
CASES = [
    *STATEFUL,
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
    (optim.Adam, {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    (optim.AdamW, {"weight_decay": 0.2}),
]


class Race:
    """Steps an optimizer and its NumPy rule on the same gradients, and compares them."""

    def __init__(self, kind, settings, transform, grouped=lambda params: params):
        self.random = np.random.default_rng(0)
        self.params = [nn.Parameter(value) for value in self.draw()]
        self.values = [param.numpy().astype(float) for param in self.params]
        self.states = [{} for _ in SHAPES]
        self.optimizer = optimizer = kind(grouped(self.params), lr=0.1, **settings)
        params = self.params

        @transform
        def train(gradients, moving):
            optimizer.zero_grad()
            terms = zip(params, gradients, moving, strict=True)
            sum((param * gradient).sum() for param, gradient, moves in terms if moves).backward()
            optimizer.step()

        self.train = train

    def draw(self):
        return [self.random.standard_normal(shape, np.float32) for shape in SHAPES]

    def step(self, moving=ALL):
        gradients = self.draw()
        self.train(gradients, moving)
        groups = {param: group for group in self.optimizer.param_groups for param in group["params"]}
        for place, param in enumerate(self.params):
            if moving[place] and param in groups:
                gradient = gradients[place].astype(float) * (-1 if groups[param]["maximize"] else 1)
                rule = RULES[type(self.optimizer)]
                self.values[place] = rule(self.values[place], gradient, self.states[place], groups[param])
            assert_allclose(param.numpy(), self.values[place], rtol=1e-6, atol=1e-6)


@eager_and_jit
@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_rules(kind, settings, transform):
    race = Race(kind, settings, transform)
    for _ in range(5):
        race.step()


@eager_and_jit
@pytest.mark.parametrize(("kind", "settings"), STATEFUL)
def test_a_parameter_without_a_gradient_sits_the_step_out(kind, settings, transform):
    race, late, early = Race(kind, settings, transform), (True, False, True), (False, True, True)
    for moving in (late, late, ALL, ALL, early, ALL, late, ALL):
        race.step(moving)


@eager_and_jit
@pytest.mark.parametrize(("kind", "settings"), [*STATEFUL, (optim.AdamW, {})])
def test_changing_a_setting_compiles_nothing(kind, settings, transform):
    race = Race(kind, settings, transform)
    race.step()
    compiled, group = engine.statistics.functions_compiled, race.optimizer.param_groups[0]
    for step in range(1, 5):
        changes = {"lr": 0.1 / step if step > 1 else 0, "weight_decay": step % 2 / 10, "eps": step / 100}
        changes |= {"betas": (step / 10, 0.9), "momentum": step / 10, "dampening": step % 2 / 10}
        group.update({name: value for name, value in changes.items() if name in group})
        race.step()
    assert engine.statistics.functions_compiled == compiled


def test_a_scheduled_step_is_traced_once(capsys):
    weight = nn.Parameter([1.0, 2.0])
    optimizer = optim.Adam([weight])

    @jg.jit
    def step():
        print("traced")
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    for rate in (0.1, 0.2, 0, 0.4):
        optimizer.param_groups[0].update(lr=rate, betas=(rate, rate), weight_decay=rate)
        step()
    assert capsys.readouterr().out == "traced\n"


@eager_and_jit
def test_momentum_can_be_switched_on_later(transform):
    race = Race(optim.SGD, {"dampening": 0.5}, transform)
    for momentum in (0, 0, 0.9, 0.9, 0.9, 0, 0.5):
        race.optimizer.param_groups[0]["momentum"] = momentum
        race.step()


@eager_and_jit
def test_groups_have_their_own_settings_and_can_be_added(transform):
    race = Race(optim.Adam, {}, transform, lambda params: [{"params": params[0]}, {"params": params[1:2], "lr": 0.5}])
    race.step()
    race.optimizer.add_param_group({"params": race.params[2:], "betas": (0.5, 0.5)})
    race.params[2].grad = None
    race.step()
    race.step()
    assert [group["lr"] for group in race.optimizer.param_groups] == [0.1, 0.5, 0.1]


@eager_and_jit
def test_a_parameter_can_be_unfrozen(transform):
    race = Race(optim.Adam, {}, transform, lambda params: [params[0], params[1].requires_grad_(False), params[2]])
    race.step((True, False, True))
    assert not race.optimizer.state[race.params[1]]
    race.params[1].requires_grad = True
    for _ in range(3):
        race.step()


@eager_and_jit
@pytest.mark.parametrize(("kind", "settings"), STATEFUL)
def test_a_state_dict_is_a_snapshot_that_resumes_training(kind, settings, transform):
    race = Race(kind, settings, transform)
    race.step((True, False, True))
    saved, states = race.optimizer.state_dict(), [dict(state) for state in race.states]
    assert list(saved["state"]) == [0, 2] and saved["param_groups"][0]["params"] == [0, 1, 2]
    for _ in range(2):
        race.optimizer.param_groups[0]["lr"] = 0.3
        race.step()
        race.step()
        race.optimizer.load_state_dict(saved)
        race.states = [dict(state) for state in states]
        assert race.optimizer.param_groups[0]["lr"] == 0.1
    race.step()


def test_momentum_loads_without_a_step_count():
    weight = nn.Parameter([0.0])
    optimizer = optim.SGD([weight])
    group = {"params": [0], "lr": 1.0, "momentum": 0.5, "dampening": 0.5}
    optimizer.load_state_dict({"state": {0: {"momentum_buffer": np.array([4.0])}}, "param_groups": [group]})
    weight.grad = Tensor([2.0])
    optimizer.step()
    assert weight.tolist() == [-3]


def test_a_closure_computes_the_loss():
    weight = nn.Parameter([3.0])

    def closure():
        (loss := weight.square().sum()).backward()
        return loss

    with jg.no_grad():
        loss = optim.SGD([weight], lr=Tensor(0.25)).step(closure)
    assert (loss.item(), weight.tolist()) == (9, [1.5])


def test_half_precision_is_updated_in_float32():
    weight = nn.Parameter(np.ones(2, np.float16))
    weight.grad = Tensor(np.float16([0, 1e-4]))
    optim.Adam([weight], lr=0.25).step()
    assert weight.dtype is jg.float16 and weight.tolist() == [1, 0.75]


def test_an_infinite_parameter_does_not_become_nan():
    weight = nn.Parameter([-np.inf])
    weight.grad = Tensor([0.0])
    optim.Adam([weight]).step()
    assert weight.tolist() == [-np.inf]


def test_equally_shaped_parameters_share_a_kernel():
    def kernels_compiled(count, length):
        params = [nn.Parameter(np.ones(length, np.float32)) for _ in range(count)]
        for param in params:
            param.grad = Tensor(param.numpy())
        before = engine.statistics.kernels_compiled
        jg.jit(optim.Adam(params).step)()
        return engine.statistics.kernels_compiled - before

    assert kernels_compiled(12, 1013) <= 4


WEIGHT = nn.Parameter([1.0])
SAVED = {"state": {0: {"step": 1, "exp_avg": np.zeros(2)}}, "param_groups": [{"params": [0]}]}


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: optim.SGD([]), ValueError, "SGD: got an empty parameter list"),
        (lambda: optim.SGD(WEIGHT), TypeError, "not one tensor"),
        (lambda: optim.SGD({WEIGHT}), TypeError, "fixed order"),
        (lambda: optim.SGD([np.ones(1)]), TypeError, "not ndarray"),
        (lambda: optim.SGD([WEIGHT * 2]), ValueError, "computed from"),
        (lambda: optim.SGD([{"lr": 1}]), TypeError, "the key 'params'"),
        (lambda: optim.SGD([{"params": WEIGHT}, {"params": WEIGHT}]), ValueError, "more than once"),
        (lambda: optim.SGD([WEIGHT], lr=-1), ValueError, "lr must be a number from 0 up"),
        (lambda: optim.SGD([WEIGHT], lr="1e-3"), ValueError, "lr must be a number from 0 up"),
        (lambda: optim.SGD([WEIGHT], nesterov=True), ValueError, "nesterov needs a momentum"),
        (lambda: optim.AdamW([WEIGHT], betas=(0.9, 1)), ValueError, "AdamW: betas"),
        (lambda: optim.Adam([WEIGHT]).load_state_dict(SAVED), ValueError, r"exp_avg has shape \(2,\)"),
        (lambda: optim.Adam([WEIGHT, nn.Parameter([1.0])]).load_state_dict(SAVED), ValueError, r"hold \[2\]"),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_subclass_with_its_own_step_resumes_with_its_state(tmp_path):
    class Averaged(optim.Optimizer):
        def step(self):
            (param,) = self.param_groups[0]["params"]
            state = self.state[param]
            state["step"], state["total"] = state.get("step", 0) + 1, state.get("total", 0) + param.detach().sum()

    weight = nn.Parameter([1.0, 2.0])
    first, second = Averaged([weight], {}), Averaged([weight], {})
    first.step()
    jg.save(tmp_path / "saved", first.state_dict())
    second.load_state_dict(jg.load(tmp_path / "saved"))
    second.step()
    assert second.state[weight]["step"] == 2 and second.state[weight]["total"].item() == 6


@eager_and_jit
def test_the_state_follows_a_model_into_float64(transform):
    model = nn.Linear(1, 1, bias=False)
    optimizer = optim.SGD(model.parameters(), momentum=0.5)
    model.to(jg.float64).weight.grad = Tensor([[0.1]], jg.float64)
    transform(optimizer.step)()
    assert optimizer.state[model.weight]["momentum_buffer"].item() == 0.1
