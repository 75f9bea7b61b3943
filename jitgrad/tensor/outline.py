"""Takes the roots of a graph. Gives its structure apart from its buffers and scalars, and closes it into a Function."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import size, upper
from jitgrad.ir.payloads import Function, Param, Span

_BUFFER, _CONST, _LEAF, _SHRINK, _PAD = Ops.BUFFER, Ops.CONST, Ops.LEAF, Ops.SHRINK, Ops.PAD
MARKERS = (Ops.LEAF, Ops.DETACH)
"""Operations that matter to gradients alone."""


def _half(dtype: DType) -> Callable[[Any], object]:
    return lambda value: ctypes.c_float(dtype.convert(value))


CARRIERS: dict[DType, tuple[DType, Callable[[Any], object]]] = {
    **{dtype: (dtype, getattr(ctypes, f"c_{dtype.name}")) for dtype in (dtypes.bool, *dtypes.INTEGERS)},
    **{dtype: (dtypes.float32, _half(dtype)) for dtype in dtypes.HALVES},
    dtypes.float32: (dtypes.float32, ctypes.c_float),
    dtypes.float64: (dtypes.float64, ctypes.c_double),
}
"""For each dtype, the one in which its scalars reach a compiled function, and what puts one in memory."""


class Outline:
    """One walk from the roots down to the buffers and the nodes that are already computed.

    Graphs of equal `structure` differ only in their `buffers` and `scalars`. The scalars are each use of a constant,
    and the start of each slice.
    """

    __slots__ = ("buffers", "inputs", "nodes", "places", "roots", "scalars", "structure")

    def __init__(self, roots: Iterable[UOp]) -> None:
        places: dict[UOp, int] = {}
        for node in roots:
            places.setdefault(node, len(places))
        nodes = list(places)
        structure: list[Any] = [len(nodes)]
        inputs: list[int] = []
        buffers: list[Any] = []
        scalars: list[Any] = []
        for node in nodes:
            op, arg, value = node.op, node.arg, node.value
            if op is _BUFFER or value is not None:
                inputs.append(places[node])
                buffers.append(value or arg)
                structure += (_BUFFER, node.dtype, node.shape, value is None)
                continue
            if op is _SHRINK or op is _PAD:
                scalars += [span.start for span in arg]
                arg = tuple([(span.step, span.extent) for span in arg])
            elif op is _LEAF or op is _CONST:
                arg = None if op is _LEAF else node
            structure += (op, node.dtype, arg)
            for source in node.src:
                if source.op is _CONST:
                    scalars.append(source)
                    structure.append(source.dtype)
                    continue
                if (place := places.get(source)) is None:
                    place = places[source] = len(nodes)
                    nodes.append(source)
                structure.append(place)
        self.roots: int = structure[0]
        self.nodes, self.places, self.structure = nodes, places, tuple(structure)
        self.inputs, self.buffers, self.scalars = inputs, buffers, scalars

    def sources(self) -> dict[int, list[int]]:
        """The places of each node's sources, constants left out. Sources come before their readers."""
        inputs = set(self.inputs)
        order = sorted(range(len(self.nodes)), key=lambda place: self.nodes[place].serial)
        return {
            place: [self.places[each] for each in self.nodes[place].src if each.op is not _CONST]
            if place not in inputs
            else []
            for place in order
        }

    def may_be_interrupted(self) -> bool:
        """Whether Ctrl-C can end a call midway, which would lose a value that was being written over."""
        return any(node.op is Ops.WHILE for node in self.nodes)

    def close(self, results: Sequence[int], varying: Sequence[int]) -> Function:
        """The function that gives the nodes at `results`. It takes the buffers, then the `varying` constants."""
        params = [_param(number, self.nodes[place]) for number, place in enumerate(self.inputs)]
        built = dict(zip(self.inputs, params, strict=True))
        scalars = list(self.scalars)
        for number in varying:
            if isinstance(scalar := scalars[number], UOp):
                params.append(UOp(Ops.PARAM, CARRIERS[scalar.dtype][0], (), Param(len(params), ())))
                scalars[number] = params[-1].cast(scalar.dtype)
            else:
                scalars[number] = _start_name(number)
        supply = iter(scalars)
        drafts: dict[int, tuple[Any, list[UOp | None]]] = {}
        for place, node in enumerate(self.nodes):
            if place not in built:
                sliced = node.op in (_SHRINK, _PAD)
                arg = _with_starts(node, [next(supply) for _ in node.arg]) if sliced else node.arg
                drafts[place] = arg, [next(supply) if each.op is _CONST else None for each in node.src]
        for place in sorted(drafts, key=lambda place: self.nodes[place].serial):
            node, (arg, constants) = self.nodes[place], drafts[place]
            src = [constant or built[self.places[each]] for constant, each in zip(constants, node.src, strict=True)]
            built[place] = src[0] if node.op in MARKERS else node.replace(src=src, arg=arg)
        return Function(tuple(params), tuple(built[place] for place in results))

    def bindings(self, varying: Sequence[int]) -> tuple[list[object], dict[str, int]]:
        """The last arguments and the sizes that `close(..., varying)` leaves open."""
        arguments, sizes = [], {}
        for number in varying:
            if isinstance(scalar := self.scalars[number], UOp):
                arguments.append(CARRIERS[scalar.dtype][1](scalar.arg))
            else:
                sizes[_start_name(number)] = scalar
        return arguments, sizes


class Variation:
    """Which scalars of one structure have been seen to change."""

    __slots__ = ("last", "varying")

    def __init__(self) -> None:
        self.last: list[Any] | None = None
        self.varying: tuple[int, ...] = ()

    def observe(self, scalars: list[Any]) -> tuple[int, ...]:
        last = self.last
        if scalars != last:
            if last is not None:
                changed = {number for number, scalar in enumerate(scalars) if scalar != last[number]}
                if not changed.issubset(self.varying):
                    self.varying = tuple(sorted(changed.union(self.varying)))
            self.last = scalars
        return self.varying


def unmarked(node: UOp) -> UOp:
    while node.op in MARKERS:
        node = node.src[0]
    return node


def _param(number: int, like: UOp) -> UOp:
    return UOp(Ops.PARAM, like.dtype, (), Param(number, like.shape))


def _start_name(number: int) -> str:
    return f"start{number}"


def _with_starts(node: UOp, starts: Sequence[int | str]) -> tuple[Span, ...]:
    """The spans of a SHRINK or PAD, where a start that is a name becomes a run-time size."""
    short, long = (node, node.src[0]) if node.op is _SHRINK else (node.src[0], node)
    spans = []
    for span, start, count, room in zip(node.arg, starts, short.shape, long.shape, strict=True):
        last = room - (span.step * (count - 1) + 1 if count else 0)
        spans.append(replace(span, start=size(start, 0, upper(last))) if isinstance(start, str) else span)
    return tuple(spans)
