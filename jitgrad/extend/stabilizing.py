"""An optional pass: takes a graph, and gives one whose logarithms of exponentials neither overflow nor underflow."""

from __future__ import annotations

from jitgrad import ops
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ops import nodes
from jitgrad.rewrite import Pass, PatternMatcher, UPat

_PICKING = (Ops.RESHAPE, Ops.EXPAND, Ops.PERMUTE, Ops.SHRINK, Ops.FLIP, Ops.GATHER, Ops.CHECK)
"""Each element of their results is an element of the first source."""


def _is_transparent(node: UOp) -> bool:
    """A logarithm passes through it. 16-bit floats are computed in float32, between casts."""
    return node.op in _PICKING or (node.op is Ops.CAST and node.dtype.is_float and node.src[0].dtype.is_float)


def _bare(node: UOp, through: tuple[Ops, ...] = ()) -> UOp:
    while node.op in through or (node.op is Ops.CAST and _is_transparent(node)):
        node = node.src[0]
    return node


def _summed_exponential(total: UOp) -> UOp | None:
    """What a REDUCE sums the exponentials of."""
    if total.op is not Ops.REDUCE or total.arg.op is not Ops.ADD or (weights := _bare(total.src[0])).op is not Ops.EXP:
        return None
    return weights.src[0]


def _is_shifted(x: UOp) -> bool:
    """Whether a maximum has been taken off already, as these rules' own results have it."""
    peak = _bare(x.src[1], (Ops.EXPAND, Ops.RESHAPE, Ops.DETACH)) if x.op is Ops.SUB else x
    peak = _bare(peak.src[1], (Ops.DETACH,)) if peak.op is Ops.WHERE else peak
    return x.op is Ops.SUB and peak.op is Ops.REDUCE and peak.arg.op is Ops.MAX and peak.src[0] is x.src[0]


def _log_of_sum(total: UOp) -> UOp | None:
    if (x := _summed_exponential(total)) is None or _is_shifted(x):
        return None
    return ops.logsumexp(nodes.widen(x), total.arg.axes, keepdims=True)


def _log_of_share(x: UOp, divisor: UOp) -> UOp | None:
    """The divisor must be the sum of these very exponentials, broadcast back over the axes that it took."""
    spread = divisor.src[0] if divisor.op is Ops.EXPAND else divisor
    total = _bare(spread, (Ops.RESHAPE,))
    if _summed_exponential(total) is not x or spread.shape not in (total.shape, ()):
        return None
    wide, axes = nodes.widen(x), total.arg.axes
    shifted = wide - nodes.detach(nodes.reduce_across(Ops.MAX, wide, axes))
    return shifted - nodes.expand(ops.log(nodes.reduce(Ops.ADD, ops.exp(shifted), axes)), x.shape)


def _softplus(x: UOp) -> UOp:
    return ops.logaddexp(x, 0)


_x, _one = UPat.var("x"), UPat.cvar(arg=1)
_exp = UPat(Ops.EXP, src=(_x,))
_sigmoid = UPat.composite("Sigmoid", _x)

_logarithms = PatternMatcher(
    [
        (UPat.composite("Softmax", _x).named("y"), lambda x, y: ops.log_softmax(x, y.arg.axis)),
        (_exp / UPat.var("divisor"), _log_of_share),
        (UPat(Ops.REDUCE, name="total"), _log_of_sum),
        (_exp + _one, _softplus),
        (_exp + UPat(Ops.EXP, src=(UPat.var("y"),)), lambda x, y: ops.logaddexp(x, y)),
        (_sigmoid, lambda x: -_softplus(-x)),
        (_one - _sigmoid, lambda x: -_softplus(x)),
        (_one / (_exp + _one), lambda x: -_softplus(x)),
        (_one - _one / (_exp + _one), lambda x: -_softplus(-x)),
    ]
)
"""Each rule gives the logarithm of what it matches."""


def _stable_log(x: UOp) -> UOp | None:
    """Also where only some elements are picked before the logarithm is taken, as a loss picks the labels'."""
    dtype, way = x.dtype, []
    while _is_transparent(x):
        way.append(x)
        x = x.src[0]
    result: UOp | None = _logarithms.rewrite(x)
    if result is None:
        return None
    for node in reversed(way):
        if node.op is not Ops.CAST:
            result = node.replace(dtype=result.dtype, src=(result, *node.src[1:]))
    return result.cast(dtype)


stabilize = Pass(
    "stabilize",
    "graph",
    PatternMatcher(
        [
            (UPat(Ops.LOG, dtypes.FLOATS, (_x,)), _stable_log, "stable_log"),
            (UPat(Ops.LOG1P, src=(_exp,)), _softplus, "stable_log1p"),
        ]
    ),
    before_gradients=True,
)
"""Rewrites `log` of a softmax, of a sigmoid, of `1 + exp(x)` or of a sum of exponentials. Gradients see the result."""
