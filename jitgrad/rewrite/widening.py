"""Rules that widen 16-bit floats as late as they can, so that whatever is stored still suits tensor cores."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.opcodes import MOVEMENT
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat

_WIDENED = UPat(Ops.CAST, dtypes.float32, src=(UPat(dtype=dtypes.HALVES, name="x"),))


def move_before_widening(node: UOp, x: UOp) -> UOp:
    return node.replace(dtype=x.dtype, src=(x,)).cast(node.dtype)


widen_late = PatternMatcher([(UPat(MOVEMENT - {Ops.EXPAND}, src=(_WIDENED,), name="node"), move_before_widening)])
