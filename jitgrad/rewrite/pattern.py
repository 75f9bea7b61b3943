"""Patterns: descriptions of nodes, and the Python function that tests a node against one."""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

from jitgrad.ir.dtypes import DType, Scalar
from jitgrad.ir.opcodes import COMMUTATIVE, Ops
from jitgrad.ir.operators import Operators
from jitgrad.ir.payloads import Composite
from jitgrad.ir.uop import UOp

Attempt: TypeAlias = Callable[[UOp, Any], Any]
"""Given a node and a context: what a callback made of the node, or None."""
DTypes: TypeAlias = DType | Collection[DType] | None
_Choice = TypeVar("_Choice", Ops, DType)


class Captures(dict[str, UOp]):
    """The nodes that a match named. It is true even where the pattern names none."""

    def __bool__(self) -> bool:
        return True


class Where:
    """As a pattern's `arg`, it equals each payload that passes a test."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self.test = test

    def __eq__(self, payload: object) -> bool:
        return self.test(payload)


class UPat(Operators):
    """Matches a node whose fields agree with those given here. A field left as None agrees with anything.

    `op` and `dtype` take one value or several. A tuple `src` matches in order, and a list in any order. `arg` compares
    with `==`, under which `0.0`, `-0.0` and `False` are one value. A name used twice demands the same node. A tuple
    that ends in `...` allows more sources.
    """

    def __init__(
        self,
        op: Ops | Collection[Ops] | None = None,
        dtype: DTypes = None,
        src: tuple[UPat | EllipsisType, ...] | list[UPat] | None = None,
        arg: Any = None,
        name: str | None = None,
    ) -> None:
        self.more_sources = isinstance(src, tuple) and src[-1:] == (...,)
        src = src[:-1] if src and self.more_sources else src
        if src is not None and not (isinstance(src, tuple | list) and all(isinstance(each, UPat) for each in src)):
            raise TypeError(f"UPat: src must be a tuple or a list of patterns, not {src!r}")
        if name is not None and (not str(name).isidentifier() or keyword.iskeyword(name) or name == "ctx"):
            raise ValueError(f"UPat: a name must be an identifier other than 'ctx', not {name!r}")
        self.op = _choices("op", op, Ops)
        self.dtype = _choices("dtype", dtype, DType)
        self.src: tuple[UPat, ...] | list[UPat] | None = src  # type: ignore[assignment]
        self.arg = arg
        self.name = name

    def __repr__(self) -> str:
        given = {field: getattr(self, field) for field in ("op", "dtype", "src", "arg", "name")}
        return f"UPat({', '.join(f'{field}={value!r}' for field, value in given.items() if value is not None)})"

    @staticmethod
    def var(name: str | None = None, dtype: DTypes = None) -> UPat:
        """Any node."""
        return UPat(dtype=dtype, name=name)

    @staticmethod
    def cvar(name: str | None = None, dtype: DTypes = None, arg: Scalar | None = None) -> UPat:
        """A constant."""
        return UPat(Ops.CONST, dtype, arg=arg, name=name)

    @staticmethod
    def composite(kind: str | type[Composite], *sources: UPat) -> UPat:
        """A composite of the kind that a graph prints it as, such as "Gelu". With `sources`, it has just those."""
        if isinstance(kind, str):
            kinds: list[type] = [Composite]
            for each in kinds:
                kinds += each.__subclasses__()
            if kind not in (names := sorted({each.__name__ for each in kinds[1:]})):
                raise ValueError(f"UPat.composite: there is no composite {kind!r}; there are {', '.join(names)}")
        of_kind = Where(lambda payload: type(payload) is kind or type(payload).__name__ == kind)
        return UPat(Ops.COMPOSITE, src=sources or None, arg=of_kind)

    def named(self, name: str) -> UPat:
        """This pattern, capturing its node as `name`."""
        return UPat(self.op, self.dtype, (*(self.src or ()), ...) if self.more_sources else self.src, self.arg, name)

    def apply(self, op: Ops, *operands: UPat | Scalar) -> UPat:
        src = [UPat.cvar(arg=each) if isinstance(each, int | float) else each for each in operands]
        return UPat(op, src=src if op in COMMUTATIVE else tuple(src))

    def match(self, uop: UOp) -> Captures | None:
        """The captures of the first order that matches, or None."""
        captures: Captures | None = self._capture(uop, None)
        return captures

    @cached_property
    def _capture(self) -> Attempt:
        return compile_pattern(self, Captures, self.names(), with_context=False)

    def admits(self, op: Ops, sources: Sequence[Ops] | None = None) -> bool:
        """Whether it could match a node of this operation, whose sources have those."""
        if self.op is not None and op not in self.op:
            return False
        if self.src is None or sources is None:
            return True
        if len(sources) < len(self.src) or (len(sources) > len(self.src) and not self.more_sources):
            return False
        return any(all(map(UPat.admits, order, sources)) for order in _orders(self))

    def names(self) -> list[str]:
        """Each name, as often as it is used."""
        return ([self.name] if self.name else []) + [name for source in self.src or () for name in source.names()]


def _choices(
    field: str, given: _Choice | Collection[_Choice] | None, kind: type[_Choice]
) -> tuple[_Choice, ...] | None:
    if given is None:
        return None
    choices = tuple(given) if isinstance(given, Collection) else (given,)
    if not all(isinstance(choice, kind) for choice in choices):
        raise TypeError(f"UPat: {field} must be one {kind.__name__} value or a tuple of them, not {given!r}")
    return choices


_Placement: TypeAlias = list[tuple[UPat, tuple[int, ...]]]
"""Each part of a pattern, parents first, with the path of source numbers to the node that it must match."""


def _orders(pattern: UPat) -> Iterable[tuple[UPat, ...]]:
    sources = pattern.src or ()
    return dict.fromkeys(itertools.permutations(sources)) if isinstance(sources, list) else (sources,)


def _placements(pattern: UPat, path: tuple[int, ...]) -> Iterator[_Placement]:
    for order in _orders(pattern):
        for parts in itertools.product(*(_placements(source, (*path, place)) for place, source in enumerate(order))):
            yield [(pattern, path), *itertools.chain.from_iterable(parts)]


def _variable(path: tuple[int, ...]) -> str:
    return "_".join(["node", *map(str, path)])


def _tests(placement: _Placement, constant: Callable[[Any], str]) -> tuple[list[str], dict[str, str]]:
    """Python conditions that all hold where the placement matches, and the variable that then holds each capture."""
    tests: list[str] = []
    captures: dict[str, str] = {}
    for pattern, path in placement:
        node = _variable(path)
        if path:
            tests.append(f"({node} := {_variable(path[:-1])}.src[{path[-1]}]) is not None")
        for field, choices in (("op", pattern.op), ("dtype", pattern.dtype)):
            if choices is not None:
                test = f"is {constant(choices[0])}" if len(choices) == 1 else f"in {constant(frozenset(choices))}"
                tests.append(f"{node}.{field} {test}")
        if pattern.arg is not None:
            tests.append(f"{node}.arg == {constant(pattern.arg)}")
        if pattern.src is not None:
            tests.append(f"len({node}.src) {'>=' if pattern.more_sources else '=='} {len(pattern.src)}")
        if pattern.name is not None and captures.setdefault(pattern.name, node) != node:
            tests.append(f"{node} is {captures[pattern.name]}")
    return tests, captures


def compile_pattern(pattern: UPat, callback: Callable[..., Any], names: Collection[str], with_context: bool) -> Attempt:
    """A function that passes the captures in `names` to `callback`, for each order that matches, until it answers.

    Each order becomes one flat condition, so a node that fails costs a few comparisons and no allocation.
    """
    namespace: dict[str, Any] = {"callback": callback}

    def constant(value: Any) -> str:
        namespace[name := f"constant{len(namespace)}"] = value
        return name

    lines = ["def attempt(node, ctx):"]
    for placement in _placements(pattern, ()):
        tests, captures = _tests(placement, constant)
        arguments = ["ctx"] * with_context + [f"{name}={node}" for name, node in captures.items() if name in names]
        tests.append(f"(result := callback({', '.join(arguments)})) is not None")
        lines.append(f"    if {' and '.join(tests)}: return result")
    exec(compile("\n".join(lines), "<pattern>", "exec"), namespace)
    attempt: Attempt = namespace["attempt"]
    return attempt
