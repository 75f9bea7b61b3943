"""Dense layers and table look-ups."""

from __future__ import annotations

from dataclasses import dataclass

from jitgrad.ir import UOp, dtypes
from jitgrad.ir.payloads import Composite
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_int, require_broadcast
from jitgrad.ops.elementwise import add
from jitgrad.ops.indexing import checked_index
from jitgrad.ops.linalg import tensordot
from jitgrad.ops.promotion import promote

__all__ = ["embedding", "linear", "one_hot"]


@dataclass(frozen=True)
class Linear(Composite):
    """The sources are the input, the weight and perhaps a bias."""

    def decompose(self, *sources: UOp) -> UOp:
        x, weight, *bias = sources
        product = tensordot(x, weight, axes=(-1, -1))
        return add(product, bias[0]) if bias else product


def linear(input: UOp, weight: UOp, bias: UOp | None = None) -> UOp:
    """`input @ weight.T + bias`, for a weight of shape (out_features, in_features)."""
    if not input.shape or len(weight.shape) not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"linear: an input of shape {input.shape} does not fit a weight of shape {weight.shape}: the last axis of "
            "each is in_features"
        )
    shape = input.shape[:-1] + weight.shape[:-1]
    if bias is None:
        return nodes.composite(Linear(shape), *promote("linear", input, weight))
    if bias.shape != weight.shape[:-1]:
        require_broadcast("linear", "a bias", bias.shape, shape)
    return nodes.composite(Linear(shape), *promote("linear", input, weight, bias))


def embedding(input: UOp, weight: UOp, padding_idx: int | None = None) -> UOp:
    """The rows of `weight` that `input` numbers from 0. The row `padding_idx` gets no gradient."""
    if len(weight.shape) != 2:
        raise ValueError(f"embedding: weight must be a matrix, not of shape {weight.shape}")
    index = checked_index("embedding", input, weight.shape[0], wraps=False)
    rows = nodes.take(weight, index, 0)
    if padding_idx is None:
        return rows
    count = as_int("embedding", "the number of rows", weight.shape[0])
    if not -count <= (padding := as_int("embedding", "padding_idx", padding_idx)) < count:
        raise ValueError(f"embedding: padding_idx {padding} is out of range for {count} rows")
    return nodes.along(index.eq(padding % count), rows.shape, 0).where(nodes.detach(rows), rows)


def one_hot(tensor: UOp, num_classes: int) -> UOp:
    """Labels as int64 rows along a new last axis, with a one at each label and zeros elsewhere."""
    if (classes := as_int("one_hot", "num_classes", num_classes)) < 1:
        raise ValueError(f"one_hot: num_classes fixes the result's shape, so it must be positive, not {classes}")
    labels = checked_index("one_hot", tensor, classes, wraps=False)
    return nodes.hits(labels, (*labels.shape, classes), len(labels.shape)).cast(dtypes.int64)
