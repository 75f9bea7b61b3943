"""Takes a function and arguments, some of which hold a whole batch. Gives its results for that batch, as nodes.

A value is batched if it has one axis more than the node that it stands for, and that axis comes first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jitgrad.autodiff.collectives import batch_collective
from jitgrad.autodiff.composites import composite_rules
from jitgrad.ir import Ops, UOp
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.payloads import Call, Function, Index, Shape, Span
from jitgrad.ir.uop import sink, toposort
from jitgrad.ops import nodes
from jitgrad.ops.collectives import Collective
from jitgrad.ops.contraction import Contraction
from jitgrad.ops.control import (
    Branch,
    Checkpoint,
    Scan,
    call,
    function_of,
    inline,
    is_stacked,
    launch,
    params_like,
    repeat,
)
from jitgrad.ops.custom import Custom
from jitgrad.ops.manipulation import swapaxes
from jitgrad.ops.neural.convolution import Convolution, TransposedConvolution
from jitgrad.ops.ordering import Order
from jitgrad.rewrite import graph_rewrite
from jitgrad.rewrite.composites import lower_composites
from jitgrad.rewrite.simplify.values import may_raise

Rule = Callable[[UOp, list[UOp], Index], UOp]
"""Takes a node, the values of its sources, of which some are batched, and the batch's size. A SINK groups several."""


def batch(function: Function, arguments: Sequence[UOp], size: Index) -> list[UOp]:
    """A result that is the same throughout the batch is not batched."""
    values = dict(zip(function.params, arguments, strict=True))
    for node in toposort(function.results):
        if node in values:
            continue
        sources = [values[source] for source in node.src]
        if node.op is Ops.RESULT and sources[0].op is Ops.SINK:
            values[node] = sources[0].src[node.arg]
        elif any(map(is_stacked, sources, node.src)):
            rule = batching_rules.get(type(node.arg)) or batching_rules.get(node.op, _one_by_one)
            values[node] = rule(node, sources, size).made_for(node)
        else:
            values[node] = node.replace(src=sources)
    return [values[result] for result in function.results]


def batched(value: UOp, like: UOp, size: Index) -> UOp:
    """`value`, repeated for the batch unless it is batched."""
    return nodes.expand(value, (size, *like.shape))


def _operands(values: Sequence[UOp], likes: Sequence[UOp], shape: Shape) -> list[UOp]:
    """As the sources of an elementwise node of a batched shape."""
    pairs = zip(values, likes, strict=True)
    return [nodes.along(x, shape, 0) if is_stacked(x, like) else nodes.operand(x, shape) for x, like in pairs]


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _with_payload(change: Callable[[UOp, Index], object]) -> Rule:
    """The rule of an operation that needs only another payload, once all its sources are batched."""

    def rule(node: UOp, sources: list[UOp], size: Index) -> UOp:
        whole = [batched(value, like, size) for value, like in zip(sources, node.src, strict=True)]
        return node.replace(src=whole, arg=change(node, size))

    return rule


def _elementwise(node: UOp, sources: list[UOp], size: Index) -> UOp:
    return node.replace(src=_operands(sources, node.src, (size, *node.shape)))


def _gather(node: UOp, sources: list[UOp], size: Index) -> UOp:
    shape = (size, *node.shape)
    members = [nodes.positions(shape, 0)] if is_stacked(sources[0], node.src[0]) else []
    return nodes.gather(sources[0], members + _operands(sources[1:], node.src[1:], shape))


def _scatter(node: UOp, sources: list[UOp], size: Index) -> UOp:
    shape = (size, *max((source.shape for source in node.src[1:]), key=len))
    values, *indices = _operands(sources[1:], node.src[1:], shape)
    base = batched(sources[0], node, size)
    return node.replace(src=(base, nodes.expand(values, shape), nodes.positions(shape, 0), *indices))


def _contraction(node: UOp, sources: list[UOp], size: Index) -> UOp:
    old = node.arg
    label = ("batch", len(old.left) + len(old.right) + len(old.result))  # each nested batch makes this number grow
    left, right = ((label,) * stacked for stacked in map(is_stacked, sources, node.src))
    operation = Contraction((size, *node.shape), left + old.left, right + old.right, (label, *old.result))
    return node.replace(src=sources, arg=operation)


