"""A contraction as a batch of matrix products, and what a GPU's instructions can make of each matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, coefficient_of, index_of, node_of, ranges_of, terms_of, upper
from jitgrad.ir.instructions import CHUNK_BYTES
from jitgrad.ir.payloads import Index, TensorMap
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.contraction import Contraction, main_load
from jitgrad.schedule.loops import Copies, Dots
from jitgrad.schedule.ranges import extent_of, narrowed, new_range, reindex, stride_of
from jitgrad.schedule.reshaping import fuse_ranges

MAX_MAP_RANK = 5
MAX_MAP_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Matrices:
    """A kernel with one range for the rows, one for the columns and one for the depth of its contraction."""

    body: UOp
    contraction: Contraction
    batch: tuple[UOp, ...]
    rows: UOp
    columns: UOp
    depth: UOp

    @staticmethod
    def of(body: UOp, order: Sequence[UOp], column: UOp) -> Matrices:
        """The axes of each role are fused in `order`, outermost first. `column` is one of the columns' axes."""
        found = Contraction.of_kernel(body)
        assert found is not None
        right = found.operand_along(column)
        fused = []
        for role in (found.own_axes(found.other(right)), found.own_axes(right), found.reduced):
            body, axis = fuse_ranges(body, [axis for axis in order if axis in role])
            fused.append(axis)
        stored = body.src[0].bound_ranges
        found = Contraction.find(body, stored)
        assert found is not None
        return Matrices(body, found, tuple(axis for axis in stored if axis not in fused), *fused)

    @property
    def operands(self) -> tuple[UOp, UOp]:
        """The left one varies along the rows, and the right one along the columns."""
        return self.contraction.operand_along(self.rows), self.contraction.operand_along(self.columns)


def units_for(operands: Sequence[UOp], target: Target) -> list[Dots]:
    """The units to multiply these operands with, the most powerful last."""
    kind, *others = {narrowed(operand).dtype for operand in operands}
    if not target.is_ampere_or_later or others or kind not in dtypes.HALVES or operands[0].dtype is not dtypes.float32:
        return [Dots.THREAD]
    return [Dots.WARP, Dots.GROUP] if target.cpu == "sm_90a" else [Dots.WARP]


def copies_for(dots: Dots, target: Target) -> Copies:
    return Copies.BOXES if dots is Dots.GROUP else Copies.ASYNC if target.is_ampere_or_later else Copies.PLAIN


def run_length(value: UOp, axis: UOp, most_bytes: int = CHUNK_BYTES) -> int:
    """How many steps of an axis the value's main load can take as one aligned access, under one mask."""
    source = main_load(value)
    width = most_bytes // max(source.dtype.itemsize, value.dtype.itemsize) if source else 1
    while source and width > 1:
        lane, run = new_range(-1, width), new_range(-2, (extent_of(axis) + width - 1) // width)
        moved = reindex(source, {axis: node_of(index_of(run) * width + index_of(lane))})
        together = moved.op is Ops.LOAD and stride_of(moved, lane) == 1 and lane not in moved.src[2].ranges
        if together and _is_multiple(index_of(moved.src[1]) - index_of(lane), width):
            break
        width //= 2
    return width


def _is_multiple(index: Index, width: int) -> bool:
    return all(coefficient % width == 0 for coefficient in terms_of(index).values())


def lies_along(value: UOp, first: UOp, second: UOp) -> UOp:
    """The axis along which the value's main load moves least, from a first step to a second."""
    source = main_load(value)

    def step(axis: UOp) -> int:
        if source is None or axis not in source.src[1].ranges:
            return 2**62
        moved = index_of(reindex(source.src[1], {axis: node_of(1)})) - index_of(
            reindex(source.src[1], {axis: node_of(0)})
        )
        return abs(moved) if isinstance(moved, int) else 2**61

    return min((first, second), key=step)


def map_axes(access: UOp, along: UOp, across: UOp) -> list[UOp] | None:
    """The axes of a tensor map for a LOAD or STORE, innermost first; None if the copy engine cannot follow it."""
    if access.op not in (Ops.LOAD, Ops.STORE) or access.mask is not TRUE:
        return None
    index, unit = index_of(access.src[1]), CHUNK_BYTES // access.src[0].dtype.itemsize
    axes = [along, across, *sorted(ranges_of([index]) - {along, across}, key=lambda axis: axis.arg)]
    strides = [stride_of(access, axis) for axis in axes]
    if len(axes) > MAX_MAP_RANK or strides[0] != 1 or not _is_multiple(index - index_of(along), unit):
        return None
    if any(node.op in (Ops.LOAD, Ops.SIZE) for node in access.src[1].toposort()):
        return None
    fixed = all(isinstance(count, int) and 0 < count <= MAX_MAP_COUNT for count in (*strides, *map(extent_of, axes)))
    return axes if fixed else None


def tensor_map(access: UOp, axes: Sequence[UOp], width: int, lines: int) -> TensorMap:
    """For boxes of `lines` by `width` elements, each line of which is one span of the swizzle."""
    memory, index = access.src[0], index_of(access.src[1])
    start, extents = terms_of(index).get((), 0), tuple(upper(extent_of(axis)) for axis in axes)
    strides, box = tuple(upper(coefficient_of(index, axis)) for axis in axes), (width, lines, *(1,) * (len(axes) - 2))
    return TensorMap(memory, start, extents, strides, box, width * memory.dtype.itemsize)
