"""Recognises a kernel that is two contractions in a chain, as attention and each of its gradients are.

    result[row, column] = sum over keys of weights[row, key] * values[key, column]

The weights are elementwise work on products, each of which sums over a short axis of features. They may also use the
row's greatest score as a softmax does, and the epilogue may use the row's sum of exponentials.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import upper
from jitgrad.ir.uop import toposort
from jitgrad.schedule.ranges import extent_of, nodes_of, points, reindex

MAX_FEATURES = 256
"""The sums of a row stay in registers, and the features of a block in shared memory."""


@dataclass(frozen=True)
class Product:
    """`left` varies along the rows, `right` along the keys, and both along `features`."""

    fold: UOp
    left: UOp
    right: UOp
    features: UOp


@dataclass(frozen=True)
class Softmax:
    """`exponential` is that of `scores - shift`, where `shift` is `peak` if that is finite. `mass` is its sum."""

    scores: UOp
    peak: UOp
    shift: UOp
    exponential: UOp
    mass: UOp


@dataclass(frozen=True)
class Chain:
    fold: UOp
    weights: UOp
    values: UOp
    products: tuple[Product, ...]
    softmax: Softmax | None
    rows: UOp
    keys: UOp
    columns: UOp

    @cached_property
    def batch(self) -> list[UOp]:
        return sorted(self.fold.ranges - {self.rows, self.columns}, key=lambda axis: axis.arg)

    @property
    def operands(self) -> tuple[UOp, ...]:
        """The factors of all its products."""
        return self.weights, self.values, *(side for each in self.products for side in (each.left, each.right))

    @staticmethod
    def find(body: UOp) -> Chain | None:
        """The first store is the result's. Any others are of one value for each row."""
        stored, folds = frozenset(body.src[0].bound_ranges), nodes_of(body, Ops.FOLD, Ops.SCAN)
        outer = [node for node in folds if node.ranges == stored and _sums_products(node)]
        if len(folds) < 2 or len(outer) != 1 or any(node.op is Ops.SCAN or len(node.src) != 2 for node in folds):
            return None
        keys, (weights, values) = outer[0].src[1], sorted(outer[0].src[0].src, key=_has_folds, reverse=True)
        own, inner = values.ranges - weights.ranges, [node for node in folds if keys in node.ranges]
        if len(own) != 1 or _has_folds(values) or keys not in values.ranges or not all(map(_sums_products, inner)):
            return None
        (columns,) = own
        products = tuple(_product(node, keys, columns) for node in inner)
        shared = stored.intersection(*(each.left.ranges - each.right.ranges for each in products)) - values.ranges
        if not products or not shared or not all(_is_simple(each, keys) for each in products):
            return None
        of_rows = [node for node in folds if node not in (*outer, *inner)]
        softmax = _softmax(of_rows, weights, keys) if of_rows else None
        if (of_rows and not softmax) or any({*store.bound_ranges} != stored - own for store in body.src[1:]):
            return None
        if upper(extent_of(columns)) > MAX_FEATURES or any(axis.src[0].ranges for axis in (*stored, keys)):
            return None
        rows = max(shared, key=lambda axis: (points([axis]), axis.arg))
        return Chain(outer[0], weights, values, products, softmax, rows, keys, columns)


def _sums_products(node: UOp) -> bool:
    return node.arg is Ops.ADD and node.src[0].op is Ops.MUL and node.dtype is dtypes.float32


def _has_folds(value: UOp) -> bool:
    return bool(nodes_of(value, Ops.FOLD))


def _product(node: UOp, keys: UOp, columns: UOp) -> Product:
    """Features as many as the columns take that name, so that an operand which is also the values is one node."""
    features = columns if node.src[1].src == columns.src else node.src[1]
    operands = (reindex(each, {node.src[1]: features}) for each in node.src[0].src)
    left, right = sorted(operands, key=lambda each: keys in each.ranges)
    return Product(node, left, right, features)


def _is_simple(product: Product, keys: UOp) -> bool:
    sides = product.left, product.right
    plain = all(product.features in side.ranges and not _has_folds(side) for side in sides)
    return plain and keys not in product.left.ranges and upper(extent_of(product.features)) <= MAX_FEATURES


def _softmax(folds: list[UOp], weights: UOp, keys: UOp) -> Softmax | None:
    """The weights must be proportional to the exponential, for then a new peak only scales what has been summed."""
    if [node.arg for node in folds] != [Ops.MAX, Ops.ADD] or any(node.src[1] is not keys for node in folds):
        return None
    peak, mass = folds
    exponential, guarded = mass.src[0], peak.eq(peak.dtype.lowest).where(0, peak)
    shift = next((each for each in (peak, guarded) if exponential.src == (peak.src[0] - each,)), None)
    if exponential.op is not Ops.EXP or shift is None:
        return None
    part, others = weights, []
    while part is not exponential:
        if part.op is Ops.WHERE and part.src[2] is UOp.const(part.dtype, 0):
            others.append(part.src[0])
        elif part.op in (Ops.MUL, Ops.DIV):
            others.append(part.src[1])
        elif part.op is not Ops.CAST or not part.dtype.is_float:
            return None
        part = part.src[part.op is Ops.WHERE]
    return None if peak in toposort(others) else Softmax(peak.src[0], peak, shift, exponential, mass)
