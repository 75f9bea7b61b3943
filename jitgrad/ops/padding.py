"""Borders around a tensor: of a constant, or continued from the tensor's own edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jitgrad.ir import UOp, affine
from jitgrad.ir.payloads import Index, Span
from jitgrad.ir.shapes import with_extent
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_extent, as_tuple
from jitgrad.ops.promotion import Operand, convert

__all__ = ["pad"]


@dataclass(frozen=True)
class _Continuation:
    """How a border repeats the tensor: mirrored or not, and whether a mirror leaves out the edge itself."""

    mirrored: bool
    skipped: int = 0

    def __call__(self, x: UOp, axis: int, before: Index, after: Index) -> UOp:
        extent = x.shape[axis]
        if any(affine.lower(extent - self.skipped - width) < 0 for width in (before, after)):
            places = nodes.progression(-before, 1, before + extent + after)
            return nodes.take(x, self._source_places(places, nodes.extent_value(extent)), axis)
        head, tail = (before, after) if self.mirrored else (after, before)
        first = nodes.narrow(x, axis, self.skipped, head)
        last = nodes.narrow(x, axis, extent - self.skipped - tail, tail)
        if self.mirrored:
            return nodes.concat([nodes.flip(first, (axis,)), x, nodes.flip(last, (axis,))], axis)
        return nodes.concat([last, x, first], axis)

    def _source_places(self, places: UOp, extent: UOp) -> UOp:
        """Where each place reads from, however many times the border runs through the tensor."""
        if not self.mirrored:
            return places % extent
        period = (extent - self.skipped) * 2
        phase = places % period.maximum(1)
        return phase.minimum(period - (1 - self.skipped) - phase)


def _edge(x: UOp, axis: int, before: Index, after: Index) -> UOp:
    first = nodes.expand(nodes.narrow(x, axis, 0, 1), with_extent(x.shape, axis, before))
    last = nodes.expand(nodes.narrow(x, axis, x.shape[axis] - 1, 1), with_extent(x.shape, axis, after))
    return nodes.concat([first, x, last], axis)


_MODES: dict[str, Callable[[UOp, int, Index, Index], UOp]] = {
    "edge": _edge,
    "reflect": _Continuation(mirrored=True, skipped=1),
    "symmetric": _Continuation(mirrored=True),
    "wrap": _Continuation(mirrored=False),
}


def _pairs(what: str, value: Any, rank: int) -> list[tuple[Any, ...]]:
    """A (before, after) pair for each axis, from one value, one pair, or a pair for each axis."""
    items = as_tuple(value)
    rows = [as_tuple(item) for item in items] if any(hasattr(item, "__len__") for item in items) else [items]
    if (rank and len(rows) not in (1, rank)) or any(len(row) not in (1, 2) for row in rows if rank):
        raise ValueError(f"pad: {what} must be one value, one pair, or a pair for each of {rank} axes, not {value}")
    return [(row[0], row[-1]) for row in (rows * rank)[:rank]]


def _constant(x: UOp, widths: list[tuple[Index, Index]], constant_values: Any) -> UOp:
    pairs = _pairs("constant_values", constant_values, len(x.shape))
    fills = [[convert("pad", value, x.dtype) for value in pair] for pair in pairs]
    distinct = {fill for pair in fills for fill in pair}
    if any(fill.shape for fill in distinct):
        raise ValueError("pad: a constant value must be a scalar")
    if len(distinct) == 1:
        spans = {axis: Span(before, 1, before + x.shape[axis] + after) for axis, (before, after) in enumerate(widths)}
        return nodes.pad(x, spans, distinct.pop())
    for axis, ((before, after), (first, last)) in enumerate(zip(widths, fills, strict=True)):
        x = nodes.pad(x, {axis: Span(before, 1, before + x.shape[axis])}, first)
        x = nodes.pad(x, {axis: Span(0, 1, x.shape[axis] + after)}, last)
    return x


def pad(
    x: UOp,
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    constant_values: Operand | Sequence[Any] = 0,
) -> UOp:
    """`x` with a border, whose width is one number, one (before, after) pair, or a pair for each axis.

    Before `a b c`, "constant" puts `constant_values`, "edge" `a a`, "reflect" `c b`, "symmetric" `b a`, "wrap" `b c`.
    """
    pairs = _pairs("pad_width", pad_width, len(x.shape))
    widths = [(as_extent("pad", "a width", before), as_extent("pad", "a width", after)) for before, after in pairs]
    if mode == "constant":
        return _constant(x, widths, constant_values)
    if mode not in _MODES:
        raise ValueError(f"pad: unknown mode {mode!r}; the modes are constant, {', '.join(_MODES)}")
    for axis, (before, after) in enumerate(widths):
        if (before, after) == (0, 0):
            continue
        if affine.lower(x.shape[axis]) < 1:
            raise ValueError(f"pad: mode {mode!r} cannot extend axis {axis} of shape {x.shape}, which may be empty")
        x = _MODES[mode](x, axis, before, after)
    return x
