"""Takes functions of fixed sizes. Once several differ in nothing but numbers, gives them all one size-generic code.

The numbers of a function are its extents and constants. The generic function has a run-time size for each that was
seen to vary freely, and a formula for each that followed others. It serves only a function whose every number it gives.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import length_hint
from typing import Any, NamedTuple

from jitgrad.engine.compiled import Compiled, compile_function
from jitgrad.engine.devices import CPU
from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import evaluate, index_of, node_of, size
from jitgrad.ir.payloads import Function, Index
from jitgrad.ir.resizing import bits_of, carrier, from_bits, with_extents
from jitgrad.ir.shapes import element_count
from jitgrad.ir.uop import sink
from jitgrad.ir.verify import verify_graph
from jitgrad.ops.collective_order import communicates
from jitgrad.rewrite import graph_rewrite
from jitgrad.rewrite.composites import lower_composites
from jitgrad.schedule.plan import Updates
from jitgrad.settings import Options

_EVIDENCE = 3  # different sizes; two fit any straight line
_MOST_SAMPLES = 12  # each one beyond the evidence costs a compile
_FAMILIES, _MEMBERS = 256, 1024
# Code for fixed sizes is a little faster. That repays its compile after about a second's work, counted in elements.
_WORK_THAT_REPAYS, _WORK_OF_A_CALL = 1 << 32, 1 << 17


class Code(NamedTuple):
    compiled: Compiled
    sizes: Mapping[str, int] = {}
    """To bind it with, besides the function's own."""
    allowance: Iterator[bool] | None = None
    """For generic code, an item for each call. When they run out, asking again gives code for these very sizes."""


class _Numbers(NamedTuple):
    extents: tuple[int, ...]
    constants: tuple[int, ...]
    """As the bits of an int64 or a float64."""


def _may_vary(extent: Index) -> bool:
    """An extent of 1 broadcasts, and so belongs to the form."""
    return isinstance(extent, int) and extent > 1


def _is_number(node: UOp) -> bool:
    return node.op is Ops.CONST and node.dtype is not dtypes.bool


def _taken_apart(function: Function) -> tuple[object, _Numbers]:
    """The form of a function, and its numbers."""
    lines: list[object] = []
    extents: list[Any] = []
    constants: list[int] = []

    def change(extent: Index) -> Index | None:
        extents.extend([extent] * _may_vary(extent))
        return None if _may_vary(extent) else extent

    def make(node: UOp, sources: Sequence[int], arg: Any) -> int:
        if _is_number(node):
            constants.append(bits_of(node))
        lines.append((node.op, node.dtype, tuple(sources), None if _is_number(node) else arg))
        return len(lines)

    ends = with_extents(function, change, make)
    return (ends, tuple(lines)), _Numbers(tuple(extents), tuple(constants))


def _line_through(bases: Sequence[int], values: Sequence[int]) -> tuple[int, int] | None:
    """The whole, positive slope and the offset that take the bases to the values."""
    low, high = bases.index(min(bases)), bases.index(max(bases))
    slope = (values[high] - values[low]) // max(bases[high] - bases[low], 1)
    offsets = {value - slope * base for base, value in zip(bases, values, strict=True)}
    return (slope, offsets.pop()) if slope > 0 and len(offsets) == 1 else None


