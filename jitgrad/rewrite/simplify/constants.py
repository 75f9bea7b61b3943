"""Rules for values that are known at compile time, and for reductions that have nothing to combine."""

from __future__ import annotations

from jitgrad.ir.affine import lower
from jitgrad.ir.interpreter.elementwise import fold_constants
from jitgrad.ir.opcodes import ELEMENTWISE, GRAPH_OPS, Ops
from jitgrad.ir.payloads import identity
from jitgrad.ir.uop import UOp
from jitgrad.rewrite.matcher import PatternMatcher
from jitgrad.rewrite.pattern import UPat
from jitgrad.rewrite.simplify.values import chosen, constant_of, expanded, filled, scalar_of


def empty_tensor(node: UOp) -> UOp | None:
    return filled(node, 0) if 0 in node.shape else None


def fold_elementwise(node: UOp) -> UOp | None:
    if node.shape or any(source.op is not Ops.CONST for source in node.src):
        return None
    return UOp.const(node.dtype, fold_constants(node, node.src))


def known_condition(node: UOp, condition: UOp) -> UOp:
    return expanded(node.src[1 if condition.arg else 2], node.shape)


def pad_of_zeros(node: UOp, x: UOp) -> UOp | None:
    return filled(node, 0) if scalar_of(x) is UOp.const(x.dtype, 0) else None


def scatter_of_nothing(node: UOp) -> UOp | None:
    empty = any(0 in source.shape for source in node.src[1:])
    return chosen(node, node.src[0], node) if empty else None


def reduce_nothing(node: UOp, x: UOp) -> UOp | None:
    if all(x.shape[axis] != 0 for axis in node.arg.axes):
        return None
    return filled(node, 0 if node.arg.op is Ops.ARGMAX else identity(node.arg.op, node.dtype))


def reduce_constant(node: UOp, x: UOp) -> UOp | None:
    op, value = node.arg.op, constant_of(x)
    if value is None or op is Ops.ARGMAX:
        return None
    if value == identity(op, node.dtype):
        return filled(node, identity(op, node.dtype))
    repeats_freely = op not in (Ops.ADD, Ops.MUL) and all(lower(x.shape[axis]) > 0 for axis in node.arg.axes)
    return filled(node, value) if repeats_freely else None


def reduce_unit_axes(node: UOp, x: UOp) -> UOp | None:
    if node.arg.op is Ops.ARGMAX or any(x.shape[axis] != 1 for axis in node.arg.axes):
        return None
    starts_from_zero = node.op is Ops.REDUCE and node.arg.op is Ops.ADD  # which turns -0.0 into 0.0
    return x + 0 if starts_from_zero else x


_x = UPat.var("x")

constant_rules = PatternMatcher(
    [
        (UPat(GRAPH_OPS - {Ops.CONST}, name="node"), empty_tensor),
        (UPat(ELEMENTWISE, name="node"), fold_elementwise),
        (UPat.cvar("condition").where(UPat(), UPat()).named("node"), known_condition),
        (UPat((Ops.PAD, Ops.SPREAD), src=(_x,), name="node"), pad_of_zeros),
        (UPat(Ops.SCATTER, name="node"), scatter_of_nothing),
        (UPat(Ops.REDUCE, src=(_x,), name="node"), reduce_nothing),
        (UPat(Ops.REDUCE, src=(_x,), name="node"), reduce_constant),
        (UPat((Ops.REDUCE, Ops.CUMULATIVE), src=(_x,), name="node"), reduce_unit_axes),
    ]
)
