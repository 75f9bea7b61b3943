"""Attention with several heads, between learnt projections."""

from __future__ import annotations

import math

import jitgrad.nn.functional as F
from jitgrad.ir import DType, dtypes
from jitgrad.nn import init
from jitgrad.nn.basic import Linear
from jitgrad.nn.layer import Layer, check_counts
from jitgrad.nn.parameter import Parameter, filled
from jitgrad.tensor import Tensor
from jitgrad.tensor.functions import expand_dims, swapaxes, where


class MultiheadAttention(Layer):
    """Takes (L, N, E), or (N, L, E) with `batch_first`, or (L, E). True in a mask hides a key, and a float is added."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.kdim, self.vdim = (embed_dim if each is None else each for each in (kdim, vdim))
        check_counts(self, embed_dim=embed_dim, num_heads=num_heads, kdim=self.kdim, vdim=self.vdim)
        if not embed_dim or not num_heads or embed_dim % num_heads:
            raise ValueError(f"MultiheadAttention: embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout = dropout
        self.batch_first = batch_first

        def weight(*shape: int) -> Tensor:
            return init.xavier_uniform_(Parameter(filled(shape, 0, dtype, device)))

        joined = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = weight(3 * embed_dim, embed_dim) if joined else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if joined else weight(embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = Parameter(filled((3 * embed_dim,), 0, dtype, device)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the attention weights, which cost nothing unless they are read or dropout is on.

        `is_causal` hides the later keys, and stands for `attn_mask`.
        """
        q, k, v = self._heads(query, key, value)
        mask = _added_mask((*q.shape[:3], k.shape[2]), None if is_causal else attn_mask, key_padding_mask)
        chance, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.mT * self.head_dim**-0.5
            scores = scores if mask is None else scores + mask.astype(scores.dtype)
            if is_causal:
                seen = Tensor.ones(scores.shape[2:], dtype=dtypes.bool, device=scores.device).tril()
                scores = where(seen, scores, -math.inf)
            weights = F.dropout(F.softmax(scores), chance)
        if weights is not None and chance:
            mixed = weights @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, chance, is_causal)
        output = self.out_proj(mixed.swapaxes(1, 2).flatten(2))
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if query.ndim == 2:
            return output[0], None if weights is None else weights[0]
        return output if self.batch_first else output.swapaxes(0, 1), weights

    def _heads(self, *inputs: Tensor) -> list[Tensor]:
        """The projected queries, keys and values, each as (N, heads, L, head_dim)."""
        query, key, value = inputs
        batch = slice(0, query.ndim - 2) if self.batch_first else slice(1, -1)
        fits = query.ndim in (2, 3) and key.ndim == query.ndim and key.shape[batch] == query.shape[batch]
        widths = self.embed_dim, self.kdim, self.vdim
        if not fits or key.shape[:-1] != value.shape[:-1] or tuple(x.shape[-1] for x in inputs) != widths:
            shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
            raise ValueError(f"MultiheadAttention: {shapes} are not one batch with {widths} features")
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if self.in_proj_weight is None else self.in_proj_weight.split(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.split(3)
        heads = []
        for x, weight, bias in zip(inputs, weights, biases, strict=True):
            x = expand_dims(x, 0) if x.ndim == 2 else x if self.batch_first else swapaxes(x, 0, 1)
            heads.append(F.linear(x, weight, bias).reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2))
        return heads


def _added_mask(shape: tuple[int, ...], attn_mask: Tensor | None, key_padding_mask: Tensor | None) -> Tensor | None:
    """What is added to scores of this shape."""
    batch, heads, queries, keys = shape
    each_pair = {(queries, keys): (queries, keys), (batch * heads, queries, keys): shape}
    each_key = dict.fromkeys([(batch, keys), (keys,)][: 1 + (batch == 1)], (batch, 1, 1, keys))
    total = None
    for name, mask, views in (("attn_mask", attn_mask, each_pair), ("key_padding_mask", key_padding_mask, each_key)):
        if mask is None:
            continue
        if mask.shape not in views:
            wanted = " or ".join(map(str, views))
            raise ValueError(f"MultiheadAttention: {name} must have shape {wanted}, not {mask.shape}")
        mask = (mask if isinstance(mask, Tensor) else Tensor(mask)).reshape(views[mask.shape])
        if mask.dtype.is_integer:
            raise TypeError(f"MultiheadAttention: {name} must be bool or float, not {mask.dtype}")
        added = mask if mask.dtype.is_float else where(mask, -math.inf, 0.0)
        total = added if total is None else total + added
    return total
