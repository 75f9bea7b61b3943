"""Sequences and optionals, which exist only while a graph is translated: as lists of nodes, and as None."""

from __future__ import annotations

from jitgrad import ops
from jitgrad.ir import UOp, dtypes
from jitgrad.onnx.extents import fixed
from jitgrad.onnx.operators.common import axis_of, joined
from jitgrad.onnx.operators.shapes import pieces
from jitgrad.onnx.records import Operator, Value
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes


def _place(step: Step, items: list[UOp], position: UOp | None, last: int) -> int:
    (place,) = (last,) if position is None else map(fixed, step.indices(position))
    if not -len(items) <= place <= last:
        raise IndexError(f"the position {place} is out of range for a sequence of {len(items)}")
    return place + len(items) if place < 0 else place


def _insert(step: Step, items: list[UOp], x: UOp, position: UOp | None = None) -> list[UOp]:
    place = _place(step, items, position, len(items))
    return [*items[:place], x, *items[place:]]


def _erase(step: Step, items: list[UOp], position: UOp | None = None) -> list[UOp]:
    place = _place(step, items, position, len(items) - 1)
    return items[:place] + items[place + 1 :]


def _split(step: Step, x: UOp, split: UOp | None = None, axis: int = 0, keepdims: int = 1) -> list[UOp]:
    along = axis_of(x, axis)
    if split is not None and split.shape:
        return pieces(x, along, step.indices(split))
    (size,) = (1,) if split is None else step.indices(split)
    whole, rest = fixed(x.shape[along] // size), x.shape[along] % size
    parts = pieces(x, along, [size] * whole + [rest] * bool(fixed(rest)))
    return parts if keepdims or split is not None else [nodes.drop_axes(part, (along,)) for part in parts]


def _concatenate(step: Step, items: list[UOp], axis: int, new_axis: int = 0) -> UOp:
    if not items:
        raise ValueError("the sequence is empty")
    return joined([ops.expand_dims(each, axis) for each in items] if new_axis else items, axis)


def _element(step: Step, optional: Value) -> Value:
    if optional is None:
        raise ValueError("the optional has no element")
    return optional


OPERATORS: dict[str, Operator] = {
    "ConcatFromSequence": _concatenate,
    "Optional": lambda step, x=None, type=None: x,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda step, x=None: UOp.const(dtypes.bool, x is not None),
    "SequenceAt": lambda step, items, position: items[_place(step, items, position, len(items) - 1)],
    "SequenceConstruct": lambda step, *items: list(items),
    "SequenceEmpty": lambda step, dtype=None: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda step, items: UOp.const(dtypes.int64, len(items)),
    "SplitToSequence": _split,
}
