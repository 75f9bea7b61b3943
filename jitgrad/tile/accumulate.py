"""How each kind of reduction keeps its running result in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE
from jitgrad.ir.payloads import identity
from jitgrad.tile.builder import State, TileShape, expand, reduce, select, shape_of


def filled(op: Ops, dtype: DType, shape: TileShape) -> UOp:
    return expand(UOp.const(dtype, identity(op, dtype)), shape)


def combine(op: Ops, total: UOp, value: UOp) -> UOp:
    if op is Ops.ADD and value.op is Ops.MUL and value.dtype.is_float:
        return value.src[0].fma(value.src[1], total)
    return total.apply(op, total, value)


@dataclass(frozen=True)
class Accumulator:
    """One running value for each element of a tile. The tile axes at `places` are reduced at the end.

    `across(op, value)` then reduces over the threads that shared the work.
    """

    op: Ops
    dtype: DType
    shape: TileShape
    places: Sequence[int]
    across: Callable[[Ops, UOp], UOp]
    collapses: bool
    """Whether `places` are reduced at each step instead. That saves a GPU registers, and other warps hide the wait."""

    def _empty(self, dtype: DType) -> UOp:
        whole = filled(self.op, dtype, self.shape)
        return filled(self.op, dtype, shape_of(reduce(self.op, whole, self.places))) if self.collapses else whole

    def start(self) -> State:
        return (self._empty(self.dtype),)

    def step(self, state: State, value: UOp, position: UOp, valid: UOp) -> State:
        if self.collapses and self.places:
            terms = expand(select(valid, value, filled(self.op, self.dtype, ())), self.shape)
            value, valid = reduce(self.op, terms, self.places), TRUE
        return (select(valid, combine(self.op, state[0], value), state[0]), *state[1:])

    def pause(self, state: State) -> State:
        return state

    def finish(self, state: State) -> UOp:
        return self._total(self.op, state[0])

    def _total(self, op: Ops, value: UOp) -> UOp:
        return self.across(op, reduce(op, value, self.places))


@dataclass(frozen=True)
class BlockedSum(Accumulator):
    """A long sum of floats: short runs are added into `wide` totals, so that the error does not grow with length."""

    wide: DType

    def start(self) -> State:
        return self._empty(self.dtype), self._narrowed(self._empty(self.wide))

    def pause(self, state: State) -> State:
        return self._empty(self.dtype), state[1] + self._narrowed(state[0]).cast(self.wide)

    def finish(self, state: State) -> UOp:
        return self.across(Ops.ADD, reduce(Ops.ADD, self.pause(state)[1], self.places).cast(self.dtype))

    def _narrowed(self, value: UOp) -> UOp:
        return reduce(Ops.ADD, value, [place for place in self.places if place])


@dataclass(frozen=True)
class FirstMaximum(Accumulator):
    """The best value so far and its position. A NaN beats everything, and is never beaten."""

    position: DType = dtypes.int64

    def start(self) -> State:
        return filled(Ops.MAX, self.dtype, self.shape), filled(Ops.ADD, self.position, self.shape)

    def step(self, state: State, value: UOp, position: UOp, valid: UOp) -> State:
        best, place = state
        better = ~(value <= best) & best.eq(best) if self.dtype.is_float else best < value
        better = select(valid, better, UOp.const(dtypes.bool, False))
        return better.where(value, best), better.where(position.cast(self.position), place)

    def finish(self, state: State) -> UOp:
        best, place = state
        if (greatest := self._total(Ops.MAX, best)) is not best:
            wins = best.eq(greatest) | best.ne(best)
            place = self._total(Ops.MIN, wins.where(place, self.position.highest))
        return place.cast(dtypes.int64)
