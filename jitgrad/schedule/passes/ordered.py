"""Long scans and colliding scatters as blocked algorithms, which threads can share and whose order is fixed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, all_of, ceil_div, divide, index_of, node_of, nonnegative, substitute
from jitgrad.ir.payloads import Write
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.analysis.contraction import contiguous_axis
from jitgrad.schedule.costs import SERIAL_POINTS
from jitgrad.schedule.passes.atomics import scatter_atomically
from jitgrad.schedule.passes.splitting import blocks_wanted, cut_range
from jitgrad.schedule.plan import Kernel, Plan, Step, spill
from jitgrad.schedule.ranges import (
    dense_offset,
    estimate,
    extent_of,
    fold,
    guard_loads,
    load,
    new_range,
    point_count,
    points,
    reindex,
    store,
    store_zeros,
)
from jitgrad.schedule.reshaping import unused_numbers

MANY_COLLISIONS = 1024
"""With this many updates in order, adding each to a float32 total could lose more than a blocked sum does."""
CROWD = 64
"""So many updates of one row lose at most a few units in the last place of a float32."""
APART = 16
"""Elements between two threads' copies, so that they share no cache line."""
SHORTEST_ROW = 16
"""A thread passes over another's row in about the time that it takes to write one of so many elements."""
MOST_OWNERS = 8
"""Each reads all the indices, so more of them gain little."""


def block_ordered(plan: Plan, target: Target) -> Plan:
    def blocked(step: Step) -> Iterator[Step]:
        if not isinstance(step, Kernel) or not step.is_ordered:
            return iter([step])
        scatter = scatter_atomically if target.is_gpu else _scatter
        return (_scan if step.body.src[0].src[2].op is Ops.SCAN else scatter)(step, plan, target)

    return plan.expanded(blocked)


def _wide(op: Ops, dtype: DType) -> DType:
    return dtypes.float64 if op is Ops.ADD and dtype is dtypes.float32 else dtype


