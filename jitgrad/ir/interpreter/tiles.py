"""The tile level: runs a TileKernel over flat arrays, one task and one statement at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jitgrad.errors import CompilerError
from jitgrad.ir.interpreter.arrays import Sizes, compute, extent_of
from jitgrad.ir.interpreter.memory import open_memories
from jitgrad.ir.interpreter.numbers import Array
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.tiles import Loop, TileKernel
from jitgrad.ir.uop import UOp
from jitgrad.ir.variables import free_variables


class _Machine:
    """A value is computed when first needed, and kept until a variable that it depends on is set again."""

    def __init__(self, kernel: TileKernel, memory: Mapping[UOp, Array], sizes: Sizes) -> None:
        nodes = kernel.body.toposort()
        self.kernel = kernel
        self.sizes = sizes
        self.memories = open_memories(nodes, memory, sizes)
        self.values: dict[UOp, Array] = {}
        self.results: dict[UOp, list[Array]] = {}
        self.operands = {node: () if node.op is Ops.RESULT else node.src[node.op is Ops.LOAD :] for node in nodes}
        self.dependents: dict[UOp, list[UOp]] = defaultdict(list)
        for node, variables in free_variables(nodes).items():
            for variable in variables:
                self.dependents[variable].append(node)

    def run_task(self, number: int) -> None:
        for memory in self.memories.values():
            if memory.written is not None:
                memory.written[:] = False
        self.values = {self.kernel.task: np.asarray(number, np.int64)}
        self.results.clear()
        running: list[Iterator[UOp]] = [iter((self.kernel.body,))]
        while running:
            if (statement := next(running[-1], None)) is None:
                running.pop()
            elif statement.op is Ops.BLOCK:
                running.append(iter(statement.src))
            elif statement.op is Ops.LOOP:
                running.append(self._passes(statement))
            elif statement.op is Ops.STORE:
                index, value, mask = map(self._value, statement.src[1:4])
                accumulate = statement.arg is not None and statement.arg.accumulate
                self.memories[statement.src[0]].store(index, value, mask, accumulate)
            elif statement.op is not Ops.PREFETCH and statement not in self.memories:
                self._value(statement)

    def _passes(self, node: UOp) -> Iterator[UOp]:
        """The loop's body once for each pass, with the variables set for it."""
        loop = Loop.of(node)
        variables = (loop.counter, *loop.carried)
        stale = {dependent for variable in variables for dependent in self.dependents[variable]}
        state = [self._value(initial) for initial in loop.initial]
        for step in range(int(self._value(loop.start)), int(self._value(loop.stop))):
            self.values.update(zip(variables, (np.asarray(step, np.int64), *state), strict=True))
            yield loop.body
            state = [self._value(following) for following in loop.following]
            self._forget(stale)
        self.results[node] = state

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
            return self.memories[node.src[0]].load(*operands)
        if node.op is Ops.VARIABLE:
            raise CompilerError(f"variable {node.arg.name} is used outside its loop")
        if node.op is not Ops.RESULT:
            return compute(node, operands, self.sizes)
        if node.src[0] not in self.results:
            raise CompilerError("a RESULT is read before its loop has run")
        result: Array = self.results[node.src[0]][node.arg]
        return result


@np.errstate(all="ignore")
def run_tiles(kernel: TileKernel, memory: Mapping[UOp, Array], sizes: Mapping[str, int] = {}) -> None:
    """Write the arrays of `memory` in place. A stray access, or a read of unwritten scratch, raises CompilerError."""
    machine = _Machine(kernel, memory, sizes)
    for number in range(extent_of(kernel.tasks, sizes)):
        machine.run_task(number)
