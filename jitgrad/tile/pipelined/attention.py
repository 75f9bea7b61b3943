"""A chain of contractions on a GPU. A block takes some rows, whose scores never leave its registers.

copy the rows' operands to shared memory
for each run of the blocks of keys that a mask does not hide:
    for each block:
        multiply out the scores, and compute the weights
        for a softmax, raise each row's peak and scale down what has been summed
        add the product of the weights and the values
    add the sums to those of the earlier runs, if there are several
run the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import (
    TRUE,
    ceil_div,
    coefficient_of,
    index_of,
    maximum,
    minimum,
    nonnegative,
    ranges_of,
    tested_index,
    upper,
)
from jitgrad.ir.payloads import Index
from jitgrad.ir.shapes import element_count
from jitgrad.schedule.analysis.attention import Chain, Softmax
from jitgrad.schedule.loops import Dots, Schedule
from jitgrad.schedule.passes.masking import vanishes_without
from jitgrad.schedule.ranges import extent_of, narrowed, nodes_of, point_count, reindex
from jitgrad.tile.accumulate import filled
from jitgrad.tile.builder import Builder, State, expand, positions, reduce, select
from jitgrad.tile.pipelined.contract import MOST_RUNS, ROUNDED_RUN
from jitgrad.tile.pipelined.feeds import Corner, Feed, Ring
from jitgrad.tile.pipelined.parts import bound_batch, dot_for, feed_for, in_bands
from jitgrad.tile.pipelined.sheets import Sheet
from jitgrad.tile.scope import Scope
from jitgrad.tile.threads import across

FEATURE_UNIT = 32
_LOG2_E = math.log2(math.e)


def padded(axis: UOp, unit: int = FEATURE_UNIT) -> int:
    """How many features or columns a block works on."""
    return max(-(-upper(extent_of(axis)) // unit), 1) * unit


def _unscaled(scores: UOp) -> tuple[UOp, float]:
    """Scores as a positive constant times a product, perhaps masked; or else as they are, times 1."""
    masked = scores.op is Ops.WHERE and scores.src[2] is UOp.const(scores.dtype, -math.inf)
    inner = scores.src[1] if masked else scores
    if inner.op is Ops.MUL and inner.src[0].op is Ops.FOLD and inner.src[1].op is Ops.CONST and inner.src[1].arg > 0:
        return scores.src[0].where(inner.src[0], -math.inf) if masked else inner.src[0], inner.src[1].arg
    return scores, 1


def _quick_exponential(node: UOp) -> UOp:
    """An EXP whose result is rounded to 16 bits, by the hardware's estimate.

    The peak is subtracted before the change of base, so that a row's greatest weight is 1 however large its scores.
    """
    return UOp(Ops.EXP2_ESTIMATE, node.dtype, (node.src[0] * _LOG2_E,))


def _finite(peak: UOp) -> UOp:
    """What to subtract from a row's scores, which may all be hidden."""
    return peak.eq(-math.inf).where(0, peak)


