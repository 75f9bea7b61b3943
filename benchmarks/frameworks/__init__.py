"""One adapter for each framework: it takes a workload's `Case` and gives a function and its arguments.

An adapter's `xp` holds the framework's own operators under the names and signatures of `torch` and
`torch.nn.functional`, and JAX's `scan`, `grad` and `vmap`. `nchw` puts an image's axes in that order.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np

from benchmarks.workloads.case import Case, Layout

Function = Callable[..., Any]
Weights = dict[str, tuple[Any, ...]]
LEARNING_RATE = 1e-3
ELEMENTWISE = ("erf", "exp", "log", "rsqrt", "sqrt")
ARRAYS = ("clip", "concat", "cos", "roll", "sin", "tanh")
"""The functions that the programs need, and that all but tinygrad call the same."""
LAYERS = (
    *("batch_norm", "conv2d", "cross_entropy", "embedding", "gelu", "layer_norm", "linear", "max_pool2d"),
    *("pad", "relu", "scaled_dot_product_attention", "softmax"),
)


def functions_of(owner: Any, names: tuple[str, ...]) -> dict[str, Function]:
    return {name: getattr(owner, name) for name in names}


def parameters_of(weights: Weights) -> list[Any]:
    return [weight for layer in weights.values() for weight in layer]


def squares_of(result: Any) -> Any:
    """What a gradient is taken of."""
    return sum((part * part).sum() for part in (result if isinstance(result, tuple) else (result,)))


def training_step(loss_of: Function, optimizer: Any) -> Function:
    def step(*inputs):
        loss = loss_of(*inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


class Framework:
    """One way for a framework to run one case. A subclass has a method for each kind of case that it runs, named as
    the kind is, which takes the weights and gives a function of the inputs that returns when its work is done,
    or on a GPU queued."""

    xp: Any

    def __init__(self, case: Case, threads: int) -> None:
        self.case = case
        self.threads = threads

    @classmethod
    def variants(cls, case: Case, threads: int) -> list[Self]:
        """The ways that an expert would try. The fastest is raced."""
        return [cls(case, threads)]

    def build(self, seed: int) -> tuple[Function, tuple[Any, ...]]:
        generator = np.random.default_rng(seed)
        inputs = tuple(self.tensor(values.make(generator), values.layout) for values in self.case.inputs)
        weights = {
            name: tuple(self.weight(values.make(generator), values.layout) for values in layer)
            for name, layer in self.case.weights.items()
        }
        return getattr(self, self.case.kind)(weights), inputs

    def bind(self, weights: Weights) -> Function:
        """The case's program, closed over its weights."""
        program, xp = self.case.program, self.xp
        return lambda *inputs: program(xp, weights, *inputs)

    def objective(self, weights: Weights, free: list[Any], inputs: tuple[Any, ...]) -> Any:
        """The sum of the result's squares, with `free` in place of the inputs that have gradients."""
        supply = iter(free)
        pairs = zip(inputs, self.case.inputs, strict=True)
        inputs = tuple(x if values.whole else next(supply) for x, values in pairs)
        return squares_of(self.case.program(self.xp, weights, *inputs))

    def free(self, inputs: tuple[Any, ...]) -> list[Any]:
        return [x for x, values in zip(inputs, self.case.inputs, strict=True) if not values.whole]

    def tensor(self, array: np.ndarray, layout: Layout) -> Any:
        raise NotImplementedError

    def weight(self, array: np.ndarray, layout: Layout) -> Any:
        return self.tensor(array, layout)

    def numpy(self, result: Any) -> np.ndarray:
        return result.numpy()

    def synchronize(self) -> None:
        """Wait for the work that calls have queued on a GPU."""

    def mode(self) -> AbstractContextManager[Any]:
        """What calls are made inside of."""
        return nullcontext()


class ChoosesLayout(Framework):
    """A framework whose users may keep their images channels-last. It gets them that way for free."""

    def __init__(self, case: Case, threads: int, channels_last: bool = False) -> None:
        super().__init__(case, threads)
        self.channels_last = channels_last

    @classmethod
    def variants(cls, case: Case, threads: int) -> list[Self]:
        return [cls(case, threads, last) for last in ((True, False) if case.has_images else (False,))]
