"""What the node cases leave out: old versions, long inputs, random draws and gradients."""

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from tests.onnx.models import check, floats, load, parsed

X = floats(2, 3, 4)


def run(body, x, opset=18, result="float", **initializers):
    kind = {"float32": "float"}.get(x.dtype.name, x.dtype.name)
    return load(parsed(f"({kind}[] x) => ({result}[] y) {{ {body} }}", opset, **initializers))(x)["y"].numpy()


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (7, "y = Softmax(x)", np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)),
        (7, "y = Slice<starts = [1], ends = [9], axes = [2]>(x)", X[..., 1:]),
        (7, "y = Clip<min = 0.0>(x)", X.clip(0)),
        (7, "y = Pad<pads = [0, 0, 1, 0, 0, -1], value = 2.0>(x)", np.dstack([np.full((2, 3, 1), 2), X[..., :3]])),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0]>(x)", X.repeat(2, 2)),
        (9, "y, places = TopK<k = 2>(x)", -np.sort(-X)[..., :2]),
        (9, "y, mask = Dropout<ratio = 0.5>(x)", X),
        (11, "a = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(a)", X[..., None]),
        (11, "a, y = Split<axis = 1, split = [1, 2]>(x)", X[:, 1:]),
        (11, "y = ReduceSum<axes = [-1], keepdims = 0>(x)", X.sum(-1)),
    ],
)
def test_attributes_that_became_inputs(opset, body, expected):
    np.testing.assert_allclose(run(body, X, opset), expected, atol=1e-6)


def test_integer_division_rounds_towards_zero():
    x = np.arange(-128, 128).astype(np.int8)
    for divisor in (-128, -3, 1, 7, 127):
        quotients = run("y = Div(x, d)", x, result="int8", d=np.array(divisor, np.int8))
        assert quotients.tolist() == np.trunc(x / divisor).tolist()


@pytest.mark.parametrize("length", [400, 521, 3000])
def test_long_fourier_transforms(length):
    x = floats(2, length, 1)
    spectrum = run("y = DFT<onesided = 1>(x)", x, 17)
    np.testing.assert_allclose(spectrum[..., 0] + 1j * spectrum[..., 1], np.fft.rfft(x[..., 0]), atol=2e-4)
    back = run("y = DFT<onesided = 1, inverse = 1>(x, n)", spectrum, 17, n=np.array(length))
    np.testing.assert_allclose(back, x, atol=1e-5)


def test_average_pooling_leaves_out_what_overhangs_the_padding():
    body = "y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1>(x)"
    np.testing.assert_allclose(run(body, np.ones((1, 1, 6), np.float32)), [[[2 / 3, 1, 1, 1 / 2]]], rtol=1e-6)


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_samples_of_different_lengths_are_as_if_alone(kind, gates):
    weights = {"w": floats(2, gates * 3, 4), "r": floats(2, gates * 3, 3, seed=1), "b": floats(2, gates * 6)}
    text = f"""(float[t, n, 4] x %s) => (float[] y, float[] h) {{
        y, h = {kind}<direction = "bidirectional", hidden_size = 3>(x, w, r, b %s) }}"""
    alone, x, lengths = parsed(text % ("", ""), **weights), floats(5, 3, 4), [5, 2, 3]
    single = load(alone)
    check(alone, single, x)
    y, h = (each.numpy() for each in load(parsed(text % (", int32[n] ends", ", ends"), **weights))(x, lengths).values())
    for sample, length in enumerate(lengths):
        own = single(x[:length, sample : sample + 1])
        np.testing.assert_allclose(y[:length, :, sample], own["y"].numpy()[:, :, 0], atol=1e-5)
        np.testing.assert_allclose(h[:, sample], own["h"].numpy()[:, 0], atol=1e-5)
        assert not y[length:, :, sample].any()


def test_quantizing_zeros():
    assert (
        run("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", np.zeros(3, np.float32)).tolist()
        == [0] * 3
    )


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = Bernoulli(x)", 0.2, 0.4),
        ("y = RandomNormalLike<mean = 3.0, scale = 2.0>(x)", 3, 2),
        ("y = RandomUniform<shape = [40000], low = -1.0, high = 2.0>()", 0.5, 3 / 12**0.5),
        ("y = Dropout(x, ratio, yes)", 0.2, 0.2 * 3**0.5),
        ("c = Multinomial<sample_size = 40000>(logits) y = Cast<to = 1>(c)", 0.8, 0.4),
    ],
)
def test_random_draws(body, mean, deviation):
    settings = {
        "ratio": np.array(0.75, np.float32),
        "yes": np.array(True),
        "logits": np.log([[1, 4]], dtype=np.float32),
    }
    draws = []
    for _ in range(2):
        jg.manual_seed(1)
        draws.append(run(body, np.full(40000, 0.2, np.float32), **settings))
    assert (draws[0] == draws[1]).all()
    assert (draws[0].mean(), draws[0].std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


WEIGHTS = {"filters": floats(4, 2, 3, 3), "gain": floats(4), "shift": floats(4, seed=1), "head": floats(3, 4)}
STATISTICS = {"mean": floats(4, seed=2), "variance": np.full(4, 2, np.float32)}
CLASSIFIER = """(float[n, 2, 6, 6] x) => (float[n, 3] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, filters)
    b = BatchNormalization(a, gain, shift, mean, variance)
    c = Relu(b)
    d = GlobalAveragePool(c)
    e = Flatten(d)
    f = Gemm<transB = 1>(e, head)
    y = LogSoftmax(f) }"""


def test_gradients_of_inputs_and_weights():
    model, x = load(parsed(CLASSIFIER, **WEIGHTS, **STATISTICS)), floats(5, 2, 6, 6)

    def by_hand(values):
        features = F.conv2d(values["x"], values["filters"], padding=1)
        features = F.batch_norm(features, *map(jg.Tensor, STATISTICS.values()), values["gain"], values["shift"])
        return F.log_softmax(features.relu().mean((2, 3)) @ values["head"].T)[:, 0].sum()

    values = {name: jg.Tensor(each) for name, each in (WEIGHTS | {"x": x}).items()}
    expected, functional = jg.grad(by_hand)(values), jg.grad(lambda values: model(values)["y"][:, 0].sum())(values)
    leaves = {name: each.requires_grad_() for name, each in (model.weights | {"x": jg.Tensor(x)}).items()}
    model(leaves["x"])["y"][:, 0].sum().backward()
    for name, wanted in expected.items():
        for got in (functional[name], leaves[name].grad):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=1e-4)
    assert leaves["mean"].grad is None


def test_a_jitted_training_step():
    model, x = load(parsed(CLASSIFIER, **WEIGHTS, **STATISTICS)), floats(5, 2, 6, 6)
    optimizer = jg.optim.Adam([each.requires_grad_() for each in model.weights.values()], lr=0.05)

    def loss():
        return -model(x)["y"][:, 0].mean()

    @jg.jit
    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    before = loss().item()
    for _ in range(20):
        step()
    assert loss().item() < before / 10
    assert model.weights["variance"].tolist() == [2] * 4
