"""Takes a graph. Gives the one in which attention and GELU that were written out take their operations' forms.

Attention is a product, elementwise work, a softmax and another product. The scales of queries and keys move onto the
scores, and the division by each row's sum moves behind the second product, so the weights are made in one sweep less
and a GPU need not keep them. Weights that something else reads, such as a gradient, are left alone.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.shapes import element_count
from jitgrad.ops import nodes
from jitgrad.ops.contraction import Contraction, aligned
from jitgrad.ops.elementwise import exp
from jitgrad.ops.neural.activations import Softmax
from jitgrad.rewrite import UPat

_Edit = Callable[[UOp, Mapping[UOp, UOp]], UOp]
"""Takes a node over its new sources, and what has become of the nodes before it."""


def _across(source: UPat, name: str) -> UPat:
    return UPat(Ops.EXPAND, src=(UPat(Ops.REDUCE, src=(source,), name=name),))


_SCORES = UPat.var("scores")
_POWERS = UPat(Ops.EXP, src=(_SCORES - _across(_SCORES, "peak"),), name="powers")
_QUOTIENT = UPat(Ops.DIV, src=(_POWERS, _across(UPat.var("powers"), "total")))


@dataclass(frozen=True)
class _Weights:
    """A softmax of `scores` along `axis`, rounded to `dtype`. If `guarded`, a row of NaN counts as zeros."""

    scores: UOp
    axis: int
    dtype: DType
    guarded: bool


def _lone_value(x: UOp) -> UOp | None:
    """The one value that a tensor repeats, without axes."""
    while x.op in (Ops.EXPAND, Ops.RESHAPE):
        x = x.src[0]
    return nodes.reshape(x, ()) if element_count(x.shape) == 1 else None


def _is_nan_guard(x: UOp) -> bool:
    zero = _lone_value(x.src[1]) if x.op is Ops.WHERE and x.src[0] is x.src[2].ne(x.src[2]) else None
    return zero is UOp.const(x.dtype, 0)


def _softmax_of(x: UOp) -> tuple[UOp, int] | None:
    """The scores and the axis of a softmax, by name or written out."""
    if isinstance(x.arg, Softmax):
        return x.src[0], x.arg.axis
    if (found := _QUOTIENT.match(x)) is None:
        return None
    peak, total = found["peak"].arg, found["total"].arg
    is_softmax = (peak.op, total.op) == (Ops.MAX, Ops.ADD) and peak.axes == total.axes and len(peak.axes) == 1
    return (found["scores"], peak.axes[0]) if is_softmax else None


def _weights_of(product: UOp, readers: Mapping[UOp, Set[UOp]]) -> _Weights | None:
    x, dtype, guarded = product.src[0], product.dtype, False
    while (x.op is Ops.CAST and x.src[0].dtype.is_float) or _is_nan_guard(x):
        dtype, guarded = min(dtype, x.dtype, key=lambda each: each.bits), guarded or x.op is Ops.WHERE
        x = x.src[-1]
    if x.dtype is not product.dtype or (found := _softmax_of(x)) is None:
        return None
    scores, axis = found
    between = set(product.src[0].toposort(lambda each: each is not scores and _lone_value(each) is None))
    is_private = all(readers[each] <= between | {product} for each in between - {scores} if not _lone_value(each))
    labels, result = product.arg.left, product.arg.result
    summed = {label for label, extent in zip(labels, x.shape, strict=True) if extent != 1 and label not in result}
    return _Weights(scores, axis, dtype, guarded) if is_private and summed == {labels[axis]} else None


def _divide_late(weights: _Weights, product: UOp, rebuilt: Mapping[UOp, UOp]) -> UOp:
    scores, axes = rebuilt[weights.scores], (weights.axis,)
    peak = nodes.reduce(Ops.MAX, scores, axes)
    powers = exp(scores - nodes.expand(peak.eq(-math.inf).where(0, peak) if weights.guarded else peak, scores.shape))
    total = nodes.reduce(Ops.ADD, powers, axes)
    kept = {label: n for label, n in zip(product.arg.left, total.shape, strict=True) if n != 1}
    share = aligned(nodes.reshape(nodes.stored(1 / total), tuple(kept.values())), tuple(kept), product.arg.result)
    share = nodes.expand(share, product.shape)
    result = product.replace(src=(powers.cast(weights.dtype).cast(product.dtype), product.src[1])) * share
    return (share < math.inf).where(result, 0) if weights.guarded else result


def _scale_late(product: UOp, _: Mapping[UOp, UOp]) -> UOp:
    sources, scales = list(product.src), []
    for side, source in enumerate(product.src):
        for x, other in (source.src, source.src[::-1]) if source.op is Ops.MUL else ():
            if x.shape == source.shape and (scale := _lone_value(other)) is not None:
                sources[side] = x
                scales.append(scale)
                break
    return product.replace(src=sources) * math.prod(scales[1:], start=scales[0]) if scales else product


def _times_reciprocal(quotient: UOp, _: Mapping[UOp, UOp]) -> UOp:
    divisor = _lone_value(quotient.src[1])
    return quotient if divisor is None else quotient.src[0] * (1 / divisor)


def _edits_of_scores(scores: UOp) -> Iterator[tuple[UOp, _Edit]]:
    for node in scores.toposort(lambda node: node.op in ELEMENTWISE):
        if isinstance(node.arg, Contraction):
            yield node, _scale_late
        elif node.op is Ops.DIV and isinstance(node.src[0].arg, Contraction):
            yield node, _times_reciprocal


def _is_gelu_of_product(node: UOp) -> bool:
    """Whether a node is `erf(x / c)`, where `x` is a product or one with a bias, whose last bits are free."""
    if node.op is not Ops.ERF or node.src[0].op is not Ops.DIV:
        return False
    x = node.src[0].src[0]
    return any(isinstance(term.arg, Contraction) for term in (x.src if x.op is Ops.ADD else (x,)))


def recognize_layers(graph: UOp) -> UOp:
    """The graph with each attention and GELU that was written out rearranged."""
    order = graph.toposort()
    products = [node for node in order if isinstance(node.arg, Contraction)]
    readers: dict[UOp, set[UOp]] = defaultdict(set)
    for node in order if len(products) > 1 else ():
        for source in node.src:
            readers[source].add(node)
    edits: dict[UOp, _Edit] = {node.src[0]: _times_reciprocal for node in order if _is_gelu_of_product(node)}
    for product in products:
        if (weights := _weights_of(product, readers)) and (inner := dict(_edits_of_scores(weights.scores))):
            edits |= inner | {product: partial(_divide_late, weights)}
    rebuilt: dict[UOp, UOp] = {}
    for node in order if edits else ():
        new = node.replace(src=[rebuilt[source] for source in node.src])
        rebuilt[node] = edits[node](new, rebuilt).made_for(node) if node in edits else new
    return rebuilt.get(graph, graph)
