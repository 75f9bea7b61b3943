"""The rules of each level. Each verifier returns nothing, or raises CompilerError naming the node and the rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from jitgrad.errors import CompilerError
from jitgrad.ir import dtypes
from jitgrad.ir.affine import Affine, upper
from jitgrad.ir.blocks import limit_faults, meeting_faults
from jitgrad.ir.instructions import Instruction
from jitgrad.ir.opcodes import COMPARISONS, ELEMENTWISE, GRAPH_OPS, MATHS, MOVEMENT, SCHEDULE_OPS, TILE_OPS, Ops
from jitgrad.ir.payloads import (
    Call,
    Composite,
    Function,
    Index,
    Memory,
    Param,
    Reduction,
    Shape,
    Size,
    TileProgram,
    Transfer,
    Variable,
    WhileLoop,
    Window,
    Write,
)
from jitgrad.ir.printer import format_type
from jitgrad.ir.shapes import element_count, with_extent
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import Loop, TileKernel
from jitgrad.ir.uop import UOp, toposort
from jitgrad.ir.variables import free_variables


class _BrokenRule(Exception):
    """What is wrong with a node. The level adds which node it is."""


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise _BrokenRule(rule)


_FLOATS, _INTEGERS = ("float",), ("int", "uint")
_NUMBERS, _BITS = _FLOATS + _INTEGERS, ("bool", *_INTEGERS)
_VALUES, _VOID = ("bool", *_NUMBERS), ("void",)
_STATEMENTS = (Ops.STORE, Ops.PREFETCH, Ops.BARRIER, Ops.LOOP, Ops.BLOCK)
_MEMORIES = (Ops.MEMORY, Ops.AFTER)


class _Form(NamedTuple):
    """How many sources an operation takes, the kinds of dtype that it works on, and the type of its payload."""

    sources: int
    kinds: tuple[str, ...] = _VALUES
    payload: type | tuple[type, ...] = type(None)
    or_more: bool = False


_UNIFORM: dict[Ops, _Form] = {
    **dict.fromkeys((*MATHS, Ops.SQRT, Ops.FLOOR, Ops.CEIL, Ops.TRUNC, Ops.ROUND), _Form(1, _FLOATS)),
    **dict.fromkeys((Ops.DIV, Ops.COPYSIGN, Ops.ATAN2, Ops.HYPOT, Ops.SCALE), _Form(2, _FLOATS)),
    **dict.fromkeys((Ops.NEG, Ops.ABS), _Form(1, _NUMBERS)),
    **dict.fromkeys((Ops.ADD, Ops.SUB, Ops.MUL, Ops.FLOORDIV, Ops.MOD, Ops.POW), _Form(2, _NUMBERS)),
    **dict.fromkeys((Ops.MAX, Ops.MIN), _Form(2)),
    **dict.fromkeys((Ops.AND, Ops.OR, Ops.XOR), _Form(2, _BITS)),
    **dict.fromkeys((Ops.SHL, Ops.SHR), _Form(2, _INTEGERS)),
    Ops.NOT: _Form(1, _BITS),
    Ops.FMA: _Form(3, _FLOATS),
    **dict.fromkeys((Ops.EXPONENT, Ops.MANTISSA, Ops.RSQRT_ESTIMATE, Ops.EXP2_ESTIMATE), _Form(1, _FLOATS)),
}
"""The elementwise operations whose sources and result all have one dtype."""

_FORMS: dict[Ops, _Form] = {
    **_UNIFORM,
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


def _form(node: UOp) -> None:
    form = _FORMS[node.op]
    if len(node.src) != form.sources:
        _require(
            form.or_more and len(node.src) > form.sources, f"takes {'at least ' * form.or_more}{form.sources} sources"
        )
    _require(node.dtype.kind in form.kinds, "cannot have this dtype")
    _require(isinstance(node.arg, form.payload), "has a payload of the wrong type")
    _require(all(isinstance(n, Affine) or (type(n) is int and n >= 0) for n in node.shape), "has a bad extent")
    if node.op not in (Ops.SINK, Ops.BLOCK, Ops.LOOP, Ops.AFTER, Ops.RESULT, Ops.INSTRUCTION, Ops.KERNEL):
        operands = node.src[node.op in (Ops.LOAD, Ops.STORE, Ops.PREFETCH) :]
        _require(all(map(_is_value, operands)), "reads a statement or a memory as a value")


def _is_value(node: UOp) -> bool:
    return node.dtype is not dtypes.void and node.op not in _MEMORIES


def _same_dtype(*nodes: UOp) -> None:
    _require(all(node.dtype is nodes[0].dtype for node in nodes), "mixes dtypes")


def _indices(*nodes: UOp) -> None:
    _require(all(node.dtype is dtypes.int64 for node in nodes), "needs int64 indices")


def _condition(node: UOp) -> None:
    _require(node.dtype is dtypes.bool, "needs a bool condition")


def _axes(axes: Sequence[int], node: UOp) -> None:
    _require(len(set(axes)) == len(axes) and all(0 <= axis < len(node.shape) for axis in axes), "has bad axes")


def _may_fit(last: Index, count: Index, extent: Index) -> bool:
    """False only where `count` places, of which `last` is the furthest, certainly leave an axis."""
    return not (upper(-count) < 0 and upper(extent - 1 - last) < 0)


def _select(node: UOp) -> None:
    _condition(node.src[0])
    _same_dtype(node, *node.src[1:])


def _expand(node: UOp) -> None:
    source = node.src[0].shape
    _require(len(source) in (0, len(node.shape)), "changes the rank")
    _require(all(old in (1, new) for old, new in zip(source, node.shape, strict=False)), "repeats an axis other than 1")


def _spans(node: UOp) -> None:
    _require(len(node.arg) == len(node.src[0].shape), "needs one span for each axis")
    shorter, longer = (node, node.src[0]) if node.op is Ops.SHRINK else (node.src[0], node)
    for span, count, extent in zip(node.arg, shorter.shape, longer.shape, strict=True):
        _require(span.step > 0 and upper(span.start) >= 0, "has a span that starts or runs backwards")
        _require(_may_fit(span.start + span.step * (count - 1), count, extent), "has a span outside the longer side")


def _window(node: UOp) -> None:
    window = node.arg
    _axes((window.axis, window.taps), node.src[0])
    _require(window.stride > 0 and window.dilation > 0, "needs a positive stride and dilation")
    windows, whole = (node, node.src[0]) if node.op is Ops.WINDOW else (node.src[0], node)
    count, taps = windows.shape[window.axis], windows.shape[window.taps]
    last = window.stride * (count - 1) + window.dilation * (taps - 1)
    _require(_may_fit(last, count * taps, whole.shape[window.axis]), "has a window outside the axis")


def _reducer(node: UOp, op: Ops, axes: int) -> None:
    if op is Ops.ARGMAX and node.op in (Ops.REDUCE, Ops.FOLD):
        _require(axes == 1 and node.dtype is dtypes.int64, "finds an int64 place along one axis")
    else:
        _require(op in (Ops.ADD, Ops.MUL, Ops.MAX, Ops.MIN, Ops.AND, Ops.OR), f"cannot reduce with {op.name}")
        _require(node.dtype.kind in _FORMS[op].kinds, f"cannot reduce this dtype with {op.name}")
        _same_dtype(node, node.src[0])


def _reduction(node: UOp) -> None:
    axes = node.arg.axes
    _axes(axes, node)
    _require(list(axes) == sorted(axes), "has unsorted axes")
    _require(node.op is Ops.REDUCE or len(axes) == 1, "runs along one axis")
    _reducer(node, node.arg.op, len(axes))


def _concat(node: UOp) -> None:
    _axes((node.arg,), node.src[0])
    _same_dtype(node, *node.src)
    _require(len({with_extent(each.shape, node.arg, 1) for each in (node, *node.src)}) == 1, "joins unlike shapes")


def _one_shape(nodes: Iterable[UOp]) -> None:
    _require(len({node.shape for node in nodes} - {()}) <= 1, "needs sources of one shape, or of none")


def _indexed(node: UOp) -> None:
    data = 1 if node.op is Ops.GATHER else 2
    _same_dtype(node, *node.src[:data])
    _indices(*node.src[data:])
    _require(len(node.src) - data == len(node.src[0].shape), "needs one index for each axis")
    _require(node.arg is None or (node.arg is Ops.ADD and node.dtype is not dtypes.bool), "sets, or adds numbers")
    _one_shape(node.src[1:])


def _lone_bool(node: UOp) -> None:
    _condition(node)
    _require(element_count(node.shape) == 1, "needs a condition of one element")


def _types(nodes: Iterable[UOp]) -> list[tuple[dtypes.DType, Shape]]:
    return [(node.dtype, node.shape) for node in nodes]


def _closed(function: Function, operands: Sequence[UOp]) -> None:
    _require(_types(function.params) == _types(operands), "has a function whose parameters are unlike its sources")
    numbers = [param.arg.number for param in function.params if param.op is Ops.PARAM]
    _require(numbers == list(range(len(operands))), "has a function whose parameters are out of order")
    inputs = {node for node in toposort(function.results) if node.op in (Ops.PARAM, Ops.BUFFER)}
    _require(inputs <= set(function.params), "has a function that reads more than its parameters")
    verify_graph(function.results)


def _while(node: UOp) -> None:
    condition, body = node.arg.condition, node.arg.body
    _closed(condition, node.src)
    _closed(body, node.src)
    _require(len(condition.results) == 1, "needs one condition")
    _lone_bool(condition.results[0])
    _require(_types(body.results) == _types(node.src[: len(body.results)]), "changes the dtype or shape of its state")


def _result(node: UOp) -> None:
    loop = node.src[0]
    _require(loop.op in (Ops.WHILE, Ops.LOOP, Ops.KERNEL) or isinstance(loop.arg, Call), "reads a loop or a call")
    if loop.op is Ops.LOOP:
        carried = Loop.of(loop).carried
    elif loop.op is Ops.KERNEL:
        carried = loop.arg.results
    else:
        carried = (loop.arg.body if loop.op is Ops.WHILE else loop.arg.function).results
    _require(0 <= node.arg < len(carried), "reads a value that the loop does not carry")
    _same_dtype(node, carried[node.arg])


def _affine(node: UOp) -> None:
    _indices(node, *node.src)
    used = {place for _, places in node.arg[1] for place in places}
    _require(used == set(range(len(node.src))), "has terms that do not match its atoms")


def _access(node: UOp) -> None:
    memory, index = node.src[:2]
    value, mask = (node, node.src[2]) if node.op is Ops.LOAD else node.src[2:4]
    _require(memory.op in _MEMORIES, "needs a memory as its first source")
    _indices(index)
    _condition(mask)
    _same_dtype(memory, value)


def _binder(node: UOp) -> None:
    """Each range is distinct, and its extent uses only ranges that are bound before it."""
    ranges = node.src[1:] if node.op is Ops.SCAN else node.bound_ranges
    _require(all(each.op is Ops.RANGE for each in ranges) and len(set(ranges)) == len(ranges), "needs distinct ranges")
    for place, each in enumerate(ranges):
        _require(each.src[0].ranges.isdisjoint(ranges[place:]), "binds a range after one whose extent uses it")
    if node.op is Ops.STORE:
        _require(0 <= node.arg.ordered <= len(ranges), "orders more ranges than it has")
    else:
        _reducer(node, node.arg, len(ranges))


def _loop(node: UOp) -> None:
    _require((len(node.src) - 4) % 3 == 0, "needs three sources for each carried value")
    loop = Loop.of(node)
    variables = (loop.counter, *loop.carried)
    _require(all(each.op is Ops.VARIABLE for each in variables), "counts and carries in VARIABLEs")
    _require(len(set(variables)) == len(variables), "binds a variable twice")
    _require(_types((loop.counter, loop.start, loop.stop)) == [(dtypes.int64, ())] * 3, "counts in lone int64s")
    _require(_types(loop.initial) == _types(loop.carried) == _types(loop.following), "changes a carried value's type")
    _require(loop.body.op in _STATEMENTS, "needs a statement as its body")


def _after(node: UOp) -> None:
    _require(node.src[0].op in _MEMORIES, "needs a memory as its first source")
    _require(
        all(each.op in (*_STATEMENTS, Ops.INSTRUCTION, Ops.VARIABLE) for each in node.src[1:]),
        "follows statements or variables",
    )
    _same_dtype(node, node.src[0])


def _broadcasts(node: UOp) -> None:
    for extents in zip_longest(*(reversed(source.shape) for source in node.src), fillvalue=1):
        _require(len(set(extents) - {1}) <= 1, "has sources that do not broadcast")


_Rule = Callable[[UOp], None]

_EVERY_LEVEL: list[tuple[Iterable[Ops], _Rule]] = [
    (Ops, _form),
    (_UNIFORM, lambda node: _same_dtype(node, *node.src)),
    (COMPARISONS, lambda node: _same_dtype(*node.src)),
    ((*MOVEMENT, Ops.CHECK, Ops.STORED, Ops.LEAF, Ops.DETACH, Ops.SHUFFLE), lambda n: _same_dtype(n, n.src[0])),
    ((Ops.SIZE, Ops.IOTA, Ops.RANGE, Ops.IDIV, Ops.IMOD), lambda node: _indices(node, *node.src)),
    ((Ops.WHERE, Ops.RARELY), _select),
    ((Ops.BITCAST,), lambda node: _require(node.dtype.bits == node.src[0].dtype.bits, "changes the size of elements")),
    ((Ops.LOOKUP,), lambda node: _require(node.src[0].dtype is dtypes.int32, "needs an int32 index")),
    ((Ops.IOTA,), lambda node: _require(node.shape and set(node.shape[1:]) <= {1}, "needs a shape (n, 1, ...)")),
    ((Ops.RESHAPE,), lambda n: _require(element_count(n.shape) == element_count(n.src[0].shape), "changes the size")),
    ((Ops.PERMUTE,), lambda n: _require(sorted(n.arg) == list(range(len(n.src[0].shape))), "needs each axis once")),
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
    ((Ops.SHUFFLE,), lambda node: _require(_types(node.src[1:]) == [(dtypes.int64, ())], "needs a lone int64 lane")),
]


class _Level:
    def __init__(self, name: str, ops: frozenset[Ops], own: list[tuple[Iterable[Ops], _Rule]]) -> None:
        self.name = name
        self.rules: dict[Ops, list[_Rule]] = {op: [] for op in ops}
        for applies_to, rule in _EVERY_LEVEL + own:
            for op in ops.intersection(applies_to):
                self.rules[op].append(rule)

    def verify(self, nodes: Iterable[UOp]) -> None:
        for node in nodes:
            try:
                _require(node.op in self.rules, "does not belong to this level")
                for rule in self.rules[node.op]:
                    rule(node)
            except _BrokenRule as broken:
                raise self.error(f"{_describe(node)} {broken}") from None

    def error(self, problem: str) -> CompilerError:
        return CompilerError(f"invalid {self.name}: {problem}")


def _describe(node: UOp) -> str:
    payload = "" if node.arg is None or isinstance(node.arg, WhileLoop | Call | TileProgram) else f" with {node.arg!r}"
    origin = f" from {node.origin.file}:{node.origin.line}" if node.origin else ""
    return f"{node.op.name}({', '.join(map(format_type, node.src))}) -> {format_type(node)}{payload}{origin}"


_GRAPH = _Level("graph", GRAPH_OPS, [(ELEMENTWISE, lambda node: _one_shape(node.src))])
_SCHEDULE = _Level(
    "kernel", SCHEDULE_OPS, [((Ops.MEMORY,), lambda node: _require(node.arg.space == "global", "is not global"))]
)
_TILE = _Level(
    "tile program",
    TILE_OPS,
    [
        (TILE_OPS, lambda node: _require(all(isinstance(n, int) for n in node.shape), "has a run-time shape")),
        ((*ELEMENTWISE, Ops.AFFINE, Ops.IDIV, Ops.IMOD, Ops.LOAD, Ops.STORE), _broadcasts),
    ],
)


def verify_graph(roots: Sequence[UOp]) -> None:
    _GRAPH.verify(toposort(roots))


def verify_kernel(sink: UOp) -> None:
    _SCHEDULE.verify(sink.toposort())
    if sink.op is not Ops.SINK or any(store.op not in (Ops.STORE, Ops.KERNEL) for store in sink.src):
        raise _SCHEDULE.error("the root is not a SINK of STOREs")
    if sink.ranges:
        raise _SCHEDULE.error(f"no FOLD or STORE binds range {min(free.arg for free in sink.ranges)}")


def verify_tiles(kernel: TileKernel, target: Target | None = None) -> None:
    """With a target, also check that the kernel fits its limits."""
    nodes = kernel.body.toposort()
    _TILE.verify(nodes)
    if kernel.body.op not in _STATEMENTS:
        raise _TILE.error("the body is not a statement")
    if free := free_variables(nodes)[kernel.body] - {kernel.task}:
        raise _TILE.error(f"no LOOP binds variable {min(variable.arg.name for variable in free)}")
    for node in nodes:
        from_outside = node.op is Ops.SIZE or (node.op is Ops.MEMORY and node.arg.space == "global")
        if from_outside and node not in kernel.arguments:
            raise _TILE.error(f"{_describe(node)} is not among the arguments")
    for fault in chain(meeting_faults(kernel, nodes), limit_faults(kernel, nodes, target) if target else ()):
        raise _TILE.error(fault)
