"""Gradient rules of the composites whose decompositions would give a slower, less stable or different gradient."""

from __future__ import annotations

from jitgrad.autodiff.elementwise import Gradients
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import upper
from jitgrad.ir.payloads import Composite
from jitgrad.ir.shapes import element_count
from jitgrad.ops import nodes
from jitgrad.ops.contraction import Contraction
from jitgrad.ops.elementwise import Clip, LogAddExp, exp
from jitgrad.ops.linalg import matmul
from jitgrad.ops.manipulation import matrix_transpose
from jitgrad.ops.neural.activations import Hardtanh, LogSoftmax, Relu, Sigmoid, Softmax, sigmoid, softmax
from jitgrad.ops.neural.attention import Attention
from jitgrad.ops.neural.convolution import Convolution, Sliding, TransposedConvolution, WeightGradient
from jitgrad.ops.neural.interpolation import PLACE_ERROR, Resample
from jitgrad.ops.neural.losses import BinaryCrossEntropy, Surprise, class_axis
from jitgrad.ops.neural.normalization import Normalize
from jitgrad.ops.neural.pooling import FirstMaximum
from jitgrad.rewrite import PatternMatcher, UPat

_MOST_WEIGHTS_KEPT = 256 * 256  # for each head of attention: up to here, they take little more room than its inputs
_LEAST_VARIANCE = 1e-12  # where PyTorch holds `p * (1 - p)` in the gradient of binary cross-entropy


def _composite(kind: type[Composite]) -> UPat:
    return UPat.composite(kind).named("y")


def _contraction(ctx: UOp, y: UOp) -> Gradients:
    (a, b), labels = y.src, y.arg
    return (
        nodes.composite(Contraction(a.shape, labels.result, labels.right, labels.left), ctx, b),
        nodes.composite(Contraction(b.shape, labels.left, labels.result, labels.right), a, ctx),
    )


def _clip(ctx: UOp, y: UOp) -> Gradients:
    x, low, high = y.src
    shares = (low <= x) & (x <= high), (x < low) & (low < high), (high < x) | (high < low)
    return tuple(share.where(ctx, 0) for share in shares)


def _hardtanh(ctx: UOp, y: UOp) -> Gradients:
    x, low, high = y.src
    return ((x <= low) | (high <= x)).where(0, ctx), None, None


def _log_add_exp(ctx: UOp, y: UOp) -> Gradients:
    a, b = y.src
    return ctx * sigmoid(a - b), ctx * sigmoid(b - a)


def _softmax(ctx: UOp, y: UOp) -> Gradients:
    return (y * (ctx - nodes.reduce_across(Ops.ADD, ctx * y, (y.arg.axis,))),)


def _log_softmax(ctx: UOp, y: UOp) -> Gradients:
    return (ctx - exp(y) * nodes.reduce_across(Ops.ADD, ctx, (y.arg.axis,)),)


def _surprise(ctx: UOp, y: UOp) -> Gradients:
    logits, labels = y.src
    axis = class_axis(logits)
    error = softmax(logits, axis) - nodes.hits(labels, logits.shape, axis).cast(logits.dtype)
    return error * nodes.expand(nodes.insert_axis(ctx, axis), logits.shape), None


def _binary_cross_entropy(ctx: UOp, y: UOp) -> Gradients:
    p, target = y.src
    of_yes, of_no = y.arg.logarithms(p)
    return ctx * (p - target) / (p * (1 - p)).maximum(_LEAST_VARIANCE), ctx * (of_no - of_yes)


def _sum_beside(x: UOp, kept: UOp, axis: int) -> UOp:
    """The gradient of a tensor that was broadcast with its own axes from `axis` on."""
    others = (other for other in range(len(x.shape)) if not axis <= other < axis + len(kept.shape))
    return nodes.reshape(nodes.reduce(Ops.ADD, x, others), kept.shape)


def _normalize(ctx: UOp, y: UOp) -> Gradients:
    (x, weight, bias), axes, weight_axis = y.src, y.arg.axes, y.arg.weight_axis
    standard, scale = y.arg.standardized(x)
    weights = nodes.along(weight, x.shape, weight_axis)
    # A weight that is constant over the normalized axes stays outside the means, which are then the very sums that
    # the weight's and the bias's gradients need.
    varies = weight_axis in axes or weight_axis + max(len(weight.shape) - 1, 0) in axes
    inner, outer = (ctx * weights, scale) if varies else (ctx, scale * weights)
    drift = standard * nodes.expand(nodes.mean(inner * standard, axes), x.shape)
    of_x = (nodes.centred(inner, axes) - drift) * outer
    return of_x, _sum_beside(ctx * standard, weight, weight_axis), _sum_beside(ctx, bias, weight_axis)


def _first_maximum(ctx: UOp, y: UOp) -> Gradients:
    """The place of each winner is kept in a byte where it fits, so that the patches need not be read again."""
    (patches, earliest), rank = y.src, len(y.shape)
    dtype = dtypes.uint8 if upper(element_count(patches.shape[rank:])) <= 255 else dtypes.int64
    places = nodes.expand(nodes.flat_positions(patches.shape[rank:]), patches.shape)
    wins = patches.eq(nodes.along(y, patches.shape, 0)) | patches.ne(patches)
    first = nodes.reduce(Ops.MIN, wins.where(places.cast(dtypes.int32), 2**31 - 1), range(rank, len(patches.shape)))
    first = first.maximum(nodes.along(earliest, first.shape, 0))  # padding ties with a patch of -inf
    winners = nodes.expand(first.cast(dtype), patches.shape).cast(dtypes.int32)
    return places.cast(dtypes.int32).eq(winners).where(nodes.along(ctx, patches.shape, 0), 0), None


