"""Every rule against central differences in float64, and so too the gradient's gradient and that one's."""

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.autodiff import gradient_rules, gradients
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.opcodes import COMPARISONS, GRAPH_OPS
from tests.ops.harness import as_nodes, lowered, normal

STEP = 1e-5
KEY = UOp.const(dtypes.uint64, 5)


def integers(low, high, *shape):
    return ops.integers(KEY, KEY, low, high, shape)


def check(function, *arrays):
    """Each order's scalar is a random projection of the gradients of the order before."""
    inputs, rng = {}, np.random.default_rng(0)
    sources = as_nodes([np.asarray(array) for array in arrays], inputs)
    leaves = [UOp(Ops.LEAF, source.dtype, (source,), object()) for source in sources]
    results = [function(*leaves)]
    for _ in range(3):
        weights = [as_nodes(np.asarray(rng.normal(size=result.shape)), inputs) for result in results]
        # The sine makes the seed depend on the leaves, so that even a linear rule is differentiated again.
        scalar = sum(ops.sum(ops.sin(result * 0.1) * weight) for result, weight in zip(results, weights, strict=True))
        found = gradients([scalar], [UOp.const(dtypes.float64, 1)], leaves)
        results = [gradient or ops.zeros_like(leaf) for gradient, leaf in zip(found, leaves, strict=True)]
        assert [(result.dtype, result.shape) for result in results] == [(leaf.dtype, leaf.shape) for leaf in leaves]
        scalar, *slopes = lowered(scalar, *results)
        for source, slope in zip(sources, evaluate(slopes, inputs), strict=True):
            direction = rng.normal(size=source.shape)
            above, below = (
                evaluate([scalar], {**inputs, source: inputs[source] + step * direction})[0] for step in (STEP, -STEP)
            )
            assert np.sum(slope * direction) == pytest.approx((above - below) / (2 * STEP), rel=1e-5, abs=1e-10)


A, B, ROW = normal(3, 4), normal(3, 4, seed=1), normal(4)
UNIT = 0.5 + 0.3 * np.tanh(A)
ZEROS = np.array([[2, 0, 3, 1.5, -1], [0, 2, 0, -1, 0.5], [1, 2, 3, -1, 0.5]])

UNARY = """abs negative sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh
    atanh erf square reciprocal floor ceil trunc round sign"""
ACTIVATIONS = "relu relu6 hardtanh leaky_relu elu softplus sigmoid silu gelu softmax log_softmax"
BINARY = "add subtract multiply divide floor_divide remainder maximum minimum atan2 hypot copysign logaddexp"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name):
    check(getattr(ops, name), UNIT)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activations(name):
    check(getattr(ops, name), A * 2)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary(name):
    check(getattr(ops, name), A, ROW + 3)
    check(getattr(ops, name), -0.7, np.abs(B) + 0.5)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "logsumexp"])
def test_reductions(name):
    check(lambda x: getattr(ops, name)(x, (0, 2)), normal(2, 3, 2))


