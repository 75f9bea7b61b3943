"""Which kernels run block by block, and how large the blocks are.

The last kernel's axes are cut into blocks. Each kernel before it computes what the next ones read of a block, with a
halo if they reach further.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import (
    coefficient_of,
    index_of,
    lone_atom,
    lower,
    ranges_of,
    upper,
)
from jitgrad.ir.payloads import Index, Shape
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.contraction import Contraction, may_be_short
from jitgrad.schedule.passes.packing import constant_buffers
from jitgrad.schedule.plan import Kernel, Plan, Step, writes_only
from jitgrad.schedule.ranges import distance, estimate, fewest_points, is_fixed, points

MAX_MEMBERS = 16
DWARFED = 3
"""How many times its other operand the result or operand of a contraction must be, for blocks to pay."""
HUGE = 32
"""Buffers this many times the cache are worth keeping out of memory even if a block of them overflows it."""
MAX_INTENSITY = 48
"""With more multiply-adds than this for each byte saved, the arithmetic hides the memory anyway."""
MAX_HALO_SHARE = 0.3
MIN_RUN_BYTES = 4096
"""A block of a stencil is a stretch of memory at least this long, or the prefetchers lose track."""


@dataclass(frozen=True)
class Reach:
    """The part of a kernel that a block needs: along `axis`, from `before` to `after` around the block's own ends."""

    axis: UOp
    singles: Mapping[UOp, UOp]
    """For each axis of the last kernel that a block could take one step of, this kernel's range that follows it."""
    scale: int = 1
    before: int = 0
    after: int = 0

    def length(self, block: int) -> int:
        return self.scale * block + self.after - self.before


@dataclass(frozen=True)
class Choice:
    """`members` are in the plan's order. What the `local` ones write is read by no other step."""

    members: dict[Kernel, Reach]
    local: set[Kernel]
    singles: list[UOp]
    block: int
    fits: bool

    def may_have_few_rows(self) -> bool:
        """Whether its products may have a few rows and still much to sum, as a decoder's queries and keys do."""
        *_, (last, reach) = self.members.items()
        is_free = may_be_short(reach.axis) and reach.axis.src[0] not in _summed_extents(last)
        return is_free and self.block > 1 and Contraction.of_kernel(last.body) is not None


