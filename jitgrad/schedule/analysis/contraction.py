"""A sum of products, seen by which operands use each axis. Matmul, einsum and convolution all look like this."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.ranges import (
    as_laid_out,
    distance,
    estimate,
    extent_of,
    fewest_points,
    is_open,
    longest,
    nodes_of,
    points,
)

COPY_COST = 8
TRANSPOSE_COST = 14
GATHER_COST = 50
"""For each vector moved, in multiply-adds."""
SHORT_AXIS_COST = 0.5
"""The share of work taken to be wasted on tiles along a run-time axis, which may be a batch of one."""
SHORTEST_TRANSPOSE = 4
"""Along a shorter axis, moving single elements costs no more."""
FEW_ROWS = 8
"""A core multiplies by about this many rows in the time that the weights take to come from memory."""
LARGE_MATRIX_BYTES = 1 << 17
"""Less than a second cache holds, because a model has many such matrices and each pushes the others out."""


@dataclass(frozen=True)
class Contraction:
    fold: UOp

    @staticmethod
    def find(value: UOp, axes: Iterable[UOp]) -> Contraction | None:
        """The contraction that an expression over `axes` is, apart from elementwise work before and after."""
        folds = nodes_of(value, Ops.FOLD, Ops.SCAN)
        if len(folds) != 1 or not sums_products(folds[0]):
            return None
        found = Contraction(folds[0])
        whole = folds[0].ranges == set(axes) and all(axis in found.operands[0].ranges for axis in found.reduced)
        whole = whole and all(axis in found.operands[1].ranges for axis in found.reduced)
        return found if whole and all(map(found.own_axes, found.operands)) else None

    @staticmethod
    def of_kernel(body: UOp) -> Contraction | None:
        """The contraction that a kernel is, over the ranges of its first store."""
        return Contraction.find(body, body.src[0].bound_ranges)

    @property
    def operands(self) -> tuple[UOp, ...]:
        return self.fold.src[0].src

    @property
    def reduced(self) -> tuple[UOp, ...]:
        return self.fold.bound_ranges

    def other(self, operand: UOp) -> UOp:
        return self.operands[operand is self.operands[0]]

    def own_axes(self, operand: UOp) -> list[UOp]:
        """The axes of the result that only this operand uses: its M or N axes."""
        return sorted((operand.ranges - self.other(operand).ranges) & self.fold.ranges, key=lambda axis: axis.arg)

    def operand_along(self, axis: UOp) -> UOp:
        return self.operands[axis not in self.operands[0].ranges]

    def reduced_as_in(self, operand: UOp) -> list[UOp]:
        """The reduced axes, outermost first: those too short for a vector, then the rest as the operand has them."""
        return sorted(as_laid_out(self.reduced, main_load(operand)), key=lambda axis: points([axis]) >= 8)

    def vector_cost(self, axis: UOp, target: Target, constants: Set[UOp]) -> float:
        """The multiply-adds spent with vectors along one of an operand's own axes, counting those for packing it."""
        operand = self.operand_along(axis)
        lanes, extent = target.vector_bytes // self.fold.dtype.itemsize, max(estimate(extent_of(axis)), 1)
        vectors = points(operand.ranges - {axis}) * -(-extent // lanes)
        reuse = points(self.own_axes(self.other(operand)))
        narrow = 1.5 if extent <= lanes else 1  # one vector across needs a load for each multiply-add
        narrow *= 1 + 2 * SHORT_AXIS_COST * may_be_short(axis)
        packed_once = all(memory in constants for memory in nodes_of(operand, Ops.MEMORY))
        return vectors * (reuse * narrow + (0 if packed_once else move_cost(main_load(operand), axis)))


def sums_products(node: UOp) -> bool:
    return node.op is Ops.FOLD and node.arg is Ops.ADD and node.src[0].op is Ops.MUL


def may_be_short(axis: UOp) -> bool:
    """Whether an axis has a run-time length with no bound, which may yet be too short to fill a few tiles."""
    return fewest_points([axis]) < 32 and is_open(axis)


def main_load(value: UOp) -> UOp | None:
    """The load that brings in most of an expression's data."""
    return max(nodes_of(value, Ops.LOAD), key=lambda load: points(load.src[1].ranges), default=None)


def streamed_matrix(node: UOp) -> UOp | None:
    """If a FOLD is the product of a large matrix with one vector or a few, the matrix's load. Memory sets its pace."""
    if not sums_products(node) or nodes_of(node.src[0], Ops.FOLD):
        return None
    vector, matrix = sorted(node.src[0].src, key=lambda factor: points(factor.ranges))
    source, few = main_load(matrix), points(vector.ranges - matrix.ranges) <= FEW_ROWS
    if source is None or not few or not vector.ranges or matrix.ranges <= vector.ranges:
        return None
    size = points(source.ranges)  # a convolution's windows overlap, and so outnumber their buffer's elements
    return source if LARGE_MATRIX_BYTES // source.dtype.itemsize <= size <= estimate(source.src[0].arg.size) else None


def contiguous_axis(access: UOp | None) -> UOp | None:
    """The longest range that a LOAD or STORE moves along one element at a time."""
    axes = [axis for axis in access.src[1].ranges if distance(access, axis) == 1] if access else []
    return max(axes, key=lambda axis: (points([axis]), axis.arg), default=None)


def move_cost(access: UOp | None, axis: UOp) -> int:
    """What it costs to move a vector along `axis` between registers and the memory of a LOAD or STORE."""
    if access is None or distance(access, axis) <= 1:
        return COPY_COST
    along = contiguous_axis(access)
    return TRANSPOSE_COST if along and points([along]) >= 8 else GATHER_COST


def transposed_against(value: UOp, axis: UOp | None) -> UOp | None:
    """The axis that a value's source lies along, if a copy of the value along `axis` should be a transpose."""
    source = contiguous_axis(main_load(value))
    return source if source and source is not axis and points([source]) >= SHORTEST_TRANSPOSE else None


def writing_axis(output: UOp, columns: UOp) -> UOp:
    """The axis along which sums that were kept in scratch are best written to a STORE."""
    along = contiguous_axis(output)
    return along if along and points([along]) >= SHORTEST_TRANSPOSE else columns


def reduction_in_blocks(axes: Sequence[UOp], depth: int, lanes: int) -> dict[UOp, int]:
    """The block of each reduced axis, such that a run has at most `depth` products. Outer axes are cut first."""
    blocks, room = {}, depth
    for axis in reversed(axes):
        parts = -(-longest(axis) // room)
        blocks[axis] = -(-longest(axis) // parts) if parts < 2**16 else room
        if parts > 1 and room >= 4 * lanes:  # whole vectors, for the copies along it
            blocks[axis] = min(room, -(-blocks[axis] // lanes) * lanes)
        room = room // blocks[axis] if parts == 1 else 1
    return {axis: blocks[axis] for axis in axes}
