"""Rules, each a pattern with a callback, and ordered tables of them that are applied to one node."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from jitgrad.ir.opcodes import Ops
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.pattern import Attempt, UPat, compile_pattern

Callback: TypeAlias = Callable[..., Any]


class Rule:
    """A pattern, a callback whose parameters fit its captures, and a name for traces and errors."""

    __slots__ = ("_names", "_with_context", "attempt", "callback", "name", "pattern")

    def __init__(self, pattern: UPat, callback: Callback, name: str | None = None) -> None:
        if not isinstance(pattern, UPat) or not callable(callback):
            raise TypeError(f"a rule is a UPat and a callback, not {pattern!r} and {callback!r}")
        self.pattern = pattern
        self.callback = callback
        self.name = name or _name_of(callback)
        parameters = list(inspect.signature(callback).parameters.values())
        self._with_context = bool(parameters) and parameters[0].name == "ctx"
        self._names = self._passed_names(parameters[self._with_context :])
        self.attempt: Attempt = self._first_attempt

    def __repr__(self) -> str:
        return f"Rule({self.name!r})"

    def _passed_names(self, parameters: list[inspect.Parameter]) -> set[str]:
        """The captures that the callback takes. It may leave out a name that ties two places of the pattern."""
        captured = self.pattern.names()
        taken = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        passed = set(captured) if any(each.kind is each.VAR_KEYWORD for each in parameters) else taken & set(captured)
        for each in parameters:
            required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if required and each.name not in passed:
                reason = "must be its first parameter" if each.name == "ctx" else "the pattern does not pass by name"
                raise TypeError(f"rule {self.name}: the callback takes {each.name!r}, which {reason}")
        for name in captured:
            if name not in passed and captured.count(name) == 1:
                raise TypeError(f"rule {self.name}: the pattern captures {name!r}, which the callback does not take")
        return passed

    def _first_attempt(self, node: UOp, ctx: Any) -> Any:
        """Compiling waits for the first use, so that a table costs little to import."""
        self.attempt = compile_pattern(self.pattern, self.callback, self._names, self._with_context)
        return self.attempt(node, ctx)


def _name_of(callback: Callback) -> str:
    function = getattr(callback, "func", callback)  # a partial goes by the function that it wraps
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        return f"<lambda> at {os.path.basename(function.__code__.co_filename)}:{function.__code__.co_firstlineno}"
    return name


class _Candidates(dict[tuple[Ops, ...], list[Rule]]):
    """The rules that could match a node, by its operation and, if it has one or two sources, by theirs too.

    Most nodes have none, and a rule that no node has is never compiled.
    """

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules

    def __missing__(self, key: tuple[Ops, ...]) -> list[Rule]:
        rules = self[key[:1]] if key[1:] else self.rules
        found = self[key] = [rule for rule in rules if rule.pattern.admits(key[0], key[1:] or None)]
        return found


class PatternMatcher:
    """Rules in order, each given as `(pattern, callback)` or `(pattern, callback, name)`."""

    def __init__(self, rules: Iterable[Rule | tuple[UPat, Callback] | tuple[UPat, Callback, str]]) -> None:
        self.rules = tuple(rule if isinstance(rule, Rule) else Rule(*rule) for rule in rules)
        self.candidates = _Candidates(self.rules)

    def __add__(self, other: PatternMatcher) -> PatternMatcher:
        return PatternMatcher(self.rules + other.rules) if isinstance(other, PatternMatcher) else NotImplemented

    def first_answer(self, uop: UOp, ctx: Any = None) -> tuple[Rule, Any] | None:
        """The first rule whose callback gives something other than None, and what it gave."""
        for rule in self.candidates[(uop.op, *[each.op for each in uop.src]) if len(uop.src) < 3 else (uop.op,)]:
            if (result := rule.attempt(uop, ctx)) is not None:
                return rule, result
        return None

    def rewrite(self, uop: UOp, ctx: Any = None) -> Any:
        """The first result that is not None, of any type. Only `uop` itself is tried, and only once."""
        answer = self.first_answer(uop, ctx)
        return None if answer is None else answer[1]
