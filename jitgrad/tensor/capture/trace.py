"""Runs a function once on stand-ins. Gives its result and what it did to Python state, which is then put back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import numpy as np

from jitgrad.ir import dtypes
from jitgrad.tensor.capture.axes import Sizes
from jitgrad.tensor.capture.experience import Experience
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import ModeChange
from jitgrad.tensor.lazy.placement import CPU, default_device
from jitgrad.tensor.lazy.scalars import Ledger, RuntimeScalar, concrete, is_number, math_substitutes
from jitgrad.tensor.lazy.scopes import Draws, Scope
from jitgrad.tensor.lazy.terms import Term, stand_in
from jitgrad.tensor.running.conversion import placed
from jitgrad.tensor.state import access as ways
from jitgrad.tensor.state.access import MISSING
from jitgrad.tensor.state.snapshot import Holder, State, holds, is_atom
from jitgrad.tensor.state.usage import Author

_PATIENCE = 3  # enough traces for something to be set up in stages; what changes after that is a record of the calls

Changes = dict[Holder, dict[Any, Any]]


class Trace:
    """A change to Python state is *replayed* at each call, unless it only keeps a record: a counter that nothing
    depends on, or a log without tensors. That is a *side effect*, which happens once and is not guarded."""

    def __init__(self, state: State, experience: Experience, sizes: Sizes) -> None:
        self.state, self.experience, self.sizes = state, experience, sizes
        self.ledger = Ledger(sizes.extents if sizes.arguments else None)
        self.key, self.counter = stand_in(dtypes.uint64, ()), stand_in(dtypes.uint64, ())
        self.scope = self.ledger.scope = Scope(self.ledger, Draws(self.key, self.counter))
        self.scalars: dict[tuple[Holder, Any], RuntimeScalar] = {}
        self.arrays: dict[tuple[Holder, Any], Term] = {}
        """The stand-ins of the NumPy arguments."""
        self.result: Any = None
        self.changes: Changes = {}
        self.replays: Changes = {}
        self.side_effects: Changes = {}
        self.logs: set[Holder] = set()
        self.idle: set[int] = set()
        """By `id`, the run-time scalars of the counters that nothing depends on."""
        self.scribbled: set[int] = set()
        """By `id`, the NumPy arrays that the trace wrote to."""
        self.known = {id(found.working): found for found in state.found.values()}
        """The objects that were there before, and the copies of them that the trace saw."""

    def run(self) -> bool:
        """False if the function read or wrote a plain number that should have been a run-time scalar."""
        state = self.state
        try:
            self._plant()
            args, kwargs = state.call.working
            with ModeChange(scope=self.scope):
                self.result = state.function.value(*args, **kwargs)
        except BaseException:
            state.restore_arrays()
            raise
        finally:
            self.changes = {holder: changes for holder in state.holders if (changes := holder.changes())}
            state.restore(self.changes)
        if missed := self._missed_numbers():
            self.experience.volatile |= missed
            state.restore_arrays()
            return False
        self.known |= {id(found.working): found for found in state.found.values()}
        self.scribbled = {id(found.value) for found, contents in state.arrays if not holds(found.value, contents)}
        self._sort_changes()
        for part in self.traced_parts([self.result]):
            if isinstance(part, Handle) and part._scope is not self.scope:
                self.scope.view(part)
        return True

    def close(self) -> None:
        """Break the cycles, so that the arguments do not wait for the garbage collector."""
        self.scope.close()
        self.ledger.steps.clear()
        self.ledger.pinned.clear()
        self.ledger.printed.clear()
        self.ledger.feeds.clear()
        for found in self.state.found.values():
            found.holders, found.parts, found.parents = [], [], []
        for holder in self.state.holders:
            holder.wants = None

    def apply_side_effects(self) -> None:
        for holder, changes in self.side_effects.items():
            for key, value in changes.items():
                holder.access.put(holder.found.value, key, concrete(value))

    def traced_parts(self, values: Iterable[Any]) -> list[Any]:
        """The tensors and run-time scalars among the values, and in the objects that the trace made."""
        parts, seen, pending = [], set(), list(values)
        for value in pending:
            if type(value) is RuntimeScalar or isinstance(value, Handle):
                parts.append(value)
            elif (
                not is_atom(value)
                and id(value) not in seen
                and (id(value) not in self.known or isinstance(value, tuple))
            ):
                seen.add(id(value))
                for access in self.accesses(value):
                    contents = access.contents(value)
                    pending += [*contents, *contents.values()]
        return parts

    def accesses(self, value: object) -> list[ways.Access]:
        """The ways in which a new object holds things, if it is of a kind that can be built again."""
        if (access := ways.container_access(value)) is not None:
            return [access, *ways.attribute_accesses(value)]
        return ways.attribute_accesses(value) if self.is_plain_instance(value) else []

    def is_plain_instance(self, value: object) -> bool:
        kind = type(value)
        if issubclass(kind, (type, Enum, Handle)):
            return False
        return ways.is_record(value) or self.state.author(kind) is not Author.LIBRARY

    def _plant(self) -> None:
        for argument, shape in self.sizes.arguments.values():
            if isinstance(argument, Handle):
                self.scope.view(argument, shape)
        for holder, key, value in list(self.state.slots()):
            planted: Any
            if is_number(value) and holder.site(key) in self.experience.volatile and holder.guarded:
                planted = self.scalars[holder, key] = self.ledger.derive(holder.access.get, holder.found.value, key)
            elif holder.found.argument and isinstance(value, np.ndarray) and value.dtype.name in dtypes.BY_NAME:
                extents: Any = self.sizes.arguments.get(id(value), (value, value.shape))[1]
                term = self.arrays[holder, key] = stand_in(dtypes.BY_NAME[value.dtype.name], extents)
                planted = wrap(term if (device := default_device()) == CPU else placed(term, device), self.scope)
            else:
                continue
            self.state.plant(holder, key, planted)
        for holder, key, value in list(self.state.slots()) if self.scalars else ():
            if id(value) in math_substitutes() and holder.guarded:
                self.state.plant(holder, key, math_substitutes()[id(value)])
        self.ledger.planted = {(id(each.found.working), key) for each in self.state.holders for key in each.planted}

    def _missed_numbers(self) -> set[int]:
        """The sites of numbers that the trace changed, and of settings that the user's own code may have read."""
        missed = set()
        for holder, key, value in self.state.slots():
            if key in holder.planted or not holder.guarded:
                continue
            if (id(holder.found.working), key) in self.ledger.settings and key in self.state.user_words:
                inner = self.state.found[id(value)].holders if id(value) in self.state.found else []
                missed |= {holder.site(key), *[each.site(place) for each in inner for place in each.watched]}
            elif is_number(value) and is_number(concrete(self.changes.get(holder, {}).get(key))):
                missed.add(holder.site(key))
        return missed - self.experience.volatile

    def _sort_changes(self) -> None:
        self.logs = {holder for holder in self.state.holders if self.state.is_log(holder.found)}
        self.idle = self._idle_counters()
        for holder, changes in self.changes.items():
            recording = self._is_record_keeping(holder, changes)
            for key, value in changes.items():
                once = recording or id(self.scalars.get((holder, key))) in self.idle
                (self.side_effects if once else self.replays).setdefault(holder, {})[key] = value

    def _is_record_keeping(self, holder: Holder, changes: dict[Any, Any]) -> bool:
        if any(isinstance(part, Handle) for part in self.traced_parts([*changes, *changes.values()])):
            return False
        if holder in self.logs:
            return True
        # Flags and numbers settle or become inputs, and what shrinks comes to an end. The rest could go on for ever.
        old = [holder.before.get(key, MISSING) for key in changes]
        if any(each is None or isinstance(each, (bool, Handle)) or is_number(each) for each in old):
            return False
        if any(value is MISSING for value in changes.values()) or holder.found.argument:
            return False
        self.experience.rewrites[holder.found.site] += 1
        return self.experience.rewrites[holder.found.site] > _PATIENCE

    def _idle_counters(self) -> set[int]:
        counters = set()
        uses = [self.result, *self.ledger.pinned.values(), *[feed for feed, _, _ in self.ledger.feeds.values()]]
        for holder, changes in self.changes.items():
            for key, value in changes.items():
                scalar = self.scalars.get((holder, key))
                if scalar is not None and id(scalar) in ancestors([value]):
                    counters.add(id(scalar))
                elif holder not in self.logs or any(isinstance(each, Handle) for each in self.traced_parts([value])):
                    uses.append(value)
        return counters - ancestors(self.traced_parts(uses)).keys()


def ancestors(values: Iterable[Any]) -> dict[int, RuntimeScalar]:
    """By `id`, the run-time scalars among the values and all that they are computed from."""
    found: dict[int, RuntimeScalar] = {}
    pending = list(values)
    for value in pending:
        if type(value) is RuntimeScalar and id(value) not in found:
            found[id(value)] = value
            pending += value._operands
    return found


def trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], experience: Experience, sizes: Sizes
) -> tuple[Trace, bool]:
    """The trace, and whether the state has been replaced since the last one."""
    outdated = False
    while True:
        state = State(function, args, kwargs)
        outdated |= experience.compare(state)
        attempt = Trace(state, experience, sizes)
        complete = False
        try:
            complete = attempt.run()
        finally:
            if not complete:
                attempt.close()
        if complete:
            return attempt, outdated
