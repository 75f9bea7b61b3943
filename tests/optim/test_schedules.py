"""Learning-rate schedules and gradient clipping: their values, and that a jitted step is traced once under them."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitgrad as jg
from jitgrad import Tensor, nn, optim
from jitgrad.engine import statistics
from jitgrad.optim import lr_scheduler as schedules

METRICS = [3, 2, 2, 2, 2, 2, 2, 1]


def warm_up_and_decay(optimizer):
    phases = [schedules.LinearLR(optimizer, 0.25, 0.75, 2), schedules.ExponentialLR(optimizer, 0.5)]
    return schedules.SequentialLR(optimizer, phases, [3])


CASES = {
    "step": (lambda o: schedules.StepLR(o, 3, 0.5), [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
    "multi-step": (lambda o: schedules.MultiStepLR(o, [1, 4, 4], 0.5), [1, 0.5, 0.5, 0.5] + [0.125] * 4),
    "exponential": (lambda o: schedules.ExponentialLR(o, 0.5), 0.5 ** np.arange(8)),
    "linear": (lambda o: schedules.LinearLR(o, 0.2, 1, 4), [0.2, 0.4, 0.6, 0.8, 1, 1, 1, 1]),
    "cosine": (lambda o: schedules.CosineAnnealingLR(o, 3, 0.2), [1, 0.8, 0.4, 0.2, 0.4, 0.8, 1, 0.8]),
    "lambda": (lambda o: schedules.LambdaLR(o, lambda step: step % 3), np.arange(8) % 3),
    "one cycle": (
        lambda o: schedules.OneCycleLR(o, 4, 8, None, None, 0.5, "linear", False, div_factor=4, final_div_factor=2),
        [1, 2, 3, 4, 3.125, 2.25, 1.375, 0.5],
    ),
    "sequential": (warm_up_and_decay, [0.25, 0.5, 0.75, 1, 0.5, 0.25, 0.125, 0.0625]),
    "plateau": (lambda o: schedules.ReduceLROnPlateau(o, "min", 0.5, 1, cooldown=1), [1] * 4 + [0.5] * 3 + [0.25]),
}


def advance(scheduler, epoch):
    scheduler.step(*[Tensor(METRICS[epoch])] * isinstance(scheduler, schedules.ReduceLROnPlateau))


def jitted_step(weight, optimizer):
    """A step down a slope of 1, which prints whenever it is traced."""

    @jg.jit
    def step():
        print("traced")
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("name", CASES)
def test_a_jitted_step_follows_the_schedule(name, capsys):
    (make, rates), weight = CASES[name], nn.Parameter([0.0])
    optimizer = optim.SGD([weight], lr=1)
    scheduler, step = make(optimizer), jitted_step(weight, optimizer)
    for epoch in range(8):
        assert scheduler.get_last_lr() == pytest.approx([rates[epoch]])
        step()
        advance(scheduler, epoch)
    assert weight.item() == pytest.approx(-sum(rates)) and capsys.readouterr().out == "traced\n"


@pytest.mark.parametrize("name", CASES)
def test_resuming(name):
    (make, rates), saved = CASES[name], None
    for epoch in range(8):
        optimizer = optim.SGD([nn.Parameter([0.0])], lr=1)
        scheduler = make(optimizer)
        for part, state in zip((optimizer, scheduler), saved or (), strict=False):
            part.load_state_dict(state)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rates[epoch])
        advance(scheduler, epoch)
        saved = optimizer.state_dict(), scheduler.state_dict()


def test_a_scheduler_needs_an_optimizer():
    for make, _ in CASES.values():
        with pytest.raises(TypeError, match="expected an optimizer, got Linear"):
            make(nn.Linear(1, 1))


def test_a_schedule_may_advance_inside_the_jitted_step(capsys):
    optimizer = optim.SGD([nn.Parameter([0.0])], lr=1)
    scheduler = schedules.CosineAnnealingLR(optimizer, 40)
    step = jg.jit(lambda: (print("traced"), scheduler.step()))
    for _ in range(20):
        step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5) and capsys.readouterr().out.count("traced") <= 4


def test_a_step_that_can_reach_its_scheduler_keeps_one_program():
    """A second program could round differently, and a resumed run would then not repeat an unbroken one."""
    weight = nn.Parameter([1.0, 2.0])
    parts = {"optimizer": optim.Adam([weight])}
    parts["schedule"] = schedules.OneCycleLR(parts["optimizer"], 0.1, total_steps=9)

    @jg.jit
    def step():
        (weight * weight).sum().backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()

    counts = set()
    for _ in range(4):
        step()
        parts["schedule"].step()
        counts.add(statistics.functions_compiled + statistics.functions_loaded)
    assert len(counts) == 1


def test_one_cycle_moves_the_momentum_too(capsys):
    weight = nn.Parameter([0.0])
    optimizer, betas = optim.Adam([weight]), []
    scheduler, step = schedules.OneCycleLR(optimizer, 1, 5, pct_start=0.6), jitted_step(weight, optimizer)
    for _ in range(5):
        betas.append(optimizer.param_groups[0]["betas"][0])
        step()
        scheduler.step()
    assert betas == pytest.approx([0.95, 0.9, 0.85, 0.9, 0.95]) and capsys.readouterr().out == "traced\n"
    with pytest.raises(ValueError, match="step 6 is beyond total_steps"):
        scheduler.step()


@pytest.mark.parametrize("transform", [lambda function: function, jg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("order", "norm"), [(2, 13), (1, 19), (math.inf, 12)])
def test_clipping(transform, order, norm):
    first, second, unused = nn.Parameter([0.0, 0.0]), nn.Parameter(0.0), nn.Parameter(0.0)

    @transform
    def gradients(clip, limit):
        first.grad, second.grad = Tensor([3.0, -4.0]), Tensor(12.0)
        return clip([first, second, unused], limit), jg.concat([first.grad, second.grad[None]])

    def by_norm(parameters, limit):
        return nn.utils.clip_grad_norm_(parameters, limit, order)

    for limit in (1.0, 2.0, 100.0):
        found, clipped = gradients(by_norm, limit)
        assert_allclose(clipped.numpy(), np.multiply([3, -4, 12], min(limit / norm, 1)), rtol=1e-6)
        assert found.item() == pytest.approx(norm) and unused.grad is None
        assert_allclose(gradients(nn.utils.clip_grad_value_, limit)[1].numpy(), np.clip([3, -4, 12], -limit, limit))


def test_clipping_can_refuse_a_norm_that_is_not_finite():
    weight = nn.Parameter([0.0])
    weight.grad = Tensor([math.nan])
    with pytest.raises(RuntimeError, match="norm is nan"):
        nn.utils.clip_grad_norm_(weight, 1, error_if_nonfinite=True)
