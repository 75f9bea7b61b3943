"""What operators of several topics share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from jitgrad import ops
from jitgrad.ir import UOp
from jitgrad.ir.shapes import with_extent
from jitgrad.onnx.extents import aligned, common_shape, fitted
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axis

_Choice = TypeVar("_Choice")


def chosen(what: str, name: str, choices: Mapping[str, _Choice]) -> _Choice:
    if name not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}, not {name!r}")
    return choices[name]


def axis_of(x: UOp, axis: int) -> int:
    return as_axis("axis", axis, len(x.shape))


def scalar(x: UOp) -> UOp:
    """A tensor of one element, without axes."""
    return ops.reshape(x, ())


def add(a: UOp, b: UOp) -> UOp:
    return ops.add(*aligned(a, b))


def multiply(a: UOp, b: UOp) -> UOp:
    return ops.multiply(*aligned(a, b))


def matmul(a: UOp, b: UOp) -> UOp:
    if len(a.shape) > 1 and len(b.shape) > 1:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        a, b = fitted(a, batch + a.shape[-2:]), fitted(b, (*batch, a.shape[-1], b.shape[-1]))
    return ops.matmul(a, b)


def joined(pieces: Sequence[UOp], axis: int) -> UOp:
    """Exporters also join an empty vector to tensors of any shape."""
    pieces = [piece for piece in pieces if piece.shape != (0,)] or pieces
    along, shape = axis_of(pieces[0], axis), pieces[0].shape
    if all(len(piece.shape) == len(shape) for piece in pieces):
        pieces = [fitted(piece, with_extent(shape, along, piece.shape[along])) for piece in pieces]
    return ops.concat(pieces, along)


def item(x: UOp, place: int, axis: int = 0) -> UOp:
    """One slice of `x`, without that axis."""
    return ops.getitem(x, (*[slice(None)] * axis_of(x, axis), place))


def without_axis(x: UOp, axis: int) -> UOp:
    return nodes.drop_axes(x, (axis_of(x, axis),))
