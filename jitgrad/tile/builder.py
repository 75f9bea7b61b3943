"""The tile builder: statements in order, loops with carried values, and scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import (
    FALSE,
    TRUE,
    atoms_of,
    coefficient_of,
    index_of,
    lower,
    node_of,
    rebuild,
    substitute,
    upper,
)
from jitgrad.ir.instructions import Instruction
from jitgrad.ir.limits import shared_layout
from jitgrad.ir.payloads import Index, Memory, Reduction, Span, Variable, Write
from jitgrad.ir.tiles import Loop

CACHE_LINE = 64
State: TypeAlias = tuple[UOp, ...]
TileShape: TypeAlias = tuple[int, ...]


def positions(count: int, place: int) -> Index:
    """0 to count - 1, along the tile axis that is `place` from the end. Place 0 is the lanes of a vector."""
    return index_of(UOp(Ops.IOTA, dtypes.int64, (), (count, *(1,) * place))) if count > 1 else 0


def thread_number(threads: int) -> Index:
    """Which of a GPU block's threads this is."""
    return index_of(UOp(Ops.THREAD, dtypes.int64, (), threads)) if threads > 1 else 0


def first_of(index: Index) -> Index:
    """A tile's index at its first row and lane."""
    return substitute(index, {node: 0 for node in node_of(index).toposort() if node.op is Ops.IOTA})


def shape_of(*values: UOp | Index) -> TileShape:
    """The shape that values broadcast to."""
    shapes = [value.shape if isinstance(value, UOp) else node_of(value).shape for value in values]
    rank = max(map(len, shapes), default=0)
    return tuple(max(upper(s[axis]) for s in shapes if len(s) >= -axis) for axis in range(-rank, 0))


def expand(value: UOp, shape: TileShape) -> UOp:
    value = _with_rank(value, len(shape)) if value.shape else value
    return value if value.shape == shape else UOp(Ops.EXPAND, value.dtype, (value,), shape)


def _with_rank(value: UOp, rank: int) -> UOp:
    """Add or drop leading axes of extent 1."""
    shape = (*(1,) * rank, *value.shape)[len(value.shape) :]
    return value if shape == value.shape else UOp(Ops.RESHAPE, value.dtype, (value,), shape)


def reduce(op: Ops, value: UOp, places: Iterable[int]) -> UOp:
    """Reduce over the tile axes at `places` from the end."""
    rank = len(value.shape)
    axes = tuple(sorted(rank - 1 - place for place in places if place < rank and value.shape[-1 - place] != 1))
    value = UOp(Ops.REDUCE, value.dtype, (value,), Reduction(op, axes)) if axes else value
    return _with_rank(value, rank - next((axis for axis, extent in enumerate(value.shape) if extent != 1), rank))


def slices(value: UOp) -> list[UOp]:
    """The tiles along a tile's first axis."""
    count, *rest = shape_of(value)
    spans = ((Span(row, 1, 1), *(Span(0, 1, extent) for extent in rest)) for row in range(count))
    return [_with_rank(UOp(Ops.SHRINK, value.dtype, (value,), each), len(rest)) for each in spans]


def select(condition: UOp, if_true: UOp, if_false: UOp) -> UOp:
    return if_true if condition is TRUE else if_false if condition is FALSE else condition.where(if_true, if_false)


