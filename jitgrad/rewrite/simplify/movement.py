"""Rules that remove and merge movement operations, and that keep EXPAND above the arithmetic."""

from __future__ import annotations

from jitgrad.ir.opcodes import ELEMENTWISE, Ops
from jitgrad.ir.payloads import Span
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat
from jitgrad.rewrite.simplify.values import expanded, may_raise, scalar_of


def unchanged_shape(node: UOp, x: UOp) -> UOp | None:
    return x if node.shape == x.shape else None


def unchanged_order(node: UOp, x: UOp) -> UOp | None:
    return x if list(node.arg) == sorted(node.arg) else None


def flip_of_unit_axes(node: UOp, x: UOp) -> UOp | None:
    return x if all(x.shape[axis] == 1 for axis in node.arg) else None


def merge_shapes(outer: UOp, inner: UOp) -> UOp:
    return outer.replace(src=inner.src)


def merge_permutes(outer: UOp, inner: UOp) -> UOp:
    return inner.replace(arg=tuple(inner.arg[axis] for axis in outer.arg))


def merge_flips(outer: UOp, inner: UOp) -> UOp:
    return inner.replace(arg=tuple(sorted(set(outer.arg) ^ set(inner.arg))))


def merge_spans(outer: UOp, inner: UOp) -> UOp:
    """A place on the shortest side goes through the near spans, and then the far ones, to the longest side."""
    near, far = (outer, inner) if outer.op is Ops.SHRINK else (inner, outer)
    axes = zip(near.arg, far.arg, outer.shape, strict=True)
    return inner.replace(arg=tuple(Span(b.start + b.step * a.start, a.step * b.step, n) for a, b, n in axes))


def shrink_undoes_pad(outer: UOp, inner: UOp) -> UOp | None:
    same = all((a.start, a.step) == (b.start, b.step) for a, b in zip(outer.arg, inner.arg, strict=True))
    return inner.src[0] if same and outer.shape == inner.src[0].shape else None


def move_uniform(node: UOp, x: UOp) -> UOp | None:
    scalar = scalar_of(x)
    return None if scalar is None else expanded(scalar, node.shape)


def drop_empty_parts(node: UOp) -> UOp | None:
    parts = [part for part in node.src if part.shape[node.arg] != 0 or may_raise(part)]
    return parts[0] if len(parts) == 1 else node.replace(src=parts) if 0 < len(parts) < len(node.src) else None


def compute_before_expand(node: UOp) -> UOp | None:
    """Work on the small tensors, along the axes that every source repeats."""
    if not node.shape or any(source.shape and source.op is not Ops.EXPAND for source in node.src):
        return None
    small = [source.src[0] if source.shape else source for source in node.src]
    shape = node.replace(src=small).shape
    if shape == node.shape:
        return None
    return expanded(node.replace(src=[expanded(each, shape) if each.shape else each for each in small]), node.shape)


def bare_scalars(node: UOp) -> UOp | None:
    """A source without axes needs no EXPAND where another source gives the shape."""
    for source in node.src:
        if source.op is Ops.EXPAND and not source.src[0].shape:
            bare = node.replace(src=[scalar_of(each) or each for each in node.src])
            return bare if bare.shape == node.shape else None
    return None


def _over(*ops: Ops) -> UPat:
    return UPat(ops, src=(UPat.var("x"),), name="node")


def _pair(outer: Ops, inner: Ops | None = None) -> UPat:
    return UPat(outer, src=(UPat(inner or outer, name="inner"),), name="outer")


movement_rules = PatternMatcher(
    [
        (_over(Ops.RESHAPE, Ops.EXPAND, Ops.SHRINK, Ops.PAD), unchanged_shape),
        (_over(Ops.PERMUTE), unchanged_order),
        (_over(Ops.FLIP), flip_of_unit_axes),
        (_pair(Ops.RESHAPE), merge_shapes, "merge_reshapes"),
        (_pair(Ops.EXPAND), merge_shapes, "merge_expands"),
        (_pair(Ops.PERMUTE), merge_permutes),
        (_pair(Ops.FLIP), merge_flips),
        (_pair(Ops.SHRINK), merge_spans, "merge_shrinks"),
        (_pair(Ops.PAD), merge_spans, "merge_pads"),
        (_pair(Ops.SHRINK, Ops.PAD), shrink_undoes_pad),
        (_over(Ops.RESHAPE, Ops.PERMUTE, Ops.SHRINK, Ops.FLIP, Ops.WINDOW), move_uniform),
        (UPat(Ops.CONCAT, name="node"), drop_empty_parts),
        (UPat(ELEMENTWISE, name="node"), compute_before_expand),
        (UPat(ELEMENTWISE, name="node"), bare_scalars),
    ]
)
