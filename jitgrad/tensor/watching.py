"""Takes options that hold a user's passes. Gives options that differ whenever what those passes would do may differ.

A pass's code reads state as a jitted function does, so the same walk finds it. What a pass itself changes while it
runs, such as a count of its matches, only keeps a record, and does not count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from jitgrad.engine.selection import run_checked
from jitgrad.ir import UOp
from jitgrad.rewrite import PassManager, PatternMatcher
from jitgrad.rewrite.passes import passes_in
from jitgrad.settings import Options, current_options
from jitgrad.tensor.capture.state import Holder, State, holds
from jitgrad.tensor.scalars import same

_WATCHES = 64  # as many as there are cached functions; passes that are forgotten only compile again


class _Revision(PassManager):
    """No passes, but an identity. Beside the user's, it makes the options a new key in every cache."""


def _is_as_it_was(holder: Holder) -> bool:
    if holder.wants is None:
        return not holder.changes()
    try:
        return all(same(holder.access.get(holder.found.value, key), old) for key, old in holder.watched.items())
    except (KeyError, AttributeError):
        return False


class _Watch:
    def __init__(self, given: tuple[Any, ...]) -> None:
        self.given, self.current = given, (*given, _Revision())
        self.managers = [each for each in given if isinstance(each, PassManager)]
        self.remember()

    def remember(self) -> None:
        code: list[Callable[..., Any]] = []
        for step in passes_in(self.given):
            code += [rule.callback for rule in step.run.rules] if isinstance(step.run, PatternMatcher) else [step.run]
        state = State(partial(len, *code), (), {})  # as state that is read, and not as arguments
        holders = [each for each in state.holders if each.guarded and (each.watched or each.wants is None)]
        holders = [each for each in holders if not isinstance(each.found.value, tuple) and not each.found.passed]
        self.seen = [manager.passes for manager in self.managers], holders, state.arrays

    def has_changed(self) -> bool:
        lists, holders, arrays = self.seen
        return not (
            lists == [manager.passes for manager in self.managers]
            and all(map(_is_as_it_was, holders))
            and all(holds(found.value, contents) for found, contents in arrays)
        )

    def passes(self) -> tuple[Any, ...]:
        if self.has_changed():
            self.current = (*self.given, _Revision())
            self.remember()
        return self.current


_watches: dict[tuple[Any, ...], _Watch] = {}


def revised_passes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The option `passes` with its revision: the very same tuple for as long as nothing has changed."""
    if (watch := _watches.get(given)) is None:
        if len(_watches) >= _WATCHES:
            _watches.clear()
        watch = _watches[given] = _Watch(given)
    return watch.passes()


def revised(options: Options) -> Options:
    """The options to compile with, and to key what is compiled on."""
    return replace(options, passes=revised_passes(options.passes)) if options.passes else options


@contextmanager
def running_passes(options: Options) -> Iterator[None]:
    """A block in which the options' passes may run. All watches overlook it, since they may share a pass."""
    watches = _watches.values() if options.passes else ()
    for watch in list(watches):
        watch.passes()
    try:
        yield
    finally:
        for watch in filter(_Watch.has_changed, list(watches)):
            watch.remember()


def before_gradients(graph: UOp) -> UOp:
    """A SINK, after those of the current passes that gradients are to see."""
    options = current_options()
    if passes := [step for step in passes_in(options.passes) if step.before_gradients]:
        with running_passes(options):
            chosen = (step for step in passes if step.optimize <= options.optimize)
            graph = PassManager(replace(step, run=partial(run_checked, step)) for step in chosen).run(graph)
    return graph
