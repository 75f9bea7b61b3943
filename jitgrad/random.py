"""Draws from the usual distributions, made of `Tensor.rand` and `Tensor.randn`.

A parameter is a number or a tensor. Parameters broadcast together, and to `shape` if that is given. Results lie where
the parameters do, or else on `device`. Gradients reach the parameters that shift or scale a draw.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitgrad import hints, ops
from jitgrad.ir import dtypes
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_shape, broadcast_shape, require_broadcast
from jitgrad.tensor import Tensor
from jitgrad.tensor.creation import asarray
from jitgrad.tensor.lifting import lift
from jitgrad.tensor.random import get_state, set_state

__all__ = [
    "bernoulli", "beta", "categorical", "choice", "exponential", "gamma", "get_state", "gumbel", "integers", "laplace",
    "multinomial", "normal", "permutation", "set_state", "uniform",
]  # fmt: skip

_GAMMA_TRIES = 8  # each fails less than once in 20, so all fail less than once in 10**10

integers = Tensor.randint
_checked = lift(nodes.check)

if not TYPE_CHECKING:  # which would take every name for one of the module's
    __getattr__ = hints.module_getattr(__name__)


def _layout(name: str, shape: Any, dtype: Any, device: str | None, *parameters: Any) -> dict[str, Any]:
    """The shape, dtype and device of a draw, as keywords for `Tensor.rand`."""
    tensors = [asarray(each) for each in parameters if not isinstance(each, int | float)]
    own = broadcast_shape(name, *(each.shape for each in tensors))
    shape = own if shape is None else as_shape(name, shape)
    require_broadcast(name, "a parameter", own, shape)
    dtype = ops.as_dtype(dtype, ops.result_type(*(each.dtype for each in tensors), 0.0))
    if not dtype.is_float:
        raise TypeError(f"{name}: dtype must be a float dtype, not {dtype}")
    devices = (each.device for each in parameters if isinstance(each, Tensor) and each.shape)
    return {"shape": shape, "dtype": dtype, "device": device or next(devices, None)}


def _inside_unit(layout: dict[str, Any]) -> Tensor:
    """Evenly between 0 and 1 but never either, in at least 32 bits: logarithms are taken of it."""
    dtype = ops.result_type(layout["dtype"], dtypes.float32)
    return Tensor.rand(**{**layout, "dtype": dtype}).maximum(ops.finfo(dtype).eps / 4)


def _scaled(
    name: str, standard: Callable[..., Tensor], loc: Any, scale: Any, shape: Any, dtype: Any, device: Any
) -> Tensor:
    if isinstance(scale, int | float) and scale < 0:
        raise ValueError(f"{name}: the scale cannot be negative, but is {scale}")
    layout = _layout(name, shape, dtype, device, loc, scale)
    return standard(layout).multiply(scale).add(loc).astype(layout["dtype"])


def _gumbel(layout: dict[str, Any]) -> Tensor:
    return -(-_inside_unit(layout).log()).log()


def _laplace(layout: dict[str, Any]) -> Tensor:
    even = _inside_unit(layout)
    return (2 * even.minimum(1 - even)).log().copysign(even - 0.5)


def uniform(low: Any = 0.0, high: Any = 1.0, shape: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Floats drawn evenly from `low` to `high`."""
    layout = _layout("uniform", shape, dtype, device, low, high)
    even = Tensor.rand(**layout)
    return ((1 - even).multiply(low) + even.multiply(high)).astype(layout["dtype"])


