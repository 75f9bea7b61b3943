"""What both devices do to turn one block's statements into tile IR: resolve reads, prefetch, and recognise boxes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jitgrad.ir import Ops, UOp, instructions
from jitgrad.ir.affine import (
    TRUE,
    digits_of,
    index_of,
    lower,
    maximum,
    minimum,
    node_of,
    ranges_of,
    rebuild,
    within,
)
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.kernel.statements import (
    Barrier,
    Extents,
    Fence,
    Hold,
    Loop,
    Prefetch,
    Product,
    Reduce,
    Source,
    Statement,
    Store,
    Wait,
    axes_of,
    bindings,
    extents,
    reads_in,
)
from jitgrad.schedule.ranges import dense_strides, offset
from jitgrad.tile.builder import Builder, State


def flat(array: UOp, index: Sequence[Index]) -> Index:
    return offset(index, dense_strides(array.shape))


class Box(NamedTuple):
    """A matrix that is cut straight from an argument. Its rows and its columns run along two `axes`, from `corner`."""

    array: UOp
    axes: tuple[int, int]
    corner: tuple[Index, ...]


class Block(ABC):
    def __init__(
        self, builder: Builder, source: Source, memories: Sequence[UOp], ids: Sequence[Index], target: Target
    ) -> None:
        self.builder, self.source, self.target = builder, source, target
        self.memories = dict(zip(source.arguments, memories, strict=True))
        self.counters = dict(zip(source.ids, map(node_of, ids), strict=True))

    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            getattr(self, type(statement).__name__.lower())(statement)

    @abstractmethod
    def hold(self, statement: Hold) -> None: ...

    @abstractmethod
    def reduce(self, statement: Reduce) -> None: ...

    @abstractmethod
    def product(self, statement: Product) -> None: ...

    @abstractmethod
    def store(self, statement: Store) -> None: ...

    @abstractmethod
    def loop(self, statement: Loop) -> None: ...

    @abstractmethod
    def wait(self, statement: Wait) -> None: ...

    @abstractmethod
    def barrier(self, statement: Barrier) -> None: ...

    @abstractmethod
    def read(self, array: UOp, index: Sequence[Index]) -> UOp:
        """Its elements there, with zeros outside it."""

    @abstractmethod
    def computed(self, value: UOp) -> UOp:
        """The tile of a resolved value that has no ranges."""

    def resolve(
        self, value: UOp, given: Mapping[UOp, UOp] = {}, read: Callable[[UOp, list[Index]], UOp] | None = None
    ) -> UOp:
        """A value with its counters and the `given` nodes put in, and loads for its reads."""
        found = {**self.counters, **given}
        for node in value.toposort(lambda node: node not in found):
            if node.op is Ops.GATHER:
                found[node] = (read or self.read)(node.src[0], [index_of(found[each]) for each in node.src[1:]])
            elif node not in found:
                found[node] = rebuild(node, [found[each] for each in node.src])
        return found[value]

    def index(self, place: UOp, given: Mapping[UOp, UOp] = {}) -> list[Index]:
        return [index_of(self.resolve(each, given)) for each in place.src[1:]]

    def fence(self, statement: Fence) -> None:
        self.builder.order(self.builder.issue(instructions.Fence(scope=statement.scope)))

    def prefetch(self, statement: Prefetch) -> None:
        """The threads take the lines in turn. An address outside the array is moved to its nearest end."""
        builder, array, count = self.builder, statement.place.src[0], math.prod(statement.shape)
        size = math.prod(extents(array))

        def fetch(turn: Index, _: State) -> State:
            digits = digits_of(minimum(turn * builder.threads + builder.thread, count - 1), statement.shape)
            place = flat(array, self.index(statement.place, bindings(statement.shape, digits)))
            inside = minimum(maximum(place, 0), size - 1)
            builder.prefetch(self.memories[array], index_of(self.computed(node_of(inside))))
            return ()

        builder.loop(0, -(-count // builder.threads) if size else 0, fetch)

    def box_of(self, value: UOp, shape: Extents) -> Box | None:
        """Only its far edges may lie outside the argument, and where it starts does not depend on data."""
        place = value.src[0] if value.op is Ops.CAST else value
        if place.op is not Ops.GATHER or reads_in(*place.src[1:]) or 1 in shape or len(place.src) < 3:
            return None
        array, corner, axes = place.src[0], [index_of(each) for each in place.src[1:]], []
        for axis in axes_of(shape):
            axes.append(next((n for n, index in enumerate(corner) if ranges_of([axis]) <= ranges_of([index])), 0))
            corner[axes[-1]] -= axis
        edges = [lower(c) >= 0 if n in axes else within(c, extents(array)[n]) is TRUE for n, c in enumerate(corner)]
        is_box = array in self.source.arguments and axes[0] != axes[1] and not ranges_of(corner) and all(edges)
        return Box(array, (axes[0], axes[1]), tuple(corner)) if is_box else None
