"""Takes a call. Gives the operation or the input that its NaNs come from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import ref

import numpy as np

from jitgrad.explore.stepping import GraphRun, Stop, has_nan
from jitgrad.ir import Ops
from jitgrad.ir.interpreter.numbers import Array
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.uop import GradientOrigin
from jitgrad.ops.arguments import require_function


@dataclass(frozen=True, eq=False, repr=False)
class NanSource:
    """Where a NaN began. Its `repr` says so in words."""

    stop: Stop
    """The operation with its line, operands and value. For an input, just its name and value."""
    index: tuple[int, ...]
    """The place of the first NaN in the value."""
    reaches_results: bool = True
    """False if all that the call returns and writes is free of NaN, as when a `where` leaves it out."""

    @property
    def input(self) -> str | None:
        """The name of the input that the NaN came in with, if no operation made it."""
        return self.stop.name if self.stop.node.op is Ops.PARAM else None

    @property
    def in_gradient(self) -> bool:
        """Whether the operation is part of the gradient of its line."""
        return any(isinstance(line, GradientOrigin) for line in self.stop.lines)

    def __repr__(self) -> str:
        stop = self.stop
        count = f"{np.isnan(stop.value).sum()} of {stop.value.size} elements"
        count += f", first at {list(self.index)}" * bool(self.index)
        if self.input is not None:
            text = f"NaN came in with the input {self.input}: {count}"
        else:
            there = (str(np.broadcast_to(each, stop.value.shape)[self.index]) for each in stop.operands.values())
            cause = f", from {stop.operation}({', '.join(there)})" if stop.node.op in ELEMENTWISE else ""
            text = f"NaN was made by {stop.operation}: {count}{cause}\n{stop!r}"
        return text + "\nNo NaN reaches a result." * (not self.reaches_results)


def find_nan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NanSource | None:
    """The first operation of `function(*args, **kwargs)` to make a NaN that reaches a result or a written tensor.

    That may also be an input. If no NaN gets so far it is the first of any, and None if there is none. The call runs
    in the interpreter, and no tensor changes.
    """
    require_function("find_nan", function)
    run, lineage = GraphRun(function, args, kwargs), _Lineage()
    for node, each in run.inputs.items():
        lineage.note(Stop(node, each.name, {}, run.values[node], ()))
    with np.errstate(all="ignore"):
        for stop in run.stops():
            lineage.note(stop)
    if reaching := [known for root in run.roots if (known := lineage.of(run.values[root]))]:
        return min(reaching, key=_age)[1]
    return lineage.first and replace(lineage.first, reaches_results=False)


def _age(known: tuple[int, NanSource]) -> int:
    return known[0]


class _Lineage:
    """The earliest source of each array's NaNs. Arrays keep their identity into and out of loops, as nodes do not."""

    def __init__(self) -> None:
        self.first: NanSource | None = None
        self._sources: dict[int, tuple[ref[Array], tuple[int, NanSource]]] = {}
        self._count = 0

    def of(self, array: Any) -> tuple[int, NanSource] | None:
        entry = self._sources.get(id(array))
        return entry[1] if entry else None

    def note(self, stop: Stop) -> None:
        for value in stop.value if stop.node.op is Ops.KERNEL else [stop.value]:
            if has_nan(value) and not self.of(value):
                self._add(replace(stop, value=value))

    def _add(self, stop: Stop) -> None:
        if inherited := [known for operand in _carriers(stop) if (known := self.of(operand))]:
            known = min(inherited, key=_age)
        else:
            self._count += 1
            index = np.unravel_index(np.argmax(np.isnan(stop.value)), stop.value.shape)
            known = self._count, NanSource(stop, tuple(map(int, index)))
            self.first = self.first or known[1]
        key = id(stop.value)
        self._sources[key] = ref(stop.value, lambda _: self._sources.pop(key)), known


def _carriers(stop: Stop) -> list[Array]:
    """The operands whose NaNs may be the value's."""
    operands = list(stop.operands.values())
    if stop.node.op is not Ops.WHERE:
        return operands
    condition, *sides = operands
    return [
        side for side, chosen in zip(sides, (condition, ~condition), strict=True) if (np.isnan(side) & chosen).any()
    ]
