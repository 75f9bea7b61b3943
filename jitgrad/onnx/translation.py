"""Takes a graph and the terms of its inputs. Gives the nodes that compute it, or asks for a value that it needs."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from jitgrad import ops
from jitgrad.cpu.memory import Buffer
from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import Affine
from jitgrad.ir.interpreter.numbers import Array, from_storage, to_storage
from jitgrad.ir.payloads import Function, Index, Shape
from jitgrad.ir.uop import sink, toposort
from jitgrad.onnx.folding import FEW_ELEMENTS, INPUTS, Known, as_values
from jitgrad.onnx.records import Graph, Node, Value
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_int
from jitgrad.ops.control import params_like
from jitgrad.ops.promotion import convert
from jitgrad.tensor import draw
from jitgrad.tensor.lazy.operations import placeholder
from jitgrad.tensor.lazy.placement import is_away
from jitgrad.tensor.lazy.terms import Term, stored
from jitgrad.tensor.running.conversion import placed, term_of

Scope: TypeAlias = MutableMapping[str, Value]
Place: TypeAlias = tuple[int, int]
"""The number of a node of the main graph, and how many values it has needed before."""
Setting: TypeAlias = "UOp | Sequence[Any] | float"
"""An input, or the attribute that it once was."""

_DRAWS = 1 << 32  # the random counters that one call takes: more than the draws of any graph, unrolled
MISFITS = (ValueError, TypeError, IndexError)
"""What an operator raises for its inputs. It may yet take them with fixed sizes, or outside a compiled loop."""


class Question(Exception):
    """A shape depends on `value`, so the graph must run that far first. A `length` can then be a run-time extent."""

    def __init__(self, place: Place, value: UOp, length: bool) -> None:
        self.place, self.value, self.length = place, value, length


@dataclass(frozen=True, eq=False)
class _Argument:
    shape: Shape


class Translation:
    """One trace of a model. `answers` are those to the questions of earlier traces in the same call."""

    def __init__(self, device: str, answers: Mapping[Place, Array]) -> None:
        self.device, self.answers = device, answers
        self.operands: dict[UOp, Term] = {}
        self.known = Known()
        self.answered: dict[UOp, Array] = {}
        self.place: Place = (0, 0)
        self.bodies = 0
        """How many loops and branches enclose the node at hand."""
        self.random_state: UOp | None = None
        """The key and the first counter, which all stages of a call share."""
        self.draws = 0

    def operand(self, term: Term) -> UOp:
        term = placed(term, self.device) if is_away(term.kind, self.device) else term
        node = placeholder(len(self.operands), term.kind)
        self.operands[node] = term
        return node

    def constant(self, buffer: Buffer) -> UOp:
        if buffer.nbytes > FEW_ELEMENTS * buffer.dtype.itemsize:
            return self.operand(stored(buffer))
        values = from_storage(buffer.view(), buffer.dtype)
        node = _uniform(values, buffer.dtype) or self.operand(stored(buffer))
        self.known[node] = values
        return node

    def run(self, graph: Graph, inputs: Sequence[Value], outer: Scope) -> list[Value]:
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        local: dict[str, Value] = {name: self.constant(buffer) for name, buffer in graph.constants.items()}
        scope = ChainMap(local | dict(zip(graph.inputs, inputs, strict=True)), outer)
        for node in graph.nodes:
            self.apply(node, scope)
        return [scope[name] for name in graph.outputs]

    def apply(self, node: Node, scope: Scope) -> None:
        inputs = [scope[name] if name else None for name in node.inputs]
        while node.inputs and inputs and not node.inputs[len(inputs) - 1]:
            inputs.pop()
        try:
            results = node.operator(Step(self, node, scope), *inputs, **node.attributes)
            results = results if isinstance(results, tuple) else (results,)
            scope.update((name, self.folded(results[number])) for number, name in enumerate(node.outputs) if name)
        except (*MISFITS, ArithmeticError, AttributeError) as error:  # the last: a sequence or nothing for a tensor
            kind = next((kind for kind in MISFITS if isinstance(error, kind)), ValueError)
            raise kind(f"{node.label}: {error}") from error

    def folded(self, value: Any) -> Any:
        """The value, as a constant if it is known and all its elements are the same."""
        if not isinstance(value, UOp) or (values := self.known[value]) is None:
            return value
        node = _uniform(values, value.dtype) or value
        self.known[node] = values
        return node

    def needed(self, value: UOp, length: bool) -> Array:
        place, self.place = self.place, (self.place[0], self.place[1] + 1)
        if (values := self.known[value]) is not None:
            return values
        if self.bodies:
            raise ValueError("a shape depends on a value inside a loop or branch")
        if place in self.answers:
            self.answered[value] = self.answers[place]
        if value in self.answered:
            return self.answered[value]
        leaves = [node for node in value.toposort(lambda node: self.known[node] is None) if node.op in INPUTS]
        if all(self.known[leaf] is not None for leaf in leaves) and any(n.op is Ops.SIZE for n in value.toposort()):
            raise ValueError("a shape is no polynomial of the dynamic axes")
        raise Question(place, value, length)


def _uniform(values: Array, dtype: DType) -> UOp | None:
    """The array as a node that reads no memory, if all its elements are the same."""
    items = values.ravel().tolist()
    if len({item if isinstance(item, Affine) else repr(item) for item in items}) > 1:
        return None
    return nodes.expand(convert("constant", items[0] if items else 0, dtype), values.shape)


@dataclass(frozen=True)
class Step:
    """What an operator can ask of the translation."""

    translation: Translation
    node: Node
    scope: Scope

    @property
    def version(self) -> int:
        return self.node.version

    @cached_property
    def outputs(self) -> int:
        return len(self.node.outputs)

    def known(self, value: UOp) -> Array | None:
        """The value, if it follows from constants and shapes."""
        return self.translation.known[value]

    def indices(self, setting: Setting) -> tuple[Any, ...]:
        """The items, which may be run-time extents. If they depend on data, the rest of the model is specialised."""
        values = self.translation.needed(setting, False) if isinstance(setting, UOp) else np.asarray(setting)
        return tuple(values.ravel().tolist())

    def integers(self, setting: Setting) -> tuple[int, ...]:
        return tuple(as_int("onnx", "a setting", item) for item in self.indices(setting))

    def integer(self, setting: Setting) -> int:
        (only,) = self.integers(setting)
        return only

    def floats(self, setting: Setting) -> tuple[float, ...]:
        return tuple(float(x if type(x) is float else as_int("onnx", "a setting", x)) for x in self.indices(setting))

    def length(self, value: UOp) -> Index:
        """A single integer, not negative, as an extent. If it depends on data, it becomes a run-time extent."""
        length: Index = self.translation.needed(nodes.reshape(value, ()).cast(dtypes.int64), True).item()
        return length

    def literal(self, items: Any, dtype: DType = dtypes.int64) -> UOp:
        """A node for an array of numbers, or for a vector of extents."""
        values = as_values(items, dtype)
        if values.dtype != object:
            return self.translation.constant(Buffer.from_numpy(to_storage(values, dtype), dtype))
        places, node = nodes.iota(len(values)), UOp.const(dtype, 0)
        for place, item in enumerate(values):
            node = places.eq(place).where(convert("shape", item, dtype), node)
        self.translation.known[node] = values
        return node

    def draw(self) -> tuple[UOp, UOp]:
        """The key and the counter of a random draw."""
        translation = self.translation
        if translation.bodies:
            raise ValueError("each step of a loop needs a draw of its own")
        if translation.random_state is None:
            translation.random_state = ops.stack([translation.operand(term_of(word)) for word in draw(_DRAWS)])
        translation.draws += 1
        key, counter = ops.unstack(translation.random_state)
        return key, counter + translation.draws

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Any]:
        """The outputs of a subgraph."""
        return self.translation.run(graph, inputs, self.scope)

    def function(self, build: Callable[..., Iterable[Value]], like: Sequence[Value]) -> tuple[Function, list[UOp]]:
        """What `build` makes of arguments that are like these, and the outer values that the function takes next."""
        arguments = [UOp(Ops.BUFFER, each.dtype, (), _Argument(each.shape)) for each in _tensors(like)]
        self.translation.bodies += 1
        try:
            results = _tensors(build(*arguments))
        finally:
            self.translation.bodies -= 1
        read = [self.scope[name] for name in self.node.reads]
        outer = {x for value in read for x in (value if isinstance(value, list) else [value])}
        outer = {x for x in outer if x is not None and self.known(x) is None}

        def is_inner(node: UOp) -> bool:
            return node.op not in INPUTS and node not in outer

        captured = [node for node in toposort(results, is_inner) if not is_inner(node) and node not in arguments]
        params = params_like([*arguments, *captured])
        closed = sink(results).substitute(dict(zip([*arguments, *captured], params, strict=True)))
        return Function(params, closed.src), captured


def _tensors(values: Iterable[Value]) -> list[UOp]:
    listed = list(values)
    if len(tensors := [value for value in listed if isinstance(value, UOp)]) < len(listed):
        raise ValueError("a compiled loop or branch passes only tensors")
    return tensors
