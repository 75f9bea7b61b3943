"""The activation functions of `nn.functional` as modules."""

from __future__ import annotations

import jitgrad.nn.functional as F
from jitgrad.nn.layer import Layer
from jitgrad.tensor import Tensor


class _InPlace(Layer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_InPlace):
    """`max(input, 0)`. With `inplace` the result is also assigned to `input`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class ReLU6(_InPlace):
    """`input` held between 0 and 6."""

    def forward(self, input: Tensor) -> Tensor:
        return F.relu6(input, self.inplace)


class LeakyReLU(Layer):
    """`input` where it is positive, and `input * negative_slope` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class ELU(Layer):
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha = alpha
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)


class GELU(Layer):
    """`input` times the normal distribution's probability below it: exactly, or with `approximate="tanh"`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)


class SiLU(_InPlace):
    """`input * sigmoid(input)`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


class Sigmoid(Layer):
    """`1 / (1 + exp(-input))`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.sigmoid(input)


class Tanh(Layer):
    """The hyperbolic tangent of each element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.tanh(input)


class Softplus(Layer):
    """`log(1 + exp(beta * input)) / beta`, or `input` itself where `beta * input` is above the threshold."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


class Hardtanh(Layer):
    """`input` held between two limits. On a limit the gradient is zero."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.min_val = min_val
        self.max_val = max_val
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class _AlongAxis(Layer):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def _axis(self, input: Tensor) -> int:
        """Without `dim`, PyTorch's guess at the channel axis: ranks 1 and 3 are taken to have no batch axis."""
        return self.dim if self.dim is not None else 0 if input.ndim in (1, 3) else 1


class Softmax(_AlongAxis):
    """`exp(input)`, scaled to sum to 1 along `dim`. That defaults to 0 for one or three axes, and else to 1."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self._axis(input))


class LogSoftmax(_AlongAxis):
    """The logarithm of `Softmax`, accurate where that underflows."""

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self._axis(input))
