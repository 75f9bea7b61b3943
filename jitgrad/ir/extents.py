"""Takes a function. Gives it with other extents, wherever its nodes' payloads hold one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from jitgrad.ir.affine import evaluate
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
        made[node] = make(node, [made[source] for source in node.src], arg)
    return Function(tuple(map(made.__getitem__, function.params)), tuple(map(made.__getitem__, function.results)))


def with_sizes(function: Function, sizes: Mapping[str, int]) -> Function:
    """The function for these values of its run-time sizes."""

    def make(node: UOp, sources: Sequence[UOp], arg: Any) -> UOp:
        return UOp.const(node.dtype, sizes[arg.name]) if node.op is Ops.SIZE else node.replace(src=sources, arg=arg)

    return with_extents(function, lambda extent: evaluate(extent, sizes), make)
