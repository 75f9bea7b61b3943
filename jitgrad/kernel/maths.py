"""The elementwise functions of tensors, for tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitgrad import ops
from jitgrad.kernel.tiles import Tile, Value, apply

__all__ = [
    "abs", "atan2", "ceil", "copysign", "cos", "erf", "exp", "expm1", "floor", "isfinite", "isnan", "log",
    "log1p", "log2", "maximum", "minimum", "round", "rsqrt", "sign", "sin", "sqrt", "tan", "tanh", "trunc", "where",
]  # fmt: skip


def _on_tiles(function: Any) -> Callable[..., Tile]:
    def lifted(*values: Value) -> Tile:
        return apply(function, *values)

    lifted.__name__ = lifted.__qualname__ = function.__name__
    lifted.__doc__ = function.__doc__
    return lifted


abs, sign, copysign = map(_on_tiles, (ops.abs, ops.sign, ops.copysign))
floor, ceil, trunc, round = map(_on_tiles, (ops.floor, ops.ceil, ops.trunc, ops.round))
exp, expm1, log, log1p, log2 = map(_on_tiles, (ops.exp, ops.expm1, ops.log, ops.log1p, ops.log2))
sin, cos, tan, atan2 = map(_on_tiles, (ops.sin, ops.cos, ops.tan, ops.atan2))
sqrt, rsqrt, tanh, erf = map(_on_tiles, (ops.sqrt, ops.rsqrt, ops.tanh, ops.erf))
maximum, minimum, where = map(_on_tiles, (ops.maximum, ops.minimum, ops.where))
isnan, isfinite = map(_on_tiles, (ops.isnan, ops.isfinite))
