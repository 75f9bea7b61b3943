"""RNN, GRU and LSTM: one product for the inputs of all steps, and then a scan for each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitgrad import ops
from jitgrad.ir import UOp
from jitgrad.onnx.extents import fitted, same
from jitgrad.onnx.operators.common import chosen, item
from jitgrad.onnx.operators.elementwise import hard_sigmoid, softplus
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import require_shape
from jitgrad.ops.control import Scan, call, function_of

Activation = Callable[[UOp], UOp]

_ACTIVATIONS: dict[str, tuple[Callable[..., UOp], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (ops.elu, (1.0,)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "relu": (ops.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "tanh": (ops.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).where(x, 0), (1.0,)),
}
"""Each with the defaults of its alpha and beta, as far as it takes those."""
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class _Cell:
    """One step in one direction. `driven` is the input's share of the gates, and the rest belongs to the state."""

    driven: UOp
    weight: UOp
    bias: UOp
    peepholes: UOp
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, activation: int, x: UOp) -> UOp:
        return self.activations[activation](x if self.clip is None else ops.clip(x, -self.clip, self.clip))

    def recurrent(self, hidden: UOp, gates: slice = slice(None)) -> UOp:
        return ops.linear(hidden, ops.getitem(self.weight, gates), ops.getitem(self.bias, gates))


def _rnn(cell: _Cell, hidden: UOp) -> list[UOp]:
    return [cell.gate(0, cell.driven + cell.recurrent(hidden))]


def _gru(cell: _Cell, hidden: UOp, linear_before_reset: int = 0) -> list[UOp]:
    driven, recurrent = ops.split(cell.driven, 3, -1), ops.split(cell.recurrent(hidden), 3, -1)
    if not linear_before_reset:
        recurrent = ops.split(cell.recurrent(hidden, slice(2 * hidden.shape[-1])), 2, -1)
    update, reset = (cell.gate(0, driven[number] + recurrent[number]) for number in (0, 1))
    last = slice(2 * hidden.shape[-1], None)
    candidate = cell.gate(
        1, driven[2] + (reset * recurrent[2] if linear_before_reset else cell.recurrent(reset * hidden, last))
    )
    return [(1 - update) * candidate + update * hidden]


def _lstm(cell: _Cell, hidden: UOp, memory: UOp, input_forget: int = 0) -> list[UOp]:
    write, read, keep, content = ops.split(cell.driven + cell.recurrent(hidden), 4, -1)

    def gate(x: UOp, number: int, seen: UOp) -> UOp:
        return cell.gate(0, x + ops.multiply(ops.split(cell.peepholes, 3)[number], seen) if cell.peepholes.shape else x)

    write = gate(write, 0, memory)
    memory = (1 - write if input_forget else gate(keep, 2, memory)) * memory + write * cell.gate(1, content)
    return [gate(read, 1, memory) * cell.activations[2](memory), memory]


_GATES: dict[Callable[..., list[UOp]], int] = {_rnn: 1, _gru: 3, _lstm: 4}


def _activations(names: Sequence[str], *settings: Sequence[float]) -> list[Activation]:
    """Each takes the next alpha and the next beta that are left, if it has such."""
    supplies = [iter(values) for values in settings]

    def bound(function: Callable[..., UOp], defaults: tuple[float, ...]) -> Activation:
        taken = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        return lambda x: function(x, *taken)

    return [bound(*chosen("an activation", name.lower(), _ACTIVATIONS)) for name in names]