CASES = {
    "acosh": (ops.acosh, UNIT + 1),
    "pow": (ops.pow, UNIT, ROW),
    "constant powers": (lambda x: x**0 + x**1 + x**2 + x**3 + 2**x, A),
    "fma": (UOp.fma, A, B, 0.5),
    "where": (lambda x, y: ops.where(x > 0, x, y), A, 0.5),
    "clip": (ops.clip, A, ROW - 0.5, 0.5),
    "tanh gelu": (lambda x: ops.gelu(x, "tanh"), A),
    "permute": (lambda x: ops.reshape(ops.permute_dims(x, (1, 2, 0)), (4, -1)), normal(2, 3, 4)),
    "broadcast": (lambda x, y: ops.broadcast_to(x, (2, 3, 4)) * ops.broadcast_to(y, (2, 3, 4)), normal(3, 1), 0.5),
    "slice": (lambda x: ops.getitem(x, (1, slice(None, None, -2))), A),
    "concat": (lambda x, y: ops.concat([x, y, x], 1), A, normal(3, 2)),
    "pad": (lambda x, fill: ops.pad(x, (1, 2), constant_values=fill), A, 0.5),
    "reflect": (lambda x: ops.pad(x, (1, 3), "reflect"), A),
    "identities": (lambda x: ops.astype(ops.conj(ops.real(ops.positive(x))), dtypes.float64), A),
    "triangles": (lambda x: ops.tril(x) - 2 * ops.triu(x, k=1), A),
    "axes": (lambda x: ops.squeeze(ops.swapaxes(ops.moveaxis(ops.expand_dims(x, axis=0), 0, 2), 0, 1), 2), A),
    "reorderings": (lambda x: ops.roll(ops.flatten(ops.flip(ops.matrix_transpose(x))), 5), A),
    "repeats": (lambda x: ops.tile(ops.repeat(x, 2, axis=0), (1, 2)), A),
    "parts": (lambda x: ops.stack([*ops.unstack(x)[1:], ops.concat(ops.split(ops.unstack(x)[0], 2)[::-1])]), A),
    "grids": (lambda x, y: ops.multiply(*ops.broadcast_arrays(*ops.meshgrid(x, y))), ROW, A[:, 0]),
    "diff": (lambda x: ops.diff(x, n=2), A),
    "other borders": (lambda x: ops.pad(ops.pad(ops.pad(x, 1, "edge"), 1, "wrap"), 1, "symmetric"), A),
    "take": (lambda x: ops.take_along_axis(ops.take(x, integers(0, 3, 3), axis=0), integers(0, 4, 3, 5), axis=1), A),
    "sort": (ops.sort, A),
    "other products": (lambda x, y: ops.outer(ops.vecdot(x, y), ops.tensordot(x, y, axes=1)), A, ROW),
    "prod at zeros": (lambda x: ops.prod(x, 1), ZEROS),
    "cumulative_sum": (lambda x: ops.cumulative_sum(x, 1), A),
    "cumulative_prod at zeros": (lambda x: ops.cumulative_prod(x, 1), ZEROS),
    "gather": (lambda x: ops.getitem(x, (integers(-3, 3, 7), slice(1, 3))), A),
    "slice write": (lambda x, y: ops.setitem(x, (slice(None, None, -2), None), y), A, ROW),
    "element write": (lambda x, y: ops.setitem(x, (1, 2), y), A, 0.5),
    "masked write": (lambda x, y: ops.setitem(x, x > 0, y), A, 0.5),
    "colliding writes": (lambda x, y: ops.scatter(x, integers(0, 4, 3, 6), y), A, normal(3, 6)),
    "colliding ranges": (lambda x, y: ops.setitem(x, ops.arange(4) * 0 + 1, y), ROW, -ROW),
    "scatter_add": (lambda x, y: ops.scatter_add(x, integers(0, 4, 3, 6), y), A, normal(3, 6)),
    "matmul": (ops.matmul, normal(2, 1, 3, 4), normal(2, 4, 2)),
    "matrix times vector": (ops.matmul, A, ROW),
    "einsum": (lambda x, y, z: ops.einsum("iij,kj,kl->i", x, y, z), normal(2, 2, 4), A, B),
    "linear": (ops.linear, normal(2, 2, 4), A, normal(3)),
    "embedding": (lambda weight: ops.embedding(integers(0, 3, 2, 4), weight), A),
    "dropout": (lambda x: ops.dropout(KEY, KEY, x), A),
    "layer_norm": (lambda x, weight, bias: ops.layer_norm(x, 4, weight, bias), A, ROW, -ROW),
    "plain layer_norm": (lambda x: ops.layer_norm(x, (3, 4)), A),
    "batch_norm": (lambda x, w, b: ops.batch_norm(x, None, None, w, b, True), normal(3, 4, 2), ROW, -ROW),
    "batch_norm in use": (ops.batch_norm, A, ROW, UNIT[0], B[0], B[1]),
    "cross_entropy": (lambda x: ops.cross_entropy(x, integers(0, 4, 3)), A),
    "smoothed": (lambda x, w: ops.cross_entropy(x, integers(0, 4, 5, 2), w, 1, "mean", 0.2), normal(5, 4, 2), UNIT[0]),
    "against probabilities": (ops.cross_entropy, A, UNIT),
    "nll_loss": (lambda x: ops.nll_loss(x, integers(0, 4, 3), reduction="none"), A),
    "mse_loss": (ops.mse_loss, A, B),
    "smooth_l1_loss": (ops.smooth_l1_loss, A, B),
    "binary_cross_entropy": (ops.binary_cross_entropy, UNIT, UNIT[::-1]),
    "with logits": (ops.binary_cross_entropy_with_logits, A, UNIT),
    "conv2d": (lambda *xs: ops.conv2d(*xs, padding=1), normal(2, 2, 4, 5), normal(3, 2, 3, 2), normal(3)),
    "strided conv2d": (lambda *xs: ops.conv2d(*xs, None, (2, 3), 1, (1, 2), 2), normal(4, 6, 7), normal(2, 2, 3, 2)),
    "conv_transpose1d": (lambda *xs: ops.conv_transpose1d(*xs, 2, 1, 2, 1, 3), A, normal(3, 2, 3), normal(2)),
    "max_pool2d": (lambda x: ops.max_pool2d(x, 2), normal(2, 5, 4)),
    "overlapping max_pool2d": (lambda x: ops.max_pool2d(x, 3, 2, 1, ceil_mode=True), normal(2, 5, 6)),
    "avg_pool2d": (lambda x: ops.avg_pool2d(x, 3, 2, 1, count_include_pad=False), normal(2, 5, 6)),
    "adaptive_avg_pool2d": (lambda x: ops.adaptive_avg_pool2d(x, 3), normal(2, 5, 6)),
    "max_pool1d": (lambda x: ops.max_pool1d(x, 3, 2, 1), A),
    "avg_pool1d": (lambda x: ops.avg_pool1d(x, 3, 2, 1), A),
    "adaptive_avg_pool1d": (lambda x: ops.adaptive_avg_pool1d(x, 3), A),
    "adaptive_max_pool1d": (lambda x: ops.adaptive_max_pool1d(x, 3), A),
    "adaptive_max_pool2d": (lambda x: ops.adaptive_max_pool2d(x, (3, 4)), normal(2, 5, 6)),
    "nearest": (lambda x: ops.interpolate(x, (4, 4)), normal(1, 2, 2, 3)),
    "bilinear": (lambda x: ops.interpolate(x, (5, 2), mode="bilinear"), normal(1, 2, 2, 3)),
    "conv1d": (ops.conv1d, A, normal(2, 3, 2)),
    "conv_transpose2d": (lambda *xs: ops.conv_transpose2d(*xs, stride=2), normal(2, 2, 3), normal(2, 1, 3, 2)),
    "rms_norm": (lambda x, weight: ops.rms_norm(x, 4, weight), A, ROW),
    "group_norm": (lambda x, weight, bias: ops.group_norm(x, 2, weight, bias), normal(3, 4, 2), ROW, -ROW),
    "normalize": (lambda x: ops.normalize(x, 3), A),
    "cosine_similarity": (ops.cosine_similarity, A, ROW),
    "pairwise_distance": (ops.pairwise_distance, A, B),
    "l1_loss": (ops.l1_loss, A, B),
    "huber_loss": (ops.huber_loss, A, B),
    "kl_div": (ops.kl_div, A, UNIT),
    "poisson_nll_loss": (lambda x, y: ops.poisson_nll_loss(x, y, full=True), A, UNIT * 2),
    "gaussian_nll_loss": (ops.gaussian_nll_loss, A, B, UNIT),
    "soft_margin_loss": (ops.soft_margin_loss, A, B),
    "margin_ranking_loss": (ops.margin_ranking_loss, A, B, ROW),
    "hinge_embedding_loss": (lambda x: ops.hinge_embedding_loss(x, integers(0, 2, 3, 4) * 2 - 1), A),
    "cosine_embedding_loss": (lambda x, y: ops.cosine_embedding_loss(x, y, ops.arange(3) % 2 * 2 - 1, -1), A, B),
    "triplet_margin_loss": (ops.triplet_margin_loss, A, B, UNIT),
    "attention": (ops.scaled_dot_product_attention, A, B, normal(3, 2), normal(3, 3)),
    "grouped causal attention": (
        lambda q, k: ops.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        normal(4, 3, 2),
        normal(2, 3, 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operations(name):
    check(*CASES[name])


def test_every_operation_that_can_carry_a_gradient_has_a_rule():
    sourceless = {Ops.CONST, Ops.BUFFER, Ops.PARAM, Ops.SIZE, Ops.IOTA}
    on_bits = {Ops.NOT, Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR, Ops.PAIR_DOT, *COMPARISONS}
    ruled = {op for rule in gradient_rules.rules for op in rule.pattern.op}
    opaque = {Ops.COLLECTIVE, Ops.KERNEL}
    assert GRAPH_OPS - sourceless - on_bits - ruled == {Ops.DETACH, Ops.WHILE, Ops.RESULT, Ops.SINK, *opaque}
