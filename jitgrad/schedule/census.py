"""How much a kernel computes and moves, at the likely value of any run-time size."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import estimate, points

_FREE = (Ops.CAST, Ops.BITCAST)


def operations(kernel: Kernel) -> int:
    """Floating-point operations. A multiply-add counts two, and a maths function one."""
    total = 0
    for node in kernel.nodes:
        if node.dtype.is_float and node.op in (Ops.FOLD, Ops.SCAN):
            total += points(node.ranges.union(node.src[1:]))
        elif node.dtype.is_float and node.op in ELEMENTWISE and node.op not in _FREE:
            total += points(node.ranges) * (2 if node.op is Ops.FMA else 1)
    return total


def bytes_moved(kernel: Kernel, buffers: frozenset[UOp]) -> int:
    """Each element of these buffers that is read counts once, and each that is written."""
    total = 0
    for accesses in (kernel.loads, kernel.body.src):
        for memory in {access.src[0] for access in accesses} & buffers:
            visits = sum(points(access.src[1].ranges) for access in accesses if access.src[0] is memory)
            total += min(visits, estimate(memory.arg.size)) * memory.dtype.itemsize
    return total
