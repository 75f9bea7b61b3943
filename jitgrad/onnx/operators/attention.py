"""The Attention operator, as jitgrad's own attention wherever the scores are neither capped nor an output."""

from __future__ import annotations

import math
from functools import reduce

from jitgrad import ops
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.payloads import Index, Shape, Span
from jitgrad.onnx.extents import fitted, same
from jitgrad.onnx.operators.common import joined
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes


def _by_head(x: UOp, heads: int) -> UOp:
    return x if len(x.shape) == 4 else ops.swapaxes(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _mask(
    shape: Shape, given: UOp | None, past: Index | None, lengths: UOp | None, left: int, right: int
) -> UOp | None:
    """Which keys a query sees, or what is added to its scores. A window that reaches -1 keys has no end."""
    plane = (shape[0] if lengths else 1, 1, *shape[2:])
    distances, limits = nodes.diagonals(plane), []
    if lengths is not None:
        ends = nodes.along(fitted(lengths, shape[:1]), plane, 0)
        limits.append(nodes.positions(plane, 3) < ends)
        distances = distances if past is not None else distances - ends + nodes.extent_value(shape[2])
    distances = distances - nodes.extent_value(past or 0)
    limits += [distances >= -left] * (left >= 0) + [distances <= right] * (right >= 0)
    if given is None:
        return reduce(ops.logical_and, limits) if limits else None
    given = given.cast(dtypes.float32) if given.dtype.is_integer else given
    hidden = UOp.const(given.dtype, -math.inf if given.dtype.is_float else False)
    if given.shape and not same(given.shape[-1], shape[-1]):
        given = nodes.pad(given, {len(given.shape) - 1: Span(0, 1, shape[-1])}, hidden)
    return reduce(lambda mask, limit: ops.where(limit, mask, hidden), limits, fitted(given, shape))


def _stages(query: UOp, key: UOp, mask: UOp | None, scale: float | None, softcap: float) -> list[UOp]:
    """The scores, then capped, then masked, and last the weights."""
    factor = ops.rsqrt(nodes.extent_value(query.shape[3], query.dtype)) if scale is None else scale
    scores = ops.matmul(query, ops.matrix_transpose(key)) * factor
    masked = capped = ops.tanh(scores / softcap) * softcap if softcap else scores
    if mask is not None:
        masked = ops.add(capped, mask) if mask.dtype.is_float else ops.where(mask, capped, -math.inf)
    sees_nothing = ops.max(masked, -1, keepdims=True).eq(-math.inf)
    return [scores, capped, masked, ops.where(sees_nothing, 0, ops.softmax(ops.where(sees_nothing, 0, masked)))]


def _attention(
    step: Step,
    queries: UOp,
    keys: UOp,
    values: UOp,
    attn_mask: UOp | None = None,
    past_key: UOp | None = None,
    past_value: UOp | None = None,
    lengths: UOp | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
    qk_matmul_output_mode: int = 0,
) -> tuple[UOp, ...]:
    query, key, value = _by_head(queries, q_num_heads), _by_head(keys, kv_num_heads), _by_head(values, kv_num_heads)
    if past_key is not None and past_value is not None:
        key, value = joined([past_key, key], 2), joined([past_value, value], 2)
    key = fitted(key, (query.shape[0], *key.shape[1:]))
    value = fitted(value, (*key.shape[:3], value.shape[3]))
    is_plain = not softcap and step.outputs < 4
    causal = bool(is_causal) and is_plain and past_key is None and lengths is None
    right = -1 if causal else 0 if is_causal else right_window_size
    past = None if past_key is None else past_key.shape[2]
    mask = _mask((*query.shape[:3], key.shape[2]), attn_mask, past, lengths, left_window_size, right)
    shown: list[UOp] = []
    if is_plain:
        result = ops.scaled_dot_product_attention(query, key, value, mask, 0, causal, scale, enable_gqa=True)
    else:
        shared = [nodes.widen(ops.repeat(each, query.shape[1] // each.shape[1], 1)) for each in (key, value)]
        stages = _stages(nodes.widen(query), shared[0], mask, scale, softcap)
        result, shown = ops.matmul(stages[-1], shared[1]), [stages[qk_matmul_output_mode].cast(query.dtype)]
    result = result if len(queries.shape) == 4 else ops.flatten(ops.swapaxes(result, 1, 2), 2)
    return result.cast(query.dtype), key, value, *shown


OPERATORS: dict[str, Operator] = {"Attention": _attention}
