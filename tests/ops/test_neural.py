"""Activations, norms, layers, losses and attention against their formulas."""

import math

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import Ops, dtypes
from tests.ops.harness import assert_same, lowered, normal, param, run

VALUES = np.array([-700, -30, -6, -1, -0.25, 0, 0.5, 1, 6, 21, 700, np.nan])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [
        ("relu", (), lambda x: np.maximum(x, 0)),
        ("relu6", (), lambda x: np.clip(x, 0, 6)),
        ("hardtanh", (-0.5, 2), lambda x: np.clip(x, -0.5, 2)),
        ("leaky_relu", (0.2,), lambda x: np.where(x > 0, x, 0.2 * x)),
        ("elu", (2,), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
        ("softplus", (2, 3), lambda x: np.where(2 * x > 3, x, np.logaddexp(2 * x, 0) / 2)),
        ("sigmoid", (), sigmoid),
        ("silu", (), lambda x: x * sigmoid(x)),
        ("gelu", (), lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
        ("gelu", ("tanh",), lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_activations(name, settings, formula):
    assert_same(run(getattr(ops, name), VALUES, *settings), formula(VALUES))
    assert_same(run(getattr(ops, name), VALUES.astype(np.float16), *settings), formula(VALUES).astype(np.float16))


def test_softmax():
    x = normal(3, 4, 2) * 500
    x[0, 0, 0] = -np.inf
    assert_same(run(ops.log_softmax, x, 1), log_softmax(x, 1))
    assert_same(run(ops.softmax, x, axis=0), np.exp(log_softmax(x, 0)))
    assert_same(run(ops.softmax, np.zeros(4096, np.float16)), np.full(4096, 2**-12, np.float16))


def test_layer_norm():
    x, weight, bias = normal(2, 3, 4) + 100, normal(3, 4), normal(3, 4, seed=1)
    assert_same(run(ops.layer_norm, x, (3, 4), weight, bias), standardized(x, (1, 2)) * weight + bias)
    assert_same(run(ops.layer_norm, x, 4), standardized(x, 2))


def test_batch_norm():
    x, (weight, bias, mean, variance) = normal(2, 3, 4), np.abs(normal(4, 3))
    expected = standardized(x, (0, 2)) * weight[:, None] + bias[:, None]
    assert_same(run(ops.batch_norm, x, None, None, weight, bias, training=True), expected)
    assert_same(run(ops.batch_norm, x, mean, variance), (x - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5))
    expected = 0.9 * mean + 0.1 * x.mean((0, 2)), 0.9 * variance + 0.1 * x.var((0, 2), ddof=1)
    assert_same(run(ops.running_statistics, x, mean, variance, 0.1), expected)


def test_running_statistics_share_the_sums_of_batch_norm():
    x, running = param(2, 3, 4), param(3)
    roots = lowered(ops.batch_norm(x, None, None, training=True), *ops.running_statistics(x, running, running))
    assert len({node for root in roots for node in root.toposort() if node.op is Ops.REDUCE}) == 2


def test_layers():
    x, weight, bias, labels = normal(2, 3, 4), normal(5, 4), normal(5), np.array([[0, 4], [2, 2]], np.int32)
    assert_same(run(ops.linear, x, weight, bias), x @ weight.T + bias)
    assert_same(run(ops.linear, x[0, 0], weight), weight @ x[0, 0])
    assert_same(run(ops.embedding, labels, weight, padding_idx=2), weight[labels])
    assert_same(run(ops.one_hot, labels, 5), np.eye(5, dtype=np.int64)[labels])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy(reduction, weighted, smoothing):
    logits, labels = normal(3, 4, 2), np.array([[0, 3], [-100, 1], [1, 2]])
    weight = np.abs(normal(4)) if weighted else np.ones(4)
    settings = {"weight": weight if weighted else None, "reduction": reduction}
    logs, hot = log_softmax(logits, 1), (labels[:, None] == np.arange(4)[:, None]) * 1.0

    def expected(target, counted, divisor):
        losses = -(logs * weight[:, None] * (target * (1 - smoothing) + smoothing / 4)).sum(1) * counted
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / divisor}[reduction]

    of_labels = expected(hot, labels >= 0, (hot * weight[:, None]).sum())
    assert_same(run(ops.cross_entropy, logits, labels, label_smoothing=smoothing, **settings), of_labels)
    target = np.exp(log_softmax(normal(3, 4, 2, seed=1), 1))
    assert_same(run(ops.cross_entropy, logits, target, label_smoothing=smoothing, **settings), expected(target, 1, 6))
    if not smoothing:
        assert_same(run(ops.nll_loss, logs, labels, **settings), of_labels)


def test_cross_entropy_of_one_row_with_an_impossible_class():
    assert_same(run(ops.cross_entropy, np.array([0, -np.inf, 0]), np.array(2, np.uint8)), np.log(2))


@pytest.mark.parametrize("label", [3, -1])
def test_labels_out_of_range_raise_when_read(label):
    x, labels = normal(3, 3), np.array([0, 1, label])
    for name, arguments in {"cross_entropy": (x, labels), "nll_loss": (x, labels), "embedding": (labels, x)}.items():
        with pytest.raises(IndexError, match=f"{name}: .* out of range"):
            run(getattr(ops, name), *arguments)
    with pytest.raises(IndexError, match="one_hot"):
        run(ops.one_hot, labels, 3)


def test_regression_losses():
    x, y = normal(3, 4), normal(3, 4, seed=1)
    gap = np.abs(x - y)
    assert_same(run(ops.mse_loss, x, y), np.mean(gap**2))
    assert_same(run(ops.l1_loss, x, y, "sum"), gap.sum())
    assert_same(run(ops.smooth_l1_loss, x, y, "none", 0.8), np.where(gap < 0.8, gap**2 / 1.6, gap - 0.4))
    assert_same(run(ops.smooth_l1_loss, x, y, beta=0), gap.mean())
    with pytest.warns(UserWarning, match=r"broadcast to \(3, 3\)"):
        ops.mse_loss(param(3, 1), param(3))


def test_binary_cross_entropy():
    x, y, weight = normal(3, 4), sigmoid(normal(3, 4, seed=1)), np.abs(normal(4))
    yes, no = -y * np.log(sigmoid(x)), -(1 - y) * np.log(sigmoid(-x))
    assert_same(run(ops.binary_cross_entropy, sigmoid(x), y, weight), np.mean((yes + no) * weight))
    assert_same(run(ops.binary_cross_entropy_with_logits, x, y, pos_weight=weight), np.mean(yes * weight + no))
    certain, truth = np.array([0.0, 1.0]), np.ones(2)
    assert_same(run(ops.binary_cross_entropy, certain, truth, reduction="none"), np.array([100.0, 0]))
    assert_same(run(ops.binary_cross_entropy_with_logits, np.array([-1e4, 1e4]), truth, None, "sum"), 1e4)


@pytest.mark.parametrize("heads", [4, 2, 1])
def test_attention(heads):
    query, key, value = normal(2, 4, 5, 3), normal(2, heads, 6, 3), normal(2, heads, 6, 7)
    keys, values = np.repeat(key, 4 // heads, 1), np.repeat(value, 4 // heads, 1)
    seen, added = (normal(4, 5, 6) > 0) | np.eye(5, 6, dtype=bool), normal(2, 1, 1, 6)

    def check(scale, bias, **settings):
        expected = np.exp(log_softmax(query @ keys.mT * scale + bias, -1)) @ values
        actual = run(ops.scaled_dot_product_attention, query, key, value, enable_gqa=heads == 2, **settings)
        assert_same(actual, expected)

    check(3**-0.5, 0)
    check(3**-0.5, np.where(np.tri(5, 6), 0, -np.inf), is_causal=True)
    check(3**-0.5, np.where(seen, 0, -np.inf), attn_mask=seen)
    check(3**-0.5, added, attn_mask=added)
    expected = np.exp(log_softmax(query @ keys.mT * 2, -1)) @ values
    assert_same(run(ops.scaled_dot_product_attention, query, key, value, scale=2, enable_gqa=True), expected)


def test_a_query_that_sees_nothing_gives_zeros():
    x = normal(2, 3)
    result = run(ops.scaled_dot_product_attention, x, x, x, np.array([[False, False], [True, False]]))
    assert_same(result, np.stack([np.zeros(3), x[0]]))


def test_attention_drops_weights():
    x, draw = np.zeros((8, 1)), (np.array(1, np.uint64), np.array(0, np.uint64))
    assert set(run(ops.scaled_dot_product_attention, x, x, np.eye(8), dropout_p=0.5, draw=draw).flat) == {0, 0.25}


def test_each_layer_is_one_node():
    x, image, labels = param(4, 4), param(1, 4, 4, 4), param(4, dtype=dtypes.int64)
    layers = [ops.relu(x), ops.gelu(x), ops.softmax(x), ops.linear(x, x, param(4)), ops.layer_norm(x, 4)]
    layers += [ops.cross_entropy(x, labels), ops.scaled_dot_product_attention(x, x, x), ops.conv2d(image, image)]
    layers += [ops.max_pool2d(image, 2), ops.avg_pool2d(image, 2), ops.batch_norm(image, param(4), param(4))]
    for layer in layers:
        assert layer.op is Ops.COMPOSITE and not any(source.src for source in layer.src)
