"""The driver: given passes and an IR, it runs, times and verifies each pass in turn."""

from __future__ import annotations

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, TypeAlias

from jitgrad.errors import CompilerError
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.graph import graph_rewrite
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.observing import Observer, PassRun, current_observers, observing
from jitgrad.settings import OPTIMIZATION_LEVELS

Run: TypeAlias = Callable[[Any, Any], Any] | PatternMatcher


@dataclass(frozen=True)
class Pass:
    """`run(ir, context)` gives the next IR, which is of `level`. A matcher is run to its fixed point."""

    name: str
    level: str
    run: Run
    _: KW_ONLY
    priority: float = 0
    """Within a level, lower numbers run first."""
    optimize: int = 0
    """The lowest optimisation level at which it runs."""
    targets: tuple[str, ...] = ()
    """The names of the targets or devices that it is for. Without any, it is for all."""
    before_gradients: bool = False
    """Whether a graph also goes through it before it is differentiated. The context is then None."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", (self.targets,) if isinstance(self.targets, str) else tuple(self.targets))
        if not isinstance(self.name, str) or not isinstance(self.level, str):
            raise TypeError(f"a pass's name and level are strings, not {self.name!r} and {self.level!r}")
        if not isinstance(self.run, PatternMatcher) and not callable(self.run):
            raise TypeError(f"pass {self.name}: expected a PatternMatcher or a function, not {self.run!r}")
        if not isinstance(self.priority, Real) or self.priority != self.priority:
            raise TypeError(f"pass {self.name}: priority must be a number, not {self.priority!r}")
        if self.optimize not in OPTIMIZATION_LEVELS:
            raise ValueError(f"pass {self.name}: optimize must be 0, 1, 2 or 3, not {self.optimize!r}")
        if self.before_gradients and (self.targets or self.level != "graph"):
            raise ValueError(f"pass {self.name}: gradients are taken at the graph level, before the target is known")

    def __call__(self, ir: Any, context: Any = None) -> Any:
        return graph_rewrite(ir, self.run, context) if isinstance(self.run, PatternMatcher) else self.run(ir, context)


def as_pass(given: Pass | Run) -> Pass:
    """A bare matcher or function is a graph-level pass, named for its rules or for itself."""
    if isinstance(given, Pass):
        return given
    if isinstance(given, PatternMatcher):
        return Pass(", ".join(rule.name for rule in given.rules), "graph", given)
    return Pass(getattr(given, "__name__", type(given).__name__), "graph", given)


@dataclass
class PassStatistics:
    """What one pass has done so far. `seconds` leave out the passes that ran inside it."""

    runs: int = 0
    seconds: float = 0.0
    rules: Counter[str] = field(default_factory=Counter)
    """How often each rule has fired."""


class PassManager:
    """Passes in order, and for each level that has one a verifier, which raises CompilerError.

    Given as the option `passes`, its passes join the compiler's own, and it keeps the `statistics` of them all.
    """

    def __init__(
        self, passes: Iterable[Pass | Run] = (), verifiers: Mapping[str, Callable[[Any], None]] | None = None
    ) -> None:
        self.passes = _by_priority(map(as_pass, passes))
        self.verifiers = dict(verifiers or {})
        self.statistics: dict[str, PassStatistics] = defaultdict(PassStatistics)

    def add(self, run: Pass | Run, **settings: Any) -> Pass:
        """Add a pass, a matcher or a function among those of its level. `settings` are the fields of `Pass`."""
        step = replace(as_pass(run), **settings)
        peers = [place for place, other in enumerate(self.passes, 1) if other.level == step.level]
        place = max(peers, default=len(self.passes))
        self.passes = _by_priority((*self.passes[:place], step, *self.passes[place:]))
        return step

    def remove(self, name: str) -> None:
        """Drop the passes of this name."""
        if all(step.name != name for step in self.passes):
            raise ValueError(f"there is no pass called {name!r}; there are {[step.name for step in self.passes]}")
        self.passes = tuple(step for step in self.passes if step.name != name)

    def run(
        self,
        ir: Any,
        context: Any = None,
        verify: bool = False,
        observe: Callable[[Pass, Any, float], None] | None = None,
    ) -> Any:
        """The last pass's output. `observe` sees each pass, its output and its seconds, even if the output is bad."""
        observers = current_observers()
        for step in self.passes:
            for observer in observers:
                observer.pass_started(step.name, step.level, ir)
            start = time.perf_counter()
            before, ir = ir, step(ir, context)
            seconds = time.perf_counter() - start
            for observer in observers:
                observer.pass_finished(PassRun(step.name, step.level, before, ir, seconds))
            if observe is not None:
                observe(step, ir, seconds)
            if verify and step.level in self.verifiers:
                try:
                    self.verifiers[step.level](ir)
                except CompilerError as error:
                    raise CompilerError(f"after pass {step.name}: {error}") from error
        return ir

    def report(self) -> str:
        """The statistics as a table: each pass's runs and time, in the order that they first ran, over its rules."""
        rows = [("pass", "count", "ms")]
        for name, each in self.statistics.items():
            rows.append((name, str(each.runs), f"{each.seconds * 1e3:.2f}"))
            rows += ((f"    {rule}", str(count), "") for rule, count in each.rules.most_common())
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(f"{name:<{width}}  {count:>6}  {cost:>8}".rstrip() for name, count, cost in rows)


def _by_priority(passes: Iterable[Pass]) -> tuple[Pass, ...]:
    levels = itertools.groupby(passes, lambda step: step.level)
    return tuple(step for _, steps in levels for step in sorted(steps, key=lambda step: step.priority))


class _Tally(Observer):
    """Adds what one thread compiles to a manager's statistics."""

    def __init__(self, manager: PassManager) -> None:
        self.statistics = manager.statistics
        self.running: list[PassStatistics] = []

    def pass_started(self, name: str, level: str, before: Any) -> None:
        self.running.append(self.statistics[name])

    def pass_finished(self, run: PassRun) -> None:
        finished = self.running.pop()
        finished.runs += 1
        finished.seconds += run.seconds
        if self.running:
            self.running[-1].seconds -= run.seconds

    def rule_fired(self, name: str, before: UOp, after: UOp) -> None:
        if self.running:
            self.running[-1].rules[name] += 1


@contextmanager
def tallying(given: Iterable[Any]) -> Iterator[None]:
    """A block whose passes count in the statistics of the managers that the option `passes` names."""
    with ExitStack() as stack:
        for each in given:
            if isinstance(each, PassManager):
                stack.enter_context(observing(_Tally(each)))
        yield


def passes_in(given: Iterable[Any]) -> list[Pass]:
    """The passes that the option `passes` names, as they are now."""
    return [step for each in given for step in (each.passes if isinstance(each, PassManager) else (as_pass(each),))]
