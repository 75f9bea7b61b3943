"""Indices as LLVM code: as numbers, as conditions, and as addresses.

What a tile's rows and lanes add to an index is constant, so only the rest is computed, term by term from the outermost
scope in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import Product, index_of, terms_of
from jitgrad.llvm.text import constant, constant_vector, type_of
from jitgrad.llvm.values import Scopes, Shape, Value, lanes_of, row_indices

INDEX = dtypes.int64


@dataclass(frozen=True)
class Parts:
    """An index as `terms`, plus a constant for each row, plus `lane_step` for each lane."""

    terms: list[tuple[Product, int]]
    offsets: list[int]
    lane_step: int
    shape: Shape

    @property
    def is_regular(self) -> bool:
        """Whether neighbouring lanes are always `lane_step` apart."""
        return all(lanes_of(shape_of(atom)) == 1 for product, _ in self.terms for atom in product)


def shape_of(node: UOp) -> Shape:
    return cast(Shape, node.shape)


def parts_of(node: UOp, shape: Shape) -> Parts:
    terms, steps, start = [], {}, 0
    for product, coefficient in terms_of(index_of(node)).items():
        if not product:
            start = coefficient
        elif len(product) == 1 and product[0].op is Ops.IOTA:
            steps[len(product[0].shape) - 1] = coefficient
        else:
            terms.append((product, coefficient))
    lane_step = steps.pop(0, 0)
    offsets = [start + sum(step * row[-place] for place, step in steps.items()) for row in row_indices(shape)]
    return Parts(terms, offsets, lane_step, shape)


def atoms_needed(node: UOp) -> list[UOp]:
    """The nodes that an index needs the values of."""
    products = (product for product in terms_of(index_of(node)) if len(product) != 1 or product[0].op is not Ops.IOTA)
    return [atom for product in products for atom in product]


def _binary(scopes: Scopes, instruction: str, left: Value, right: Value) -> Value:
    """An operation on indices, done once for each distinct pair of rows."""
    rank = max(len(left.shape), len(right.shape))
    shape = tuple(map(max, *((1,) * (rank - len(side.shape)) + side.shape for side in (left, right))))
    depth, kind = scopes.place(left, right), type_of(INDEX, lanes_of(shape))
    pairs = zip(scopes.spread(left, INDEX, shape), scopes.spread(right, INDEX, shape), strict=True)
    return Value([scopes.once(f"{instruction} {kind} {a}, {b}", depth) for a, b in pairs], shape, depth)


def _term_values(scopes: Scopes, terms: Sequence[tuple[Product, int]]) -> list[Value]:
    values = []
    for product, coefficient in terms:
        factors = [Value([str(coefficient)], ())] * (coefficient != 1) + [scopes.known[atom] for atom in product]
        value, *others = sorted(factors, key=lambda factor: factor.depth)
        for factor in others:
            value = _binary(scopes, "mul nsw", factor, value)
        values.append(value)
    return sorted(values, key=lambda value: (value.lanes, value.depth, len(value.rows)))


def _sum(scopes: Scopes, terms: Sequence[tuple[Product, int]]) -> Value:
    total, *others = _term_values(scopes, terms)
    for value in others:
        total = _binary(scopes, "add nsw", total, value)
    return total


@cache
def _ramp(dtype: DType, start: int, step: int, lanes: int) -> str:
    values = [dtype.convert(start + step * lane) for lane in range(lanes)]
    return constant_vector(dtype, values) if step and lanes > 1 else constant(dtype, values[0], lanes)


def _resized(scopes: Scopes, value: Value, dtype: DType) -> Value:
    if dtype is INDEX:
        return value
    depth, kinds = scopes.place(value), (type_of(INDEX, value.lanes), type_of(dtype, value.lanes))
    return Value([scopes.once(f"trunc {kinds[0]} {r} to {kinds[1]}", depth) for r in value.rows], value.shape, depth)


def index_value(scopes: Scopes, node: UOp, dtype: DType = INDEX) -> Value:
    """An index as numbers of an integer dtype, wrapped around."""
    parts = parts_of(node, shape_of(node))
    lanes = lanes_of(parts.shape)
    ramps = [_ramp(dtype, start, parts.lane_step, lanes) for start in parts.offsets]
    if not parts.terms:
        return Value(ramps, parts.shape)
    base = _resized(scopes, _sum(scopes, parts.terms), dtype)
    depth, zero = scopes.place(base), _ramp(dtype, 0, 0, lanes)
    pairs = zip(scopes.spread(base, dtype, parts.shape), ramps, strict=True)
    rows = [a if b == zero else scopes.once(f"add {type_of(dtype, lanes)} {a}, {b}", depth) for a, b in pairs]
    return Value(rows, parts.shape, depth)


def mask_constant(flags: Sequence[bool]) -> str:
    return constant(dtypes.bool, flags[0], len(flags)) if len(set(flags)) == 1 else constant_vector(dtypes.bool, flags)


def nonnegative_value(scopes: Scopes, node: UOp) -> Value:
    """Whether an index is at least zero. Vectors are compared in 32 bits, the width of most data that they select."""
    parts = parts_of(node, shape_of(node))
    lanes = lanes_of(parts.shape)
    if not parts.terms:
        flags = ([start + parts.lane_step * lane >= 0 for lane in range(lanes)] for start in parts.offsets)
        return Value(list(map(mask_constant, flags)), parts.shape)
    base, dtype = _sum(scopes, parts.terms), INDEX
    depth = scopes.place(base)
    narrows = lanes > 1 or (scopes.target.is_gpu and max(-node.vmin, node.vmax) < 2**30)
    if narrows and parts.is_regular and max(map(abs, parts.offsets)) + abs(parts.lane_step) * lanes < 2**30:
        if max(-node.vmin, node.vmax) >= 2**30:
            clamped = [scopes.once(f"call i64 @llvm.smin.i64(i64 {row}, i64 {2**30})", depth) for row in base.rows]
            clamped = [scopes.once(f"call i64 @llvm.smax.i64(i64 {row}, i64 {-(2**30)})", depth) for row in clamped]
            base = Value(clamped, base.shape, depth)
        base, dtype = _resized(scopes, base, dtypes.int32), dtypes.int32
    limits = (_ramp(dtype, -start, -parts.lane_step, lanes) for start in parts.offsets)
    least = node.vmin - min(parts.offsets)  # of a row's lanes, but for the row's own offset
    rows = [
        constant(dtypes.bool, True, lanes)
        if least + start >= 0 and node.vmin > INDEX.lowest and scopes.target.is_gpu
        else scopes.once(f"icmp sge {type_of(dtype, lanes)} {row}, {limit}", depth)
        for row, limit, start in zip(scopes.spread(base, dtype, parts.shape), limits, parts.offsets, strict=True)
    ]
    return Value(rows, parts.shape, depth)


def divided(scopes: Scopes, node: UOp, dividend: Value, divisor: Value) -> Value:
    """IDIV or IMOD. A run-time divisor is zero only for an empty tensor, but this may be lifted out of its loops."""
    if node.src[1].vmin < 1:
        depth = scopes.place(divisor)
        safe = [scopes.once(f"call i64 @llvm.smax.i64(i64 {row}, i64 1)", depth) for row in divisor.rows]
        divisor = Value(safe, divisor.shape, depth)
    sign = None if node.src[0].vmin >= 0 else _binary(scopes, "ashr", dividend, Value(["63"], ()))
    size = _binary(scopes, "xor", dividend, sign) if sign else dividend  # -1 - x, whose quotient mirrors x's
    quotient = _quotient(scopes, size, divisor, max(node.src[0].vmax, -node.src[0].vmin, node.src[1].vmax) < 2**31)
    quotient = _binary(scopes, "xor", quotient, sign) if sign else quotient
    if node.op is Ops.IDIV:
        return quotient
    return _binary(scopes, "sub nsw", dividend, _binary(scopes, "mul nsw", quotient, divisor))


def _quotient(scopes: Scopes, dividend: Value, divisor: Value, small: bool) -> Value:
    """Vectors have a wide multiplication, and so a fast division by a constant, only for 32 bits. So has a GPU."""
    if not small or (dividend.lanes == 1 and not scopes.target.is_gpu) or divisor.shape:
        return _binary(scopes, "udiv", dividend, divisor)
    depth, narrow = scopes.place(dividend, divisor), type_of(dtypes.int32, dividend.lanes)
    sides = (
        scopes.spread(_resized(scopes, v, dtypes.int32), dtypes.int32, dividend.shape) for v in (dividend, divisor)
    )
    rows = [scopes.once(f"udiv {narrow} {a}, {b}", depth) for a, b in zip(*sides, strict=True)]
    wide = type_of(INDEX, dividend.lanes)
    return Value([scopes.once(f"zext {narrow} {row} to {wide}", depth) for row in rows], dividend.shape, depth)


def row_addresses(scopes: Scopes, base: Value, element: str, parts: Parts) -> Value:
    """The address of the first lane of each row, for a regular index."""
    shape = (*parts.shape[:-1], 1)
    rows, depth = [base.rows[0]] * len(parts.offsets), scopes.place(base)
    for term in _term_values(scopes, parts.terms):
        depth = max(depth, term.depth)
        steps = zip(rows, scopes.spread(term, INDEX, shape), strict=True)
        rows = [scopes.once(f"getelementptr {element}, ptr {row}, i64 {step}", depth) for row, step in steps]
    return Value(rows, shape, depth)