def _convolution(node: UOp, sources: list[UOp], size: Index) -> UOp:
    """Under shared weights, a batch of batches of images is one batch."""
    if any(map(is_stacked, sources[1:], node.src[1:])):
        return _composite(node, sources, size)
    count = size * node.shape[0]
    images = nodes.reshape(sources[0], (count, *node.src[0].shape[1:]))
    joined = node.replace(src=(images, *sources[1:]), arg=replace(node.arg, shape=(count, *node.shape[1:])))
    return nodes.reshape(joined, (size, *node.shape))


def _alone(node: UOp) -> Function:
    """The function that is this one operation."""
    params = params_like(node.src)
    if isinstance(node.arg, Call):
        return Function(params, tuple(call(node.arg, params)))
    if node.op is Ops.KERNEL:
        return Function(params, tuple(launch(node.arg, params)))
    if node.op is Ops.WHILE:
        return Function(params, tuple(repeat(node.arg.condition, node.arg.body, params)))
    return Function(params, (node.replace(src=params),))


def _grouped(node: UOp, results: Sequence[UOp]) -> UOp:
    return sink(results) if node.dtype.kind == "void" else results[0]


def _one_by_one(node: UOp, sources: list[UOp], size: Index) -> UOp:
    return _grouped(node, call(Scan((size,), _alone(node), 0), sources))


def _can_run_idly(*functions: Function) -> bool:
    """Whether they may also run for members that do not ask for it: they check no index and cannot loop for ever."""
    return not any(may_raise(graph_rewrite(sink(each.results), lower_composites)) for each in functions)


@dataclass(frozen=True)
class Mapped(Call):
    """A function of one composite, over a batch of `shape[0]`. It keeps that composite's own gradient rule in force."""

    def result_shape(self, number: int) -> Shape:
        return self.shape + self.function.results[number].shape

    def decompose(self, *sources: UOp) -> UOp:
        (size,), params, first = self.shape, self.function.params, self.function.results[0]
        operation = (first.src[0] if first.op is Ops.RESULT else first).arg
        if not isinstance(operation, Branch):
            inside = operation.decompose(*params)
            results = inside.src if inside.op is Ops.SINK else (inside,)
        elif _can_run_idly(operation.function, operation.otherwise):
            results = tuple(map(params[0].where, operation.function.results, operation.otherwise.results))
        else:
            return sink(call(Scan(self.shape, self.function, 0), sources))
        values = batch(Function(params, results), sources, size)
        return sink(batched(value, like, size) for value, like in zip(values, results, strict=True))


def _composite(node: UOp, sources: list[UOp], size: Index) -> UOp:
    function = _alone(node)
    (alone, *_) = function.results
    if isinstance(node.arg, Call) or (node.dtype.is_float and composite_rules.rewrite(alone, alone) is not None):
        return _grouped(node, call(Mapped((size,), function), sources))
    return batch(Function(function.params, (node.arg.decompose(*function.params),)), sources, size)[0]


def _function(function: Function, like: Sequence[UOp], size: Index) -> Function:
    return function_of(lambda params: batch(function, params, size), like)


def _steady(body: Function, like: Sequence[UOp], carried: int, size: Index) -> tuple[Function, list[UOp]]:
    """A loop's body over a batch, and its arguments. What it carries is batched from the start if it ever would be."""
    like = list(like)
    while True:
        function = _function(body, like, size)
        if not (growing := [n for n in range(carried) if is_stacked(function.results[n], like[n])]):
            carries = (nodes.expand(new, old.shape) for new, old in zip(function.results[:carried], like, strict=False))
            return Function(function.params, (*carries, *function.results[carried:])), like
        for number in growing:
            like[number] = batched(like[number], body.params[number], size)


def _scan(node: UOp, sources: list[UOp], size: Index) -> UOp:
    scan, like, sources = node.arg, list(sources), list(sources)
    for number, (value, old, param) in enumerate(zip(like, node.src, scan.function.params, strict=True)):
        if is_stacked(old, param):
            sources[number] = swapaxes(value, 0, 1) if is_stacked(value, old) else value
            like[number] = nodes.full(sources[number].shape[1:], 0, value.dtype)
    body, like = _steady(scan.function, like, scan.carried, size)
    results = call(replace(scan, function=body), like[: scan.carried] + sources[scan.carried :])
    for number in range(scan.carried, len(results)):
        if is_stacked(body.results[number], scan.function.results[number]):
            results[number] = swapaxes(results[number], 0, 1)
    return sink(results)


