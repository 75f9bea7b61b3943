"""The form of each operation: how many sources it takes, the dtypes that it works on, and the type of its payload."""

from __future__ import annotations

from typing import NamedTuple

from jitgrad.ir import dtypes
from jitgrad.ir.affine import Affine
from jitgrad.ir.instructions import Instruction
from jitgrad.ir.opcodes import COMPARISONS, MATHS, Ops
from jitgrad.ir.payloads import (
    Composite,
    Memory,
    Param,
    Reduction,
    Size,
    TileProgram,
    Transfer,
    Variable,
    WhileLoop,
    Window,
    Write,
)
from jitgrad.ir.uop import UOp


class BrokenRule(Exception):
    """What is wrong with a node. The level adds which node it is."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise BrokenRule(rule)


_FLOATS, _INTEGERS = ("float",), ("int", "uint")
_NUMBERS, _BITS = _FLOATS + _INTEGERS, ("bool", *_INTEGERS)
_VALUES, _VOID = ("bool", *_NUMBERS), ("void",)
STATEMENTS = (Ops.STORE, Ops.PREFETCH, Ops.BARRIER, Ops.LOOP, Ops.BLOCK)
MEMORIES = (Ops.MEMORY, Ops.AFTER)


class _Form(NamedTuple):
    """How many sources an operation takes, the kinds of dtype that it works on, and the type of its payload."""

    sources: int
    kinds: tuple[str, ...] = _VALUES
    payload: type | tuple[type, ...] = type(None)
    or_more: bool = False


UNIFORM: dict[Ops, _Form] = {
    **dict.fromkeys((*MATHS, Ops.SQRT, Ops.FLOOR, Ops.CEIL, Ops.TRUNC, Ops.ROUND), _Form(1, _FLOATS)),
    **dict.fromkeys((Ops.DIV, Ops.COPYSIGN, Ops.ATAN2, Ops.HYPOT, Ops.SCALE), _Form(2, _FLOATS)),
    **dict.fromkeys((Ops.NEG, Ops.ABS), _Form(1, _NUMBERS)),
    **dict.fromkeys((Ops.ADD, Ops.SUB, Ops.MUL, Ops.FLOORDIV, Ops.MOD, Ops.POW), _Form(2, _NUMBERS)),
    **dict.fromkeys((Ops.MAX, Ops.MIN), _Form(2)),
    **dict.fromkeys((Ops.AND, Ops.OR, Ops.XOR), _Form(2, _BITS)),
    **dict.fromkeys((Ops.SHL, Ops.SHR, Ops.PAIR_DOT), _Form(2, _INTEGERS)),
    Ops.NOT: _Form(1, _BITS),
    Ops.FMA: _Form(3, _FLOATS),
    **dict.fromkeys((Ops.EXPONENT, Ops.MANTISSA, Ops.RSQRT_ESTIMATE, Ops.EXP2_ESTIMATE), _Form(1, _FLOATS)),
}
"""The elementwise operations whose sources and result all have one dtype."""

FORMS: dict[Ops, _Form] = {
    **UNIFORM,
    **dict.fromkeys(COMPARISONS, _Form(2, ("bool",))),
    **dict.fromkeys((Ops.CAST, Ops.BITCAST, Ops.DETACH), _Form(1)),
    **dict.fromkeys((Ops.WHERE, Ops.RARELY, Ops.LOAD), _Form(3)),
    **dict.fromkeys((Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND, Ops.SHRINK, Ops.PAD, Ops.FLIP), _Form(1, payload=tuple)),
    **dict.fromkeys((Ops.WINDOW, Ops.SPREAD), _Form(1, payload=Window)),
    **dict.fromkeys((Ops.REDUCE, Ops.CUMULATIVE), _Form(1, payload=Reduction)),
    **dict.fromkeys((Ops.IDIV, Ops.IMOD, Ops.SHUFFLE), _Form(2)),
    **dict.fromkeys((Ops.SINK, Ops.BLOCK), _Form(0, _VOID, or_more=True)),
    **dict.fromkeys((Ops.GATHER, Ops.AFTER), _Form(1, or_more=True)),
    **dict.fromkeys((Ops.CONST, Ops.BUFFER), _Form(0, payload=object)),
    **dict.fromkeys((Ops.RANGE, Ops.RESULT), _Form(1, payload=int)),
    Ops.LOOKUP: _Form(1, _FLOATS, tuple),
    Ops.PARAM: _Form(0, payload=Param),
    Ops.SIZE: _Form(0, payload=Size),
    Ops.IOTA: _Form(0, payload=tuple),
    Ops.CONCAT: _Form(1, payload=int, or_more=True),
    Ops.SCATTER: _Form(2, payload=(Ops, type(None)), or_more=True),
    Ops.CHECK: _Form(2, payload=str),
    Ops.COMPOSITE: _Form(0, _VALUES + _VOID, Composite, or_more=True),
    Ops.WHILE: _Form(0, _VOID, WhileLoop, or_more=True),
    Ops.KERNEL: _Form(0, _VOID, TileProgram, or_more=True),
    Ops.LEAF: _Form(1, payload=object),
    Ops.STORED: _Form(1, payload=str, or_more=True),
    Ops.COLLECTIVE: _Form(1, payload=Transfer, or_more=True),
    Ops.PREFETCH: _Form(2, _VOID),
    Ops.THREAD: _Form(0, _INTEGERS, int),
    Ops.BARRIER: _Form(0, _VOID, int),
    Ops.INSTRUCTION: _Form(0, _VOID + _FLOATS, Instruction, or_more=True),
    Ops.AFFINE: _Form(1, payload=tuple, or_more=True),
    Ops.MEMORY: _Form(0, payload=Memory),
    Ops.STORE: _Form(4, _VOID, Write, or_more=True),
    Ops.FOLD: _Form(1, payload=Ops, or_more=True),
    Ops.SCAN: _Form(2, payload=Ops),
    Ops.VARIABLE: _Form(0, payload=Variable),
    Ops.LOOP: _Form(4, _VOID, or_more=True),
}


def check_form(node: UOp) -> None:
    form = FORMS[node.op]
    if len(node.src) != form.sources:
        require(
            form.or_more and len(node.src) > form.sources, f"takes {'at least ' * form.or_more}{form.sources} sources"
        )
    require(node.dtype.kind in form.kinds, "cannot have this dtype")
    require(isinstance(node.arg, form.payload), "has a payload of the wrong type")
    require(all(isinstance(n, Affine) or (type(n) is int and n >= 0) for n in node.shape), "has a bad extent")
    if node.op not in (Ops.SINK, Ops.BLOCK, Ops.LOOP, Ops.AFTER, Ops.RESULT, Ops.INSTRUCTION, Ops.KERNEL):
        operands = node.src[node.op in (Ops.LOAD, Ops.STORE, Ops.PREFETCH) :]
        require(all(map(_is_value, operands)), "reads a statement or a memory as a value")


def _is_value(node: UOp) -> bool:
    return node.dtype is not dtypes.void and node.op not in MEMORIES
