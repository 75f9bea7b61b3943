"""Takes a call. Gives a debugger that runs it in the interpreter, with breakpoints and watches."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from jitgrad.explore.lowering import Lowering
from jitgrad.explore.stepping import GraphRun, PlanRun, Stop
from jitgrad.ir import Ops, UOp
from jitgrad.ir.interpreter.numbers import Array
from jitgrad.ir.opcodes import GRAPH_OPS, SCHEDULE_OPS, TILE_OPS
from jitgrad.ops.arguments import require_function
from jitgrad.rewrite import UPat

Selector: TypeAlias = str | Ops | UOp | UPat | None
Condition: TypeAlias = Callable[[Stop], object]

_OPERATIONS = {"graph": GRAPH_OPS, "schedule": SCHEDULE_OPS, "tile": TILE_OPS}
_MEMORY_NAME = re.compile(r"(m|scratch|shared)\d+")


class Debugger:
    """A call that is paused between two operations, as `debug` gives it. It works on copies of the inputs."""

    def __init__(self, run: GraphRun | PlanRun, level: str) -> None:
        self.level, self._run = level, run
        self._stops: Iterator[Stop] = run.stops()
        self._breakpoints: list[Condition] = []
        self._watches: list[tuple[Condition, list[Stop]]] = []
        self.stop: Stop | None = None
        """The operation that ran last, or None before the first and after the last."""

    def break_on(self, what: Selector = None, *, line: int | None = None, when: Condition | None = None) -> None:
        """Have `resume` stop after each operation that meets all that is given.

        `what` is an operation (`Ops.LOG`, `"log"`, `"Softmax"`), a name from the listing (`"v3"`, or `"m2"` for the
        stores to it), a node or a `UPat`. `line` is a line of the user's program, and `when` takes the `Stop`.
        """
        self._breakpoints.append(self._condition("break_on", what, line, when))

    def watch(self, what: Selector = None, *, line: int | None = None, when: Condition | None = None) -> list[Stop]:
        """A list that gains a `Stop` for each such operation from now on. It takes what `break_on` does."""
        seen: list[Stop] = []
        self._watches.append((self._condition("watch", what, line, when), seen))
        return seen

    def clear(self) -> None:
        """Remove all breakpoints and watches."""
        self._breakpoints, self._watches = [], []

    def step(self) -> Stop | None:
        """Carry out one operation. None once the call has ended."""
        with np.errstate(all="ignore"):
            self.stop = stop = next(self._stops, None)
        if stop is None and self.results is None:
            raise RuntimeError("debug: an error or Ctrl-C has ended this run; start another debugger")
        for condition, seen in self._watches:
            if stop is not None and condition(stop):
                seen.append(stop)
        return stop

    def resume(self) -> Stop | None:
        """Continue to the next breakpoint. None once the call has ended."""
        return next((stop for stop in iter(self.step, None) if any(meets(stop) for meets in self._breakpoints)), None)

    def __getitem__(self, name: str) -> Any:
        """The array of an input (`"x"`), of a graph's value (`"v3"`), or of a flat memory (`"m2"`) as it is now."""
        return self._run.value(name)

    @property
    def results(self) -> list[Array] | None:
        """Once the call has ended, all that it returns or writes to tensors, as the graph's `return` lists them."""
        return self._run.results

    def listing(self) -> str:
        """The graph or the kernels, with the names that `break_on`, `watch` and `debugger[name]` take."""
        return self._run.listing()

    def __repr__(self) -> str:
        where = f"after {self.stop!r}" if self.stop else "at the start" if self.results is None else "at the end"
        return f"Debugger at the {self.level} level, {where}"

    def _condition(self, method: str, what: Selector, line: int | None, when: Condition | None) -> Condition:
        if when is not None and not callable(when):
            raise TypeError(f"{method}: `when` must be a function that takes a Stop, not {type(when).__name__}")
        if line is not None and not isinstance(line, int):
            raise TypeError(f"{method}: `line` must be a line's number, not {line!r}")
        selects = self._selector(method, what)
        return lambda stop: (
            selects(stop)
            and (line is None or any(each.line == line for each in stop.lines))
            and (when is None or when(stop))
        )

    def _selector(self, method: str, what: Selector) -> Condition:
        if what is None or isinstance(what, UOp):
            return lambda stop: what in (None, stop.node)
        if isinstance(what, UPat):
            return lambda stop: what.match(stop.node) is not None
        if not isinstance(what, str | Ops):
            raise TypeError(f"{method}: expected an operation, a name, a UOp or a UPat, got {type(what).__name__}")
        word = what.name.lower() if isinstance(what, Ops) else what.lower()
        known = {op.name.lower() for op in _OPERATIONS[self.level]}
        if isinstance(self._run, GraphRun):  # the listing also has the composites in loops' bodies
            known.update(itertools.chain(*re.findall(r"(\w+): [^=]* = (\w+)\(", self.listing().lower())))
        if word not in known and not (isinstance(self._run, PlanRun) and _MEMORY_NAME.fullmatch(word)):
            raise ValueError(f"{method}: the {self.level} level has no operation or value {what!r}; see listing()")
        return lambda stop: word in (stop.name, stop.operation.lower(), stop.node.op.name.lower())


def debug(
    function: Callable[..., Any],
    /,
    *args: Any,
    level: Literal["graph", "schedule", "tile"] = "graph",
    target: str | None = None,
    **kwargs: Any,
) -> Debugger:
    """A debugger that is paused before the first operation of `function(*args, **kwargs)`. No tensor changes.

    At the "graph" level it runs the function as traced. At "schedule" and "tile" it runs the kernels that were made
    for `target`, which is as for `inspect_ir` and needs no such hardware.
    """
    if level not in _OPERATIONS:
        raise ValueError(f"debug: unknown level {level!r}; the levels are {', '.join(_OPERATIONS)}")
    require_function("debug", function)
    if level == "graph":
        return Debugger(GraphRun(function, args, kwargs), level)
    return Debugger(PlanRun(Lowering(function, args, kwargs, target), level == "tile"), level)
