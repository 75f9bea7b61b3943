"""Graph nodes from arguments that are already checked. A builder that would change nothing returns its source."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import node_of
from jitgrad.ir.dtypes import HALVES, Scalar
from jitgrad.ir.payloads import Composite, Index, Reduction, Shape, Span
from jitgrad.ir.shapes import element_count, with_extent

_ON_BOOL = {Ops.ADD: Ops.OR, Ops.MAX: Ops.OR, Ops.MUL: Ops.AND, Ops.MIN: Ops.AND}
_ON_VALUES = {Ops.IDIV: Ops.FLOORDIV, Ops.IMOD: Ops.MOD}


def operation_for(op: Ops, dtype: DType) -> Ops:
    """`op`, or on bool the logic that stands for it."""
    return _ON_BOOL.get(op, op) if dtype is dtypes.bool else op


def widen(x: UOp) -> UOp:
    """16-bit floats as float32, which is what they accumulate in."""
    return x.cast(dtypes.float32) if x.dtype in HALVES else x


def composite(operation: Composite, *sources: UOp) -> UOp:
    """A composite of the first source's dtype. Casts stand around it, so that it never sees a 16-bit float."""
    dtype = sources[0].dtype
    if dtype in HALVES:
        return UOp(Ops.COMPOSITE, dtypes.float32, map(widen, sources), operation).cast(dtype)
    return UOp(Ops.COMPOSITE, dtype, sources, operation)


def detach(x: UOp) -> UOp:
    """The same value, through which no gradient flows."""
    return UOp(Ops.DETACH, x.dtype, (x,))


def stored(x: UOp, tag: str = "", after: Iterable[UOp] = ()) -> UOp:
    """The same value, kept in memory row-major. Work on it is not shared with the same work under another tag, and
    starts once the values `after` are in memory too."""
    return UOp(Ops.STORED, x.dtype, (x, *after), tag)


def check(value: UOp, valid: UOp, message: str) -> UOp:
    """`value`, or an IndexError when the graph runs unless all of `valid` holds."""
    return UOp(Ops.CHECK, value.dtype, (value, reduce_all(Ops.AND, valid)), message)


def extent_value(extent: Index, dtype: DType = dtypes.int64) -> UOp:
    """An extent as a value without axes."""
    if isinstance(extent, int):
        return UOp.const(dtype, extent)
    root = node_of(extent)
    values: dict[UOp, UOp] = {}
    for node in root.toposort():
        sources = [values[source] for source in node.src]
        if node.op is Ops.AFFINE:
            values[node] = _polynomial(sources, *node.arg)
        else:
            values[node] = node.replace(op=_ON_VALUES.get(node.op), src=sources)
    return values[root].cast(dtype)


def _polynomial(atoms: list[UOp], constant: int, terms: tuple[tuple[int, tuple[int, ...]], ...]) -> UOp:
    total = UOp.const(dtypes.int64, constant)
    for coefficient, places in terms:
        term = UOp.const(dtypes.int64, coefficient)
        for place in places:
            term = term * atoms[place]
        total = total + term
    return total


def full(shape: Shape, value: Scalar, dtype: DType) -> UOp:
    return expand(UOp.const(dtype, value), shape)


def iota(extent: Index) -> UOp:
    return UOp(Ops.IOTA, dtypes.int64, (), (extent,))


def progression(start: Index, step: int, extent: Index) -> UOp:
    """The vector `start + step * i`."""
    values = iota(extent) if step == 1 else iota(extent) * step
    return values if start == 0 else values + extent_value(start)


def positions(shape: Shape, axis: int) -> UOp:
    """Each element's place along an axis."""
    return along(iota(shape[axis]), shape, axis)


def flat_positions(shape: Shape) -> UOp:
    """Each element's place in row-major order."""
    return reshape(iota(element_count(shape)), shape)


def diagonals(shape: Shape) -> UOp:
    """Each element's column less its row, in the last two axes."""
    return positions(shape, len(shape) - 1) - positions(shape, len(shape) - 2)


def reshape(x: UOp, shape: Shape) -> UOp:
    return x if x.shape == shape else UOp(Ops.RESHAPE, x.dtype, (x,), shape)


def flatten(x: UOp) -> UOp:
    return reshape(x, (element_count(x.shape),))


