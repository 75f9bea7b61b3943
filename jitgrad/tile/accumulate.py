"""How each kind of reduction keeps its running result in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.payloads import identity
from jitgrad.tile.builder import State, TileShape, expand, reduce, select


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

    def start(self) -> State:
        return (filled(self.op, self.dtype, self.shape),)

    def step(self, state: State, value: UOp, position: UOp, valid: UOp) -> State:
        return (select(valid, combine(self.op, state[0], value), state[0]), *state[1:])

    def pause(self, state: State) -> State:
        return state

    def finish(self, state: State) -> UOp:
        return self._total(self.op, state[0])

    def _total(self, op: Ops, value: UOp) -> UOp:
        return self.across(op, reduce(op, value, self.places))


def collapsed(op: Ops, value: UOp, valid: UOp, places: Sequence[int]) -> UOp:
    """A tile's valid elements, reduced over the axes at `places`."""
    return reduce(op, select(valid, value, filled(op, value.dtype, ())), places)


@dataclass(frozen=True)
class BlockedSum(Accumulator):
    """A long sum of floats: short runs are added into `wide` totals, so that the error does not grow with length."""

    wide: DType

    def start(self) -> State:
        return filled(Ops.ADD, self.dtype, self.shape), self._narrowed(filled(Ops.ADD, self.wide, self.shape))

    def pause(self, state: State) -> State:
        return filled(Ops.ADD, self.dtype, self.shape), state[1] + self._narrowed(state[0]).cast(self.wide)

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