def _sweep(
    advance: Callable[..., list[UOp]], state: list[UOp], rows: list[UOp], fixed: list[UOp], back: bool
) -> list[UOp]:
    """The last state and all the outputs. `rows` are the driven gates, and then perhaps which samples go on."""

    def build(params: Sequence[UOp]) -> list[UOp]:
        old, (driven, *active), rest = params[: len(state)], params[len(state) : -len(fixed)], params[-len(fixed) :]
        new = advance(driven, rest, old)
        if not active:
            return [*new, new[0]]
        return [*(ops.where(active[0], *pair) for pair in zip(new, old, strict=True)), ops.where(active[0], new[0], 0)]

    function = function_of(build, [*state, *(nodes.full(x.shape[1:], 0, x.dtype) for x in rows), *fixed])
    return call(Scan(rows[0].shape[:1], function, len(state), back), [*state, *rows, *fixed])


def _recurrent(
    cell: Callable[..., list[UOp]],
    usual: tuple[str, ...],
    step: Step,
    x: UOp,
    weights: UOp,
    recurrences: UOp,
    biases: UOp | None = None,
    lengths: UOp | None = None,
    hidden: UOp | None = None,
    memory: UOp | None = None,
    peepholes: UOp | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **variant: Any,
) -> tuple[UOp, ...]:
    ways, wide = chosen("direction", direction, _BACKWARD), nodes.widen(x).dtype
    inputs = ops.swapaxes(x, 0, layout).cast(wide)
    if same(inputs.shape[1], 1):  # a lone sample's products are several times faster if that is known
        inputs = nodes.narrow(inputs, 1, 0, 1)
    shape = (len(ways), inputs.shape[1], recurrences.shape[2])
    given = [hidden, memory][: 1 + (cell is _lstm)]
    starts = [
        nodes.full(shape, 0, wide) if each is None else fitted(ops.swapaxes(each, 0, layout), shape) for each in given
    ]
    for start in starts:
        require_shape("state", "its first value", start, shape)
    gates = _GATES[cell] * shape[2]
    require_shape("weights", "W", weights, (len(ways), gates, inputs.shape[2]))
    require_shape("weights", "R", recurrences, (len(ways), gates, shape[2]))
    functions = _activations(activations or usual * len(ways), activation_alpha, activation_beta)
    biases = nodes.full((len(ways), 2 * gates), -0.0, wide) if biases is None else biases
    active = [] if lengths is None else [nodes.insert_axis(_steps_taken(inputs, lengths), 2)]

    def advance(way: int, driven: UOp, fixed: Sequence[UOp], state: Sequence[UOp]) -> list[UOp]:
        return cell(_Cell(driven, fixed[0], fixed[1], fixed[2], functions[way * len(usual) :], clip), *state, **variant)

    sweeps = []
    for way, backward in enumerate(ways):
        weight, recurrence, bias, *state = (
            item(each, way).cast(wide) for each in (weights, recurrences, biases, *starts)
        )
        first, second = ops.split(bias, 2)
        fixed = [recurrence, second, UOp.const(wide, 0) if peepholes is None else item(peepholes, way).cast(wide)]
        rows = [ops.linear(inputs, weight, first), *active]
        sweeps.append(_sweep(partial(advance, way), state, rows, fixed, backward))
    *finals, outputs = (ops.stack(column).cast(x.dtype) for column in zip(*sweeps, strict=True))
    if lengths is not None:  # a sample without steps has no last state
        finals = [ops.where(nodes.along(fitted(lengths, shape[1:2]), shape, 1) > 0, each, 0) for each in finals]
    finals = [ops.swapaxes(each, 0, layout) for each in finals]
    return nodes.permute(outputs, (2, 1, 0, 3) if layout else (1, 0, 2, 3)), *finals


def _steps_taken(inputs: UOp, lengths: UOp) -> UOp:
    return ops.less(nodes.positions(inputs.shape[:2], 0), fitted(lengths, inputs.shape[1:2]))


OPERATORS: dict[str, Operator] = {
    "GRU": partial(_recurrent, _gru, ("Sigmoid", "Tanh")),
    "LSTM": partial(_recurrent, _lstm, ("Sigmoid", "Tanh", "Tanh")),
    "RNN": partial(_recurrent, _rnn, ("Tanh",)),
}
