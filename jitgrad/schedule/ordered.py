"""Long scans and colliding scatters as blocked algorithms, which threads can share and whose order is fixed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import all_of, ceil_div, index_of, node_of, nonnegative
from jitgrad.ir.payloads import Write
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink
from jitgrad.schedule.atomics import scatter_atomically
from jitgrad.schedule.cost import SERIAL_POINTS
from jitgrad.schedule.plan import Kernel, Plan, Step
from jitgrad.schedule.ranges import (
    dense_offset,
    estimate,
    extent_of,
    fold,
    guard_loads,
    load,
    new_range,
    points,
    reindex,
    store,
)
from jitgrad.schedule.reshaping import unused_numbers
from jitgrad.schedule.splitting import blocks_wanted, cut_range, spill

MANY_COLLISIONS = 1024
"""With this many updates in order, adding each to a float32 total could lose more than a blocked sum does."""
APART = 16
"""Elements between two threads' copies, so that they share no cache line."""


def block_ordered(plan: Plan, target: Target) -> Plan:
    def blocked(step: Step) -> Iterator[Step]:
        if not isinstance(step, Kernel) or not step.is_ordered:
            return iter([step])
        scatter = scatter_atomically if target.is_gpu else _scatter
        return (_scan if step.body.src[0].src[2].op is Ops.SCAN else scatter)(step, plan, target)

    return plan.with_steps(part for step in plan.steps for part in blocked(step))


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
    ordered, size = axes[: written.arg.ordered], memory.arg.size
    room = 2 * points(axes) // max(estimate(size), 1)
    if not written.arg.accumulate or points(ordered) < MANY_COLLISIONS or not room:
        yield kernel
        return
    numbers, cut = unused_numbers(kernel.body), max(ordered, key=lambda axis: points([axis]))
    chunk = -(-points([cut]) // max(1, min(target.cores, room // 8, points(axes) // 4096)))
    part, inner = new_range(next(numbers), ceil_div(extent_of(cut), chunk)), new_range(next(numbers), chunk)
    place = index_of(part) * chunk + index_of(inner)
    inside = nonnegative(extent_of(cut) - 1 - place)
    dtype, stride = _wide(Ops.ADD, memory.dtype), size + APART
    copies = plan.new_buffer(dtype, extent_of(part) * stride)
    everywhere, element = new_range(0, copies.arg.size), new_range(0, size)
    zeros = store(copies, index_of(everywhere), UOp.const(dtype, 0), [everywhere])
    yield Kernel.of(zeros, like=kernel, reason="threads share a long scatter")
    index, value, mask = (
        guard_loads(reindex(each, {cut: node_of(place)}), inner, inside) for each in (index, value, mask)
    )
    in_order, mask = [inner if axis is cut else axis for axis in ordered], all_of((mask, inside))
    at, how = index_of(part) * stride + index_of(index), Write(True, len(in_order))
    updates = store(copies, at, value.cast(dtype), [*in_order, part, *axes[len(ordered) :]], mask, how)
    yield Kernel.of(updates, like=kernel, reason="threads share a long scatter")
    total = fold(Ops.ADD, load(copies, index_of(part) * stride + index_of(element)), [part]).cast(memory.dtype)
    yield replace(kernel, body=sink([store(memory, dense_offset([element]), total, [element], how=Write(True))]))
