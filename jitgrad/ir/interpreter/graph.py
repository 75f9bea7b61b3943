"""The graph level: given roots and the arrays of their inputs, the arrays of the roots."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitgrad.ir.interpreter.arrays import Computed, Sizes, compute, concrete
from jitgrad.ir.interpreter.numbers import Array, from_storage, rounded
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Call, Function
from jitgrad.ir.uop import UOp

Walk = Generator[Computed, None, list[Array]]

_MOST_PRODUCTS = 1 << 22  # that are held at once: 48 MB, with their copy in float64


@np.errstate(all="ignore")
def evaluate(roots: Sequence[UOp], inputs: Mapping[UOp, ArrayLike] = {}, sizes: Mapping[str, int] = {}) -> list[Array]:
    """Fresh arrays, with bfloat16 as float32. `inputs` gives every BUFFER and PARAM, and may stand in for any node."""
    values = {node: _input(node, array, sizes) for node, array in inputs.items()}
    deque(_Graph(sizes, watched=False).walk(roots, values), 0)
    return [np.array(values[root], order="C") for root in roots]


def step_graph(roots: Sequence[UOp], values: dict[UOp, Any], sizes: Sizes) -> Walk:
    """Add to `values`, which has the inputs, one node at a time. A composite is one step, but a call is entered."""
    return _Graph(sizes, watched=True).walk(roots, values)


def _input(node: UOp, given: ArrayLike, sizes: Sizes) -> Array:
    array = from_storage(np.asarray(given), node.dtype)
    if array.shape != (shape := concrete(node.shape, sizes)):
        raise ValueError(f"evaluate: a {node.op.name} of shape {shape} was given an array of shape {array.shape}")
    return array


class _Graph:
    def __init__(self, sizes: Sizes, watched: bool) -> None:
        self.sizes, self.watched = sizes, watched
        self.decompositions: dict[UOp, UOp] = {}

    def walk(self, roots: Sequence[UOp], values: dict[UOp, Any]) -> Walk:
        pending = list(reversed(roots))
        while pending:
            node = pending[-1]
            if node in values:
                pending.pop()
                continue
            sources = self._sources(node, values)
            missing = [source for source in sources if source not in values]
            if node.op is Ops.CHECK and node.src[1] in values and not values[node.src[1]].all():
                raise IndexError(node.arg)  # `ok` is the last source, so the first computed: no bad index is used
            if missing:
                pending += missing[-1:] if node.op is Ops.CHECK else reversed(missing)
                continue
            operands = [values[source] for source in sources]
            is_loop = node.op is Ops.WHILE
            values[node] = (yield from self._final_state(node, operands)) if is_loop else self._value(node, operands)
            yield Computed(node, operands, values[node])
        return [values[root] for root in roots]

    def _sources(self, node: UOp, values: Mapping[UOp, Any]) -> tuple[UOp, ...]:
        if node.op is Ops.COMPOSITE:
            if node not in self.decompositions:
                self.decompositions[node] = node.arg.decompose(*node.src)
            return node.src if self._is_one_step(node) else (self.decompositions[node],)
        if node.op is Ops.REDUCE and not self.watched and (products := node.src[0]).op is Ops.MUL:
            shape = concrete(products.shape, self.sizes)
            if products not in values and math.prod(shape) > _MOST_PRODUCTS:
                return products.src
        return node.src

    def _is_one_step(self, composite: UOp) -> bool:
        return self.watched and not isinstance(composite.arg, Call)

    def _value(self, node: UOp, operands: list[Any]) -> Any:
        if node.op in (Ops.BUFFER, Ops.PARAM):
            raise ValueError(f"evaluate: no array was given for {node!r}")
        if node.op is Ops.COMPOSITE and self._is_one_step(node):
            return evaluate([self.decompositions[node]], dict(zip(node.src, operands, strict=True)), self.sizes)[0]
        if node.op in (Ops.COMPOSITE, Ops.CHECK, Ops.STORED, Ops.LEAF, Ops.DETACH):
            return operands[0]
        if node.op is Ops.COLLECTIVE:
            raise ValueError("evaluate: a collective needs the other ranks")
        if node.op in (Ops.SINK, Ops.KERNEL):
            return operands if node.op is Ops.SINK else node.arg.interpret(operands)
        if node.op is Ops.REDUCE and len(operands) == 2:
            return self._reduce_products(node, np.broadcast_arrays(*operands))
        return operands[0][node.arg] if node.op is Ops.RESULT else compute(node, operands, self.sizes)

    def _reduce_products(self, node: UOp, factors: Sequence[Array]) -> Array:
        """A part of the result at a time, since a layer's products would take gigabytes."""
        result = rounded(np.zeros(concrete(node.shape, self.sizes)), node.dtype)
        parts = [(result, *factors)]
        while parts:
            part, *pair = parts.pop()
            if part.size > 1 and pair[0].size > _MOST_PRODUCTS:
                longest = int(np.argmax(part.shape))
                parts += zip(*(np.array_split(each, 2, longest) for each in (part, *pair)), strict=True)
            else:
                part[...] = compute(node, [compute(node.src[0], pair, self.sizes)], self.sizes)
        return result

    def _final_state(self, node: UOp, operands: list[Array]) -> Walk:
        count = len(node.arg.body.results)
        state, captured = operands[:count], operands[count:]

        def call(function: Function) -> Walk:
            return self.walk(function.results, dict(zip(function.params, state + captured, strict=True)))

        while (yield from call(node.arg.condition))[0].item():
            state = yield from call(node.arg.body)
        return state
