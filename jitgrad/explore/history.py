"""Watches a function being compiled. Gives each pass with the rules that fired in it, and what each changed."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitgrad.ir import Ops, UOp
from jitgrad.rewrite import Observer, PassRun

_MOST_CHANGED = 500  # nodes shown on a side; Winograd's convolution, the largest rewrite, has under half as many
_MOST_SHARED = 16  # shared nodes that are looked under, for what one side reads directly and the other through them
_BEFORE, _AFTER, _BOTH = 1, 2, 3


class Firing(NamedTuple):
    rule: str
    before: UOp
    after: UOp


@dataclass(frozen=True)
class Stage:
    """A pass, with the rules of the passes inside it too."""

    run: PassRun
    firings: list[Firing]


class History(Observer):
    """A search plans a function many times over, and then only the last of those is kept."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._firings: list[Firing] = []
        self._depth = 0

    def pass_started(self, name: str, level: str, before: Any) -> None:
        if not self._depth:
            self._firings = []
            if level == "graph" and self.stages and self.stages[-1].run.level != "graph":
                self.stages = []
        self._depth += 1

    def pass_finished(self, run: PassRun) -> None:
        self._depth -= 1
        if not self._depth:
            self.stages.append(Stage(run, self._firings))

    def rule_fired(self, name: str, before: UOp, after: UOp) -> None:
        if self._depth:
            self._firings.append(Firing(name, before, after))


@dataclass(frozen=True)
class Change:
    """The nodes that a rewrite took away and put in their place, and those below that they read. Sources come first."""

    removed: list[UOp]
    added: list[UOp]
    kept: list[UOp]


def change_of(firing: Firing) -> Change:
    """Both sides are walked from the newest node down, until they meet. So the rest of the graph costs nothing."""
    sides = {firing.before: _BEFORE, firing.after: _AFTER}
    newest = sorted((-node.serial, node) for node in sides)
    parts: dict[int, list[UOp]] = {_BEFORE: [], _AFTER: [], _BOTH: []}
    while newest:
        _, node = heapq.heappop(newest)
        side = sides[node] if len(parts[sides[node]]) < _MOST_CHANGED else _BOTH
        parts[side].append(node)
        for source in node.src if side != _BOTH or len(parts[_BOTH]) < _MOST_SHARED else ():
            if source not in sides:
                heapq.heappush(newest, (-source.serial, source))
            sides[source] = sides.get(source, 0) | side
    removed, added, shared = (nodes[::-1] for nodes in parts.values())
    read = {firing.before, firing.after, *(source for node in removed + added for source in node.src)}
    return Change(removed, added, [node for node in shared if node in read])


def changed_nodes(nodes: Sequence[UOp], others: Sequence[UOp]) -> list[UOp]:
    """Those that the other graph has nothing like. Mere identity would mark all that comes after any change."""
    forms = set(map(_local_form, others))
    return [node for node in nodes if _local_form(node) not in forms]


def _local_form(node: UOp) -> Hashable:
    constants = tuple(source if source.op is Ops.CONST else None for source in node.src)
    return node.op, node.dtype, node.shape, node.arg, node.origin, constants
