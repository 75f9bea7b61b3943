"""Scoping at the tile level: given a kernel's nodes, the variables that each one depends on."""

from __future__ import annotations

from collections.abc import Iterable

from jitgrad.ir.opcodes import Ops
from jitgrad.ir.tiles import Loop
from jitgrad.ir.uop import UOp


def free_variables(nodes: Iterable[UOp]) -> dict[UOp, frozenset[UOp]]:
    """For nodes listed sources first: the VARIABLEs under each that no LOOP under it binds."""
    free: dict[UOp, frozenset[UOp]] = {}

    def under(*sources: UOp) -> frozenset[UOp]:
        return frozenset().union(*(free[source] for source in sources))

    for node in nodes:
        if node.op is Ops.LOOP:
            loop = Loop.of(node)
            inside = under(loop.body, *loop.following) - {loop.counter, *loop.carried}
            free[node] = inside | under(loop.start, loop.stop, *loop.initial)
        else:
            free[node] = frozenset((node,)) if node.op is Ops.VARIABLE else under(*node.src)
    return free
