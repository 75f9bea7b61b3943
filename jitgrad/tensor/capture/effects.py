"""Takes a trace. Writes what follows the native call: the writes to tensors and to Python state, and the result."""

from __future__ import annotations

import copy
import gc
import math
from collections.abc import Iterator
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jitgrad.errors import TracingError
from jitgrad.ir.payloads import Function
from jitgrad.ir.resizing import with_sizes
from jitgrad.tensor.capture.guards import Guards
from jitgrad.tensor.capture.source import Source, listed
from jitgrad.tensor.capture.trace import Trace
from jitgrad.tensor.lazy.graphs import Graph
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.operations import Bundle
from jitgrad.tensor.lazy.placement import CPU, kind_on
from jitgrad.tensor.lazy.scalars import Extents, RuntimeScalar, concrete
from jitgrad.tensor.lazy.scopes import View
from jitgrad.tensor.lazy.terms import (
    MEGABYTE_BITS,
    SAME,
    Kind,
    Leaf,
    Role,
    Step,
    Term,
    copied,
    detached,
    kind_of,
    marked,
    unmarked,
)
from jitgrad.tensor.state import access as ways
from jitgrad.tensor.state.access import MISSING
from jitgrad.tensor.state.snapshot import is_atom

_LASTING = (Handle, type, ModuleType, FrameType)


