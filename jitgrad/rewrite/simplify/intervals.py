"""Rules that the bounds of integers and bools decide. Bounds allow for wrap-around, so these do too."""

from __future__ import annotations

from jitgrad.ir import dtypes
from jitgrad.ir.opcodes import ELEMENTWISE, Ops
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat
from jitgrad.rewrite.simplify.values import chosen, filled

EXACT = (dtypes.bool, *dtypes.INTEGERS)


def single_value(node: UOp) -> UOp | None:
    low, high = node.bounds
    return filled(node, low) if low == high else None


def known_extreme(node: UOp, x: UOp, y: UOp) -> UOp | None:
    wins = x.vmin >= y.vmax if node.op is Ops.MAX else x.vmax <= y.vmin
    return chosen(node, x, y) if wins else None


def small_remainder(node: UOp, x: UOp, y: UOp) -> UOp | None:
    return chosen(node, x, y) if x.vmin >= 0 and x.vmax < y.vmin else None


def known_sign(x: UOp) -> UOp | None:
    return x if x.vmin >= 0 else None


def needless_mask(x: UOp, mask: UOp) -> UOp | None:
    """The mask has every bit that `x` can have."""
    bits = -1 if x.vmin < 0 else (1 << int(x.vmax).bit_length()) - 1
    return x if mask.arg & bits == bits else None


def passed_check(node: UOp, value: UOp, ok: UOp) -> UOp | None:
    return chosen(node, value, ok) if ok.vmin else None


_x, _y = UPat.var("x", EXACT), UPat.var("y")

interval_rules = PatternMatcher(
    [
        (UPat((*ELEMENTWISE, Ops.IOTA, Ops.SIZE, Ops.REDUCE), EXACT, name="node"), single_value),
        (UPat((Ops.MAX, Ops.MIN), src=[_x, _y], name="node"), known_extreme),
        ((_x % _y).named("node"), small_remainder),
        (abs(_x), known_sign),
        (_x & UPat.cvar("mask"), needless_mask),
        (UPat(Ops.CHECK, src=(UPat.var("value"), UPat.var("ok")), name="node"), passed_check),
    ]
)
