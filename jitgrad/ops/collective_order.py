"""Takes a graph with collectives. Gives one in which they share buckets, and run in one order on every rank."""

from __future__ import annotations

from dataclasses import fields

from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Call, Function
from jitgrad.ir.uop import toposort
from jitgrad.ops import nodes
from jitgrad.ops.collectives import Collective, collective
from jitgrad.ops.control import call
from jitgrad.rewrite import PatternMatcher, UPat, graph_rewrite

TURN = "turn"
"""Tags the STORED that has the turn wait for the collectives in a gradient."""
_MAY_COMMUNICATE = frozenset({Ops.COLLECTIVE, Ops.COMPOSITE, Ops.WHILE})


def merge_reductions(graph: UOp) -> UOp:
    """Make one call of those that reduce the gradients of one backward pass in turn, so that they share buckets.

    None of them can read another's result. That holds on every rank, as it would not for other calls.
    """
    runs: dict[UOp, list[UOp]] = {}
    """By the turn that the last of each gives."""
    for node in graph.toposort():
        if node.op is Ops.COMPOSITE and isinstance(node.arg, Collective) and node.arg.request.backward:
            continues = node.src[0] in runs and runs[node.src[0]][0].arg.request == node.arg.request
            run = runs[sign_of_end(node)] = runs.pop(node.src[0]) if continues else []
            run.append(node)
    merged: dict[UOp, UOp] = {}
    for run in (run for run in runs.values() if len(run) > 1):
        turn, *values = collective(run[0].arg.request, run[0].src[0], [x for each in run for x in each.src[1:]])
        calls = [call(each.arg, each.src) for each in run]
        merged |= dict.fromkeys((results[0] for results in calls), turn)
        merged |= zip((result for results in calls for result in results[1:]), values, strict=True)
    return graph_rewrite(graph, _replace_results, merged, bottom_up=True) if merged else graph


_replace_results = PatternMatcher([(UPat(Ops.RESULT, name="node"), lambda ctx, node: ctx.get(node), "merge_reduction")])


def communicates(node: UOp) -> bool:
    """Whether the node is a collective, or calls a function that holds one."""
    pending = [node]
    for each in filter(lambda each: each.op in _MAY_COMMUNICATE, pending):
        if each.op is Ops.COLLECTIVE or isinstance(each.arg, Collective):
            return True
        if each.op is Ops.WHILE or isinstance(each.arg, Call):
            parts = (getattr(each.arg, field.name) for field in fields(each.arg))
            pending += toposort(result for part in parts if isinstance(part, Function) for result in part.results)
    return False


def sign_of_end(node: UOp) -> UOp:
    """A value that is there only once a node that communicates has run."""
    if node.op is Ops.COLLECTIVE:
        return node
    function = node.arg.body if node.op is Ops.WHILE else node.arg.function
    return UOp(Ops.RESULT, function.results[0].dtype, (node,), 0)


def order_collectives(graph: UOp) -> UOp:
    """Make each transfer, and each loop that holds one, wait for the one before.

    The turn has ordered the user's calls. Those in a gradient get their order here, before any rewrite that could
    differ among ranks, and from the turns that wait for them, not from the results that this rank happens to want.
    """
    order = graph.toposort()
    if not (talking := set(filter(communicates, order))):
        return graph
    turns = [node for node in order if node.op is Ops.STORED and node.arg == TURN]
    rebuilt: dict[UOp, UOp] = {}
    last: list[UOp] = []
    for node in toposort([*turns, graph]):
        sources = [rebuilt[source] for source in node.src]
        if node.op is Ops.COLLECTIVE and sources[:1] != last:
            sources = last + sources
        elif node.op is Ops.WHILE and node in talking and last:
            smallest = min(range(len(sources)), key=lambda number: len(sources[number].shape))
            sources[smallest] = nodes.stored(sources[smallest], after=last)
        rebuilt[node] = node.replace(src=sources)
        last = [sign_of_end(rebuilt[node])] if node in talking else last
    return rebuilt[graph]
