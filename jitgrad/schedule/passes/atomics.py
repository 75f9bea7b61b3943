"""A GPU's colliding scatters, as kernels whose threads each take one update and whose order cannot show.

Integer sums and maxima are the same in any order. So the last write is found as the greatest position, and floats are
added as integers, in units of the largest that goes to each place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, all_of, coefficient_of, index_of, node_of, substitute, upper
from jitgrad.ir.payloads import Index, Write
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink
from jitgrad.schedule.plan import Kernel, Plan
from jitgrad.schedule.ranges import (
    dense_offset,
    estimate,
    extent_of,
    fold,
    guard_loads,
    load,
    new_range,
    point_count,
    points,
    store,
    store_zeros,
    stride_of,
)
from jitgrad.schedule.reshaping import unused_numbers

MAX_IN_TURN = 16
"""So few updates in order, each a round trip to memory, are done sooner than the kernels here are launched."""
MAX_UPDATES = 2**36
"""More than any card holds the indices of."""
UPDATES_PER_SLOT = 256
"""Atomic operations on one address queue up, so busier places get several slots. Adding those up costs little."""
MAX_COPIES = 1024
FEW_SLOTS = 1 << 16
"""So many are cleared and added up in a kernel's least time, so a small result has them for a few updates each."""
_REASON = "threads share a scatter"


def scatter_atomically(kernel: Kernel, plan: Plan, target: Target) -> Iterator[Kernel]:
    (written,) = kernel.body.src
    axes, count = written.bound_ranges, written.arg.ordered
    in_turn = upper(point_count(axes[:count]))
    plenty = in_turn <= UPDATES_PER_SLOT and 2 * points(axes[count:]) >= target.cores * target.threads_per_core
    if in_turn <= MAX_IN_TURN or plenty:
        yield kernel
        return
    memory, index, value, mask = written.src[:4]
    scatter = _Scatter(plan, memory, index, value, mask, axes, axes[count:], min(in_turn, MAX_UPDATES))
    *early, last = scatter.add() if written.arg.accumulate else scatter.overwrite()
    yield from (Kernel.of(*stores, like=kernel, reason=_REASON) for stores in early)
    yield replace(kernel, body=sink(last))


Stores = list[UOp]


class _Election(NamedTuple):
    """The kernels that elect the last update to each place, and what each update can then tell."""

    kernels: list[Stores]
    slot: Index
    """Its winner's."""
    is_last: UOp
    has_rivals: UOp
    """False only if no other update goes to its place."""


