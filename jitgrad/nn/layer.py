"""The base of the built-in layers, which keep each constructor argument as an attribute of the same name."""

from __future__ import annotations

import inspect
import math

from jitgrad.nn import init
from jitgrad.nn.module import Module
from jitgrad.ops.arguments import as_extent
from jitgrad.tensor import Tensor

_PLAIN = (int, float, str, tuple, list)


class Layer(Module):
    def extra_repr(self) -> str:
        attributes = vars(self)
        names = [name for name in inspect.signature(type(self)).parameters if name in attributes and name != "inplace"]
        # The argument `bias` says whether the parameter `bias` exists.
        shown = {name: attributes[name] for name in names}
        if not isinstance(shown.get("bias", False), bool):
            shown["bias"] = shown["bias"] is not None
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if isinstance(value, _PLAIN))


def check_counts(layer: Module, **counts: object) -> None:
    """Raise unless each of the named constructor arguments is a whole number from 0 up."""
    for name, count in counts.items():
        as_extent(type(layer).__name__, name, count)


def reset_weight_and_bias(weight: Tensor, bias: Tensor | None) -> None:
    """How linear and convolution layers start: uniform within one over the root of the fan-in."""
    fan_in = math.prod(weight.shape[1:])
    bound = fan_in**-0.5 if fan_in else 0.0
    for tensor in (weight, bias):
        if tensor is not None:
            init.uniform_(tensor, -bound, bound)