class Builder:
    def __init__(self, task: UOp, threads: int = 1) -> None:
        self.threads = threads
        self.thread = thread_number(threads)
        self._blocks: list[list[UOp]] = [[]]
        self._counters = [task]
        self._last_writes: dict[UOp, UOp] = {}
        self._scratches = self._barriers = 0
        self._shared: list[UOp] = []
        self._watched: dict[UOp, list[UOp]] = {}

    def finish(self) -> UOp:
        return UOp(Ops.BLOCK, dtypes.void, self._blocks.pop())

    def scratch(self, dtype: DType, size: int) -> UOp:
        self._scratches += 1
        return UOp(Ops.MEMORY, dtype, (), Memory(self._scratches - 1, size, "scratch"))

    def shared(self, dtype: DType, size: int) -> UOp:
        """Memory for the threads of a block. What one of them stores, another may load after a barrier."""
        self._shared.append(UOp(Ops.MEMORY, dtype, (), Memory(len(self._shared), size, "shared")))
        return self._shared[-1]

    @property
    def shared_bytes(self) -> int:
        """The shared memory that has been asked for so far."""
        return shared_layout(self._shared)[1]

    def barrier(self) -> None:
        self._barriers += 1
        self._blocks[-1].append(UOp(Ops.BARRIER, dtypes.void, (), self._barriers))
        self.order(self._blocks[-1][-1])

    def order(self, statement: UOp) -> None:
        """After this statement, loads may see what other threads have stored."""
        self._last_writes.update(dict.fromkeys((*self._shared, *self._watched), statement))

    def watch(self, memory: UOp) -> None:
        """Loads from it now see earlier stores, those of earlier passes of the loops that are open here too."""
        self._watched[memory] = self._counters.copy()

    @property
    def in_loop(self) -> bool:
        return len(self._blocks) > 1

    def compute(self, values: Iterable[UOp]) -> None:
        """Compute values here, ahead of stores that would change what they read."""
        self._blocks[-1] += values

    def load(self, memory: UOp, index: Index, mask: UOp = TRUE, again: bool = False) -> UOp:
        """With `again`, the load sees what earlier passes of the loops around it stored.

        A load from shared memory always does, and it runs here and not at its first use, which may be past a barrier.
        """
        if mask is FALSE:
            return UOp.const(memory.dtype, 0)
        index, mask, swap = _along_memory(index, mask)
        node = UOp(Ops.LOAD, memory.dtype, (self.version(memory, again), node_of(index), mask))
        self.compute([node] * (memory.arg.space == "shared"))
        return swap(node)

    def version(self, memory: UOp, again: bool = False) -> UOp:
        """The memory as a read at this point sees it."""
        again = again or memory.arg.space == "shared"
        written = [self._last_writes[memory]] if memory in self._last_writes else []
        counters = self._counters if again else self._watched.get(memory, [])
        after = (written if counters or memory.arg.space == "scratch" else []) + counters
        return UOp(Ops.AFTER, memory.dtype, (memory, *after)) if after else memory

    def issue(self, instruction: Instruction, *sources: UOp, dtype: DType = dtypes.void) -> UOp:
        """Run one of a GPU's matrix instructions here. Its value, if it has one, is of this dtype."""
        self._blocks[-1].append(UOp(Ops.INSTRUCTION, dtype, sources, instruction))
        return self._blocks[-1][-1]

    def store(self, memory: UOp, index: Index, value: UOp, mask: UOp = TRUE, atomic: Ops | None = None) -> None:
        if mask is not FALSE:
            shape = shape_of(index, value, mask)
            turned, mask, swap = _along_memory(index, mask)
            value = value if turned is index else swap(expand(value, shape))
            how = Write(atomic=atomic)
            self._last_writes[memory] = UOp(Ops.STORE, dtypes.void, (memory, node_of(turned), value, mask), how)
            self._blocks[-1].append(self._last_writes[memory])

    def prefetch(self, memory: UOp, index: Index) -> None:
        self._blocks[-1].append(UOp(Ops.PREFETCH, dtypes.void, (memory, node_of(index))))

    def loop(
        self,
        start: Index,
        stop: Index,
        body: Callable[[Index, State], State],
        state: State = (),
        bounds: tuple[int, int] | None = None,
    ) -> State:
        """Run `body(counter, state)`, which gives the next state. `bounds` is what else is known of the counter."""
        low, high = lower(start), upper(stop) - 1
        low, high = (max(low, bounds[0]), min(high, bounds[1])) if bounds else (low, high)
        if high < low or upper(stop - start) <= 0:
            return state
        if stop - start == 1:
            return _like(body(start, state), state)
        counter = UOp(Ops.VARIABLE, dtypes.int64, (), Variable("i", (), (low, high)))
        carried = tuple(UOp(Ops.VARIABLE, each.dtype, (), Variable("carried", shape_of(each))) for each in state)
        before = self._last_writes.copy()
        self._blocks.append([])
        self._counters.append(counter)
        following = _like(body(low if low == high else index_of(counter), carried), state)
        self._counters.pop()
        block = self.finish()
        if not block.src and not state:
            return ()
        node = Loop(state, carried, following, counter, node_of(start), node_of(stop), block).node()
        self._blocks[-1].append(node)
        self._last_writes = {m: write if before.get(m) is write else node for m, write in self._last_writes.items()}
        return tuple(UOp(Ops.RESULT, each.dtype, (node,), number) for number, each in enumerate(state))


def _like(values: State, models: State) -> State:
    return tuple(expand(value, shape_of(model)) for value, model in zip(values, models, strict=True))


def _along_memory(index: Index, mask: UOp) -> tuple[Index, UOp, Callable[[UOp], UOp]]:
    """Where memory runs along a tile's rows and not its lanes, the access with the two swapped, and the swap."""
    axes = [atom for atom in atoms_of(index) if atom.shape]
    lane = next((atom for atom in axes if len(atom.shape) == 1), None)
    row = next((atom for atom in axes if len(atom.shape) > 1 and coefficient_of(index, atom) == 1), None)
    if lane is None or row is None or any(atom.op is not Ops.IOTA for atom in axes):
        return index, mask, lambda value: value
    if row.shape[0] not in _TURNABLE and (row.shape[0] == 2 or coefficient_of(index, lane) in range(-4, 5)):
        return index, mask, lambda value: value  # shuffles serve such short steps as well
    masks = mask.toposort(lambda node: bool(node.shape))
    if coefficient_of(index, lane) == 1 or any(node.shape and node.op not in _MASK_OPS for node in masks):
        return index, mask, lambda value: value
    place = len(row.shape) - 1
    swapped = {lane: positions(upper(lane.shape[0]), place), row: positions(upper(row.shape[0]), 0)}
    rebuilt: dict[UOp, UOp] = {}
    for node in masks:
        sources = [rebuilt[source] for source in node.src] if node.shape else list(node.src)
        rebuilt[node] = node_of(swapped[node]) if node in swapped else rebuild(node, sources)

    def swap(value: UOp) -> UOp:
        order = list(range(len(value.shape)))
        order[-1], order[-1 - place] = order[-1 - place], order[-1]
        return UOp(Ops.PERMUTE, value.dtype, (value,), tuple(order))

    return substitute(index, swapped), rebuilt[mask], swap


_TURNABLE = (4, 8, 16, 32, 64)
_MASK_OPS = (Ops.IOTA, Ops.AFFINE, Ops.LE, Ops.AND, Ops.NOT)
