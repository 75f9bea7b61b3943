"""Changes to a kernel's ranges that keep its points: split one at a modulus, merge neighbours, number them afresh."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import coefficient_of, digits_of, divide, index_of, node_of, terms_of
from jitgrad.schedule.ranges import extent_of, new_range, nodes_of, point_count, reindex


def simplify_ranges(body: UOp) -> UOp:
    """Splitting removes the divisions that a reshape left, and merging makes long loops of short ones."""
    while (changed := _merge_once(body)) is not None:
        body = changed
    merged = body
    while (changed := _split_once(body)) is not None:
        body = changed
    while body is not merged and (changed := _merge_once(body)) is not None:
        body = changed
    return body


def fuse_ranges(body: UOp, axes: Sequence[UOp]) -> tuple[UOp, UOp]:
    """The body with one range in place of several, which are given outermost first, and that range."""
    if len(axes) == 1:
        return body, axes[0]
    fused = new_range(next(unused_numbers(body)), point_count(axes))
    values = dict(zip(axes, map(node_of, digits_of(index_of(fused), [*map(extent_of, axes)])), strict=True))
    return reindex(body, values, dict.fromkeys(axes, ()) | {axes[0]: (fused,)}), fused


def unused_numbers(*bodies: UOp) -> Iterator[int]:
    return itertools.count(1 + max((axis.arg for body in bodies for axis in nodes_of(body, Ops.RANGE)), default=-1))


def rigid_ranges(nodes: list[UOp]) -> set[UOp]:
    """The ranges that cannot be split or merged: their order matters, or they take part in another's extent."""
    fixed: set[UOp] = set()
    for node in nodes:
        if node.op is Ops.SCAN or (node.op is Ops.FOLD and node.arg is Ops.ARGMAX):
            fixed.update(node.src[1:])
        elif node.op is Ops.STORE:
            fixed.update(node.bound_ranges[: node.arg.ordered])
        elif node.op is Ops.RANGE and node.src[0].ranges:
            fixed.update(node.ranges)
    return fixed


def _split_once(body: UOp) -> UOp | None:
    nodes = body.toposort()
    for node in nodes:
        if node.op not in (Ops.IDIV, Ops.IMOD):
            continue
        for product, coefficient in terms_of(index_of(node.src[0])).items():
            if len(product) != 1 or (axis := product[0]).op is not Ops.RANGE or axis in rigid_ranges(nodes):
                continue
            inner, misfit = divide(index_of(node.src[1]), abs(coefficient))
            outer, left_over = divide(extent_of(axis), inner)
            if misfit == 0 and left_over == 0 and 1 not in (inner, outer):
                numbers = unused_numbers(body)
                high, low = new_range(next(numbers), outer), new_range(next(numbers), inner)
                return reindex(body, {axis: node_of(index_of(high) * inner + index_of(low))}, {axis: (high, low)})
    return None


def _merge_once(body: UOp) -> UOp | None:
    nodes = body.toposort()
    binders = [node.bound_ranges for node in nodes if node.bound_ranges]
    if all(len(axes) < 2 for axes in binders):
        return None
    sums = [index_of(node) for node in nodes if node.op is Ops.AFFINE]
    apart = rigid_ranges(nodes)
    # A range that is used alone cannot be told apart from its neighbour afterwards.
    apart.update(*(node.src[: -len(node.bound_ranges) or None] for node in nodes if node.op is not Ops.AFFINE))
    for outer, inner in dict.fromkeys(pair for axes in binders for pair in itertools.permutations(axes, 2)):
        if outer in apart or inner in apart or any((outer in axes) != (inner in axes) for axes in binders):
            continue
        if all(coefficient_of(index, outer) == coefficient_of(index, inner) * extent_of(inner) for index in sums):
            merged = new_range(next(unused_numbers(body)), extent_of(outer) * extent_of(inner))
            return reindex(body, {outer: node_of(0), inner: merged}, {outer: (), inner: (merged,)})
    return None


def renumber_ranges(body: UOp) -> UOp:
    """Number the ranges in the order that they are bound, so that kernels of one form are one node."""
    binders = [*body.src, *reversed(nodes_of(body, Ops.FOLD))]
    renamed: dict[UOp, UOp] = {}
    for axis in dict.fromkeys(axis for binder in binders for axis in binder.bound_ranges):
        renamed[axis] = new_range(len(renamed), index_of(reindex(axis.src[0], renamed)))
    return reindex(body, renamed)
