"""Initial values for parameters, by PyTorch's names. Each function assigns to a tensor and returns it."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from jitgrad.ir import DType, dtypes
from jitgrad.nn.parameter import filled
from jitgrad.tensor import Tensor, no_grad, while_loop
from jitgrad.tensor.callers import in_place
from jitgrad.tensor.functions import concat
from jitgrad.tensor.lazy.mode import current_mode

_BLOCK = 1 << 16
"""Values are drawn in blocks of one size, so that a whole model compiles one kernel and not one for each shape.
A block takes about as long to compute as its graph takes to build."""

_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "sigmoid"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


@in_place
def constant_(tensor: Tensor, val: float) -> Tensor:
    """`val` in every element."""
    return _assigned(tensor, filled(tensor.shape, val, tensor.dtype))


@in_place
def zeros_(tensor: Tensor) -> Tensor:
    """0 in every element."""
    return constant_(tensor, 0)


@in_place
def ones_(tensor: Tensor) -> Tensor:
    """1 in every element."""
    return constant_(tensor, 1)


@in_place
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Values drawn evenly from `a` to `b`."""
    if not a <= b:
        raise ValueError(f"uniform_: the lower bound {a} is above the upper bound {b}")
    return _draw_into(tensor, Tensor.rand, b - a, a)


@in_place
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Values drawn from the normal distribution of this mean and standard deviation."""
    if not std >= 0:
        raise ValueError(f"normal_: std must not be negative, got {std}")
    return _draw_into(tensor, Tensor.randn, std, mean)


@in_place
def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """Normal values, of which only those between `a` and `b` occur."""
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_: needs std above 0 and a <= b, not std {std}, a {a} and b {b}")
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (a, b))

    def draw(count: int, dtype: DType) -> Tensor:
        standard = _inverse_erf(Tensor.rand(count, dtype=dtypes.float64) * (high - low) + low) * math.sqrt(2)
        return (standard * std + mean).clip(a, b).astype(dtype)

    return _draw_into(tensor, draw, 1, 0)


@in_place
def eye_(tensor: Tensor) -> Tensor:
    """Ones on the diagonal of a matrix, which need not be square, and zeros elsewhere."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: needs a matrix, not shape {tensor.shape}")
    return _assigned(tensor, Tensor.eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


@in_place
def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """A random matrix, with the axes after the first as one, whose rows or else columns are orthonormal.

    It is the polar factor of a normal matrix, which the Newton-Schulz iteration finds with products alone.
    """
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_: needs at least 2 axes, not shape {tensor.shape}")
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    x = normal_(filled(sorted((rows, columns)), 0, dtypes.float64, tensor.device))
    x = x / x.square().sum().sqrt()  # so that no singular value is above 1, towards which they all rise
    x = while_loop(lambda x: x.shape[0] - x.square().sum() > 1e-6, _polar_step, x)
    x = _polar_step(_polar_step(x)) * gain
    return _assigned(tensor, (x.T if rows > columns else x).reshape(tensor.shape).astype(tensor.dtype))


@in_place
def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform values about 0, of standard deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _centred_uniform(tensor, _xavier_deviation(tensor, gain))


@in_place
def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal values about 0, of standard deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, std=_xavier_deviation(tensor, gain))


@in_place
def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Uniform values about 0, of standard deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return _centred_uniform(tensor, _kaiming_deviation(tensor, a, mode, nonlinearity))


@in_place
def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Normal values about 0, of standard deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return normal_(tensor, std=_kaiming_deviation(tensor, a, mode, nonlinearity))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a layer's weights that makes up for what `nonlinearity` takes from the variance."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: unknown nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _polar_step(x: Tensor) -> Tensor:
    return 1.5 * x - 0.5 * (x @ x.T @ x)


def _inverse_erf(y: Tensor) -> Tensor:
    """Winitzki's approximation, which is right to 0.2%, and then two of Newton's steps."""
    y = y.clip(math.nextafter(-1, 0), math.nextafter(1, 0))
    depth = (-y * y).log1p() / 0.147
    middle = 2 / (math.pi * 0.147) + depth * (0.147 / 2)
    x = ((middle * middle - depth).sqrt() - middle).maximum(0).sqrt().copysign(y)
    for _ in range(2):
        x = x - (x.erf() - y) * (x * x).exp() * (math.sqrt(math.pi) / 2)
    return x


def _fans(weight: Tensor) -> dict[str, int]:
    if weight.ndim < 2:
        raise ValueError(f"fan-in and fan-out need a weight with at least 2 axes, got shape {weight.shape}")
    outputs, inputs, *kernel = weight.shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _xavier_deviation(weight: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_fans(weight).values()), 1))


def _kaiming_deviation(weight: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(weight)):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(fans[mode], 1))


def _centred_uniform(tensor: Tensor, deviation: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)


def _draw_into(tensor: Tensor, draw: Callable[..., Tensor], scale: float, shift: float) -> Tensor:
    if not tensor.dtype.is_float:
        raise TypeError(f"random initial values need a floating-point tensor, not one of {tensor.dtype}")
    dtype = dtypes.float64 if tensor.dtype is dtypes.float64 else dtypes.float32
    factor, offset = Tensor(np.array(scale, dtype.storage)), Tensor(np.array(shift, dtype.storage))
    blocks = [(draw(_BLOCK, dtype=dtype) * factor + offset).realize() for _ in range(0, tensor.size or 1, _BLOCK)]
    # Joining them on the host is only a copy, and compiles nothing. In a trace they have no values yet.
    values = np.concatenate(blocks) if current_mode().scope is None else concat(blocks)
    return _assigned(tensor, Tensor(values[: tensor.size].reshape(tensor.shape), tensor.dtype))


def _assigned(tensor: Tensor, value: Tensor) -> Tensor:
    with no_grad():
        return tensor.assign(value).realize()
