"""Takes the numbers of a program that depend on run-time sizes. Gives each distinct one a variable, and its value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from jitgrad.ir.affine import evaluate
from jitgrad.ir.payloads import Index
from jitgrad.runtime.program import Variable


class Formulas:
    """A number is an `int` or a `Variable`. Layers repeat their sizes, so a model of any depth has few variables."""

    def __init__(self) -> None:
        self._variables: dict[Index | frozenset[tuple[int, int]], Variable] = {}

    def of(self, index: Index) -> int:
        return index if isinstance(index, int) else self._variable(index)

    def highest(self, sums: Iterable[tuple[int, int]]) -> int:
        """The largest sum of a pair of numbers, none of which is negative."""
        fixed, varying = 0, set()
        for a, b in sums:
            if Variable in (type(a), type(b)):
                varying.add((self._variable(a), self._variable(b)))
            else:
                fixed = max(fixed, a + b)
        if varying and fixed:
            varying.add((self._variable(fixed), self._variable(0)))
        return self._variable(frozenset(varying)) if varying else fixed

    def values(self, sizes: Mapping[str, int]) -> list[int]:
        values: list[int] = []
        for formula in self._variables:
            if isinstance(formula, frozenset):
                values.append(max([values[a] + values[b] for a, b in formula]))
            else:
                values.append(evaluate(formula, sizes))
        return values

    def _variable(self, formula: Index | frozenset[tuple[int, int]]) -> Variable:
        if isinstance(formula, Variable):
            return formula
        return self._variables.setdefault(formula, Variable(len(self._variables)))
