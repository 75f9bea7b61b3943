"""Products of matrices of small integers, two terms at a time: vector units multiply and add pairs of 16-bit values."""

from __future__ import annotations

from dataclasses import dataclass

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import ceil_div, upper
from jitgrad.ir.payloads import Index, Span
from jitgrad.ops import nodes
from jitgrad.ops.contraction import Contraction

MIN_EXTENT = 8
"""With fewer rows or columns, the operands' bytes set the pace. With fewer terms, there is too little to save."""


@dataclass(frozen=True)
class PairedContraction(Contraction):
    """Each element of the operands holds two values."""

    product = Ops.PAIR_DOT


def in_pairs(node: UOp) -> UOp | None:
    """A Contraction of int32 values that fit 16 bits, with half as many terms, if that pays."""
    plan: Contraction = node.arg
    if node.dtype is not dtypes.int32 or any(x.vmin < -(2**15) or x.vmax >= 2**15 for x in node.src):
        return None
    sides = list(zip(node.src, (plan.left, plan.right), strict=True))
    long = [{label for label, n in zip(labels, x.shape, strict=True) if _is_long(n)} for x, labels in sides]
    summed = {label for x, labels in sides for label, n in zip(labels, x.shape, strict=True) if n != 1} - {*plan.result}
    if len(summed) != 1 or not summed <= long[0] & long[1] or not long[0] - long[1] or not long[1] - long[0]:
        return None  # the windows of a convolution have several, and would be copied out
    paired, (terms,) = PairedContraction(plan.shape, plan.left, plan.right, plan.result), summed
    return nodes.composite(paired, *(_paired(x, labels.index(terms)) for x, labels in sides))


def _is_long(extent: Index) -> bool:
    return upper(extent) >= MIN_EXTENT


def _paired(x: UOp, axis: int) -> UOp:
    """The first half of an axis in the low bits, and the second in the high."""
    half = ceil_div(x.shape[axis], 2)
    even = nodes.pad(x, {axis: Span(0, 1, 2 * half)})
    return (nodes.narrow(even, axis, 0, half) & 0xFFFF) | (nodes.narrow(even, axis, half, half) << 16)
