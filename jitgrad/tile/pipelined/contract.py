"""The Contract family on a GPU: a block's threads share a matrix of sums, fed through shared memory.

start the copies for the first few steps
for each of the block's tiles:
    for each run of steps:
        for each step:
            multiply what one slot holds, and start the copies for a later step
        add the sums to those in shared memory, if they are staged
    run the epilogue
"""

from __future__ import annotations

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import ceil_div, divide, maximum, minimum, nonnegative, upper
from jitgrad.ir.instructions import Await, Queue
from jitgrad.ir.payloads import Index
from jitgrad.ir.shapes import element_count
from jitgrad.schedule.analysis.matrices import Matrices, map_axes
from jitgrad.schedule.legality import MAX_RUN
from jitgrad.schedule.loops import Dots, Kind, Schedule
from jitgrad.schedule.ranges import extent_of
from jitgrad.tile.builder import Builder, State, positions, reduce
from jitgrad.tile.pipelined.feeds import Corner, Ring
from jitgrad.tile.pipelined.parts import bound_batch, dot_for, feed_for, in_bands, store_boxes
from jitgrad.tile.pipelined.sheets import PADDING, Layout, Sheet, Spread
from jitgrad.tile.scope import Scope

MOST_RUNS = 64
"""So many partial sums are added in float32, which drifts by about 1e-6. More need a float64 total."""
ROUNDED_RUN = 1 << 15
"""Tensor cores' sums that end up in 16 bits may run this long: they drift by a fraction of float16's rounding."""


def longest_run(matrices: Matrices, dots: Dots) -> int:
    """How many products are added in turn, before they join a total."""
    is_rounded = all(store.src[0].dtype in dtypes.HALVES for store in matrices.body.src)
    return ROUNDED_RUN if is_rounded and dots is not Dots.THREAD else MAX_RUN


def total_type(matrices: Matrices, dots: Dots) -> DType:
    """The dtype in which the runs are added up."""
    dtype = matrices.contraction.fold.dtype
    is_long = longest_run(matrices, dots) == MAX_RUN and upper(extent_of(matrices.depth)) > MOST_RUNS * MAX_RUN
    return dtypes.float64 if is_long and dtype.is_float else dtype


