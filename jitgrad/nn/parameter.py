"""`Parameter`, and what modules and optimizers both do with parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir import DType, dtypes
from jitgrad.tensor import Tensor
from jitgrad.tensor.creation import zeros_like


class Parameter(Tensor):
    """A tensor that a module lists among its `parameters()` once it is one of the module's attributes."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)
        self.realize()


def filled(shape: Sequence[int], value: float, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A constant tensor that is already in memory, whereas `full` would compile a kernel for each shape."""
    return Tensor(np.broadcast_to(value, shape), dtype or dtypes.float32, device)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        parameter.grad = None if set_to_none or parameter.grad is None else zeros_like(parameter.grad)
