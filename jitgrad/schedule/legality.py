"""Whether a schedule fits a kernel: all that building its tiles takes for granted, each rule with its reason."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from jitgrad.errors import ScheduleError
from jitgrad.ir import Ops, UOp
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.attention import Chain
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.analysis.matrices import copies_for, units_for
from jitgrad.schedule.arena import aligned
from jitgrad.schedule.loops import Copies, Dots, Kind, Pipeline, Place, Schedule, Stage
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import kept_extent, longest, narrowed, nodes_of

MAX_RUN = 512
"""Products summed in one register before they join a total, which bounds the error at about 4e-6."""
MAX_TILE_ROWS = 512
"""Registers for one value. Each is an instruction in every operation on it, and a 7 by 7 window of 8 vectors fits."""

_DEPTH = {Kind.THREAD: 0, Kind.SERIAL: 1, Kind.REDUCE: 1, Kind.UPCAST: 2, Kind.LOCAL: 2, Kind.GROUP: 2, Kind.VECTOR: 3}
_OF_BLOCKS = (Kind.LOCAL, Kind.GROUP)


def check_schedule(kernel: Kernel, schedule: Schedule, target: Target) -> None:
    """Raise ScheduleError, with the reason, unless the schedule gives the kernel's answer on the target."""
    if reason := objection(Axes(kernel), schedule, target):
        raise ScheduleError(reason)


def objection(axes: Axes, schedule: Schedule, target: Target) -> str | None:
    """The first rule that a schedule breaks. Each lot of rules may rely on those before it."""
    if schedule.pipeline:
        return next(_pipeline_faults(axes, schedule, schedule.pipeline, target), None)
    family = _contract_faults if schedule.contract else _sweep_faults
    for faults in (_form_faults, _order_faults, _tile_faults, _thread_faults, _stage_faults, family, _size_faults):
        for reason in faults(axes, schedule, target):
            return reason
    return None


def tile_size(schedule: Schedule, axis: UOp) -> int:
    """The steps of an axis in one register tile, over all the threads of a GPU's block."""
    return math.prod(schedule.count(axis, kind) for kind in (Kind.UPCAST, *_OF_BLOCKS, Kind.VECTOR))


def tile_rows(schedule: Schedule, axes: Iterable[UOp]) -> int:
    """The registers that a value takes if it varies along these axes."""
    return math.prod(schedule.count(axis, Kind.UPCAST) for axis in axes)


