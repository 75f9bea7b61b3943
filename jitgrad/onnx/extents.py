"""Decisions about run-time extents. What bounds cannot prove is decided by the present call, and becomes a guard.

A call for which a guard comes out otherwise is traced again, so `sequence <= 512` costs one trace for all lengths.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from jitgrad.ir import UOp, affine
from jitgrad.ir.payloads import Index, Shape, Span
from jitgrad.ops import nodes
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.scalars import derive


@lru_cache(maxsize=1024)
def _canonical(index: Index) -> Index:
    """One object for equal indices, which therefore share their guards."""
    return index


def _present(index: Index) -> Any:
    scope = current_mode().scope
    assert scope is not None and scope.ledger is not None
    return scope.ledger.shape((_canonical(index),))[0]


def at_most(a: Index, b: Index) -> bool:
    gap = b - a
    return affine.lower(gap) >= 0 or (affine.upper(gap) >= 0 and bool(_present(gap) >= 0))


def same(a: Index, b: Index) -> bool:
    gap = a - b
    return gap == 0 or (affine.lower(gap) <= 0 <= affine.upper(gap) and bool(_present(gap) == 0))


def fixed(index: Index) -> int:
    """The present value. Each other value is traced again, so this suits an index that has few."""
    return index if isinstance(index, int) else int(_present(index))


def follows(formula: Index, function: Callable[[int], int], index: Index) -> bool:
    """Whether `formula` is what a Python function makes of `index`."""
    return bool(derive(function, _present(index)) == _present(formula))


def minimum(a: Index, b: Index) -> Index:
    return b if affine.lower(a - b) >= 0 or not at_most(a, b) else a


def maximum(a: Index, b: Index) -> Index:
    return b if affine.lower(b - a) >= 0 or not at_most(b, a) else a


def common_shape(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    extents: list[Index] = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        result: Index = 1
        for extent in column:
            if result == 1 or extent == 1:
                result *= extent
            elif not same(extent, result) and not same(extent, 1):
                if not same(result, 1):
                    raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
                result = extent
        extents.append(result)
    return tuple(reversed(extents))


def fitted(x: UOp, shape: Shape) -> UOp:
    """`x` with its last extents written as those of `shape`, or as 1, where they have the same value."""
    spans = {}
    for axis, own, wanted in zip(reversed(range(len(x.shape))), x.shape[::-1], shape[::-1], strict=False):
        if own not in (1, wanted):
            spans[axis] = Span(0, 1, wanted if same(own, wanted) else 1 if same(own, 1) else own)
    return nodes.shrink(x, spans)


def aligned(*values: UOp) -> list[UOp]:
    """The values, written so that they broadcast."""
    shape = common_shape(*(value.shape for value in values))
    return [fitted(value, shape) for value in values]
