"""Lengths of vectors, distances between them, and the losses with a margin that train embeddings."""

from __future__ import annotations

import math

from jitgrad.ir import Ops, UOp
from jitgrad.ops import nodes
from jitgrad.ops.arguments import Axes, as_axes, as_float
from jitgrad.ops.elementwise import add, clip, divide, equal, minimum, multiply, sqrt, subtract, where
from jitgrad.ops.neural.losses import finished, widened
from jitgrad.ops.promotion import common_dtype, floating
from jitgrad.ops.reductions import sum

__all__ = [
    "cosine_embedding_loss", "cosine_similarity", "hinge_embedding_loss", "margin_ranking_loss", "normalize",
    "pairwise_distance", "triplet_margin_loss",
]  # fmt: skip


def length(name: str, x: UOp, p: float, axis: Axes, keepdims: bool = False) -> UOp:
    """The p-norm. Where it is zero, so is its gradient."""
    if not (power := as_float(name, "p", p)) > 0:
        raise ValueError(f"{name}: the order of a norm must be above 0, not {p}")
    (x,), axes = widened(name, x), as_axes(name, axis, len(x.shape))
    if power == math.inf:
        norm = nodes.reduce(Ops.MAX, abs(x), axes).maximum(0)
    else:
        total = nodes.reduce(Ops.ADD, x * x if power == 2 else abs(x) ** power, axes)
        positive = total.eq(0).where(1, total)
        norm = total.eq(0).where(0, sqrt(positive) if power == 2 else positive ** (1 / power))
    return norm if keepdims else nodes.drop_axes(norm, axes)


def _unit(name: str, x: UOp, p: float, axis: Axes, eps: float) -> UOp:
    return divide(x, clip(length(name, x, p, axis, keepdims=True), as_float(name, "eps", eps)))


def normalize(input: UOp, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> UOp:
    """`input` divided by its p-norm along `dim`, or by `eps` if that is greater."""
    return _unit("normalize", input, p, dim, eps).cast(floating(input.dtype))


def cosine_similarity(x1: UOp, x2: UOp, dim: int = 1, eps: float = 1e-8) -> UOp:
    """The cosine of the angle between vectors along `dim`. A length counts as at least `eps`."""
    name = "cosine_similarity"
    a, b = (_unit(name, x, 2, dim, eps) for x in widened(name, x1, x2))
    return sum(a * b, dim).cast(floating(common_dtype(name, (x1, x2))))


def pairwise_distance(x1: UOp, x2: UOp, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> UOp:
    """The p-norm of `x1 - x2 + eps` along the last axis."""
    name = "pairwise_distance"
    a, b = widened(name, x1, x2)
    return length(name, a - b + as_float(name, "eps", eps), p, -1, keepdim).cast(floating(common_dtype(name, (x1, x2))))


def margin_ranking_loss(input1: UOp, input2: UOp, target: UOp, margin: float = 0.0, reduction: str = "mean") -> UOp:
    """By how much `input1` fails to lead `input2` by the margin where `target` is 1, or to trail it where it is -1."""
    name = "margin_ranking_loss"
    a, b, sign = widened(name, input1, input2, target)
    return finished(name, clip(add(sign * (b - a), margin), 0), reduction, input1, input2)


def hinge_embedding_loss(input: UOp, target: UOp, margin: float = 1.0, reduction: str = "mean") -> UOp:
    """The distance in `input` where `target` is 1, and what it lacks of the margin where that is -1."""
    name = "hinge_embedding_loss"
    x, sign = widened(name, input, target)
    losses = sign.eq(-1).where(0, x) + sign.eq(1).where(0, clip(subtract(margin, x), 0))
    return finished(name, losses, reduction, input, target)


def cosine_embedding_loss(input1: UOp, input2: UOp, target: UOp, margin: float = 0.0, reduction: str = "mean") -> UOp:
    """One less the rows' cosine where `target` is 1, and the cosine's excess over the margin where it is -1."""
    name = "cosine_embedding_loss"
    a, b = widened(name, input1, input2)
    cosine = cosine_similarity(a, b, -1)
    apart = multiply(equal(target, -1), clip(subtract(cosine, margin), 0))
    return finished(name, where(equal(target, 1), 1 - cosine, apart), reduction, input1, input2)


def triplet_margin_loss(
    anchor: UOp,
    positive: UOp,
    negative: UOp,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> UOp:
    """By how much `positive` fails to be nearer to `anchor` than `negative` is, by the margin."""
    name = "triplet_margin_loss"
    here, near, far = widened(name, anchor, positive, negative)
    away = pairwise_distance(here, far, p, eps)
    if swap:
        away = minimum(away, pairwise_distance(near, far, p, eps))
    return finished(
        name, clip(add(pairwise_distance(here, near, p, eps) - away, margin), 0), reduction, anchor, positive
    )
