"""What a GPU's products, attention and users' kernels share: the order of the blocks, and the way of each matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitgrad.ir import UOp
from jitgrad.ir.affine import digits_of, divide, maximum, minimum, node_of, nonnegative, upper
from jitgrad.ir.instructions import Await, Commit, Publish, Queue, StoreBox
from jitgrad.ir.payloads import Index
from jitgrad.schedule.analysis.matrices import lies_along, tensor_map
from jitgrad.schedule.loops import Kind, Pipeline, Schedule
from jitgrad.schedule.ranges import extent_of
from jitgrad.tile.builder import Builder, positions
from jitgrad.tile.pipelined.dots import DOTS, Dot
from jitgrad.tile.pipelined.feeds import Corner, Feed
from jitgrad.tile.pipelined.sheets import WIDEST_PANEL, Layout, Sheet
from jitgrad.tile.scope import Scope
from jitgrad.tile.walk import Binding

BAND = 8
"""Blocks that run together take this many rows of tiles, so that the second cache holds what they share."""


def in_bands(number: Index, down: Index, across: Index) -> tuple[Index, Index]:
    """The row and column of the tile with this number, going down each column of a band before the next."""
    if upper(down) <= BAND or across == 1:
        column, row = divide(number, down)
        return row, column
    band, rest = divide(number, BAND * across)
    column, row = divide(rest, BAND if down % BAND == 0 else maximum(minimum(BAND, down - band * BAND), 1))
    return band * BAND + row, column


def bound_batch(builder: Builder, axes: Sequence[UOp], number: Index) -> Scope:
    scope = Scope(builder)
    for axis, digit in reversed([*zip(axes, digits_of(number, [*map(extent_of, axes)]), strict=True)]):
        scope = scope.bind(axis, Binding(digit, digit))
    return scope


def dot_for(builder: Builder, schedule: Schedule, rows: UOp, columns: UOp) -> Dot:
    assert schedule.pipeline is not None
    sizes, threads = map(schedule.block, (rows, columns)), (schedule.count(a, Kind.LOCAL) for a in (rows, columns))
    return DOTS[schedule.pipeline.dots](builder, *sizes, *threads)


def feed_for(dot: Dot, pipeline: Pipeline, operand: UOp, sizes: dict[UOp, int], slots: int, is_left: bool) -> Feed:
    """`sizes` are the block's along the operand's own axis, and then along the reduction."""
    own, depth = sizes
    value = dot.staged(operand)
    along = lies_along(value, depth, own)
    across, length = (depth if along is own else own), sizes[along]
    if dot.by_groups and length > WIDEST_PANEL and along is own:  # the copy engine is fastest on whole lines of banks
        length += -length % WIDEST_PANEL
    sheet = Sheet.new(dot.builder, value, dot.layout(sizes[across], length, is_left), slots)
    return Feed(
        value, along, across, replace(sheet, turned=along is own), pipeline.copies, pipeline.paired and not is_left
    )


def outgoing_length(width: int) -> int:
    """How many columns of a block's 16-bit result the copy engine takes at a time: whole panels, in at most 32 KB."""
    return min(width, 96 if width % WIDEST_PANEL else 128)


def store_boxes(dot: Dot, value: UOp, access: UOp, axes: Sequence[UOp], corner: Corner, length: int) -> None:
    """The copy engine writes a tile that is shaped like the sums, `length` columns at a time, while the threads go on.

    `axes` are those of the tensor map of the `access`.
    """
    builder, layout = dot.builder, Layout(dot.height, length)
    sheet = Sheet.new(builder, value, layout)
    view, chunks = tensor_map(access, axes, layout.width, layout.lines), 8 * positions(dot.shape[1], 1)
    for start in range(0, dot.width, length):
        builder.issue(Await(queue=Queue.STORES, pending=0))
        builder.barrier()
        inside = nonnegative(chunks - start) & nonnegative(start + length - 1 - chunks)
        place = sheet.index(dot.rows, dot.columns - chunks + chunks % length + positions(dot.lanes, 0))
        builder.store(sheet.memory, place, value, inside)
        builder.issue(Publish())
        builder.barrier()
        for shift in range(0, min(length, dot.width - start), layout.width):
            sources = (sheet.memory, node_of(layout.unswizzled(0, shift)), view.memory)
            builder.issue(StoreBox(map=view), *sources, *corner.coordinates(axes, start + shift))
        builder.issue(Commit(queue=Queue.STORES))
