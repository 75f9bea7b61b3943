"""Sorts rows of distinct uint64 keys with reductions and gathers alone, so that every device runs it as it is.

Short runs are sorted by counting. A loop then merges them in pairs, with the same few kernels at every length. The
second run of a pair descends, so a pair rises and falls: its least keys lie at its two ends, and neither end needs a
sentinel. A run descends by holding the complements of keys that ascend.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from jitgrad.ir import Ops, UOp, affine, dtypes
from jitgrad.ir.payloads import Index, Shape, Span
from jitgrad.ir.shapes import element_count
from jitgrad.ops import control, nodes

CHUNK = 32
"""Keys that a merge finds together. They share one search, and each takes this many comparisons."""
RUN = 64
"""The length of the first runs. Counting through twice as many keys takes longer than a merge."""


def _loop(goes_on: Callable[..., UOp], step: Callable[..., Sequence[UOp]], state: Sequence[UOp], *captured: UOp) -> UOp:
    """The first value of the state once `goes_on` fails. Both functions take the state and the captured values."""
    sources = (*state, *captured)
    condition = control.function_of(lambda params: [goes_on(*params)], sources)
    return control.repeat(condition, control.function_of(lambda params: step(*params), sources), sources)[0]


def bisect(passes: Callable[..., UOp], shape: Shape, reach: UOp, *captured: UOp) -> UOp:
    """For each element, the greatest count below `2 * reach` that `passes(count, *captured)`, or else 0.

    `reach` is a power of two. Once a count fails, all greater ones must.
    """

    def step(count: UOp, stride: UOp, *others: UOp) -> tuple[UOp, UOp]:
        return passes(count + stride, *others).where(count + stride, count), stride >> 1

    return _loop(lambda _, stride, *others: stride > 0, step, (nodes.full(shape, 0, dtypes.int64), reach), *captured)


def sorted_by_counting(keys: UOp) -> UOp:
    """Each key of a matrix goes to the place that the number of lesser keys in its row gives."""
    rows, length = keys.shape
    own, others = (nodes.expand(nodes.insert_axis(keys, axis), (rows, length, length)) for axis in (2, 1))
    places = nodes.reshape(nodes.reduce(Ops.ADD, (others < own).cast(dtypes.int64), (2,)), keys.shape)
    return nodes.scatter(nodes.full(keys.shape, 0, keys.dtype), keys, (nodes.positions(keys.shape, 0), places))


def _complement_where_odd(keys: UOp, numbers: UOp) -> UOp:
    return keys ^ nodes.along((-(numbers & 1)).cast(keys.dtype), keys.shape, 0)


def _first_runs(keys: UOp) -> UOp:
    """A run is complemented once for each time that it, or a run that it joins, is the second of a pair."""
    rows, length = keys.shape
    runs = nodes.reshape(keys, (rows, length // RUN, RUN))
    numbers = parities = nodes.positions(runs.shape[:2], 1)
    for shift in (16, 8, 4, 2, 1):
        parities = parities ^ (parities >> shift)
    flat = nodes.reshape(nodes.stored(_complement_where_odd(runs, parities)), (element_count(runs.shape[:2]), RUN))
    return _complement_where_odd(nodes.reshape(sorted_by_counting(flat), runs.shape), numbers)


def _with_margin(keys: UOp) -> UOp:
    """The keys in one vector, after a chunk of zeros that lets a merge read a whole chunk back from any key."""
    return nodes.pad(nodes.flatten(keys), {0: Span(CHUNK, 1, element_count(keys.shape) + CHUNK)})


def _merged(rows: Index, length: Index, keys: UOp, level: UOp) -> tuple[UOp, UOp]:
    """Runs of `2**level` keys become runs of twice as many."""
    shape = (rows, length // CHUNK)
    start = nodes.positions(shape, 1) * CHUNK

    def ends(taken: UOp, level: UOp) -> tuple[UOp, UOp, UOp]:
        """The keys that earlier chunks of the pair hold, and the ends left if `taken` of those are from its front."""
        first = start >> (level + 1) << (level + 1)
        last = (first + (2 << level)).minimum(nodes.extent_value(length)) - 1
        row = nodes.positions(shape, 0) * nodes.extent_value(length) + CHUNK
        return start - first, row + first + taken, row + last - (start - first - taken)

    def passes(count: UOp, keys: UOp, level: UOp) -> UOp:
        before = ends(count, level)[0]
        _, front, back = ends(count.minimum(before), level)
        return (count <= before) & (nodes.gather(keys, (front - 1,)) < nodes.gather(keys, (back,)))

    _, front, back = ends(bisect(passes, shape, 1 << level, keys, level), level)
    # However `rank` keys leave by the two ends, the lesser end is at most the key of that rank, and for one way is it.
    square = (*shape, CHUNK, CHUNK)
    rank, by_back = nodes.positions(square, 2), nodes.positions(square, 3)
    left = nodes.gather(keys, (nodes.along(nodes.stored(front), square, 0) + (rank - by_back),))
    right = nodes.gather(keys, (nodes.along(nodes.stored(back), square, 0) - by_back,))
    merged = nodes.drop_axes(nodes.reduce(Ops.MAX, (by_back <= rank).where(left.minimum(right), 0), (3,)), (3,))
    return _with_margin(nodes.stored(_complement_where_odd(merged, start >> (level + 1)))), level + 1


def padded_length(length: Index) -> Index:
    return affine.ceil_div(length, RUN) * RUN


def sorted_by_merging(keys: UOp) -> UOp:
    """The rows of a matrix have a `padded_length`."""
    rows, length = keys.shape
    state = _with_margin(_first_runs(keys)), UOp.const(dtypes.int64, RUN.bit_length() - 1)
    merged = _loop(lambda _, level: 1 << level < nodes.extent_value(length), partial(_merged, rows, length), state)
    return nodes.reshape(nodes.narrow(merged, 0, CHUNK, rows * length), keys.shape)
