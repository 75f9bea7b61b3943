"""Run a chain of kernels block by block, so that what passes between them stays in one thread's cache.

This is how attention's scores never reach memory, however it was written, and how a stencil is tiled across steps.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from jitgrad.ir import UOp
from jitgrad.ir.affine import (
    ceil_div,
    divide,
    index_of,
    lone_atom,
    maximum,
    minimum,
    node_of,
    size,
    upper,
)
from jitgrad.ir.payloads import Index, Shape
from jitgrad.ir.shapes import element_count
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink
from jitgrad.schedule.analysis.contraction import Contraction
from jitgrad.schedule.passes.group_choice import Choice, GroupFinder, Reach, stored_at
from jitgrad.schedule.passes.masking import skip_masked
from jitgrad.schedule.plan import BLOCK, Group, Kernel, Plan, Step
from jitgrad.schedule.rangeify.layout import choose_order
from jitgrad.schedule.ranges import dense_strides, distance, extent_of, new_range, offset, point_count, reindex

MOST_BLOCKS = 2**40
"""More than memory holds, and few enough that bounds on the indices stay within 64 bits."""
FEW_QUERIES = 4
"""So many rows, one by one, cost less than a register tile that they leave mostly empty."""


class Local(NamedTuple):
    """A block's part of a buffer: the element at some coordinates lies at `start` plus them times the `strides`."""

    memory: UOp
    strides: Shape
    start: Index


class Blocking:
    """Rewrites a chain's kernels to work on one block, which a run-time size numbers."""

    def __init__(self, choice: Choice, plan: Plan, target: Target, constants: frozenset[UOp]) -> None:
        self.choice, self.plan, self.target, self.constants = choice, plan, target, constants
        *_, last = choice.members.values()
        self.extent = extent_of(last.axis)
        along = ceil_div(self.extent, choice.block)
        self.blocks = along * point_count(choice.singles)
        rest, self.position = divide(size(BLOCK, 0, min(upper(self.blocks), MOST_BLOCKS) - 1), along)
        self.steps: dict[UOp, Index] = {}
        for axis in reversed(choice.singles):
            rest, self.steps[axis] = divide(rest, extent_of(axis))
        self.local: dict[UOp, Local] = {}
        self._turned: set[UOp] = set()
        """The buffers whose layout a contraction in the block has chosen anew."""
        self.kernels = [self._restricted(kernel, reach) for kernel, reach in choice.members.items()]

    def _restricted(self, kernel: Kernel, reach: Reach) -> Kernel:
        low, length = self.position * self.choice.block * reach.scale + reach.before, reach.length(self.choice.block)
        start = maximum(low, 0)
        count = minimum(length, minimum(low + length, extent_of(reach.axis)) - start)
        is_one_row = (length, reach.before) == (1, 0) and extent_of(reach.axis) == self.extent
        part = new_range(reach.axis.arg, 1 if is_one_row else maximum(count, 0))
        values = {reach.singles[axis]: node_of(step) for axis, step in self.steps.items()}
        binders: dict[UOp, tuple[UOp, ...]] = dict.fromkeys(values, ()) | {reach.axis: (part,)}
        values[reach.axis] = node_of(start + index_of(part))
        loads = {load: self._relocated(load) for load in kernel.loads if load.src[0] in self.local}
        (store,) = reindex(kernel.body, loads).src
        if kernel in self.choice.local:
            stored = [lone_atom(place) for place in stored_at(self.plan, kernel)]
            axes = [part if axis is reach.axis else None if axis in values else axis for axis in stored]
            order = choose_order(reindex(store.src[2], values), axes, True, self.target, self.constants)
            if Contraction.of_kernel(kernel.body) or not self._turned.isdisjoint(kernel.reads):
                self._turned.add(store.src[0])
            else:
                order.sort(key=lambda place: -distance(store, stored[place] or part))
            shape = [length if axis is part else extent_of(axis) if axis else 1 for axis in axes]
            self._allocate(store.src[0], shape, order, axes.index(part), low)
            store = store.replace(src=(*self._relocated(kernel.body.src[0]).src[:2], *store.src[2:]))
        return replace(kernel, body=reindex(sink([store]), values, binders))

    def _allocate(self, buffer: UOp, shape: list[Index], order: list[int], cut: int, low: Index) -> None:
        """Long rows are padded so that each starts a vector."""
        lanes = self.target.vector_bytes // buffer.dtype.itemsize
        if upper(shape[order[-1]]) > 2 * lanes:
            shape[order[-1]] = ceil_div(shape[order[-1]], lanes) * lanes
        memory = self.plan.new_buffer(buffer.dtype, element_count(tuple(shape[place] for place in order)))
        strides = dense_strides(tuple(shape), order)
        self.local[buffer] = Local(memory, strides, -low * strides[cut])

    def _relocated(self, access: UOp) -> UOp:
        memory, strides, start = self.local[access.src[0]]
        index = start + offset(self.plan.coordinates[access], strides)
        return access.replace(src=(memory, node_of(index), *access.src[2:]))

    def own_plan(self) -> Plan:
        """What does not depend on the block counts as constant, so that packing it moves out of the group."""
        local = frozenset(each.memory for each in self.local.values())
        written = frozenset().union(*(kernel.writes for kernel in self.kernels))
        read = frozenset().union(*(kernel.reads for kernel in self.kernels)) - written
        kernels = tuple(skip_masked(self.kernels, local))
        return Plan(kernels, tuple(read), tuple(written - local), constants=read, numbers=self.plan.numbers)


def _versions(choice: Choice) -> list[tuple[Choice, Index]]:
    """The ways to run a chain, each with a factor for its blocks. At any sizes one factor is 1, and any other 0."""
    if not choice.may_have_few_rows():
        return [(choice, 1)]
    *_, last = choice.members.values()
    is_many = minimum(maximum(extent_of(last.axis) - FEW_QUERIES, 0), 1)
    return [(choice, is_many), (replace(choice, block=1), 1 - is_many)]


def group_kernels(plan: Plan, target: Target, finish: Callable[[Plan], Plan]) -> Plan:
    """`finish` runs the remaining passes on a group's own plan, for one core."""
    finder = GroupFinder(plan, target)
    steps: list[Step] = []
    grouped: set[Step] = set()
    for step in reversed(plan.steps):
        if choice := finder.take_group(step):
            grouped.update(choice.members)
            for version, runs in _versions(choice):
                blocking = Blocking(version, plan, target, finder.constants)
                inner = finish(blocking.own_plan())
                local = frozenset().union(*(member.writes for member in inner.steps)).difference(inner.outputs)
                steps += (Group(tuple(inner.kernels()), blocking.blocks * runs, local), *reversed(inner.preparation))
        elif step not in grouped:
            steps.append(step)
    return replace(plan.with_steps(reversed(steps)), coordinates={})