def _while(node: UOp, sources: list[UOp], size: Index) -> UOp:
    """Where the members disagree on the condition, the loop runs until the last is done, and the others stand still."""
    condition, body = node.arg.condition, node.arg.body
    steady, starts = _steady(body, sources, len(body.results), size)
    if not (test := _function(condition, starts, size)).results[0].shape:
        return sink(repeat(test, steady, starts))
    if not _can_run_idly(condition, body):
        return _one_by_one(node, sources, size)
    (going,) = inline(condition, body.params)
    guarded = Function(body.params, tuple(map(going.where, body.results, body.params)))
    steady, starts = _steady(guarded, sources, len(body.results), size)
    test = function_of(lambda params: [nodes.reduce_all(Ops.OR, *batch(condition, params, size))], starts)
    return sink(repeat(test, steady, starts))


def _branch(node: UOp, sources: list[UOp], size: Index) -> UOp:
    if sources[0].shape:
        return _composite(node, sources, size)
    first, second = (_function(each, sources, size) for each in (node.arg.function, node.arg.otherwise))
    shapes = [max(a.shape, b.shape, key=len) for a, b in zip(first.results, second.results, strict=True)]
    first, second = (replace(each, results=tuple(map(nodes.expand, each.results, shapes))) for each in (first, second))
    return sink(call(Branch((), first, second), sources))


def _checkpoint(node: UOp, sources: list[UOp], size: Index) -> UOp:
    return sink(call(Checkpoint((), _function(node.arg.function, sources, size)), sources))


def _custom(node: UOp, sources: list[UOp], size: Index) -> UOp:
    """The same operation over the whole batch, so that its lowerings and its gradient stay in force."""
    old = node.arg

    def whole(function: Function, params: Sequence[UOp]) -> list[UOp]:
        return [batched(x, like, size) for x, like in zip(batch(function, params, size), function.results, strict=True)]

    def backward(params: Sequence[UOp]) -> list[UOp]:
        shares = zip(whole(old.gradient, params), sources, strict=False)
        return [nodes.sum_to(share, source.shape) for share, source in shares]

    function, *lowerings = (function_of(partial(whole, each), sources) for each in (old.function, *old.lowerings))
    gradient = old.gradient and function_of(backward, [*sources, *function.results * 2])
    return sink(call(replace(old, function=function, gradient=gradient, lowerings=tuple(lowerings)), sources))


batching_rules: dict[Ops | type, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((Ops.DETACH, Ops.STORED), lambda node, sources, size: node.replace(src=sources)),
    Ops.RESHAPE: lambda node, sources, size: nodes.reshape(sources[0], (size, *node.shape)),
    Ops.EXPAND: lambda node, sources, size: nodes.along(sources[0], (size, *node.shape), 0),
    Ops.PERMUTE: _with_payload(lambda node, size: (0, *_shifted(node.arg))),
    Ops.FLIP: _with_payload(lambda node, size: _shifted(node.arg)),
    Ops.CONCAT: _with_payload(lambda node, size: node.arg + 1),
    **dict.fromkeys((Ops.SHRINK, Ops.PAD), _with_payload(lambda node, size: (Span(0, 1, size), *node.arg))),
    **dict.fromkeys(
        (Ops.WINDOW, Ops.SPREAD),
        _with_payload(lambda node, size: replace(node.arg, axis=node.arg.axis + 1, taps=node.arg.taps + 1)),
    ),
    **dict.fromkeys(
        (Ops.REDUCE, Ops.CUMULATIVE), _with_payload(lambda node, size: replace(node.arg, axes=_shifted(node.arg.axes)))
    ),
    Ops.GATHER: _gather,
    Ops.SCATTER: _scatter,
    Ops.CHECK: lambda node, sources, size: nodes.check(sources[0], sources[1], node.arg),
    Ops.COMPOSITE: _composite,
    Ops.WHILE: _while,
    Contraction: _contraction,
    **dict.fromkeys((Convolution, TransposedConvolution), _convolution),
    Order: _with_payload(lambda node, size: replace(node.arg, shape=(size, *node.shape))),
    Scan: _scan,
    Branch: _branch,
    Checkpoint: _checkpoint,
    Custom: _custom,
    Collective: batch_collective,
}
"""By the class of a node's payload, or else by its operation. Any other node runs once for each member, in a scan."""
