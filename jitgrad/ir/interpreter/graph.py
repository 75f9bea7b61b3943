"""The graph level: given roots and the arrays of their inputs, the arrays of the roots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitgrad.ir.interpreter.arrays import Sizes, compute, concrete
from jitgrad.ir.interpreter.numbers import Array, from_storage
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Function, WhileLoop
from jitgrad.ir.uop import UOp


@np.errstate(all="ignore")
def evaluate(roots: Sequence[UOp], inputs: Mapping[UOp, ArrayLike] = {}, sizes: Mapping[str, int] = {}) -> list[Array]:
    """Fresh arrays, with bfloat16 as float32. `inputs` gives every BUFFER and PARAM, and may stand in for any node."""
    values: dict[UOp, Any] = {node: _input(node, array, sizes) for node, array in inputs.items()}
    decompositions: dict[UOp, UOp] = {}
    pending = list(reversed(roots))
    while pending:
        node = pending[-1]
        if node in values:
            pending.pop()
            continue
        if node.op is Ops.COMPOSITE and node not in decompositions:
            decompositions[node] = node.arg.decompose(*node.src)
        sources = (decompositions[node],) if node in decompositions else node.src
        missing = [source for source in sources if source not in values]
        if node.op is Ops.CHECK and node.src[1] in values and not values[node.src[1]].all():
            raise IndexError(node.arg)  # `ok` is the last source and so the first computed: a bad index is never used
        if missing:
            pending += missing[-1:] if node.op is Ops.CHECK else reversed(missing)
        else:
            values[node] = _value(node, [values[source] for source in sources], sizes)
    return [np.array(values[root], order="C") for root in roots]


def _input(node: UOp, given: ArrayLike, sizes: Sizes) -> Array:
    array = from_storage(np.asarray(given), node.dtype)
    if array.shape != (shape := concrete(node.shape, sizes)):
        raise ValueError(f"evaluate: a {node.op.name} of shape {shape} was given an array of shape {array.shape}")
    return array


def _value(node: UOp, operands: list[Any], sizes: Sizes) -> Any:
    if node.op in (Ops.BUFFER, Ops.PARAM):
        raise ValueError(f"evaluate: no array was given for {node!r}")
    if node.op in (Ops.COMPOSITE, Ops.CHECK, Ops.STORED, Ops.LEAF, Ops.DETACH):
        return operands[0]
    if node.op is Ops.SINK:
        return operands
    if node.op is Ops.WHILE:
        return _final_state(node.arg, operands, sizes)
    return operands[0][node.arg] if node.op is Ops.RESULT else compute(node, operands, sizes)


def _final_state(loop: WhileLoop, operands: list[Array], sizes: Sizes) -> list[Array]:
    count = len(loop.body.results)
    state, captured = operands[:count], operands[count:]

    def call(function: Function) -> list[Array]:
        return evaluate(function.results, dict(zip(function.params, state + captured, strict=True)), sizes)

    while call(loop.condition)[0].item():
        state = call(loop.body)
    return state
