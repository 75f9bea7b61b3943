"""Rewriting a whole graph: given a root and a matcher, the graph in which no rule changes any node."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from jitgrad.errors import CompilerError
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.matcher import PatternMatcher, Rule
from jitgrad.rewrite.observing import current_observers

# Rules that grow a graph without end never repeat a node, so only the depth of unfinished rewrites shows them. A rule
# that sinks through a graph adds a few levels for each node; the rest is about a second's work.
_DEPTH_FOR_EACH_NODE = 8
_SPARE_DEPTH = 100_000


def graph_rewrite(uop: UOp, matcher: PatternMatcher, ctx: Any = None, bottom_up: bool = False) -> UOp:
    """Rewrite to a fixed point, showing each distinct node to the matcher at most once.

    By default a node's sources are rewritten first, from left to right. With `bottom_up` the node comes first and sees
    its original sources. A rule that returns the node itself leaves it as it is.
    """
    finished: dict[UOp, UOp] = {}
    unfinished: dict[UOp, Rule | None] = {}  # the way down from the root, with the rule that replaced each node
    depth_limit = _SPARE_DEPTH
    observers = current_observers()

    def replacement(node: UOp) -> UOp:
        nonlocal depth_limit
        if (answer := matcher.first_answer(node, ctx)) is None or answer[1] is node:
            return node
        rule, result = answer
        if not isinstance(result, UOp):
            raise TypeError(f"graph_rewrite: rule {rule.name} returned {result!r}, which is not a UOp")
        unfinished[node] = rule
        if len(unfinished) > depth_limit == _SPARE_DEPTH:
            depth_limit += _DEPTH_FOR_EACH_NODE * len(uop.toposort())
        if len(unfinished) > depth_limit:
            latest = itertools.islice(unfinished.values(), len(unfinished) // 2, None)
            raise CompilerError(f"graph_rewrite: these rules never reach a fixed point: {_names(latest)}")
        inherit_origin(result, node)
        for observer in observers:
            observer.rule_fired(rule.name, node, result)
        return result

    # A bare node is yet to be entered. A pair waits for the node's sources (None), or for the node that replaces it.
    pending: list[UOp | tuple[UOp, UOp | None]] = [uop]
    while pending:
        item = pending.pop()
        if isinstance(item, UOp):
            if item in finished:
                continue
            if item in unfinished:
                cycle = itertools.islice(unfinished.values(), list(unfinished).index(item), None)
                raise CompilerError(f"graph_rewrite: these rules cycle at {item.op!r}: {_names(cycle)}")
            unfinished[item] = None
            if bottom_up and (new := replacement(item)) is not item:
                pending += ((item, new), new)
            else:
                pending.append((item, None))
                pending += item.src[::-1]
            continue
        node, successor = item
        if successor is None:
            sources = tuple([finished[source] for source in node.src])
            new = node.replace(src=sources) if sources != node.src else node if bottom_up else replacement(node)
            if new is not node:
                pending += ((node, new), new)
                continue
        finished[node] = node if successor is None else finished[successor]
        del unfinished[node]
    return finished[uop]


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
