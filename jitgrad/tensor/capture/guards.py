"""Takes a trace. Writes the checks under which it stands for a call, and finds that call's inputs on the way.

An object is *held*, and checked by identity, if some path to it has never changed. Otherwise it is *matched*: checked
by its form, so that any other of that form will do. Arguments that are data are matched from the start.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import is_
from typing import Any

import numpy as np

from jitgrad.tensor.capture.axes import Bindings
from jitgrad.tensor.capture.source import Source, listed
from jitgrad.tensor.capture.trace import Trace, ancestors
from jitgrad.tensor.lazy.handle import UNREAD, Handle
from jitgrad.tensor.lazy.scalars import Extents, same
from jitgrad.tensor.lazy.terms import Term
from jitgrad.tensor.running.eager import buffers_of
from jitgrad.tensor.state import access as ways
from jitgrad.tensor.state.access import MISSING
from jitgrad.tensor.state.snapshot import Found, Holder, holds, is_atom, is_data

_BULK = 24  # items, from which one call that loops in C is quicker than a line for each
_PAIRS = 12  # comparisons by `is`, which together cost what building a set does


class Guards:
    def __init__(self, trace: Trace, source: Source) -> None:
        self.trace, self.source = trace, source
        self.inputs: dict[Term, str] = {}
        """For each stand-in but those of the random state, the variable that holds its data."""
        self.terms: dict[Term, str] = {}
        """For the term that each view starts with, the variable that holds the term of the outside tensor."""
        self._matched: list[Any] = []
        self._settings = trace.ledger.settings
        self._held = self._find_held()
        self._bindings: Bindings | None = None
        self._binding = ""

        # A key or attribute that has gone, or arithmetic that now fails, is a miss: the new trace raises the error.
        with source.missing_on_errors():
            self._guard_state()
        self._guard_sizes()
        with source.missing_on_errors():
            self._guard_scalars()
        self._guard_gradients()
        self._guard_aliasing()
        self._guard_tensors()

    def is_held(self, value: object) -> bool:
        return id(value) not in self.source.variables

    def sized(self, make: Callable[[Extents], object]) -> str:
        """An expression for something that depends on the call's run-time sizes. It is made once for each."""
        if self._bindings is None:
            return self.source.constant(make(Extents()))
        self._bindings.makers.append(make)
        return f"{self._binding}[{len(self._bindings.makers)}]"

    def _guard_sizes(self) -> None:
        source, trace = self.source, self.trace
        patterns: dict[str, Any] = {}
        for term in trace.arrays.values():
            if term in self.inputs and _is_dynamic(term.shape):
                patterns[f"{self.inputs[term]}.shape"] = term.shape
        for view in trace.scope.views.values():
            if _is_dynamic(view.start.shape):
                self.terms[view.start] = source.let(f"{source.name(view.original)}._term")
                patterns[f"{self.terms[view.start]}.kind"] = view.start.kind
        if patterns:
            self._bindings = Bindings(list(patterns.values()), trace.sizes.names)
            self._binding = source.let(f"{source.constant(self._bindings)}[{listed(patterns)}]")
            source.miss_if(f"not {self._binding}")
            source.variables[id(trace.sizes.extents)] = f"{self._binding}[0]"

    def _slots(self, holder: Holder) -> dict[Any, Any]:
        """The keys of a holder that must be guarded, with what they held before the trace."""
        if holder in self.trace.logs:
            return {}
        replayed = {key: holder.before.get(key, MISSING) for key in self.trace.replays.get(holder, ())}
        once = self.trace.side_effects.get(holder, ())
        return {
            key: value
            for key, value in (holder.watched | replayed).items()
            if key not in once and (id(holder.found.working), key) not in self._settings
        }

    def _find_held(self) -> set[int]:
        """The `id`s of the held objects. One can only go from matched to held, so each is visited at most twice."""
        trace, state = self.trace, self.trace.state
        standing: dict[int, bool] = {}
        pending: list[tuple[Found, bool]] = [(state.call, False), (state.function, True)]
        for found, held in pending:
            if standing.get(id(found.value)) in (True, held):
                continue
            standing[id(found.value)] = held
            pending += [(part, True) for part in found.parts]
            for holder in found.holders:
                for key, value in self._slots(holder).items():
                    if (child := state.found.get(id(value))) is None or (holder, key) in trace.arrays:
                        continue
                    moves = holder.site(key) in trace.experience.volatile or key in trace.replays.get(holder, ())
                    matched = (moves or not held) if is_data(value) else moves and trace.is_plain_instance(value)
                    pending.append((child, not matched))
        return {number for number, held in standing.items() if held}

    def _guard_state(self) -> None:
        state, source = self.trace.state, self.source
        args, kwargs = state.call.value
        source.variables |= {id(args): "args", id(kwargs): "kwargs"}
        pending = [state.found[id(args)], state.found[id(kwargs)], state.function]
        seen = set()
        for found in pending:
            if found not in seen:
                seen.add(found)
                pending += found.parts
                for holder in found.holders:
                    slots = self._slots(holder)
                    if holder.guarded and holder not in self.trace.logs:
                        self._guard_holder(holder, slots)
                    pending += [state.found[id(value)] for value in slots.values() if id(value) in state.found]
        for found, contents in state.arrays:
            if found in seen and id(found.value) not in self.trace.scribbled:
                array, shape = source.constant(found.value), source.constant(found.value.shape)
                source.miss_if(
                    f"{array}.shape != {shape} or not {source.call(holds, array, source.constant(contents))}"
                )

    def _guard_holder(self, holder: Holder, slots: dict[Any, Any]) -> None:
        source, access, owner = self.source, holder.access, holder.found.value
        held = self.is_held(owner)
        if held and isinstance(owner, tuple) and all(id(each) in self._held or is_atom(each) for each in owner):
            return
        counted = holder.counted and not any(
            key not in holder.before for key in self.trace.side_effects.get(holder, ())
        )
        if not slots and not counted:
            return
        store = access.store.format(source.name(owner))
        store = store if store.isidentifier() else source.let(store)
        if counted:
            source.miss_if(f"len({store}) != {len(holder.before)}" if holder.before else store)
        in_bulk = len(slots) == len(holder.before) > _BULK and self._is_steady(holder, slots)
        if access is ways.ITEMS and holder.wants is None and holder.before and (in_bulk or not held):
            source.miss_if(f"not {source.call(_same_items, store, source.constant(tuple(holder.before)))}")
        if in_bulk:
            values = f"{store}.values()" if access is ways.ITEMS else store
            source.miss_if(f"not {source.call(_same_items, values, source.constant(tuple(slots.values())))}")
            return
        for key, value in slots.items():
            place = str(key) if access is ways.ELEMENTS else source.constant(key)
            if value is not MISSING:
                self._guard_slot(holder, key, value, access.read.format(store, place))
            elif access is not ways.ELEMENTS:
                source.miss_if(f"{place} in {source.call(access.contents, source.name(owner))}")

    def _is_steady(self, holder: Holder, slots: dict[Any, Any]) -> bool:
        plain = holder.wants is None and holder.access in (ways.ITEMS, ways.ELEMENTS) and not holder.planted
        return plain and all(is_atom(value) or id(value) in self._held for value in slots.values())

    def _guard_slot(self, holder: Holder, key: Any, value: Any, read: str) -> None:
        source, trace = self.source, self.trace
        if (scalar := trace.scalars.get((holder, key))) is not None:
            variable = source.variables[id(scalar)] = source.let(read)
            source.miss_if(f"type({variable}) is not {source.constant(type(value))}")
        elif (term := trace.arrays.get((holder, key))) is not None:
            self.inputs[term] = self._guard_array(value, term, source.let(read))
        elif is_atom(value):
            self._guard_value(read, value)
        elif id(value) in self._held or id(value) in source.variables or id(value) not in trace.state.found:
            source.miss_if(f"{read} is not {source.name(value)}")
        else:
            self._match(value, source.let(read))

    def _match(self, value: Any, variable: str) -> None:
        self.source.variables[id(value)] = variable
        self._matched.append(value)
        self.source.miss_if(f"type({variable}) is not {self.source.constant(type(value))}")

    def _guard_value(self, read: str, value: Any) -> None:
        expected = self.source.constant(value)
        if value is None or type(value) is bool:
            self.source.miss_if(f"{read} is not {expected}")
        else:
            self.source.miss_if(f"{read} is not {expected} and not {self.source.call(same, read, expected)}")

    def _guard_array(self, array: np.ndarray[Any, Any], term: Term, variable: str) -> str:
        source = self.source
        kind, shape, dtype = map(source.constant, (type(array), array.shape, array.dtype))
        reshaped = "" if _is_dynamic(term.shape) else f" or {variable}.shape != {shape}"
        source.miss_if(f"type({variable}) is not {kind}{reshaped} or {variable}.dtype != {dtype}")
        tidied = source.call(np.array, variable, source.constant(array.dtype.newbyteorder("=")), "order='C'")
        flags = source.let(f"{variable}.flags")
        untidy = f"not ({flags}.c_contiguous and {flags}.aligned)" if array.dtype.isnative else "True"
        source.line(f"if {untidy}: {variable} = {tidied}")
        return variable

    def _guard_scalars(self) -> None:
        source, trace, ledger = self.source, self.trace, self.trace.ledger
        printed = [each for each in ledger.printed.values() if trace.idle.isdisjoint(ancestors([each]))]
        pinned = {id(each) for each in (*ledger.pinned.values(), *printed)}
        replayed = [each for changes in trace.replays.values() for each in (*changes, *changes.values())]
        fed = [feed for feed, _, _ in ledger.feeds.values()]
        needed = ancestors([*ledger.pinned.values(), *printed, *fed, *trace.traced_parts([trace.result, *replayed])])
        for step in ledger.steps.values():
            if id(step) not in needed:
                continue
            if id(step) not in source.variables:
                operands = [
                    source.name(trace.known[id(x)].value if id(x) in trace.known else x) for x in step._operands
                ]
                source.variables[id(step)] = source.let(source.call(step._function, *operands))
            if id(step) in pinned:
                self._guard_value(source.name(step), step._value)
        self.inputs |= {term: source.name(feed) for feed, term, _ in ledger.feeds.values()}

    def _guard_gradients(self) -> None:
        """A gradient that the trace read is an input too, and may itself have had its gradient read."""
        source, views = self.source, self.trace.scope.views
        for view in views.values():
            gradient, read = view.gradient, f"{source.name(view.original)}._grad"
            if gradient is None or id(gradient) in source.variables or id(gradient) in self._held:
                source.miss_if(f"{read} is not {source.name(gradient)}")
            elif gradient is not UNREAD:
                self._match(gradient, source.let(read))

    def _guard_aliasing(self) -> None:
        """What was distinct in the trace must be so in the call."""
        source, trace = self.source, self.trace
        kinds: dict[type, tuple[list[str], dict[int, Any]]] = {}
        for value in self._matched:
            if not isinstance(value, tuple) and (trace.replays or ways.container_access(value) is None):
                kinds.setdefault(type(value), ([], {}))[0].append(source.name(value))
        others = [trace.state.found[number].value for number in self._held]
        for value in (*others, *[view.original for view in trace.scope.views.values()]):
            if type(value) in kinds and self.is_held(value):
                kinds[type(value)][1][id(value)] = value
        for variables, held in kinds.values():
            if len(variables) * (len(variables) - 1 + 2 * len(held)) > 2 * _PAIRS:
                source.miss_if(f"not {source.call(_are_distinct, source.constant(held), *variables)}")
                continue
            constants = map(source.constant, held.values())
            for first, second in (*itertools.combinations(variables, 2), *itertools.product(variables, constants)):
                source.miss_if(f"{first} is {second}")

    def _guard_tensors(self) -> None:
        source, views = self.source, self.trace.scope.views
        for tensor in self._matched:
            if isinstance(tensor, Handle) and id(tensor) not in views:
                name, shape, dtype = source.name(tensor), source.constant(tensor.shape), source.constant(tensor.dtype)
                source.miss_if(
                    f"{name}.shape != {shape} or {name}.dtype is not {dtype} or {name}.device != {tensor.device!r}"
                )
        for view in views.values():
            if (term := self.terms.get(view.start)) is None:
                term = self.terms[view.start] = source.let(f"{source.name(view.original)}._term")
                source.miss_if(f"{term}.kind is not {source.constant(view.start.kind)}")
            self.inputs[view.stand_in] = source.let(f"{term}.buffer")
        if buffers := [self.inputs[view.stand_in] for view in views.values()]:
            pending = " or ".join(f"{buffer} is None" for buffer in buffers)
            source.line(f"if {pending}: {listed(buffers)}= {source.call(buffers_of, *self.terms.values())}")


def _is_dynamic(shape: Iterable[object]) -> bool:
    return not all(isinstance(extent, int) for extent in shape)


def _same_items(items: Iterable[Any], expected: Sequence[Any]) -> bool:
    return all(map(is_, items, expected)) or all(map(same, items, expected))


def _are_distinct(held: dict[int, Any], *values: object) -> bool:
    numbers = set(map(id, values))
    return len(numbers) == len(values) and held.keys().isdisjoint(numbers)
