"""Removes what only gradients need: a composite becomes its decomposition, and LEAF and DETACH their source."""

from jitgrad.ir.opcodes import Ops
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat

lower_composites = PatternMatcher(
    [
        (UPat(Ops.COMPOSITE, name="node"), lambda node: node.arg.decompose(*node.src), "decompose"),
        (UPat(Ops.RESULT, src=(UPat(Ops.SINK, name="all"),), name="one"), lambda all, one: all.src[one.arg], "pick"),
        (UPat((Ops.LEAF, Ops.DETACH), src=(UPat.var("value"),)), lambda value: value, "strip_gradient_marker"),
    ]
)
"""The matcher that replaces each composite by its decomposition, and drops the marks that only gradients need."""
