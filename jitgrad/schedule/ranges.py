"""Building and reading schedule-level expressions: ranges, loads, stores and folds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import FALSE, TRUE, all_of, coefficient_of, index_of, lower, node_of, rebuild, terms_of, upper
from jitgrad.ir.payloads import Index, Shape, Write
from jitgrad.ir.shapes import element_count

NOMINAL_EXTENT = 1000
"""What heuristics assume of an extent that is known only at run time."""

BOUNDED = 2**24
"""An extent that cannot pass this is taken to be as long as it can be."""

TINY_EXTENT = 6
"""An axis this short is held in registers whole, so work that does not vary along it is shared for free."""

LONGEST_KEPT_ROW = 1 << 15
"""How much of an unbounded row a stage has room for: 128 kB of floats. A longer row is swept without its stages."""

_CONST = Ops.CONST  # quicker to read than a member of an Enum


def new_range(number: int, extent: Index) -> UOp:
    return UOp(Ops.RANGE, dtypes.int64, (node_of(extent),), number)


def extent_of(axis: UOp) -> Index:
    return index_of(axis.src[0])


def kept_extent(axis: UOp) -> int:
    """The most steps of a range for which the values of a row are kept."""
    extent = extent_of(axis)
    unbounded = not isinstance(extent, int) and not axis.src[0].ranges and upper(extent) >= BOUNDED
    return LONGEST_KEPT_ROW if unbounded else upper(extent)


def is_tiny(axis: UOp) -> bool:
    return bool(axis.src[0].vmax <= TINY_EXTENT)


def estimate(index: Index) -> int:
    """A likely value of an extent or stride, for heuristics."""
    if isinstance(index, int):
        return index
    if (bounds := index.bounds)[0] > -BOUNDED and bounds[1] < BOUNDED:
        return max(bounds[1], 1)
    likely = {atom: _likely(atom) for product in index.terms for atom in product}
    return sum(c * math.prod(likely[atom] for atom in product) for product, c in index.terms.items())


def _likely(atom: UOp) -> int:
    return int(atom.vmax if atom.vmax < BOUNDED else max(atom.vmin, NOMINAL_EXTENT))


def points(axes: Iterable[UOp]) -> int:
    """The likely number of points of some ranges."""
    total = 1
    for axis in axes:
        extent = axis.src[0]
        total *= extent.arg if extent.op is _CONST else estimate(index_of(extent))
    return total


def fewest_points(axes: Iterable[UOp]) -> int:
    """The number of points that some ranges have at the least run-time sizes, such as for a batch of one."""
    return math.prod(max(lower(extent_of(axis)), 1) for axis in axes)


def is_fixed(axis: UOp) -> bool:
    return axis.src[0].op is Ops.CONST


def is_open(axis: UOp) -> bool:
    """Whether a range may be far longer than it is taken to be, as well as shorter."""
    return upper(extent_of(axis)) > points([axis])


def ranges_over(shape: Shape, taken: Iterable[UOp] = ()) -> tuple[list[UOp], Shape]:
    """A range for each axis longer than 1, and the index that they make.

    They take the lowest free numbers. So a reduction that is broadcast back over an axis binds that axis's own range,
    and what it shares with its consumer is one node.
    """
    used = {axis.arg for axis in taken}
    numbers = (number for number in range(len(used) + len(shape)) if number not in used)
    axes = [None if extent == 1 else new_range(next(numbers), extent) for extent in shape]
    return [axis for axis in axes if axis], tuple(index_of(axis) if axis else 0 for axis in axes)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides that lay the axes out in `order`, outermost first. Axes left out of it get 0."""
    strides: list[Index] = [0] * len(shape)
    step: Index = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def offset(index: Iterable[Index], strides: Iterable[Index]) -> Index:
    return sum((place * stride for place, stride in zip(index, strides, strict=True) if place), start=0)


def dense_offset(axes: Sequence[UOp]) -> Index:
    """Where a point of the ranges lies in a buffer that holds them all, in this order."""
    return offset(map(index_of, axes), dense_strides(tuple(map(extent_of, axes))))


def load(memory: UOp, index: Index, mask: UOp = TRUE) -> UOp:
    if mask is FALSE:
        return UOp.const(memory.dtype, 0)
    return UOp(Ops.LOAD, memory.dtype, (memory, node_of(index), mask))


def store(
    memory: UOp, index: Index, value: UOp, axes: Iterable[UOp], mask: UOp = TRUE, how: Write | None = None
) -> UOp:
    return UOp(Ops.STORE, dtypes.void, (memory, node_of(index), value, mask, *axes), how or Write())


def fold(op: Ops, value: UOp, axes: Sequence[UOp]) -> UOp:
    dtype = dtypes.int64 if op is Ops.ARGMAX else value.dtype
    if not axes:
        return UOp.const(dtype, 0) if op is Ops.ARGMAX else value
    return UOp(Ops.FOLD, dtype, (value, *axes), op)


