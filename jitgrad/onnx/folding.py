"""Takes a node. Gives its value if that follows from constants and shapes alone: an array, which may hold extents."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from jitgrad.ir import DType, Ops, UOp, affine, dtypes
from jitgrad.ir.affine import Affine
from jitgrad.ir.interpreter.arrays import compute
from jitgrad.ir.interpreter.graph import evaluate
from jitgrad.ir.interpreter.numbers import Array, rounded
from jitgrad.ir.shapes import element_count
from jitgrad.onnx import extents

FEW_ELEMENTS = 64
"""The most that are folded. Shapes, pads and axes have two for each axis at most; longer arrays are data."""

INPUTS = (Ops.PARAM, Ops.LEAF, Ops.BUFFER)
_MOVES = (Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND, Ops.SHRINK, Ops.PAD, Ops.FLIP, Ops.CONCAT)
_ON_EXTENTS: dict[Ops, Callable[..., Any]] = {
    **dict.fromkeys((Ops.CAST, Ops.FLOOR, Ops.CEIL, Ops.TRUNC, Ops.ROUND), lambda a: a),
    Ops.NEG: operator.neg,
    Ops.ABS: lambda a: extents.maximum(a, -a),
    Ops.ADD: operator.add,
    Ops.SUB: operator.sub,
    Ops.MUL: operator.mul,
    Ops.DIV: lambda a, b: a // b if extents.at_most(1, b) and a % b == 0 else None,
    Ops.FLOORDIV: lambda a, b: a // b if extents.at_most(1, b) else None,
    Ops.MOD: lambda a, b: a % b if extents.at_most(1, b) else None,
    Ops.MAX: extents.maximum,
    Ops.MIN: extents.minimum,
    Ops.LT: lambda a, b: extents.at_most(a + 1, b),
    Ops.LE: extents.at_most,
    Ops.EQ: extents.same,
    Ops.NE: lambda a, b: not extents.same(a, b),
    Ops.WHERE: lambda condition, a, b: a if condition else b,
}
"""Each takes whole numbers, of any dtype, and gives one or None."""


class Known(dict[UOp, Array | None]):
    """The values found so far, with None for a node that has none before the model runs."""

    def __missing__(self, root: UOp) -> Array | None:
        for node in root.toposort(lambda node: node not in self):
            if node not in self:
                self[node] = self._fold(node)
        return self[root]

    def _fold(self, node: UOp) -> Array | None:
        if node.op is Ops.SIZE:
            return np.array(affine.index_of(node), object)
        sources: list[Any] = [self[source] for source in node.src]
        if node.op in INPUTS or node.dtype is dtypes.void or any(source is None for source in sources):
            return None
        if Affine in map(type, node.shape) or affine.upper(element_count(node.shape)) > FEW_ELEMENTS:
            return None
        if all(source.dtype != object for source in sources):
            return evaluate([node], dict(zip(node.src, sources, strict=True)))[0]
        values = _on_extents(node, sources)
        return None if values is None or None in values.flat else as_values(values, node.dtype)


def as_values(items: Any, dtype: DType) -> Array:
    """An array of objects if some item is a run-time extent, and else one of the dtype."""
    array = np.asarray(items, object)
    if any(isinstance(item, Affine) for item in array.flat):
        return array
    return rounded(np.array(array.tolist()).reshape(array.shape), dtype)


def _on_extents(node: UOp, sources: list[Array]) -> Array | None:
    if node.op is Ops.GATHER and all(index.dtype != object for index in sources[1:]):
        return compute(node, sources, {})
    if node.op in _MOVES:
        return compute(node, [source.astype(object) for source in sources], {})
    if node.op is Ops.REDUCE and node.arg.op in _ON_EXTENTS and len(sources[0].shape) == 1:
        return np.array([reduce(_whole(_ON_EXTENTS[node.arg.op]), sources[0])], object)
    if node.op not in _ON_EXTENTS or (node.op is Ops.CAST and node.dtype.bits < 32):
        return None
    return np.asarray(np.frompyfunc(_whole(_ON_EXTENTS[node.op]), len(sources), 1)(*sources), object)


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_whole_numbers(*items: Any) -> Any:
        if any(item is None or (isinstance(item, float) and not item.is_integer()) for item in items):
            return None
        return function(*(item if isinstance(item, Affine) else int(item) for item in items))

    return on_whole_numbers
