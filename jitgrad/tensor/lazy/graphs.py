"""Takes terms. Gives the structure of the graph under them, apart from its buffers and scalars, and its nodes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.payloads import Param
from jitgrad.runtime.storage import Storage
from jitgrad.tensor.lazy.placement import CPU, GPU, is_away, running_device
from jitgrad.tensor.lazy.templates import MARK, STAND_IN, Scalar, Template
from jitgrad.tensor.lazy.terms import Kind, Term
from jitgrad.tensor.lazy.writing import BeingWritten, wait_for_writers

Structure: TypeAlias = tuple[Any, ...]
"""The number of roots. Then each term's kind and, unless it is an input, its template and its operands' places."""


def _half(dtype: DType) -> Callable[[Any], object]:
    return lambda value: ctypes.c_float(dtype.convert(value))


CARRIERS: dict[DType, tuple[DType, Any]] = {
    **{dtype: (dtype, getattr(ctypes, f"c_{dtype.name}")) for dtype in (dtypes.bool, *dtypes.INTEGERS)},
    **{dtype: (dtypes.float32, _half(dtype)) for dtype in dtypes.HALVES},
    dtypes.float32: (dtypes.float32, ctypes.c_float),
    dtypes.float64: (dtypes.float64, ctypes.c_double),
}
"""For each dtype, the one in which its scalars reach a compiled function, and what puts one in memory."""


class Graph:
    """One walk from the roots down to the inputs, which are the terms with buffers unless `is_input` says otherwise.

    A term's place is its number in `terms`, where the roots come first. Graphs of equal `structure` differ only in
    their inputs' `buffers` and in their `scalars`.
    """

    __slots__ = ("_edges", "buffers", "places", "scalars", "structure", "terms")

    def __init__(self, roots: Iterable[Term], is_input: Callable[[Term], bool] | None = None) -> None:
        places: dict[Term, int] = {}
        terms: list[Term] = []
        for term in roots:
            if term not in places:
                places[term] = len(terms)
                terms.append(term)
        structure: list[Any] = [len(terms)]
        buffers: list[Any] = []
        scalars: list[Scalar] = []
        edges = []  # kept, so that reference counts hold even if another thread computes a term and drops its operands
        for term in terms:
            structure.append(term.kind)
            buffer, step, operands = term.buffer, term.step, term.operands
            if buffer is not None if is_input is None else is_input(term):
                buffers.append(buffer)
                continue
            structure.append(step.template)
            scalars += step.scalars
            edges.append(operands)
            for operand in operands:
                if operand in places:
                    structure.append(places[operand])
                else:
                    places[operand] = place = len(terms)
                    structure.append(place)
                    terms.append(operand)
        self.terms, self.places, self._edges = terms, places, edges
        self.structure: Structure = tuple(structure)
        self.buffers: list[Storage] = buffers
        self.scalars = scalars

    @property
    def layout(self) -> Layout:
        return _layout_of(self.structure)

    def nodes(
        self, inputs: Mapping[int, UOp], scalars: Sequence[Scalar] | None = None, tracking: bool = False
    ) -> list[UOp]:
        """The node at each place, given those of the inputs. With `tracking` they can be differentiated."""
        layout, nodes = self.layout, dict(inputs)
        scalars = self.scalars if scalars is None else scalars
        for place in layout.order:
            kind, template, step = layout.kinds[place], layout.templates[place], self.terms[place].step
            if template is not None and place not in inputs:
                operands, first = [nodes[each] for each in layout.operands[place]], layout.first_scalars[place]
                if len(operands) < template.arity:
                    raise BeingWritten
                own = iter(scalars[first : first + template.scalar_count])
                nodes[place] = template.build(operands, own, step.origin, tracking)
            if tracking:
                node = nodes[place]
                if node.tracked and not kind.derived and node.op is not Ops.SINK:  # whose parts are detached each
                    node = UOp(Ops.DETACH, node.dtype, (node,))
                is_point = kind.tracked and (template is MARK or place in inputs)
                nodes[place] = UOp(Ops.LEAF, node.dtype, (node,), step) if is_point else node
        return [nodes[place] for place in range(len(self.terms))]

    def params(self) -> dict[int, UOp]:
        """A PARAM for the place of each input and stand-in."""
        layout = self.layout
        return {place: param(number, layout.kinds[place]) for number, place in enumerate(layout.inputs)}

    def close(self, varying: Sequence[int]) -> tuple[tuple[UOp, ...], list[UOp]]:
        """The parameters of a function, which are the inputs and then the `varying` constants, and each node in it."""
        inputs, scalars = self.params(), list(self.scalars)
        params = list(inputs.values())
        for number in varying:
            if isinstance(scalar := scalars[number], UOp):
                params.append(UOp(Ops.PARAM, CARRIERS[scalar.dtype][0], (), Param(len(params), ())))
                scalars[number] = params[-1].cast(scalar.dtype)
            elif isinstance(scalar, int):
                scalars[number] = f"start{number}"
        nodes = self.nodes(inputs, scalars)
        return tuple(params), nodes if self.layout.device == CPU else self._apart(nodes, inputs)

    def _apart(self, nodes: list[UOp], inputs: Mapping[int, UOp]) -> list[UOp]:
        """Equal nodes share a buffer, so a value that is on both devices gets a conversion that changes nothing."""
        kinds = self.layout.kinds
        hosted = {node for place, node in inputs.items() if is_away(kinds[place], GPU)}
        for place, (node, kind) in enumerate(zip(nodes, kinds, strict=True)):
            if node.dtype is not dtypes.void and is_away(kind, GPU) != (node in hosted):
                nodes[place] = UOp(Ops.CAST if node in hosted else Ops.BITCAST, node.dtype, (node,))
        return nodes

    def bindings(self, varying: Sequence[int]) -> tuple[list[object], dict[str, int]]:
        """The last arguments and the sizes that `close(varying)` leaves open."""
        arguments: list[object] = []
        sizes: dict[str, Any] = {}
        for number in varying:
            if isinstance(scalar := self.scalars[number], UOp):
                arguments.append(CARRIERS[scalar.dtype][1](scalar.arg))
            elif isinstance(scalar, int):
                sizes[f"start{number}"] = scalar
        return arguments, sizes


class Layout:
    """A structure, read back into a list for each of its parts, by place."""

    def __init__(self, structure: Structure) -> None:
        self.roots: int = structure[0]
        self.kinds: list[Kind] = []
        self.templates: list[Template | None] = []
        self.operands: list[list[int]] = []
        self.first_scalars: list[int] = []
        scalars = 0
        for item in structure[1:]:
            if isinstance(item, int):
                self.operands[-1].append(item)
            elif isinstance(item, Template):
                self.templates[-1] = item
                scalars += item.scalar_count
            else:
                self.kinds.append(item)
                self.templates.append(None)
                self.operands.append([])
                self.first_scalars.append(scalars)
        self.inputs = [place for place, template in enumerate(self.templates) if template in (None, STAND_IN)]
        self.device = running_device(self.kinds)
        self.readers = [0] * len(self.kinds)
        """How often each term is an operand."""
        for operands in self.operands:
            for place in operands:
                self.readers[place] += 1
        unread = list(self.readers)
        self.order = [place for place in range(self.roots) if not unread[place]]
        """The places, with operands before their readers."""
        for reader in self.order:
            for place in self.operands[reader]:
                unread[place] -= 1
                if not unread[place]:
                    self.order.append(place)
        self.order.reverse()


_layout_of = lru_cache(maxsize=64)(Layout)


class Variation:
    """Which scalars of one structure have been seen to change."""

    __slots__ = ("last", "varying")

    def __init__(self) -> None:
        self.last: list[Scalar] | None = None
        self.varying: tuple[int, ...] = ()

    def observe(self, scalars: list[Scalar]) -> tuple[int, ...]:
        last = self.last
        if scalars != last:
            if last is not None:
                changed = {number for number, scalar in enumerate(scalars) if scalar != last[number]}
                if not changed.issubset(self.varying):
                    self.varying = tuple(sorted(changed.union(self.varying)))
            self.last = scalars
        return self.varying


@lru_cache(maxsize=256)  # keeps the nodes alive, and finding a node is quicker than making it
def param(number: int, kind: Kind) -> UOp:
    return UOp(Ops.PARAM, kind.dtype, (), Param(number, kind.shape))


def node_of(term: Term) -> UOp:
    """A term as nodes over BUFFERs, with its history. The `arg` of a stand-in's BUFFER is that term."""
    while True:
        graph = Graph([term], lambda each: each.buffer is not None and not each.kind.derived)
        layout, buffers = graph.layout, iter(graph.buffers)
        data = {place: graph.terms[place] if layout.templates[place] else next(buffers) for place in layout.inputs}
        if None not in graph.buffers:
            inputs = {place: UOp(Ops.BUFFER, layout.kinds[place].dtype, (), each) for place, each in data.items()}
            with suppress(BeingWritten):
                return graph.nodes(inputs, tracking=True)[0]
        wait_for_writers()
