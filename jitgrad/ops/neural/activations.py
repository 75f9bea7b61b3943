"""Activation functions. Each is one composite, and gives floats for integers unless it only selects."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Composite
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axis, as_float
from jitgrad.ops.elementwise import Clip, erf, exp, expm1, log, log1p, maximum
from jitgrad.ops.promotion import as_floating, promote

__all__ = [
    "elu", "gelu", "hardtanh", "leaky_relu", "log_softmax", "relu", "relu6", "sigmoid", "silu", "softmax", "softplus",
]  # fmt: skip


@dataclass(frozen=True)
class Relu(Composite):
    def decompose(self, *sources: UOp) -> UOp:
        return maximum(sources[0], UOp.const(sources[0].dtype, 0))


def relu(input: UOp) -> UOp:
    """`max(input, 0)`."""
    return nodes.composite(Relu(input.shape), input)


@dataclass(frozen=True)
class Hardtanh(Clip):
    """A clip whose gradient is zero on the limits too."""


def hardtanh(input: UOp, min_val: float = -1.0, max_val: float = 1.0) -> UOp:
    """`input` held between two limits. On a limit the gradient is zero."""
    if as_float("hardtanh", "min_val", min_val) > as_float("hardtanh", "max_val", max_val):
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return nodes.composite(Hardtanh(input.shape), *promote("hardtanh", input, min_val, max_val))


def relu6(input: UOp) -> UOp:
    """`input` held between 0 and 6."""
    return hardtanh(input, 0, 6)


@dataclass(frozen=True)
class LeakyRelu(Composite):
    slope: float

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        return (x > 0).where(x, x * self.slope)


def leaky_relu(input: UOp, negative_slope: float = 0.01) -> UOp:
    """`input` where it is positive, and `input * negative_slope` elsewhere."""
    slope = as_float("leaky_relu", "negative_slope", negative_slope)
    return nodes.composite(LeakyRelu(input.shape, slope), as_floating(input))


@dataclass(frozen=True)
class Elu(Composite):
    alpha: float

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        # The side not taken is kept finite, since zero times its infinite slope would make the gradient NaN.
        return (x > 0).where(x, expm1((x > 0).where(0, x)) * self.alpha)


def elu(input: UOp, alpha: float = 1.0) -> UOp:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return nodes.composite(Elu(input.shape, as_float("elu", "alpha", alpha)), as_floating(input))


@dataclass(frozen=True)
class Softplus(Composite):
    beta: float
    threshold: float

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        linear = x * self.beta > self.threshold
        return linear.where(x, log1p(exp(linear.where(0, x * self.beta))) / self.beta)


def softplus(input: UOp, beta: float = 1.0, threshold: float = 20.0) -> UOp:
    """`log(1 + exp(beta * input)) / beta`, or `input` itself where `beta * input` is above the threshold."""
    settings = as_float("softplus", "beta", beta), as_float("softplus", "threshold", threshold)
    return nodes.composite(Softplus(input.shape, *settings), as_floating(input))


@dataclass(frozen=True)
class Sigmoid(Composite):
    def decompose(self, *sources: UOp) -> UOp:
        return 1 / (exp(-sources[0]) + 1)


def sigmoid(input: UOp) -> UOp:
    """`1 / (1 + exp(-input))`."""
    return nodes.composite(Sigmoid(input.shape), as_floating(input))


@dataclass(frozen=True)
class Silu(Composite):
    def decompose(self, *sources: UOp) -> UOp:
        return sources[0] * sigmoid(sources[0])


def silu(input: UOp) -> UOp:
    """`input * sigmoid(input)`."""
    return nodes.composite(Silu(input.shape), as_floating(input))


@dataclass(frozen=True)
class Gelu(Composite):
    approximate: bool

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        if not self.approximate:
            return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)
        slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which is cheaper and cancels nothing
        return x * sigmoid(x * (x * x * (slope * 0.044715) + slope))


def gelu(input: UOp, approximate: str = "none") -> UOp:
    """`input` times the normal distribution's probability below it: exactly, or by the "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return nodes.composite(Gelu(input.shape, approximate == "tanh"), as_floating(input))


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        weights = exp(x - nodes.reduce_across(Ops.MAX, x, (self.axis,)))
        return weights * nodes.expand(1 / nodes.reduce(Ops.ADD, weights, (self.axis,)), x.shape)


@dataclass(frozen=True)
class LogSoftmax(Composite):
    axis: int

    def decompose(self, *sources: UOp) -> UOp:
        (x,) = sources
        shifted = x - nodes.reduce_across(Ops.MAX, x, (self.axis,))
        return shifted - nodes.expand(log(nodes.reduce(Ops.ADD, exp(shifted), (self.axis,))), x.shape)


def softmax(input: UOp, dim: int = -1, *, axis: int | None = None) -> UOp:
    """`exp(input)`, scaled to sum to 1 along an axis. `axis` is another name for `dim`."""
    along = as_axis("softmax", dim if axis is None else axis, len(input.shape))
    return nodes.composite(Softmax(input.shape, along), as_floating(input))


def log_softmax(input: UOp, dim: int = -1, *, axis: int | None = None) -> UOp:
    """The logarithm of `softmax`, accurate where that underflows. `axis` is another name for `dim`."""
    along = as_axis("log_softmax", dim if axis is None else axis, len(input.shape))
    return nodes.composite(LogSoftmax(input.shape, along), as_floating(input))