def insert_axis(x: UOp, axis: int) -> UOp:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def drop_axes(x: UOp, axes: Sequence[int]) -> UOp:
    return reshape(x, tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def permute(x: UOp, order: Iterable[int]) -> UOp:
    order = tuple(order)
    return x if order == tuple(range(len(order))) else UOp(Ops.PERMUTE, x.dtype, (x,), order)


def expand(x: UOp, shape: Shape) -> UOp:
    """`x` broadcast to a shape, with new axes in front."""
    if 0 < len(x.shape) < len(shape):
        x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else UOp(Ops.EXPAND, x.dtype, (x,), shape)


def operand(x: UOp, shape: Shape) -> UOp:
    """`x` as a source of an elementwise node of this shape, which takes a value without axes as it is."""
    return expand(x, shape) if x.shape else x


def along(x: UOp, shape: Shape, axis: int) -> UOp:
    """`x` broadcast to a shape, with its own axes from `axis` on."""
    if x.shape:
        x = reshape(x, (1,) * axis + x.shape + (1,) * (len(shape) - axis - len(x.shape)))
    return expand(x, shape)


def flip(x: UOp, axes: Iterable[int]) -> UOp:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    return UOp(Ops.FLIP, x.dtype, (x,), axes) if axes else x


def _spanned(op: Ops, x: UOp, changed: dict[int, Span]) -> UOp:
    whole = tuple(Span(0, 1, extent) for extent in x.shape)
    spans = tuple(changed.get(axis, span) for axis, span in enumerate(whole))
    return x if spans == whole else UOp(op, x.dtype, (x,), spans)


def shrink(x: UOp, spans: dict[int, Span]) -> UOp:
    return _spanned(Ops.SHRINK, x, spans)


def narrow(x: UOp, axis: int, start: Index, extent: Index) -> UOp:
    return shrink(x, {axis: Span(start, 1, extent)})


def pad(x: UOp, spans: dict[int, Span], value: UOp | None = None) -> UOp:
    """`x` placed among zeros, or among copies of a value without axes."""
    padded = _spanned(Ops.PAD, x, spans)
    if value is None or padded is x or value is UOp.const(x.dtype, 0):
        return padded
    return _spanned(Ops.PAD, full(x.shape, True, dtypes.bool), spans).where(padded, value)


def concat(pieces: Sequence[UOp], axis: int) -> UOp:
    filled = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    return filled[0] if len(filled) == 1 else UOp(Ops.CONCAT, filled[0].dtype, filled, axis)


def reduce(op: Ops, x: UOp, axes: Iterable[int]) -> UOp:
    """The reduced axes stay, with extent 1."""
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if not axes:
        return x
    wide = widen(x)
    return UOp(Ops.REDUCE, wide.dtype, (wide,), Reduction(operation_for(op, x.dtype), axes)).cast(x.dtype)


def reduce_all(op: Ops, x: UOp) -> UOp:
    return reshape(reduce(op, x, range(len(x.shape))), ())


def reduce_across(op: Ops, x: UOp, axes: Iterable[int]) -> UOp:
    """A reduction, broadcast back over the axes that it took."""
    return expand(reduce(op, x, axes), x.shape)


def sum_to(x: UOp, shape: Shape) -> UOp:
    """The sum over the axes that broadcasting `shape` to that of `x` would repeat."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return reshape(reduce(Ops.ADD, x, (axis for axis, extent in enumerate(padded) if extent == 1)), shape)


def count(shape: Shape, axes: Iterable[int]) -> Index:
    """How many elements a reduction over these axes takes in."""
    return element_count(tuple(shape[axis] for axis in axes))


def mean(x: UOp, axes: Sequence[int]) -> UOp:
    return reduce(Ops.ADD, x, axes) / extent_value(count(x.shape, axes), x.dtype)


def centred(x: UOp, axes: Sequence[int]) -> UOp:
    return x - expand(mean(x, axes), x.shape)


def variance(x: UOp, axes: Sequence[int], correction: float = 0) -> UOp:
    """In two passes, which stays accurate far from zero."""
    deviations = centred(x, axes)
    divisor = extent_value(count(x.shape, axes), x.dtype)
    return reduce(Ops.ADD, deviations * deviations, axes) / (
        (divisor - correction).maximum(0) if correction else divisor
    )


def argmax(x: UOp, axis: int) -> UOp:
    return UOp(Ops.REDUCE, dtypes.int64, (widen(x),), Reduction(Ops.ARGMAX, (axis,)))


def cumulative(op: Ops, x: UOp, axis: int) -> UOp:
    wide = widen(x)
    return UOp(Ops.CUMULATIVE, wide.dtype, (wide,), Reduction(operation_for(op, x.dtype), (axis,))).cast(x.dtype)


def gather(x: UOp, indices: Sequence[UOp]) -> UOp:
    return UOp(Ops.GATHER, x.dtype, (x, *indices))


def scatter(base: UOp, values: UOp, indices: Sequence[UOp]) -> UOp:
    return UOp(Ops.SCATTER, base.dtype, (base, values, *indices))


def scatter_add(base: UOp, values: UOp, indices: Sequence[UOp]) -> UOp:
    # A sum of bools is counted in integers, where no number of colliding writes wraps around.
    wide = dtypes.int64 if base.dtype is dtypes.bool else widen(base).dtype
    return UOp(Ops.SCATTER, wide, (base.cast(wide), values.cast(wide), *indices), Ops.ADD).cast(base.dtype)


def _slices_at(x: UOp, index: UOp, axis: int) -> tuple[UOp, ...]:
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    before = [positions(shape, other) for other in range(axis)]
    after = [positions(shape, other) for other in range(axis + len(index.shape), len(shape))]
    return *before, along(index, shape, axis), *after


def take(x: UOp, index: UOp, axis: int) -> UOp:
    """`x` with an axis replaced by those of an index that is in range."""
    return gather(x, _slices_at(x, index, axis))


def add_slices(x: UOp, values: UOp, index: UOp, axis: int) -> UOp:
    """`x` with values added where `take` would have read them."""
    return scatter_add(x, values, _slices_at(x, index, axis))


def hits(index: UOp, shape: Shape, axis: int) -> UOp:
    """Whether each element's place along an axis is the one that an index over the other axes gives."""
    return positions(shape, axis).eq(expand(reshape(index, with_extent(shape, axis, 1)), shape))
