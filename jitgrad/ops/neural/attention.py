"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.payloads import Composite, Shape
from jitgrad.ir.shapes import with_extent
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_float, as_int, as_probability, common_shape, require_broadcast, require_rank
from jitgrad.ops.elementwise import exp, rsqrt
from jitgrad.ops.linalg import matmul
from jitgrad.ops.manipulation import matrix_transpose
from jitgrad.ops.promotion import promote_floating
from jitgrad.ops.random import dropout

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


@dataclass(frozen=True)
class Attention(Composite):
    """The sources are queries, keys and values, then a mask if `masked`, then a key and a counter if it drops out."""

    scale: float | None
    causal: bool
    masked: bool
    group: int
    """How many query heads share one head of keys and values."""
    dropout: float
    operands: DType
    """The dtype that the user gave. The operands of every product are rounded to it, as tensor cores need."""

    def decompose(self, *sources: UOp) -> UOp:
        weights = self.dropped(self.weights(sources[0], sources), sources)
        totals = matmul(self.rounded(weights), self.shared(sources[2]))
        return nodes.reshape(totals * nodes.expand(self.normalizer(sources), totals.shape), self.shape)

    def rounded(self, x: UOp) -> UOp:
        return x.cast(self.operands).cast(x.dtype)

    def stored(self, x: UOp, tag: str = "") -> UOp:
        """An operand, kept in memory. See `nodes.stored`."""
        return nodes.stored(x.cast(self.operands), tag).cast(x.dtype)

    def factor(self, query: UOp) -> UOp | float:
        return rsqrt(nodes.extent_value(query.shape[-1], query.dtype)) if self.scale is None else self.scale

    def weights(self, query: UOp, sources: Sequence[UOp]) -> UOp:
        """The softmax before it is divided by its sum. `query` equals the first source."""
        scores, peak = self._scores(query, sources), self._peak(sources)
        return exp(scores - nodes.expand(peak.eq(-math.inf).where(0, peak) if self.masked else peak, scores.shape))

    def normalizer(self, sources: Sequence[UOp]) -> UOp:
        """One over each row's sum of weights; zero for a query that sees no key."""
        weights = self.weights(sources[0], sources)
        total = nodes.reduce(Ops.ADD, weights, (len(weights.shape) - 1,))
        return nodes.stored(total.eq(0).where(0, 1 / total.eq(0).where(1, total)))

    def dropped(self, x: UOp, sources: Sequence[UOp]) -> UOp:
        return dropout(sources[-2], sources[-1], x, self.dropout) if self.dropout else x

    def shared(self, x: UOp) -> UOp:
        """Keys or values, with an axis for the query heads that share them."""
        return nodes.insert_axis(x, len(x.shape) - 2) if self.group > 1 else x

    def _scores(self, query: UOp, sources: Sequence[UOp]) -> UOp:
        key = sources[1]
        scores = matmul(self.by_group(query), matrix_transpose(self.shared(key))) * self.factor(query)
        shape = self.by_group(nodes.full((*self.shape[:-1], key.shape[-2]), 0, query.dtype)).shape
        scores = nodes.expand(scores, shape) if self.masked or self.dropout else scores
        if self.masked:
            mask = self.by_group(nodes.expand(sources[3], (*self.shape[:-1], key.shape[-2])))
            scores = mask.where(scores, -math.inf) if mask.dtype is dtypes.bool else scores + mask
        return (nodes.diagonals(scores.shape) <= 0).where(scores, -math.inf) if self.causal else scores

    def _peak(self, sources: Sequence[UOp]) -> UOp:
        scores = self._scores(sources[0], sources)
        return nodes.detach(nodes.reduce(Ops.MAX, scores, (len(scores.shape) - 1,)))

    def by_group(self, x: UOp) -> UOp:
        if self.group == 1:
            return x
        return nodes.reshape(x, (*x.shape[:-3], x.shape[-3] // self.group, self.group, *x.shape[-2:]))


def _group_size(query: UOp, key: UOp, value: UOp) -> int:
    for each in (query, key, value):
        require_rank(_NAME, each, 3)
    heads, shared, of_values = (as_int(_NAME, "the number of heads", each.shape[-3]) for each in (query, key, value))
    if shared != of_values or not shared or not heads or heads % shared:
        raise ValueError(f"{_NAME}: {heads} query heads cannot share {shared} key heads and {of_values} value heads")
    return heads // shared


def _result_shape(query: UOp, key: UOp, value: UOp, group: int) -> Shape:
    batches = [each.shape[:-2] for each in (key, value)]
    if group > 1:
        batches = [with_extent(batch, len(batch) - 1, query.shape[-3]) for batch in batches]
    batch = common_shape((query.shape[:-2], *batches))
    if batch is None or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(f"{_NAME}: query {query.shape}, key {key.shape} and value {value.shape} do not align")
    return (*batch, query.shape[-2], value.shape[-1])


def scaled_dot_product_attention(
    query: UOp,
    key: UOp,
    value: UOp,
    attn_mask: UOp | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    draw: tuple[UOp, UOp] | None = None,
) -> UOp:
    """`softmax(query @ key.mT * scale) @ value`, where `scale` defaults to one over the root of the features' count.

    A boolean `attn_mask` says which keys each query may see, and a float one is added to the scores. A query that sees
    none gives zeros. With `is_causal`, query i sees the keys up to i. With `enable_gqa`, neighbouring query heads
    (axis -3) share a head of keys and values. Dropout takes its random key and counter from `draw`.
    """
    sources = promote_floating(_NAME, query, key, value)
    for each in sources:
        require_rank(_NAME, each, 2)
    group = _group_size(query, key, value) if enable_gqa else 1
    shape = _result_shape(query, key, value, group)
    if attn_mask is not None:
        if attn_mask.dtype.is_integer:
            raise TypeError(f"{_NAME}: attn_mask must be bool or float, not {attn_mask.dtype}")
        require_broadcast(_NAME, "an attn_mask", attn_mask.shape, (*shape[:-1], key.shape[-2]))
        sources.append(attn_mask.cast(nodes.widen(sources[0]).dtype) if attn_mask.dtype.is_float else attn_mask)
    if chance := as_probability(_NAME, "dropout_p", dropout_p):
        if draw is None:
            raise ValueError(f"{_NAME}: dropout needs a random key and counter")
        sources += draw
    factor = None if scale is None else as_float(_NAME, "scale", scale)
    operation = Attention(shape, factor, bool(is_causal), attn_mask is not None, group, chance, sources[0].dtype)
    return nodes.composite(operation, *sources)