def _resample(ctx: UOp, y: UOp) -> Gradients | None:
    extent = y.src[0].shape[y.arg.axis]
    return (y.arg.transposed(ctx, extent),) if upper(extent) * PLACE_ERROR <= 1 else None


def _slid(kind: type[Sliding], y: UOp, like: UOp, *sources: UOp) -> UOp:
    """A composite with the windows of `y` and the shape of `like`."""
    return nodes.composite(kind(like.shape, y.arg.slides, y.arg.groups), *sources)


def _convolution(ctx: UOp, y: UOp) -> Gradients:
    image, weight, *bias = y.src
    of_bias = (_sum_beside(ctx, each, 1) for each in bias)
    return _slid(TransposedConvolution, y, image, ctx, weight), _slid(WeightGradient, y, weight, image, ctx), *of_bias


def _transposed_convolution(ctx: UOp, y: UOp) -> Gradients:
    features, weight, *bias = y.src
    of_bias = (_sum_beside(ctx, each, 1) for each in bias)
    return _slid(Convolution, y, features, ctx, weight), _slid(WeightGradient, y, weight, ctx, features), *of_bias


def _weight_gradient(ctx: UOp, y: UOp) -> Gradients:
    image, features = y.src
    return _slid(TransposedConvolution, y, image, features, ctx), _slid(Convolution, y, features, image, ctx)


def _attention(ctx: UOp, y: UOp) -> Gradients:
    """Long sequences compute the weights anew for each gradient, so that no step needs them all at once.

    So do all in 16 bits, whose products cost tensor cores less than reading the weights would.
    """
    operation: Attention = y.arg
    sources = y.src
    query, key, value = sources[:3]
    narrow = operation.operands is not y.dtype
    long = narrow or upper(query.shape[-2] * key.shape[-2]) > _MOST_WEIGHTS_KEPT
    normalizer, seed = operation.normalizer(sources), operation.by_group(ctx)
    # Scaling the seed is less work than scaling the weights, but 16 bits of it could underflow.
    seed = seed if narrow else seed * nodes.expand(normalizer, seed.shape)
    drift = nodes.reduce(Ops.ADD, seed * operation.by_group(operation.rounded(y)), (len(seed.shape) - 1,))

    def weights(tag: str) -> UOp:
        plain = operation.weights(operation.stored(query, tag) if long else query, sources)
        return plain * nodes.expand(normalizer, plain.shape) if narrow else plain

    def of_scores(tag: str) -> UOp:
        of_weights = matmul(operation.stored(seed, tag if long else ""), matrix_transpose(operation.shared(value)))
        of_weights = operation.dropped(of_weights, sources) - nodes.expand(drift, of_weights.shape)
        return of_weights * nodes.expand(weights(tag), of_weights.shape)

    def summed(gradient: UOp, source: UOp, spread: UOp) -> UOp:
        return nodes.reshape(nodes.sum_to(gradient, spread.shape), source.shape)

    def turned(x: UOp) -> UOp:
        return matrix_transpose(operation.rounded(x))

    of_query = matmul(operation.rounded(of_scores("query")), operation.shared(key)) * operation.factor(query)
    of_key = matmul(turned(of_scores("key")), operation.by_group(query)) * operation.factor(query)
    of_value = matmul(turned(operation.dropped(weights("value"), sources)), operation.stored(seed))
    others: list[UOp | None] = [None] * (len(sources) - 3)
    if operation.masked and sources[3].dtype.is_float:
        others[0] = nodes.sum_to(nodes.reshape(of_scores("mask"), (*y.shape[:-1], key.shape[-2])), sources[3].shape)
    return (
        summed(of_query, query, operation.by_group(query)),
        summed(of_key, key, operation.shared(key)),
        summed(of_value, value, operation.shared(value)),
        *others,
    )


composite_rules = PatternMatcher(
    [
        (_composite(Contraction), _contraction),
        (_composite(Relu), lambda ctx, y: ((y <= 0).where(0, ctx),), "relu"),
        (_composite(Sigmoid), lambda ctx, y: (ctx * (y * (1 - y)),), "sigmoid"),
        (_composite(Clip), _clip),
        (_composite(Hardtanh), _hardtanh),
        (_composite(LogAddExp), _log_add_exp),
        (_composite(Softmax), _softmax),
        (_composite(LogSoftmax), _log_softmax),
        (_composite(Surprise), _surprise),
        (_composite(BinaryCrossEntropy), _binary_cross_entropy),
        (_composite(Normalize), _normalize),
        (_composite(Attention), _attention),
        (_composite(FirstMaximum), _first_maximum),
        (_composite(Resample), _resample),
        (_composite(Convolution), _convolution),
        (_composite(TransposedConvolution), _transposed_convolution),
        (_composite(WeightGradient), _weight_gradient),
    ]
)
