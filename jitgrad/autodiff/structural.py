"""Gradient rules of movements, reductions, cumulative operations, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from jitgrad.autodiff.elementwise import Gradients
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Shape, Span
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_int
from jitgrad.ops.reductions import cumulative_prod
from jitgrad.rewrite import PatternMatcher, UPat

_ADJOINTS = {Ops.SHRINK: Ops.PAD, Ops.PAD: Ops.SHRINK, Ops.WINDOW: Ops.SPREAD, Ops.SPREAD: Ops.WINDOW}


def _permute(ctx: UOp, y: UOp) -> Gradients:
    return (nodes.permute(ctx, map(y.arg.index, range(len(y.arg)))),)


def _spans(ctx: UOp, y: UOp) -> Gradients:
    spans = tuple(Span(span.start, span.step, extent) for span, extent in zip(y.arg, y.src[0].shape, strict=True))
    return (UOp(_ADJOINTS[y.op], ctx.dtype, (ctx,), spans),)


def _windows(ctx: UOp, y: UOp) -> Gradients:
    return (UOp(_ADJOINTS[y.op], ctx.dtype, (ctx,), replace(y.arg, extent=y.src[0].shape[y.arg.axis])),)


def _concat(ctx: UOp, y: UOp) -> Gradients:
    extents = [source.shape[y.arg] for source in y.src]
    starts = accumulate(extents[:-1], initial=0)
    return tuple(nodes.narrow(ctx, y.arg, start, extent) for start, extent in zip(starts, extents, strict=True))


def _sum(ctx: UOp, y: UOp) -> Gradients | None:
    return (nodes.expand(ctx, y.src[0].shape),) if y.arg.op is Ops.ADD else None


def _extremum(ctx: UOp, y: UOp) -> Gradients | None:
    if y.arg.op not in (Ops.MAX, Ops.MIN):
        return None
    (x,) = y.src
    reached = x.eq(nodes.expand(y, x.shape)).cast(x.dtype)
    return (reached * nodes.expand(ctx / nodes.reduce(Ops.ADD, reached, y.arg.axes), x.shape),)


def _products_before(x: UOp, axis: int) -> UOp:
    return nodes.narrow(cumulative_prod(x, axis, include_initial=True), axis, 0, x.shape[axis])


def _product(ctx: UOp, y: UOp) -> Gradients | None:
    """The product of the other elements, without the division that fails at a zero."""
    if y.arg.op is not Ops.MUL:
        return None
    partial = y.src[0]
    gradient = nodes.expand(ctx, partial.shape)
    for axis in y.arg.axes:
        after = nodes.flip(_products_before(nodes.flip(partial, (axis,)), axis), (axis,))
        gradient = gradient * nodes.expand(_products_before(partial, axis) * after, gradient.shape)
        partial = nodes.reduce(Ops.MUL, partial, (axis,))
    return (gradient,)


def _running_sum(ctx: UOp, y: UOp) -> Gradients | None:
    if y.arg.op is not Ops.ADD:
        return None
    return (nodes.flip(nodes.cumulative(Ops.ADD, nodes.flip(ctx, y.arg.axes), *y.arg.axes), y.arg.axes),)


def _running_product(ctx: UOp, y: UOp) -> Gradients | None:
    """The products before each element, times `r[i] = ctx[i] + x[i + 1] * r[i + 1]`.

    That recurrence is solved by doubling its reach. It divides by nothing, so it holds at zeros and to any order.
    """
    if y.arg.op is not Ops.MUL:
        return None
    (x,), (axis,) = y.src, y.arg.axes
    extent = as_int("gradient", "the extent of a cumulative product", x.shape[axis])

    def ahead(values: UOp, distance: int) -> UOp:
        return nodes.pad(nodes.narrow(values, axis, distance, extent - distance), {axis: Span(0, 1, extent)})

    totals, factors = ctx, ahead(x, min(extent, 1))
    for level in range(max(extent - 1, 0).bit_length()):
        totals, factors = totals + factors * ahead(totals, 2**level), factors * ahead(factors, 2**level)
    return (_products_before(x, axis) * totals,)


def _gather(ctx: UOp, y: UOp) -> Gradients:
    x, *indices = y.src
    return nodes.scatter_add(nodes.full(x.shape, 0, x.dtype), ctx, indices), *[None] * len(indices)


def _stepped_axis(index: UOp) -> int | None:
    """The axis along which an index is `start + step * i`, as that of a slice is."""
    index = index.src[0] if index.op is Ops.EXPAND else index
    axes = [axis for axis, extent in enumerate(index.shape) if extent != 1]
    index = index.src[0] if index.op is Ops.RESHAPE else index
    if index.op is Ops.ADD and not index.src[1].shape:
        index = index.src[0]
    if index.op is Ops.MUL and index.src[1].op is Ops.CONST and index.src[1].arg:
        index = index.src[0]
    return axes[0] if index.op is Ops.IOTA and len(axes) == 1 else None


def _may_collide(indices: Sequence[UOp], shape: Shape) -> bool:
    stepped = set(map(_stepped_axis, indices))
    return any(extent != 1 and axis not in stepped for axis, extent in enumerate(shape))


def _scatter(ctx: UOp, y: UOp) -> Gradients:
    base, _, *indices = y.src
    read = nodes.gather(ctx, indices)
    if y.arg is Ops.ADD:
        return ctx, read, *[None] * len(indices)
    if _may_collide(indices, read.shape):  # only the last write to a place reaches the result
        writers = nodes.flat_positions(read.shape)
        winners = nodes.scatter(nodes.full(base.shape, 0, dtypes.int64), writers, indices)
        read = nodes.gather(winners, indices).eq(writers).where(read, 0)
    return nodes.scatter(ctx, nodes.full(read.shape, 0, ctx.dtype), indices), read, *[None] * len(indices)


_x = UPat.var("x")

structural_rules = PatternMatcher(
    [
        (UPat(Ops.RESHAPE, src=(_x,)), lambda ctx, x: (nodes.reshape(ctx, x.shape),), "reshape"),
        (UPat(Ops.EXPAND, src=(_x,)), lambda ctx, x: (nodes.sum_to(ctx, x.shape),), "expand"),
        (UPat(Ops.FLIP, name="y"), lambda ctx, y: (nodes.flip(ctx, y.arg),), "flip"),
        (UPat(Ops.PERMUTE, name="y"), _permute),
        (UPat((Ops.SHRINK, Ops.PAD), name="y"), _spans),
        (UPat((Ops.WINDOW, Ops.SPREAD), name="y"), _windows),
        (UPat(Ops.CONCAT, name="y"), _concat),
        (UPat(Ops.REDUCE, name="y"), _sum),
        (UPat(Ops.REDUCE, name="y"), _extremum),
        (UPat(Ops.REDUCE, name="y"), _product),
        (UPat(Ops.CUMULATIVE, name="y"), _running_sum),
        (UPat(Ops.CUMULATIVE, name="y"), _running_product),
        (UPat(Ops.GATHER, name="y"), _gather),
        (UPat(Ops.SCATTER, name="y"), _scatter),
        (UPat(Ops.STORED, name="y"), lambda ctx, y: (ctx, *[None] * len(y.src[1:])), "stored"),
        (UPat(Ops.CHECK), lambda ctx: (ctx, None), "check"),
        (UPat(Ops.LEAF), lambda ctx: (ctx,), "leaf"),
    ]
)