def normal(loc: Any = 0.0, scale: Any = 1.0, shape: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The normal distribution of mean `loc` and standard deviation `scale`."""
    return _scaled("normal", lambda layout: Tensor.randn(**layout), loc, scale, shape, dtype, device)


def exponential(scale: Any = 1.0, shape: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The exponential distribution of mean `scale`."""
    return _scaled("exponential", lambda layout: -_inside_unit(layout).log(), 0, scale, shape, dtype, device)


def laplace(loc: Any = 0.0, scale: Any = 1.0, shape: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The distribution of `loc` plus or minus an exponential of mean `scale`."""
    return _scaled("laplace", _laplace, loc, scale, shape, dtype, device)


def gumbel(loc: Any = 0.0, scale: Any = 1.0, shape: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The Gumbel distribution of maxima, with its mode at `loc`."""
    return _scaled("gumbel", _gumbel, loc, scale, shape, dtype, device)


def _log_gamma(name: str, concentration: Any, layout: dict[str, Any]) -> Tensor:
    """The logarithm of a gamma draw, by Marsaglia and Tsang's rejection method for a concentration greater by one."""
    if isinstance(concentration, int | float) and not concentration > 0:
        raise ValueError(f"{name}: a concentration must be positive, not {concentration}")
    even = _inside_unit(layout)
    tries = {**layout, "shape": (_GAMMA_TRIES, *even.shape), "dtype": even.dtype}
    alpha = asarray(concentration, even.dtype, device=even.device).detach()
    mode, noise = alpha + 2 / 3, Tensor.randn(**tries)
    log_cube = 3 * (noise * (9 * mode).rsqrt()).log1p()  # NaN where the cube is negative, which is rejected
    accepted = _inside_unit(tries).log() < noise * noise / 2 + mode * (log_cube - log_cube.expm1())
    first = accepted.where(log_cube, 0).take_along_axis(accepted.argmax(0, keepdims=True), 0)[0]
    return (alpha > 0).where(first + mode.log() + even.log() / alpha, math.nan)


def gamma(concentration: Any, scale: Any = 1.0, shape: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The gamma distribution of mean `concentration * scale`. No gradient reaches the concentration."""
    layout = _layout("gamma", shape, dtype, device, concentration, scale)
    return _scaled("gamma", lambda _: _log_gamma("gamma", concentration, layout).exp(), 0, scale, *layout.values())


def beta(a: Any, b: Any, shape: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The beta distribution of mean `a / (a + b)`. It has no gradient."""
    layout = _layout("beta", shape, dtype, device, a, b)
    return (_log_gamma("beta", a, layout) - _log_gamma("beta", b, layout)).sigmoid().astype(layout["dtype"])


def bernoulli(p: Any = 0.5, shape: Any = None, *, device: Any = None) -> Tensor:
    """Bools that are true with probability `p`."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise ValueError(f"bernoulli: p must be between 0 and 1, not {p}")
    return Tensor.rand(**_layout("bernoulli", shape, dtypes.float32, device, p)).less(p)


def _with_gumbel_noise(logits: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """Sorting these draws the classes without replacement, in proportion to `exp(logits)`."""
    return logits.detach() + _gumbel(_layout("categorical", shape, None, None, logits))


def categorical(logits: Any, axis: int = -1, shape: Any = None) -> Tensor:
    """Classes drawn with the probabilities `softmax(logits, axis)`. The other axes broadcast to `shape`."""
    last = asarray(logits).moveaxis(axis, -1)
    batch = last.shape[:-1] if shape is None else as_shape("categorical", shape)
    return _with_gumbel_noise(last, (*batch, last.shape[-1])).argmax(-1)


def multinomial(p: Any, num_samples: int, replacement: bool = False) -> Tensor:
    """`num_samples` places along the last axis, drawn in proportion to the weights `p`, which are not negative.

    Without replacement, places of weight zero come only once the others have run out.
    """
    weights = asarray(p).detach()
    if not weights.shape or not weights.shape[-1]:
        raise ValueError(f"multinomial: weights of shape {weights.shape} have no classes to draw")
    weights = _checked(weights, weights >= 0, "multinomial: a weight is negative or NaN")
    if not replacement:
        if num_samples > weights.shape[-1]:
            raise ValueError(f"multinomial: cannot draw {num_samples} of {weights.shape[-1]} without replacement")
        return _with_gumbel_noise(weights.log(), weights.shape).topk(num_samples).indices
    ends = weights.cumulative_sum(-1, dtypes.float64)
    total = ends[..., -1:]
    ends = _checked(ends, (total > 0) & total.isfinite(), "multinomial: the weights sum to 0 or to infinity")
    points = Tensor.rand((*ends.shape[:-1], num_samples), dtype=ends.dtype, device=ends.device) * ends[..., -1:]
    if ends.ndim == 1:
        return ends.searchsorted(points, side="right")
    return (ends[..., None, :] <= points[..., None]).sum(-1)


def _population(x: Any, device: Any) -> Tensor:
    is_count = hasattr(x, "__index__") and not getattr(x, "shape", ())
    return Tensor.arange(operator.index(x), device=device) if is_count else asarray(x, device=device)


def permutation(x: Any, axis: int = 0, *, device: Any = None) -> Tensor:
    """A tensor shuffled along an axis, or for an integer the numbers below it."""
    items = _population(x, device)
    count = items.moveaxis(axis, 0).shape[0]
    return items.take(integers(0, 2**64, (count,), dtype=dtypes.uint64, device=items.device).argsort(), axis)


def choice(x: Any, shape: Any = (), replace: bool = True, p: Any = None, *, device: Any = None) -> Tensor:
    """Items drawn along the first axis, or from the numbers below an integer: evenly, or by the weights `p`."""
    items, extents = _population(x, device), as_shape("choice", shape)
    if p is None and replace:
        return items[integers(0, len(items), extents, device=items.device)]
    weights = Tensor.ones(len(items), device=items.device) if p is None else asarray(p, device=items.device)
    if weights.shape != (len(items),):
        raise ValueError(f"choice: p must have shape {(len(items),)}, not {weights.shape}")
    return items[multinomial(weights, math.prod(extents), replace).reshape(extents)]  # type: ignore[arg-type]