class _Generic:
    def __init__(self, function: Function, samples: Sequence[_Numbers]) -> None:
        """`function` is any of the samples."""
        self.places: dict[str, int] = {}
        """Where each size is read, among the extents and then the constants."""
        columns = list(zip(*(each.extents + each.constants for each in samples), strict=True))
        count = len(samples[0].extents)
        free: dict[tuple[int, ...], Index] = {}
        known: dict[tuple[int, ...], Index] = {}
        for place, column in sorted(enumerate(columns[:count]), key=lambda each: sum(each[1])):
            if column not in known:
                if (formula := self._following(column, free)) is None:
                    formula = free[column] = size(self._name(place), 2)
                known[column] = formula
        self.formulas = [known[column] for column in columns[:count]]
        for place, column in enumerate(columns[count:], count):
            self.formulas.append(column[0] if len(set(column)) == 1 else index_of(carrier(self._name(place))))
        self.function = self._built(function, iter(self.formulas[:count]), iter(self.formulas[count:]))
        lowered = graph_rewrite(sink(self.function.results), lower_composites)
        verify_graph(lowered.src)
        self.work: Index = sum((element_count(node.shape) for node in lowered.toposort()), _WORK_OF_A_CALL)

    def _name(self, place: int) -> str:
        name = f"%number{len(self.places)}"
        self.places[name] = place
        return name

    @staticmethod
    def _following(column: tuple[int, ...], free: dict[tuple[int, ...], Index]) -> Index | None:
        if len(set(column)) == 1:
            return column[0]
        bases = list(free.items())
        for (a, first), (b, second) in itertools.combinations_with_replacement(free.items(), 2):
            bases += (tuple(map(int.__mul__, a, b)), first * second), (tuple(map(int.__add__, a, b)), first + second)
        lines = ((line, base) for values, base in bases if (line := _line_through(values, column)))
        return next((base * slope + offset for (slope, offset), base in lines), None)

    @staticmethod
    def _built(function: Function, extents: Iterator[Index], constants: Iterator[Index]) -> Function:
        def make(node: UOp, sources: Sequence[UOp], arg: Any) -> UOp:
            if _is_number(node) and not isinstance(bits := next(constants), int):
                return from_bits(node_of(bits), node.dtype)
            return node.replace(src=sources, arg=arg)

        return with_extents(function, lambda extent: next(extents) if _may_vary(extent) else extent, make)

    def sizes_for(self, numbers: _Numbers) -> dict[str, int] | None:
        values = numbers.extents + numbers.constants
        sizes = {name: values[place] for name, place in self.places.items()}
        return sizes if tuple(evaluate(formula, sizes) for formula in self.formulas) == values else None


class _Family:
    """The functions of one form."""

    def __init__(self, form: object, *settings: Any) -> None:
        self.settings = settings
        self.samples: list[_Numbers] = []
        self.generic: tuple[_Generic, Compiled] | None = None
        self.allowances: dict[_Numbers, Iterator[bool]] = {}

    def code(self, function: Function, numbers: _Numbers) -> Code | None:
        generic = self.generic
        if (generic is None or generic[0].sizes_for(numbers) is None) and not (
            generic := self._learn(function, numbers)
        ):
            return None
        if (sizes := generic[0].sizes_for(numbers)) is None:
            return None
        if len(self.allowances) >= _MEMBERS:
            self.allowances.clear()
        calls = _WORK_THAT_REPAYS // evaluate(generic[0].work, sizes)
        allowance = self.allowances.setdefault(numbers, itertools.repeat(True, calls))
        return Code(generic[1], sizes, allowance) if length_hint(allowance) else None

    def _learn(self, function: Function, numbers: _Numbers) -> tuple[_Generic, Compiled] | None:
        seen = {each.extents for each in self.samples}
        if len(self.samples) >= _MOST_SAMPLES or (numbers.extents in seen and self.generic is None):
            return None
        samples = self.samples = [*self.samples, numbers]
        # Buckets follow from fixed sizes, and must not depend on what else this rank has compiled.
        if len(samples) >= _EVIDENCE and not any(map(communicates, sink(function.results).toposort())):
            # Some operations need their sizes to be known, and some extents follow others in ways that are not tried.
            with suppress(ValueError, TypeError, CompilerError):
                generic = _Generic(function, samples)
                self.generic = generic, compile_function(generic.function, *self.settings)
                return self.generic
        return None


class Families:
    def __init__(self) -> None:
        self._family = lru_cache(maxsize=_FAMILIES)(_Family)

    def compile(
        self, function: Function, options: Options, updates: Updates, constants: frozenset[int], device: str
    ) -> Code:
        """Like `compile_function`. A search, a user's passes and a GPU's fastest kernels need the very sizes."""
        settings = options, updates, constants, device
        fixed = all(isinstance(extent, int) for param in function.params for extent in param.shape)
        if fixed and device == CPU.name and not (options.beam or options.grid or options.passes):
            form, numbers = _taken_apart(function)
            if code := self._family(form, *settings).code(function, numbers):
                return code
        return Code(compile_function(function, *settings))
