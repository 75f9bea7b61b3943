"""A tile kernel as it was recorded: statements that a block runs in order, the same for every device.

An *array* is a PARAM: an argument, a shared tile, or a tile that a statement has computed and the block now *holds*.
A value is an expression of the schedule level over the RANGEs of its shape. In it GATHER reads an array, and gives zero
outside it. A SIZE is a block's id or a loop's counter.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import index_of, node_of
from jitgrad.ir.payloads import Index
from jitgrad.ir.uop import toposort
from jitgrad.schedule.ranges import new_range, reindex

Extents: TypeAlias = tuple[int, ...]


def axes_of(shape: Extents) -> tuple[Index, ...]:
    """Ranges are numbered from the last axis, so that values which broadcast share them."""
    return tuple(index_of(new_range(len(shape) - 1 - axis, n)) if n > 1 else 0 for axis, n in enumerate(shape))


def bindings(shape: Extents, index: Sequence[Index]) -> dict[UOp, UOp]:
    return {node_of(axis): node_of(place) for axis, place in zip(axes_of(shape), index, strict=True) if axis != 0}


def element(value: UOp, shape: Extents, index: Sequence[Index]) -> UOp:
    """A value of this shape, at another index."""
    return reindex(value, bindings(shape, index))


def extents(array: UOp) -> Extents:
    return tuple(n for n in array.shape if isinstance(n, int))


def read(array: UOp, index: Iterable[Index] | None = None) -> UOp:
    """By default the whole of it."""
    return UOp(Ops.GATHER, array.dtype, (array, *map(node_of, axes_of(extents(array)) if index is None else index)))


def reads_in(*values: UOp) -> list[UOp]:
    return [node for node in toposort(values) if node.op is Ops.GATHER]


@dataclass(frozen=True)
class Hold:
    result: UOp
    value: UOp


@dataclass(frozen=True)
class Reduce:
    """`result` keeps the reduced axes of `shape`, with extent 1."""

    result: UOp
    value: UOp
    shape: Extents
    op: Ops


@dataclass(frozen=True)
class Product:
    """`result = start + left @ right`. In a running sum, `start` is the whole of `result`, which a loop carries."""

    result: UOp
    start: UOp
    left: UOp
    right: UOp
    depth: int

    @property
    def is_running(self) -> bool:
        return self.start is read(self.result)

    @property
    def operands(self) -> tuple[tuple[UOp, Extents], tuple[UOp, Extents]]:
        height, width = extents(self.result)
        return (self.left, (height, self.depth)), (self.right, (self.depth, width))


@dataclass(frozen=True)
class Store:
    """`place` is the GATHER that would read what this writes. A `queued` store may take until the next `Wait`."""

    place: UOp
    value: UOp
    mask: UOp
    shape: Extents
    queued: bool = False


@dataclass(frozen=True)
class Prefetch:
    place: UOp
    shape: Extents


@dataclass(frozen=True)
class Wait:
    pending: int


@dataclass(frozen=True)
class Barrier:
    """`scope` is "warp", "block" or "cluster", or "named" for the `count` threads from `first` on."""

    scope: str
    number: int = 0
    first: int = 0
    count: int = 0


@dataclass(frozen=True)
class Fence:
    scope: str


@dataclass(frozen=True)
class Loop:
    """Each array in `carried` starts as its `initial` value. After each pass it becomes the array in `following`."""

    counter: UOp
    start: UOp
    stop: UOp
    body: tuple[Statement, ...]
    carried: tuple[UOp, ...] = ()
    initial: tuple[UOp, ...] = ()
    following: tuple[UOp, ...] = ()
    stages: int = 1


Statement: TypeAlias = Hold | Reduce | Product | Store | Prefetch | Wait | Barrier | Fence | Loop


def flattened(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Those inside loops too, each loop after its body."""
    pending, found = list(statements), []
    while pending:
        found.append(statement := pending.pop())
        pending += statement.body if isinstance(statement, Loop) else ()
    return reversed(found)


def values_of(statement: Statement) -> tuple[UOp, ...]:
    """What it computes with, leaving out a loop's body."""
    if isinstance(statement, Loop):
        return statement.start, statement.stop, *statement.initial
    return tuple(each for each in vars(statement).values() if isinstance(each, UOp) and each.op is not Ops.PARAM)


@dataclass(frozen=True)
class Source:
    """`body` runs for each point of `grid`, which `ids` stand for."""

    inputs: tuple[UOp, ...]
    outputs: tuple[UOp, ...]
    shared: tuple[UOp, ...]
    grid: Extents
    ids: tuple[UOp, ...]
    threads: int
    cluster: int
    body: tuple[Statement, ...]

    @property
    def arguments(self) -> tuple[UOp, ...]:
        return self.inputs + self.outputs