def stride_of(access: UOp, axis: UOp) -> Index | None:
    """How far a LOAD or STORE moves for each step of a range; None if the steps are uneven."""
    index = index_of(access.src[1])
    if any(atom is not axis and axis in atom.ranges for product in terms_of(index) for atom in product):
        return None
    return coefficient_of(index, axis)


@lru_cache(maxsize=256)
def distance(access: UOp, axis: UOp) -> int:
    """`stride_of` as a size to sort by: uneven steps count as far."""
    stride = stride_of(access, axis)
    return 2**62 if stride is None else abs(estimate(stride))


def bytes_touched(accesses: Iterable[UOp]) -> int:
    """How much memory some LOADs and STOREs are likely to reach."""
    most: dict[UOp, int] = {}
    for memory, index, *_ in (access.src for access in accesses):
        most[memory] = max(most.get(memory, 0), min(points(index.ranges), estimate(memory.arg.size)))
    return sum(count * memory.dtype.itemsize for memory, count in most.items())


def nodes_of(root: UOp, *ops: Ops) -> list[UOp]:
    return [node for node in root.toposort() if node.op in ops]


def reindex(
    root: UOp, values: Mapping[UOp, UOp], binders: Mapping[UOp, Sequence[UOp]] | None = None, free: UOp | None = None
) -> UOp:
    """`root` with nodes replaced by `values` and its indices simplified again.

    Whatever bound a range in `binders` binds the ranges given there. With `free`, only the parts that vary with that
    range are touched.
    """

    def enter(node: UOp) -> bool:
        return node not in values and (free is None or free in node.ranges)

    rebuilt: dict[UOp, UOp] = {}
    get = rebuilt.__getitem__
    for node in root.toposort(enter):
        if not node.src or not enter(node):
            rebuilt[node] = values.get(node, node)
        elif binders and (bound := node.bound_ranges):
            axes = [new for axis in bound for new in binders.get(axis, (rebuilt[axis],))]
            head = [rebuilt[source] for source in node.src[: -len(bound)]]
            rebuilt[node] = fold(node.arg, head[0], axes) if node.op is Ops.FOLD else node.replace(src=head + axes)
        else:
            rebuilt[node] = rebuild(node, [*map(get, node.src)])
    return rebuilt[root]


def point_count(axes: Iterable[UOp]) -> Index:
    """The exact number of points of some ranges, which may depend on run-time sizes."""
    return element_count(tuple(map(extent_of, axes)))


def power_above(count: float) -> int:
    """The least power of two that is no less than `count`."""
    return 1 << (max(math.ceil(count), 1) - 1).bit_length()


def store_zeros(memory: UOp) -> UOp:
    """A STORE that clears a whole buffer."""
    axes, _ = ranges_over((memory.arg.size,))
    return store(memory, dense_offset(axes), UOp.const(memory.dtype, 0), axes)


def row_axes(body: UOp) -> frozenset[UOp]:
    """The ranges that every store and every reduction shares: each point of them is a row, independent of the rest."""
    rows = frozenset.intersection(*(frozenset(store.bound_ranges) for store in body.src))
    for node in nodes_of(body, Ops.FOLD):
        missing = rows - node.ranges
        if points(node.bound_ranges) > TINY_EXTENT and not (node.ranges - rows and all(map(is_tiny, missing))):
            rows &= node.ranges
    return rows


def narrowed(operand: UOp) -> UOp:
    """The 16-bit value that an operand widens, or else the operand."""
    widens = operand.op is Ops.CAST and operand.dtype is dtypes.float32 and operand.src[0].dtype in dtypes.HALVES
    return operand.src[0] if widens else operand


def longest(axis: UOp) -> int:
    """The most steps that a range can have, and at least one."""
    return max(upper(extent_of(axis)), 1)


def with_accesses(root: UOp, change: Callable[[UOp, list[UOp]], list[UOp]]) -> UOp:
    """`root` with each LOAD and STORE over `change(access, sources)`. The sources have been through it already."""
    rebuilt: dict[UOp, UOp] = {}
    for node in root.toposort():
        src = [rebuilt[source] for source in node.src]
        rebuilt[node] = rebuild(node, change(node, src) if node.op in (Ops.LOAD, Ops.STORE) else src)
    return rebuilt[root]


def guard_loads(value: UOp, axis: UOp, condition: UOp) -> UOp:
    """A value with its loads that vary along `axis` switched off where `condition` fails."""
    return with_accesses(value, lambda at, src: [*src[:2], all_of((src[2], condition))] if axis in at.ranges else src)


def store_copy(destination: UOp, source: UOp) -> UOp:
    """A STORE that fills a whole buffer from the start of another."""
    axes, _ = ranges_over((destination.arg.size,))
    return store(destination, dense_offset(axes), load(source, dense_offset(axes)), axes)


def as_laid_out(axes: Iterable[UOp], access: UOp | None) -> list[UOp]:
    """The ranges in the order that an access has them in memory, outermost first; without one, as they are."""
    return sorted(axes, key=lambda axis: -distance(access, axis) if access else 0)
