"""A GPU's schedule for a contraction: its units, the block's tile, the pipeline, and what is packed ahead."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import upper
from jitgrad.ir.instructions import CHUNK_BYTES, DOT_DEPTH, GROUP
from jitgrad.ir.limits import register_limit
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import WARP
from jitgrad.schedule.analysis.contraction import Contraction, contiguous_axis, main_load
from jitgrad.schedule.analysis.matrices import Matrices, copies_for, lies_along, map_axes, run_length, units_for
from jitgrad.schedule.legality import MAX_RUN
from jitgrad.schedule.loops import Dots, Kind, Loop, Pipeline, Place, Schedule, Stage
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import as_laid_out, distance, estimate, extent_of, narrowed, nodes_of, points, stride_of
from jitgrad.tile.pipelined.contract import longest_run, total_type
from jitgrad.tile.pipelined.dots import DOTS
from jitgrad.tile.pipelined.feeds import SHORTEST_COPY
from jitgrad.tile.pipelined.parts import outgoing_length
from jitgrad.tile.pipelined.sheets import PADDING, WIDEST_PANEL

SMALLEST_SIDE = 16
LEAST_FILL = 1 / 16
"""A product that fills less of the smallest tile runs as a plain reduction."""
PACKING_REUSE = 512
"""An operand that threads would have to stage is packed ahead if each element meets this many of the other's."""
MOST_SLOTS = 8
LINE_BYTES, SECTOR_BYTES = 128, 32
ALIGNMENT_BYTES = 3072
"""What aligning its memories may cost a block."""
SPARE_REGISTERS = 56
"""For addresses, masks and the operands in use."""

# A multiprocessor's rates for each cycle, fitted to timings on an H100.
MULTIPLY_ADDS = {Dots.THREAD: 128, Dots.WARP: 1024, Dots.GROUP: 2048}
SHARED_BYTES = 128
CACHE_BYTES = 52
STRADDLING = 2.1
"""How much longer it takes to fetch rows that do not start a sector of the cache."""
# And its delays, in cycles.
MEMORY_LATENCY = 800
STEP_CYCLES = {Dots.THREAD: 200, Dots.WARP: 250, Dots.GROUP: 0}
COPY_CYCLES = 3
GROUP_START_CYCLES = 1000
"""To fetch the tensor maps, and to fill and drain the deeper pipeline."""
PAIR_START_CYCLES = 2800
BUSY_GROUP_CYCLES = {False: 260, True: 220}
"""What a step costs warpgroups beyond its products, once the card is busy for long: alone, and in pairs."""


