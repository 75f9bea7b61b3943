"""Python source under construction. Every object goes in under a made-up name, so no user's text is ever compiled."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

MISS: Any = object()
"""What an entry returns for a call that it was not traced for."""


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS}
        self.variables: dict[int, str] = {}
        """By `id`, the objects of the trace whose counterparts in a call are in variables."""
        self._constants: dict[int, str] = {}
        self._numbers = itertools.count()

    def constant(self, value: object) -> str:
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"K{next(self._numbers)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def name(self, value: object) -> str:
        """The counterpart of an object of the trace, which may be that very object."""
        return self.variables.get(id(value)) or self.constant(value)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append(text)

    @contextmanager
    def diverted(self, lines: list[str] | None = None) -> Iterator[list[str]]:
        """A block whose lines go to another list."""
        usual, self.lines = self.lines, [] if lines is None else lines
        yield self.lines
        self.lines = usual

    @contextmanager
    def missing_on_errors(self) -> Iterator[None]:
        with self.diverted() as lines:
            yield
        if lines:
            self.lines += ["try:", *(f"    {line}" for line in lines), "except Exception: return MISS"]

    def let(self, expression: str) -> str:
        variable = self.fresh()
        self.line(f"{variable} = {expression}")
        return variable

    def miss_if(self, condition: str) -> None:
        self.line(f"if {condition}: return MISS")

    def call(self, function: object, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def compile(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """A line may `continue`, to start again."""
        text = "def entry(args, kwargs):\n while True:\n" + "".join(f"    {line}\n" for line in self.lines)
        exec(compile(text, "<jitgrad entry>", "exec"), self.namespace)
        return self.namespace.pop("entry")  # type: ignore[no-any-return]


def listed(items: Iterable[str]) -> str:
    """The inside of a tuple or list of any length."""
    return "".join(f"{item}, " for item in items)
