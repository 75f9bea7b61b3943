"""What the operations on whole arrays compute: movement, reductions and scatters, for graphs and tiles alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jitgrad.errors import CompilerError
from jitgrad.ir import affine
from jitgrad.ir.dtypes import DType
from jitgrad.ir.interpreter.elementwise import OF_OPERANDS, compute_elementwise
from jitgrad.ir.interpreter.numbers import Array, rounded, widened
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Index, Shape, identity
from jitgrad.ir.uop import UOp

Sizes: TypeAlias = Mapping[str, int]


class Computed(NamedTuple):
    """One operation that has been carried out, as a debugger is told of it."""

    node: UOp
    operands: Sequence[Any]
    value: Any


def extent_of(index: Index, sizes: Sizes) -> int:
    try:
        return affine.evaluate(index, sizes)
    except KeyError as error:
        raise ValueError(f"the run-time size {error} was not given") from None


def concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(extent_of(extent, sizes) for extent in shape)


def reduce(op: Ops, dtype: DType, values: Array, axes: tuple[int, ...]) -> Array:
    """The axes stay, with extent 1. Floats accumulate in float64, which is as good as any order."""
    if op is Ops.ARGMAX:
        (axis,) = axes
        if values.shape[axis] == 0:
            return np.zeros_like(values.sum(axis, keepdims=True), np.int64)
        return rounded(np.argmax(values, axis, keepdims=True), dtype)
    values = widened(values)
    ufunc: Any = OF_OPERANDS[op]
    return rounded(ufunc.reduce(values, axes, values.dtype, keepdims=True, initial=identity(op, dtype)), dtype)


def accumulate(op: Ops, dtype: DType, values: Array, axis: int) -> Array:
    values = widened(values)
    ufunc: Any = OF_OPERANDS[op]
    return rounded(ufunc.accumulate(values, axis, values.dtype), dtype)


def scattered(old: Array, places: Array, values: Array, dtype: DType, add: bool) -> Array:
    """A copy of the flat array `old` after the flat `values` are written or added, in order, at `places`."""
    if add:
        total = widened(old).copy()
        np.add.at(total, places, widened(values))
        return rounded(total, dtype)
    new = old.copy()
    distinct, last = np.unique(places[::-1], return_index=True)
    new[distinct] = values[::-1][last]
    return new


def _flat_places(node: UOp, shape: tuple[int, ...], indices: Sequence[Array]) -> Array:
    places = np.zeros((), np.int64)
    for index, extent in zip(np.broadcast_arrays(*indices), shape, strict=True):
        if np.any((index < 0) | (index >= extent)):
            raise CompilerError(f"{node.op.name} has an index outside an axis of {extent}")
        places = places * extent + index
    return places


def _gather(node: UOp, sizes: Sizes, source: Array, *indices: Array) -> Any:
    return source.ravel()[_flat_places(node, source.shape, indices)]


def _scatter(node: UOp, sizes: Sizes, base: Array, values: Array, *indices: Array) -> Array:
    values, *spread = np.broadcast_arrays(values, *indices)
    places = np.broadcast_to(_flat_places(node, base.shape, spread), values.shape)
    return scattered(base.ravel(), places.ravel(), values.ravel(), node.dtype, node.arg is Ops.ADD).reshape(base.shape)


def _strided_places(node: UOp, sizes: Sizes, shorter: tuple[int, ...]) -> list[Array]:
    """For each element of the shorter side of a SHRINK or PAD, its place in the longer side."""
    grid = np.indices(shorter, sparse=True)
    return [extent_of(span.start, sizes) + span.step * index for span, index in zip(node.arg, grid, strict=True)]


def _window_places(node: UOp, sizes: Sizes, windows: tuple[int, ...]) -> list[Array]:
    """For each element of the windows of a WINDOW or SPREAD, its place in the other side."""
    window, grid = node.arg, list(np.indices(windows, sparse=True))
    grid[window.axis] = window.stride * grid[window.axis] + window.dilation * grid[window.taps]
    return grid


_Places: TypeAlias = Callable[[UOp, Sizes, tuple[int, ...]], list[Array]]


def _picking(places: _Places) -> Callable[[UOp, Sizes, Array], Any]:
    return lambda node, sizes, source: _gather(node, sizes, source, *places(node, sizes, concrete(node.shape, sizes)))


def _placing(places: _Places) -> Callable[[UOp, Sizes, Array], Array]:
    def place(node: UOp, sizes: Sizes, source: Array) -> Array:
        result = np.zeros(concrete(node.shape, sizes), source.dtype)
        result.reshape(-1)[_flat_places(node, result.shape, places(node, sizes, source.shape))] = source
        return result

    return place


def _iota(node: UOp, sizes: Sizes) -> Array:
    shape = concrete(node.shape, sizes)
    return np.arange(math.prod(shape), dtype=np.int64).reshape(shape)


_OF_ARRAYS: dict[Ops, Callable[..., Any]] = {
    Ops.SIZE: lambda node, sizes: np.int64(extent_of(affine.index_of(node), sizes)),
    Ops.IOTA: _iota,
    Ops.RESHAPE: lambda node, sizes, source: source.reshape(concrete(node.shape, sizes)),
    Ops.PERMUTE: lambda node, sizes, source: source.transpose(node.arg),
    Ops.EXPAND: lambda node, sizes, source: np.broadcast_to(source, concrete(node.shape, sizes)),
    Ops.SHRINK: _picking(_strided_places),
    Ops.PAD: _placing(_strided_places),
    Ops.FLIP: lambda node, sizes, source: np.flip(source, node.arg),
    Ops.WINDOW: _picking(_window_places),
    Ops.SPREAD: _placing(_window_places),
    Ops.REDUCE: lambda node, sizes, source: reduce(node.arg.op, node.dtype, source, node.arg.axes),
    Ops.CUMULATIVE: lambda node, sizes, source: accumulate(node.arg.op, node.dtype, source, node.arg.axes[0]),
    Ops.CONCAT: lambda node, sizes, *sources: np.concatenate(sources, node.arg),
    Ops.GATHER: _gather,
    Ops.SCATTER: _scatter,
}


def compute(node: UOp, operands: Sequence[Array], sizes: Sizes) -> Array:
    """The value of any node that is a pure function of its sources' values."""
    if node.op in _OF_ARRAYS:
        return np.asarray(_OF_ARRAYS[node.op](node, sizes, *operands))
    return compute_elementwise(node, operands)
