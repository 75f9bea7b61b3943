"""The Map, Rows and Ordered families: for each row, sweeps that reduce and then sweeps that store.

A Map kernel has no reductions. Each reduction runs as soon as the ranges that it varies with are bound, in one sweep
with its siblings.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, ceil_div, index_of, maximum, minimum, tested_index, upper
from jitgrad.ir.payloads import Index, Reduction, Write
from jitgrad.schedule.costs import OP_COSTS
from jitgrad.schedule.loops import Kind, Place, Schedule
from jitgrad.schedule.ranges import (
    dense_strides,
    extent_of,
    is_open,
    kept_extent,
    nodes_of,
    offset,
    points,
    row_axes,
    stride_of,
)
from jitgrad.tile.accumulate import Accumulator, BlockedSum, FirstMaximum, filled
from jitgrad.tile.builder import (
    CACHE_LINE,
    Builder,
    State,
    expand,
    positions,
    reduce,
    shape_of,
)
from jitgrad.tile.picking import PREFETCH_BYTES, fetch_rows, picked_rows, store_in_turn, walk_where
from jitgrad.tile.scope import Scope
from jitgrad.tile.threads import Exchanges, across, running
from jitgrad.tile.walk import Binding, Block, Interior, Remainder, Tile, Walk, interior_of, tiles_of

RUN_LENGTH = 32
"""How many floats are added in turn before they join a wider total. 32 times 0.1 is within 3e-7 in float32."""
MAX_SPLIT_NODES = 300
"""A longer kernel is not written twice more to run its interior without masks."""


def stored_in_passing(body: UOp) -> dict[UOp, UOp]:
    """Each store of the very terms of a reduction over a row, with that reduction, whose sweep can make it too."""
    rows, folds = row_axes(body), nodes_of(body, Ops.FOLD)
    if len(body.src) < 2 or nodes_of(body, Ops.SCAN) or any(rows.intersection(node.bound_ranges) for node in folds):
        return {}
    read = {load.src[0] for load in nodes_of(body, Ops.LOAD)}
    plain = (each for each in body.src if each.arg == Write() and each.src[3] is TRUE and each.src[0] not in read)
    return {
        store: node
        for store, node in itertools.product(plain, folds)
        if node.ranges == rows and {*store.bound_ranges} == rows.union(node.bound_ranges)
        if node.src[0] is store.src[2] and not nodes_of(store.src[1], Ops.FOLD)
    }


class Sweeps:
    def __init__(
        self, body: UOp, schedule: Schedule, blocks: Mapping[UOp, Block], longest: Mapping[UOp, int] | None = None
    ) -> None:
        """`longest` bounds run-time extents."""
        self.body, self.schedule, self.blocks, self.longest = body, schedule, blocks, longest or {}
        self.tiles = tiles_of(schedule)
        self.in_blocks = schedule.threads > 1
        self.exchanges: Exchanges = {}
        self.grouped = schedule.axes(Kind.GROUP)
        self.order = schedule.axes(Kind.SERIAL, Kind.REDUCE)
        nodes = body.toposort()
        self.conditions = [node for node in nodes if tested_index(node) is not None and len(nodes) <= MAX_SPLIT_NODES]
        self.scan = next((node for node in nodes if node.op is Ops.SCAN), None)
        self.in_order = set(body.src[0].bound_ranges[: body.src[0].arg.ordered])
        self.rows = row_axes(body) - set(self.scan.src[1:] if self.scan else ())
        self.sifted = self._sifted_axes()
        self.picked = picked_rows(nodes) if schedule.prefetch else []
        self.fetched: set[Scope] = set()
        self.passing = {} if self.in_blocks else stored_in_passing(body)

    def lower(self, builder: Builder) -> None:
        """Rows of a run-time length are written for each kind of length, and the first kind that fits runs."""

        def run(schedule: Schedule, longest: Mapping[UOp, int], _: Index, state: State) -> State:
            sweeps = Sweeps(self.body, schedule, self.blocks, longest)
            sweeps._nest(Scope(builder), self.rows.difference(self.sifted), self.body.src, sweeps._row)
            return state

        done: Index = 0
        for schedule, longest in self._kinds_of_length():
            fits: Index = 1
            for axis, most in longest.items():
                fits = minimum(fits, maximum(most + 1 - extent_of(axis), 0))
            if done != 1:
                builder.loop(done, fits, partial(run, schedule, longest))
            done = fits

    def _kinds_of_length(self) -> list[tuple[Schedule, dict[UOp, int]]]:
        """Rows whose sums need no wider total, those whose stages have room, and all others; each with its limits."""
        staged = (stage.value for stage in self.schedule.stages if stage.place is Place.ROW)
        kept = {a: kept_extent(a) for a in self._ordered({a for value in staged for a in value.ranges} - self.rows)}
        summed = {axis for node in nodes_of(self.body, Ops.FOLD) if _is_float_sum(node) for axis in node.bound_ranges}
        vectors = [axis for axis in self._ordered(summed - self.rows) if self.tiles[axis].lanes > 1]
        runs = {a: RUN_LENGTH * self.tiles[a].size for a in vectors if is_open(a) and not a.src[0].ranges}
        short = {axis: min(most, kept_extent(axis)) for axis, most in runs.items()}
        kinds = [(self.schedule, kept), (replace(self.schedule, stages=()), {})]
        return [(self.schedule, kept | short), *kinds] if short and not self.in_blocks else kinds

    def _sifted_axes(self) -> list[UOp]:
        """If a CPU's scatter has one flag for each row: the axis that the flags vary along, and those of a row."""
        mask, place = self.body.src[0].src[3], max(map(self.order.index, self.in_order), default=len(self.order))
        axes = self.order[place:] if len(self.order) > place + 1 and not self.in_blocks else []
        is_flag = all(self.tiles[axis].size == 1 for axis in mask.ranges | self.in_order)
        return (
            axes if is_flag and mask.ranges.intersection(axes) == set(axes[:1]) and set(axes[1:]) <= self.rows else []
        )

    def _ordered(self, axes: Iterable[UOp]) -> list[UOp]:
        return sorted(axes, key=self.order.index)

    def _nest(self, scope: Scope, axes: Iterable[UOp], stores: Sequence[UOp], body: Callable[[Scope], None]) -> None:
        def inner(scope: Scope, state: State) -> State:
            body(scope)
            return ()

        roots = [source for store in stores for source in store.src[1:4]]
        scope.nest(self._ordered(axes), self._walk, inner, before=partial(self._prepare, roots))

    def _prepare(self, roots: Sequence[UOp], scope: Scope, coming: Sequence[UOp]) -> None:
        if scope not in self.fetched:  # each of a row's sweeps begins in its scope
            self.fetched.add(scope)
            fetch_rows(scope, self.picked)
        self._run_folds(roots, scope, coming)

    def _walk(self, scope: Scope, axis: UOp) -> Walk:
        tile, extent = self.tiles[axis], scope.index(extent_of(axis))
        walk = Walk(extent, tile, self.blocks.get(axis))
        if self.in_blocks:  # masks are cheap there, unless they cut through vectors
            masks_all = axis in self.rows and extent % tile.run[0] == 0
            return replace(walk, remainder=Remainder.ALWAYS if masks_all else Remainder.SAME)
        if scope.on_border:
            return replace(walk, remainder=Remainder.ALWAYS)
        turned = tile.lanes == 1 and tile.rows >= 8  # a transpose needs all its rows
        interior = self._interior(scope, axis)
        interior = None if interior and interior.start != 0 and axis in self.in_order else interior  # borders run last
        return replace(walk, interior=interior, remainder=Remainder.SAME if turned else Remainder.SMALLER)

    def _interior(self, scope: Scope, axis: UOp) -> Interior | None:
        found = interior_of(axis, extent_of(axis), self.conditions)
        return found and replace(found, start=scope.index(found.start), stop=scope.index(found.stop))

    def _row(self, scope: Scope) -> None:
        if self.scan:
            self._run_scan(scope, self.scan)
        elif any(self._writes_in_turn(self.tiles[axis]) for axis in self.in_order):
            store_in_turn(scope, self.body.src[0])
        elif self.sifted:
            self._scatter_rows(scope, self.body.src[0])
        else:
            sweeps: dict[frozenset[UOp], list[UOp]] = {}
            for store in (store for store in self.body.src if store not in self.passing):
                sweeps.setdefault(frozenset(store.bound_ranges) - self.rows, []).append(store)
            for axes, stores in sweeps.items():
                self._nest(scope, axes, stores, partial(Scope.store, stores=stores, only=self._writers(scope, axes)))
        scope.staged.clear()

    def _writes_in_turn(self, tile: Tile) -> bool:
        """A tile's rows are stored in order, but its lanes are not, and what it adds to is loaded all at once."""
        return tile.lanes > 1 or (tile.rows > 1 and self.body.src[0].arg.accumulate)

    def _scatter_rows(self, scope: Scope, written: UOp) -> None:
        memory, index, value, mask, *axes = written.src
        stores = [written.replace(src=(memory, index, value, TRUE, *axes))]

        def write(inner: Scope, coming: Callable[[int], Index]) -> None:
            fetch_rows(inner, self.picked, coming)
            self.fetched.add(inner)
            self._nest(inner, self.sifted[1:], stores, partial(Scope.store, stores=stores))

        walk_where(scope, self.sifted[0], mask, write)

    def _writers(self, scope: Scope, axes: Iterable[UOp]) -> UOp:
        """What a whole group computes alike, one of its threads stores."""
        alike = self.grouped and set(axes).isdisjoint(self.grouped)
        return self.tiles[self.grouped[0]].team.leads(scope.builder.thread) if alike else TRUE

    def _run_folds(self, roots: Sequence[UOp], scope: Scope, coming: Sequence[UOp]) -> None:
        """Run every reduction under `roots` that needs none of the `coming` ranges."""
        bound = scope.bindings.keys() - set(coming)
        depth: dict[UOp, int] = {}
        groups: dict[tuple[int, frozenset[UOp]], list[UOp]] = {}
        for node in scope.unknown(roots):
            depth[node] = max((depth.get(source, 0) for source in node.src), default=0)
            if node.op is Ops.FOLD and node.ranges <= bound:
                depth[node] += 1
                groups.setdefault((depth[node], frozenset(node.bound_ranges)), []).append(node)
        for key in sorted(groups, key=lambda key: key[0]):
            self._run_siblings(scope, groups[key])

    def _run_siblings(self, scope: Scope, folds: Sequence[UOp]) -> None:
        axes = self._ordered(folds[0].bound_ranges)
        seeks = any(node.arg is Ops.ARGMAX for node in folds)
        whole = [] if seeks else [a for a in axes if self.tiles[a].size == self.tiles[a].rows == extent_of(a)]
        looped = [axis for axis in axes if axis not in whole]
        pause_at = self._pause_point(looped) if any(map(_is_float_sum, folds)) else None
        accumulators = [self._accumulator(scope, node, looped, pause_at is not None) for node in folds]
        bounds = list(itertools.accumulate((len(each.start()) for each in accumulators), initial=0))
        kept = self._rows_to_keep(scope, folds, axes)
        fetches = self.schedule.prefetch and scope.bindings.keys() == self.rows and self._longest_sweep() in folds

        def parts(state: State) -> Iterable[tuple[UOp, Accumulator, State]]:
            return zip(folds, accumulators, (state[a:b] for a, b in itertools.pairwise(bounds)), strict=True)

        def pause(state: State) -> State:
            return tuple(value for _, each, own in parts(state) for value in each.pause(own))

        def walk(inner: Scope, axis: UOp) -> Walk:
            remainder = Remainder.ALWAYS if inner.on_border else Remainder.SAME
            plain = Walk(inner.index(extent_of(axis)), self.tiles[axis], remainder=remainder)
            return replace(plain, pause=(pause_at[1], pause)) if pause_at and pause_at[0] is axis else plain

        def step(inner: Scope, state: State) -> State:
            for value, memory in kept.items():
                inner.builder.store(memory, self._kept_index(inner, value), inner.value(value))
            if fetches:
                self._prefetch(inner, axes)
            inner.store([store for store, node in self.passing.items() if node in folds])
            position, valid = inner.value(axes[0]), inner.valid(looped)
            following: list[UOp] = []
            for node, each, own in parts(state):
                value = inner.value(node.src[0])
                if whole:
                    value = _spread(value, inner, whole)
                    value = reduce(node.arg, value, [place for axis in whole for place in self.tiles[axis].places])
                following += each.step(own, value, position, valid) if looped else (value,)
            return tuple(following)

        start = tuple(value for each in accumulators for value in each.start())
        before = partial(self._run_folds, [node.src[0] for node in folds])
        state = scope.nest(looped + whole, walk, step, start, before)
        for node, each, own in parts(state):
            scope.home(node)[node] = each.finish(own)
        for value, memory in kept.items():
            scope.staged[value] = partial(self._read_kept, memory, value)

    def _longest_sweep(self) -> UOp | None:
        def work(node: UOp) -> int:
            return sum(OP_COSTS.get(each.op, 0) for each in node.src[0].toposort(lambda each: each.op is not Ops.FOLD))

        return max((node for node in nodes_of(self.body, Ops.FOLD) if node.ranges == self.rows), key=work, default=None)

    def _prefetch(self, scope: Scope, axes: Sequence[UOp]) -> None:
        """Fetch what a later tile takes of the largest inputs: from the next rows, or from further down a column."""
        loads = [load for load in nodes_of(self.body, Ops.LOAD) if set(axes) <= load.ranges <= scope.bindings.keys()]
        largest = max((points(load.ranges) for load in loads), default=0)
        for load in (load for load in loads if points(load.ranges) == largest):
            own = self._ordered(load.ranges)
            run = next((axis for axis in own if stride_of(load, axis) == 1), None)
            others = [axis for axis in own if axis is not run]
            if run is None or not others or any(self.tiles[axis].lanes > 1 for axis in others):
                continue
            tile, at, line = self.tiles[others[-1]], scope.bindings[run], CACHE_LINE // load.dtype.itemsize
            length = points([run]) if run is own[-1] else self.tiles[run].size
            steps = max(PREFETCH_BYTES // max(tile.size * length * load.dtype.itemsize, 1), 1) * tile.size
            if stride := stride_of(load, others[-1]):
                start = scope.index(index_of(load.src[1]) + steps * stride) - (at.index - at.start)
                scope.builder.prefetch(load.src[0], start + positions(-(-self.tiles[run].size // line), 1) * line)

    def _pause_point(self, axes: Sequence[UOp]) -> tuple[UOp, int] | None:
        """The axis, and the number of its tiles, at which a sum has run long enough; None if it is short."""
        inside = 1
        for axis in reversed(axes):
            tiles = upper(ceil_div(self.longest.get(axis, extent_of(axis)), self.tiles[axis].size))
            if inside * tiles > RUN_LENGTH:
                return axis, RUN_LENGTH // inside
            inside *= max(tiles, 1)
        return None

    def _accumulator(self, scope: Scope, node: UOp, looped: Sequence[UOp], long: bool) -> Accumulator:
        tiles = [self.tiles[axis] for axis in looped]
        shape = shape_of(*(scope.bindings[axis].index for axis in node.ranges), *(tile.offsets for tile in tiles))

        def together(op: Ops, value: UOp) -> UOp:
            for tile in tiles:
                value = across(scope.builder, op, value, tile.team, self.exchanges)
            return value

        places = [place for tile in tiles for place in tile.places]
        fields = (node.arg, node.src[0].dtype, shape, places, together, self.in_blocks)
        if node.arg is Ops.ARGMAX:
            return FirstMaximum(*fields, dtypes.int32 if looped[0].vmax < 2**30 else dtypes.int64)
        if not long or not _is_float_sum(node):
            return Accumulator(*fields)
        steps = math.prod(upper(ceil_div(extent_of(axis), self.tiles[axis].size)) for axis in looped)
        spares_float64 = self.in_blocks and 2 * steps <= RUN_LENGTH**2  # most GPUs are slow at it
        return BlockedSum(*fields, node.dtype if spares_float64 else dtypes.float64)

    # Values that one sweep over a row keeps for the later ones.

    def _rows_to_keep(self, scope: Scope, folds: Sequence[UOp], axes: Sequence[UOp]) -> dict[UOp, UOp]:
        if not self.schedule.stages or scope.bindings.keys() != self.rows:
            return {}
        if any(self.rows.intersection(node.bound_ranges) for node in nodes_of(self.body, Ops.FOLD)):
            return {}  # a short reduction runs through other rows than the one that would be kept
        computed = {n for node in folds for n in node.src[0].toposort(lambda n: n.op is not Ops.FOLD)}
        values = [stage.value for stage in self.schedule.stages if stage.value not in scope.staged]
        values = [value for value in values if value in computed and value.ranges == self.rows | set(axes)]
        return {v: scope.builder.scratch(v.dtype, math.prod(self._kept_shape(v).values())) for v in values}

    def _kept_shape(self, value: UOp) -> dict[UOp, int]:
        axes = sorted(self._ordered(value.ranges), key=lambda axis: self.tiles[axis].lanes)
        sizes = {axis: self.tiles[axis].size for axis in axes}
        return {a: n if a in self.rows else -(-kept_extent(a) // n) * n for a, n in sizes.items()}

    def _kept_index(self, scope: Scope, value: UOp) -> Index:
        shape = self._kept_shape(value)
        at = {axis: scope.bindings[axis] for axis in shape}
        index = (b.index - b.start if axis in self.rows else b.index for axis, b in at.items())
        return offset(index, dense_strides(tuple(shape.values())))

    def _read_kept(self, memory: UOp, value: UOp, scope: Scope) -> UOp:
        return scope.builder.load(memory, self._kept_index(scope, value))

    def _run_scan(self, scope: Scope, scan: UOp) -> None:
        """float32 sums run in float64, so that their error does not grow along the row. A group's carry alone does."""
        axis, op, tile = scan.src[1], scan.arg, self.tiles[scan.src[1]]
        dtype = dtypes.float64 if op is Ops.ADD and scan.dtype is dtypes.float32 else scan.dtype
        local = scan.dtype if tile.team.count > 1 else dtype

        def step(binding: Binding, state: State) -> State:
            inner = scope.bind(axis, binding)
            value = _spread(inner.value(scan.src[0]).cast(local), inner, [axis])
            prefix, total = value, reduce(op, value, tile.places)
            if tile.lanes > 1:
                prefix = UOp(Ops.CUMULATIVE, local, (value,), Reduction(op, (len(value.shape) - 1,)))
            if tile.team.count > 1:
                before, total = running(scope.builder, op, total, tile.team, self.exchanges)
                prefix = prefix.apply(op, before, prefix)
            inner.values[scan] = prefix.apply(op, state[0].cast(local), prefix).cast(scan.dtype)
            inner.store(self.body.src, self._writers(scope, [axis]))
            return (state[0].apply(op, state[0], total.cast(dtype)),)

        carry = filled(op, dtype, shape_of(*(scope.bindings[other].index for other in scan.ranges - {axis})))
        Walk(scope.index(extent_of(axis)), tile, remainder=Remainder.SAME).run(scope.builder, step, (carry,))


def _is_float_sum(node: UOp) -> bool:
    return node.arg is Ops.ADD and node.dtype.is_float


def _spread(value: UOp, scope: Scope, axes: Sequence[UOp]) -> UOp:
    """`value` with an element for each of the axes' places in the tile, even if it does not vary along them."""
    return expand(value, shape_of(value, *(scope.bindings[axis].index for axis in axes)))