class PipelinedContract:
    def __init__(self, body: UOp, schedule: Schedule) -> None:
        assert schedule.pipeline is not None
        self.schedule, self.pipeline = schedule, schedule.pipeline
        self.pieces = *schedule.axes(Kind.UPCAST), schedule.axes(Kind.REDUCE)[-1]
        """The axes that carry the counts of the rows, the columns and the depth: the innermost of each."""
        self.matrices = found = Matrices.of(body, schedule.axes(Kind.THREAD, Kind.REDUCE), self.pieces[1])
        self.sizes = dict(zip((found.rows, found.columns, found.depth), map(schedule.block, self.pieces), strict=True))
        self.shares = schedule.count(self.pieces[2], Kind.GROUP)
        self.cluster = 1 + self.pipeline.paired
        """The blocks that share a tile, one above the other."""
        height, width = self.cluster * self.sizes[found.rows], self.sizes[found.columns]
        self.counts = [ceil_div(extent_of(found.rows), height), ceil_div(extent_of(found.columns), width)]
        self.tiles = element_count((*map(extent_of, found.batch), *self.counts))
        self.abreast = minimum(self.tiles, self.pipeline.blocks // self.cluster) if self.pipeline.blocks else self.tiles
        self.tasks = self.abreast * self.cluster
        staged = {stage.value.op is Ops.FOLD: stage for stage in schedule.stages}
        self.keeps_sums, self.outgoing = True in staged, staged.get(False)

    def lower(self, builder: Builder, task: Index) -> None:
        found, self.builder = self.matrices, builder
        self.dot = dot_for(builder, self.schedule, *self.pieces[:2])
        sizes = ({axis: self.sizes[axis] for axis in (own, found.depth)} for own in (found.rows, found.columns))
        sides = zip(found.operands, sizes, (self.pipeline.slots,) * 2, (True, False), strict=True)
        self.feeds = [feed_for(self.dot, self.pipeline, *side) for side in sides]
        task, self.rank = divide(task, self.cluster)
        turns = 1 if self.abreast == self.tiles else ceil_div(self.tiles - task, upper(self.abreast))
        steps = ceil_div(self._corner(task).scope.index(extent_of(found.depth)), self.sizes[found.depth])

        def corner_of(number: Index) -> Corner:
            turn, step = (0, number) if turns == 1 else divide(number, steps)
            corner = self._corner(task + turn * self.abreast)
            origins = {**corner.origins, found.depth: step * self.sizes[found.depth]}
            return Corner(corner.scope, origins, nonnegative(turns * steps - 1 - number))

        def one_tile(turn: Index, _: State) -> State:
            self._tile(self._corner(task + turn * self.abreast), turn * steps, steps)
            return ()

        self.ring = Ring(self.feeds, corner_of, self.pipeline.slots, int(self.dot.by_groups))
        builder.loop(0, turns, one_tile)
        self.ring.finish()
        if self.outgoing:
            builder.issue(Await(queue=Queue.STORES, pending=0))

    def _corner(self, tile: Index) -> Corner:
        found = self.matrices
        batch, tile = divide(tile, element_count(tuple(self.counts))) if found.batch else (0, tile)
        row, column = in_bands(tile, *self.counts)
        origins = {
            found.rows: (row * self.cluster + self.rank) * self.dot.height,
            found.columns: column * self.dot.width,
        }
        return Corner(bound_batch(self.builder, found.batch, batch), origins)

    def _sums(self, first: Index, stop: Index) -> UOp:
        depth = self.sizes[self.matrices.depth] // self.shares

        def step(number: Index, state: State) -> State:
            def work(slot: Index) -> State:
                left, right = (feed.sheet.slot(slot) for feed in self.feeds)
                sums = self.dot.multiply(state[0], left, right, self.dot.share * depth, depth)
                self.dot.settled((), pending=1)
                return (sums,)

            return self.ring.step(number, work)

        zeros = self.dot.zeros(self.matrices.contraction.fold.dtype)
        return self.dot.settled(self.builder.loop(first, stop, step, (zeros,)))[0]

    def _total(self, first: Index, steps: Index) -> UOp:
        """The runs of a sum that ends up in 16 bits are so long that their total may wait in registers, or spill."""
        fold, length = self.matrices.contraction.fold, ROUNDED_RUN // self.sizes[self.matrices.depth]
        if upper(steps) <= length or not fold.dtype.is_float:
            return self._sums(first, first + steps)

        def run(number: Index, state: State) -> State:
            return (state[0] + self._sums(first + number * length, first + minimum((number + 1) * length, steps)),)

        return self.builder.loop(0, ceil_div(steps, length), run, (self.dot.zeros(fold.dtype),))[0]

    def _tile(self, corner: Corner, first: Index, steps: Index) -> None:
        dot = self.dot
        if self.keeps_sums:
            return self._tile_in_runs(corner, first, steps)
        sums = self._total(first, steps)
        scope = self._epilogue(corner, sums, dot.rows, dot.columns, dot.lanes)
        if self.outgoing:
            (store,), found = self.matrices.body.src, self.matrices
            axes = map_axes(store, found.columns, found.rows)
            assert axes is not None and self.outgoing.width is not None
            store_boxes(dot, scope.value(store.src[2]), store, axes, corner, self.outgoing.width)
        else:
            scope.store(self.matrices.body.src)

    def _epilogue(self, corner: Corner, sums: UOp, rows: Index, columns: Index, lanes: int) -> Scope:
        found = self.matrices
        scope = corner.bind(corner.scope, found.rows, rows, self.dot.height)
        scope = corner.bind(scope, found.columns, columns, self.dot.width, positions(lanes, 0))
        scope.values[found.contraction.fold] = sums
        return scope

    def _tile_in_runs(self, corner: Corner, first: Index, steps: Index) -> None:
        """Short runs keep a long sum accurate. The epilogue also adds up the shares that threads took of each step."""
        builder, dot, fold = self.builder, self.dot, self.matrices.contraction.fold
        wide = total_type(self.matrices, self.pipeline.dots)
        sheet = Sheet.new(builder, fold.cast(wide), Layout(dot.height, dot.width, 1), self.shares)
        place = sheet.slot(dot.share).index(dot.rows, dot.columns + positions(dot.lanes, 0))
        length = longest_run(self.matrices, self.pipeline.dots) * self.shares // self.sizes[self.matrices.depth]
        whole = upper(steps) <= length

        def run(number: Index, _: State) -> State:
            stop = steps if whole else minimum((number + 1) * length, steps)
            sums = self._sums(first + number * length, first + stop).cast(wide)
            earlier = builder.load(sheet.memory, place, nonnegative(number - 1))
            builder.store(sheet.memory, place, sums if earlier.op is Ops.CONST else sums + earlier)
            return ()

        builder.loop(0, 1 if whole else maximum(ceil_div(steps, length), 1), run)
        builder.barrier()
        spread = Spread.over(builder, sheet.layout, PADDING)
        parts = sheet.slot(positions(self.shares, 3)).index(spread.line, spread.place + spread.lanes)
        sums = reduce(Ops.ADD, builder.load(sheet.memory, parts), [3]).cast(fold.dtype)
        self._epilogue(corner, sums, *spread).store(self.matrices.body.src)
