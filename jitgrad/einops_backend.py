"""Lets einops take tensors. It finds its backends among the subclasses of `AbstractBackend`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einops._backends import AbstractBackend

from jitgrad.tensor import Tensor


class Backend(AbstractBackend):
    framework_name = "jitgrad"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.is_float

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute_dims(axes)

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return x.expand_dims(new_position)

    def tile(self, x: Tensor, repeats: Sequence[int]) -> Tensor:
        return x.tile(repeats)

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return Tensor.stack(tensors)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return Tensor.concat(tensors, axis)

    def einsum(self, pattern: str, *x: Tensor) -> Tensor:
        return Tensor.einsum(pattern, *x)
