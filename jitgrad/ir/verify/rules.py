"""What each operation demands of its sources and payload, at every level. A rule that fails raises BrokenRule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

from jitgrad.ir import dtypes
from jitgrad.ir.affine import upper
from jitgrad.ir.opcodes import COMPARISONS, MOVEMENT, Ops
from jitgrad.ir.payloads import (
    Call,
    Function,
    Index,
    Shape,
)
from jitgrad.ir.shapes import element_count, with_extent
from jitgrad.ir.tiles import Loop
from jitgrad.ir.uop import UOp, toposort
from jitgrad.ir.verify.forms import FORMS, MEMORIES, STATEMENTS, UNIFORM, check_form, require


def _same_dtype(*nodes: UOp) -> None:
    require(all(node.dtype is nodes[0].dtype for node in nodes), "mixes dtypes")


def _indices(*nodes: UOp) -> None:
    require(all(node.dtype is dtypes.int64 for node in nodes), "needs int64 indices")


def _condition(node: UOp) -> None:
    require(node.dtype is dtypes.bool, "needs a bool condition")


def _axes(axes: Sequence[int], node: UOp) -> None:
    require(len(set(axes)) == len(axes) and all(0 <= axis < len(node.shape) for axis in axes), "has bad axes")


def _may_fit(last: Index, count: Index, extent: Index) -> bool:
    """False only where `count` places, of which `last` is the furthest, certainly leave an axis."""
    return not (upper(-count) < 0 and upper(extent - 1 - last) < 0)


def _select(node: UOp) -> None:
    _condition(node.src[0])
    _same_dtype(node, *node.src[1:])


def _expand(node: UOp) -> None:
    source = node.src[0].shape
    require(len(source) in (0, len(node.shape)), "changes the rank")
    require(all(old in (1, new) for old, new in zip(source, node.shape, strict=False)), "repeats an axis other than 1")


def _spans(node: UOp) -> None:
    require(len(node.arg) == len(node.src[0].shape), "needs one span for each axis")
    shorter, longer = (node, node.src[0]) if node.op is Ops.SHRINK else (node.src[0], node)
    for span, count, extent in zip(node.arg, shorter.shape, longer.shape, strict=True):
        require(span.step > 0 and upper(span.start) >= 0, "has a span that starts or runs backwards")
        require(_may_fit(span.start + span.step * (count - 1), count, extent), "has a span outside the longer side")


def _window(node: UOp) -> None:
    window = node.arg
    _axes((window.axis, window.taps), node.src[0])
    require(window.stride > 0 and window.dilation > 0, "needs a positive stride and dilation")
    windows, whole = (node, node.src[0]) if node.op is Ops.WINDOW else (node.src[0], node)
    count, taps = windows.shape[window.axis], windows.shape[window.taps]
    last = window.stride * (count - 1) + window.dilation * (taps - 1)
    require(_may_fit(last, count * taps, whole.shape[window.axis]), "has a window outside the axis")


def _reducer(node: UOp, op: Ops, axes: int) -> None:
    if op is Ops.ARGMAX and node.op in (Ops.REDUCE, Ops.FOLD):
        require(axes == 1 and node.dtype is dtypes.int64, "finds an int64 place along one axis")
    else:
        require(op in (Ops.ADD, Ops.MUL, Ops.MAX, Ops.MIN, Ops.AND, Ops.OR), f"cannot reduce with {op.name}")
        require(node.dtype.kind in FORMS[op].kinds, f"cannot reduce this dtype with {op.name}")
        _same_dtype(node, node.src[0])


def _reduction(node: UOp) -> None:
    axes = node.arg.axes
    _axes(axes, node)
    require(list(axes) == sorted(axes), "has unsorted axes")
    require(node.op is Ops.REDUCE or len(axes) == 1, "runs along one axis")
    _reducer(node, node.arg.op, len(axes))


def _concat(node: UOp) -> None:
    _axes((node.arg,), node.src[0])
    _same_dtype(node, *node.src)
    require(len({with_extent(each.shape, node.arg, 1) for each in (node, *node.src)}) == 1, "joins unlike shapes")


def one_shape(nodes: Iterable[UOp]) -> None:
    require(len({node.shape for node in nodes} - {()}) <= 1, "needs sources of one shape, or of none")


def _indexed(node: UOp) -> None:
    data = 1 if node.op is Ops.GATHER else 2
    _same_dtype(node, *node.src[:data])
    _indices(*node.src[data:])
    require(len(node.src) - data == len(node.src[0].shape), "needs one index for each axis")
    require(node.arg is None or (node.arg is Ops.ADD and node.dtype is not dtypes.bool), "sets, or adds numbers")
    one_shape(node.src[1:])


def _lone_bool(node: UOp) -> None:
    _condition(node)
    require(element_count(node.shape) == 1, "needs a condition of one element")


def _types(nodes: Iterable[UOp]) -> list[tuple[dtypes.DType, Shape]]:
    return [(node.dtype, node.shape) for node in nodes]


def _closed(function: Function, operands: Sequence[UOp]) -> None:
    require(_types(function.params) == _types(operands), "has a function whose parameters are unlike its sources")
    numbers = [param.arg.number for param in function.params if param.op is Ops.PARAM]
    require(numbers == list(range(len(operands))), "has a function whose parameters are out of order")
    inputs = {node for node in toposort(function.results) if node.op in (Ops.PARAM, Ops.BUFFER)}
    require(inputs <= set(function.params), "has a function that reads more than its parameters")


def _while(node: UOp) -> None:
    condition, body = node.arg.condition, node.arg.body
    _closed(condition, node.src)
    _closed(body, node.src)
    require(len(condition.results) == 1, "needs one condition")
    _lone_bool(condition.results[0])
    require(_types(body.results) == _types(node.src[: len(body.results)]), "changes the dtype or shape of its state")


def _result(node: UOp) -> None:
    loop = node.src[0]
    require(loop.op in (Ops.WHILE, Ops.LOOP, Ops.KERNEL) or isinstance(loop.arg, Call), "reads a loop or a call")
    if loop.op is Ops.LOOP:
        carried = Loop.of(loop).carried
    elif loop.op is Ops.KERNEL:
        carried = loop.arg.results
    else:
        carried = (loop.arg.body if loop.op is Ops.WHILE else loop.arg.function).results
    require(0 <= node.arg < len(carried), "reads a value that the loop does not carry")
    _same_dtype(node, carried[node.arg])


def _affine(node: UOp) -> None:
    _indices(node, *node.src)
    used = {place for _, places in node.arg[1] for place in places}
    require(used == set(range(len(node.src))), "has terms that do not match its atoms")


def _access(node: UOp) -> None:
    memory, index = node.src[:2]
    value, mask = (node, node.src[2]) if node.op is Ops.LOAD else node.src[2:4]
    require(memory.op in MEMORIES, "needs a memory as its first source")
    _indices(index)
    _condition(mask)
    _same_dtype(memory, value)


def _binder(node: UOp) -> None:
    """Each range is distinct, and its extent uses only ranges that are bound before it."""
    ranges = node.src[1:] if node.op is Ops.SCAN else node.bound_ranges
    require(all(each.op is Ops.RANGE for each in ranges) and len(set(ranges)) == len(ranges), "needs distinct ranges")
    for place, each in enumerate(ranges):
        require(each.src[0].ranges.isdisjoint(ranges[place:]), "binds a range after one whose extent uses it")
    if node.op is Ops.STORE:
        require(0 <= node.arg.ordered <= len(ranges), "orders more ranges than it has")
    else:
        _reducer(node, node.arg, len(ranges))


def _loop(node: UOp) -> None:
    require((len(node.src) - 4) % 3 == 0, "needs three sources for each carried value")
    loop = Loop.of(node)
    variables = (loop.counter, *loop.carried)
    require(all(each.op is Ops.VARIABLE for each in variables), "counts and carries in VARIABLEs")
    require(len(set(variables)) == len(variables), "binds a variable twice")
    require(_types((loop.counter, loop.start, loop.stop)) == [(dtypes.int64, ())] * 3, "counts in lone int64s")
    require(_types(loop.initial) == _types(loop.carried) == _types(loop.following), "changes a carried value's type")
    require(loop.body.op in STATEMENTS, "needs a statement as its body")


def _after(node: UOp) -> None:
    require(node.src[0].op in MEMORIES, "needs a memory as its first source")
    require(
        all(each.op in (*STATEMENTS, Ops.INSTRUCTION, Ops.VARIABLE) for each in node.src[1:]),
        "follows statements or variables",
    )
    _same_dtype(node, node.src[0])


def broadcasts(node: UOp) -> None:
    for extents in zip_longest(*(reversed(source.shape) for source in node.src), fillvalue=1):
        require(len(set(extents) - {1}) <= 1, "has sources that do not broadcast")


Rule = Callable[[UOp], None]

EVERY_LEVEL: list[tuple[Iterable[Ops], Rule]] = [
    (Ops, check_form),
    (UNIFORM, lambda node: _same_dtype(node, *node.src)),
    (COMPARISONS, lambda node: _same_dtype(*node.src)),
    ((*MOVEMENT, Ops.CHECK, Ops.STORED, Ops.LEAF, Ops.DETACH, Ops.SHUFFLE), lambda n: _same_dtype(n, n.src[0])),
    ((Ops.SIZE, Ops.IOTA, Ops.RANGE, Ops.IDIV, Ops.IMOD), lambda node: _indices(node, *node.src)),
    ((Ops.WHERE, Ops.RARELY), _select),
    ((Ops.BITCAST,), lambda node: require(node.dtype.bits == node.src[0].dtype.bits, "changes the size of elements")),
    ((Ops.LOOKUP,), lambda node: require(node.src[0].dtype is dtypes.int32, "needs an int32 index")),
    ((Ops.IOTA,), lambda node: require(node.shape and set(node.shape[1:]) <= {1}, "needs a shape (n, 1, ...)")),
    ((Ops.RESHAPE,), lambda n: require(element_count(n.shape) == element_count(n.src[0].shape), "changes the size")),
    ((Ops.PERMUTE,), lambda n: require(sorted(n.arg) == list(range(len(n.src[0].shape))), "needs each axis once")),
    ((Ops.EXPAND,), _expand),
    ((Ops.SHRINK, Ops.PAD), _spans),
    ((Ops.FLIP,), lambda node: _axes(node.arg, node)),
    ((Ops.WINDOW, Ops.SPREAD), _window),
    ((Ops.REDUCE, Ops.CUMULATIVE), _reduction),
    ((Ops.CONCAT,), _concat),
    ((Ops.GATHER, Ops.SCATTER), _indexed),
    ((Ops.CHECK,), lambda node: _lone_bool(node.src[1])),
    ((Ops.COLLECTIVE,), lambda node: _same_dtype(node, node.src[-1])),
    ((Ops.WHILE,), _while),
    ((Ops.RESULT,), _result),
    ((Ops.AFFINE,), _affine),
    ((Ops.LOAD, Ops.STORE), _access),
    ((Ops.STORE, Ops.FOLD, Ops.SCAN), _binder),
    ((Ops.LOOP,), _loop),
    ((Ops.AFTER,), _after),
    ((Ops.SHUFFLE,), lambda node: require(_types(node.src[1:]) == [(dtypes.int64, ())], "needs a lone int64 lane")),
]
