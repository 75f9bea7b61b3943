"""The transforms on the GPU: on the card under `--device cuda`, and otherwise in the simulator."""

import pytest

import jitgrad as jg
from jitgrad import Tensor
from tests.tensor.helpers import assert_close, values

pytestmark = [pytest.mark.usefixtures("card"), pytest.mark.cpu_only]


def loss(xs):
    def step(carry, x):
        carry = jg.cond(x.sum() > 0, lambda: carry * x, lambda: carry + x)
        return carry, jg.vmap(jg.checkpoint(lambda each: each * each))(carry)

    return jg.scan(step, xs[0], xs)[1].sum()


@pytest.mark.parametrize("run", [lambda f: f, jg.jit(dynamic_axes={0: 0})], ids=["eager", "dynamic"])
def test_a_gradient_through_all_of_them(run):
    gradient = run(jg.grad(loss))
    for length in (3, 4):
        xs = values(length, 2)
        found = gradient(Tensor(xs, device="cuda"))
        assert found.device == "cuda"
        assert_close(found, gradient(Tensor(xs)).numpy())
