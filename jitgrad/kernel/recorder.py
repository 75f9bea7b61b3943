"""Collects a kernel's statements while its Python function runs, and finds out which arrays it surely fills."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from jitgrad.errors import TracingError
from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, index_of, terms_of
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.payloads import Param, Size
from jitgrad.ir.uop import toposort
from jitgrad.kernel.statements import Extents, Hold, Loop, Product, Reduce, Statement, Store, extents, values_of
from jitgrad.schedule.ranges import estimate, points


@dataclass(eq=False)
class Region:
    """The body of the kernel, of a loop or of a `when`. The tiles made in it last as long as it is open."""

    passes: int = 1
    """The likely number, for the whole grid."""
    counters: frozenset[UOp] | None = frozenset()
    """If it surely runs: the ids and counters that go through all their values."""
    mask: UOp = TRUE
    """Where its stores take effect, over `mask_shape`."""
    mask_shape: Extents = ()
    statements: list[Statement] = field(default_factory=list)
    is_open: bool = True


class Recorder:
    def __init__(self, grid: Extents, threads: int, cluster: int) -> None:
        self.grid, self.threads, self.cluster = grid, threads, cluster
        self._numbers = itertools.count()
        self.ids = tuple(self.counter(0, max(count - 1, 0)) for count in grid)
        self.body = Region(math.prod(grid), frozenset(self.ids))
        self.region = self.body
        self.shared: list[UOp] = []
        self.teams: dict[range, int] = {}
        """The number of each named barrier."""
        self.filled: set[UOp] = set()
        self.read_early: set[UOp] = set()
        self.operations = 0

    def array(self, dtype: DType, shape: Extents) -> UOp:
        return UOp(Ops.PARAM, dtype, (), Param(next(self._numbers), shape))

    def counter(self, low: int, high: int) -> UOp:
        return UOp(Ops.SIZE, dtypes.int64, (), Size(f"i{next(self._numbers)}", low, high))

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        outer, self.region = self.region, region
        token = _current.set(self)
        try:
            yield region
        finally:
            _current.reset(token)
            self.region, region.is_open = outer, False

    def loop_region(self, counter: UOp, start: UOp, stop: UOp) -> Region:
        outer, passes = self.region, index_of(stop) - index_of(start)
        is_sure = outer.counters is not None and start.op is stop.op is Ops.CONST and start.arg < stop.arg
        counters = (outer.counters or frozenset()) | {counter} if is_sure else None
        return Region(outer.passes * max(estimate(passes), 0), counters, outer.mask, outer.mask_shape)

    def add(self, statement: Statement) -> None:
        self.region.statements.append(statement)
        self.operations += self.region.passes * _operations(statement)
        if isinstance(statement, Store) and statement.mask is TRUE and self.region.counters is not None:
            array = statement.place.src[0]
            if _covers(statement.place, frozenset() if array in self.shared else self.region.counters):
                self.filled.add(array)

    def note_read(self, array: UOp) -> None:
        """Other blocks may not yet have written their parts of an output."""
        if array not in self.shared or array not in self.filled:
            self.read_early.add(array)

    def needs_zeros(self, array: UOp) -> bool:
        return array in self.read_early or array not in self.filled


_current: ContextVar[Recorder | None] = ContextVar("jitgrad kernel", default=None)


def recorder(name: str) -> Recorder:
    if (found := _current.get()) is None:
        raise TracingError(f"{name}: this works only inside a function that is running as a tile kernel")
    return found


def _covers(place: UOp, counters: frozenset[UOp]) -> bool:
    """Whether each index counts through its whole axis, with digits that are ranges or `counters` of its own."""
    used: set[UOp] = set()
    for index, extent in zip(place.src[1:], extents(place.src[0]), strict=True):
        low, reach = 0, 1
        for product, step in sorted(terms_of(index_of(index)).items(), key=lambda term: term[1]):
            if not product:
                low += step
                continue
            digit, *others = product
            if others or digit in used or not (digit.op is Ops.RANGE or digit in counters):
                return False
            if digit.vmin < digit.vmax and not 0 < step <= reach:
                return False
            used.add(digit)
            low, reach = low + step * digit.vmin, reach + step * (digit.vmax - digit.vmin)
        if low > 0 or low + reach < extent:
            return False
    return True


def _operations(statement: Statement) -> int:
    if not isinstance(statement, Hold | Reduce | Product | Store | Loop):
        return 0
    nodes = toposort(values_of(statement))
    total = sum(points(node.ranges) for node in nodes if node.dtype.is_float and node.op in ELEMENTWISE)
    if isinstance(statement, Product) and statement.result.dtype.is_float:
        return total + 2 * statement.depth * math.prod(extents(statement.result))
    return total + (math.prod(statement.shape) if isinstance(statement, Reduce) and nodes[-1].dtype.is_float else 0)
