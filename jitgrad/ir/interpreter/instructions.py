"""What a GPU's matrix instructions do, for a block of threads in lockstep.

Asynchronous work finishes as late as it may, so a missing wait shows as a read of unwritten memory or as a race.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import CompilerError
from jitgrad.ir import instructions
from jitgrad.ir.instructions import CHUNK_BYTES, DOT_DEPTH, GROUP, Described, Queue
from jitgrad.ir.interpreter.arrays import Sizes, concrete, extent_of
from jitgrad.ir.interpreter.memory import CheckedMemory, Traffic
from jitgrad.ir.interpreter.numbers import Array, widened
from jitgrad.ir.interpreter.threads import Threads
from jitgrad.ir.payloads import TensorMap
from jitgrad.ir.tiles import WARP
from jitgrad.ir.uop import UOp

_Work = Callable[[], None]
_ALWAYS = np.asarray(True)
_LINE_BYTES = 128  # the banks of shared memory, side by side


def _matrices(fragments: Array) -> Array:
    """Each warp's matrix, from each thread's tile."""
    _, rows, columns, _ = fragments.shape
    return fragments.reshape(-1, 8, 4, rows, columns, 2).transpose(0, 3, 1, 4, 2, 5).reshape(-1, 8 * rows, 8 * columns)


def _fragments(matrices: Array) -> Array:
    rows, columns = (extent // 8 for extent in matrices.shape[1:])
    return matrices.reshape(-1, rows, 8, columns, 4, 2).transpose(0, 2, 4, 1, 3, 5).reshape(-1, rows, columns, 2)


def _swizzled(places: Array, itemsize: int, span_bytes: int) -> Array:
    """Within each span, the number of a chunk is XORed with that of its line of banks."""
    address = places * itemsize
    return np.asarray((address ^ address // _LINE_BYTES % (span_bytes // CHUNK_BYTES) * CHUNK_BYTES) // itemsize)


def _require_aligned(places: Array, multiple: int, what: str) -> None:
    if (places % multiple).any():
        raise CompilerError(f"{what} is not aligned to {multiple} elements")


@dataclass
class _Signal:
    phase: int = 0
    arrived: bool = False
    copies: list[_Work] = field(default_factory=list)


class Units:
    """The copy engine and the tensor cores, for one run of a block. Operands have each thread's tile along axis 0."""

    def __init__(self, threads: Threads, traffic: Mapping[CheckedMemory, Traffic], sizes: Sizes) -> None:
        self.threads, self.traffic, self.sizes = threads, traffic, sizes
        self.open: dict[Queue, list[_Work]] = defaultdict(list)
        self.batches: dict[Queue, list[list[_Work]]] = defaultdict(list)
        self.signals: dict[tuple[CheckedMemory, int], _Signal] = {}

    def run(self, node: UOp, operands: list[Array | CheckedMemory]) -> Array:
        tiles = (
            each if isinstance(each, CheckedMemory) else self.threads.split(each, source.shape)
            for each, source in zip(operands, node.src, strict=True)
        )
        result = _MEANINGS[type(node.arg)](self, node.arg, *tiles)
        return _ALWAYS if result is None else self.threads.join(result)

    def finish(self) -> None:
        if any(signal.copies for signal in self.signals.values()) or any(self.batches[Queue.STORES]):
            raise CompilerError("a block ends while the copy engine still uses its shared memory")

    def _note(self, memory: CheckedMemory, places: Array, writes: bool) -> None:
        """The first axis of `places` is over the threads, or over equal teams of them."""
        users = np.arange(len(places)) * (self.threads.count // len(places))
        self.traffic[memory].note(users.reshape(-1, *(1,) * (places.ndim - 1)), places, _ALWAYS, writes)

    def _claim(self, memory: CheckedMemory, places: Array) -> None:
        assert memory.written is not None
        memory.written[places] = False
        self._note(memory, places, writes=True)

    def _read_late(self, queue: Queue, memory: CheckedMemory, places: Array) -> Array:
        values = memory.load(places, _ALWAYS)

        def note() -> None:
            self._note(memory, places, writes=False)
            self.traffic[memory].readers[places] = Traffic.SEVERAL  # no one thread speaks for a warpgroup

        def finish() -> None:
            if memory.load(places, _ALWAYS).tobytes() != values.tobytes():
                raise CompilerError(f"{memory.name} is written while {queue.value} still read it")
            note()

        note()
        self.open[queue].append(finish)
        return values

    def commit(self, how: instructions.Commit) -> None:
        self.batches[how.queue].append(self.open.pop(how.queue, []))

    def wait(self, how: instructions.Await) -> None:
        while len(self.batches[how.queue]) > how.pending:
            for work in self.batches[how.queue].pop(0):
                work()

    def landed(self, how: instructions.Landed, sums: Array) -> Array:
        if self.batches[Queue.DOTS]:
            raise CompilerError("sums are read before their dots have been awaited")
        return sums

    def copy(
        self, how: instructions.Copy, shared: CheckedMemory, place: Array, memory: CheckedMemory, *source: Array
    ) -> None:
        (index, count), lanes = source, np.arange(how.width)
        count = count * how.width if count.dtype == bool else count
        spread = np.broadcast_arrays(*_same_rank(place, index, count))
        place, index, count = (each.reshape(len(each), -1, 1) for each in spread)
        _require_aligned(place | np.where(count > 0, index, 0), how.width, "an asynchronous copy")
        values = memory.load(index + lanes, lanes < count)

        def finish() -> None:
            shared.store(place + lanes, values, _ALWAYS, False)
            self._note(shared, place + lanes, writes=True)

        self._claim(shared, place + lanes)
        self.open[Queue.COPIES].append(finish)

    def _box(self, view: TensorMap, place: Array, corner: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        """Each element's place in shared memory, its index in global memory, and whether it lies in the map."""
        itemsize, strides = view.memory.dtype.itemsize, concrete(view.strides, self.sizes)
        start = extent_of(view.offset, self.sizes)
        _require_aligned(np.array([start, *strides[1:], corner[0][0]]), CHUNK_BYTES // itemsize, "a box's source")
        _require_aligned(place, 8 * view.swizzle_bytes // itemsize, "a box")
        at = np.indices(view.box[::-1]).reshape(len(view.box), -1)[::-1] + np.array([[each[0]] for each in corner])
        inside = ((at >= 0) & (at < np.array(concrete(view.extents, self.sizes))[:, None])).all(axis=0)
        places = _swizzled(place[0] + np.arange(at.shape[1]), itemsize, view.swizzle_bytes)
        return places[None], start + np.dot(strides, at)[None], inside[None]

    def copy_box(
        self, how: instructions.CopyBox, shared: CheckedMemory, place: Array, memory: CheckedMemory, *rest: Any
    ) -> None:
        mask, signals, slot, *corner = rest
        if mask[0]:
            width, lines, *ones = how.map.box
            view = replace(how.map, box=(width, lines << how.paired, *ones))
            places, index, inside = self._box(view, place, tuple(corner))
            self._claim(shared, places)
            self.traffic[shared].writers[places] = Traffic.NONE  # the signal orders it before its readers
            values = memory.load(index, inside)
            self.signals[signals, slot[0]].copies.append(partial(shared.store, places, values, _ALWAYS, False))

    def meet_pair(self, how: instructions.MeetPair) -> None:
        for traffic in self.traffic.values():
            traffic.readers[:] = Traffic.NONE
            if how.ordering:
                traffic.clear()

    def meet_some(self, how: instructions.MeetSome | instructions.MeetWarp) -> None:
        """Their earlier accesses are forgotten, so a later race with a thread outside them goes unseen."""
        first, count = (how.first, how.count) if isinstance(how, instructions.MeetSome) else (0, self.threads.count)
        for users in (each for traffic in self.traffic.values() for each in (traffic.readers, traffic.writers)):
            users[(users == Traffic.SEVERAL) | ((first <= users) & (users < first + count))] = Traffic.NONE

    def stagger(self, how: instructions.Stagger) -> None:
        for traffic in self.traffic.values() if how.early else ():
            traffic.readers[:] = Traffic.NONE

    def store_box(
        self, how: instructions.StoreBox, shared: CheckedMemory, place: Array, memory: CheckedMemory, *corner: Array
    ) -> None:
        places, index, inside = self._box(how.map, place, corner)
        memory.store(index, self._read_late(Queue.STORES, shared, places), inside, False)

    def reset_signal(self, how: instructions.ResetSignal, signals: CheckedMemory, slot: Array) -> None:
        self.signals[signals, slot[0]] = _Signal()

    def arrive(self, how: instructions.Arrive, signals: CheckedMemory, slot: Array, mask: Array) -> None:
        signal = self.signals[signals, slot[0]]
        if mask[0] and signal.arrived:
            raise CompilerError("a signal's phase ends twice with no wait in between")
        signal.arrived |= bool(mask[0])

    def await_signal(self, how: instructions.AwaitSignal, signals: CheckedMemory, slot: Array, parity: Array) -> None:
        signal = self.signals[signals, slot[0]]
        if signal.phase % 2 == parity[0]:
            if not signal.arrived:
                raise CompilerError("a block waits for a signal that never comes")
            for work in signal.copies:
                work()
            self.signals[signals, slot[0]] = _Signal(signal.phase + 1)

    def load_matrices(self, how: instructions.LoadMatrices, shared: CheckedMemory, index: Array) -> Array:
        _require_aligned(index, 8, "a matrix's row")
        rows, columns, _ = how.shape
        places = np.broadcast_to(_same_rank(index, np.zeros((1,) * 4))[0], (len(index), rows // 2, columns // 2, 1))
        self._note(shared, places + np.arange(8), writes=False)
        found = shared.load(places + np.arange(8), _ALWAYS).reshape(-1, 2, 2, 8, rows // 2, columns // 2, 8)
        down, across = (2, 1) if how.below else (1, 2)
        row, column = (6, 3) if how.transposed else (3, 6)
        return _fragments(found.transpose(0, 4, down, row, 5, across, column).reshape(-1, 8 * rows, 8 * columns))

    def warp_dot(self, how: instructions.WarpDot, sums: Array, left: Array, right: Array) -> Array:
        part = _matrices(left)[:, :, how.start : how.start + DOT_DEPTH]
        return _added(sums, part, _matrices(right))

    def _described(self, how: Described, shape: tuple[int, int], shared: CheckedMemory, start: Array) -> Array:
        """Each warpgroup's operand."""
        _require_aligned(start, 8 * how.width, "a warpgroup's operand")
        places = start[::GROUP, None, None] + how.offset(*np.indices(shape))
        return self._read_late(Queue.DOTS, shared, _swizzled(places, 2, 2 * how.width))

    def group_dot(self, how: instructions.GroupDot, sums: Array, *sources: Any) -> Array:
        right = self._described(how.right, (8 * how.shape[1], how.depth), *sources[-2:]).repeat(GROUP // WARP, axis=0)
        left = self._described(how.left, (GROUP // 2, how.depth), *sources[:2]) if how.left else _matrices(sources[0])
        self.commit(instructions.Commit(queue=Queue.DOTS))
        return _added(np.zeros_like(sums) if how.fresh else sums, left.reshape(len(right), 16, -1), right)


def _same_rank(*tiles: Array) -> list[Array]:
    rank = max(tile.ndim for tile in tiles)
    return [tile.reshape(len(tile), *(1,) * (rank - tile.ndim), *tile.shape[1:]) for tile in tiles]


def _added(sums: Array, left: Array, right: Array) -> Array:
    return np.asarray(sums + _fragments(widened(left) @ widened(right).transpose(0, 2, 1)), np.float32)


_MEANINGS: dict[type[instructions.Instruction], Callable[..., Array | None]] = {
    instructions.Commit: Units.commit,
    instructions.Await: Units.wait,
    instructions.Landed: Units.landed,
    instructions.Publish: lambda units, how: None,
    instructions.Copy: Units.copy,
    instructions.ResetSignal: Units.reset_signal,
    instructions.CopyBox: Units.copy_box,
    instructions.MeetPair: Units.meet_pair,
    instructions.MeetWarp: Units.meet_some,
    instructions.MeetSome: Units.meet_some,
    instructions.Fence: lambda units, how: None,
    instructions.Stagger: Units.stagger,
    instructions.Arrive: Units.arrive,
    instructions.AwaitSignal: Units.await_signal,
    instructions.StoreBox: Units.store_box,
    instructions.LoadMatrices: Units.load_matrices,
    instructions.WarpDot: Units.warp_dot,
    instructions.GroupDot: Units.group_dot,
}