class GroupFinder:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.places = {step: place for place, step in enumerate(plan.steps)}
        self.readers: dict[UOp, list[Step]] = defaultdict(list)
        self.writers: dict[UOp, list[Step]] = defaultdict(list)
        for step in plan.steps:
            for memory in step.reads:
                self.readers[memory].append(step)
            for memory in step.writes:
                self.writers[memory].append(step)
        self.least_bytes = target.l2_bytes
        """A smaller buffer stays in the caches without help."""
        self.updates = dict(plan.updates)
        self.constants = constant_buffers(plan)
        self.taken: set[Step] = {step for step in plan.steps if writes_only(step, self.constants)}

    def _is_plain(self, step: Step) -> bool:
        """Whether a step is a kernel that any part of can run alone, and that loses no write in place by joining."""
        if not isinstance(step, Kernel) or step.is_ordered or step in self.taken:
            return False
        (store,) = step.body.src
        return store in self.plan.coordinates and self.updates.get(store.src[0]) not in step.reads

    def _producer(self, memory: UOp) -> Kernel | None:
        writers = self.writers[memory]
        if len(writers) != 1 or not self._is_plain(writers[0]):
            return None
        assert isinstance(writers[0], Kernel)
        return writers[0] if all(place == 0 or lone_atom(place) for place in stored_at(self.plan, writers[0])) else None

    def _reaches(self, producer: Kernel, members: Mapping[Kernel, Reach]) -> Iterator[Reach | None]:
        """What each load of the producer's result needs of it."""
        axes = [lone_atom(place) for place in stored_at(self.plan, producer)]
        for reader in self.readers[producer.body.src[0].src[0]]:
            if isinstance(reader, Kernel) and (outer := members.get(reader)):
                for load in (load for load in reader.loads if load.src[0] in producer.writes):
                    at = dict(zip(axes, self.plan.coordinates[load], strict=True))
                    yield None if _rebinds(reader, outer.axis) else _reach_through(at, outer, load)

    def _grow(self, last: Kernel, axis: UOp) -> dict[Kernel, Reach]:
        others = {other: other for other in last.body.src[0].bound_ranges if other is not axis}
        members = {last: Reach(axis, others)}
        queued: set[UOp] = set()
        pending = [(-self.places[last], last)]
        while pending and len(members) < MAX_MEMBERS:
            kernel = heapq.heappop(pending)[1]
            if kernel is not last:
                reach = _joined(list(self._reaches(kernel, members)))
                if reach is None or not self._suits(kernel, reach) or not self._may_leave(kernel, reach, members, last):
                    continue
                members[kernel] = reach
            for memory in kernel.reads - queued:
                queued.add(memory)
                if producer := self._producer(memory):
                    heapq.heappush(pending, (-self.places[producer], producer))
        return dict(reversed(members.items()))

    def _suits(self, kernel: Kernel, reach: Reach) -> bool:
        """A contraction reads its other operand again for each block.

        That must be small, or else many times smaller than what the blocks keep out of memory, as attention's keys are.
        """
        if (found := Contraction.of_kernel(kernel.body)) is None:
            return True
        other = found.other(found.operand_along(reach.axis))
        largest = max(points(access.src[1].ranges) for access in kernel.accesses)
        small = points(other.ranges) * other.dtype.itemsize <= self.target.l2_bytes // 4
        return reach.axis not in other.ranges and (small or largest >= DWARFED * points(other.ranges))

    def _is_local(self, kernel: Kernel, members: Mapping[Kernel, Reach]) -> bool:
        (memory,) = kernel.writes
        return memory not in self.plan.outputs and all(reader in members for reader in self.readers[memory])

    def _may_leave(self, kernel: Kernel, reach: Reach, members: Mapping[Kernel, Reach], last: Kernel) -> bool:
        """A result that other steps read too must be written whole, once, and before they run."""
        if _rebinds(kernel, reach.axis):
            return False
        if self._is_local(kernel, members):
            return True
        outside = [reader for reader in self.readers[next(iter(kernel.writes))] if reader not in members]
        exact = (reach.scale, reach.before, reach.after) == (1, 0, 0) and reach.axis.src == members[last].axis.src
        return exact and all(self.places[reader] > self.places[last] for reader in outside)

    def _saving(self, kernel: Kernel, members: Mapping[Kernel, Reach]) -> int:
        """The bytes that stay out of memory. A result that is only read in step would be fused away in any case."""
        (memory,) = kernel.writes
        if not self._is_local(kernel, members):
            return 0
        readers = [reader for reader in self.readers[memory] if isinstance(reader, Kernel)]
        in_step = all(not r.folds and sum(load.src[0] is memory for load in r.loads) == 1 for r in readers)
        return 0 if in_step else estimate(memory.arg.size) * memory.dtype.itemsize

    def _is_large(self, kernel: Kernel, members: Mapping[Kernel, Reach], last: Kernel) -> bool:
        """Whether a result is worth keeping out of memory. Run-time sizes may be small, unless it has their square."""
        axes = kernel.body.src[0].bound_ranges
        is_square = not _open_axes(kernel, members[kernel], ()).isdisjoint(_summed_extents(last))
        likely = 1 if is_square else points(axes) // fewest_points(axes)
        return self._saving(kernel, members) >= self.least_bytes * likely

    def _choices(self, last: Kernel, axis: UOp) -> Iterator[tuple[float, Choice]]:
        """The longest chain along an axis, and shorter ones until the blocks of one fit the cache."""
        grown = list(self._grow(last, axis).items())
        for start in range(len(grown) - 1):
            if (choice := self._choice(last, dict(grown[start:]))) and not self._splits(choice, grown[:start]):
                saving = sum(self._saving(kernel, choice.members) for kernel in choice.local)
                products = sum(points(node.src[0].ranges) for kernel in choice.members for node in kernel.folds)
                if (choice.fits and products <= MAX_INTENSITY * saving) or saving > HUGE * self.target.l2_bytes:
                    yield saving * (1 if choice.fits else 0.5), choice
                    return

    def _splits(self, choice: Choice, dropped: Iterable[tuple[Kernel, Reach]]) -> bool:
        """Whether a chain starts amid far larger buffers than its result, which a chain of their own should hide."""
        *_, last = choice.members
        read = frozenset().union(*(kernel.reads for kernel in choice.members))
        left = (kernel for kernel, _ in dropped if not kernel.writes.isdisjoint(read))
        return any(_elements(kernel) > 2 * DWARFED * _elements(last) for kernel in left)

    def _choice(self, last: Kernel, grown: dict[Kernel, Reach]) -> Choice | None:
        members: dict[Kernel, Reach] = {}
        for kernel, reach in grown.items():
            follows = any(not earlier.writes.isdisjoint(kernel.reads) for earlier in members)
            if follows or (kernel is not last and self._is_large(kernel, grown, last)):
                members[kernel] = reach
        if last not in members or not self._suits(last, members[last]):
            return None
        if not is_fixed(members[last].axis) and not _summed_extents(last):
            return None  # it may be a batch of one
        local = {kernel for kernel in members if kernel is not last and self._is_local(kernel, members)}
        if any(not self._may_leave(kernel, members[kernel], members, last) for kernel in members if kernel is not last):
            return None
        singles = [other for other in members[last].singles if self._is_single(other, members, local)]
        if any(_open_axes(kernel, members[kernel], singles) - _summed_extents(last) for kernel in local):
            return None
        rows = sorted(
            _elements(kernel)
            * kernel.body.src[0].src[0].dtype.itemsize
            * members[kernel].scale
            // points([members[kernel].axis, *(members[kernel].singles[other] for other in singles)])
            for kernel in local
        )
        if not rows or not (block := self._block(members, sum(rows[-2:]), singles)):
            return None
        if sum(rows) * max(reach.length(block) for reach in members.values()) > self.target.max_scratch_bytes // 2:
            return None
        if not self._reads_whole_lines(members, local, block):
            return None
        return Choice(members, local, singles, block, fits=sum(rows[-2:]) * block <= self.target.l2_bytes)

    def _reads_whole_lines(self, members: Mapping[Kernel, Reach], local: set[Kernel], block: int) -> bool:
        """Whether a block's part of each buffer outside the group lies in stretches of a few cache lines at least.

        A buffer with fewer lines than the blocks keep out of memory may lie in any order.
        """
        hidden = max(map(_elements, local)) // (self.target.vector_bytes // 4)
        inside = frozenset().union(*(kernel.writes for kernel in local))
        for kernel, reach in members.items():
            for access in kernel.accesses:
                if (
                    access.src[0] not in inside
                    and len(access.src[1].ranges) > 1
                    and points(access.src[1].ranges) > hidden
                ):
                    run = reach.length(block) * distance(access, reach.axis) * access.src[0].dtype.itemsize
                    if 0 < run < 128 and block < points([reach.axis]):
                        return False
        return True

    def _is_single(self, axis: UOp, members: Mapping[Kernel, Reach], local: set[Kernel]) -> bool:
        """Whether each block should take one step of an axis: all follow it, and none gains from more at once."""
        *_, last = members
        for kernel, reach in members.items():
            own = reach.singles.get(axis)
            if own is None or _rebinds(kernel, own) or (kernel not in local and own.src != axis.src):
                return False
        if products := [kernel for kernel in members if Contraction.of_kernel(kernel.body)]:
            return all(members[kernel].singles[axis] in _batch_axes(kernel) for kernel in products)
        return distance(last.body.src[0], axis) > distance(last.body.src[0], members[last].axis)

    def _block(self, members: Mapping[Kernel, Reach], row_bytes: int, singles: list[UOp]) -> int | None:
        """How many steps of the axis make a block."""
        *_, last = members
        axis, lanes, repeats = members[last].axis, self.target.vector_bytes // 4, fewest_points(singles)
        extent, fitting = points([axis]), self.target.l2_bytes // (2 * row_bytes)
        if products := [(kernel, reach) for kernel, reach in members.items() if Contraction.of_kernel(kernel.body)]:
            if any(reach.length(1) > 1 for _, reach in products):
                return None
            unit = 64 if lanes >= 16 else 48  # whole register tiles, with the axis as their rows or their columns
            rows = min(_rows_per_step(kernel, reach, singles) for kernel, reach in products)
            block = extent if extent * rows <= 2 * unit and extent <= fitting else -(-unit // rows)
            block = block if rows == 1 else max(min(block, fitting), -(-unit // (2 * rows)))
            return block if extent * rows >= unit // 2 and repeats * -(-extent // block) >= self.target.cores else None
        blocks = max(-(-extent // max(fitting, 1)), -(-2 * self.target.cores // repeats))
        block = -(-extent // (-(-blocks // self.target.cores) * self.target.cores))
        halo = sum(reach.length(block) / (reach.scale * block) - 1 for reach in members.values()) / len(members)
        run = block * distance(last.body.src[0], axis) * last.body.src[0].src[0].dtype.itemsize
        return block if halo <= MAX_HALO_SHARE and run >= MIN_RUN_BYTES else None

    def take_group(self, last: Step) -> Choice | None:
        """The best chain that ends in a step. Its members join no other."""
        if not isinstance(last, Kernel) or not self._is_plain(last):
            return None
        sources = (memory for memory in last.reads if self._producer(memory))
        if not any(estimate(memory.arg.size) * memory.dtype.itemsize >= self.least_bytes for memory in sources):
            return None
        found = (scored for axis in reversed(last.body.src[0].bound_ranges) for scored in self._choices(last, axis))
        choice = max(found, key=lambda scored: scored[0], default=(0, None))[1]
        self.taken.update(choice.members if choice else ())
        return choice


def stored_at(plan: Plan, kernel: Kernel) -> Shape:
    return plan.coordinates[kernel.body.src[0]]


def _elements(kernel: Kernel) -> int:
    return points(kernel.body.src[0].bound_ranges)


def _open_axes(kernel: Kernel, reach: Reach, singles: Iterable[UOp]) -> set[UOp]:
    """The run-time extents that a block of a kernel's result has whole."""
    cut = {reach.axis, *(reach.singles[axis] for axis in singles)}
    return {axis.src[0] for axis in kernel.body.src[0].bound_ranges if axis not in cut and not is_fixed(axis)}


def _summed_extents(kernel: Kernel) -> set[UOp]:
    """The run-time extents that a kernel reduces over, as attention's last does over its keys."""
    return {axis.src[0] for node in kernel.folds for axis in node.bound_ranges if not is_fixed(axis)}


def _rows_per_step(kernel: Kernel, reach: Reach, singles: list[UOp]) -> int:
    """How many rows of a contraction's operand one step of the block's axis stands for."""
    found = Contraction.of_kernel(kernel.body)
    assert found is not None
    own = found.own_axes(found.operand_along(reach.axis))
    return points(set(own) - {reach.axis, *(reach.singles[axis] for axis in singles)})


def _batch_axes(kernel: Kernel) -> frozenset[UOp]:
    found = Contraction.of_kernel(kernel.body)
    return found.fold.ranges & found.operands[0].ranges & found.operands[1].ranges if found else frozenset()


def _rebinds(kernel: Kernel, axis: UOp) -> bool:
    """Whether a reduction in the kernel runs over the same range as the store does, which cannot then be cut."""
    return any(axis in node.bound_ranges for node in kernel.folds)


def _reach_through(at: Mapping[UOp | None, Index], outer: Reach, load: UOp) -> Reach | None:
    """`at` is the coordinate that a load has along each of its producer's ranges."""
    moving = [axis for axis, place in at.items() if axis and outer.axis in ranges_of([place])]
    if len(moving) != 1 or any(node.op is Ops.LOAD for node in load.src[1].toposort()):
        return None
    step = coefficient_of(at[moving[0]], outer.axis)
    rest = at[moving[0]] - step * index_of(outer.axis)
    if not isinstance(step, int) or step < 1 or outer.axis in ranges_of([rest]):
        return None
    lone = {lone_atom(place): axis for axis, place in at.items() if axis}
    singles = {key: lone[own] for key, own in outer.singles.items() if own in lone}
    before, after = step * outer.before + lower(rest), step * (outer.after - 1) + upper(rest) + 1
    return Reach(moving[0], singles, step * outer.scale, before, after)


def _joined(reaches: list[Reach | None]) -> Reach | None:
    """The least reach that covers all of them. None if one is unknown, or if they run along different axes."""
    known = [reach for reach in reaches if reach]
    if not known or len(known) < len(reaches) or len({(reach.axis, reach.scale) for reach in known}) > 1:
        return None
    singles = {key: own for key, own in known[0].singles.items() if all(r.singles.get(key) is own for r in known)}
    before, after = min(reach.before for reach in known), max(reach.after for reach in known)
    return replace(known[0], singles=singles, before=before, after=after)
