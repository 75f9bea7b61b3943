"""The CPU's schedule for a contraction: the register tile, the blocks for the caches, and what to stage where.

The right operand is the one that is read as vectors, along the tile's columns. The left one is broadcast.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, upper
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.target import Target
from jitgrad.ir.uop import toposort
from jitgrad.schedule.analysis.contraction import (
    COPY_COST,
    SHORT_AXIS_COST,
    Contraction,
    contiguous_axis,
    main_load,
    may_be_short,
    move_cost,
    reduction_in_blocks,
    transposed_against,
    writing_axis,
)
from jitgrad.schedule.costs import OP_COSTS
from jitgrad.schedule.legality import MAX_RUN
from jitgrad.schedule.loops import Kind, Loop, Place, Schedule, Stage
from jitgrad.schedule.plan import Kernel, varies_by_block
from jitgrad.schedule.ranges import (
    distance,
    extent_of,
    fewest_points,
    is_fixed,
    is_open,
    narrowed,
    new_range,
    nodes_of,
    points,
    stride_of,
)
from jitgrad.schedule.tasks import FORK_CYCLES, cut, tile_count
from jitgrad.tile.contract import narrows_last_panel

FMA_LATENCY = 4
MAX_HEIGHT, MAX_WIDTH = 14, 6
"""More rows than this no longer have an address register each."""
MAX_FUSED_EPILOGUE = 6
"""A longer epilogue is not worth repeating for each register of the tile."""
READ_CYCLES = 2
"""To bring a vector in from the shared cache."""
SHARING_CYCLES = 6
"""To bring it from another core."""
TASK_CYCLES = 40
MAX_RESTAGING = 4
"""An operand that more tasks than this would each stage is staged once, by a kernel of its own."""
OPEN_BLOCK = 128
"""How much of a run-time axis of the register tile a task takes: enough to hide fetching the other operand again."""
_ACCESSES = (Ops.LOAD, Ops.STORE)


@dataclass(frozen=True)
class RegisterTile:
    """`height` steps of the axis `rows`, by `width` vectors along `columns`."""

    rows: UOp
    columns: UOp
    height: int
    width: int


class Side(NamedTuple):
    """The rows or the vectors that register tiles cover. Unless it `is_fixed`, `length` is the most in a task."""

    length: int
    is_fixed: bool

    @staticmethod
    def of(axis: UOp, lanes: int) -> Side:
        length = tile_count(axis, lanes)
        return Side(min(length, -(-OPEN_BLOCK // lanes)) if may_be_short(axis) else length, is_fixed(axis))

    def tiles(self, size: int, narrows: bool = True) -> list[tuple[int, int]]:
        """How many tiles of which size cover it."""
        whole, left = divmod(self.length, size)
        if self.is_fixed:
            return [(whole, size), (1, left)] if left and narrows else [(whole + bool(left), size)]
        half = max(size // 2, 1)
        return [(whole, size), (-(-left // half), half)]


class Cut(NamedTuple):
    """Some axes cut into `blocks` of `size` elements, each of so many tiles along each axis."""

    tiles: dict[UOp, int]
    blocks: int
    size: int


class ContractPlanner:
    def __init__(
        self, kernel: Kernel, contraction: Contraction, target: Target, constants: frozenset[UOp], may_pack: bool
    ) -> None:
        self.kernel, self.contraction, self.target, self.may_pack = kernel, contraction, target, may_pack
        self.itemsize = contraction.fold.dtype.itemsize
        self.lanes = target.vector_bytes // self.itemsize
        self.output = kernel.body.src[0]
        fixed = (each for each in contraction.operands if constants.issuperset(nodes_of(each, Ops.MEMORY)))
        whole = (each for each in fixed if all(map(is_fixed, each.ranges)) and not varies_by_block(each))
        self.constant = set(whole if may_pack else ())
        self.tile, self.cycles = min(self._tiles(), key=lambda found: found[1])
        self.panel = self.tile.width * self.lanes
        self.right = contraction.operand_along(self.tile.columns)
        self.left = contraction.other(self.right)
        self.source = narrowed(self.right)
        """The right operand as memory holds it: 16-bit floats are widened in registers, a vector at a time."""
        self.reduction = reduction_in_blocks(contraction.reduced_as_in(self.left), MAX_RUN, self.lanes)
        """The reduced axes, outermost first, with their blocks. A block is one run of sums."""
        self.depth = math.prod(self.reduction.values())
        self.in_parts = any(upper(extent_of(axis)) > block for axis, block in self.reduction.items())

    def _tiles(self) -> Iterator[tuple[RegisterTile, float]]:
        """The best tile for each pair of axes, with the cycles that the kernel would take."""
        contraction = self.contraction
        steps = points(contraction.reduced) + 2 * FMA_LATENCY
        accesses = [
            each for each in self._epilogue() if each.op in _ACCESSES and each.src[1].ranges == contraction.fold.ranges
        ]
        for right in contraction.operands:
            rows_in_memory = sorted(contraction.own_axes(contraction.other(right)), key=self._distance_in_output)
            for columns, (rank, rows) in itertools.product(contraction.own_axes(right), enumerate(rows_in_memory)):
                vectors = tile_count(columns, self.lanes)
                moves = points(contraction.fold.ranges - {columns}) * sum(move_cost(each, columns) for each in accesses)
                if right not in self.constant:
                    moves += points(right.ranges - {columns}) * move_cost(main_load(right), columns)
                down, across = Side.of(rows, 1), Side.of(columns, self.lanes)
                cycles, height, width = _best_shape(down, across, self.target.vector_registers)
                cycles *= tile_count(rows, 1) / down.length * vectors / across.length
                cycles *= points(contraction.fold.ranges - {rows, columns}) * steps * (1 + 0.05 * rank)
                cycles *= 1 + SHORT_AXIS_COST * (may_be_short(rows) + may_be_short(columns))
                yield RegisterTile(rows, columns, height, width), cycles + vectors * moves / 2

    def _distance_in_output(self, axis: UOp) -> tuple[int, int]:
        return distance(self.output, axis), axis.arg

    # What is staged.

    def _reduction_step(self, operand: UOp) -> int | None:
        """How far apart an operand's elements lie along the reduction; None unless it can be read where it lies."""
        axes = (*self.reduction, self.tile.rows, self.tile.columns)
        if operand.op is not Ops.LOAD or operand.src[2] is not TRUE or None in (stride_of(operand, a) for a in axes):
            return None
        return min(distance(operand, axis) for axis in self.reduction)

    def _stages_right(self) -> bool:
        step = self._reduction_step(self.source)
        if step is None or distance(self.source, self.tile.columns) != 1:
            return True
        ragged = extent_of(self.tile.columns) % self.panel != 0
        if self.right in self.constant:
            return step > self.panel or ragged
        scattered = step > 2 * self.panel and self._overflows(step)
        masks_are_slow = self.target.vector_bytes < 64
        reuse = points(self.contraction.own_axes(self.left)) / self.tile.height
        return reuse > 3 and (scattered or (ragged and masks_are_slow))

    def _stages_left(self) -> bool:
        if (step := self._reduction_step(self.left)) is None:
            return True
        return self._overflows(step) and points(self.contraction.own_axes(self.right)) > 3 * self.panel

    def _overflows(self, step: int) -> bool:
        """Whether a block of the reduction, read where it lies, is spread too wide to stay in the second cache."""
        return step * self.depth * self.itemsize > self.target.l2_bytes * 3 // 4

    def _epilogue(self) -> list[UOp]:
        stores = self.kernel.body.src
        return [*toposort((store.src[2] for store in stores), lambda node: node.op in ELEMENTWISE), *stores]

    def _keeps_sums(self) -> bool:
        accesses = (node for node in self._epilogue() if node.op in _ACCESSES)
        long = sum(OP_COSTS.get(node.op, 0) for node in self._epilogue() if node.ranges) > MAX_FUSED_EPILOGUE
        return self.in_parts or long or any(distance(access, self.tile.columns) > 1 for access in accesses)

    def _streams(self) -> bool:
        """Whether packed weights pass through once, panel by panel, while the left operand stays in the cache."""
        rows = points(map(self._planned, self.contraction.own_axes(self.left)))
        weights = points(self.right.ranges) * self.itemsize
        stays = rows * self.depth * self.itemsize <= self.target.l2_bytes // 2
        return self.right in self.constant and stays and weights > self.target.l2_bytes // 4

    def _skims(self) -> bool:
        """Whether a large right operand is read in place, panel by panel, with little work to hide that."""
        large = points(self.right.ranges) * self.itemsize > 2 * self.target.l2_bytes * self.target.cores
        return large and not self._stages_right() and points(self.contraction.own_axes(self.left)) <= 3 * MAX_HEIGHT

    def _stage(self, operand: UOp, axis: UOp, width: int | None, tiles: dict[UOp, int]) -> Stage:
        steps = self._steps()
        tasks = math.prod(-(-tile_count(a, steps[a]) // count) for a, count in tiles.items() if a not in operand.ranges)
        whole = self.may_pack and not any(each.src[0].ranges for each in operand.ranges)
        place = Place.PROGRAM if whole and (operand in self.constant or tasks > MAX_RESTAGING) else Place.BLOCK
        if operand is self.right and place is Place.PROGRAM:
            operand = self.source
        elif narrowed(operand) is not operand and (operand in self.constant or self._is_larger(operand)):
            place = Place.BLOCK  # widening at each broadcast is slow, and a whole copy of weights is twice their size
        source = main_load(operand)
        across = transposed_against(operand, axis)
        turned = source and across and distance(source, axis) > 4 and not across.src[0].ranges
        return Stage(operand, place, axis, width, across if turned else None)

    def _is_larger(self, operand: UOp) -> bool:
        return points(operand.ranges) >= points(self.contraction.other(operand).ranges)

    def _stages(self, tiles: dict[UOp, int]) -> Iterator[Stage]:
        columns = self.tile.columns
        if self._stages_right():
            yield self._stage(self.right, columns, self.panel, tiles)
        if self._stages_left():
            along, source = list(self.reduction)[-1], contiguous_axis(main_load(self.left))
            if points([along]) < self.lanes // 2:
                along = max(self.left.ranges, key=lambda axis: (axis is source, points([axis]), axis.arg))
            yield self._stage(self.left, along, None, tiles)
        if self._keeps_sums():
            along = writing_axis(self.output, columns)
            yield Stage(self.contraction.fold, Place.BLOCK, along, None, None if along is columns else columns)

    # The tasks.

    def _steps(self) -> dict[UOp, int]:
        """The register tile's size along each axis of the result, outermost first."""
        tiled = {self.tile.rows: self.tile.height, self.tile.columns: self.panel}
        others = sorted(self.contraction.fold.ranges - tiled.keys(), key=self._distance_in_output, reverse=True)
        return dict.fromkeys(others, 1) | tiled

    def _best_cut(self) -> dict[UOp, int]:
        """How many tiles of each axis a task takes: the cut that costs least in traffic and in idle threads."""
        contraction, cores, steps = self.contraction, self.target.cores, self._steps()
        rows, columns = ({a: steps[a] for a in steps if a in contraction.own_axes(o)} for o in (self.left, self.right))
        batch = dict.fromkeys((axis for axis in steps if axis not in rows and axis not in columns), 1)
        planned = {axis: self._planned(axis) for axis in steps}
        options = [_cuts({planned[a]: n for a, n in group.items()}, cores) for group in (batch, rows, columns)]
        for place, axis in ((1, self.tile.rows), (2, self.tile.columns)):
            if may_be_short(axis) and len(options[3 - place]) > 1:  # the other side must keep the threads busy
                options[place] = options[place][:1]
        if any(axis.src[0].ranges for axis in self.reduction):  # each task has a part of the reduction
            options[0] = options[0][-1:]
        if self._streams():
            options[2] = options[2][-1:]
        copies = [
            staged and operand not in self.constant
            for operand, staged in ((self.left, self._stages_left()), (self.right, self._stages_right()))
        ]
        left_cycles = COPY_COST / 2 if copies[0] else READ_CYCLES
        right_cycles = move_cost(main_load(self.right), self.tile.columns) / 2 if copies[1] else READ_CYCLES
        whole, room = points(contraction.fold.ranges), self.target.l2_bytes // (4 * self.itemsize)
        share = points(planned.values()) / max(whole, 1)
        length, keeps_sums = points(self.reduction) / self.lanes, self._keeps_sums()

        def time(cuts: tuple[Cut, ...]) -> float:
            (_, _, together), (_, _, height), (_, _, width) = cuts
            tasks = math.prod(each.blocks for each in cuts)
            traffic = together * length * (width * right_cycles + height * left_cycles)
            each = self.cycles * together * height * width / max(whole, 1) + traffic + TASK_CYCLES
            held = (
                width * self.depth * (together if copies[1] else 1),
                height * self.depth * together * copies[0],
                height * width * together * keeps_sums,
            )
            crowding = sum(max(0, size / room - 1) * (0.05 if size < 2 * room else 10) for size in held)
            rounds = -(-tasks // cores) + 0.1 * (cores > 1)  # a late thread delays the others by part of a task
            shared = 0 if tasks == 1 else self._shared_elements(cuts) * share / self.lanes * SHARING_CYCLES / cores
            return (each * rounds + shared + FORK_CYCLES * (tasks > 1) / 2) * (1 + crowding)

        best = {axis: n for each in min(itertools.product(*options), key=time) for axis, n in each.tiles.items()}
        return {axis: best[planned[axis]] for axis in (*batch, *rows, *columns)}

    def _planned(self, axis: UOp) -> UOp:
        """An axis at the length that its tasks are cut for. One that turns out longer makes more such tasks."""
        if not is_open(axis):
            return axis
        is_tiled = may_be_short(axis) and axis in (self.tile.rows, self.tile.columns)
        return new_range(axis.arg, OPEN_BLOCK if is_tiled else fewest_points([axis]))

    def _shared_elements(self, cuts: tuple[Cut, ...]) -> int:
        """What passes between cores, given that the kernels before and after give each core a run of whole rows."""
        batches, rows, _ = (each.blocks for each in cuts)
        if batches >= self.target.cores:
            return 0
        if batches * rows % self.target.cores == 0:
            return 0 if self.right in self.constant else points(self.right.ranges)
        return points(self.left.ranges) + points(self.contraction.fold.ranges)

    def schedule(self) -> Schedule:
        tile, tiles = self.tile, self._best_cut()
        order = sorted(tiles, key=lambda axis: (axis is tile.columns, axis is tile.rows))
        if self.panel * self.depth * self.itemsize <= self.target.l1_bytes // 2:  # a panel stays in the first cache
            order.sort(key=lambda axis: (axis not in self.right.ranges, axis is tile.columns))
        loops = (
            *(Loop(axis, Kind.THREAD) for axis in tiles),
            *(Loop(axis, Kind.REDUCE) for axis in self.reduction),
            *(Loop(axis, Kind.SERIAL, tiles[axis]) for axis in order),
            *(Loop(axis, Kind.REDUCE, block) for axis, block in self.reduction.items()),
            Loop(tile.rows, Kind.UPCAST, tile.height),
            Loop(tile.columns, Kind.UPCAST, tile.width),
            Loop(tile.columns, Kind.VECTOR, self.lanes),
        )
        return Schedule(loops, tuple(self._stages(tiles)), contract=True, prefetch=self._streams() or self._skims())


@cache
def _best_shape(rows: Side, vectors: Side, registers: int) -> tuple[float, int, int]:
    """The cycles of one step of the reduction over so many rows and vectors, with the best tile's height and width."""

    def cycles(height: int, width: int) -> float:
        across = vectors.tiles(width, narrows_last_panel(vectors.length, width))
        copies = list(itertools.product(rows.tiles(height), across))  # each is compiled
        return sum(m * n * _step_cycles(h, w) for (m, h), (n, w) in copies) * (1 + 0.005 * len(copies))

    widths, tallest = range(1, min(vectors.length, MAX_WIDTH) + 1), min(MAX_HEIGHT, max(rows.length, 1))
    shapes = ((h, w) for w in widths for h in range(1, min((registers - 1) // w - 1, tallest) + 1))
    return min((cycles(height, width), height, width) for height, width in shapes)


def _step_cycles(height: int, width: int) -> float:
    """One step of the reduction on a tile: two multiply-adds or two loads a cycle, and a vector from L2 in two."""
    busy = max(height * width / 2, (height + width) * 0.6, READ_CYCLES * width, FMA_LATENCY)
    return busy + 0.03 * (height + 2 * width) + 0.2


def _cuts(steps: dict[UOp, int], cores: int) -> list[Cut]:
    """Ways to cut some axes, from none to the finest."""
    found = {}
    most = math.prod(tile_count(axis, step) for axis, step in steps.items())
    powers = (2**power for power in range(most.bit_length()))
    for pieces in sorted({3, 6, 12, *powers, *(cores * rounds for rounds in (1, 2, 3, 4)), most}):
        tiles = cut(steps, pieces)
        blocks = math.prod(-(-tile_count(axis, steps[axis]) // count) for axis, count in tiles.items())
        size = math.prod(min(count * steps[axis], max(points([axis]), 1)) for axis, count in tiles.items())
        found[blocks] = Cut(tiles, blocks, size)
    return [found[blocks] for blocks in sorted(found)]
