"""The driver: given a list of passes and an IR, it runs, times and verifies each pass in turn."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jitgrad.errors import CompilerError
from jitgrad.rewrite.graph import graph_rewrite
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.observing import PassRun, current_observers


@dataclass(frozen=True)
class Pass:
    """`run(ir, context)` gives the next IR, which is of `level`. A matcher is run to its fixed point."""

    name: str
    level: str
    run: Callable[[Any, Any], Any] | PatternMatcher

    def __call__(self, ir: Any, context: Any = None) -> Any:
        return graph_rewrite(ir, self.run, context) if isinstance(self.run, PatternMatcher) else self.run(ir, context)


class PassManager:
    """Passes in order, and for each level that has one a verifier, which raises CompilerError."""

    def __init__(self, passes: Iterable[Pass], verifiers: Mapping[str, Callable[[Any], None]] | None = None) -> None:
        self.passes = tuple(passes)
        self.verifiers = dict(verifiers or {})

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
                observe(step, ir, time.perf_counter() - start)
            if verify and step.level in self.verifiers:
                try:
                    self.verifiers[step.level](ir)
                except CompilerError as error:
                    raise CompilerError(f"after pass {step.name}: {error}") from error
        return ir
