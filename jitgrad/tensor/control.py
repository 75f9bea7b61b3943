"""`while_loop`: takes two Python functions, traces each once, and gives one node that loops in native code."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from jitgrad import ops
from jitgrad.errors import TracingError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Function, Param, WhileLoop
from jitgrad.tensor.conversion import node_of
from jitgrad.tensor.eager import realize
from jitgrad.tensor.handle import operand_node, wrap
from jitgrad.tensor.mode import changed_mode, current_mode
from jitgrad.tensor.outline import CARRIERS, Outline, Variation
from jitgrad.tensor.random import draw
from jitgrad.tensor.scalars import concrete
from jitgrad.tensor.scopes import Draws, Scope, StandIn, View, stand_in
from jitgrad.tensor.tokens import Leaf, buffer_node
from jitgrad.tensor.trees import StructureError, leaves, with_leaves

_variation_of = lru_cache(maxsize=256)(lambda _structure: Variation())


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """`while cond_fun(state): state = body_fun(state)`, from `init_val`, which is a tensor or a container of them.

    The state keeps its structure, shapes and dtypes. The body may read any tensor, assign to it, and draw at random.
    """
    outer = current_mode().scope
    key, counter = stand_in(dtypes.uint64, ()), stand_in(dtypes.uint64, ())
    scope = Scope(outer.ledger if outer else None, Draws(key, counter), in_loop=True)
    try:
        starts = [node_of(leaf) for leaf in leaves(init_val)]
        count = len(starts)
        carried = {stand_in(start.dtype, start.shape): start for start in starts}  # type: ignore[arg-type]
        with changed_mode(scope=scope):
            condition, nexts = _trace(scope, cond_fun, body_fun, init_val, list(carried))
        written = _written_views(scope)
        carried |= {view.stand_in: operand_node(view.original) for view in written}
        nexts += [view.local._graph() for view in written]
        # The outside gives the loop one draw, as the key of a sequence of its own.
        captured = {view.stand_in: operand_node(view.original) for view in scope.views.values()}
        if scope.draws.taken:
            outer_key, outer_counter = map(operand_node, draw())
            captured[key] = ops.integers(outer_key, outer_counter, 0, 2**64 - 1, (), dtypes.uint64)
            carried[counter] = UOp.const(dtypes.uint64, 0)
            nexts.append(counter + scope.draws.taken)
    finally:
        scope.close()
    loop = _loop(condition, nexts, carried, captured)
    finals = [wrap(UOp(Ops.RESULT, node.dtype, (loop,), number), outer) for number, node in enumerate(carried)]
    del loop, carried, captured, starts  # or what they hold would be stored, as if the user held it
    realize(*finals[: count + len(written)])
    for view, final in zip(written, finals[count:], strict=False):
        view.original._local()._rebind(final._graph())
    return with_leaves(init_val, finals[:count])


def _trace(
    scope: Scope, cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], like: Any, state: list[UOp]
) -> tuple[UOp, list[UOp]]:
    tensors = [wrap(node, scope) for node in state]
    answer = cond_fun(with_leaves(like, tensors))
    condition = node_of(answer)
    if condition.dtype is not dtypes.bool or any(extent != 1 for extent in condition.shape):
        found = f"{condition.dtype} of shape {condition.shape}"
        raise TypeError(f"while_loop: the condition must give a single bool, not {found}")
    if _written_views(scope) or any(each._graph() is not node for each, node in zip(tensors, state, strict=True)):
        raise TracingError("while_loop: the condition cannot assign to tensors; only the body can")
    result = body_fun(with_leaves(like, tensors))
    try:
        values = leaves(result, like)
    except StructureError as error:
        raise TypeError(f"while_loop: the body must return the structure of the state: {error}") from None
    return ops.reshape(condition, ()), [
        _next_value(*each) for each in zip(range(len(state)), values, state, strict=True)
    ]


def _next_value(number: int, value: Any, old: UOp) -> UOp:
    is_weak = type(concrete(value)) in (bool, int, float) and ops.result_type(old, concrete(value)) is old.dtype
    new = node_of(value, old.dtype if is_weak else None)
    if new.dtype is not old.dtype or new.shape != old.shape:
        raise TypeError(
            f"while_loop: value {number} of the state is {old.dtype} of shape {old.shape}, but the body turns it into "
            f"{new.dtype} of shape {new.shape}"
        )
    return new


def _written_views(scope: Scope) -> list[View]:
    for view in scope.views.values():
        untouched = not view.gradient_written or (view.local._grad is None and scope.read_gradient(view.local) is None)
        if not untouched or isinstance(view.local._token, Leaf) != isinstance(view.token, Leaf):
            raise TracingError("while_loop: `.grad` and `requires_grad` must be the same after the body as before it")
    return [view for view in scope.views.values() if view.written]


def _loop(condition: UOp, nexts: list[UOp], carried: dict[UOp, UOp], captured: dict[UOp, UOp]) -> UOp:
    """Close both graphs over the same parameters. Constants that have been seen to change are captured too."""
    outline = Outline([condition, *nexts])
    varying = _variation_of(outline.structure).observe(outline.scalars)
    varying = tuple(number for number in varying if isinstance(outline.scalars[number], UOp))
    closed = outline.close([outline.places[node] for node in (condition, *nexts)], varying)

    sources = list(carried.values())
    numbers = {node: number for number, node in enumerate(carried)}
    inputs = [outline.nodes[place] for place in outline.inputs]
    for node, buffer in zip(inputs, outline.buffers, strict=True):
        if node not in numbers:
            numbers[node] = len(sources)
            sources.append(captured.get(node) or (node if isinstance(buffer, StandIn) else buffer_node(buffer)))
    order = [*[numbers[node] for node in inputs], *range(len(sources), len(sources) + len(varying))]
    sources += [UOp.const(CARRIERS[each.dtype][0], each.arg) for each in map(outline.scalars.__getitem__, varying)]
    params = tuple(UOp(Ops.PARAM, node.dtype, (), Param(number, node.shape)) for number, node in enumerate(sources))
    renumbered = {param: params[number] for param, number in zip(closed.params, order, strict=True)}
    results = UOp(Ops.SINK, dtypes.void, closed.results).substitute(renumbered).src
    return UOp(Ops.WHILE, dtypes.void, sources, WhileLoop(Function(params, results[:1]), Function(params, results[1:])))
