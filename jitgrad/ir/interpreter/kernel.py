"""The schedule level: runs a SINK of STOREs over flat arrays, with each binding of a range as one NumPy axis."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitgrad.errors import CompilerError
from jitgrad.ir.interpreter.arrays import Computed, Sizes, accumulate, compute, reduce
from jitgrad.ir.interpreter.memory import CheckedMemory, open_memories
from jitgrad.ir.interpreter.numbers import Array, from_storage, rounded
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import identity
from jitgrad.ir.trampoline import Steps, run_steps
from jitgrad.ir.uop import UOp


@dataclass
class _Scope:
    """One binding of a range. Each adds an axis on the left, so that values from outer scopes broadcast against it."""

    outer: _Scope | None
    range: UOp | None
    shape: tuple[int, ...]
    exists: Array
    """False at the points past an extent that varies with outer ranges."""
    values: dict[UOp, Any] = field(default_factory=dict)

    def home(self, ranges: frozenset[UOp]) -> _Scope:
        """The innermost scope that binds any of the ranges."""
        scope = self
        while scope.outer is not None and scope.range not in ranges:
            scope = scope.outer
        return scope

    def binder(self, node: UOp) -> _Scope:
        if (scope := self.home(frozenset((node,)))).range is None:
            raise CompilerError(f"range {node.arg} is used where no FOLD or STORE binds it")
        return scope

    def inner(self, node: UOp, extent: Array) -> _Scope:
        length = int(np.where(self.exists, extent, 0).max(initial=0))
        steps = np.arange(length, dtype=np.int64).reshape(length, *[1] * len(self.shape))
        exists = self.exists if extent.ndim == 0 and length else self.exists & (steps < extent)
        return _Scope(self, node, (length, *self.shape), exists, {node: steps})


class _Kernel:
    def __init__(self, sink: UOp, memory: Mapping[UOp, Array], sizes: Sizes, watched: bool) -> None:
        self.memories = open_memories(sink.toposort(), memory, sizes)
        self.sizes, self.watched = sizes, watched
        self.computed: list[Computed] = []

    def value(self, node: UOp, scope: _Scope) -> Steps[Any]:
        home = scope.binder(node) if node.op is Ops.RANGE else scope.home(node.ranges)
        if node not in home.values:
            home.values[node] = yield self._compute(node, home)
        return home.values[node]

    def _values(self, nodes: tuple[UOp, ...], scope: _Scope) -> Steps[list[Array]]:
        values = []
        for node in nodes:
            values.append((yield self.value(node, scope)))
        return values

    def _bind(self, node: UOp, scope: _Scope) -> Steps[_Scope]:
        for bound in node.bound_ranges:
            scope = scope.inner(bound, (yield self.value(bound.src[0], scope)))
        return scope

    def _compute(self, node: UOp, scope: _Scope) -> Steps[Any]:
        if node.op is Ops.STORE:
            return (yield self._writes(node, scope))
        if node.op is Ops.FOLD:
            return (yield self._fold(node, scope))
        operands = yield self._values(node.src[node.op is Ops.LOAD :], scope)
        return self._noted(node, operands, self._of_operands(node, operands, scope))

    def _noted(self, node: UOp, operands: list[Array], value: Array) -> Array:
        if self.watched:
            self.computed.append(Computed(node, [each.T for each in operands], value.T))  # the first range first
        return value

    def _of_operands(self, node: UOp, operands: list[Array], scope: _Scope) -> Array:
        if node.op is Ops.LOAD:
            return self.memories[node.src[0]].load(operands[0], np.asarray(operands[1] & scope.exists))
        if node.op is Ops.SCAN:
            axis = -len(scope.binder(node.src[1]).shape)
            return accumulate(node.arg, node.dtype, np.broadcast_arrays(*operands)[0], axis)
        return compute(node, operands, self.sizes)

    def _writes(self, store: UOp, scope: _Scope) -> Steps[list[Array] | None]:
        """The index, value and mask at every point, with the first range as the first axis."""
        scope = yield self._bind(store, scope)
        if not scope.exists.any():
            return None
        index, value, mask = yield self._values(store.src[1:4], scope)
        return [np.broadcast_to(each, scope.shape).T for each in (index, value, mask & scope.exists)]

    def _fold(self, fold: UOp, scope: _Scope) -> Steps[Array]:
        inner = yield self._bind(fold, scope)
        source, count = fold.src[0], len(fold.bound_ranges)
        nothing = rounded(identity(fold.arg, source.dtype), source.dtype)
        terms = np.where(inner.exists, (yield self.value(source, inner)) if inner.exists.any() else nothing, nothing)
        outer_shape = ((1,) * len(inner.shape) + terms.shape)[terms.ndim + count :]
        terms = np.broadcast_to(terms, inner.shape[:count] + outer_shape)
        in_order = terms.transpose(*reversed(range(count)), *range(count, terms.ndim))
        steps = math.prod(inner.shape[:count])
        total = reduce(fold.arg, fold.dtype, in_order.reshape(steps, *outer_shape), (0,)).reshape(outer_shape)
        return self._noted(fold, [terms], total)


@np.errstate(all="ignore")
def run_kernel(sink: UOp, memory: Mapping[UOp, Array], sizes: Mapping[str, int] = {}) -> None:
    """Write the arrays of `memory` in place. Every load sees memory as it was before the kernel."""
    deque(step_kernel(sink, memory, sizes, watched=False), 0)


def step_kernel(sink: UOp, memory: Mapping[UOp, Array], sizes: Sizes, watched: bool = True) -> Iterator[Computed]:
    """Run it one operation at a time, each for all the points of its ranges. The stores come last."""
    if sink.src and (launch := sink.src[0]).op is Ops.KERNEL:
        count = len(launch.src) - len(launch.arg.results)
        results = launch.arg.interpret([from_storage(memory[each], each.dtype) for each in launch.src[:count]])
        for each, result in zip(launch.src[count:], results, strict=True):
            CheckedMemory(each, memory, sizes).store(np.arange(result.size), result.ravel(), np.asarray(True), False)
        return
    kernel, outermost = _Kernel(sink, memory, sizes, watched), _Scope(None, None, (), np.asarray(True))
    stores = [(store, run_steps(kernel.value(store, outermost))) for store in sink.src]
    yield from kernel.computed
    for store, writes in stores:
        if writes is not None:
            index, value, mask = writes
            if store.arg.atomic:
                kernel.memories[store.src[0]].combine(store.arg.atomic, index, value, mask)
            else:
                kernel.memories[store.src[0]].store(index, value, mask, store.arg.accumulate)
            yield Computed(store, writes, value)
