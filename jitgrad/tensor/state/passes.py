"""Takes options that hold a user's passes. Gives options that differ whenever what those passes would do may differ.

A pass's code reads state as a jitted function does, so the same walk finds it. What a pass itself changes while it
runs, such as a count of its matches, only keeps a record, and does not count.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

from jitgrad.engine.selection import run_checked
from jitgrad.ir import UOp
from jitgrad.rewrite import Pass, PassManager, PatternMatcher, Where
from jitgrad.rewrite.passes import passes_in, tallying
from jitgrad.settings import Options, current_options
from jitgrad.tensor.lazy.scalars import same
from jitgrad.tensor.state.access import CELL
from jitgrad.tensor.state.snapshot import State, holds

_WATCHES = 64  # as many as there are cached functions; passes that are forgotten only compile again


class _Revision(PassManager):
    """An empty pass manager. A new one joins the user's passes when their state changes, so every cache misses."""


def _code_in(value: object) -> list[Any]:
    if isinstance(value, PassManager | Pass):
        return [part for step in passes_in([value]) for part in _code_in(step.run) or [step.run]]
    if not isinstance(value, PatternMatcher):
        return []
    patterns = [rule.pattern for rule in value.rules]
    for pattern in patterns:
        patterns += pattern.src or ()
    return [rule.callback for rule in value.rules] + [p.arg.test for p in patterns if isinstance(p.arg, Where)]


class _Watch:
    def __init__(self, given: tuple[Any, ...]) -> None:
        self.given, self.current = given, (*given, _Revision())
        self.remember()

    def remember(self) -> None:
        """The walk does not look into jitgrad's own objects, so it goes again with the user's code that they hold."""
        roots, opened = [*self.given], set[int]()
        while True:
            state = State(partial(print, *roots), (), {})  # as state that is read, and not as arguments
            met = [found.value for found in state.found.values() if id(found.value) not in opened]
            if not (code := [part for each in met for part in _code_in(each)]):
                break
            roots += code
            opened.update(map(id, met))
        managers = [found.value for found in state.found.values() if isinstance(found.value, PassManager)]
        holders = [each for each in state.holders if each.guarded and not each.found.passed]
        holders = [each for each in holders if not isinstance(each.found.value, tuple)]
        places = [(each.access.get, each.found.value, *item) for each in holders for item in each.watched.items()]
        self.places: list[tuple[Any, ...]] = [*places, *((getattr, each, "passes", each.passes) for each in managers)]
        growing = (each for each in holders if each.wants is None and not (each.access is CELL and each.before))
        self.lengths = [(each.access.contents, each.found.value, len(each.before)) for each in growing]
        self.arrays = [(found.value, contents) for found, contents in state.arrays]

    def has_changed(self) -> bool:
        """Every call of a jitted function asks this."""
        try:
            for get, owner, key, old in self.places:
                if (now := get(owner, key)) is not old and not same(now, old):
                    return True
        except (LookupError, AttributeError, ValueError):
            return True
        resized = any(len(contents(owner)) != length for contents, owner, length in self.lengths)
        return resized or not all(starmap(holds, self.arrays))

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
    """A block in which the options' passes run. What they change meanwhile does not count as a change of state."""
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
        with running_passes(options), tallying(options.passes):
            chosen = (step for step in passes if step.optimize <= options.optimize)
            graph = PassManager(replace(step, run=partial(run_checked, step)) for step in chosen).run(graph)
    return graph