class Tiling(NamedTuple):
    """A block's `height` by `width` sums over `down` by `across` threads, `shares` times over; `depth` steps a slot."""

    dots: Dots
    height: int
    width: int
    depth: int
    down: int
    across: int
    shares: int = 1

    @property
    def threads(self) -> int:
        return self.down * self.across * self.shares

    @property
    def sums(self) -> int:
        """How many sums each thread holds."""
        return self.height * self.width // (self.down * self.across)

    @property
    def lag(self) -> int:
        return int(self.dots is Dots.GROUP)

    def pieces(self, rows: UOp, columns: UOp) -> list[Loop]:
        lanes = DOTS[self.dots].lanes
        return [
            Loop(rows, Kind.LOCAL, self.down),
            Loop(columns, Kind.LOCAL, self.across),
            Loop(rows, Kind.UPCAST, self.height // self.down),
            Loop(columns, Kind.UPCAST, self.width // (self.across * lanes)),
            Loop(columns, Kind.VECTOR, lanes),
        ]


def _thread_tilings() -> Iterator[Tiling]:
    sides = (16, 32, 64, 128)
    for height, width, (rows, columns) in itertools.product(sides, sides, ((2, 4), (4, 4), (8, 4), (8, 8))):
        down, across = height // rows, width // columns
        if WARP <= down * across <= 256:
            shares = 256 // (down * across)
            depth = max(16, shares * (8 if rows * columns > 32 else 16))
            yield Tiling(Dots.THREAD, height, width, depth, down, across, shares)
    yield from (Tiling(Dots.THREAD, 128, width, 16, 16, 16) for width in (192, 256))
    yield Tiling(Dots.THREAD, 32, 32, 16, 8, 8)  # for batches of small matrices


def _warp_tilings() -> Iterator[Tiling]:
    for (rows, columns), down, across in itertools.product(
        ((16, 16), (16, 32), (32, 32), (64, 32), (64, 64)), (1, 2, 4), (1, 2, 4)
    ):
        shares = max(4 // (down * across), 1)
        for depth in (
            (64 * shares, 128 * shares)[: 1 + (rows * down <= 32 and shares < 4)] if down * across <= 8 else ()
        ):
            yield Tiling(Dots.WARP, rows * down, columns * across, depth, 8 * down, 4 * across, shares)


def _group_tilings() -> Iterator[Tiling]:
    for height, width in itertools.product((64, 128), range(256, 0, -32)):
        yield Tiling(Dots.GROUP, height, width, 4 * DOT_DEPTH, height // 2, GROUP // WARP)


TILINGS = {Dots.THREAD: [*_thread_tilings()], Dots.WARP: [*_warp_tilings()], Dots.GROUP: [*_group_tilings()]}


@dataclass(frozen=True)
class _Operand:
    """How an operand reaches shared memory: in runs of `aligned` bytes, and `direct` if not through registers."""

    itemsize: int
    aligned: int
    direct: bool
    boxed: bool
    turned: bool
    even: bool = True
    """Whether its addresses are a constant apart, and so need no registers of their own."""
    packing: Stage | None = None

    @property
    def run(self) -> int:
        """The elements in one access."""
        return max(min(self.aligned, CHUNK_BYTES) // self.itemsize, 1)


class Choice(NamedTuple):
    cycles: float
    tiling: Tiling
    slots: int
    blocks: int
    paired: bool
    resident: int
    outgoing: int
    """The columns of the result that the copy engine takes at a time, if it does."""


class PipelinePlanner:
    def __init__(
        self, kernel: Kernel, contraction: Contraction, target: Target, constants: frozenset[UOp], may_pack: bool
    ) -> None:
        self.contraction, self.target, self.constants, self.may_pack = contraction, target, constants, may_pack
        self.store = kernel.body.src[0]
        stored = sorted(self.store.bound_ranges, key=lambda axis: -distance(self.store, axis))
        own = [axis for axis in stored if any(axis in contraction.own_axes(each) for each in contraction.operands)]
        right = contraction.operand_along(own[-1])
        self.operands = contraction.other(right), right
        self.roles = [self._in_order([axis for axis in own if axis in each.ranges], each) for each in self.operands]
        # The sum follows the larger operand's memory. A constant one can be packed to suit the other.
        changing = [each for each in self.operands if not constants.issuperset(nodes_of(each, Ops.MEMORY))]
        source = main_load(max(changing or self.operands, key=lambda each: points(each.ranges)))
        self.reduced = as_laid_out(contraction.reduced, source)
        self.stored = [*(axis for axis in stored if axis not in own), *self.roles[0], *self.roles[1]]
        self.matrices = found = Matrices.of(kernel.body, self.stored + self.reduced, own[-1])
        self.sizes = [max(points([axis]), 1) for axis in (found.rows, found.columns, found.depth)]
        self.units = units_for(self.operands, target)
        self.sources = [self._source(side) for side in (0, 1)]
        (store, *others) = found.body.src
        whole = extent_of(found.columns) % (CHUNK_BYTES // 2) == 0 and store.src[0].dtype.itemsize == 2
        self.boxes_out = whole and not others and map_axes(store, found.columns, found.rows) is not None

    def _in_order(self, axes: list[UOp], operand: UOp) -> list[UOp]:
        """An operand's own axes run as the result's do, unless the last is a window's taps and a long sum follows.

        It then matters more that the operand is read in whole vectors, as an image is by its weights' gradient.
        """
        along, is_long = contiguous_axis(main_load(operand)), points(self.contraction.reduced) >= MAX_RUN
        if along and is_long and points(axes[-1:]) < SMALLEST_SIDE // 2 <= points([along]):
            return sorted(axes, key=lambda axis: axis is along)
        return axes

    @property
    def is_worthwhile(self) -> bool:
        rows, columns, depth = (min(size / SMALLEST_SIDE, 1) for size in self.sizes)
        return rows * columns * depth >= LEAST_FILL

    def _source(self, side: int) -> _Operand:
        found, on_cores = self.matrices, self.units != [Dots.THREAD]
        own, value = (found.rows, found.columns)[side], found.operands[side]
        value = narrowed(value) if on_cores else value
        along, itemsize = lies_along(value, found.depth, own), value.dtype.itemsize
        aligned, copies = run_length(value, along, LINE_BYTES) * itemsize, self.target.is_ampere_or_later
        direct = value.op is Ops.LOAD and aligned >= SHORTEST_COPY and copies
        awkward = narrowed(value).op is not Ops.LOAD or (aligned < CHUNK_BYTES and on_cores)
        least_reuse = (
            PACKING_REUSE if awkward else math.inf if on_cores or aligned >= CHUNK_BYTES else 4 * PACKING_REUSE
        )
        if (awkward or aligned < SECTOR_BYTES) and (stage := self._packing(side, on_cores, least_reuse)):
            direct = copies and stage.value.dtype is value.dtype
            return _Operand(itemsize, (stage.width or 1) * itemsize, direct, on_cores, not on_cores, packing=stage)
        boxed = map_axes(value, along, own if along is found.depth else found.depth) is not None
        even = all(stride_of(load, found.depth) is not None for load in nodes_of(value, Ops.LOAD))
        return _Operand(itemsize, aligned, direct, boxed, along is own, even)

    def _packing(self, side: int, on_cores: bool, least_reuse: float) -> Stage | None:
        """In whole lines of the cache. A convolution's windows are not packed: they overlap."""
        value = narrowed(self.operands[side])
        memories, axes = nodes_of(value, Ops.MEMORY), self.reduced if on_cores else self.roles[side]
        pays = self.constants.issuperset(memories) or self.sizes[1 - side] >= least_reuse
        overlaps = points(value.ranges) > 2 * max((estimate(memory.arg.size) for memory in memories), default=0)
        if not self.may_pack or not pays or overlaps or any(axis.src[0].ranges for axis in value.ranges):
            return None
        widths = (size // value.dtype.itemsize for size in (LINE_BYTES, CHUNK_BYTES))
        fitting = (w for w in widths if extent_of(axes[-1]) % w == 0 or (len(axes) == 1 and points(axes) >= 2 * w))
        return next((Stage(value, Place.PROGRAM, axes[-1], width) for width in fitting), None)

    def _keeps_sums(self, tiling: Tiling) -> bool:
        long = upper(extent_of(self.matrices.depth)) > MAX_RUN == longest_run(self.matrices, tiling.dots)
        return tiling.shares > 1 or (long and self.contraction.fold.dtype.is_float)

    def _step_cycles(self, tiling: Tiling, paired: bool, turns: int) -> float:
        """What bounds a step: the units, shared memory, or the way from the second cache."""
        dots, height, width, depth, down, across, _ = tiling
        itemsize, copying, fetched = self.sources[0].itemsize, 0.0, 0.0
        if dots is Dots.THREAD:  # a pair of threads shares each read, and issuing it takes a multiply-add's turn
            read = (height * across + width * down) // 2
            busy = (height * width + read) * depth / MULTIPLY_ADDS[dots] * max(itemsize // 4, 1)
        else:
            read = height * across // 4 + width * down // (32 if dots is Dots.GROUP else 8)
            busy = height * width * depth / MULTIPLY_ADDS[dots]
            busy += BUSY_GROUP_CYCLES[paired] * tiling.lag * (turns > 1)
            width += -width % WIDEST_PANEL * (tiling.lag and self.sources[1].turned)
        for side, size, each in zip((height, width / (1 + paired)), self.sizes, self.sources, strict=False):
            if not (each.boxed and dots is Dots.GROUP):
                copying += side * depth / (each.run * WARP) * (COPY_CYCLES if each.direct else 2 * COPY_CYCLES)
            straddles = each.aligned < SECTOR_BYTES and dots is not Dots.THREAD
            fetched += min(side, size) * min(depth, self.sizes[2]) * itemsize * (STRADDLING if straddles else 1)
        return max(max(busy, read * depth * itemsize / SHARED_BYTES) + copying, fetched / CACHE_BYTES)

    def _shared_bytes(self, tiling: Tiling, outgoing: int) -> tuple[int, int]:
        """Bounds on what one slot takes, and on the rest."""
        dots, height, width, depth, *_ = tiling
        lines = height + width + (-width % WIDEST_PANEL if dots is Dots.GROUP else 0)
        slot = lines * depth + (
            PADDING * (max(height, depth) // 2 + max(width, depth) // 4) if dots is Dots.THREAD else 0
        )
        sums = (width + PADDING) * tiling.shares * total_type(self.matrices, dots).itemsize * self._keeps_sums(tiling)
        return slot * self.sources[0].itemsize, height * (2 * outgoing + sums) + ALIGNMENT_BYTES

    def _registers(self, tiling: Tiling) -> int:
        """For the sums, the operands on their way through, and the addresses."""
        words, registers = max(self.contraction.fold.dtype.itemsize // 4, 1), SPARE_REGISTERS
        for side, each in zip((tiling.height, tiling.width), self.sources, strict=True):
            elements = side * tiling.depth // tiling.threads
            registers += elements * words * (not each.direct) + (1 + 2 * each.direct) * elements // each.run * (
                not each.even
            )
        return registers + tiling.sums * words

    def choice(self, tiling: Tiling, paired: bool = False) -> Choice | None:
        """The pipeline that suits a tiling, and the cycles that the kernel would take. None if it does not fit."""
        target, (dots, height, width, depth, *_), registers = self.target, tiling, self._registers(tiling)
        direct = all(each.direct for each in self.sources)
        boxed = dots is Dots.GROUP and all(each.boxed for each in self.sources)
        outgoing = outgoing_length(width) * (dots is Dots.GROUP and self.boxes_out)
        (slot, rest), fewest, room = self._shared_bytes(tiling, outgoing), 2 + tiling.lag, target.max_scratch_bytes
        if registers > register_limit(tiling.threads, target) or rest + fewest * slot > room or paired > boxed:
            return None
        sides = (height << paired, width, depth)
        down, across, steps = (-(-size // side) for size, side in zip(self.sizes, sides, strict=True))
        turns = -(-(points(self.matrices.batch) * down * across << paired) // target.cores)
        fitting = min(target.registers_per_core // (registers * tiling.threads), room // (rest + (fewest + 1) * slot))
        resident = 1 if boxed else max(min(turns, fitting, target.threads_per_core // tiling.threads), 1)
        useful = min(steps * (turns if boxed else 1) + tiling.lag, MOST_SLOTS) * direct
        slots = max(min((room // resident - rest) // slot, useful), fewest)
        work, latency = self._step_cycles(tiling, paired, turns), MEMORY_LATENCY / (slots - tiling.lag - 1)
        delay = max(STEP_CYCLES[dots] + work, latency) if direct else work + latency
        ending = 4 * height * (width + -width % WIDEST_PANEL * tiling.lag) * (1 + tiling.shares) / SHARED_BYTES
        alone = steps * delay + ending + MEMORY_LATENCY * (not boxed)
        cycles = max(turns * (steps * work + ending), -(-turns // resident) * alone)
        cycles += (MEMORY_LATENCY + GROUP_START_CYCLES) * boxed + PAIR_START_CYCLES * paired
        return Choice(cycles, tiling, slots, target.cores * boxed, paired, resident, outgoing)

    def choices(self) -> list[Choice]:
        """From the best down."""
        tilings = (tiling for dots in self.units for tiling in TILINGS[dots])
        found = (self.choice(each, paired) for each in tilings for paired in (False, True)[: 1 + each.lag])
        return sorted(filter(None, found), key=lambda choice: choice.cycles)

    def schedule(self, choice: Choice) -> Schedule:
        tiling, depth = choice.tiling, self.reduced[-1]
        pieces = tiling.pieces(self.roles[0][-1], self.roles[1][-1])
        loops = (
            *(Loop(axis, Kind.THREAD) for axis in self.stored),
            *pieces[:2],
            *(Loop(axis, Kind.REDUCE) for axis in self.reduced),
            Loop(depth, Kind.GROUP, tiling.shares),
            Loop(depth, Kind.REDUCE, tiling.depth // tiling.shares),
            *pieces[2:],
        )
        stages = [each.packing for each in self.sources if each.packing]
        if self._keeps_sums(tiling):
            stages.append(Stage(self.contraction.fold, Place.BLOCK, self.roles[1][-1]))
        elif choice.outgoing:
            stages.append(Stage(self.store.src[2], Place.BLOCK, self.roles[1][-1], choice.outgoing))
        copies = copies_for(tiling.dots, self.target)
        pipeline = Pipeline(tiling.dots, copies, choice.slots, choice.blocks, choice.paired, choice.resident)
        return Schedule(loops, tuple(stages), contract=True, pipeline=pipeline, cycles=int(choice.cycles))


def propose_contraction(
    kernel: Kernel, contraction: Contraction, target: Target, constants: frozenset[UOp], may_pack: bool
) -> Schedule | None:
    """None if the kernel is better run as a plain reduction."""
    planner = PipelinePlanner(kernel, contraction, target, constants, may_pack)
    return planner.schedule(choices[0]) if planner.is_worthwhile and (choices := planner.choices()) else None