class PipelinedChain:
    def __init__(self, body: UOp, schedule: Schedule) -> None:
        found = Chain.find(body)
        assert found is not None and schedule.pipeline is not None
        self.body, self.chain, self.schedule, self.pipeline = body, found, schedule, schedule.pipeline
        self.height, self.step = schedule.block(found.rows), schedule.block(found.keys)
        self.counts = point_count(found.batch), ceil_div(extent_of(found.rows), self.height)
        self.tasks = element_count(self.counts)
        self.is_narrow = self.pipeline.dots is not Dots.THREAD
        self.quick = {node: _quick_exponential(node) for node in nodes_of(found.weights, Ops.EXP) if self.is_narrow}
        self.operand_type = narrowed(found.weights).dtype if self.is_narrow else dtypes.float32
        rounds = self.is_narrow and narrowed(found.weights).op is Ops.CAST
        self.unrounded = narrowed(found.weights).src[0] if rounds else found.weights
        tests = ((node, tested_index(node)) for node in nodes_of(found.weights, Ops.LE))
        self.conditions = {node: index for node, index in tests if index is not None and self._is_diagonal(index)}

    def _is_diagonal(self, index: Index) -> bool:
        rows, keys = self.chain.rows, self.chain.keys
        slope, sign = coefficient_of(index, rows), coefficient_of(index, keys)
        rest = index - slope * index_of(rows) - sign * index_of(keys)
        return isinstance(slope, int) and sign in (1, -1) and ranges_of([rest]).isdisjoint((rows, keys))

    def lower(self, builder: Builder, task: Index) -> None:
        chain = self.chain
        batch, number = in_bands(task, *self.counts)
        if any(coefficient_of(index, chain.keys) == -1 for index in self.conditions.values()):
            number = self.counts[1] - 1 - number  # the longest blocks start first
        origins = dict.fromkeys((chain.columns, *(each.features for each in chain.products)), 0)
        self.corner = Corner(bound_batch(builder, chain.batch, batch), {**origins, chain.rows: number * self.height})
        self.scores = dot_for(builder, self.schedule, chain.rows, chain.keys)
        self.totals = replace(self.scores, width=self.schedule.block(chain.columns))
        self.feeds: dict[tuple[object, ...], Feed] = {}
        self.factors = [
            (self._sheet(p.left, chain.rows, p.features), self._sheet(p.right, chain.keys, p.features))
            for p in chain.products
        ]
        self.values = self._sheet(chain.values, chain.columns, chain.keys)
        self._epilogue(self._sweep(builder))

    def _sheet(self, operand: UOp, own: UOp, depth: UOp) -> Sheet:
        """An operand that two products read in one layout is copied once."""
        chain = self.chain
        sizes = {chain.rows: self.height, chain.keys: self.step}
        sizes = {own: sizes.get(own, self.totals.width), depth: sizes.get(depth) or padded(depth)}
        is_left = own is chain.rows
        feed = feed_for(self.scores, self.pipeline, operand, sizes, 1 if is_left else self.pipeline.slots, is_left)
        first = self.feeds.setdefault((feed.value, feed.along, feed.sheet.layout), feed)
        return replace(first.sheet, turned=feed.sheet.turned)

    def _stretches(self) -> tuple[Index, Index, Index, Index]:
        """Where the blocks of keys that matter start, where those that need no mask start and stop, and the end."""
        chain, extent = self.chain, extent_of(self.chain.keys)
        total = ceil_div(extent, self.step)
        first: Index = 0
        inner: Index = 0
        outer, last = extent // self.step, total
        for condition, index in self.conditions.items():
            slope, sign = upper(coefficient_of(index, chain.rows)), coefficient_of(index, chain.keys)
            rest = self.corner.scope.index(index - slope * index_of(chain.rows) - sign * index_of(chain.keys))
            worst, best = (
                rest + slope * self.corner.origins[chain.rows] + r for r in sorted((0, slope * (self.height - 1)))
            )
            skips = vanishes_without(chain.weights, condition)
            if sign == 1:
                first = maximum(first, -best // self.step) if skips else first
                inner = maximum(inner, ceil_div(-worst, self.step))
            else:
                last = minimum(last, ceil_div(best + 1, self.step)) if skips else last
                outer = minimum(outer, (worst + 1) // self.step)
        first = maximum(minimum(first, total - 1), 0)
        last = maximum(last, first + 1)
        inner = minimum(maximum(inner, first), last)
        return first, inner, minimum(maximum(outer, inner), last), last

    def _sweep(self, builder: Builder) -> State:
        chain, (first, inner, outer, last) = self.chain, self._stretches()

        def corner_of(number: Index) -> Corner:
            origins = {**self.corner.origins, chain.keys: (first + number) * self.step}
            return Corner(self.corner.scope, origins, nonnegative(last - first - 1 - number))

        def step(masked: bool, number: Index, state: State) -> State:
            return ring.step(number, partial(self._work, ring, corner_of(number), masked, state))

        streams = [feed for feed in self.feeds.values() if chain.keys in (feed.along, feed.across)]
        once = [feed for feed in self.feeds.values() if feed not in streams]
        ring = Ring(streams, corner_of, self.pipeline.slots, int(self.scores.by_groups), once)
        blocks = upper(ceil_div(extent_of(chain.keys), self.step))
        length = ROUNDED_RUN // self.step if self.is_narrow else MOST_RUNS

        def run(number: Index, state: State) -> State:
            for start, stop, masked in ((first, inner, True), (inner, outer, False), (outer, last, True)):
                start, stop = start - first, stop - first
                if blocks > length:
                    start, stop = maximum(start, number * length), minimum(stop, (number + 1) * length)
                state = builder.loop(start, stop, partial(step, masked), state, (0, max(blocks - 1, 0)))
            return (*self.totals.settled(state[:1]), *state[1:])

        state = run(0, self._empty()) if blocks <= length else self._in_runs(run, ceil_div(last - first, length))
        ring.finish()
        return state

    def _empty(self, dtype: DType = dtypes.float32) -> State:
        """The totals, and for a softmax each row's peak and mass."""
        of_rows = [filled(op, dtype, (self.scores.shape[0], 1, 1)) for op in (Ops.MAX, Ops.ADD)]
        return self.totals.zeros(dtype), *(of_rows if self.chain.softmax else ())

    def _in_runs(self, run: Callable[[Index, State], State], count: Index) -> State:
        """Each run of blocks sums from zero, so that the error does not grow with the keys."""
        wide = dtypes.float32 if self.is_narrow else dtypes.float64

        def add_run(number: Index, earlier: State) -> State:
            total, *of_rows = (each.cast(wide) for each in run(number, self._empty()))
            if not of_rows:
                return (earlier[0] + total,)
            peak = of_rows[0].maximum(earlier[1])
            old, new = (UOp(Ops.EXP, wide, (each - _finite(peak),)) for each in (earlier[1], of_rows[0]))
            return earlier[0].fma(old, total * new), peak, earlier[2].fma(old, of_rows[1] * new)

        return tuple(
            each.cast(dtypes.float32) for each in self.scores.builder.loop(0, count, add_run, self._empty(wide))
        )

    def _of_rows(self) -> Scope:
        return self.corner.bind(self.corner.scope, self.chain.rows, self.scores.rows, self.height)

    def _work(self, ring: Ring, corner: Corner, masked: bool, state: State, slot: Index) -> State:
        chain, scores, rows, (total, *of_rows) = self.chain, self.scores, self._of_rows(), state
        products = [
            scores.multiply(scores.zeros(dtypes.float32), left, right.slot(slot), 0, padded(product.features))
            for product, (left, right) in zip(chain.products, self.factors, strict=True)
        ]
        total, *products = scores.settled((total, *products))
        ring.release()
        scope = corner.bind(rows, chain.keys, scores.columns, self.step, positions(scores.lanes, 0))
        if not masked:
            whole = replace(scope.bindings[chain.keys], valid=TRUE, held=frozenset(self.conditions))
            scope = rows.bind(chain.keys, whole)
        scope.values.update(zip((product.fold for product in chain.products), products, strict=True))
        if chain.softmax:
            total, *of_rows = self._raise_peak(scope, chain.softmax, total, *of_rows)
        weights = scope.value(reindex(self.unrounded, self.quick))
        weights = select(scope.valid([chain.keys]), weights, UOp.const(weights.dtype, 0)).cast(self.operand_type)
        operands = scores.as_left(weights), self.values.slot(slot), 0, self.step
        if self.is_narrow:
            return self.totals.multiply(total, *operands), *of_rows
        # In float32 each block of keys is summed apart, or the error would grow with every key.
        return total + self.totals.multiply(self.totals.zeros(dtypes.float32), *operands), *of_rows

    def _raise_peak(self, scope: Scope, softmax: Softmax, total: UOp, peak: UOp, mass: UOp) -> State:
        """Each thread keeps its own part of a row's mass."""
        valid, (raw, factor) = scope.valid([self.chain.keys]), _unscaled(softmax.scores)
        highest = reduce(Ops.MAX, select(valid, scope.value(raw), UOp.const(raw.dtype, -math.inf)), [0, 1])
        raised = peak.maximum(across(scope.builder, Ops.MAX, highest, self.scores.team) * factor)
        scope.home(softmax.shift)[softmax.shift] = shift = _finite(raised)
        scale = UOp(Ops.EXP, peak.dtype, (peak - shift,))
        scale = _quick_exponential(scale) if self.is_narrow else scale
        terms = select(valid, scope.value(reindex(softmax.exponential, self.quick)), UOp.const(raw.dtype, 0))
        return total * scale, raised, mass.fma(scale, reduce(Ops.ADD, expand(terms, self.scores.shape), [0, 1]))

    def _epilogue(self, state: State) -> None:
        chain, totals, rows = self.chain, self.totals, self._of_rows()
        if chain.softmax:
            rows.values[chain.softmax.peak] = state[1]
            rows.values[chain.softmax.mass] = across(rows.builder, Ops.ADD, state[2], totals.team)
        scope = self.corner.bind(rows, chain.columns, totals.columns, totals.width, positions(totals.lanes, 0))
        scope.values[chain.fold] = state[0]
        scope.store(self.body.src[:1])
        rows.store(self.body.src[1:], totals.team.leads(rows.builder.thread))
