"""Normalization layers, with a learnt scale and shift."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import jitgrad.nn.functional as F
from jitgrad.ir import DType, dtypes
from jitgrad.nn import init
from jitgrad.nn.layer import Layer, check_counts
from jitgrad.nn.parameter import Parameter, filled
from jitgrad.ops.arguments import as_tuple
from jitgrad.tensor import Tensor, realize


class _Scaled(Layer):
    weight: Parameter | None
    bias: Parameter | None

    def reset_parameters(self) -> None:
        """Set the scale to 1 and the shift to 0, and forget any running statistics."""
        _refill((self.weight, 1), (self.bias, 0))


class _BatchNorm(_Scaled):
    """A `momentum` of None makes the running statistics the plain average over all batches."""

    ranks: ClassVar[tuple[int, ...]]
    _optional_names = ("num_batches_tracked",)  # many published checkpoints are older than it

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_counts(self, num_features=num_features)
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self.weight = Parameter(filled((num_features,), 1, dtype, device)) if affine else None
        self.bias = Parameter(filled((num_features,), 0, dtype, device)) if affine else None
        statistics = {
            "running_mean": filled((num_features,), 0, dtype, device),
            "running_var": filled((num_features,), 1, dtype, device),
            "num_batches_tracked": filled((), 0, dtypes.int64, device),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Set the running mean to 0, the running variance to 1 and the count of batches to 0."""
        _refill((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self.ranks or input.shape[1] != self.num_features:
            expected = f"{' or '.join(map(str, self.ranks))} axes with {self.num_features} channels on axis 1"
            raise ValueError(f"{type(self).__name__}: expected {expected}, got shape {input.shape}")
        count = self.num_batches_tracked
        if count is None or (self.training and not self.track_running_stats):
            return F.batch_norm(input, None, None, self.weight, self.bias, training=True, eps=self.eps)
        momentum = 1 / (count + 1).astype(dtypes.float64) if self.momentum is None else self.momentum
        statistics = self.running_mean, self.running_var
        output = F.batch_norm(input, *statistics, self.weight, self.bias, self.training, momentum, self.eps)
        if self.training:
            realize(count.assign(count + 1))
        return output


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of (N, C) or (N, C, L) input."""

    ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of (N, C, H, W) input."""

    ranks = (4,)


class _OverLastAxes(_Scaled):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = shape = as_tuple(normalized_shape)
        for extent in shape:
            check_counts(self, normalized_shape=extent)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.weight = Parameter(filled(shape, 1, dtype, device)) if elementwise_affine else None
        self.bias = Parameter(filled(shape, 0, dtype, device)) if elementwise_affine and bias else None


class LayerNorm(_OverLastAxes):
    """Normalizes over the last axes, whose extents `normalized_shape` gives."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_OverLastAxes):
    """Divides by the root mean square over the last axes, and has no shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Scaled):
    """Normalizes each sample of (N, C, ...) input over each of `num_groups` groups of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_counts(self, num_groups=num_groups, num_channels=num_channels)
        if not num_groups or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups")
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self.weight = Parameter(filled((num_channels,), 1, dtype, device)) if affine else None
        self.bias = Parameter(filled((num_channels,), 0, dtype, device)) if affine else None

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def _refill(*fills: tuple[Tensor | None, float]) -> None:
    for tensor, value in fills:
        if tensor is not None:
            init.constant_(tensor, value)
