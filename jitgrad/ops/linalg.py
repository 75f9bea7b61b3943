"""Products of vectors, matrices and tensors. Each is one contraction."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from jitgrad.ir import UOp
from jitgrad.ir.payloads import Shape
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axes, as_axis, as_int, as_tuple, common_shape
from jitgrad.ops.contraction import Contraction, Labels, contract, plan
from jitgrad.ops.promotion import promote

__all__ = ["matmul", "outer", "tensordot", "vecdot"]


def _batch(rank: int) -> Labels:
    """Labels counted from the end, which is how broadcasting pairs axes."""
    return tuple(range(-rank, 0))


@lru_cache(maxsize=1024)  # eager code asks for the same few products at every step
def _matrix_product(a: Shape, b: Shape) -> Contraction:
    if not a or not b:
        raise ValueError(f"matmul: needs tensors with axes, not shapes {a} and {b}")
    batch = common_shape((a[:-2], b[:-2]))
    if batch is None or a[-1] != b[-2:][0]:
        raise ValueError(f"matmul: {a} and {b} do not align")
    rows, columns = ("row",) * (len(a) > 1), ("column",) * (len(b) > 1)
    left, right = (*_batch(len(a) - 2), *rows, "inner"), (*_batch(len(b) - 2), "inner", *columns)
    return plan(a, left, b, right, (*_batch(len(batch)), *rows, *columns))


def matmul(x1: UOp, x2: UOp, /) -> UOp:
    """`x1 @ x2`: matrix products over the last two axes, while the others broadcast. A vector is a row or a column."""
    if x1.dtype is not x2.dtype:
        x1, x2 = promote("matmul", x1, x2)
    return nodes.composite(_matrix_product(x1.shape, x2.shape), x1, x2)


def tensordot(x1: UOp, x2: UOp, /, axes: int | Sequence[int | Sequence[int]] = 2) -> UOp:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    a, b = promote("tensordot", x1, x2)
    pair = as_tuple(axes)
    if len(pair) == 1 and (count := as_int("tensordot", "axes", pair[0])) >= 0:
        pair = range(-count, 0), range(count)
    if len(pair) != 2:
        raise ValueError(f"tensordot: axes must be a count or a pair of lists of axes, not {axes}")
    first, second = as_axes("tensordot", pair[0], len(a.shape)), as_axes("tensordot", pair[1], len(b.shape))
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError(f"tensordot: axes {first} of shape {a.shape} do not match axes {second} of shape {b.shape}")
    partners = dict(zip(second, first, strict=True))
    left = tuple(range(len(a.shape)))
    right = tuple(partners.get(axis, len(left) + axis) for axis in range(len(b.shape)))
    return contract(a, left, b, right, tuple(label for label in left + right if label not in first))


def vecdot(x1: UOp, x2: UOp, /, axis: int = -1) -> UOp:
    """Dot products along an axis, while the others broadcast."""
    a, b = promote("vecdot", x1, x2)
    first, second = as_axis("vecdot", axis, len(a.shape)), as_axis("vecdot", axis, len(b.shape))
    batch = common_shape((a.shape[:first] + a.shape[first + 1 :], b.shape[:second] + b.shape[second + 1 :]))
    if batch is None or a.shape[first] != b.shape[second]:
        raise ValueError(f"vecdot: {a.shape} and {b.shape} do not align on axis {axis}")
    left, right = _batch(len(a.shape) - 1), _batch(len(b.shape) - 1)
    left, right = (*left[:first], "inner", *left[first:]), (*right[:second], "inner", *right[second:])
    return contract(a, left, b, right, _batch(len(batch)))


def outer(x1: UOp, x2: UOp, /) -> UOp:
    """The matrix of every product of an element of `x1` with one of `x2`."""
    a, b = map(nodes.flatten, promote("outer", x1, x2))
    return contract(a, ("row",), b, ("column",), ("row", "column"))
