"""The rules that replace maths functions, float `//` and `%`, and arithmetic on 16-bit floats, in any expression."""

from __future__ import annotations

from collections.abc import Callable

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.opcodes import ARITHMETIC, MATHS
from jitgrad.ir.target import Target
from jitgrad.rewrite import PatternMatcher, UPat
from jitgrad.tile.maths import exponentials, halves, logarithms, powers, remainders, trigonometry

_FUNCTIONS: dict[Ops, Callable[..., UOp]] = {
    Ops.EXP: exponentials.exp,
    Ops.EXPM1: exponentials.expm1,
    Ops.SINH: exponentials.sinh,
    Ops.COSH: exponentials.cosh,
    Ops.TANH: exponentials.tanh,
    Ops.ERF: exponentials.erf,
    Ops.LOG: logarithms.log,
    Ops.LOG1P: logarithms.log1p,
    Ops.LOG2: logarithms.log2,
    Ops.LOG10: logarithms.log10,
    Ops.ASINH: logarithms.asinh,
    Ops.ACOSH: logarithms.acosh,
    Ops.ATANH: logarithms.atanh,
    Ops.SIN: trigonometry.sin,
    Ops.COS: trigonometry.cos,
    Ops.TAN: trigonometry.tan,
    Ops.ASIN: trigonometry.asin,
    Ops.ACOS: trigonometry.acos,
    Ops.ATAN: trigonometry.atan,
    Ops.ATAN2: trigonometry.atan2,
    Ops.RSQRT: powers.rsqrt,
    Ops.POW: powers.power,
    Ops.HYPOT: powers.hypot,
    Ops.FLOORDIV: remainders.floor_divide,
    Ops.MOD: remainders.remainder,
}


def expand_maths(root: UOp, target: Target) -> UOp:
    """`root` with only such elementwise operations as `target` has instructions for. Other nodes pass through."""
    # Each rule gives finished code, so unlike `graph_rewrite` this never looks at the many nodes that it makes.
    expanded: dict[UOp, UOp] = {}
    for node in root.toposort():
        expanded[node] = _expand(node.replace(src=[expanded[source] for source in node.src]), target).made_for(node)
    return expanded[root]


def _expand(node: UOp, target: Target) -> UOp:
    return _RULES.rewrite(node, target) or node


def _convert_halves(ctx: Target, node: UOp) -> UOp | None:
    (source,) = node.src
    if source.dtype in dtypes.HALVES or node.dtype in dtypes.HALVES:
        return halves.convert(source, node.dtype, ctx)
    return None


def _compute_in_float32(ctx: Target, node: UOp) -> UOp | None:
    if node.src[0].dtype not in dtypes.HALVES:
        return None
    sources = [halves.convert(source, dtypes.float32, ctx) for source in node.src]
    return halves.convert(_expand(sources[0].apply(node.op, *sources), ctx), node.dtype, ctx)


def _expand_function(ctx: Target, node: UOp) -> UOp:
    return _FUNCTIONS[node.op](*node.src, ctx)


def _expand_integer_power(node: UOp) -> UOp:
    return powers.integer_power(*node.src)


_RULES = PatternMatcher(
    [
        (UPat(Ops.CAST, name="node"), _convert_halves),
        (UPat((ARITHMETIC | MATHS) - {Ops.CAST, Ops.BITCAST, Ops.WHERE}, name="node"), _compute_in_float32),
        (UPat(tuple(_FUNCTIONS), dtypes.FLOATS, name="node"), _expand_function),
        (UPat(Ops.POW, dtypes.INTEGERS, name="node"), _expand_integer_power),
    ]
)