def _scan(kernel: Kernel, plan: Plan, target: Target) -> Iterator[Step]:
    """Total each block, and then scan each from the total of those before it."""
    (written,) = kernel.body.src
    scan = written.src[2]
    axis, op = scan.src[1], scan.arg
    others = [other for other in written.bound_ranges if other is not axis]
    parts = min(2 * target.cores, points([axis]) // SERIAL_POINTS)
    if target.is_gpu:
        parts = blocks_wanted(scan, others, [axis], target)
    if parts < 2 or target.cores == 1 or (points(others) >= target.cores and not target.is_gpu):
        yield kernel
        return
    numbers = unused_numbers(kernel.body)
    part, (inner,), place = cut_range(axis, parts, numbers)
    value = reindex(scan.src[0], {axis: node_of(place)})
    value = value if target.is_gpu else value.cast(_wide(op, scan.dtype))  # a GPU's sums are trees
    totals, total = spill(fold(op, value, [inner]), [*others, part], plan)
    yield Kernel.of(totals, like=kernel, reason="threads share a long scan")
    earlier = new_range(next(numbers), index_of(part))
    start = fold(op, reindex(total, {part: earlier}), [earlier])
    running = start.apply(op, start, UOp(Ops.SCAN, value.dtype, (value, inner), op)).cast(scan.dtype)
    index = index_of(reindex(written.src[1], {axis: node_of(place)}))
    yield replace(kernel, body=sink([store(written.src[0], index, running, [*others, part, inner])]))


def _scatter(kernel: Kernel, plan: Plan, target: Target) -> Iterator[Step]:
    """Each block of the updates adds into a wide copy of its own, and the copies are summed in turn."""
    (written,) = kernel.body.src
    memory, index, value, mask, *axes = written.src
    if (row := _row_of(written)) and row in Axes(kernel).around_order and points(axes) > SERIAL_POINTS:
        turned, value = spill(value, [axis for axis in axes if axis in value.ranges], plan)
        yield Kernel.of(turned, like=kernel, reason="a scatter writes it by rows, and it lies by columns")
        written = written.replace(src=(memory, index, value, mask, *axes))
    ordered, size, dtype = axes[: written.arg.ordered], memory.arg.size, _wide(Ops.ADD, memory.dtype)
    room = 2 * points(axes) // max(estimate(size), 1)
    parts = min(target.cores, room // 8, points(axes) // 4096)
    if row and estimate(size) * dtype.itemsize > target.l2_bytes:
        parts = 1
    pays = parts > 1 or (room and dtype is not memory.dtype)
    if not written.arg.accumulate or points(ordered) < MANY_COLLISIONS or not pays:
        yield replace(kernel, body=sink([_owned(written, target)]))
        return
    if row and parts == 1 and room < CROWD and (stores := _by_crowding(written, row, plan)):
        *early, last = (_owned(each, target) for each in stores)
        yield from (
            Kernel.of(each, like=kernel, reason="the rows that many updates meet in are summed wide") for each in early
        )
        yield replace(kernel, body=sink([last]))
        return
    shares: list[UOp] = []
    if parts > 1:
        numbers, cut = unused_numbers(kernel.body), max(ordered, key=lambda axis: points([axis]))
        chunk = -(-points([cut]) // parts)
        part, inner = new_range(next(numbers), ceil_div(extent_of(cut), chunk)), new_range(next(numbers), chunk)
        place = index_of(part) * chunk + index_of(inner)
        inside = nonnegative(extent_of(cut) - 1 - place)
        index, value, mask = (
            guard_loads(reindex(e, {cut: node_of(place)}), inner, inside) for e in (index, value, mask)
        )
        shares, ordered, mask = [part], [inner if axis is cut else axis for axis in ordered], all_of((mask, inside))
    start = dense_offset(shares) * (size + APART)
    copies = plan.new_buffer(dtype, point_count(shares) * (size + APART))
    element = new_range(0, size)
    yield Kernel.of(store_zeros(copies), like=kernel, reason="threads share a long scatter")
    axes, how = [*ordered, *shares, *axes[written.arg.ordered :]], Write(True, len(ordered))
    updates = store(copies, start + index_of(index), value.cast(dtype), axes, mask, how)
    yield Kernel.of(_owned(updates, target), like=kernel, reason="threads share a long scatter")
    total = fold(Ops.ADD, load(copies, start + index_of(element)), shares).cast(memory.dtype)
    yield replace(kernel, body=sink([store(memory, dense_offset([element]), total, [element], how=Write(True))]))


def _row_of(written: UOp) -> UOp | None:
    """The range along the rows of a scatter that does nothing but write whole rows."""
    row, count = contiguous_axis(written), written.arg.ordered
    return row if row and count and written.bound_ranges[count:] == (row,) and points([row]) >= SHORTEST_ROW else None


def _by_crowding(written: UOp, row: UOp, plan: Plan) -> list[UOp]:
    """The stores that add rows straight into a table, but for those rows that a count shows to be crowded.

    Only these touch the wide copy, which would otherwise push the table out of the cache.
    """
    memory, index, value, mask, *axes = written.src
    place, width, size = index_of(index), extent_of(row), memory.arg.size
    (number, misfit), (rows, left_over) = divide(place - index_of(row), width), divide(size, width)
    if misfit != 0 or left_over != 0 or mask is not TRUE:
        return []
    counts, wide = plan.new_buffer(dtypes.int64, rows), plan.new_buffer(dtypes.float64, size)
    table = [new_range(0, rows), new_range(1, width)]
    at, zero = dense_offset(table), UOp.const(counts.dtype, 0)
    joins_crowd, has_crowd = (load(counts, each) > CROWD for each in (number, index_of(table[0])))
    return [
        store(counts, index_of(table[0]), zero, table[:1]),
        store(counts, number, UOp.const(counts.dtype, 1), axes[:-1], mask, written.arg),
        store(wide, at, UOp.const(wide.dtype, 0), table, has_crowd, Write(False, 1)),
        store(wide, place, value.cast(wide.dtype), axes, joins_crowd, written.arg),
        store(memory, place, value, axes, ~joins_crowd, written.arg),
        store(memory, at, load(wide, at).cast(memory.dtype), table, has_crowd, Write(True, 1)),
    ]


def _owned(written: UOp, target: Target) -> UOp:
    """A scatter of whole rows with one more range, for the threads: each goes through all, and writes its own part."""
    memory, index, value, mask, *axes = written.src
    row, owners = _row_of(written), min(target.cores, MOST_OWNERS, points(axes) // SERIAL_POINTS)
    if row is None or owners < 2:
        return written
    owner, share = new_range(next(unused_numbers(written)), owners), ceil_div(memory.arg.size, owners)
    place = node_of(substitute(index_of(index), {row: 0}) - index_of(owner) * share)
    own = place.bitcast(dtypes.uint64) < node_of(share).cast(dtypes.uint64)
    return store(memory, index_of(index), value, [*axes, owner], all_of((mask, own)), written.arg)