def reduction_blocks(axes: Axes, schedule: Schedule) -> int:
    return math.prod(-(-longest(axis) // schedule.block(axis)) for axis in axes.reduced)


def scratch_bytes(axes: Axes, schedule: Schedule) -> int:
    """A bound on what a thread's stages take."""
    cut = schedule.axes(Kind.THREAD) + (axes.reduced if schedule.contract else [])
    lanes = max((schedule.count(axis, Kind.VECTOR) for axis in axes.all), default=1)

    def held(stage: Stage, axis: UOp) -> int:
        step = tile_size(schedule, axis)
        if stage.place is Place.ROW and axis in axes.rows:
            return step * (2 if step > 1 else 1)  # the remainder's code has scratch of its own
        whole = kept_extent(axis) if stage.place is Place.ROW else longest(axis)
        length = schedule.block(axis) if axis in cut and stage.place is Place.BLOCK else whole
        step = max(step, lanes, stage.width or 1) if axis is stage.axis else step
        return length + step - 1

    stages = (stage for stage in schedule.stages if stage.place is not Place.PROGRAM)
    return sum(aligned(math.prod(held(s, a) for a in s.value.ranges) * s.value.dtype.itemsize) for s in stages)


def _name(axis: UOp) -> str:
    return f"r{axis.arg}"


def _form_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    if schedule.contract and axes.contraction is None:
        yield "the kernel is not one sum of products, so it cannot run as a contraction"
    for loop in schedule.loops:
        if loop.axis not in axes.all:
            yield f"{_name(loop.axis)} is not an axis of the kernel"
        if loop.kind in _OF_BLOCKS and not target.is_gpu:
            yield f"a CPU has no {loop.kind.value} loops"
        if loop.count is not None and (type(loop.count) is not int or loop.count < 1):
            yield f"a loop over {_name(loop.axis)} must have a whole number of passes from 1 up, not {loop.count!r}"
    depths = [_DEPTH[loop.kind] for loop in schedule.loops]
    if depths != sorted(depths):
        yield "thread loops come first, then serial and reduce loops, then upcast, local and group loops, then vectors"
    for axis in axes.all:
        pieces = [loop for loop in schedule.loops if loop.axis is axis]
        walks = [loop.kind for loop in pieces if _DEPTH[loop.kind] < 2]
        forms = [[Kind.SERIAL], [Kind.THREAD, Kind.SERIAL]]
        forms = forms if axis in axes.stored else [[Kind.REDUCE] * (1 + schedule.contract)]
        if walks not in forms:
            wanted = ", or ".join(" then ".join(kind.value for kind in form) for form in forms)
            yield f"the loops over {_name(axis)} must be {wanted}"
        if [loop.count is None for loop in pieces] != [True] + [False] * (len(pieces) - 1):
            yield f"each loop over {_name(axis)} but the first needs a count, and the first has none"


def _order_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    order = schedule.axes(Kind.SERIAL, Kind.REDUCE)
    for axis in schedule.axes(Kind.THREAD):
        if axis in axes.scanned:
            yield f"{_name(axis)} cannot be parallel: each step of a scan needs the one before"
        if axis in axes.in_order:
            yield f"{_name(axis)} cannot be parallel: its writes may collide"
        if axis not in axes.rows:
            yield f"{_name(axis)} cannot be parallel: its steps share a reduction or a store"
    if [axis for axis in order if axis in axes.in_order] != list(axes.in_order):
        yield "the axes along which writes may collide must keep their order"
    for axis in order if not schedule.contract else ():
        for other in axis.src[0].ranges:
            if order.index(other) > order.index(axis):
                yield f"{_name(axis)} must be inside {_name(other)}, which decides its extent"


def _tile_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    for axis in axes.all:
        lanes = schedule.count(axis, Kind.VECTOR)
        if lanes & (lanes - 1) or lanes > target.vector_bytes:
            yield f"a vector must have a power of two of lanes, up to {target.vector_bytes}, not {lanes}"
        stores_in_turn = axis is axes.unrollable_in_order and not target.is_gpu
        if tile_size(schedule, axis) > 1 and axis in axes.in_order and not stores_in_turn:
            yield f"{_name(axis)} must run one step at a time: its writes may collide"
        if tile_size(schedule, axis) > 1 and axis in axes.deciding:
            yield f"{_name(axis)} must run one step at a time: it decides another axis's extent"
        if schedule.count(axis, Kind.UPCAST) > 1 and axis in axes.scanned:
            yield f"{_name(axis)} cannot be unrolled: a scan takes one vector at a time"
    vectors = {axis for axis in axes.all if schedule.count(axis, Kind.VECTOR) > 1}
    for nest in axes.nests:
        if len(nest & vectors) > 1:
            yield f"{' and '.join(sorted(map(_name, nest & vectors)))} meet, so only one of them can be a vector"


def _thread_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    if not target.is_gpu:
        return
    if schedule.contract:
        yield "a contraction on a GPU needs a pipeline"
    pieces = [loop for loop in schedule.loops if loop.kind in _OF_BLOCKS]
    for loop in pieces:
        if (loop.count or 0).bit_count() != 1 or sum(other.axis is loop.axis for other in pieces) > 1:
            yield f"{_name(loop.axis)} can have one loop over a block's threads, with a power of two of passes"
        if (loop.kind is Kind.LOCAL) != (loop.axis in axes.rows):
            yield f"{_name(loop.axis)} cannot be {loop.kind.value}: rows are local, and what lies in a row is a group's"
    grouped = frozenset(schedule.axes(Kind.GROUP))
    if len({schedule.count(axis, Kind.GROUP) for axis in grouped}) > 1:
        yield "all group loops run on the same threads, so they need the same count"
    for nest in axes.nests:
        if len(nest & grouped) > 1:
            yield f"{' and '.join(sorted(map(_name, nest & grouped)))} meet, so a group can share only one of them"
    if schedule.threads > target.max_threads or 1 < schedule.threads < target.warp_size:
        yield f"a block has at most {target.max_threads} threads, in whole warps, not {schedule.threads}"
    if schedule.prefetch or any(stage.place is Place.ROW for stage in schedule.stages):
        yield "a GPU keeps a row in its register tile, and neither stages nor prefetches it"


def _stage_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    if len({stage.value for stage in schedule.stages}) < len(schedule.stages):
        yield "a value is staged twice"
    for stage in schedule.stages:
        value = stage.value
        if value not in axes.kernel.nodes or not (value.op in ELEMENTWISE or value.op in (Ops.LOAD, Ops.FOLD)):
            yield "only a value that the kernel loads or computes can be staged"
        if any(value in axis.toposort() for axis in axes.all):
            yield "a part of an axis's extent cannot be staged"
        if stage.place is Place.ROW:
            continue
        if stage.axis not in value.ranges or stage.across not in {None, *value.ranges} - {stage.axis}:
            yield "a stage lies along one of its value's axes, and is transposed against another if any"
        if stage.width is not None and stage.width < 1:
            yield f"a panel must be at least one element wide, not {stage.width}"
        if stage.place is Place.PROGRAM and nodes_of(value, Ops.FOLD, Ops.SCAN):
            yield "a reduction cannot be staged ahead of its kernel"
        if stage.place is Place.PROGRAM and any(axis.src[0].ranges for axis in value.ranges):
            yield "a value cannot be staged ahead of its kernel while one of its extents depends on another axis"


def _sweep_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    for stage in schedule.stages:
        if stage.place is Place.BLOCK:
            yield "only a contraction stages blocks"
        if stage.place is Place.ROW and (axes.kernel.is_ordered or not stage.value.ranges > axes.rows):
            yield "a value kept for a row must vary along every row axis, and along the row"


def _contract_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    assert axes.contraction is not None
    fold, vectors = axes.contraction.fold, schedule.axes(Kind.VECTOR)
    if len(vectors) != 1 or schedule.count(vectors[0], Kind.VECTOR) == 1:
        yield "a contraction needs one vector axis"
    for axis in axes.reduced:
        if tile_size(schedule, axis) > 1:
            yield f"a contraction's register tile holds results, so it cannot include the reduced {_name(axis)}"
    for axis in axes.deciding:
        if axis not in schedule.axes(Kind.THREAD) or schedule.block(axis) > 1:
            yield f"a task must take one step of {_name(axis)}, which decides another axis's extent"
    run, blocks = math.prod(min(schedule.block(a), longest(a)) for a in axes.reduced), reduction_blocks(axes, schedule)
    if fold.dtype.is_float and run > MAX_RUN:
        yield f"a run of {run} products would lose accuracy: the most is {MAX_RUN}"
    if fold.dtype.is_float and blocks > MAX_RUN and 4 * run < MAX_RUN:
        yield f"adding up {blocks} runs of only {run} products would lose accuracy"
    if blocks > 1 and not schedule.stage_of(fold):
        yield "a reduction in several blocks needs its sums staged"
    for stage in schedule.stages:
        if stage.place is Place.ROW:
            yield "a contraction has no rows to keep a value for"
        if stage.place is Place.BLOCK:
            yield from _block_faults(axes, schedule, stage, vectors[0])
        elif stage.value.op is not Ops.LOAD and narrowed(stage.value) not in map(narrowed, axes.contraction.operands):
            yield "a contraction stages only its operands and its loads ahead"


def _block_faults(axes: Axes, schedule: Schedule, stage: Stage, columns: UOp) -> Iterator[str]:
    assert axes.contraction is not None
    is_operand = stage.value in axes.contraction.operands
    if not is_operand and stage.value is not axes.contraction.fold:
        yield "a contraction stages only its operands and its sums for a block"
    if not axes.deciding.isdisjoint((stage.axis, stage.across)):
        yield "a block cannot be copied along an axis that decides another's extent"
    if stage.width and (not is_operand or stage.axis is not columns or stage.width != tile_size(schedule, columns)):
        yield "a block's panels must be an operand's, along the vector axis, and as wide as the register tile"


def _pipeline_faults(axes: Axes, schedule: Schedule, pipeline: Pipeline, target: Target) -> Iterator[str]:
    """The tile verifier checks what it takes of shared memory and of registers."""
    chain = Chain.find(axes.kernel.body)
    found = axes.contraction if schedule.contract else chain
    if not target.is_gpu or found is None:
        yield "only a contraction, or a chain of two, on a GPU has a pipeline"
        return
    if pipeline.dots not in units_for(found.operands, target):
        yield f"{target.name} cannot multiply these operands by {pipeline.dots.value}"
    if pipeline.copies not in (Copies.PLAIN, copies_for(pipeline.dots, target)):
        yield f"{target.name} has no {pipeline.copies.value} copies for these units"
    if schedule.threads.bit_count() != 1 or not target.warp_size <= schedule.threads <= target.max_threads:
        yield f"a block has a power of two of warps, up to {target.max_threads} threads, not {schedule.threads} threads"
    if pipeline.slots < (fewest := 2 + (pipeline.dots is Dots.GROUP)):
        yield f"copies cannot run ahead in {pipeline.slots} slots: the fewest is {fewest}"
    if (pipeline.blocks or pipeline.paired) and (chain or pipeline.copies is not Copies.BOXES):
        yield "only a contraction that the copy engine feeds can run in pairs, or take tiles in turn"


def _size_faults(axes: Axes, schedule: Schedule, target: Target) -> Iterator[str]:
    if (rows := max(tile_rows(schedule, nest) for nest in axes.nests)) > MAX_TILE_ROWS:
        yield f"a register tile of {rows} rows would make too much code: the most is {MAX_TILE_ROWS}"
    if (needed := scratch_bytes(axes, schedule)) > target.max_scratch_bytes:
        yield f"its stages may need {needed:,} bytes of scratch, and a thread has {target.max_scratch_bytes:,}"
