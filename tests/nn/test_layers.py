"""Each layer against NumPy, with settings away from their defaults."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn

eager_and_jit = pytest.mark.parametrize("transform", [lambda function: function, jg.jit], ids=["eager", "jit"])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x, axis):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


ACTIVATIONS = [
    (nn.Identity(3, unused=1), lambda x: x),
    (nn.Flatten(), lambda x: x.reshape(2, 12)),
    (nn.Flatten(0, 1), lambda x: x.reshape(6, 4)),
    (nn.ReLU(), lambda x: x.clip(0)),
    (nn.ReLU6(), lambda x: x.clip(0, 6)),
    (nn.Hardtanh(-2, 0.5), lambda x: x.clip(-2, 0.5)),
    (nn.LeakyReLU(0.2), lambda x: np.where(x > 0, x, 0.2 * x)),
    (nn.ELU(2.0), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    (nn.GELU(), lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    (nn.GELU("tanh"), lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    (nn.SiLU(), lambda x: x * sigmoid(x)),
    (nn.Sigmoid(), sigmoid),
    (nn.Tanh(), np.tanh),
    (nn.Softplus(2, 1), lambda x: np.where(2 * x > 1, x, np.log1p(np.exp(2 * x)) / 2)),
    (nn.Softmax(1), lambda x: np.exp(log_softmax(x, 1))),
    (nn.LogSoftmax(), lambda x: log_softmax(x, 0)),
]


@pytest.mark.parametrize(("layer", "reference"), ACTIVATIONS, ids=[repr(layer) for layer, _ in ACTIVATIONS])
def test_layers_without_state(layer, reference):
    x = 5 * normal(2, 3, 4)
    assert_close(layer(Tensor(x)), reference(x.astype(float)))


@eager_and_jit
def test_an_activation_in_place_changes_its_input_and_keeps_the_gradient(transform):
    x = Tensor([-1.0, 2.0], requires_grad=True)

    @transform
    def run():
        y = x * 3
        assert nn.ReLU(inplace=True)(y) is y
        y.sum().backward()
        return y

    assert (run().tolist(), x.grad.tolist()) == ([0, 6], [0, 3])


def test_the_first_layer_takes_an_array():
    x = normal(2, 3, 4)
    assert_close(nn.Flatten()(x), x.reshape(2, 12))
    assert_close(nn.ReLU(inplace=True)(x), x.clip(0))


def test_losses():
    x, y, weight, labels = normal(4, 3), sigmoid(normal(4, 3, seed=1)), np.float32([1, 2, 3]), np.array([2, 0, 1, 1])
    logs, p, gap = log_softmax(x, 1), sigmoid(x), abs(x - y)
    picked = -logs[range(4), labels]
    assert_close(nn.CrossEntropyLoss()(x, labels), picked.mean())
    assert_close(nn.CrossEntropyLoss(Tensor(weight))(x, labels), np.average(picked, weights=weight[labels]))
    smoothed = nn.CrossEntropyLoss(ignore_index=0, reduction="none", label_smoothing=0.2)
    assert_close(smoothed(x, labels), (0.8 * picked - 0.2 * logs.mean(1)) * (labels != 0))
    assert_close(nn.NLLLoss(ignore_index=1, reduction="sum")(logs, labels), picked[:2].sum())
    assert_close(nn.MSELoss(reduction="sum")(x, y), (gap**2).sum())
    assert_close(nn.L1Loss()(x, y), gap.mean())
    assert_close(nn.SmoothL1Loss(beta=0.5)(x, y), np.where(gap < 0.5, gap**2, gap - 0.25).mean())
    assert_close(nn.BCELoss(Tensor(weight))(p, y), -(weight * (y * np.log(p) + (1 - y) * np.log1p(-p))).mean())
    from_logits = nn.BCEWithLogitsLoss(pos_weight=Tensor(weight))
    assert_close(from_logits(x, y), -(weight * y * np.log(p) + (1 - y) * np.log1p(-p)).mean())
    assert list(from_logits.state_dict()) == ["pos_weight"]


def test_losses_of_distributions():
    x, y = normal(4, 3), np.float32([[0, 0.5, 0.5], [1, 0, 0], [0.2, 0.3, 0.5], [0, 0, 1]])
    gap, variance = abs(x - y), np.float32([0, 1, 2, 3])
    assert_close(nn.HuberLoss(delta=0.5)(x, y), np.where(gap < 0.5, gap**2 / 2, gap / 2 - 0.125).mean())
    assert_close(nn.KLDivLoss(reduction="batchmean")(x, y), (y * (np.log(y + 1e-30) - x)).sum() / 4)
    assert_close(nn.KLDivLoss(log_target=True)(x, y), (np.exp(y) * (y - x)).mean())
    assert_close(nn.PoissonNLLLoss()(x, y), (np.exp(x) - y * x).mean())
    held = variance.clip(0.5)[:, None]
    assert_close(nn.GaussianNLLLoss(eps=0.5)(x, y, variance), (np.log(held) + gap**2 / held).mean() / 2)


def test_losses_with_a_margin():
    (a, b, c), signs = normal(3, 4, 5), np.array([1, -1, -1, 1])
    length = np.linalg.vector_norm
    x, y, cosine = a[:, 0], b[:, 0], (a * b).sum(1) / length(a, axis=1) / length(b, axis=1)
    assert_close(nn.SoftMarginLoss()(x, signs), np.log1p(np.exp(-x * signs)).mean())
    assert_close(nn.MarginRankingLoss(0.5)(x, y, signs), (0.5 - signs * (x - y)).clip(0).mean())
    assert_close(nn.HingeEmbeddingLoss()(x, signs), np.where(signs > 0, x, (1 - x).clip(0)).mean())
    assert_close(nn.CosineEmbeddingLoss(-1)(a, b, signs), (1 - signs * cosine).mean())
    assert_close(
        nn.TripletMarginLoss(eps=0)(a, b, c), (length(a - b, axis=1) - length(a - c, axis=1) + 1).clip(0).mean()
    )
    assert_close(F.normalize(np.float32([[3, -4], [0, 0]])), [[0.6, -0.8], [0, 0]])


def test_linear_and_its_gradients():
    layer, x, seed = nn.Linear(5, 3), normal(2, 4, 5), normal(2, 4, 3)
    y = layer(Tensor(x))
    assert_close(y, x @ layer.weight.numpy().T + layer.bias.numpy())
    y.backward(Tensor(seed))
    assert_close(layer.weight.grad, np.einsum("bno,bni->oi", seed, x))
    assert_close(layer.bias.grad, seed.sum((0, 1)))


def test_embedding_leaves_the_padding_row_alone():
    layer, indices = nn.Embedding(4, 3, padding_idx=-1), np.array([[0, 3], [0, 2]])
    table, rows = layer.weight.numpy(), layer(Tensor(indices))
    assert table[:3].all() and not table[3].any()
    assert_close(rows, table[indices])
    rows.sum().backward()
    assert layer.weight.grad.numpy()[:, 0].tolist() == [2, 0, 1, 0]


def correlate(padded, weight, stride=(1, 1), dilation=(1, 1), groups=1):
    reach = [step * (taps - 1) + 1 for step, taps in zip(dilation, weight.shape[2:], strict=True)]
    windows = sliding_window_view(padded, reach, (2, 3))[
        :, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]
    ]
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", part, filters) for part, filters in pairs], 1)


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
@pytest.mark.parametrize(
    ("padding", "stride", "widths"), [((1, 2), 2, [(1, 1), (2, 2)]), ("same", 1, [(2, 2), (0, 1)])]
)
def test_conv2d(mode, numpy_mode, padding, stride, widths):
    layer, x = nn.Conv2d(4, 6, (3, 2), stride, padding, (2, 1), 2, padding_mode=mode), normal(2, 4, 7, 6)
    padded = np.pad(x, [(0, 0), (0, 0), *widths], numpy_mode)
    expected = correlate(padded, layer.weight.numpy(), (stride, stride), (2, 1), 2)
    assert_close(layer(Tensor(x)), expected + layer.bias.numpy()[:, None, None])


def test_conv1d_without_a_batch():
    layer, x = nn.Conv1d(2, 3, 3, stride=2, bias=False), normal(2, 9)
    assert_close(layer(Tensor(x)), correlate(x[None, :, None], layer.weight.numpy()[:, :, None], (1, 2))[0, :, 0])


@pytest.mark.parametrize(("kind", "axes"), [(nn.ConvTranspose1d, 1), (nn.ConvTranspose2d, 2)])
def test_transposed_convolution(kind, axes):
    layer, x = kind(2, 3, 3, stride=2, padding=1, output_padding=1, dilation=2), normal(2, 2, *[4] * axes)
    weight, full = layer.weight.numpy(), np.zeros((2, 3, *[11] * axes))
    for tap in np.ndindex(*weight.shape[2:]):
        places = [slice(2 * offset, 2 * offset + 7, 2) for offset in tap]
        full[..., *places] += np.einsum("nc...,co->no...", x, weight[..., *tap])
    assert_close(layer(Tensor(x)), full[..., *[slice(1, 11)] * axes] + layer.bias.numpy().reshape(3, *[1] * axes))


def test_pooling():
    x = normal(2, 3, 6, 6)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (1, 2)], constant_values=np.nan)
    windows = sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    assert_close(nn.MaxPool2d(2)(Tensor(x)), x.reshape(2, 3, 3, 2, 3, 2).max((3, 5)))
    assert_close(nn.MaxPool2d(3, 2, 1, ceil_mode=True)(Tensor(x)), np.nanmax(windows, (4, 5)))
    assert_close(nn.AvgPool2d(3, 2, 1, True, False)(Tensor(x)), np.nanmean(windows, (4, 5)))
    assert_close(nn.AdaptiveAvgPool2d((1, None))(Tensor(x)), x.mean(2, keepdims=True))


def test_pooling_along_one_axis_and_adaptive_maxima():
    x = normal(2, 3, 10)
    runs = [x[..., start:stop] for start, stop in [(0, 3), (2, 5), (5, 8), (7, 10)]]
    assert_close(nn.MaxPool1d(2)(x), x.reshape(2, 3, 5, 2).max(-1))
    assert_close(nn.AvgPool1d(3, 1)(x), sliding_window_view(x, 3, -1).mean(-1))
    assert_close(nn.AdaptiveAvgPool1d(4)(x), np.mean(runs, -1).transpose(1, 2, 0))
    assert_close(nn.AdaptiveMaxPool1d(4)(x), np.max(runs, -1).transpose(1, 2, 0))
    assert_close(nn.AdaptiveMaxPool2d((1, 4))(x), np.max(runs, (2, 3)).T[:, None])
    assert_close(nn.AdaptiveMaxPool2d((None, 2))(x), x.reshape(2, 3, 2, 5).max(-1))


@eager_and_jit
def test_padding_never_takes_the_gradient_of_a_maximum(transform):
    gradient = transform(jg.grad(lambda x: F.max_pool2d(x, 3, 2, 1).sum()))(jg.full((1, 3, 4), -math.inf))
    assert gradient.tolist() == [[[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]]]


@pytest.mark.parametrize("size", [3, 8, 10])
def test_interpolation(size):
    x = normal(1, 1, 5)
    centres = (np.arange(size) + 0.5) * 5 / size
    assert_close(nn.Upsample(size)(x), x[..., np.arange(size) * 5 // size])
    assert_close(nn.Upsample(size, mode="nearest-exact")(x), x[..., centres.astype(int)])
    for align, places in [(False, centres - 0.5), (True, np.linspace(0, 4, size))]:
        line = np.interp(places, range(5), x[0, 0])
        assert_close(nn.Upsample(size, None, "linear", align)(x), line[None, None])
        plane = nn.Upsample(size, None, "bilinear", align)(x[..., None] * x)
        assert_close(plane, np.outer(line, line)[None, None])


def test_a_scale_factor_sets_the_step_unless_it_is_recomputed():
    x = np.arange(3, dtype=np.uint8)[None, None]
    assert F.interpolate(x, scale_factor=1.9).tolist() == [[[0, 0, 1, 1, 2]]]
    assert F.interpolate(x, scale_factor=2.6).tolist() == [[[0, 0, 0, 1, 1, 1, 2]]]
    assert F.interpolate(x, scale_factor=2.6, recompute_scale_factor=True).tolist() == [[[0, 0, 0, 1, 1, 2, 2]]]


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def test_rms_and_group_norm():
    x, weight, bias = normal(2, 6, 4), normal(6, seed=1), normal(6, seed=2)
    layer = nn.RMSNorm(6, eps=0.1)
    layer.load_state_dict({"weight": weight})
    assert_close(layer(x.mT), x.mT / np.sqrt((x.mT**2).mean(-1, keepdims=True) + 0.1) * weight)
    layer = nn.GroupNorm(2, 6)
    layer.load_state_dict({"weight": weight, "bias": bias})
    assert_close(layer(x), standardized(x.reshape(2, 2, 12), 2).reshape(x.shape) * weight[:, None] + bias[:, None])


def test_layer_norm():
    layer, x, weight, bias = nn.LayerNorm([3, 4], eps=0.1), normal(2, 3, 4), normal(3, 4, seed=1), normal(3, 4, seed=2)
    assert_close(layer(Tensor(x)), standardized(x, (1, 2), 0.1))
    layer.load_state_dict({"weight": weight, "bias": bias})
    assert_close(layer(Tensor(x)), standardized(x, (1, 2), 0.1) * weight + bias)
    assert list(nn.LayerNorm(3, bias=False).state_dict()) == ["weight"]


@eager_and_jit
@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_tracks_statistics_in_training_and_uses_them_after(transform, momentum):
    layer, axes = nn.BatchNorm2d(3, momentum=momentum), (0, 2, 3)
    layer.load_state_dict({"weight": [2, 2, 2], "bias": [1, 1, 1]}, strict=False)
    forward, mean, variance = transform(layer), np.zeros(3), np.ones(3)
    for step in (1, 2, 3):
        x, share = 2 * normal(2, 3, 4, 5, seed=step) + 1, momentum or 1 / step
        assert_close(forward(Tensor(x)), 2 * standardized(x, axes) + 1)
        mean, variance = mean + share * (x.mean(axes) - mean), variance + share * (x.var(axes, ddof=1) - variance)
    layer.eval()
    assert_close(forward(Tensor(x)), 2 * (x - mean[:, None, None]) / np.sqrt(variance + 1e-5)[:, None, None] + 1)
    assert_close(layer.running_mean, mean)
    assert layer.num_batches_tracked.item() == 3 and not layer.running_var.requires_grad
    layer.reset_parameters()
    assert [tensor.numpy().max() for tensor in layer.state_dict().values()] == [1, 0, 0, 1, 0]


def test_batch_norm_without_running_statistics_always_uses_the_batch():
    layer, x = nn.BatchNorm1d(3, affine=False, track_running_stats=False).eval(), normal(5, 3)
    assert_close(layer(Tensor(x)), standardized(x, 0))
    assert not layer.state_dict()


@eager_and_jit
def test_dropout_draws_afresh_and_only_in_training(transform):
    jg.manual_seed(0)
    layer, x = nn.Dropout(0.75), Tensor(np.ones(4000, np.float32))
    forward = transform(layer)
    first, second = forward(x).numpy(), forward(x).numpy()
    assert set(first) == {0, 4} and abs(first.mean() - 1) < 0.1 and (first != second).any()
    layer.eval()
    assert_array_equal(forward(x).numpy(), x.numpy())


@eager_and_jit
def test_attention_with_and_without_dropout(transform):
    query, key, value = (normal(2, 5, 4, seed=seed) for seed in range(3))
    scores = np.where(np.tri(5, dtype=bool), query @ key.mT / 2, -1e3)
    attend = transform(F.scaled_dot_product_attention)
    assert_close(attend(query, key, value, is_causal=True), np.exp(log_softmax(scores, -1)) @ value)
    assert (attend(query, key, value, None, 0.5).numpy() != attend(query, key, value, None, 0.5).numpy()).any()


@eager_and_jit
def test_multihead_attention(transform):
    layer, x, memory = nn.MultiheadAttention(6, 2, batch_first=True), normal(2, 3, 6), normal(2, 4, 6)
    nn.init.normal_(layer.in_proj_bias)
    weight, bias, out_weight, out_bias = (tensor.numpy() for tensor in layer.state_dict().values())
    parts = zip((x, memory, memory), np.split(weight, 3), np.split(bias, 3), strict=True)
    query, key, value = ((a @ w.T + b).reshape(2, -1, 2, 3).swapaxes(1, 2) for a, w, b in parts)
    padding, later = np.array([[0, 0, 0, 0], [0, 1, 0, 0]], bool), ~np.tri(3, 4, dtype=bool)
    weights = np.exp(log_softmax(np.where(padding[:, None, None] | later, -1e3, query @ key.mT / 3**0.5), -1))
    for settings in ({"attn_mask": later}, {"is_causal": True}):
        output, averaged = transform(layer)(x, memory, memory, padding, **settings)
        assert_close(output, (weights @ value).swapaxes(1, 2).reshape(x.shape) @ out_weight.T + out_bias)
        assert_close(averaged, weights.mean(1))
    assert list(layer.state_dict()) == ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"]


def test_pad_counts_from_the_last_axis_and_crops():
    x = normal(2, 3, 4)
    assert_close(F.pad(Tensor(x), (1, 2), value=7), np.pad(x, [(0, 0), (0, 0), (1, 2)], constant_values=7))
    assert_close(F.pad(Tensor(x), (-1, 2, 1, -2)), np.pad(x[:, :1, 1:], [(0, 0), (1, 0), (0, 2)]))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_pad_continues_the_tensor_before_it_crops(mode):
    expected = {"reflect": [2, 3, 2, 1, 0], "replicate": [2, 3, 3, 3, 3]}[mode]
    assert F.pad(Tensor([[0, 1, 2, 3]]), (-2, 3), mode).tolist() == [expected]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: nn.Linear(-1, 2), "Linear: in_features cannot be negative"),
        (lambda: nn.Linear(2, 2)(Tensor(normal(3))), r"shape \(3,\) does not fit"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "do not divide into 2 groups"),
        (lambda: nn.Conv2d(1, 1, (3, 3, 3)), "Conv2d: kernel_size"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), "'same' with stride 1"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, padding_mode="reflect"), "padding_mode"),
        (lambda: nn.BatchNorm2d(3)(Tensor(normal(2, 3))), "BatchNorm2d: expected 4 axes with 3 channels"),
        (lambda: nn.BatchNorm1d(3)(Tensor(normal(1, 3))), "more than one value a channel"),
        (lambda: nn.GroupNorm(4, 6), "6 channels do not divide into 4 groups"),
        (lambda: nn.MultiheadAttention(6, 4), "does not divide into 4 heads"),
        (lambda: nn.MultiheadAttention(2, 1)(*normal(3, 4, 3)), "are not one batch"),
        (lambda: nn.MultiheadAttention(2, 1)(*normal(3, 4, 2), attn_mask=normal(4, 3)), "attn_mask must have shape"),
        (lambda: nn.MaxPool1d(2)(normal(4)), r"must be \(N, C, L\)"),
        (lambda: nn.Upsample()(normal(1, 1, 2)), "either size or scale_factor"),
        (lambda: nn.Upsample(3, mode="bilinear")(normal(1, 1, 2)), "needs an input of 4 dimensions"),
        (lambda: nn.Upsample(3, mode="bicubic")(normal(1, 1, 2, 2)), "unknown mode"),
        (lambda: nn.Embedding(3, 2, 3), "padding_idx 3 is out of range"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: F.dropout(Tensor(1.0), -1, training=False), "between 0 and 1"),
        (lambda: F.batch_norm(Tensor(normal(2, 3)), Tensor(normal(3)), None), "both"),
        (lambda: F.pad(Tensor(normal(3)), (1, 1, 1, 1)), "at most 1 axes"),
        (lambda: F.pad(Tensor(normal(3)), (-2, -2)), "crops more than there is"),
        (lambda: F.pad(Tensor(normal(3)), (1, 1), "edge"), "unknown mode"),
    ],
)
def test_errors(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_average_pooling_over_one_axis_has_no_divisor_to_ignore():
    with pytest.raises(TypeError, match="divisor_override"):
        nn.AvgPool1d(2, divisor_override=1)


def test_a_count_must_be_an_integer():
    with pytest.raises(TypeError, match="Linear: out_features must be an integer"):
        nn.Linear(2, 2.5)


def test_circular_padding_wraps_what_cropping_leaves():
    assert F.pad(Tensor.arange(5)[None, None], (2, -1), "circular").tolist() == [[[2, 3, 0, 1, 2, 3]]]


def test_huber_loss_without_a_limit_is_half_the_square():
    assert F.huber_loss(Tensor([1.0]), Tensor([4.0]), delta=float("inf")).item() == 4.5