class Effects:
    def __init__(self, trace: Trace, guards: Guards, source: Source, inputs: dict[Term, str]) -> None:
        """`inputs` has the variable that holds the data of each stand-in."""
        self.trace, self.guards, self.source, self.inputs = trace, guards, source, inputs
        self.outputs: dict[Term, str] = {}
        """The values that these lines need, each with the variable in which they expect its buffer."""
        self.kept: set[Term] = set()
        """The stand-ins whose data a later `backward` needs."""
        self._built: dict[int, str] = {}
        views = list(trace.scope.views.values())
        self._owners: dict[Handle | None, str] = {view.local: source.name(view.original) for view in views}
        """The counterpart of each tensor of the trace that outlives the call."""
        self._values = {self._owners[v.local]: v.local._term for v in views if v.local._term is not v.start}
        """The term that each tensor is to have, by its variable."""
        self._making: list[str] = []

        with source.diverted() as self._replaying:
            for view in views:
                if view.gradient_written:
                    source.line(f"{source.name(view.original)}._grad = {self._build(view.local._grad)}")
            self._replay_changes()
            self._built = {}  # so that no result is the same handle as a tensor that later calls assign to
            self.result = self._build(trace.result, fresh=True)
        with source.diverted(self._making):
            histories = self._record_history()
        self._assigning: dict[str, list[str]] = {}
        for tensor, term in self._values.items():
            with source.diverted() as self._assigning[tensor]:
                source.line(f"{tensor}._term = {self._build_term(term, histories.get(term))}")

    def lines(self, in_place: list[View]) -> list[str]:
        """A tensor that was written in place keeps its term, unless it has a new role or history."""
        same = (v for v in in_place if v.local._term.kind is v.start.kind and not v.start.kind.derived)
        unchanged = {self._owners[view.local] for view in same}
        assigning = [line for tensor, lines in self._assigning.items() if tensor not in unchanged for line in lines]
        return self._making + assigning + self._replaying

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
                return self._rebuild_tensor(value)
            if fresh:
                term = trace.scope.views[id(value)].local._term
                term = marked(term, SAME, Role.DERIVED) if term.kind.tracked else term
                self._built[id(value)] = self._build_tensor(Handle.tensor_type, term)
                return self._built[id(value)]
            return source.name(value)
        if id(value) in trace.known and not isinstance(value, tuple):
            return source.name(trace.known[id(value)].value)
        if isinstance(value, np.ndarray):
            return f"{source.constant(value)}.copy()"
        if ways.container_access(value) is None and not trace.traced_parts([value]):
            if fresh and self._belongs_to_one_call(value):
                raise TracingError(
                    f"jit: cannot return a {type(value).__name__}, which could not be made again for each call; "
                    "return tensors in tuples, lists, dicts or dataclasses"
                )
            return source.constant(value)
        return self._build_object(value, fresh)

    def _belongs_to_one_call(self, value: object) -> bool:
        """Whether a new object whose parts cannot be set, such as a closure, gets used up or holds the call's data."""
        pending: list[Any] = [value]
        seen = set()
        for part in pending:
            made_here = type(part) is RuntimeScalar or (isinstance(part, Handle) and part._scope is self.trace.scope)
            if made_here or not self.guards.is_held(part):
                return True
            if id(part) not in seen and id(part) not in self.trace.known and not isinstance(part, _LASTING):
                seen.add(id(part))
                is_function = type(part) is FunctionType  # whose globals last
                pending += (part.__closure__, part.__defaults__) if is_function else gc.get_referents(part)
        return isinstance(value, Iterator)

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

    def _build_tensor(self, kind: type, term: Term) -> str:
        source = self.source
        with source.diverted(self._making):
            tensor = source.let(source.call(object.__new__, source.constant(kind)))
            source.line(f"{tensor}._grad = {tensor}._scope = None")
        self._values[tensor] = term
        return tensor

    def _rebuild_tensor(self, value: Handle) -> str:
        """A tensor that the trace made, made again."""
        source = self.source
        tensor = self._built[id(value)] = self._owners[value] = self._build_tensor(type(value), value._term)
        if value._is_leaf():
            source.line(f"{tensor}._grad = {self._build(value._grad)}")
        for key, item in getattr(value, "__dict__", {}).items():
            source.line(source.call(setattr, tensor, source.constant(key), self._build(item)))
        return tensor

    def _build_term(self, term: Term, history: tuple[Step, str] | None = None) -> str:
        """A term with the buffer that the call gives `term`. `history` is its step and its operand, if it has one."""
        source, kind = self.source, term.kind
        if (value := unmarked(term)) not in self.outputs:
            self.outputs[value] = source.fresh()
        if history is not None:
            step, operands = source.constant(history[0]), f"{history[1]},"
        elif isinstance(term.step, Leaf):
            step, operands = source.call(Leaf, self._owners[term.step.owner()]), "()"
        else:
            kind, step, operands = kind_of(kind.dtype, kind.shape, kind.device), source.constant(SAME), "()"
        return self._new_term(kind_on(kind, kind.device or CPU), step, operands, self.outputs[value])

    def _new_term(self, kind: Kind, step: str, operands: str, buffer: str) -> str:
        source, sized = self.source, self.guards.sized
        term = source.let(source.call(Term))
        weight = sized(lambda extents: math.prod(extents.shape(kind.shape)) * kind.dtype.itemsize >> MEGABYTE_BITS)
        source.line(f"{term}.kind = {sized(lambda extents: extents.kind(kind))}; {term}.step = {step}")
        source.line(f"{term}.operands = {operands}; {term}.buffer = {buffer}; {term}.weight = {weight}")
        return term

    def _record_history(self) -> dict[Term, tuple[Step, str]]:
        """Keep differentiable each new value whose gradient could still reach a tensor that outlives the call.

        The call becomes one operation on its inputs, which a later `backward` does again.
        """
        starts, spent = self.guards.terms, self.trace.scope.spent
        roots = [term for term in dict.fromkeys(self._values.values()) if term.kind.derived]
        graph = Graph(roots, lambda term: term in starts or term in spent or not term.kind.derived)
        leaves = {term for term in graph.terms if isinstance(term.step, Leaf) and term.step.owner() in self._owners}
        live = leaves | {term for term in starts if term.kind.tracked}
        for place in graph.layout.order:
            if any(graph.terms[operand] in live for operand in graph.layout.operands[place]):
                live.add(graph.terms[place])
        if not (roots := [term for term in roots if term in live]):
            return {}
        ends = leaves | starts.keys()
        graph = Graph(roots, lambda term: term in ends or (term.buffer is not None and not term.kind.derived))
        nodes = graph.nodes(params := graph.params(), tracking=True)
        devices = [term.kind.device for term in roots]
        history = Function(tuple(nodes[place] for place in params), tuple(nodes[: len(roots)]))
        bundle = _bundle(history, list(params), devices)
        kind, step, used = bundle.whole
        self.kept = {unmarked(graph.terms[place]) for place in used}
        operands = listed(self._operand(graph.terms[place], leaves) for place in used)
        sized = self.guards.sized(partial(_sized_step, step, history, list(params), devices))
        whole = self._new_term(kind, sized, f"({operands})", "None")
        return {term: (part, whole) for term, (_, part) in zip(roots, bundle.parts, strict=True)}

    def _operand(self, term: Term, leaves: set[Term]) -> str:
        source = self.source
        if term in self.guards.terms:
            return self.guards.terms[term]
        if term in leaves:
            return self._build_term(term)
        if term in self.inputs:  # a scalar, or an array that the caller may refill
            shape = self.guards.sized(lambda extents: extents.shape(term.shape))
            return source.call(copied, self.inputs[term], source.constant(term.kind.dtype), shape)
        return source.constant(detached(term))


def _bundle(history: Function, places: list[int], devices: list[str | None]) -> Bundle:
    return Bundle.of(history.results, dict(zip(history.params, places, strict=True)), True, devices)


def _sized_step(step: Step, history: Function, places: list[int], devices: list[str | None], extents: Extents) -> Step:
    return _bundle(with_sizes(history, extents.sizes), places, devices).whole.step if extents.sizes else step
