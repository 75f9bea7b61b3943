"""If, Loop and Scan. Each becomes one node if its shapes stay the same, and is otherwise followed step by step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from jitgrad import ops
from jitgrad.ir import UOp, dtypes
from jitgrad.ir.affine import TRUE
from jitgrad.ir.payloads import Function, Index
from jitgrad.onnx.extents import at_most, fitted, same
from jitgrad.onnx.operators.common import item, scalar
from jitgrad.onnx.records import Graph, Operator
from jitgrad.onnx.translation import MISFITS, Step
from jitgrad.ops import nodes
from jitgrad.ops.control import Branch, Scan, call, function_of, inline, repeat

MAX_UNROLLED = 1024
"""Each step that is followed adds its kernels to the program, so more would take minutes to compile."""

_Advance = Callable[..., list[Any]]


def _like(values: Sequence[Any], models: Sequence[Any]) -> list[UOp]:
    """The values, which must have the dtypes and shapes of the models."""
    values = [fitted(value, model.shape) for value, model in zip(values, models, strict=True) if type(value) is UOp]
    if [(each.dtype, each.shape) for each in values] != [(each.dtype, each.shape) for each in models]:
        raise ValueError("the values change their shapes")
    return list(values)


def _if(step: Step, condition: UOp, then_branch: Graph, else_branch: Graph) -> tuple[Any, ...]:
    def both(_: UOp) -> list[UOp]:
        first, second = step.run(then_branch, ()), step.run(else_branch, ())
        if not all(type(each) is UOp for each in first):
            raise ValueError("a sequence cannot be chosen at run time")
        return [*first, *_like(second, first)]

    if step.known(condition) is None:
        with suppress(*MISFITS):
            function, captured = step.function(both, [holds := scalar(condition)])
            count = len(then_branch.outputs)
            sides = (Function(function.params, side) for side in (function.results[:count], function.results[count:]))
            return tuple(call(Branch((), *sides), [holds, *captured]))
    return tuple(step.run(then_branch if step.integer(condition) else else_branch, ()))


def _unrolled(advance: _Advance, state: Sequence[Any], goes_on: Callable[[int, Sequence[Any]], bool]) -> list[Any]:
    """`advance` takes a step's number and the state. It gives the next state, and then the rows that are stacked."""
    rows: list[list[UOp]] = []
    while goes_on(number := len(rows), state):
        if number == MAX_UNROLLED:
            raise ValueError(f"it changes its shapes or draws at random, and so can take only {MAX_UNROLLED} steps")
        results = advance(number, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    if not rows:
        return [*state, *(nodes.full((0, *row.shape), 0, row.dtype) for row in advance(0, *state)[len(state) :])]
    return [*state, *(ops.stack(_like(column, column[:1] * len(column))) for column in zip(*rows, strict=True))]


def _compiled_loop(step: Step, advance: _Advance, state: list[Any], limit: UOp) -> list[UOp]:
    """The state starts with the condition. A loop that stacks rows or has a gradient needs its number of steps."""

    def build(number: UOp, *values: UOp) -> list[UOp]:
        results = advance(number, *values)
        return [number + 1, *_like(results[: len(values)], values), *results[len(values) :]]

    starts = [UOp.const(dtypes.int64, 0), *state]
    function, captured = step.function(build, starts)
    sources, carried = [*starts, *captured], len(starts)
    if function.results[1] is TRUE:
        count = state[0].where(limit.maximum(0), 0)
    if function.results[1] is not TRUE or step.known(count) is None:
        condition = function_of(lambda params: [params[1] & (params[0] < params[-1])], [*sources, limit])
        body = function_of(lambda params: inline(function, params[:-1])[:carried], [*sources, limit])
        finals = repeat(condition, body, [*sources, limit])
        if len(function.results) == carried and not any(source.tracked for source in sources):
            return finals[1:]
        count = count if function.results[1] is TRUE else finals[0]
    return call(Scan((step.length(count),), function, carried), sources)[1:]


def _loop(
    step: Step, trips: UOp | None = None, condition: UOp | None = None, *state: Any, body: Graph
) -> tuple[Any, ...]:
    if trips is None and condition is None:
        raise ValueError("it has neither a count nor a condition, and so never ends")

    def advance(number: UOp | int, _: UOp, *values: Any) -> list[Any]:
        counter = number if isinstance(number, UOp) else UOp.const(dtypes.int64, number)
        holds, *results = step.run(body, [counter, nodes.expand(TRUE, (condition or TRUE).shape), *values])
        return [TRUE if condition is None else step.translation.folded(scalar(holds)), *results]

    starts = [TRUE if condition is None else scalar(condition), *state]
    limit = UOp.const(dtypes.int64, dtypes.int64.highest) if trips is None else scalar(trips)
    with suppress(*MISFITS):
        return tuple(_compiled_loop(step, advance, starts, limit)[1:])
    (most,) = step.indices(limit)
    return tuple(_unrolled(advance, starts, lambda n, now: at_most(n + 1, most) and bool(step.integer(now[0])))[1:])


def _scanned(step: Step, body: Graph, state: Sequence[UOp], stacks: Sequence[UOp]) -> list[UOp]:
    def build(*values: UOp) -> list[UOp]:
        results = step.run(body, values)
        return [*_like(results[: len(state)], state), *results[len(state) :]]

    def advance(number: int, *values: UOp) -> list[UOp]:
        return step.run(body, [*values, *(item(stack, number) for stack in stacks)])

    length: Index = stacks[0].shape[0]
    if not all(same(stack.shape[0], length) for stack in stacks):
        raise ValueError(f"its inputs have the lengths {[stack.shape[0] for stack in stacks]}")
    stacks = [nodes.narrow(stack, 0, 0, length) for stack in stacks]
    with suppress(*MISFITS):
        function, captured = step.function(build, [*state, *(nodes.full(x.shape[1:], 0, x.dtype) for x in stacks)])
        return call(Scan((length,), function, len(state)), [*state, *stacks, *captured])
    return _unrolled(advance, state, lambda number, _: at_most(number + 1, length))


def _scan(
    step: Step,
    *inputs: Any,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[UOp, ...]:
    """In version 8, all values had a batch axis, and came after an input for the samples' lengths."""

    def scan(*values: UOp) -> list[UOp]:
        carried = len(values) - num_scan_inputs
        layouts: Iterable[Any] = itertools.zip_longest(
            values[carried:], scan_input_axes, scan_input_directions, fillvalue=0
        )
        stacks = [nodes.flip(ops.moveaxis(x, axis, 0), (0,) * backward) for x, axis, backward in layouts]
        results = _scanned(step, body, values[:carried], stacks)
        layouts = itertools.zip_longest(results[carried:], scan_output_axes, scan_output_directions, fillvalue=0)
        rows = (ops.moveaxis(nodes.flip(x, (0,) * backward), 0, axis) for x, axis, backward in layouts)
        return [*results[:carried], *rows]

    if step.version > 8:
        return tuple(scan(*inputs))
    samples = [scan(*sample) for sample in zip(*map(ops.unstack, inputs[1:]), strict=True)]
    return tuple(map(ops.stack, zip(*samples, strict=True)))


OPERATORS: dict[str, Operator] = {"If": _if, "Loop": _loop, "Scan": _scan}
