"""Rules that widen 16-bit floats as late as they can, so that what is stored stays small and suits tensor cores."""

from __future__ import annotations

from dataclasses import replace

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.opcodes import MOVEMENT
from jitgrad.ir.payloads import Function
from jitgrad.ir.uop import sink
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat

_WIDENED = UPat(Ops.CAST, dtypes.float32, src=(UPat(dtype=dtypes.HALVES, name="x"),))


def move_before_widening(node: UOp, x: UOp) -> UOp:
    return node.replace(dtype=x.dtype, src=(x,)).cast(node.dtype)


def widen_inside_loop(loop: UOp) -> UOp | None:
    """A loop captures the 16-bit value, and widens it where it is used."""
    carried = len(loop.arg.body.results)
    sources = [*loop.src[:carried], *(each.src[0] if _WIDENED.match(each) else each for each in loop.src[carried:])]
    if sources == list(loop.src):
        return None

    def narrowed(function: Function) -> Function:
        params = tuple(param.replace(dtype=each.dtype) for param, each in zip(function.params, sources, strict=True))
        widened = {old: new.cast(old.dtype) for old, new in zip(function.params, params, strict=True)}
        return Function(params, sink(function.results).substitute(widened).src)

    condition, body = narrowed(loop.arg.condition), narrowed(loop.arg.body)
    return loop.replace(src=sources, arg=replace(loop.arg, condition=condition, body=body))


widen_late = PatternMatcher(
    [
        (UPat(MOVEMENT - {Ops.EXPAND}, src=(_WIDENED,), name="node"), move_before_widening),
        (UPat(Ops.WHILE, name="loop"), widen_inside_loop),
    ]
)
