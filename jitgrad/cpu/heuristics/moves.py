"""The steps of a search on a CPU: given a schedule, its neighbours, each under a name that says what changed.

A name means the same change wherever it is made, so that a search can learn which moves pay.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, upper
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.schedule.analysis.contraction import Contraction, contiguous_axis, main_load
from jitgrad.schedule.costs import OP_COSTS
from jitgrad.schedule.legality import MAX_RUN
from jitgrad.schedule.loops import Kind, Place, Schedule
from jitgrad.schedule.ranges import distance, longest, points
from jitgrad.schedule.space import Space

Moves = Iterator[tuple[str, Schedule]]

MAX_WHOLE = 16
"""An axis up to this long may be unrolled whole."""
MAX_VECTORS = 7
"""Across a contraction's tile. A wider one loads more than it multiplies."""
MAX_COPY_GROWTH = 2
"""A copy ahead of the kernel may be this many times its source: room for padding, but not for every window."""


def moves_from(space: Space, schedule: Schedule) -> dict[str, Schedule]:
    """The kinds of move take turns, so that a search that is cut short has tried the likeliest of each."""
    kinds = (kind(space, schedule) for kind in (_CONTRACT_MOVES if schedule.contract else _SWEEP_MOVES))
    found: dict[Schedule, str] = {}
    for name, changed in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*kinds))):
        if changed != schedule and changed not in found and space.is_sensible(changed):
            found[changed] = name
    return {name: changed for changed, name in found.items()}


# For both families.


def _blocks(space: Space, schedule: Schedule) -> Moves:
    axes = [axis for axis in schedule.axes(Kind.SERIAL) if axis in space.axes.rows and space.tiles(schedule, axis) > 1]
    for scale in (2, 0.5, 0):
        for axis in sorted(axes, key=lambda axis: -points([axis])):
            blocks = min(max(int(space.blocks(schedule, axis) * scale), 1), space.tiles(schedule, axis))
            if blocks != space.blocks(schedule, axis):
                yield f"r{axis.arg} in {blocks} block{'s' * (blocks > 1)}", space.with_blocks(schedule, axis, blocks)


def _orders(space: Space, schedule: Schedule) -> Moves:
    """Swaps of neighbours. Loops of one pass, and loops that are never nested, have no order to speak of."""
    walked = schedule.axes(Kind.SERIAL, Kind.REDUCE)
    inner = [axis for axis in walked if space.tiles(schedule, axis) > space.blocks(schedule, axis)]
    rows, stored = space.axes.rows, space.axes.stored
    for lot in ((True, True), (False, True), (False, False)):
        for a, b in reversed(list(itertools.pairwise(x for x in inner if (x in rows, x in stored) == lot))):
            if any(a in nest and b in nest for nest in space.axes.nests):
                swapped = schedule.reorder(b, a)
                cut = schedule.contract and not lot[1]
                yield f"r{b.arg} outside r{a.arg}", space.with_depth(swapped, MAX_RUN) if cut else swapped
    for a, b in itertools.pairwise(axis for axis in schedule.axes(Kind.THREAD) if space.blocks(schedule, axis) > 1):
        yield f"tasks along r{b.arg} first", schedule.reorder(b, a, tasks=True)


def _switches(space: Space, schedule: Schedule) -> Moves:
    yield "no prefetch" if schedule.prefetch else "prefetch", replace(schedule, prefetch=not schedule.prefetch)
    if schedule.contract and space.target.cores > 1 and space.tasks(schedule) > 1:
        yield "threads" if schedule.serial else "one thread", replace(schedule, serial=not schedule.serial)


def _contractions(space: Space, schedule: Schedule) -> Moves:
    """The Contract family with each pair of axes for its register tile, the longest first."""
    if found := space.axes.contraction:
        sides = [found.own_axes(operand) for operand in found.operands]
        pairs = [*itertools.product(*sides), *itertools.product(*reversed(sides))]
        present = (space.row_axis(schedule), *space.vector_axes(schedule)) if schedule.contract else None
        for rows, columns in sorted(pairs, key=lambda pair: (-min(points(pair[1:]), 64), -points(pair[:1]))):
            if (rows, columns) != present and 2 * points([columns]) >= space.lanes:
                yield f"tile of r{rows.arg} by r{columns.arg}", _around_tile(space, found, schedule, rows, columns)


# For sweeps.


def _vector_axes(space: Space, schedule: Schedule) -> Moves:
    present = space.vector_axes(schedule)
    accesses = space.kernel.accesses
    for axis in sorted(
        space.axes.all, key=lambda a: sum(points(e.src[1].ranges) for e in accesses if distance(e, a) > 1)
    ):
        if axis not in present:
            changed = schedule
            for other in present:
                if any(axis in nest and other in nest for nest in space.axes.nests):
                    changed = space.with_tile(changed, other, 1, 1)
            changed = replace(changed, stages=tuple(s for s in changed.stages if s.place is not Place.PROGRAM))
            lanes = min(space.lanes, max(2, 1 << (longest(axis) - 1).bit_length()))
            if 4 * lanes >= space.lanes or not present:
                yield f"vectors along r{axis.arg}", space.with_tile(changed, axis, 2, lanes)
    for axis, scale in itertools.product(present, (0.5, 2)):
        if 1 < (lanes := int(schedule.count(axis, Kind.VECTOR) * scale)) < 2 * longest(axis):
            yield f"{lanes} lanes along r{axis.arg}", space.with_tile(schedule, axis, lanes=lanes)


