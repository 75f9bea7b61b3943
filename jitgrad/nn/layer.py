"""The base of the built-in layers, which keep each constructor argument as an attribute of the same name."""

from __future__ import annotations

import inspect

from jitgrad.nn.module import Module


class Layer(Module):
    def extra_repr(self) -> str:
        attributes = vars(self)
        names = [name for name in inspect.signature(type(self)).parameters if name in attributes and name != "inplace"]
        # The argument `bias` says whether the parameter `bias` exists.
        shown = {name: attributes[name] for name in names}
        if not isinstance(shown.get("bias", False), bool):
            shown["bias"] = shown["bias"] is not None
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if isinstance(value, _PLAIN))


_PLAIN = (int, float, str, tuple, list)


def check_counts(layer: Module, **counts: object) -> None:
    """Raise unless each of the named constructor arguments is a whole number from 0 up."""
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count.__index__() < 0:
            raise ValueError(f"{type(layer).__name__}: {name} must be a whole number from 0 up, not {count!r}")
