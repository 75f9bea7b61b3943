"""Recurrent cells, and the layers that run them over a sequence as one `scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jitgrad.nn.functional as F
from jitgrad.ir import DType
from jitgrad.nn import init
from jitgrad.nn.layer import Layer, check_counts
from jitgrad.nn.parameter import Parameter, filled
from jitgrad.tensor import Tensor, scan
from jitgrad.tensor.functions import concat, stack, swapaxes

State: TypeAlias = tuple[Tensor, ...]
"""The hidden values, and an LSTM's cell values after them."""


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (of_input + of_hidden).split(4, axis=-1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    given, kept = of_input.split(3, axis=-1), of_hidden.split(3, axis=-1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    candidate = (given[2] + reset * kept[2]).tanh()
    return (candidate + update * (state[0] - candidate),)


class _Recurrent(Layer):
    gates: ClassVar[int]
    states: ClassVar[int]
    advance: ClassVar[Callable[[Tensor, Tensor, State], State]]
    """The next state, from the projections of the input and of the hidden values."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        check_counts(self, input_size=input_size, hidden_size=hidden_size)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bias

    def reset_parameters(self) -> None:
        """Draw all parameters anew, evenly within one over the root of `hidden_size`."""
        bound = max(self.hidden_size, 1) ** -0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _add_cell(self, suffix: str, width: int, device: str | None, dtype: DType | None) -> None:
        rows = self.gates * self.hidden_size
        shapes = {
            "weight_ih": (rows, width),
            "weight_hh": (rows, self.hidden_size),
            "bias_ih": (rows,),
            "bias_hh": (rows,),
        }
        for name, shape in shapes.items():
            wanted = self.bias or name.startswith("weight")
            self.register_parameter(name + suffix, Parameter(filled(shape, 0, dtype, device)) if wanted else None)

    def _projection(self, name: str) -> Callable[[Tensor], Tensor]:
        weight, bias = getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}")
        return lambda x: F.linear(x, weight, bias)

    def _check_input(self, input: Tensor, unbatched: int) -> None:
        if input.ndim - unbatched not in (0, 1) or input.shape[-1] != self.input_size:
            expected = f"{unbatched} or {unbatched + 1} axes with {self.input_size} features on the last"
            raise ValueError(f"{type(self).__name__}: expected {expected}, got shape {input.shape}")

    def _first_state(self, given: Any, shape: tuple[int, ...], like: Tensor) -> State:
        if given is None:
            return (Tensor.zeros(shape, dtype=like.dtype, device=like.device),) * self.states
        parts = tuple(given) if isinstance(given, tuple | list) else (given,)
        if (found := [part.shape for part in parts]) != [shape] * self.states:
            expected = "a pair (h, c), each" if self.states == 2 else "one tensor"
            raise ValueError(f"{type(self).__name__}: the state must be {expected} of shape {shape}, not {found}")
        return tuple((part if isinstance(part, Tensor) else Tensor(part)).astype(like.dtype) for part in parts)


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_cell("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, 1)
        of_input = self._projection("ih")(input)
        state = self._first_state(hx, (*input.shape[:-1], self.hidden_size), of_input)
        state = type(self).advance(of_input, self._projection("hh")(state[0]), state)
        return state if self.states > 1 else state[0]


class _Stack(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        check_counts(self, num_layers=num_layers)
        if not num_layers or not 0 <= dropout <= 1:
            found = f"not {num_layers} and {dropout}"
            raise ValueError(f"{type(self).__name__}: needs a layer or more, and dropout between 0 and 1, {found}")
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_cell(suffix, hidden_size * (1 + bidirectional) if layer else input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        """The last layer's hidden values at every step, and the last state of every layer and direction."""
        self._check_input(input, 2)
        turned = self.batch_first and input.ndim == 3
        x = swapaxes(input, 0, 1) if turned else input
        shape = (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1], self.hidden_size)
        first = self._first_state(hx, shape, self._projection("ih_l0")(x))
        last: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = F.dropout(x, self.dropout, self.training and layer > 0), []
            for suffix in self._suffixes(layer):
                state, output = self._run(suffix, x, tuple(part[len(last)] for part in first))
                last.append(state)
                outputs.append(output)
            x = concat(outputs, axis=-1)
        state = tuple(stack(parts) for parts in zip(*last, strict=True))
        return swapaxes(x, 0, 1) if turned else x, state if self.states > 1 else state[0]

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _run(self, suffix: str, x: Tensor, state: State) -> tuple[State, Tensor]:
        """The inputs of all steps are projected ahead, as one product."""
        advance, project = type(self).advance, self._projection(f"hh{suffix}")

        def step(state: State, of_input: Tensor) -> tuple[State, Tensor]:
            state = advance(of_input, project(state[0]), state)
            return state, state[0]

        return scan(step, state, self._projection(f"ih{suffix}")(x), reverse=suffix.endswith("reverse"))


class LSTMCell(_Cell):
    """One step: takes (N, input_size) and perhaps `(h, c)`, and gives the next `(h, c)`."""

    gates, states, advance = 4, 2, _lstm


class GRUCell(_Cell):
    """One step: takes (N, input_size) and perhaps `h`, and gives the next `h`."""

    gates, states, advance = 3, 1, _gru


class LSTM(_Stack):
    """Takes (L, N, input_size), or (N, L, input_size) with `batch_first`. Gives `output, (h_n, c_n)`."""

    gates, states, advance = 4, 2, _lstm


class GRU(_Stack):
    """Takes (L, N, input_size), or (N, L, input_size) with `batch_first`. Gives `output, h_n`."""

    gates, states, advance = 3, 1, _gru
