"""Convolution layers and their transposes, over one or two axes."""

from __future__ import annotations

from typing import ClassVar

import jitgrad.nn.functional as F
from jitgrad.ir import DType
from jitgrad.nn.layer import Layer, check_counts, reset_weight_and_bias
from jitgrad.nn.parameter import Parameter, filled
from jitgrad.ops.arguments import PerAxis, per_axis
from jitgrad.tensor import Tensor


class _Filters(Layer):
    """The settings and parameters that convolutions and their transposes share."""

    axes: ClassVar[int]
    padding_modes: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        groups: int,
        padding_mode: str,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        check_counts(self, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if not groups or in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: {in_channels} and {out_channels} channels do not divide into {groups} groups")
        if padding_mode not in self.padding_modes:
            raise ValueError(f"{name}: padding_mode must be one of {self.padding_modes}, not {padding_mode!r}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = self._per_axis("kernel_size", kernel_size, least=1)
        self.stride = self._per_axis("stride", stride, least=1)
        self.dilation = self._per_axis("dilation", dilation, least=1)
        self.groups = groups
        self.padding_mode = padding_mode

    def reset_parameters(self) -> None:
        """Draw the weight and the bias anew, evenly within one over the root of the fan-in."""
        reset_weight_and_bias(self.weight, self.bias)

    def _per_axis(self, what: str, value: PerAxis, least: int) -> tuple[int, ...]:
        return per_axis(type(self).__name__, what, value, self.axes, least)

    def _add_parameters(self, channels: tuple[int, int], bias: bool, device: str | None, dtype: DType | None) -> None:
        self.weight = Parameter(filled(channels + self.kernel_size, 0, dtype, device))
        self.bias = Parameter(filled((self.out_channels,), 0, dtype, device)) if bias else None
        self.reset_parameters()


class _Convolution(_Filters):
    padding_modes = ("zeros", "reflect", "replicate", "circular")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups, padding_mode)
        if isinstance(padding, str) and padding != "valid" and (padding != "same" or max(self.stride) > 1):
            raise ValueError(f"{type(self).__name__}: padding {padding!r} is neither 'valid' nor 'same' with stride 1")
        self.padding = padding if isinstance(padding, str) else self._per_axis("padding", padding, least=0)
        self._add_parameters((out_channels, in_channels // groups), bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            input, padding = F.pad(input, self._border(), self.padding_mode), "valid"
        convolve = F.conv1d if self.axes == 1 else F.conv2d
        return convolve(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def _border(self) -> list[int]:
        """The padding as `F.pad` takes it. An odd element goes at the end."""
        if isinstance(self.padding, str):
            totals = [step * (taps - 1) for step, taps in zip(self.dilation, self.kernel_size, strict=True)]
        else:
            totals = [2 * width for width in self.padding]
        return [width for total in reversed(totals) for width in (total // 2, total - total // 2)]


class _TransposedConvolution(_Filters):
    padding_modes = ("zeros",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups, padding_mode)
        self.padding = self._per_axis("padding", padding, least=0)
        self.output_padding = self._per_axis("output_padding", output_padding, least=0)
        self._add_parameters((in_channels, out_channels // groups), bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        convolve = F.conv_transpose1d if self.axes == 1 else F.conv_transpose2d
        return convolve(
            input, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )


class Conv1d(_Convolution):
    """Filters over (N, C, L) or (C, L) input."""

    axes = 1


class Conv2d(_Convolution):
    """Filters over (N, C, H, W) or (C, H, W) input."""

    axes = 2


class ConvTranspose1d(_TransposedConvolution):
    """The transpose of `Conv1d`: a stride makes the output longer."""

    axes = 1


class ConvTranspose2d(_TransposedConvolution):
    """The transpose of `Conv2d`: a stride makes the output larger."""

    axes = 2
