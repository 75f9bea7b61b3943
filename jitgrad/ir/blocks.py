"""What a tile kernel must respect to run as a GPU's block: the limits on its resources, and where threads may meet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jitgrad.ir.affine import upper
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.shapes import element_count
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import WARP, Loop, TileKernel
from jitgrad.ir.uop import UOp

MAX_REGISTERS = 255
"""Of 32 bits, for one thread."""
_SWIZZLE_BYTES = 1024  # the period of the widest pattern that the copy engine and the tensor cores read


def shared_layout(nodes: Sequence[UOp]) -> tuple[dict[UOp, int], int]:
    """The byte at which each shared memory among `nodes` starts, and the bytes that they take in all."""
    memories = [node for node in nodes if node.op is Ops.MEMORY and node.arg.space == "shared"]
    sizes = {memory: memory.arg.size * memory.dtype.itemsize for memory in memories}
    starts, end = {}, 0
    for memory in sorted(memories, key=lambda memory: sizes[memory] < _SWIZZLE_BYTES):
        alignment = _SWIZZLE_BYTES if sizes[memory] >= _SWIZZLE_BYTES else 16
        starts[memory] = -(-end // alignment) * alignment
        end = starts[memory] + sizes[memory]
    return starts, end


def register_limit(threads: int, target: Target) -> int:
    """The registers that each thread of a block of this size can have. They are given to warps in eights."""
    return min(MAX_REGISTERS, target.registers_per_core // (-(-threads // WARP) * WARP) // 8 * 8)


def limit_faults(kernel: TileKernel, nodes: Sequence[UOp], target: Target) -> Iterator[str]:
    if not 1 <= kernel.threads <= target.max_threads:
        yield f"a block has {kernel.threads} threads, and {target.name} allows 1 to {target.max_threads}"
    absent = "scratch" if target.is_gpu else "shared"
    if any(node.op is Ops.MEMORY and node.arg.space == absent for node in nodes):
        yield f"{target.name} has no {absent} memory"
    if not target.is_gpu:
        return
    if (needed := shared_layout(nodes)[1]) > target.max_scratch_bytes:
        yield f"a block needs {needed:,} bytes of shared memory, and {target.name} has {target.max_scratch_bytes:,}"
    limit = register_limit(kernel.threads, target)
    for loop in (Loop.of(node) for node in nodes if node.op is Ops.LOOP):
        carried = sum(upper(element_count(each.shape)) * each.dtype.itemsize for each in loop.carried) // 4
        if carried > limit:
            yield f"a loop carries {carried} registers, and each of {kernel.threads} threads has {limit}"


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
