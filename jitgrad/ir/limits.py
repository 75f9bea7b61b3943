"""What a tile kernel asks of its target, in instructions, threads, registers and memory, and whether that is there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jitgrad.ir import dtypes
from jitgrad.ir.affine import upper
from jitgrad.ir.instructions import Fence
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.shapes import element_count
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import WARP, Loop, TileKernel
from jitgrad.ir.uop import UOp

MAX_REGISTERS = 255
"""The most 32-bit registers that one thread can have."""
LOOKUP_FEATURES = {16: "avx512f", 4: "avx2"}
"""The sizes of table that one quick instruction reads, largest first. AVX2's permute of 8 lanes is slow on Zen 3."""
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


def _has_instruction(node: UOp, target: Target) -> bool:
    """LLVM ends the process over an instruction that its target lacks."""
    has_avx512, is_single = "avx512f" in target.features, node.dtype is dtypes.float32
    if node.op in (Ops.SHUFFLE, Ops.BARRIER, Ops.INSTRUCTION):
        return target.is_gpu or isinstance(node.arg, Fence)
    if node.op in (Ops.SCALE, Ops.EXPONENT, Ops.MANTISSA):
        return has_avx512
    if node.op in (Ops.RSQRT_ESTIMATE, Ops.EXP2_ESTIMATE):
        return is_single and (target.is_gpu or (has_avx512 and node.op is Ops.RSQRT_ESTIMATE))
    return node.op is not Ops.LOOKUP or (is_single and LOOKUP_FEATURES.get(len(node.arg)) in target.features)


def limit_faults(kernel: TileKernel, nodes: Sequence[UOp], target: Target) -> Iterator[str]:
    for node in nodes:
        if not _has_instruction(node, target):
            yield f"{target.name} has no instruction for this {node.op.name}"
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