@dataclass(frozen=True)
class _Scatter:
    """Each method yields the stores of one kernel after another."""

    plan: Plan
    memory: UOp
    index: UOp
    value: UOp
    mask: UOp
    axes: tuple[UOp, ...]
    apart: tuple[UOp, ...]
    """The axes along which no two updates collide."""
    collisions: int
    """The most updates that can go to one place."""

    @property
    def updates(self) -> Index:
        return point_count(self.axes)

    def _write(self, memory: UOp, index: Index, value: UOp, how: Write, *masks: UOp) -> UOp:
        return store(memory, index, value, self.axes, all_of((self.mask, *masks)), how)

    def _elect(self, finds_rivals: bool) -> _Election:
        """Updates that move whole rows, as those of an embedding do, choose once for the row.

        A row has room to elect its first update too, by counting from the end. If the two differ, they have rivals.
        """
        written = self._write(self.memory, index_of(self.index), self.value, Write())
        across = [axis for axis in self.apart if stride_of(written, axis) and axis not in self.mask.ranges]
        axes = [axis for axis in self.axes if axis not in across]
        dtype = dtypes.int32 if upper(self.updates) < 2**31 else dtypes.int64
        winners, position = self.plan.new_buffer(dtype, self.memory.arg.size), node_of(dense_offset(axes)).cast(dtype)
        index = substitute(index_of(self.index), dict.fromkeys(across, 0))
        last, place, vote, has_rivals = load(winners, index, self.mask), index, position, TRUE
        if finds_rivals and across and isinstance(extent := extent_of(across[-1]), int) and extent > 1:
            end, side = node_of(point_count(axes) - 1).cast(dtype), new_range(next(unused_numbers(written)), 2)
            step = coefficient_of(index_of(self.index), across[-1])
            has_rivals = last.ne(end - load(winners, index + step, self.mask))
            place, vote, axes = index + index_of(side) * step, (side < 1).where(position, end - position), [*axes, side]
        kernels = [
            [store(winners, place, UOp.const(dtype, 0), axes, self.mask)],
            [store(winners, place, vote, axes, self.mask, Write(atomic=Ops.MAX))],
        ]
        slot = index_of(last.cast(dtypes.int64)) * point_count(across) + dense_offset(across)
        return _Election(kernels, slot, last.eq(position), has_rivals)

    def overwrite(self) -> Iterator[Stores]:
        kernels, _, is_last, _ = self._elect(finds_rivals=False)
        yield from kernels
        yield [self._write(self.memory, index_of(self.index), self.value, Write(), is_last)]

    def add(self) -> Iterator[Stores]:
        """Sums gather in slots: some for each place, or where the updates are fewer, one for each of them."""
        size, index, dtype = self.memory.arg.size, index_of(self.index), self.memory.dtype
        density = points(self.axes) // max(estimate(size), 1)
        wanted = max(density // UPDATES_PER_SLOT, min(density // MAX_IN_TURN, FEW_SLOTS // max(estimate(size), 1)))
        copies = 1 << max(min(wanted, MAX_COPIES).bit_length() - 1, 0)
        if copies == 1 and dtype.is_integer and dtype.bits >= 32:
            yield [self._write(self.memory, index, self.value, Write(atomic=Ops.ADD))]
        elif density:
            place, copy = new_range(0, size), new_range(1, copies)
            slot = dense_offset(self.axes[:1]) % copies * size + index
            sums = yield from self._sum_in_slots(
                copies * size, slot, index_of(copy) * (size * (copies > 1)) + index_of(place)
            )
            total = fold(Ops.ADD, sums, [copy] * (copies > 1))
            yield [store(self.memory, index_of(place), total, [place], how=Write(accumulate=True))]
        else:
            yield from self._add_sparsely()

    def _add_sparsely(self) -> Iterator[Stores]:
        """Rivals gather in their winner's slot. An update that has its place to itself touches no slot."""
        kernels, slot, is_last, has_rivals = self._elect(finds_rivals=True)
        yield from kernels
        value = guard_loads(self.value, self.axes[-1], has_rivals)
        rivals = replace(self, value=value, mask=all_of((self.mask, has_rivals)))

        def clear(slots: UOp) -> UOp:
            if has_rivals is TRUE:
                return store_zeros(slots)
            return rivals._write(slots, slot, UOp.const(slots.dtype, 0), Write(), is_last)

        total = yield from rivals._sum_in_slots(self.updates, slot, slot, clear, rivals.mask)
        total = total if has_rivals is TRUE else has_rivals.where(total, self.value)
        yield [self._write(self.memory, index_of(self.index), total, Write(accumulate=True), is_last)]

    def _sum_in_slots(
        self, slots: Index, slot: Index, read: Index, clear: Callable[[UOp], UOp] = store_zeros, is_read: UOp = TRUE
    ) -> Generator[Stores, None, UOp]:
        """Add each update into its `slot`, and return the sum in the slot at `read`."""
        dtype, add = self.memory.dtype, Write(atomic=Ops.ADD)
        if not dtype.is_float:
            sums = self.plan.new_buffer(dtype if dtype.bits >= 32 else dtypes.int32, slots)
            yield [clear(sums)]
            yield [self._write(sums, slot, self.value.cast(sums.dtype), add)]
            return load(sums, read, is_read).cast(dtype)
        digits = _Digits(dtype, self.collisions)
        exponents = self.plan.new_buffer(dtypes.int32, slots)
        columns = [self.plan.new_buffer(dtypes.int64, slots) for _ in range(digits.count)]
        finite = abs(self.value) < math.inf
        yield [*map(clear, (exponents, *columns))]
        yield [self._write(exponents, slot, digits.exponent(self.value), Write(atomic=Ops.MAX), finite)]
        parts = zip(columns, digits.split(self.value, load(exponents, slot, self.mask)), strict=True)
        stores = [self._write(column, slot, part, add, finite, part.ne(0)) for column, part in parts]
        # Infinities and NaN give the same sum in any order, whatever else is in it.
        yield [*stores, self._write(self.memory, index_of(self.index), self.value, add, ~finite)]
        return digits.join([load(column, read, is_read) for column in columns], load(exponents, read, is_read))


@dataclass(frozen=True)
class _Digits:
    """Floats in fixed point, as signed digits so narrow that `terms` of them add up within an int64."""

    dtype: DType
    terms: int

    @property
    def width(self) -> int:
        return 63 - self.terms.bit_length()

    @property
    def count(self) -> int:
        """Enough that all the terms together lose less than half an ulp of the largest."""
        return -(-(self.dtype.fraction_bits + 2 + self.terms.bit_length()) // self.width)

    def _magnitude(self, value: UOp) -> UOp:
        return abs(value).bitcast(dtypes.BY_NAME[f"uint{self.dtype.bits}"])

    def exponent(self, value: UOp) -> UOp:
        """Its field in the float, where a denormal counts as the smallest normal number does."""
        return (self._magnitude(value) >> self.dtype.fraction_bits).cast(dtypes.int32).maximum(1)

    def split(self, value: UOp, top: UOp) -> list[UOp]:
        """The digits, greatest first, of a value whose exponent is at most `top`."""
        fraction_bits, exponent = self.dtype.fraction_bits, self.exponent(value)
        whole = self._magnitude(value).cast(dtypes.uint64) - ((exponent - 1).cast(dtypes.uint64) << fraction_bits)
        digits = []
        for place in range(1, self.count + 1):
            shift = exponent - top + (place * self.width - fraction_bits - 1)
            moved = (whole << shift.cast(dtypes.uint64)) | (whole >> (-shift).cast(dtypes.uint64))
            digit = (moved & ((1 << self.width) - 1)).cast(dtypes.int64)
            digits.append((value < 0).where(-digit, digit))
        return digits

    def join(self, sums: list[UOp], top: UOp) -> UOp:
        total = sums[-1].cast(self.dtype)
        for digit in reversed(sums[:-1]):
            total = total.fma(2.0**-self.width, digit.cast(self.dtype))
        unit = top.cast(dtypes.BY_NAME[f"int{self.dtype.bits}"]) << self.dtype.fraction_bits
        return total * 2.0 ** (1 - self.width) * unit.bitcast(self.dtype)