def _unrolling(space: Space, schedule: Schedule) -> Moves:
    vectors = space.vector_axes(schedule)
    axes = dict.fromkeys([*vectors, *reversed(schedule.axes(Kind.SERIAL, Kind.REDUCE))])

    def counts(axis: UOp) -> Iterator[tuple[UOp, int]]:
        now, whole = schedule.count(axis, Kind.UPCAST), -(-longest(axis) // schedule.count(axis, Kind.VECTOR))
        wanted = [2 * now, now // 2, whole * (whole <= MAX_WHOLE), 4, now + 1, now - 1, 1]
        transposed = axis not in vectors and any(contiguous_axis(load) is axis for load in space.kernel.loads)
        for count in dict.fromkeys(wanted + [space.lanes] * transposed):
            if count != now and 1 <= count <= min(whole, 2 * MAX_WHOLE):
                yield axis, count

    for axis, count in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(counts, axes)))):
        unit = "vector" if axis in vectors else "row"
        yield f"{count} {unit}{'s' * (count > 1)} of r{axis.arg}", space.with_tile(schedule, axis, count)


def _tasks(space: Space, schedule: Schedule) -> Moves:
    now, cores = space.tasks(schedule), space.target.cores
    for tasks in dict.fromkeys((cores, 4 * now, 1, now // 2, 8 * cores) if cores > 1 else ()):
        if tasks and space.tasks(changed := space.with_tasks(schedule, tasks)) != now:
            yield f"{tasks} task{'s' * (tasks > 1)}", changed


def _sweep_stages(space: Space, schedule: Schedule) -> Moves:
    kernel, rows = space.kernel, space.axes.rows
    numbers = {node: number for number, node in enumerate(kernel.nodes)}
    for stage in schedule.stages:
        yield f"no stage of {stage.value.op.name.lower()} {numbers[stage.value]}", schedule.uncached(stage.value)
    for load, axis in itertools.product(kernel.loads, space.vector_axes(schedule)):
        if distance(load, axis) > 1 and _is_worth_copying(load) and not schedule.stage_of(load):
            yield f"m{load.src[0].arg.number} packed along r{axis.arg}", schedule.cache_read(load, Place.PROGRAM, axis)
    sweeps = [[node.src[0]] for node in kernel.folds if node.ranges == rows] + [[s.src[2] for s in kernel.body.src]]
    members = [{n for root in roots for n in root.toposort(lambda n: n.op in ELEMENTWISE)} for roots in sweeps]
    shared = [n for n in reversed(kernel.nodes) if n.op in OP_COSTS and sum(n in nodes for nodes in members) > 1]
    for node in [node for node in shared if node.ranges > rows and not schedule.stage_of(node)][:3]:
        yield f"{node.op.name.lower()} {numbers[node]} kept for the row", schedule.cache_read(node, Place.ROW)


def _is_worth_copying(value: UOp) -> bool:
    source = main_load(value)
    return source is not None and points(value.ranges) <= MAX_COPY_GROWTH * upper(source.src[0].arg.size)


# For contractions.


def _shapes(space: Space, rows: UOp, columns: UOp, lanes: int) -> list[tuple[int, int]]:
    """Register tiles as rows and vectors, best first by the multiply-adds for each load, less those wasted at edges."""
    length, across = points([rows]), -(-points([columns]) // lanes)
    shapes = set()
    for width in range(1, min(across, MAX_VECTORS) + 1):
        most = max(min((space.target.vector_registers - 1) // width - 1, length, MAX_WHOLE), 1)
        shapes |= {(most, width), (-(-length // -(-length // most)) if length else 1, width)}

    def loads(shape: tuple[int, int]) -> tuple[float, int]:
        height, width = shape
        return -(-length // height) * -(-across // width) * (height * width + height + 2 * width), width

    return sorted(shapes, key=loads) or [(1, 1)]


def _register_tiles(space: Space, schedule: Schedule) -> Moves:
    (columns,), rows = space.vector_axes(schedule), space.row_axis(schedule)
    if rows is None:
        return
    height, width = (schedule.count(axis, Kind.UPCAST) for axis in (rows, columns))
    lanes = schedule.count(columns, Kind.VECTOR)
    near = [(height - 1, width), (height + 1, width), (height - 2, width), (height // 2, width)]
    for shape in dict.fromkeys(_shapes(space, rows, columns, lanes)[:8] + near):
        if shape != (height, width) and 0 < shape[0] * shape[1] < space.target.vector_registers:
            changed = space.with_tile(space.with_tile(schedule, rows, shape[0]), columns, shape[1])
            yield "tile {}x{}".format(*shape), changed
    for other in schedule.axes(Kind.SERIAL):
        count = 2 if schedule.count(other, Kind.UPCAST) == 1 else 1
        if other not in (rows, columns) and count * height * width < space.target.vector_registers:
            yield f"{count} row{'s' * (count > 1)} of r{other.arg}", space.with_tile(schedule, other, count)
    if 2 * points([columns]) <= lanes * (2 * width - 1) + 1 and lanes > 2:
        yield f"{lanes // 2} lanes", space.with_tile(schedule, columns, 2 * width - 1, lanes // 2)


def _depths(space: Space, schedule: Schedule) -> Moves:
    now = space.depth(schedule)
    for depth in (MAX_RUN, 2 * now // 3, now // 3):
        if depth >= 32 and space.depth(changed := space.with_depth(schedule, depth)) != now:
            yield f"depth {space.depth(changed)}", changed


def _contract_stages(space: Space, schedule: Schedule) -> Moves:
    found, (columns,), rows = space.axes.contraction, space.vector_axes(schedule), space.row_axis(schedule)
    assert found is not None
    right = found.operand_along(columns)
    left, innermost = found.other(right), schedule.axes(Kind.REDUCE)[-1]
    layouts = [("columns", right, columns, True), ("rows", left, innermost, False)]
    for side, operand, axis, panels in layouts:
        present = schedule.stage_of(operand)
        yield f"{side} read in place", schedule.uncached(operand)
        for place in (Place.PROGRAM, Place.BLOCK) if _is_worth_copying(operand) else (Place.BLOCK,):
            if not present or present.place is not place:
                yield f"{side} packed for each {place.value}", space.with_copy(schedule, operand, place, axis, panels)
    if rows in left.ranges and rows and _is_worth_copying(left):
        yield "rows packed in panels", space.with_copy(schedule, left, Place.PROGRAM, rows, panels=True)
    yield "sums in registers", schedule.uncached(found.fold)
    yield "sums in scratch", space.with_sums(schedule)


def _around_tile(space: Space, found: Contraction, present: Schedule, rows: UOp, columns: UOp) -> Schedule:
    """A fair schedule around a register tile, for other moves to refine."""
    right = found.operand_along(columns)
    left, output = found.other(right), space.kernel.body.src[0]
    outer = sorted(space.axes.stored, key=lambda axis: (axis is columns, axis is rows, -distance(output, axis)))
    reduced = found.reduced_as_in(left)
    schedule = replace(space.axes.plain_contraction(), serial=present.serial, prefetch=present.prefetch)
    schedule = schedule.reorder(*outer, tasks=True).reorder(*outer).reorder(*reduced)
    height, width = _shapes(space, rows, columns, space.lanes)[0]
    schedule = schedule.vectorize(columns, space.lanes).unroll(columns, width).unroll(rows, height)
    schedule = space.with_depth(schedule, MAX_RUN)
    room = space.target.l2_bytes // (4 * found.fold.dtype.itemsize * space.depth(schedule))
    schedule = space.with_blocks(schedule, columns, -(-points([columns]) // max(room, 1)))
    for axis in reversed(outer[:-1]):  # a task takes as many rows as it has room for
        if axis in left.ranges and axis not in right.ranges and room > 1:
            schedule, room = space.with_blocks(schedule, axis, -(-points([axis]) // room)), room // points([axis])
    if space.tasks(schedule) < space.target.cores:
        schedule = space.with_tasks(schedule, space.target.cores)
    if not _is_plain_load(right) or distance(right, columns) != 1:
        place = Place.PROGRAM if _is_worth_copying(right) else Place.BLOCK
        schedule = space.with_copy(schedule, right, place, columns, panels=True)
    if not _is_plain_load(left):
        schedule = space.with_copy(schedule, left, Place.BLOCK, reduced[-1])
    return space.with_sums(schedule) if distance(output, columns) != 1 else schedule


def _is_plain_load(value: UOp) -> bool:
    return value.op is Ops.LOAD and value.src[2] is TRUE


def _as_sweep(space: Space, schedule: Schedule) -> Moves:
    """Without the Contract family's blocks, which a small or thin product may not repay."""
    rows, plain = space.row_axis(schedule), replace(space.axes.plain(), serial=schedule.serial)
    for axis in space.axes.all:
        if all(distance(load, axis) <= 1 for load in space.kernel.loads):
            changed = space.with_tile(plain, axis, 1 if axis in space.axes.reduced else 4, space.lanes)
            changed = space.with_tile(changed, rows, 4) if rows and rows is not axis else changed
            yield f"sweep along r{axis.arg}", space.with_tasks(changed, space.tasks(schedule))


_SWEEP_MOVES = (_unrolling, _tasks, _vector_axes, _sweep_stages, _orders, _contractions, _blocks, _switches)
_CONTRACT_MOVES = (_register_tiles, _contract_stages, _blocks, _orders, _depths, _contractions, _as_sweep, _switches)
