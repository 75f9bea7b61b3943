"""Takes a function, and gives it with other extents. A run-time size can also stand for a constant, as its bits."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from jitgrad.ir import dtypes
from jitgrad.ir.affine import evaluate, node_of, size
from jitgrad.ir.dtypes import DType
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Function, Index, Span
from jitgrad.ir.uop import UOp, toposort

Change = Callable[[Index], Any]
Make = Callable[[UOp, Sequence[Any], Any], Any]
"""Takes a node, what was made of its sources, and its new payload."""

_PAYLOADS: dict[Ops, Callable[[Any, Change], Any]] = {
    **dict.fromkeys((Ops.IOTA, Ops.RESHAPE, Ops.EXPAND), lambda shape, change: tuple(map(change, shape))),
    **dict.fromkeys((Ops.PARAM, Ops.COMPOSITE), lambda arg, change: replace(arg, shape=tuple(map(change, arg.shape)))),
    **dict.fromkeys((Ops.WINDOW, Ops.SPREAD), lambda window, change: replace(window, extent=change(window.extent))),
    **dict.fromkeys(
        (Ops.SHRINK, Ops.PAD),
        lambda spans, change: tuple(Span(change(span.start), span.step, change(span.extent)) for span in spans),
    ),
}


def with_extents(function: Function, change: Change, make: Make) -> Function:
    """The order of the visits depends only on the form of the graph. They include the functions that it calls."""
    made: dict[UOp, Any] = {}
    for node in toposort(function.params + function.results):
        arg = _PAYLOADS[node.op](node.arg, change) if node.op in _PAYLOADS else node.arg
        for field in fields(arg) if node.op in (Ops.COMPOSITE, Ops.WHILE) else ():
            if isinstance(inner := getattr(arg, field.name), Function):
                arg = replace(arg, **{field.name: with_extents(inner, change, make)})
            elif isinstance(inner, tuple) and inner and isinstance(inner[0], Function):
                arg = replace(arg, **{field.name: tuple(with_extents(each, change, make) for each in inner)})
        made[node] = make(node, [made[source] for source in node.src], arg)
    return Function(tuple(map(made.__getitem__, function.params)), tuple(map(made.__getitem__, function.results)))


def bits_of(constant: UOp) -> int:
    """The value of a CONST as an int64, which a run-time size can carry."""
    if constant.dtype.is_float:
        return int(struct.unpack("q", struct.pack("d", constant.arg))[0])
    return int(dtypes.int64.convert(constant.arg))


def carrier(name: str) -> UOp:
    """A run-time size that carries any constant."""
    return node_of(size(name, -(2**63), 2**63 - 1))


def from_bits(bits: UOp, dtype: DType) -> UOp:
    return bits.bitcast(dtypes.float64 if dtype.is_float else dtypes.int64).cast(dtype)


def with_sizes(function: Function, sizes: Mapping[str, int]) -> Function:
    """The function for these values of its run-time sizes."""

    def make(node: UOp, sources: Sequence[UOp], arg: Any) -> UOp:
        return UOp.const(node.dtype, sizes[arg.name]) if node.op is Ops.SIZE else node.replace(src=sources, arg=arg)

    return with_extents(function, lambda extent: evaluate(extent, sizes), make)
