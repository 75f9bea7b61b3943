"""Normalization: values brought to mean 0 and variance 1 over some axes, then scaled and shifted."""

from __future__ import annotations

from dataclasses import dataclass

from jitgrad.ir import UOp
from jitgrad.ir.payloads import Composite, Shape
from jitgrad.ops import nodes
from jitgrad.ops.arguments import ShapeLike, as_float, as_int, as_shape, require_rank, require_shape
from jitgrad.ops.elementwise import rsqrt
from jitgrad.ops.promotion import Operand, as_floating, convert

__all__ = ["batch_norm", "group_norm", "layer_norm", "rms_norm", "running_statistics"]


@dataclass(frozen=True)
class Normalize(Composite):
    """By the input's own statistics over `axes`. The weight and the bias lie along the axes from `weight_axis` on."""

    axes: tuple[int, ...]
    weight_axis: int
    eps: float

    def standardized(self, x: UOp) -> tuple[UOp, UOp]:
        """`x` at mean 0 and variance 1, and the factor that took it there."""
        scale = nodes.expand(rsqrt(nodes.variance(x, self.axes) + self.eps), x.shape)
        return nodes.centred(x, self.axes) * scale, scale

    def decompose(self, *sources: UOp) -> UOp:
        weight, bias = (nodes.along(each, self.shape, self.weight_axis) for each in sources[1:])
        return self.standardized(sources[0])[0] * weight + bias


@dataclass(frozen=True)
class NormalizeChannels(Composite):
    """By given statistics. After the input come a weight, a bias, a mean and a variance for each channel."""

    eps: float

    def decompose(self, *sources: UOp) -> UOp:
        x, weight, bias, mean, variance = sources
        scale = rsqrt(variance + self.eps) * weight
        mean, scale, bias = (nodes.along(each, self.shape, 1) for each in (mean, scale, bias))
        return (x - mean) * scale + bias


def _parameters(name: str, x: UOp, shape: Shape, weight: UOp | None, bias: UOp | None) -> list[UOp]:
    """A missing weight is 1 and a missing bias -0.0, which change no value and so compile to nothing."""
    require_shape(name, "weight", weight, shape)
    require_shape(name, "bias", bias, shape)
    return [convert(name, 1.0 if weight is None else weight, x.dtype), convert(name, bias or -0.0, x.dtype)]


def _last_axes(name: str, x: UOp, normalized_shape: ShapeLike) -> tuple[int, ...]:
    shape = as_shape(name, normalized_shape)
    first = len(x.shape) - len(shape)
    if not shape or x.shape[max(first, 0) :] != shape:
        raise ValueError(f"{name}: an input of shape {x.shape} does not end in normalized_shape {shape}")
    return tuple(range(first, len(x.shape)))


def layer_norm(
    input: UOp, normalized_shape: ShapeLike, weight: UOp | None = None, bias: UOp | None = None, eps: float = 1e-5
) -> UOp:
    """`input` normalized over its last axes, whose extents `normalized_shape` gives, then scaled and shifted."""
    x, axes = nodes.widen(as_floating(input)), _last_axes("layer_norm", input, normalized_shape)
    operation = Normalize(x.shape, axes, axes[0], as_float("layer_norm", "eps", eps))
    result = nodes.composite(operation, x, *_parameters("layer_norm", x, x.shape[axes[0] :], weight, bias))
    return result.cast(as_floating(input).dtype)


def rms_norm(input: UOp, normalized_shape: ShapeLike, weight: UOp | None = None, eps: float | None = None) -> UOp:
    """`input` over its root mean square on the last axes, then scaled. `eps` defaults to the machine epsilon."""
    x, axes = nodes.widen(as_floating(input)), _last_axes("rms_norm", input, normalized_shape)
    scale, _ = _parameters("rms_norm", x, x.shape[axes[0] :], weight, None)
    least = 2.0**-x.dtype.fraction_bits if eps is None else as_float("rms_norm", "eps", eps)
    result = x * nodes.expand(rsqrt(nodes.mean(x * x, axes) + least), x.shape) * nodes.operand(scale, x.shape)
    return result.cast(as_floating(input).dtype)


def group_norm(
    input: UOp, num_groups: int, weight: UOp | None = None, bias: UOp | None = None, eps: float = 1e-5
) -> UOp:
    """Each sample normalized over each group of its channels (axis 1), then scaled and shifted by channel."""
    require_rank("group_norm", input, 2)
    x, groups = nodes.widen(as_floating(input)), as_int("group_norm", "num_groups", num_groups)
    if groups < 1 or x.shape[1] % groups != 0:
        raise ValueError(f"group_norm: the channels of shape {x.shape} do not divide into {groups} groups")
    shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    parameters = _parameters("group_norm", x, x.shape[1:2], weight, bias)
    parameters = [nodes.reshape(each, shape[1:3]) if each.shape else each for each in parameters]
    operation = Normalize(shape, tuple(range(2, len(shape))), 1, as_float("group_norm", "eps", eps))
    result = nodes.composite(operation, nodes.reshape(x, shape), *parameters)
    return nodes.reshape(result, x.shape).cast(as_floating(input).dtype)


def _batch(input: UOp, running_mean: UOp | None, running_var: UOp | None) -> tuple[UOp, tuple[int, ...]]:
    """The input as it is computed on, and the axes that a channel's statistics run over."""
    require_rank("batch_norm", input, 2)
    require_shape("batch_norm", "running_mean", running_mean, input.shape[1:2])
    require_shape("batch_norm", "running_var", running_var, input.shape[1:2])
    return nodes.widen(as_floating(input)), (0, *range(2, len(input.shape)))


def batch_norm(
    input: UOp,
    running_mean: UOp | None,
    running_var: UOp | None,
    weight: UOp | None = None,
    bias: UOp | None = None,
    training: bool = False,
    eps: float = 1e-5,
) -> UOp:
    """Each channel (axis 1) normalized: by the batch's statistics in training, and otherwise by the running ones."""
    x, axes = _batch(input, running_mean, running_var)
    parameters, epsilon = _parameters("batch_norm", x, x.shape[1:2], weight, bias), as_float("batch_norm", "eps", eps)
    if training:
        if nodes.count(x.shape, axes) == 1:
            raise ValueError(f"batch_norm: training needs more than one value a channel, but the shape is {x.shape}")
        result = nodes.composite(Normalize(x.shape, axes, 1, epsilon), x, *parameters)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm: needs running_mean and running_var unless training")
    else:
        statistics = running_mean.cast(x.dtype), running_var.cast(x.dtype)
        result = nodes.composite(NormalizeChannels(x.shape, epsilon), x, *parameters, *statistics)
    return result.cast(as_floating(input).dtype)


def running_statistics(input: UOp, running_mean: UOp, running_var: UOp, momentum: Operand = 0.1) -> tuple[UOp, UOp]:
    """The running mean and variance after a step of `batch_norm` in training. The batch's variance is unbiased."""
    x, axes = _batch(input, running_mean, running_var)
    share = convert("batch_norm", momentum, x.dtype)

    def blended(running: UOp, current: UOp) -> UOp:
        value = running.cast(x.dtype) * (1 - share) + nodes.flatten(current) * share
        return nodes.detach(value.cast(running.dtype))

    return blended(running_mean, nodes.mean(x, axes)), blended(running_var, nodes.variance(x, axes, correction=1))
