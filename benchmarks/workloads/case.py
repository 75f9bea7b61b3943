"""What a workload is: given a `Draw` of sizes, a `Case` that any framework can run."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Kind = Literal["compiled", "eager", "training", "gradient"]
Layout = Literal["plain", "matrix", "image", "filter"]
SPREAD = 0.12
"""How far a drawn size may lie from its nominal one: enough to cross tile boundaries, not to change the workload."""


class Draw:
    """Sizes near nominal ones, fixed by a seed and a workload's name."""

    def __init__(self, seed: int, name: str, scale: float = 1) -> None:
        self._random, self._scale = random.Random(f"{seed} {name}"), scale

    def job(self, nominal: int, axes: int = 1) -> int:
        """An odd size that grows with the scale, which so many axes share."""
        return max(3, round(self.near(nominal) * self._scale ** (1 / axes)) | 1)

    def near(self, nominal: int) -> int:
        return self._random.randint(round(nominal * (1 - SPREAD)), round(nominal * (1 + SPREAD)))

    def odd(self, nominal: int) -> int:
        return self.near(nominal) | 1

    def width(self, nominal: int) -> int:
        """A multiple of 8, as real networks' channels are: the peers' best operators count on it."""
        return 8 * self.near(nominal // 8)


@dataclass(frozen=True)
class Values:
    """An array of uniform random values, not yet made.

    `layout` tells a framework what it may rearrange beforehand: a linear layer's (out, in) "matrix", an NCHW "image"
    or a convolution's OIHW "filter".
    """

    shape: tuple[int, ...]
    low: float = -1.0
    high: float = 1.0
    layout: Layout = "plain"
    whole: bool = False
    dtype: str = "float32"
    """NumPy has no bfloat16, so such an array is made as float32 and each framework rounds it."""

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def make(self, generator: np.random.Generator) -> np.ndarray:
        if self.whole:
            return generator.integers(int(self.low), int(self.high), self.shape).astype(self.dtype)
        values = generator.random(self.shape, np.float64 if self.dtype == "float64" else np.float32)
        values *= self.high - self.low
        values += self.low
        return values


@dataclass(frozen=True)
class Case:
    program: Callable[..., Any]
    """`program(xp, weights, *inputs)` gives a tensor or a tuple of them; for training, the loss."""
    inputs: tuple[Values, ...]
    results: int
    """How many values a call returns."""
    operations: int = 0
    """The floating-point operations of the direct algorithm, where they and not the bytes may set the floor."""
    weights: dict[str, tuple[Values, ...]] = field(default_factory=dict)
    kind: Kind = "compiled"
    has_attention: bool = False
    device: str = "cpu"
    updates: bool = False
    """Whether the program writes to its weights, through `xp.add_rows`."""
    has_gradient: bool = True
    tolerance: float | None = None
    """By norm, where answers may differ by more than rounding."""
    without: tuple[str, ...] = ()
    """The peers that cannot express it."""

    @property
    def is_narrow(self) -> bool:
        """Whether it works in bfloat16."""
        return self.inputs[0].dtype == "bfloat16"

    @property
    def footprint(self) -> int:
        """The bytes that a call cannot avoid touching. Adam keeps two more values for each weight."""
        weights = sum(values.nbytes for layer in self.weights.values() for values in layer)
        inputs = sum(values.nbytes for values in self.inputs)
        return inputs + weights * (3 if self.kind == "training" else 1) + (2 if self.is_narrow else 4) * self.results

    @property
    def sizes(self) -> str:
        """The distinct shapes of the inputs, and of the weight of a lone layer."""
        arrays = [*self.inputs, *(layer[0] for layer in self.weights.values() if len(self.weights) == 1)]
        return ", ".join(dict.fromkeys("x".join(map(str, values.shape)) for values in arrays))

    @property
    def has_images(self) -> bool:
        return any(values.layout == "image" for values in self.inputs)


def image(*shape: int) -> Values:
    return Values(shape, layout="image")


def labels(classes: int, *shape: int) -> Values:
    return Values(shape, 0, classes, whole=True, dtype="int64")


def linear_layer(inputs: int, outputs: int) -> tuple[Values, Values]:
    bound = inputs**-0.5
    return Values((outputs, inputs), -bound, bound, "matrix"), Values((outputs,), -bound, bound)


def filters(inputs: int, outputs: int, side: int) -> Values:
    """Scaled to keep the variance of their input, so that a deep network's answer still depends on it."""
    bound = (3 / (inputs * side * side)) ** 0.5
    return Values((outputs, inputs, side, side), -bound, bound, "filter")


def bias(width: int) -> Values:
    return Values((width,), -0.1, 0.1)


def norm_layer(width: int) -> tuple[Values, Values]:
    return Values((width,), 0.5, 1.5), bias(width)
