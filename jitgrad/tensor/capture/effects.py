"""Takes a trace. Writes what follows the native call: the writes to tensors and to Python state, and the result."""

from __future__ import annotations

import copy
from types import MethodType
from typing import Any

import numpy as np

from jitgrad.ir import Ops, UOp
from jitgrad.ir.uop import toposort
from jitgrad.tensor.capture import access as ways
from jitgrad.tensor.capture.access import MISSING
from jitgrad.tensor.capture.guards import Guards
from jitgrad.tensor.capture.source import Source, listed
from jitgrad.tensor.capture.state import is_atom
from jitgrad.tensor.capture.trace import Trace
from jitgrad.tensor.handle import Handle
from jitgrad.tensor.outline import unmarked
from jitgrad.tensor.scalars import RuntimeScalar, concrete
from jitgrad.tensor.scopes import StandIn, View
from jitgrad.tensor.tokens import Leaf, Recipe, Token, TracedResult


class Effects:
    def __init__(self, trace: Trace, guards: Guards, source: Source) -> None:
        self.trace, self.guards, self.source = trace, guards, source
        self.outputs: dict[UOp, str] = {}
        """The values that these lines need, each with the variable in which they expect its buffer."""
        self.overwrites: list[tuple[View, UOp]] = []
        """The outside tensors that were assigned to, with their new values."""
        self.kept: list[UOp] = []
        """The stand-ins whose data a later `backward` needs."""
        self._built: dict[int, str] = {}
        self._leaves: dict[int, str] = {}
        self._tracked: list[tuple[str, UOp]] = []

        for view in list(trace.scope.views.values()):
            self._write_tensor(view)
        self._replay_changes()
        self._built = {}  # so that no result is the same handle as a tensor that later calls assign to
        self.result = self._build(trace.result, fresh=True)

    def _output(self, node: UOp) -> str:
        node = unmarked(node)
        if node not in self.outputs:
            self.outputs[node] = self.source.fresh()
        return self.outputs[node]

    def _write_tensor(self, view: View) -> None:
        source, local, tensor = self.source, view.local, self.source.name(view.original)
        is_leaf, was_leaf = isinstance(local._token, Leaf), isinstance(view.token, Leaf)
        if view.written:
            self.overwrites.append((view, unmarked(local._graph())))
            source.line(f"{tensor}._buffer = {self._output(local._graph())}; {tensor}._node = None")
        if is_leaf:
            self._leaves[id(local)] = tensor
            if not was_leaf:
                source.line(f"{tensor}._token = {source.call(Leaf, tensor)}; {tensor}._node = None")
        elif view.written or (view.token is not None and not local._tracks()):
            if view.token is not None:
                source.line(f"{tensor}._token = {tensor}._node = None")
            self._tracked.append((tensor, local._graph()))
        if view.gradient_written:
            source.line(f"{tensor}._grad = {self._build(local._grad)}")

    def _replay_changes(self) -> None:
        source = self.source
        for holder, changes in self.trace.replays.items():
            owner = source.name(holder.found.value)
            for key, value in changes.items():
                if holder in self.trace.logs:
                    source.line(f"{owner}.append({self._build(value)})")
                else:
                    source.line(source.call(holder.access.put, owner, self._build(key), self._build(value)))

    def _build(self, value: Any, fresh: bool = False) -> str:
        """An expression for what the plain function would have in place of `value`."""
        source, trace = self.source, self.trace
        if type(value) is RuntimeScalar:
            return source.variables.get(id(value)) or source.constant(concrete(value))
        if is_atom(value) or value is MISSING:
            return source.constant(value)
        if id(value) in self._built:
            return self._built[id(value)]
        if isinstance(value, Handle):
            if value._scope is trace.scope:
                return self._build_tensor(value, value, type(value))
            if fresh:
                return self._build_tensor(value, trace.scope.views[id(value)].local, None)
            return source.name(value)
        if id(value) in trace.known and not isinstance(value, tuple):
            return source.name(trace.known[id(value)].value)
        if isinstance(value, np.ndarray):
            return f"{source.constant(value)}.copy()"
        if ways.container_access(value) is None and not trace.traced_parts([value]):
            return source.constant(value)
        return self._build_object(value, fresh)

    def _build_object(self, value: Any, fresh: bool) -> str:
        source, kind = self.source, type(value)
        if isinstance(value, tuple) or kind is list:
            items = listed(self._build(item, fresh) for item in value)
            made = f"[{items}]" if kind is list else f"({items})"
            made = made if kind in (list, tuple) else source.call(tuple.__new__, source.constant(kind), made)
        elif kind is dict:
            made = "{" + listed(f"{self._build(key)}: {self._build(item, fresh)}" for key, item in value.items()) + "}"
        elif kind is MethodType:
            made = source.call(MethodType, self._build(value.__func__), self._build(value.__self__))
        elif ways.container_access(value) is None:
            made = source.call(kind.__new__ if ways.is_record(value) else object.__new__, source.constant(kind))
        else:
            empty = copy.copy(value)  # with its factory or its greatest length
            empty.clear()
            made = source.call(copy.copy, source.constant(empty))
        variable = self._built[id(value)] = source.let(made)
        if not isinstance(value, tuple) and kind not in (list, dict, MethodType):
            for access in self.trace.accesses(value):
                for key, item in access.contents(value).items():
                    source.line(source.call(access.put, variable, self._build(key), self._build(item, fresh)))
        return variable

    def _build_tensor(self, value: Handle, local: Handle, kind: type | None) -> str:
        """A new handle. Given a `kind` it is `value` made again; otherwise it only has the same contents."""
        source = self.source
        made = source.call(object.__new__, source.constant(kind or Handle.tensor_type))
        tensor = self._built[id(value)] = source.let(made)
        source.line(f"{tensor}._buffer = {self._output(local._graph())}")
        source.line(f"{tensor}._node = {tensor}._token = {tensor}._grad = {tensor}._scope = None")
        source.line(f"{tensor}._pending = 0")
        if kind and isinstance(local._token, Leaf):
            self._leaves[id(local)] = tensor
            source.line(f"{tensor}._token = {source.call(Leaf, tensor)}; {tensor}._grad = {self._build(local._grad)}")
        else:
            self._tracked.append((tensor, local._graph()))
        for key, item in getattr(value, "__dict__", {}).items() if kind else ():
            source.line(source.call(setattr, tensor, source.constant(key), self._build(item)))
        return tensor

    def attach_recipes(self, inputs: dict[UOp, str]) -> None:
        """Keep differentiable each new value whose gradient could still reach a tensor that outlives the call."""
        source, scope = self.source, self.trace.scope
        tokens: dict[Token, str] = {
            view.token: self.guards.tokens[number] for number, view in scope.views.items() if view.token is not None
        }
        live: set[UOp] = set()
        roots = [node for _, node in self._tracked if node.tracked]
        for node in toposort(roots, lambda node: node.tracked and node not in scope.spent):
            if node.op is Ops.LEAF and isinstance(node.arg, Leaf) and id(node.arg.owner()) in self._leaves:
                tokens.setdefault(node.arg, f"{self._leaves[id(node.arg.owner())]}._token")
            flows = node.tracked and node not in scope.spent and not live.isdisjoint(node.src)
            if flows or (node.op is Ops.LEAF and node.arg in tokens):
                live.add(node)
        tracked = [(tensor, node) for tensor, node in self._tracked if node in live]
        if not tracked:
            return
        nodes = toposort(node for _, node in tracked)
        self.kept = [node for node in nodes if isinstance(node.arg, StandIn)]
        reached = tuple(dict.fromkeys(node.arg for node in nodes if node.op is Ops.LEAF and node.arg in tokens))
        arrays = set(self.trace.arrays.values())  # which the caller may refill
        data = source.let(f"({listed(inputs[node] + '.tobytes()' * (node in arrays) for node in self.kept)})")
        given = source.let(f"({listed(tokens[token] for token in reached)})")
        for tensor, node in tracked:
            result = source.constant(TracedResult(node, tuple(self.kept), reached))
            recipe = source.let(source.call(Recipe))
            source.line(f"{recipe}.result = {result}; {recipe}.inputs = {data}; {recipe}.tokens = {given}")
            source.line(f"{tensor}._token = {recipe}")
