"""Rules for operations that change nothing, or that undo one another."""

from __future__ import annotations

from jitgrad.ir import dtypes
from jitgrad.ir.dtypes import DType
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat
from jitgrad.rewrite.simplify.intervals import EXACT
from jitgrad.rewrite.simplify.values import chosen, filled


def _itself(x: UOp) -> UOp:
    return x


def add_zero(x: UOp, zero: UOp) -> UOp | None:
    """`-0.0 + 0.0` is `0.0`, so of the two zeros only `-0.0` adds nothing."""
    return x if zero is UOp.const(x.dtype, -0.0) else None


def subtract_zero(x: UOp, zero: UOp) -> UOp | None:
    return x if zero is UOp.const(x.dtype, 0) else None


def or_all_ones(node: UOp, ones: UOp) -> UOp | None:
    return filled(node, ones.arg) if ones is UOp.const(node.dtype, -1) else None


def against_itself(node: UOp) -> UOp | None:
    return filled(node, node.op in (Ops.EQ, Ops.LE))


def gather_constants(node: UOp, inner: UOp, x: UOp, first: UOp, second: UOp) -> UOp | None:
    return x.apply(node.op, x, first.apply(node.op, first, second)) if inner.op is node.op else None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is also one of `wide`."""
    if narrow.is_float:
        return wide.is_float and wide.fraction_bits >= narrow.fraction_bits and wide.max_exponent >= narrow.max_exponent
    if wide.is_float:
        return narrow.bits <= wide.fraction_bits + 1
    return wide.lowest <= narrow.lowest and narrow.highest <= wide.highest


def merge_casts(node: UOp, inner: UOp, x: UOp) -> UOp | None:
    return x.cast(node.dtype) if _holds(inner.dtype, x.dtype) else None


def _twice(op: Ops) -> UPat:
    return UPat(op, src=(UPat(op, src=(_x,), name="inner"),), name="node")


_x, _y, _condition = UPat.var("x"), UPat.var("y"), UPat.var("condition")
_zero, _one = UPat.cvar(arg=0), UPat.cvar(arg=1)
_exact = UPat.var("x", EXACT)
_ASSOCIATIVE = (Ops.ADD, Ops.MUL, Ops.AND, Ops.OR, Ops.XOR, Ops.MAX, Ops.MIN)
_with_constant = UPat(_ASSOCIATIVE, src=[_exact, UPat.cvar("first")], name="inner")

identity_rules = PatternMatcher(
    [
        (_x + _zero.named("zero"), add_zero),
        (_x - _zero.named("zero"), subtract_zero),
        (_x * _one, _itself, "times_one"),
        (_x * -1, lambda x: -x, "times_minus_one"),
        (UPat((Ops.OR, Ops.XOR), src=[_x, _zero]), _itself, "no_bits"),
        (UPat((Ops.SHL, Ops.SHR), src=(_x, _zero)), _itself, "no_shift"),
        ((UPat() | UPat.cvar("ones")).named("node"), or_all_ones),
        (UPat((Ops.AND, Ops.OR, Ops.MAX, Ops.MIN), src=(_x, _x)), _itself, "with_itself"),
        (UPat((Ops.SUB, Ops.XOR, Ops.LT, Ops.LE, Ops.EQ, Ops.NE), src=(_exact, _exact), name="node"), against_itself),
        (UPat(_ASSOCIATIVE, src=[_with_constant, UPat.cvar("second")], name="node"), gather_constants),
        (-_x.unary(Ops.NEG), _itself, "double_negation"),
        (~~_x, _itself, "double_inversion"),
        (_x + -_y, lambda x, y: x - y, "add_negation"),
        (_x - -_y, lambda x, y: x + y, "subtract_negation"),
        (abs(UPat((Ops.NEG, Ops.ABS), src=(_x,))), lambda x: abs(x), "sign_under_abs"),
        ((~_condition).where(_x, _y), lambda condition, x, y: condition.where(y, x), "inverted_condition"),
        (_condition.where(_x, _x).named("node"), lambda node, condition, x: chosen(node, x, condition), "equal_sides"),
        (_x.where(UPat.cvar(dtype=dtypes.bool, arg=True), False), _itself, "select_truth"),
        (
            UPat((Ops.CAST, Ops.BITCAST), src=(_x,), name="node"),
            lambda node, x: x if node.dtype is x.dtype else None,
            "unchanged_dtype",
        ),
        (_twice(Ops.CAST), merge_casts),
        (
            _twice(Ops.BITCAST),
            lambda node, inner, x: None if inner.dtype is dtypes.bool else x.bitcast(node.dtype),
            "merge_bitcasts",
        ),
    ]
)
