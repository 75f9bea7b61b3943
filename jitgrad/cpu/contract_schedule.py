"""The CPU's schedule for a contraction: the register tile, the blocks for the caches, and what to stage where."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jitgrad.cpu.tasks import FORK_CYCLES, cut, tile_count
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, upper
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.target import Target
from jitgrad.schedule.contraction import COPY_COST, Contraction, contiguous_axis, main_load, move_cost
from jitgrad.schedule.cost import OP_COSTS
from jitgrad.schedule.loops import Kind, Loop, Place, Schedule, Stage
from jitgrad.schedule.plan import Kernel, varies_by_block
from jitgrad.schedule.ranges import distance, extent_of, nodes_of, points, stride_of

MAX_RUN = 512
"""Products summed in one register before they join a total, which bounds the error at about 4e-6."""
FMA_LATENCY = 4
MAX_ROWS = 14
"""More rows than this no longer have an address register each."""
MAX_FUSED_EPILOGUE = 6
"""A longer epilogue is not worth repeating for each register of the tile."""


@dataclass(frozen=True)
class RegisterTile:
    """`height` rows of the axis `rows`, by `width` vectors along `columns`."""

    rows: UOp
    columns: UOp
    height: int
    width: int


class ContractPlanner:
    def __init__(
        self, kernel: Kernel, contraction: Contraction, target: Target, constants: frozenset[UOp], may_pack: bool
    ) -> None:
        self.kernel, self.contraction, self.target, self.may_pack = kernel, contraction, target, may_pack
        self.itemsize = contraction.fold.dtype.itemsize
        self.lanes = target.vector_bytes // self.itemsize
        self.output = kernel.body.src[0]
        self.constant = {
            o
            for o in contraction.operands
            if may_pack and constants.issuperset(nodes_of(o, Ops.MEMORY)) and not varies_by_block(o)
        }
        self.tile, self.cycles = min(self._tiles(), key=lambda found: found[1])
        self.right = contraction.operand_along(self.tile.columns)
        self.left = contraction.other(self.right)

    def _tiles(self) -> Iterator[tuple[RegisterTile, float]]:
        """Each tile that fits the registers, with the cycles that the kernel would take."""
        contraction, registers = self.contraction, self.target.vector_registers
        depth = points(contraction.reduced)
        for right in contraction.operands:
            for columns in contraction.own_axes(right):
                vectors = tile_count(columns, self.lanes)
                moves = (
                    vectors
                    * points(self.output.bound_ranges)
                    / max(points([columns]), 1)
                    * move_cost(self.output, columns)
                )
                if right not in self.constant:
                    moves += vectors * points(right.ranges - {columns}) * move_cost(main_load(right), columns)
                for rows in contraction.own_axes(contraction.other(right)):
                    others, length = points(contraction.fold.ranges - {rows, columns}), points([rows])
                    for width in range(1, min(vectors, 6) + 1):
                        for height in range(1, min((registers - 1) // width - 1, MAX_ROWS, max(length, 1)) + 1):
                            each = length // height * _step_cycles(height, width) + _step_cycles(length % height, width)
                            steps = -(-vectors // width) * others * (depth + 2 * FMA_LATENCY)
                            yield RegisterTile(rows, columns, height, width), steps * each + moves / 2

    def _in_place(self, operand: UOp) -> bool:
        return (
            operand.op is Ops.LOAD
            and operand.src[2] is TRUE
            and all(
                stride_of(operand, axis) is not None
                for axis in (*self.contraction.reduced, self.tile.rows, self.tile.columns)
            )
        )

    def _reduction_blocks(self) -> dict[UOp, int]:
        """The reduced axes, outermost first, with their blocks. A block is one run of sums."""
        source = main_load(self.left)
        axes = sorted(
            self.contraction.reduced, key=lambda axis: (points([axis]) >= 8, -distance(source, axis) if source else 0)
        )
        blocks, room = {}, MAX_RUN
        for axis in reversed(axes):
            longest = max(upper(extent_of(axis)), 1)
            parts = -(-longest // room)
            blocks[axis] = -(-longest // parts) if parts < 2**16 else room
            if parts > 1 and room >= 4 * self.lanes:
                blocks[axis] = min(room, -(-blocks[axis] // self.lanes) * self.lanes)
            room = room // blocks[axis] if parts == 1 else 1
        return {axis: blocks[axis] for axis in axes}

    def _stages_right(self, depth: int) -> bool:
        if not self._in_place(self.right) or distance(self.right, self.tile.columns) != 1:
            return True
        width = self.tile.width * self.lanes
        step = min(distance(self.right, axis) for axis in self.contraction.reduced)
        if self.right in self.constant:
            return step > width or points([self.tile.columns]) % width != 0
        reuse = points(self.contraction.own_axes(self.left)) / self.tile.height
        ragged = extent_of(self.tile.columns) % width != 0 and self.target.vector_registers < 32
        scattered = step > 2 * width and step * depth * self.itemsize > 2 * self.target.l1_bytes
        return reuse > 3 and (ragged or scattered)

    def _stages_left(self, depth: int) -> bool:
        if not self._in_place(self.left):
            return True
        step = min(distance(self.left, axis) for axis in self.contraction.reduced) * self.itemsize
        panels = points(self.contraction.own_axes(self.right)) / (self.tile.width * self.lanes)
        return step >= 1024 and step * depth > self.target.l2_bytes // 2 and panels > 3

    def _copy_axes(self, value: UOp, axis: UOp) -> UOp | None:
        """The axis to transpose against when staging `value` along `axis`."""
        source = main_load(value)
        across = contiguous_axis(source)
        turned = source and distance(source, axis) > 4 and across and points([across]) >= 4
        return across if turned and across and not across.src[0].ranges else None

    def _blocks(self, depth: int, right_cost: float, left_cost: float, keeps_sums: bool) -> dict[UOp, int]:
        """How many tiles of each outer axis a task takes: the cut that costs least in traffic and in idle threads."""
        tile, contraction, cores = self.tile, self.contraction, self.target.cores
        steps = dict.fromkeys(sorted(contraction.fold.ranges, key=lambda a: (-distance(self.output, a), a.arg)), 1)
        steps |= {tile.rows: tile.height, tile.columns: tile.width * self.lanes}
        own = [set(contraction.own_axes(operand)) for operand in (self.left, self.right)]
        batch = {axis: 1 for axis in steps if axis not in own[0] | own[1]}
        groups = [
            batch,
            *(
                {a: steps[a] for a in sorted(steps, key=lambda a: a in (tile.rows, tile.columns)) if a in axes}
                for axes in own
            ),
        ]
        options = [_cuts(group, cores) for group in groups]
        if any(axis in other.src[0].ranges for axis in batch for other in contraction.reduced):
            options[0] = [(dict.fromkeys(batch, 1), points(batch), 1)]
        room = self.target.l2_bytes // (4 * self.itemsize)
        whole = math.prod(option[0][1] * option[0][2] for option in options)
        total_depth = points(contraction.reduced)
        best: tuple[float, dict[UOp, int]] = (math.inf, {})
        for batch_counts, batch_blocks, together in options[0]:
            for row_counts, row_blocks, height in options[1]:
                for column_counts, column_blocks, width in options[2]:
                    tasks = batch_blocks * row_blocks * column_blocks
                    traffic = together * total_depth * (width * right_cost + height * left_cost) / self.lanes
                    each = self.cycles * together * height * width / whole + traffic + 40
                    time = each * (-(-tasks // cores) + 0.1 * (cores > 1)) + FORK_CYCLES * (tasks > 1) / 2
                    held = [width * depth * (together if right_cost > 2 else 1)]
                    held += [together * height * width] * keeps_sums + [together * height * depth] * (left_cost > 2)
                    time *= 1 + sum(max(0, size / room - 1) * (0.05 if size < 2 * room else 10) for size in held)
                    if time < best[0]:
                        best = time, batch_counts | row_counts | column_counts
        return best[1]

    def schedule(self) -> Schedule:
        tile, fold, width = self.tile, self.contraction.fold, self.tile.width * self.lanes
        reduction = self._reduction_blocks()
        depth = math.prod(reduction.values())
        after = {
            n
            for store in self.kernel.body.src
            for n in store.src[2].toposort(lambda n: n is not fold and n.op in ELEMENTWISE)
        }
        keeps_sums = (
            any(upper(extent_of(axis)) > block for axis, block in reduction.items())
            or sum(OP_COSTS.get(node.op, 0) for node in after if node.ranges) > MAX_FUSED_EPILOGUE
            or any(
                distance(access, tile.columns) > 1
                for access in (*self.kernel.body.src, *after)
                if access.op in (Ops.LOAD, Ops.STORE)
            )
        )
        stages_right, stages_left = self._stages_right(depth), self._stages_left(depth)
        right_cost = (
            2.0
            if not stages_right or self.right in self.constant
            else move_cost(main_load(self.right), tile.columns) / 2
        )
        left_cost = 2.0 if not stages_left or self.left in self.constant else COPY_COST / 2
        counts = self._blocks(depth, right_cost, left_cost, keeps_sums)
        steps = dict.fromkeys(counts, 1) | {tile.rows: tile.height, tile.columns: width}

        def place(operand: UOp) -> Place:
            repeats = math.prod(-(-tile_count(a, steps[a]) // counts[a]) for a in counts if a not in operand.ranges)
            whole = self.may_pack and not any(axis.src[0].ranges for axis in operand.ranges)
            return Place.PROGRAM if whole and (operand in self.constant or repeats > 4) else Place.BLOCK

        stages = []
        if stages_right:
            stages.append(
                Stage(self.right, place(self.right), tile.columns, width, self._copy_axes(self.right, tile.columns))
            )
        if stages_left:
            along = list(reduction)[-1]
            if points([along]) < self.lanes // 2:
                along = max(
                    self.left.ranges,
                    key=lambda axis: (axis is contiguous_axis(main_load(self.left)), points([axis]), axis.arg),
                )
            stages.append(Stage(self.left, place(self.left), along, None, self._copy_axes(self.left, along)))
        if keeps_sums:
            along = contiguous_axis(self.output) or tile.columns
            along = along if points([along]) >= 4 else tile.columns
            stages.append(Stage(fold, Place.BLOCK, along, None, None if along is tile.columns else tile.columns))

        order = sorted(counts, key=lambda axis: (axis is tile.columns, axis is tile.rows))
        if width * depth * self.itemsize <= self.target.l1_bytes // 2:  # a panel stays in the first cache
            order = sorted(order, key=lambda axis: (axis not in self.right.ranges, axis is tile.columns))
        loops = [Loop(axis, Kind.THREAD) for axis in counts]
        loops += (Loop(axis, Kind.REDUCE) for axis in reduction)
        loops += (Loop(axis, Kind.SERIAL, counts[axis]) for axis in order)
        loops += (Loop(axis, Kind.REDUCE, block) for axis, block in reduction.items())
        loops += (Loop(tile.rows, Kind.UPCAST, tile.height), Loop(tile.columns, Kind.UPCAST, tile.width))
        return Schedule((*loops, Loop(tile.columns, Kind.VECTOR, self.lanes)), tuple(stages), contract=True)


def _step_cycles(height: int, width: int) -> float:
    """One step of the reduction on a tile: two multiply-adds or two loads a cycle, and a vector from L2 in two."""
    if not height:
        return 0
    return max(height * width / 2, (height + width) * 0.6, 2 * width, FMA_LATENCY) + 0.03 * (height + 2 * width) + 0.2


def _cuts(steps: dict[UOp, int], cores: int) -> list[tuple[dict[UOp, int], int, int]]:
    """Ways to cut some axes: the tiles of each in a block, the number of blocks, and the elements in one."""
    found = {}
    tiles = math.prod(tile_count(axis, step) for axis, step in steps.items())
    for pieces in sorted(
        {1, 3, 6, 12, 3 * cores, tiles} | {cores << p for p in range(3)} | {2**p for p in range(tiles.bit_length())}
    ):
        counts = cut(steps, pieces)
        blocks = math.prod(-(-tile_count(axis, steps[axis]) // count) for axis, count in counts.items())
        size = math.prod(min(count * steps[axis], max(points([axis]), 1)) for axis, count in counts.items())
        found[blocks] = counts, blocks, size
    return list(found.values())
