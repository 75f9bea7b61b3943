"""The sum of products of two tensors whose axes carry labels: what matmul, einsum and convolution are made of."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Composite, Shape
from jitgrad.ops import nodes

Labels: TypeAlias = tuple[Hashable, ...]


@dataclass(frozen=True)
class Contraction(Composite):
    """Axes of one label have one extent. A label is summed unless the result has it, and repeats if only that has."""

    left: Labels
    right: Labels
    result: Labels
    product: ClassVar[Ops] = Ops.MUL

    def decompose(self, *sources: UOp) -> UOp:
        a, b = sources
        extents = dict(zip(self.result + self.left + self.right, self.shape + a.shape + b.shape, strict=True))
        order, space = tuple(extents), tuple(extents.values())
        factors = [nodes.operand(aligned(x, labels, order), space) for x, labels in ((a, self.left), (b, self.right))]
        products = nodes.expand(UOp(nodes.operation_for(self.product, a.dtype), a.dtype, factors), space)
        return nodes.reshape(nodes.reduce(Ops.ADD, products, range(len(self.result), len(order))), self.shape)


def aligned(x: UOp, labels: Labels, order: Labels) -> UOp:
    """`x` with its axes in the given order, and one of extent 1 for each label that it lacks."""
    extents = dict(zip(labels, x.shape, strict=True))
    ordered = nodes.permute(x, (labels.index(label) for label in order if label in extents))
    return nodes.reshape(ordered, tuple(extents.get(label, 1) for label in order))


def plan(left_shape: Shape, left: Labels, right_shape: Shape, right: Labels, result: Labels) -> Contraction:
    """The contraction of operands of these shapes. An axis of extent 1 broadcasts, by taking a label of its own."""
    axes = list(zip(left + right, left_shape + right_shape, strict=True))
    extents = dict(axes) | {label: extent for label, extent in axes if extent != 1}
    labels = tuple(label if extent == extents[label] else ("unit", label) for label, extent in axes)
    return Contraction(tuple(extents[label] for label in result), labels[: len(left)], labels[len(left) :], result)


def contract(a: UOp, left: Labels, b: UOp, right: Labels, result: Labels) -> UOp:
    return nodes.composite(plan(a.shape, left, b.shape, right, result), a, b)
