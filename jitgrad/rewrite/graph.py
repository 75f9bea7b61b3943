"""Rewriting a whole graph: given a root and a matcher, the graph in which no rule changes any node."""

from __future__ import annotations

import gc
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, TypeVarTuple

from jitgrad.errors import CompilerError
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.matcher import PatternMatcher, Rule
from jitgrad.rewrite.observing import current_observers

# Rules that grow a graph without end never repeat a node, so only the depth of unfinished rewrites shows them. A rule
# that sinks through a graph adds a few levels for each node; the rest is about a second's work.
_DEPTH_FOR_EACH_NODE = 8
_SPARE_DEPTH = 100_000
_REPLACED = object()
Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


def graph_rewrite(uop: UOp, matcher: PatternMatcher, ctx: Any = None, bottom_up: bool = False) -> UOp:
    """Rewrite to a fixed point, showing each distinct node to the matcher at most once.

    By default a node's sources are rewritten first, from left to right. With `bottom_up` the node comes first and sees
    its original sources. A rule that returns the node itself leaves it as it is.
    """
    return without_collector(_rewrite, uop, matcher, ctx, bottom_up)


def without_collector(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call a function that builds many nodes, with Python's cycle collector paused.

    Few nodes form cycles, and the collector would go over a large graph several times, which takes as long as the work.
    """
    if not gc.isenabled():
        return function(*arguments)
    try:
        _pauses.append(None)
        gc.disable()
        return function(*arguments)
    finally:
        _resume_collector()


def _resume_collector() -> None:
    if _pauses:
        gc.enable()
        del _pauses[:1]


_pauses: list[None] = []
os.register_at_fork(after_in_child=_resume_collector)  # the thread that paused it may not be there to resume it


def _rewrite(uop: UOp, matcher: PatternMatcher, ctx: Any, bottom_up: bool) -> UOp:
    finished: dict[UOp, UOp] = {}
    unfinished: dict[UOp, Rule | None] = {}  # the way down from the root, with the rule that replaced each node
    candidates, new_node, fired = matcher.candidates, UOp.__new__, _Firing(uop, unfinished).fired
    # A node is yet to be entered. Under None lies one that waits for its sources, and under _REPLACED one that waits
    # for the node that replaces it. This loop is most of the time that a pass takes, so it calls as little as it can.
    pending: list[Any] = [uop]
    sources: tuple[UOp, ...]
    pop, push = pending.pop, pending.append
    while pending:
        node = pop()
        if node is None:
            node = new = pop()
            if len(old := node.src) == 2:
                sources = left, right = finished[old[0]], finished[old[1]]
                rules = candidates[node.op, left.op, right.op]
            else:
                sources = (*map(finished.__getitem__, old),)
                rules = candidates[(node.op, sources[0].op) if len(old) == 1 else (node.op,)]
            if sources != old:
                new = new_node(UOp, node.op, node.dtype, sources, node.arg)
                if node.origin is not None:
                    new.made_for(node)
                if bottom_up or new in finished or new in unfinished:
                    pending += (node, new, _REPLACED, new)
                    continue
            for rule in () if bottom_up else rules:
                if (result := rule.attempt(new, ctx)) is not None:
                    break
            else:
                result = new
            if result is new:
                finished[node] = finished[new] = new
                del unfinished[node]
            else:
                if new is not node:
                    pending += (node, new, _REPLACED)
                pending += (new, fired(rule, new, result), _REPLACED, result)
        elif node is _REPLACED:
            result = finished[pop()]
            finished[node := pop()] = result
            del unfinished[node]
        elif node not in finished:
            if node in unfinished:
                cycle = itertools.islice(unfinished.values(), list(unfinished).index(node), None)
                raise CompilerError(f"graph_rewrite: these rules cycle at {node.op!r}: {_names(cycle)}")
            unfinished[node] = None
            push(node)
            if bottom_up and (answer := matcher.first_answer(node, ctx)) and answer[1] is not node:
                pending += (fired(answer[0], node, answer[1]), _REPLACED, answer[1])
            else:
                push(None)
                pending += node.src[::-1]
    return finished[uop]


class _Firing:
    """All that follows when a rule gives a new node."""

    def __init__(self, root: UOp, unfinished: dict[UOp, Rule | None]) -> None:
        self.root, self.unfinished, self.depth_limit = root, unfinished, _SPARE_DEPTH
        self.observers = current_observers()

    def fired(self, rule: Rule, node: UOp, result: object) -> UOp:
        if not isinstance(result, UOp):
            raise TypeError(f"graph_rewrite: rule {rule.name} returned {result!r}, which is not a UOp")
        unfinished = self.unfinished
        unfinished[node] = rule
        if len(unfinished) > self.depth_limit == _SPARE_DEPTH:
            self.depth_limit += _DEPTH_FOR_EACH_NODE * len(self.root.toposort())
        if len(unfinished) > self.depth_limit:
            latest = itertools.islice(unfinished.values(), len(unfinished) // 2, None)
            raise CompilerError(f"graph_rewrite: these rules never reach a fixed point: {_names(latest)}")
        inherit_origin(result, node)
        for observer in self.observers:
            observer.rule_fired(rule.name, node, result)
        return result


def inherit_origin(replacement: UOp, original: UOp) -> UOp:
    """`replacement`, after it and the nodes that were made for it have taken the source line of `original`."""
    if original.origin is not None:
        pending = [replacement]
        while pending:
            if (node := pending.pop()).origin is None:
                node.made_for(original)
                pending += [source for source in node.src if source.serial > original.serial]
    return replacement


def _names(rules: Iterable[Rule | None]) -> str:
    return ", ".join(dict.fromkeys(rule.name for rule in rules if rule is not None))
