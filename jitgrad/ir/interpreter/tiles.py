"""The tile level: runs a TileKernel over flat arrays, one task and one statement at a time."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jitgrad.errors import CompilerError
from jitgrad.ir.interpreter.arrays import Computed, Sizes, extent_of
from jitgrad.ir.interpreter.instructions import Units
from jitgrad.ir.interpreter.memory import Traffic, open_memories
from jitgrad.ir.interpreter.numbers import Array
from jitgrad.ir.interpreter.threads import Threads
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.tiles import Loop, TileKernel, free_variables
from jitgrad.ir.uop import UOp


class _Machine:
    """A value is computed when first needed, and kept until a variable that it depends on is set again."""

    def __init__(self, kernel: TileKernel, memory: Mapping[UOp, Array], sizes: Sizes) -> None:
        nodes = kernel.body.toposort()
        self.kernel = kernel
        self.sizes = sizes
        self.memories = open_memories(nodes, memory, sizes)
        self.threads = Threads(kernel.threads, max(len(node.shape) for node in nodes))
        self.active: Array = np.asarray(True)
        """Which threads are running the present statement."""
        shared = [self.memories[node] for node in nodes if node.op is Ops.MEMORY and node.arg.space == "shared"]
        self.traffic = {memory: Traffic(memory) for memory in shared}
        self.values: dict[UOp, Array] = {}
        self.results: dict[UOp, list[Array]] = {}
        self.operands = {node: () if node.op is Ops.RESULT else node.src[node.op is Ops.LOAD :] for node in nodes}
        self.dependents: dict[UOp, list[UOp]] = defaultdict(list)
        for node, variables in free_variables(nodes).items():
            for variable in variables:
                self.dependents[variable].append(node)

    def run_task(self, number: int) -> Iterator[UOp]:
        """It pauses before each statement, which it gives."""
        for memory in self.memories.values():
            if memory.written is not None:
                memory.written[:] = False
        self.values = {self.kernel.task: np.asarray(number, np.int64)}
        self.results.clear()
        self._meet()
        units = Units(self.threads, self.traffic, self.sizes)
        running: list[Iterator[UOp]] = [iter((self.kernel.body,))]
        while running:
            if (statement := next(running[-1], None)) is None:
                running.pop()
                continue
            yield statement
            if statement.op is Ops.BLOCK:
                running.append(iter(statement.src))
            elif statement.op is Ops.LOOP:
                running.append(self._passes(statement))
            elif statement.op is Ops.STORE:
                self._store(statement)
            elif statement.op is Ops.BARRIER:
                self._meet()
            elif statement.op is Ops.INSTRUCTION:
                operands = [self.memories.get(source) or self._value(source) for source in statement.src]
                self.values[statement] = units.run(statement, operands)
            elif statement.op is not Ops.PREFETCH and statement not in self.memories:
                self._value(statement)
        units.finish()

    def _meet(self) -> None:
        for traffic in self.traffic.values():
            traffic.clear()

    def _store(self, node: UOp) -> None:
        memory, (index, value, mask) = self.memories[node.src[0]], map(self._value, node.src[1:4])
        mask = mask & self.active
        if node.arg is not None and node.arg.atomic:
            return memory.combine(node.arg.atomic, index, value, mask & (self.threads.numbers >= 0))
        memory.store(index, value, mask, node.arg is not None and node.arg.accumulate)
        if memory in self.traffic:
            self.traffic[memory].note(self.threads.numbers, index, mask, writes=True)

    def _load(self, node: UOp, index: Array, mask: Array) -> Array:
        memory, mask = self.memories[node.src[0]], mask & self.active
        value = memory.load(index, mask)
        if memory in self.traffic:
            self.traffic[memory].note(self.threads.numbers, index, mask, writes=False)
        return value

    def _passes(self, node: UOp) -> Iterator[UOp]:
        """The loop's body once for each pass, with the variables set for it."""
        loop = Loop.of(node)
        variables = (loop.counter, *loop.carried)
        stale = {dependent for variable in variables for dependent in self.dependents[variable]}
        state = [self._value(initial) for initial in loop.initial]
        start, stop, around = self._value(loop.start), self._value(loop.stop), self.active
        diverges = self.threads.differ_in(start) or self.threads.differ_in(stop)
        known = set(self.values) if diverges else None
        for step in range(int(np.max(np.where(around, stop - start, 0)))):
            self.active = around & (start + step < stop) if diverges else around
            self.values.update(zip(variables, (np.asarray(start + step), *state), strict=True))
            yield loop.body
            following = [self._value(each) for each in loop.following]
            pairs = zip(following, state, strict=True)
            state = [np.where(self.active, new, old) for new, old in pairs] if diverges else following
            self._forget(stale)
        if known is not None:  # the threads that sat out have not loaded them
            self._forget(self.values.keys() - known)
        self.active, self.results[node] = around, state

    def _forget(self, nodes: Iterable[UOp]) -> None:
        for node in nodes:
            self.values.pop(node, None)

    def _value(self, root: UOp) -> Array:
        values, pending = self.values, [root]
        while pending:
            if (node := pending.pop()) in values:
                continue
            if missing := [source for source in self.operands[node] if source not in values]:
                pending += (node, *missing)
            else:
                values[node] = self._compute(node, [values[source] for source in self.operands[node]])
        return values[root]

    def _compute(self, node: UOp, operands: list[Array]) -> Array:
        if node.op is Ops.LOAD:
            return self._load(node, *operands)
        if node.op is Ops.VARIABLE:
            raise CompilerError(f"variable {node.arg.name} is used outside its loop")
        if node.op is not Ops.RESULT:
            return self.threads.compute(node, operands, self.sizes)
        if node.src[0] not in self.results:
            raise CompilerError("a RESULT is read before its loop has run")
        result: Array = self.results[node.src[0]][node.arg]
        return result


class _WatchedMachine(_Machine):
    def steps(self, task: int) -> Iterator[Computed]:
        self.computed: list[Computed] = []
        for statement in self.run_task(task):
            operands = [*map(self._value, statement.src[1:4])] if statement.op is Ops.STORE else []
            yield from self.computed
            self.computed = [Computed(statement, operands, operands[1])] if operands else []
            if statement.op in (Ops.BARRIER, Ops.INSTRUCTION):
                self.computed.append(Computed(statement, (), None))
        yield from self.computed

    def _compute(self, node: UOp, operands: list[Array]) -> Array:
        value = super()._compute(node, operands)
        self.computed.append(Computed(node, operands, value))
        return value


def step_tiles(kernel: TileKernel, memory: Mapping[UOp, Array], sizes: Sizes) -> Iterator[Computed]:
    """Run it one operation on a tile at a time."""
    machine = _WatchedMachine(kernel, memory, sizes)
    for number in range(extent_of(kernel.tasks, sizes)):
        yield from machine.steps(number)


@np.errstate(all="ignore")
def run_tiles(kernel: TileKernel, memory: Mapping[UOp, Array], sizes: Mapping[str, int] = {}) -> None:
    """Write the arrays of `memory` in place. A stray access, or a read of unwritten scratch, raises CompilerError."""
    machine = _Machine(kernel, memory, sizes)
    for number in range(extent_of(kernel.tasks, sizes)):
        deque(machine.run_task(number), 0)
