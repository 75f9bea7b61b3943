"""Why a tensor requires gradients. A token is what a LEAF node carries, and what gives a buffer back its graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np

from jitgrad.cpu.memory import Buffer
from jitgrad.ir import Ops, UOp

if TYPE_CHECKING:
    from jitgrad.tensor.handle import Handle


class Token:
    """On its own, a point that `grad` differentiates at."""

    __slots__ = ()

    def attach(self, value: UOp) -> UOp:
        """The node of a tensor that holds `value` and this token."""
        return UOp(Ops.LEAF, value.dtype, (value,), self)


class Leaf(Token):
    """A tensor made with `requires_grad=True`, to whose `.grad` `backward` adds."""

    __slots__ = ("owner",)

    def __init__(self, owner: Handle) -> None:
        self.owner = ref(owner)  # weak, or the table of interned nodes would keep the tensor and its gradient for ever


class History(Token):
    """A computed tensor that has been realized, and the graph that made it."""

    __slots__ = ("node",)

    def __init__(self, node: UOp) -> None:
        self.node = node

    def attach(self, value: UOp) -> UOp:
        return self.node


@dataclass(frozen=True, slots=True)
class TracedResult:
    """A result of a jitted function in terms of the trace's stand-ins and tokens."""

    node: UOp
    stand_ins: tuple[UOp, ...]
    tokens: tuple[Token, ...]


class Recipe(Token):
    """A result of a jitted call, with the buffers (or bytes) and tokens that the call had for those of its trace."""

    __slots__ = ("inputs", "result", "tokens")

    result: TracedResult
    inputs: tuple[Any, ...]
    tokens: tuple[Token | None, ...]

    def graph(self) -> UOp:
        """What the plain function would have built."""
        result = self.result
        tokens = dict(zip(result.tokens, self.tokens, strict=True))
        built = {node: _input_node(node, data) for node, data in zip(result.stand_ins, self.inputs, strict=True)}
        for node in result.node.toposort():
            if node.op is Ops.LEAF:
                token, value = tokens.get(node.arg), built[node.src[0]]
                built[node] = value if token is None else token.attach(value)
            elif node not in built:
                built[node] = node.replace(src=[built[source] for source in node.src])
        return built[result.node]


def buffer_node(buffer: Buffer) -> UOp:
    return UOp(Ops.BUFFER, buffer.dtype, (), buffer)


def _input_node(stand_in: UOp, data: Any) -> UOp:
    if not isinstance(data, Buffer):
        array = np.frombuffer(data, stand_in.dtype.storage).reshape(stand_in.arg.shape)
        data = Buffer.from_numpy(array, stand_in.dtype)
    return buffer_node(data)


def with_recipes_followed(root: UOp) -> UOp:
    """`root`, with each result of a jitted call that gradients reach replaced by the graph that computes it."""
    built: dict[UOp, UOp] = {}
    graphs: dict[UOp, UOp] = {}
    path = [root]
    while path:
        node = path[-1]
        if node.op is Ops.LEAF and isinstance(node.arg, Recipe) and node not in graphs:
            graphs[node] = node.arg.graph()
        sources: Sequence[UOp] = (graphs[node],) if node in graphs else node.src
        if waiting := [source for source in sources if source.tracked and source not in built]:
            path += waiting
            continue
        path.pop()
        sources = [built.get(source, source) for source in sources]
        built[node] = sources[0] if node in graphs else node.replace(src=sources)
    return built[root]
