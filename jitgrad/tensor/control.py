"""`while_loop`: takes two Python functions, traces each once, and gives one node that loops in native code."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from jitgrad import ops
from jitgrad.errors import TracingError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Function, Param, WhileLoop
from jitgrad.tensor.conversion import term_of
from jitgrad.tensor.eager import realize
from jitgrad.tensor.graphs import CARRIERS, Graph, Variation
from jitgrad.tensor.handle import wrap
from jitgrad.tensor.mode import ModeChange, current_mode
from jitgrad.tensor.operations import Bundle, apply, placeholder
from jitgrad.tensor.placement import common_device, free_device
from jitgrad.tensor.random import draw
from jitgrad.tensor.scalars import concrete
from jitgrad.tensor.scopes import Draws, Scope, View
from jitgrad.tensor.terms import Role, Term, stand_in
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
        starts = [term_of(leaf) for leaf in leaves(init_val)]
        count = len(starts)
        carried = {stand_in(start.kind.dtype, start.shape, start.kind.device): start for start in starts}
        with ModeChange(scope=scope):
            condition, nexts = _trace(scope, cond_fun, body_fun, init_val, list(carried))
        written = _written_views(scope)
        carried |= {view.stand_in: term_of(view.original) for view in written}
        nexts += [view.local._term for view in written]
        # The outside gives the loop one draw, as the key of a sequence of its own.
        captured = {view.stand_in: term_of(view.original) for view in scope.views.values()}
        if scope.draws.taken:
            outer_key, outer_counter = map(term_of, draw())
            captured[key] = apply(ops.integers, outer_key, outer_counter, 0, 2**64 - 1, (), dtypes.uint64)
            carried[counter] = apply(UOp.const, dtypes.uint64, 0)
            nexts.append(apply(ops.add, counter, scope.draws.taken))
    finally:
        scope.close()
    finals = [wrap(term, outer) for term in _loop(condition, nexts, carried, captured)]
    del carried, captured, starts  # or they would be stored, as if the user held them
    realize(*finals[: count + len(written)])
    for view, final in zip(written, finals[count:], strict=False):
        view.original._local()._rebind(final._term)
    return with_leaves(init_val, finals[:count])


def _trace(
    scope: Scope, cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], like: Any, state: list[Term]
) -> tuple[Term, list[Term]]:
    tensors = [wrap(term, scope) for term in state]
    answer = cond_fun(with_leaves(like, tensors))
    condition = term_of(answer)
    if condition.kind.dtype is not dtypes.bool or any(extent != 1 for extent in condition.shape):
        found = f"{condition.kind.dtype} of shape {condition.shape}"
        raise TypeError(f"while_loop: the condition must give a single bool, not {found}")
    if _written_views(scope) or any(each._term is not term for each, term in zip(tensors, state, strict=True)):
        raise TracingError("while_loop: the condition cannot assign to tensors; only the body can")
    result = body_fun(with_leaves(like, tensors))
    try:
        values = leaves(result, like)
    except StructureError as error:
        raise TypeError(f"while_loop: the body must return the structure of the state: {error}") from None
    return apply(ops.reshape, condition, ()), [
        _next_value(*each) for each in zip(range(len(state)), values, state, strict=True)
    ]


def _next_value(number: int, value: Any, old: Term) -> Term:
    dtype = old.kind.dtype
    is_weak = type(concrete(value)) in (bool, int, float) and ops.result_type(dtype, concrete(value)) is dtype
    new = term_of(value, dtype if is_weak else None)
    if new.kind.dtype is not dtype or new.shape != old.shape:
        raise TypeError(
            f"while_loop: value {number} of the state is {dtype} of shape {old.shape}, but the body turns it into "
            f"{new.kind.dtype} of shape {new.shape}"
        )
    return new


def _written_views(scope: Scope) -> list[View]:
    for view in scope.views.values():
        untouched = not view.gradient_written or (view.local._grad is None and scope.read_gradient(view.local) is None)
        if not untouched or view.local._is_leaf() != (view.start.kind.role is Role.LEAF):
            raise TracingError("while_loop: `.grad` and `requires_grad` must be the same after the body as before it")
    return [view for view in scope.views.values() if view.written]


def _loop(condition: Term, nexts: list[Term], carried: dict[Term, Term], captured: dict[Term, Term]) -> list[Term]:
    """The final state. Both graphs are closed over the same parameters: the state, the other values that they read,
    and the constants that have been seen to change."""
    graph = Graph([condition, *nexts])
    varying = _variation_of(graph.structure).observe(graph.scalars)
    constants = {number: scalar for number in varying if isinstance(scalar := graph.scalars[number], UOp)}
    read = dict.fromkeys([*carried, *map(graph.terms.__getitem__, graph.layout.inputs)])
    operands = [carried.get(term) or captured.get(term, term) for term in read]
    sources = [placeholder(number, term.kind) for number, term in enumerate(operands)]
    numbers = {source: number for number, source in enumerate(sources)}
    sources += [UOp.const(CARRIERS[scalar.dtype][0], scalar.arg) for scalar in constants.values()]
    params = tuple(UOp(Ops.PARAM, node.dtype, (), Param(number, node.shape)) for number, node in enumerate(sources))

    scalars = list(graph.scalars)
    for (number, scalar), param in zip(constants.items(), params[len(read) :], strict=True):
        scalars[number] = param.cast(scalar.dtype)
    inputs = {graph.places[term]: param for term, param in zip(read, params, strict=False) if term in graph.places}
    nodes = graph.nodes(inputs, scalars)
    results = tuple(nodes[graph.places[term]] for term in (condition, *nexts))
    loop = UOp(Ops.WHILE, dtypes.void, sources, WhileLoop(Function(params, results[:1]), Function(params, results[1:])))
    finals = [UOp(Ops.RESULT, sources[number].dtype, (loop,), number) for number in range(len(carried))]
    kinds = ((old.kind, new.kind) for old, new in zip(carried, nexts, strict=True))
    devices = [common_device("while_loop", pair) or free_device() for pair in kinds]
    return Bundle.of(finals, numbers, current_mode().recording, devices).terms(operands)
