"""What the threads of a GPU's block compute together: reductions and running totals, in a fixed order.

Within a warp they shuffle. Between warps they go through shared memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.affine import divide, index_of, node_of, nonnegative
from jitgrad.ir.payloads import Index, identity
from jitgrad.ir.tiles import WARP
from jitgrad.tile.builder import Builder, positions, reduce, select, shape_of

Exchanges = dict[tuple[DType, int], UOp]
"""The shared memories that a kernel's warps have passed tiles through so far, by dtype and size."""
REUSED_ELEMENTS = 512
"""From this size on, using one of them again is worth the barrier that it takes."""


@dataclass(frozen=True)
class Team:
    """`count` threads whose numbers are `stride` apart, and alike but for that digit. Both are powers of two."""

    count: int = 1
    stride: int = 1

    def member(self, thread: Index) -> Index:
        """A thread's place in its team."""
        return thread // self.stride % self.count

    def leads(self, thread: Index) -> UOp:
        return nonnegative(-self.member(thread))

    def number(self, thread: Index) -> Index:
        """Which team a thread is in."""
        return thread // (self.stride * self.count) * self.stride + thread % self.stride

    @property
    def in_warp(self) -> Team:
        """Its members that share a warp."""
        return Team(min(self.count, max(WARP // self.stride, 1)), self.stride)

    @property
    def warps(self) -> Team:
        """One member from each of its warps."""
        return Team(self.count // self.in_warp.count, self.stride * self.in_warp.count)


def shuffle(value: UOp, lane: Index) -> UOp:
    return UOp(Ops.SHUFFLE, value.dtype, (value, node_of(lane)))


def exchange(builder: Builder, value: UOp, distance: int) -> UOp:
    """The value of the thread in this warp whose number differs in the bits of `distance`."""
    return shuffle(value, index_of(node_of(builder.thread) ^ distance))


def _doublings(count: int) -> list[int]:
    return [1 << power for power in range(count.bit_length() - 1)]


def across(builder: Builder, op: Ops, value: UOp, team: Team, exchanges: Exchanges | None = None) -> UOp:
    """The reduction of each element of a tile over a team, with the same bits in every member."""
    for distance in _doublings(team.in_warp.count):
        value = value.apply(op, value, exchange(builder, value, distance * team.stride))
    if team.warps.count == 1:
        return value
    parts = _from_each_warp(builder, value, team, {} if exchanges is None else exchanges)
    return reduce(op, parts, [len(parts.shape) - 1])


def running(builder: Builder, op: Ops, value: UOp, team: Team, exchanges: Exchanges) -> tuple[UOp, UOp]:
    """The reductions of each element of a tile over the members before this one, and over them all."""
    nothing, near = UOp.const(value.dtype, identity(op, value.dtype)), team.in_warp
    before = nothing
    for distance in _doublings(near.count):
        other = exchange(builder, value, distance * team.stride)
        is_later = nonnegative(Team(2, distance * team.stride).member(builder.thread) - 1)
        before, value = is_later.where(other.apply(op, other, before), before), value.apply(op, value, other)
    if team.warps.count == 1:
        return before, value
    parts = _from_each_warp(builder, value, team, exchanges)
    place = len(parts.shape) - 1
    is_earlier = nonnegative(team.warps.member(builder.thread) - 1 - positions(team.warps.count, place))
    earlier = reduce(op, select(is_earlier, parts, nothing), [place])
    return earlier.apply(op, earlier, before), reduce(op, parts, [place])


def _from_each_warp(builder: Builder, value: UOp, team: Team, exchanges: Exchanges) -> UOp:
    """The tiles of a team's warps, along one more axis in front. The members in each warp must agree on theirs."""
    shape, warps, thread = shape_of(value), team.warps, builder.thread
    size = math.prod(shape)
    element: Index = sum(
        positions(n, len(shape) - 1 - axis) * math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)
    )
    key = value.dtype, builder.threads // team.in_warp.count * size
    is_reused = key in exchanges and key[1] >= REUSED_ELEMENTS
    memory = exchanges[key] = exchanges[key] if is_reused else builder.shared(*key)
    # Teams that lie side by side in a warp use neighbouring banks, and a team that fills warps reads whole vectors.
    beside = min(team.stride, WARP)
    block, bank = divide(team.number(thread), beside)

    def place(warp: Index) -> Index:
        return ((block * warps.count + warp) * beside + bank) * size + element

    if is_reused or builder.in_loop:
        builder.barrier()  # other warps may still be reading
    builder.store(memory, place(warps.member(thread)), value, team.in_warp.leads(thread))
    builder.barrier()
    return builder.load(memory, place(positions(warps.count, len(shape))))
