"""The shape of each operation's result, given its sources and payload."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from jitgrad.ir.opcodes import ELEMENTWISE, Ops
from jitgrad.ir.payloads import Index, Shape

if TYPE_CHECKING:
    from jitgrad.ir.uop import UOp


def element_count(shape: Shape) -> Index:
    count: Index = 1
    for extent in shape:
        count = count * extent
    return count


def with_extent(shape: Shape, axis: int, extent: Index) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _broadcast(src: tuple[UOp, ...], _: Any = None) -> Shape:
    shape: Shape = ()
    for source in src:
        other = source.shape
        if not shape:
            shape = other
        elif other and other != shape:
            pairs = zip_longest(reversed(shape), reversed(other), fillvalue=1)
            shape = tuple(b if a == 1 else a for a, b in pairs)[::-1]
    return shape


def _result(src: tuple[UOp, ...], number: int) -> Shape:
    if src[0].op is Ops.KERNEL:
        return src[0].arg.results[number].shape  # type: ignore[no-any-return]
    return src[0].arg.result_shape(number) if src[0].op is Ops.COMPOSITE else src[0].src[number].shape


BROADCASTING = ELEMENTWISE | {Ops.AFFINE, Ops.IDIV, Ops.IMOD, Ops.LOAD}

SHAPE_RULES: dict[Ops, Callable[[tuple[UOp, ...], Any], Shape]] = {
    **dict.fromkeys(Ops, lambda src, arg: ()),
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys((Ops.BUFFER, Ops.PARAM, Ops.COMPOSITE, Ops.VARIABLE), lambda src, arg: arg.shape),
    **dict.fromkeys((Ops.INSTRUCTION, Ops.COLLECTIVE), lambda src, arg: arg.shape),
    **dict.fromkeys((Ops.IOTA, Ops.RESHAPE, Ops.EXPAND), lambda src, arg: arg),
    **dict.fromkeys(
        (Ops.FLIP, Ops.CUMULATIVE, Ops.SCATTER, Ops.CHECK, Ops.STORED, Ops.LEAF, Ops.DETACH, Ops.SHUFFLE),
        lambda src, arg: src[0].shape,
    ),
    **dict.fromkeys((Ops.SHRINK, Ops.PAD), lambda src, arg: tuple(span.extent for span in arg)),
    **dict.fromkeys((Ops.WINDOW, Ops.SPREAD), lambda src, arg: with_extent(src[0].shape, arg.axis, arg.extent)),
    Ops.PERMUTE: lambda src, arg: tuple(src[0].shape[axis] for axis in arg),
    Ops.REDUCE: lambda src, arg: tuple(1 if axis in arg.axes else n for axis, n in enumerate(src[0].shape)),
    Ops.CONCAT: lambda src, arg: with_extent(src[0].shape, arg, sum(source.shape[arg] for source in src)),
    Ops.GATHER: lambda src, arg: _broadcast(src[1:]),
    Ops.RESULT: _result,
}
