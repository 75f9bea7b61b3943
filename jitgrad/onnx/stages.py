"""Takes a graph and its inputs. Gives its outputs, from jitted stages.

Most models are one stage. Where a shape depends on data, a stage ends with that data and with the values that are
still needed. The next translates the graph again, with the answer, and takes those values in place of their work.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jitgrad.errors import CompilerError, TracingError
from jitgrad.ir import UOp
from jitgrad.ir.uop import LabelledOrigin, toposort
from jitgrad.ir.verify import verify_graph
from jitgrad.onnx.extents import fitted
from jitgrad.onnx.records import Graph
from jitgrad.onnx.translation import MISFITS, Place, Question, Scope, Translation
from jitgrad.tensor import Tensor, jit
from jitgrad.tensor.lazy.handle import wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.operations import Bundle
from jitgrad.tensor.running.conversion import term_of

Axes: TypeAlias = tuple[tuple[int, str], ...]
"""The dynamic axes of a tensor, with their names."""
Arguments: TypeAlias = tuple[tuple[str | Place, Axes], ...]
"""For each argument of a stage, the value that it is, or the place of the length that its first axis carries."""
Answers: TypeAlias = tuple[tuple[Place, str, bytes], ...]
"""Each with the name of its NumPy dtype, and its elements."""

_RANDOM_STATE = ""  # its name as an argument, which no value of a graph can have
_STAGES = 256  # for one model; a detector has some dozens in each call


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    weights: Mapping[str, Tensor]
    device: str
    source: str
    """The file. With a node's number, it stands where a profile would show a line of Python."""


class _Pause(NamedTuple):
    """How a stage ends with a question. The values `carried` are further `arguments` for the next."""

    place: Place
    length: bool
    asked: Tensor
    arguments: Arguments = ()
    carried: tuple[Tensor, ...] = ()


class Stages:
    def __init__(self, network: Network) -> None:
        @lru_cache(maxsize=_STAGES)
        def jitted(arguments: Arguments, answers: Answers) -> Callable[..., Any]:
            axes = {number: dict(axes) for number, (_, axes) in enumerate(arguments) if axes}
            return jit(OnnxModel(network, arguments, answers), dynamic_axes=axes or None)

        self.nodes, self.jitted = network.graph.nodes, jitted

    def run(self, arguments: Arguments, values: list[Any], dynamic: bool = True) -> dict[str, Tensor]:
        inputs = len(arguments)
        answers: Answers = ()
        while type(result := self.jitted(arguments, answers)(*values)) is not dict:
            if result is None:
                return self.run(tuple((name, ()) for name, _ in arguments[:inputs]), values[:inputs], False)
            try:
                answer = result.asked.numpy()
            except TracingError:
                raise TracingError(
                    f"{self.nodes[result.place[0]].label} makes a shape that depends on the values of a traced tensor. "
                    "Call this model outside the traced function"
                ) from None
            arguments, values = arguments + result.arguments, [*values, *result.carried]
            if result.length:
                arguments += ((result.place, ((0, "length{}.{}".format(*result.place)),) * dynamic),)
                values.append(np.empty((answer.item(), 0), np.uint8))
            else:
                answers += ((result.place, answer.dtype.name, answer.tobytes()),)
        return result


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """The function of one stage. It gives the outputs, or a pause, or None if it cannot have dynamic axes."""

    network: Network
    arguments: Arguments
    answers: Answers

    def __call__(self, *tensors: Tensor) -> dict[str, Tensor] | _Pause | None:
        graph, weights = self.network.graph, self.network.weights
        terms = {name: term_of(tensor) for (name, _), tensor in zip(self.arguments, tensors, strict=True)}
        answers: dict[Any, Any] = {place: np.frombuffer(data, dtype) for place, dtype, data in self.answers}
        answers |= {place: np.array(term.shape[0], object) for place, term in terms.items() if type(place) is tuple}
        translation = Translation(self.network.device, answers)
        given = {name: translation.operand(term) for name, term in terms.items() if type(name) is str}
        translation.random_state = given.get(_RANDOM_STATE)
        scope: dict[str, Any] = {name: translation.constant(buffer) for name, buffer in graph.constants.items()}
        scope |= {name: translation.operand(term_of(x)) for name, x in weights.items() if name not in given} | given
        try:
            if question := self._translate(translation, scope, given):
                return self._pause(translation, question, scope, given)
            outputs = _tensors(translation, [scope[name] for name in graph.outputs])
        except MISFITS:
            if any(axes for _, axes in self.arguments):
                return None
            raise
        return dict(zip(graph.outputs, outputs, strict=True))

    def _translate(self, translation: Translation, scope: dict[str, Any], given: Mapping[str, UOp]) -> Question | None:
        seen: set[UOp] = set()
        for number, node in enumerate(self.network.graph.nodes):
            translation.place = number, 0
            try:
                translation.apply(node, scope)
            except Question as question:
                return question
            scope |= {name: fitted(given[name], scope[name].shape) for name in node.outputs if name in given}
            results = (value for name in node.outputs if isinstance(value := scope.get(name), UOp))
            for made in set(toposort(results, lambda each: each not in seen)) - seen:
                made.origin = LabelledOrigin(self.network.source, number, node.label) if made.src else made.origin
                seen.add(made)
        return None

    def _pause(self, translation: Translation, question: Question, scope: Scope, given: Mapping[str, UOp]) -> _Pause:
        if term := translation.operands.get(question.value):
            return _Pause(question.place, question.length, wrap(term, current_mode().scope))
        graph = self.network.graph
        read = set(graph.outputs).union(*(node.reads for node in graph.nodes[question.place[0] :]))
        live = {
            name: value
            for name, value in scope.items()
            if name in read and name not in given and isinstance(value, UOp)
            if value not in translation.operands and translation.known[value] is None
        }
        if translation.random_state is not None and _RANDOM_STATE not in given:
            live[_RANDOM_STATE] = translation.random_state
        arguments = tuple(
            (name, tuple((axis, f"{name}[{axis}]") for axis, n in enumerate(value.shape) if not isinstance(n, int)))
            for name, value in live.items()
        )
        asked, *carried = _tensors(translation, [question.value, *live.values()])
        return _Pause(question.place, question.length, asked, arguments, tuple(carried))


def _tensors(translation: Translation, values: list[Any]) -> list[Tensor]:
    if not all(isinstance(value, UOp) for value in values):
        raise ValueError("an output that the model declares as a tensor is a sequence, or absent")
    try:
        verify_graph(values)  # operators check only the shapes that a sound model can get wrong
    except CompilerError as error:
        raise ValueError(f"the model is inconsistent: {error}") from None
    mode, numbers = current_mode(), {node: number for number, node in enumerate(translation.operands)}
    bundle = Bundle.of(values, numbers, mode.recording, [translation.device] * len(values))
    return [wrap(term, mode.scope) for term in bundle.terms(list(translation.operands.values()))]
