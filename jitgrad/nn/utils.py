"""Gradient clipping. It reads no value on the host, so inside `jit` it is part of the compiled step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jitgrad import ops
from jitgrad.ir import UOp
from jitgrad.ops.neural.distances import length
from jitgrad.tensor import Tensor, lift, no_grad

_GUARD = 1e-6  # what PyTorch adds to the norm before it divides


@lift
def _total_norm(gradients: Sequence[UOp], norm_type: float) -> UOp:
    norms = [length("clip_grad_norm_", gradient, norm_type, None) for gradient in gradients]
    return length("clip_grad_norm_", ops.stack(norms), norm_type, None)


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [(parameter, parameter.grad) for parameter in listed if parameter.grad is not None]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients down until their joint norm is at most `max_norm`. Gives the norm that they had."""
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must be a number from 0 up, not {max_norm}")
    if not (pairs := _with_gradients(parameters)):
        return Tensor(0.0)
    with no_grad():
        norm = _total_norm([gradient for _, gradient in pairs], float(norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"clip_grad_norm_: the gradients' norm is {norm.item()}, so they cannot be clipped")
        factor = (max_norm / (norm + _GUARD)).minimum(1)
        for parameter, gradient in pairs:
            parameter.grad = (gradient * factor).astype(gradient.dtype)
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Hold each element of the gradients between `-clip_value` and `clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: clip_value must be a number from 0 up, not {clip_value}")
    with no_grad():
        for parameter, gradient in _with_gradients(parameters):
            parameter.grad = gradient.clip(-clip_value, clip_value)
