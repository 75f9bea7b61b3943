"""Takes the nodes that an operation has built. Gives a template, which builds them again on other operands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.affine import size, upper
from jitgrad.ir.payloads import Span
from jitgrad.ir.uop import Origin

Scalar: TypeAlias = "UOp | int | str"
"""What a template leaves open. A node stands for one use of a constant, and an integer for the start of a slice.
A name in place of that integer makes it a run-time size."""
Origins: TypeAlias = Origin | list[Origin | None] | None
"""The user's line that a whole template stands for, or one for each line of the template."""

_SLICES = (Ops.SHRINK, Ops.PAD)
_VIEWS = (Ops.SHRINK, Ops.RESHAPE, Ops.PERMUTE, Ops.FLIP, Ops.BITCAST, Ops.DETACH)


class _Line(NamedTuple):
    op: Ops
    dtype: DType
    arg: Any
    sources: tuple[int, ...]
    """Values are numbered through the operands and then the lines."""


class Template:
    """Its result is the last line, or without lines the operand. Templates compare by identity."""

    __slots__ = ("arity", "lines", "only_views", "scalar_count")

    def __init__(self, arity: int, lines: tuple[_Line, ...] = ()) -> None:
        self.arity, self.lines = arity, lines
        self.only_views = arity == 1 and all(line.op in _VIEWS for line in lines)
        self.scalar_count = sum(len(line.arg) if line.op in _SLICES else line.op is Ops.CONST for line in lines)

    def build(self, operands: list[UOp], scalars: Iterator[Any], origin: Origins, detaching: bool) -> UOp:
        """`detaching` keeps the DETACH nodes, which matter to gradients alone."""
        values = list(operands)
        origins = origin if isinstance(origin, list) else [origin] * len(self.lines)
        for (op, dtype, arg, sources), own in zip(self.lines, origins, strict=True):
            src = [values[number] for number in sources]
            if op is Ops.CONST or (op is Ops.DETACH and not detaching):
                values.append(src[0] if src else next(scalars))
                continue
            node = UOp(op, dtype, src, _spans(op, arg, src[0], scalars) if op in _SLICES else arg)
            if own is not None and src:  # an equal node of another function may be alive, with that one's line
                node.origin = own
            values.append(node)
        return values[-1]


class _Pick(Template):
    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        super().__init__(1)
        self.number = number

    def build(self, operands: list[UOp], scalars: Iterator[Any], origin: Origins, detaching: bool) -> UOp:
        return operands[0].src[self.number]


pick = cache(_Pick)
"""The template that takes one source of a SINK."""

IDENTITY = Template(1)
MARK = Template(1)
"""The identity, at a point that gradients are taken with respect to."""
MOVE = Template(1)
"""The identity, from one device to another."""
STAND_IN = Template(0)
"""A value that exists only when a traced function runs."""

_interned = lru_cache(maxsize=4096)(Template)


def template_of(root: UOp, operands: Mapping[UOp, int]) -> tuple[Template, tuple[Scalar, ...], list[int], Origins]:
    """The template of a graph over numbered nodes, its scalars, the numbers of the nodes that it takes, its origins.

    Graphs that differ only in their operands and scalars get one template.
    """
    order = root.toposort(lambda node: node not in operands)
    used = sorted({operands[node] for node in order if node in operands})
    places = {number: place for place, number in enumerate(used)}
    values = {node: places[operands[node]] for node in order if node in operands}
    lines: list[_Line] = []
    scalars: list[Scalar] = []
    origins: list[Origin | None] = []

    def add(node: UOp, arg: Any, sources: Sequence[int], own: Sequence[Scalar]) -> int:
        lines.append(_Line(node.op, node.dtype, arg, tuple(sources)))
        scalars.extend(own)
        origins.append(node.origin)
        return len(used) + len(lines) - 1

    for node in order:
        if node in values or (node.op is Ops.CONST and node is not root):
            continue
        sources = [values[each] if each in values else add(each, None, (), [each]) for each in node.src]
        if node.op is Ops.LEAF:
            values[node] = sources[0]
        elif node.op in _SLICES:
            steps = tuple((span.step, span.extent) for span in node.arg)
            values[node] = add(node, steps, sources, [span.start for span in node.arg])
        else:
            values[node] = add(node, None, (), [node]) if node.op is Ops.CONST else add(node, node.arg, sources, ())
    return _interned(len(used), tuple(lines)) if lines else IDENTITY, tuple(scalars), used, origins


def _spans(op: Ops, steps: Sequence[tuple[int, int]], source: UOp, starts: Iterator[Any]) -> tuple[Span, ...]:
    spans = []
    for (step, extent), other in zip(steps, source.shape, strict=True):
        if isinstance(start := next(starts), str):
            count, room = (extent, other) if op is Ops.SHRINK else (other, extent)
            start = size(start, 0, upper(room - (step * (count - 1) + 1 if count else 0)))
        spans.append(Span(start, step, extent))
    return tuple(spans)
