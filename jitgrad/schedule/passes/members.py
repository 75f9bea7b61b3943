"""Takes the body of a counted loop. If it works on members that never meet, such as the sequences of a batch, gives
one in which each thread takes a block of them through many turns, with its state in cache and no wait between turns.

A buffer that belongs to the members has a *period*: each stretch of that many elements holds an equal run for each
member. What the members share, such as the count of the turns, every block computes for itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import (
    conditions_of,
    from_terms,
    index_of,
    lower,
    minimum,
    node_of,
    size,
    terms_of,
    tested_index,
    upper,
)
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink
from jitgrad.schedule.costs import OP_COSTS
from jitgrad.schedule.passes.packing import constant_buffers
from jitgrad.schedule.plan import BLOCK, Group, Kernel, Plan, Turns, writes_only
from jitgrad.schedule.ranges import (
    bytes_touched,
    estimate,
    is_fixed,
    is_open,
    load,
    new_range,
    nodes_of,
    points,
    ranges_over,
    reindex,
    store,
    store_copy,
    stride_of,
    with_accesses,
)
from jitgrad.schedule.reshaping import renumber_ranges, rigid_ranges

MAX_STORES = 128
"""The search for the members takes time with the square of this at worst."""
MAX_SHARED = 1024
"""The elements of a buffer that each block may keep a copy of."""
MAX_SHARED_WORK = 0.2
MIN_TURN_WORK, MIN_LOOP_WORK = 1000, 50_000
"""In vector instructions. A turn must hide the cache lines that two blocks both write, and a loop waking a thread."""
MAX_LONE_WORK = 12_000
"""A microsecond or two, of which a second thread would save less than it takes to pass it the state."""
PAUSE_WORK = 10**8
"""About 20 ms of a core, after which the loop looks for Ctrl-C."""
MIN_AT_ONCE = 8
"""Fewer turns than this would gain little from the cache."""
RUN_BYTES = 128
"""The pair of cache lines that a core fetches together."""
MANY_ROWS = 32
"""A block of so many members hides reading weights that overflow the cache."""


@dataclass(frozen=True)
class Members:
    """`axes` has the range that runs through the members, for each store that is not shared."""

    axes: Mapping[UOp, UOp]
    periods: Mapping[UOp, int]

    @property
    def count(self) -> int:
        return math.gcd(*(points([axis]) for axis in self.axes.values()))


def _accesses(written: UOp) -> list[UOp]:
    return nodes_of(written, Ops.LOAD, Ops.STORE)


def _whole_periods(access: UOp, axis: UOp, period: int) -> Index | None:
    """How many periods an access skips, if each step of `axis` keeps to its own equal part of the next one."""
    step = stride_of(access, axis)
    if not isinstance(step, int) or step * points([axis]) != period:
        return None
    rest = index_of(access.src[1]) - step * index_of(axis)
    whole = from_terms({product: n // period for product, n in terms_of(rest).items() if product and n % period == 0})
    rest -= whole * period
    tested = map(tested_index, conditions_of(access.src[3 if access.op is Ops.STORE else 2]))
    slacks = [0, *(index for index in tested if index is not None)]  # none is negative where the access happens
    low, high = max(lower(rest - slack) for slack in slacks), min(upper(rest + slack) for slack in slacks)
    return whole + low // period if high - low // period * period < step else None


def _members_along(first: UOp, axis: UOp, accesses: Mapping[UOp, Sequence[UOp]]) -> Members | None:
    """`accesses` has those of each store to the buffers that the body writes."""
    axes, periods, pending = {first: axis}, dict[UOp, int](), [first]
    while pending:
        own = axes[written := pending.pop()]
        for access in accesses[written]:
            if isinstance(step := stride_of(access, own), int) and step > 0:
                periods.setdefault(access.src[0], step * points([own]))
        for other in (other for other in accesses if other not in axes):
            for access in (each for each in accesses[other] if each.src[0] in periods):
                free = (each for each in other.bound_ranges if is_fixed(each))
                found = next((e for e in free if _whole_periods(access, e, periods[access.src[0]]) is not None), None)
                if found is None:
                    return None
                axes[other] = found
                pending.append(other)
                break
    for written, own in axes.items():
        rebound = {bound for node in nodes_of(written, Ops.FOLD) for bound in node.bound_ranges}
        if own in rebound | rigid_ranges(written.toposort()) or written.src[0] not in periods:
            return None
        theirs = (access for access in accesses[written] if access.src[0] in periods)
        if any(_whole_periods(access, own, periods[access.src[0]]) is None for access in theirs):
            return None
    return Members(axes, periods)


def _work(stores: Sequence[UOp], target: Target) -> int:
    """In vector instructions, as if all were in full vectors."""
    nodes = (node for node in sink(stores).toposort() if node.op in OP_COSTS or node.op in (Ops.LOAD, Ops.STORE))
    return sum(OP_COSTS.get(n.op, 1) * points(n.ranges.union(n.bound_ranges)) for n in nodes) * 4 // target.vector_bytes


def _find_members(kernels: Sequence[Kernel], target: Target) -> Members | None:
    written = frozenset().union(*(kernel.writes for kernel in kernels))
    stores = [each for kernel in kernels for each in kernel.body.src]
    accesses = {each: [access for access in _accesses(each) if access.src[0] in written] for each in stores}
    first = max(stores, key=lambda each: _work([each], target))
    for axis in filter(is_fixed, first.bound_ranges):
        if (members := _members_along(first, axis, accesses)) and members.count > 1:
            shared = [each for each in stores if each not in members.axes]
            small = all(upper(each.src[0].arg.size) <= MAX_SHARED for each in shared)
            if small and _work(shared, target) <= MAX_SHARED_WORK * _work(stores, target):
                return members
    return None


def _block_size(members: Members, target: Target) -> int | None:
    """How many members make a block: one for each core, or less so that it fits the cache. None if blocks lose."""
    count, cores = members.count, target.cores
    accesses = [(each, axis) for written, axis in members.axes.items() for each in _accesses(written)]
    own = bytes_touched(access for access, axis in accesses if axis in access.src[1].ranges)
    weights = bytes_touched(access for access, axis in accesses if axis not in access.src[1].ranges)
    least = MANY_ROWS if weights > target.l2_bytes * 3 // 4 else 1
    blocks = cores * max(1, min(-(-4 * own // (cores * target.l2_bytes)), count // (cores * MANY_ROWS)))
    block = -(-count // blocks)
    block = -(-block // target.vector_bytes) * target.vector_bytes if block > 4 * target.vector_bytes else block
    shortest = min(period * memory.dtype.itemsize for memory, period in members.periods.items()) * block // count
    is_even = 3 * block * cores <= 4 * count or weights + own <= target.l2_bytes // 4
    shares_few_lines = shortest >= RUN_BYTES or own > shortest * RUN_BYTES
    return block if least <= block < count and is_even and shares_few_lines else None


class _Blocks:
    """Rewrites a body's kernels to work on one block, which a run-time size numbers."""

    def __init__(self, plan: Plan, members: Members, block: int, written: Sequence[UOp]) -> None:
        self.members, self.block, self.count = members, block, -(-members.count // block)
        self.number = size(BLOCK, 0, self.count - 1)
        self.local: dict[UOp, UOp] = {}
        """A block's part of each temporary."""
        self.copies: dict[UOp, UOp] = {}
        """For each shared part of the state, a buffer with a copy for each block."""
        for memory in written:
            elements, spacing = memory.arg.size, RUN_BYTES // memory.dtype.itemsize
            if memory not in plan.inputs and memory in members.periods:
                periods = -(-elements // members.periods[memory])
                self.local[memory] = plan.new_buffer(memory.dtype, periods * self._own_period(memory))
            elif memory not in plan.inputs:
                self.local[memory] = memory
            elif memory not in members.periods:
                self.copies[memory] = plan.new_buffer(
                    memory.dtype, self.count * (-(-elements // spacing) + 1) * spacing
                )

    def _own_period(self, memory: UOp) -> int:
        return self.members.periods[memory] // self.members.count * self.block

    def _spacing(self, memory: UOp) -> int:
        return int(self.copies[memory].arg.size // self.count)

    def restricted(self, kernel: Kernel) -> Kernel:
        return replace(kernel, body=renumber_ranges(sink(map(self._restricted, kernel.body.src))))

    def _restricted(self, written: UOp) -> UOp:
        axis = self.members.axes.get(written)

        def relocated(access: UOp, src: list[UOp]) -> list[UOp]:
            memory, shift = self._relocated(access, axis)
            return [memory, node_of(index_of(src[1]) + shift), *src[2:]]

        moved = with_accesses(written, relocated)
        if axis is None:
            return moved
        extent = points([axis])
        length = extent // self.members.count * self.block
        part = new_range(axis.arg, minimum(length, extent - self.number * length))
        return reindex(moved, {axis: node_of(self.number * length + index_of(part))}, {axis: (part,)})

    def _relocated(self, access: UOp, axis: UOp | None) -> tuple[UOp, Index]:
        """The buffer that a block uses in place of an access's, and what to add to the index."""
        memory = access.src[0]
        if memory in self.copies:
            return self.copies[memory], self.number * self._spacing(memory)
        if axis is None or memory not in self.local or memory not in self.members.periods:
            return memory, 0
        period, own = self.members.periods[memory], self._own_period(memory)
        return self.local[memory], (_whole_periods(access, axis, period) or 0) * (own - period) - self.number * own

    def handing_out(self, memory: UOp) -> Kernel:
        axes, (block, place) = ranges_over((self.count, memory.arg.size))
        written = store(self.copies[memory], block * self._spacing(memory) + place, load(memory, place), axes)
        return Kernel.of(written, reason="each block of a loop keeps a copy")

    def taking_back(self, memory: UOp) -> Kernel:
        return Kernel.of(store_copy(memory, self.copies[memory]), reason="a loop carries it")


def suits_one_core(body: Plan, target: Target) -> bool:
    """Whether all that a turn touches stays in one core's cache, and no kernel would repay moving some to another."""
    if target.is_gpu or not all(isinstance(step, Kernel) for step in body.steps):
        return False
    constants = constant_buffers(body)
    kernels = [kernel for kernel in body.kernels() if not kernel.writes <= constants]
    if any(is_open(node) for kernel in kernels for node in kernel.nodes if node.op is Ops.RANGE):
        return False
    touched = bytes_touched(access for kernel in kernels for access in _accesses(kernel.body))
    return touched <= target.l2_bytes // 2 and all(_work(k.body.src, target) < MAX_LONE_WORK for k in kernels)


def separate_members(plan: Plan, counter: UOp, turns: Index, target: Target, finish: Callable[[Plan], Plan]) -> Plan:
    """`finish` schedules a block's own plan, for one core."""
    constants = constant_buffers(plan)
    early = [step for step in plan.steps if writes_only(step, constants)]
    kernels = [step for step in plan.steps if isinstance(step, Kernel) and not step.writes <= constants]
    stores = [each for kernel in kernels for each in kernel.body.src]
    if len(early) + len(kernels) < len(plan.steps) or len(stores) > MAX_STORES:
        return plan
    written = list(dict.fromkeys(each.src[0] for each in stores))
    work, ranges = _work(stores, target), nodes_of(sink(stores), Ops.RANGE)
    is_sized = all(isinstance(memory.arg.size, int) for memory in written if memory not in plan.inputs)
    if work < MIN_TURN_WORK or work * estimate(turns) < MIN_LOOP_WORK or not is_sized or any(map(is_open, ranges)):
        return plan
    if not (members := _find_members(kernels, target)) or not (block := _block_size(members, target)):
        return plan
    blocks = _Blocks(plan, members, block, written)
    if sum(each.arg.size * each.dtype.itemsize for each in blocks.local.values()) > target.max_scratch_bytes // 2:
        return plan
    own = tuple(map(blocks.restricted, kernels))
    kept = [blocks.copies.get(memory, memory) for memory in written if memory not in blocks.local]
    inner = finish(Plan(own, tuple(constants), tuple(kept), constants=constants, numbers=plan.numbers))
    local = frozenset().union(*(step.writes for step in inner.steps)).difference(kept)
    at_once = max(PAUSE_WORK * target.cores // work, MIN_AT_ONCE)
    group = Group(tuple(inner.kernels()), blocks.count, local, Turns(counter, at_once, turns))
    before, after = map(blocks.handing_out, blocks.copies), map(blocks.taking_back, blocks.copies)
    return plan.with_steps([*early, *inner.preparation, *before, group, *after])
