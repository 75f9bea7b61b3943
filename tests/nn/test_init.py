"""Initial values: their distributions, their seeding and their cost."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgrad as jg
from jitgrad import Tensor, engine, nn
from jitgrad.nn import init


def assert_drawn(tensor, deviation, is_uniform, mean=0.0):
    values = (tensor.numpy().astype(float) - mean) / deviation
    assert abs(values.mean()) < 0.03 and abs(values.std() - 1) < 0.03
    assert (abs(values).max() <= 3**0.5 + 1e-5) == is_uniform


@pytest.mark.parametrize(
    ("make", "fan_in"),
    [
        (lambda: nn.Linear(300, 250), 300),
        (lambda: nn.Conv2d(64, 100, 3, groups=2), 32 * 9),
        (lambda: nn.ConvTranspose1d(200, 50, 3), 50 * 3),
    ],
)
def test_layers_start_uniform_within_the_inverse_root_of_the_fan_in(make, fan_in):
    jg.manual_seed(0)
    layer = make()
    assert_drawn(layer.weight, (3 * fan_in) ** -0.5, is_uniform=True)
    assert 0.8 < abs(layer.bias.numpy()).max() * fan_in**0.5 <= 1


def test_embeddings_start_normal_and_blocks_do_not_repeat():
    jg.manual_seed(0)
    weight = nn.Embedding(600, 256).weight
    assert_drawn(weight, 1, is_uniform=False)
    assert len(np.unique(weight.numpy(), axis=0)) == 600


@pytest.mark.parametrize(
    ("fill", "deviation", "is_uniform", "mean"),
    [
        (lambda x: init.uniform_(x, 1, 3), 3**-0.5, True, 2),
        (lambda x: init.normal_(x, 5, 0.1), 0.1, False, 5),
        (lambda x: init.xavier_uniform_(x, 2), 2 * (2 / 1000) ** 0.5, True, 0),
        (init.xavier_normal_, (2 / 1000) ** 0.5, False, 0),
        (lambda x: init.kaiming_uniform_(x, 3), (2 / 10 / 200) ** 0.5, True, 0),
        (lambda x: init.kaiming_normal_(x, mode="fan_out", nonlinearity="relu"), (2 / 800) ** 0.5, False, 0),
    ],
)
def test_distributions(fill, deviation, is_uniform, mean):
    jg.manual_seed(0)
    weight = nn.Parameter(np.zeros((200, 50, 2, 2), np.float32))
    assert fill(weight) is weight and weight.requires_grad
    assert_drawn(weight, deviation, is_uniform, mean)


def test_the_seed_fixes_the_weights_also_under_jit():
    def weight():
        return nn.Linear(3, 2).weight.detach()

    draws = []
    for make in (weight, jg.jit(weight)):
        jg.manual_seed(7)
        draws += [make().numpy(), make().numpy()]
    assert_array_equal(draws[:2], draws[2:])
    assert (draws[0] != draws[1]).all()


def test_new_shapes_compile_nothing():
    def build(width):
        model = nn.Sequential(
            nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Embedding(width, 2), nn.LayerNorm(width)
        )
        jg.realize(*model.state_dict().values())

    build(2)
    compiled = engine.statistics.kernels_compiled
    for width in (3, 17, 4000):
        build(width)
    assert engine.statistics.kernels_compiled == compiled


@pytest.mark.parametrize("dtype", [jg.float16, jg.bfloat16, jg.float64])
def test_other_dtypes(dtype):
    weight = nn.Linear(4, 8, dtype=dtype).weight
    assert weight.dtype is dtype and 0 < abs(weight.numpy()).max() <= 0.5


def test_a_layer_may_be_empty():
    assert nn.Linear(0, 2)(Tensor(np.zeros((1, 0), np.float32))).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: init.uniform_(Tensor([1])), TypeError, "floating-point"),
        (lambda: init.uniform_(Tensor([1.0]), 2, 1), ValueError, "above the upper bound"),
        (lambda: init.normal_(Tensor([1.0]), std=-1), ValueError, "negative"),
        (lambda: init.xavier_normal_(Tensor([1.0])), ValueError, "at least 2 axes"),
        (lambda: init.kaiming_normal_(Tensor([[1.0]]), mode="in"), ValueError, "'fan_in' or 'fan_out'"),
        (lambda: init.calculate_gain("swish"), ValueError, "unknown nonlinearity"),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_truncated_normal_values():
    values = nn.init.trunc_normal_(Tensor.zeros(20_000), 1, 2, -1, 5).numpy()
    cumulative = np.vectorize(lambda x: math.erf((x - 1) / 8**0.5))
    shares = (cumulative(np.sort(values)) - cumulative(-1)) / (cumulative(5) - cumulative(-1))
    assert values.min() >= -1 and values.max() <= 5 and abs(shares - np.linspace(0, 1, values.size)).max() < 0.02


@pytest.mark.parametrize("shape", [(40, 40), (9, 2, 2)])
def test_orthogonal_and_identity_matrices(shape):
    matrix = nn.init.orthogonal_(Tensor.zeros(shape), 2).numpy().reshape(shape[0], -1)
    identity = nn.init.eye_(Tensor.zeros(matrix.shape[1], matrix.shape[1])).numpy()
    np.testing.assert_allclose(matrix.T @ matrix, 4 * identity, atol=1e-5)
