"""Given a graph, the one in which each product whose only reader is a sum or a difference is fused into it."""

from __future__ import annotations

from collections import Counter

from jitgrad.ir import dtypes
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.uop import UOp


def fuse_multiply_add(sink: UOp) -> UOp:
    """A product with two readers stays whole, or they would see different values. So do 16-bit products.

    So does one in `exp(a * b - peak)`: the peak may be that very product, rounded, and must cancel it exactly.
    """
    order = sink.toposort()
    readers = Counter(source for node in order for source in node.src)
    shifted = {node.src[0] for node in order if node.op is Ops.EXP and node.src[0].op is Ops.SUB}
    rebuilt: dict[UOp, UOp] = {}
    for node in order:
        rebuilt[node] = new = node.replace(src=[rebuilt[source] for source in node.src])
        if node.op in (Ops.ADD, Ops.SUB) and node.dtype in (dtypes.float32, dtypes.float64) and node not in shifted:
            for side, source in enumerate(node.src):
                if source.op is Ops.MUL and readers[source] == 1 and source.shape == node.shape:
                    rebuilt[node] = _fused(new, side).made_for(node)
                    break
    return rebuilt[sink]


def _fused(node: UOp, side: int) -> UOp:
    (a, b), addend = node.src[side].src, node.src[1 - side]
    if node.op is Ops.ADD:
        return a.fma(b, addend)
    if side == 0:
        return a.fma(b, _negated(addend))
    return a.fma(_negated(b), addend) if b.op is Ops.CONST else _negated(a).fma(b, addend)


def _negated(value: UOp) -> UOp:
    return UOp.const(value.dtype, -value.arg) if value.op is Ops.CONST else (-value).made_for(value)
