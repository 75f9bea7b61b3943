"""A block on a GPU: its threads share each tile among their registers.

A tile that is wanted by other threads than those that have it passes through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from jitgrad.ir import Ops, UOp, instructions
from jitgrad.ir.affine import TRUE, all_of, atoms_of, index_of, node_of, within
from jitgrad.ir.instructions import CHUNK_BYTES, Await, Commit, Copy, Queue
from jitgrad.ir.payloads import Index, identity
from jitgrad.ir.target import Target
from jitgrad.kernel.blocks import Block, flat
from jitgrad.kernel.boxes import Operands, store_box
from jitgrad.kernel.shares import Share, Shares, even_share, share_of
from jitgrad.kernel.statements import (
    Barrier,
    Extents,
    Fence,
    Hold,
    Loop,
    Product,
    Reduce,
    Source,
    Store,
    Wait,
    bindings,
    extents,
    read,
    reads_in,
)
from jitgrad.tile.accumulate import combine
from jitgrad.tile.builder import Builder, State, expand, positions, reduce, select
from jitgrad.tile.pipelined.dots import Dot
from jitgrad.tile.pipelined.feeds import SHORTEST_COPY
from jitgrad.tile.pipelined.sheets import Sheet
from jitgrad.tile.threads import Exchanges, across


def _vector_start(index: Index, lanes: int) -> Index | None:
    """Where an index starts, if it counts up through the lanes from a multiple of their number."""
    start = index - positions(lanes, 0)
    return start if start % lanes == 0 and node_of(start).shape[-1:] in ((), (1,)) else None


def _inside(index: Sequence[Index], shape: Extents) -> UOp:
    """A vector moves in one piece only under one flag, so its first lane is tested where that speaks for all."""
    masks = []
    for place, extent in zip(index, shape, strict=True):
        lanes = max((extents(atom)[-1] for atom in atoms_of(place) if atom.shape), default=1)
        start = _vector_start(place, lanes) if extent % lanes == 0 else None
        masks.append(within(place if start is None else start, extent))
    return all_of(masks)


class GpuBlock(Block):
    def __init__(
        self, builder: Builder, source: Source, memories: Sequence[UOp], ids: Sequence[Index], target: Target
    ) -> None:
        super().__init__(builder, source, memories, ids, target)
        self.memories |= {array: builder.shared(array.dtype, math.prod(extents(array))) for array in source.shared}
        self.shares = Shares(builder, source.body, target)
        self.values: dict[UOp, UOp] = {}
        """This thread's part of each held tile."""
        self.mirrors: dict[UOp, UOp] = {}
        """The shared memories that have copies of held tiles."""
        self.sheets: dict[tuple[UOp, int], Sheet] = {}
        """The operands that have been copied ahead, by their product's result and their side."""
        self.exchanges: Exchanges = {}

    def read(self, array: UOp, index: Sequence[Index]) -> UOp:
        if array in self.values and tuple(index) == self.shares.held[array].index:
            return self.values[array]
        return self._load(array, index)

    def _load(self, array: UOp, index: Sequence[Index]) -> UOp:
        memory = self.memories.get(array) or self._mirror(array)
        if array in self.source.outputs:
            self.builder.watch(memory)
        return self.builder.load(memory, flat(array, index), _inside(index, extents(array)))

    def _mirror(self, array: UOp) -> UOp:
        if array not in self.mirrors:
            share, shape = self.shares.held[array], extents(array)
            memory = self.mirrors[array] = self.builder.shared(array.dtype, math.prod(shape))
            mask = all_of((share.owns, _inside(share.index, shape)))
            self._publish(memory, flat(array, share.index), self.values[array], mask)
        return self.mirrors[array]

    def _publish(self, memory: UOp, index: Index, value: UOp, mask: UOp, to_groups: bool = False) -> None:
        if self.builder.in_loop:
            self.builder.barrier()  # other warps may still be reading what the last pass left
        self.builder.store(memory, index, value, mask)
        if to_groups:
            self.builder.issue(instructions.Publish())
        self.builder.barrier()

    def computed(self, value: UOp) -> UOp:
        return value

    def _part(self, value: UOp, shape: Extents, share: Share) -> UOp:
        return expand(self.resolve(value, bindings(shape, share.index)), share.shape)

    def _held_part(self, array: UOp, value: UOp) -> UOp:
        return self._part(value, extents(array), self.shares.held[array])

    def _keep(self, array: UOp, value: UOp) -> None:
        self.values[array] = value
        self.builder.compute([value])

    def hold(self, statement: Hold) -> None:
        self._keep(statement.result, self._held_part(statement.result, statement.value))

    def reduce(self, statement: Reduce) -> None:
        share, op, dtype = self.shares.reducing[statement.result], statement.op, statement.result.dtype
        value = self._part(statement.value, statement.shape, share)
        axes = zip(share.sides, statement.shape, statement.result.shape, strict=True)
        reduced = [(side, extent) for side, extent, kept in axes if kept == 1]
        valid = all_of(_inside([side.index], (extent,)) for side, extent in reduced)
        value = select(valid, value, UOp.const(dtype, identity(op, dtype)))
        value = reduce(op, value, [place for side, _ in reduced for place in side.places])
        for team in filter(None, (side.team for side, _ in reduced)):
            value = across(self.builder, op, value, team, self.exchanges)
        self._keep(statement.result, value)

    def store(self, statement: Store) -> None:
        builder, array, shape = self.builder, statement.place.src[0], statement.shape
        if statement.queued:
            share = even_share(builder, shape, CHUNK_BYTES // array.dtype.itemsize)
        else:
            share = self.shares.suiting(shape, statement.value, statement.mask, *statement.place.src[1:])
        dot = next((dot for dot in self.shares.dots.values() if dot and share_of(dot) == share), None)
        if dot and store_box(self, statement, dot, lambda: self._part(statement.value, shape, share)):
            return
        given = bindings(shape, share.index)
        index, wanted = self.index(statement.place, given), self.resolve(statement.mask, given)
        mask = all_of((wanted, share.owns, _inside(share.index, shape), _inside(index, extents(array))))
        queues = statement.queued and self.target.is_ampere_or_later
        if not (queues and mask is TRUE and self._copies(statement, share, flat(array, index))):
            builder.store(self.memories[array], flat(array, index), self._part(statement.value, shape, share), mask)
        if queues:
            builder.issue(Commit(queue=Queue.COPIES))

    def _copies(self, statement: Store, share: Share, to: Index) -> bool:
        """Start an asynchronous copy, if the value is an input's and both ends are aligned."""
        value, lanes = statement.value, math.prod(share.shape[-1:])
        if value.op is not Ops.GATHER or value.src[0] not in self.source.inputs:
            return False
        array, index = value.src[0], self.index(value, bindings(statement.shape, share.index))
        mask, place, start = (
            _inside(index, extents(array)),
            *(_vector_start(i, lanes) for i in (to, flat(array, index))),
        )
        is_short = lanes * array.dtype.itemsize < SHORTEST_COPY
        if place is None or start is None or is_short or math.prod(extents(mask)[-1:]) > 1:
            return False
        shared = self.memories[statement.place.src[0]]
        self.builder.issue(Copy(width=lanes), shared, node_of(place), self.memories[array], node_of(start), mask)
        return True

    def wait(self, statement: Wait) -> None:
        if self.target.is_ampere_or_later:
            self.builder.order(self.builder.issue(Await(queue=Queue.COPIES, pending=statement.pending)))

    def barrier(self, statement: Barrier) -> None:
        how = {
            "warp": instructions.MeetWarp(),
            "named": instructions.MeetSome(number=statement.number, first=statement.first, count=statement.count),
            "cluster": instructions.MeetPair(ordering=True) if self._has_cluster else None,
        }.get(statement.scope)
        self.builder.order(self.builder.issue(how)) if how else self.builder.barrier()

    @property
    def _has_cluster(self) -> bool:
        return self.source.cluster > 1 and self.target.is_hopper_or_later

    def fence(self, statement: Fence) -> None:
        super().fence(Fence("block") if statement.scope == "cluster" and not self._has_cluster else statement)

    def product(self, statement: Product) -> None:
        result, dot = statement.result, self.shares.dots[statement.result]
        sums = self._held_part(result, statement.start)
        if dot is None:
            return self._keep(result, self._step_by_step(statement, sums))
        left, right = (self.sheets.get((result, side)) or self._staged(dot, statement, side) for side in (0, 1))
        sums = dot.multiply(sums, left, right, 0, statement.depth)
        if self._runs_on(statement):
            dot.settled((), pending=1)
            self.values[result] = sums
        else:
            self._keep(result, dot.settled((sums,))[0])

    def _runs_on(self, statement: Product) -> bool:
        """Whether a product may still be under way during the next pass of its loop."""
        return statement.is_running and all((statement.result, side) in self.sheets for side in (0, 1))

    def _staged(self, dot: Dot, statement: Product, side: int) -> Sheet:
        operand, shape = statement.operands[side]
        value, layout = dot.staged(operand), dot.layout(shape[0], shape[1], is_left=not side)
        share = self.shares.suiting(shape, value)
        sheet = Sheet(self.builder.shared(value.dtype, layout.size), layout, turned=bool(side))
        mask = all_of((share.owns, _inside(share.index, shape)))
        self._publish(sheet.memory, sheet.index(*share.index), self._part(value, shape, share), mask, dot.by_groups)
        return sheet

    def _step_by_step(self, statement: Product, sums: UOp) -> UOp:
        """For shapes and dtypes that no arrangement of the threads suits."""
        rows, columns = self.shares.held[statement.result].index
        for place in reads_in(statement.left, statement.right):
            if place.src[0] in self.values:
                self._mirror(place.src[0])

        def step(number: Index, state: State) -> State:
            pairs = zip(statement.operands, ((rows, number), (number, columns)), strict=True)
            left, right = (self.resolve(value, bindings(shape, index)) for (value, shape), index in pairs)
            return (combine(Ops.ADD, state[0], left * right),)

        return self.builder.loop(0, statement.depth, step, (sums,))[0]

    def loop(self, statement: Loop) -> None:
        # Bounds are read from shared memory, so the threads agree on them and reach the same barriers.
        start, stop = (index_of(self.resolve(each, read=self._load)) for each in (statement.start, statement.stop))
        initial = tuple(map(self._held_part, statement.carried, statement.initial))
        operands, mirrors = Operands(self, statement, self.shares.dots, start, stop), self.mirrors.copy()

        def work(state: State, sheets: dict[tuple[UOp, int], Sheet]) -> State:
            self.values.update(zip(statement.carried, state, strict=True))
            self.sheets |= sheets
            self.run(statement.body)
            following = tuple(map(self._held_part, statement.carried, map(read, statement.following)))
            self.builder.compute(following)
            return following

        def one_pass(counter: Index, state: State) -> State:
            self.counters[statement.counter] = node_of(counter)
            return operands.step(counter - start, partial(work, state))

        results = self.builder.loop(start, stop, one_pass, initial, statement.counter.bounds)
        self.values.update(zip(statement.carried, results, strict=True))
        self.mirrors = mirrors
        for each in statement.body:
            if isinstance(each, Product) and self._runs_on(each) and (dot := self.shares.dots[each.result]):
                (self.values[each.result],) = dot.settled((self.values[each.result],))
        operands.finish()
