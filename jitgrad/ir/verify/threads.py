"""Takes a tile kernel for a GPU. Gives the places where its threads could wait for ever for one another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jitgrad.ir.opcodes import Ops
from jitgrad.ir.tiles import WARP, Loop, TileKernel
from jitgrad.ir.uop import UOp


def meeting_faults(kernel: TileKernel, nodes: Sequence[UOp]) -> Iterator[str]:
    """A barrier needs all of the block's threads, and a shuffle all of a warp's."""
    if not any(node.op is Ops.THREAD for node in nodes):
        return
    if any(node.op is Ops.THREAD and node.arg != kernel.threads for node in nodes):
        yield f"a THREAD counts other than the block's {kernel.threads} threads"
    if kernel.threads % WARP and any(node.op is Ops.SHUFFLE for node in nodes):
        yield "a SHUFFLE needs whole warps"
    spans = _agreement(nodes, kernel.threads)
    for loop in (Loop.of(node) for node in nodes if node.op is Ops.LOOP):
        if (span := min(spans[loop.start], spans[loop.stop])) < kernel.threads:
            inside = {node.op for node in _inside(loop)}
            if Ops.BARRIER in inside:
                yield "a BARRIER is in a loop that the threads of a block may leave at different times"
            if Ops.INSTRUCTION in inside:
                yield "an INSTRUCTION is in a loop that the threads of a block may leave at different times"
            if Ops.SHUFFLE in inside and span < WARP:
                yield "a SHUFFLE is in a loop that the threads of a warp may leave at different times"


def _inside(loop: Loop) -> list[UOp]:
    """The loop's own statements, and the values that vary with it."""
    varying, found = {loop.counter, *loop.carried}, [loop.body]
    for statement in found:
        found += statement.src if statement.op is Ops.BLOCK else statement.src[-1:] if statement.op is Ops.LOOP else ()
    for node in loop.node().toposort():
        if not varying.isdisjoint(node.src):
            varying.add(node)
    return [*found, *varying]


def _agreement(nodes: Sequence[UOp], threads: int) -> dict[UOp, int]:
    """How many neighbouring threads surely have the same value of each node: all of them, a warp's, or one."""
    sources = {node: node.src[:1] if node.op is Ops.AFTER else node.src for node in nodes}
    for node in nodes:
        if node.op is Ops.LOOP:
            loop = Loop.of(node)
            sources[loop.counter] = (loop.start,)
            sources.update(zip(loop.carried, zip(loop.initial, loop.following, strict=True), strict=True))
        elif node.op is Ops.RESULT:
            loop = Loop.of(node.src[0])
            sources[node] = (loop.carried[node.arg], loop.start, loop.stop)
    spans = {node: 1 if node.op is Ops.THREAD else threads for node in nodes}
    before = None
    while before != spans:  # once more for each step from a carried value to the next
        before = spans.copy()
        for node in nodes:
            spans[node] = WARP if _numbers_warps(node) else min(spans[each] for each in (node, *sources[node]))
    return spans


def _numbers_warps(node: UOp) -> bool:
    if node.op is not Ops.IDIV or node.src[0].op is not Ops.THREAD or node.src[1].op is not Ops.CONST:
        return False
    return bool(node.src[1].arg % WARP == 0)
