"""Gradient rules of elementwise operations. At kinks and ties they are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from jitgrad.ir import Ops, UOp
from jitgrad.ops.control import zeros
from jitgrad.ops.elementwise import copysign, cos, cosh, exp, hypot, log, rsqrt, sign, sin, sinh
from jitgrad.rewrite import PatternMatcher, UPat

Gradients: TypeAlias = tuple[UOp | None, ...]


# Given the gradient, the operand and the result. `(1 - x) * (1 + x)` keeps the digits that `1 - x * x` loses near 1.
_UNARY: dict[Ops, Callable[[UOp, UOp, UOp], UOp]] = {
    **dict.fromkeys((Ops.FLOOR, Ops.CEIL, Ops.TRUNC, Ops.ROUND), lambda g, x, y: zeros(g)),
    Ops.CAST: lambda g, x, y: g.cast(x.dtype),
    Ops.NEG: lambda g, x, y: -g,
    Ops.ABS: lambda g, x, y: g * sign(x),
    Ops.SQRT: lambda g, x, y: g / (y * 2),
    Ops.RSQRT: lambda g, x, y: g * (y * y * y * -0.5),
    Ops.EXP: lambda g, x, y: g * y,
    Ops.EXPM1: lambda g, x, y: g * exp(x),
    Ops.LOG: lambda g, x, y: g / x,
    Ops.LOG1P: lambda g, x, y: g / (x + 1),
    Ops.LOG2: lambda g, x, y: g / (x * math.log(2)),
    Ops.LOG10: lambda g, x, y: g / (x * math.log(10)),
    Ops.SIN: lambda g, x, y: g * cos(x),
    Ops.COS: lambda g, x, y: g * -sin(x),
    Ops.TAN: lambda g, x, y: g * (y * y + 1),
    Ops.ASIN: lambda g, x, y: g * rsqrt((1 - x) * (1 + x)),
    Ops.ACOS: lambda g, x, y: g * -rsqrt((1 - x) * (1 + x)),
    Ops.ATAN: lambda g, x, y: g / (x * x + 1),
    Ops.SINH: lambda g, x, y: g * cosh(x),
    Ops.COSH: lambda g, x, y: g * sinh(x),
    Ops.TANH: lambda g, x, y: g * ((1 - y) * (1 + y)),
    Ops.ASINH: lambda g, x, y: g / hypot(x, 1),
    Ops.ACOSH: lambda g, x, y: g * (rsqrt(x - 1) * rsqrt(x + 1)),
    Ops.ATANH: lambda g, x, y: g / ((1 - x) * (1 + x)),
    Ops.ERF: lambda g, x, y: g * (exp(-(x * x)) * (2 / math.sqrt(math.pi))),
}


def _chain_rule(ctx: UOp, y: UOp) -> Gradients:
    return (_UNARY[y.op](ctx, y.src[0], y),)


def _maximum(ctx: UOp, a: UOp, b: UOp) -> Gradients:
    shared = a.eq(b).where(ctx * 0.5, ctx)
    return (a < b).where(0, shared), (b < a).where(0, shared)


def _power(ctx: UOp, y: UOp) -> Gradients:
    """Where the result is constant although the formula is zero times infinity, the gradient is zero."""
    base, exponent = y.src
    if exponent.op is Ops.CONST:
        return ctx * (base ** (exponent.arg - 1) * exponent) if exponent.arg else zeros(ctx), None
    of_base = exponent.eq(0).where(0, ctx * (base ** (exponent - 1) * exponent))
    return of_base, (base.eq(0) & (exponent >= 0)).where(0, ctx * (y * log(base)))


def _atan2(ctx: UOp, a: UOp, b: UOp) -> Gradients:
    """Zero at the origin. Dividing twice by the length cannot overflow as its square would."""
    length = hypot(a, b)
    length = length.eq(0).where(1, length)
    return ctx * (b / length / length), ctx * -(a / length / length)


_a, _b, _c = UPat.var("a"), UPat.var("b"), UPat.var("c")

elementwise_rules = PatternMatcher(
    [
        (UPat(tuple(_UNARY), name="y"), _chain_rule),
        (UPat(Ops.BITCAST), lambda: (None,), "bitcast"),
        (UPat(Ops.ADD), lambda ctx: (ctx, ctx), "add"),
        (UPat(Ops.SUB), lambda ctx: (ctx, -ctx), "subtract"),
        (UPat(Ops.MUL, src=(_a, _b)), lambda ctx, a, b: (ctx * b, ctx * a), "multiply"),
        (UPat(Ops.DIV, src=(UPat(), _b), name="y"), lambda ctx, b, y: (ctx / b, -(ctx * (y / b))), "divide"),
        (UPat(Ops.FLOORDIV), lambda ctx: (zeros(ctx), zeros(ctx)), "floor_divide"),
        (UPat(Ops.MOD, src=(_a, _b)), lambda ctx, a, b: (ctx, -(ctx * (a // b))), "remainder"),
        (UPat(Ops.MAX, src=(_a, _b)), _maximum),
        (UPat(Ops.MIN, src=(_a, _b)), lambda ctx, a, b: _maximum(ctx, b, a), "minimum"),
        (UPat(Ops.COPYSIGN, src=(_a, _b)), lambda ctx, a, b: (ctx * sign(a) * copysign(1, b), zeros(ctx)), "copysign"),
        (UPat(Ops.POW, name="y"), _power),
        (UPat(Ops.HYPOT, src=(_a, _b), name="y"), lambda ctx, a, b, y: (ctx * (a / y), ctx * (b / y)), "hypot"),
        (UPat(Ops.ATAN2, src=(_a, _b)), _atan2),
        (UPat(Ops.FMA, src=(_a, _b, UPat())), lambda ctx, a, b: (ctx * b, ctx * a, ctx), "fma"),
        (UPat(Ops.WHERE, src=(_c, UPat(), UPat())), lambda ctx, c: (None, c.where(ctx, 0), c.where(0, ctx)), "where"),
    ]
)
