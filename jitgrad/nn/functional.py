"""Neural-network operations on tensors, with PyTorch's names, arguments and (N, C, H, W) shapes."""

from __future__ import annotations

from collections.abc import Sequence

from jitgrad import ops
from jitgrad.ops.arguments import as_probability
from jitgrad.tensor import Tensor, draw, lift, no_grad, realize

# Most are the pure operations of `jitgrad.ops`. Those written out below draw random numbers or write to arguments.
gelu = lift(ops.gelu)
log_softmax = lift(ops.log_softmax)
sigmoid = lift(ops.sigmoid)
softmax = lift(ops.softmax)
softplus = lift(ops.softplus)
tanh = lift(ops.tanh)

cosine_similarity = lift(ops.cosine_similarity)
embedding = lift(ops.embedding)
group_norm = lift(ops.group_norm)
layer_norm = lift(ops.layer_norm)
linear = lift(ops.linear)
normalize = lift(ops.normalize)
one_hot = lift(ops.one_hot)
pairwise_distance = lift(ops.pairwise_distance)
rms_norm = lift(ops.rms_norm)

conv1d = lift(ops.conv1d)
conv2d = lift(ops.conv2d)
conv_transpose1d = lift(ops.conv_transpose1d)
conv_transpose2d = lift(ops.conv_transpose2d)
adaptive_avg_pool1d = lift(ops.adaptive_avg_pool1d)
adaptive_avg_pool2d = lift(ops.adaptive_avg_pool2d)
adaptive_max_pool1d = lift(ops.adaptive_max_pool1d)
adaptive_max_pool2d = lift(ops.adaptive_max_pool2d)
avg_pool1d = lift(ops.avg_pool1d)
avg_pool2d = lift(ops.avg_pool2d)
interpolate = lift(ops.interpolate)
max_pool1d = lift(ops.max_pool1d)
max_pool2d = lift(ops.max_pool2d)

binary_cross_entropy = lift(ops.binary_cross_entropy)
binary_cross_entropy_with_logits = lift(ops.binary_cross_entropy_with_logits)
cosine_embedding_loss = lift(ops.cosine_embedding_loss)
cross_entropy = lift(ops.cross_entropy)
gaussian_nll_loss = lift(ops.gaussian_nll_loss)
hinge_embedding_loss = lift(ops.hinge_embedding_loss)
huber_loss = lift(ops.huber_loss)
kl_div = lift(ops.kl_div)
l1_loss = lift(ops.l1_loss)
margin_ranking_loss = lift(ops.margin_ranking_loss)
mse_loss = lift(ops.mse_loss)
nll_loss = lift(ops.nll_loss)
poisson_nll_loss = lift(ops.poisson_nll_loss)
smooth_l1_loss = lift(ops.smooth_l1_loss)
soft_margin_loss = lift(ops.soft_margin_loss)
triplet_margin_loss = lift(ops.triplet_margin_loss)

_attention = lift(ops.scaled_dot_product_attention)
_batch_norm = lift(ops.batch_norm)
_dropout = lift(ops.dropout)
_elu = lift(ops.elu)
_hardtanh = lift(ops.hardtanh)
_leaky_relu = lift(ops.leaky_relu)
_pad = lift(ops.pad)
_relu = lift(ops.relu)
_relu6 = lift(ops.relu6)
_running_statistics = lift(ops.running_statistics)
_silu = lift(ops.silu)

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _delivered(result: Tensor, input: Tensor, inplace: bool) -> Tensor:
    return input.assign(result) if inplace and isinstance(input, Tensor) else result  # arrays are only read


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`. With `inplace` the result is also assigned to `input`."""
    return _delivered(_relu(input), input, inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input` held between 0 and 6."""
    return _delivered(_relu6(input), input, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `input * negative_slope` elsewhere."""
    return _delivered(_leaky_relu(input, negative_slope), input, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return _delivered(_elu(input, alpha), input, inplace)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return _delivered(_silu(input), input, inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` held between two limits. On a limit the gradient is zero."""
    return _delivered(_hardtanh(input, min_val, max_val), input, inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, `input` with each element zeroed with probability `p` and the others scaled by `1 / (1 - p)`."""
    p = as_probability("dropout", "p", p)
    return _delivered(_dropout(*draw(), input, p), input, inplace) if training and p > 0 else input


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Each channel (axis 1) normalized. Training uses the batch's statistics, and moves the running ones to them."""
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm: give both running_mean and running_var, or neither")
    result = _batch_norm(input, running_mean, running_var, weight, bias, training, eps)
    if training and running_mean is not None and running_var is not None and input.size:
        with no_grad():
            mean, variance = _running_statistics(input, running_mean, running_var, momentum)
            # Nothing reads them during training, so left pending they would keep every batch's activations alive.
            realize(running_mean.assign(mean), running_var.assign(variance))
    return result


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`. A boolean mask says which keys a query sees; a float one is added."""
    random = draw() if dropout_p else None
    return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, draw=random)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` is (before, after) for the last axis, then for the one before it, and so on. A negative width crops."""
    if mode not in _PAD_MODES:
        raise ValueError(f"pad: unknown mode {mode!r}; the modes are {', '.join(_PAD_MODES)}")
    if len(pad) % 2 or len(pad) > 2 * input.ndim or any(isinstance(width, tuple | list) for width in pad):
        raise ValueError(f"pad: needs two widths for each of at most {input.ndim} axes, in a flat tuple, not {pad}")
    if value and mode != "constant":
        raise ValueError(f"pad: mode {mode!r} takes no value")
    widths = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    if any(n + before + after < 0 for (before, after), n in zip(widths, input.shape, strict=True)):
        raise ValueError(f"pad: {pad} crops more than there is of shape {input.shape}")
    borders = [(max(before, 0), max(after, 0)) for before, after in widths]
    crops = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    if mode == "circular":  # in PyTorch this mode alone wraps round what the cropping has left
        return _pad(input[crops], borders, _PAD_MODES[mode])
    return _pad(input, borders, _PAD_MODES[mode], 0 if value is None else value)[crops]
