"""`while_loop`, `scan`, `cond` and `checkpoint`: each traces functions once, and gives one node that calls them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from jitgrad import ops
from jitgrad.errors import TracingError
from jitgrad.ir import DType, dtypes
from jitgrad.ir.payloads import Function
from jitgrad.ops.arguments import as_extent, require_function
from jitgrad.ops.control import Branch, Checkpoint, Scan, call, repeat
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.operations import apply, cast
from jitgrad.tensor.lazy.placement import common_device
from jitgrad.tensor.lazy.scalars import concrete, symbolic
from jitgrad.tensor.lazy.scopes import View
from jitgrad.tensor.lazy.terms import Term
from jitgrad.tensor.running.conversion import term_of
from jitgrad.tensor.state.trees import StructureError, leaves, map_leaves, with_leaves
from jitgrad.tensor.transforms.bodies import Body

Result = TypeVar("Result")


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """`while cond_fun(state): state = body_fun(state)`, from `init_val`, which is a tensor or a container of them.

    The state keeps its structure, shapes and dtypes. The body may read any tensor, assign to it, and draw at random.
    """
    require_function("while_loop", cond_fun, body_fun)
    with Body("while_loop") as body:
        state = [body.argument(start, start.shape) for start in map(term_of, leaves(init_val))]
        tensors = body.tensors(state)
        with body.running():
            condition = _condition(body, cond_fun(with_leaves(init_val, tensors)))
            if body.writes() or any(each._term is not term for each, term in zip(tensors, state, strict=True)):
                raise TracingError(
                    "while_loop: the condition cannot assign to tensors or call collectives; the body can"
                )
            nexts = _next_state(body, body_fun(with_leaves(init_val, tensors)), init_val, state)
        carried, written = _carried(body, state, nexts)
        closed = body.close([condition, *carried.values()], list(carried))
        params, results = closed.function.params, closed.function.results
        finals = repeat(Function(params, results[:1]), Function(params, results[1:]), closed.sources)
        return with_leaves(init_val, body.finish(closed, finals, _devices(body, [*carried.items()]), written))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`carry, y = f(carry, x)` for each slice `x` along axis 0 of `xs`. Gives the last carry and the stacked `y`s.

    All may be containers, or None. Without `xs`, `length` counts the steps. `reverse` starts from the last slice.
    """
    require_function("scan", f)
    return _scan(f, init, xs, length, reverse, [])


def _scan(
    f: Callable[..., Any], init: Any, xs: Any, length: Any, reverse: bool, gaining: list[Handle]
) -> tuple[Any, Any]:
    """`gaining` are plain tensors from outside to which an earlier trace has assigned values that need gradients."""
    with Body("scan") as body:
        for tensor in gaining:
            body.record_for(tensor)
        state = [body.argument(start, start.shape, carried=True) for start in map(term_of, leaves(init))]
        steps, slices = _slices(body, [term_of(leaf) for leaf in leaves(xs)], length)
        with body.running():
            output = f(with_leaves(init, body.tensors(state)), with_leaves(xs, body.tensors(slices)))
            if not (isinstance(output, (tuple, list)) and len(output) == 2):
                raise TypeError(f"scan: the function must return a pair (carry, y), not {type(output).__name__}")
            nexts, rows = _next_state(body, output[0], init, state), [term_of(leaf) for leaf in leaves(output[1])]
        writes = body.writes().items()
        if more := [view.original for view, term in writes if term.kind.derived and not view.start.kind.tracked]:
            return _scan(f, init, xs, length, reverse, gaining + more)
        carried, written = _carried(body, state, nexts)
        closed = body.close([*carried.values(), *rows], list(carried))
        results = call(Scan((steps,), closed.function, len(carried), bool(reverse)), closed.sources)
        finals = body.finish(closed, results, _devices(body, [*carried.items(), *zip(rows)]), written)
        return with_leaves(init, finals), with_leaves(output[1], finals[len(carried) :])


def cond(pred: Any, true_fun: Callable[..., Result], false_fun: Callable[..., Result], *operands: Any) -> Result:
    """`true_fun(*operands)` if `pred` holds, and else `false_fun(*operands)`. Both are traced, and one runs.

    They return the same structure, shapes and dtypes. They may read any tensor, assign to it, and draw at random.
    """
    require_function("cond", true_fun, false_fun)
    with Body("cond") as body:
        holds = body.argument(_condition(body, cast(term_of(pred), dtypes.bool)), ())
        like: Any = ...
        sides, writes = [], []
        for function in (true_fun, false_fun):
            with body.running():
                output = function(*map_leaves(lambda leaf: _as_tensor(body, leaf), operands))
                like = output if like is ... else like
                values = _leaves_like(body, output, like, "both functions must return the same structure")
                sides.append([value if _is_number(value) else term_of(value) for value in values])
            writes.append(body.writes())
            for view in writes[-1]:
                view.local._term = view.start
        with body.running():
            pairs = [_agreeing(number, *pair) for number, pair in enumerate(zip(*sides, strict=True))]
        written = dict(enumerate(writes[0] | writes[1], len(pairs)))
        pairs += [(writes[0].get(view, view.start), writes[1].get(view, view.start)) for view in written.values()]
        body.continue_draws()
        closed = body.close([term for pair in pairs for term in pair], [holds])
        first, second = (Function(closed.function.params, closed.function.results[side::2]) for side in (0, 1))
        results = call(Branch((), first, second), closed.sources)
        return with_leaves(like, body.finish(closed, results, _devices(body, pairs), written))  # type: ignore[no-any-return]


def checkpoint(fun: Callable[..., Result]) -> Callable[..., Result]:
    """The same function, whose gradient computes its intermediate values again and so keeps only what it was given."""
    require_function("checkpoint", fun)

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        with Body("checkpoint") as body:
            with body.running():
                output = fun(*args, **kwargs)
                terms = [term_of(leaf) for leaf in leaves(output) if isinstance(leaf, Handle)]
            writes = body.writes()
            written = dict(enumerate(writes, len(terms)))
            terms += writes.values()
            body.continue_draws()
            closed = body.close(terms)
            results = call(Checkpoint((), closed.function), closed.sources)
            tensors = iter(body.finish(closed, results, [term.kind.device for term in terms], written))
        return map_leaves(lambda leaf: next(tensors) if isinstance(leaf, Handle) else leaf, output)

    return checkpointed


def _condition(body: Body, answer: Any) -> Term:
    condition = answer if type(answer) is Term else term_of(answer)
    if condition.kind.dtype is not dtypes.bool or any(extent != 1 for extent in condition.shape):
        raise TypeError(f"{body.name}: the condition must give a single bool, not {_described(condition)}")
    return apply(ops.reshape, condition, ())


def _slices(body: Body, stacks: list[Term], length: Any) -> tuple[Any, list[Term]]:
    """The number of a scan's steps, and what stands for one slice of each stack."""
    if not all(stack.shape for stack in stacks):
        raise ValueError("scan: a tensor without axes cannot be scanned over")
    lengths: list[Any] = [stack.shape[0] for stack in stacks]
    lengths += [] if length is None else [as_extent("scan", "length", symbolic(length))]
    if len(set(lengths)) != 1:
        found = f"the lengths {lengths} differ" if lengths else "it has neither"
        raise ValueError(f"scan: needs `xs` or `length` to tell the number of steps, but {found}")
    return lengths[0], [body.argument(stack, stack.shape[1:]) for stack in stacks]


def _leaves_like(body: Body, tree: Any, like: Any, rule: str) -> list[Any]:
    try:
        return leaves(tree, like)
    except StructureError as error:
        raise TypeError(f"{body.name}: {rule}: {error}") from None


def _next_state(body: Body, output: Any, like: Any, state: list[Term]) -> list[Term]:
    values = _leaves_like(body, output, like, "the body must return the structure of the state")
    nexts = [_beside(value, old.kind.dtype) for value, old in zip(values, state, strict=True)]
    for number, (old, new) in enumerate(zip(state, nexts, strict=True)):
        if new.kind.dtype is not old.kind.dtype or new.shape != old.shape:
            raise TypeError(
                f"{body.name}: value {number} of the state is {_described(old)}, but the body turns it into "
                f"{_described(new)}. Start it with that dtype and shape, or convert what the body returns"
            )
    return nexts


def _carried(body: Body, state: list[Term], nexts: list[Term]) -> tuple[dict[Term, Term], dict[int, View]]:
    """The next value of all that a loop carries: its state, the tensors that it assigns to, and its random counter."""
    writes, draws = body.writes(), body.scope.draws
    carried = dict(zip(state, nexts, strict=True)) | {view.start: term for view, term in writes.items()}
    body.branch_draws()
    if draws.taken:
        carried[draws.counter] = apply(ops.add, draws.counter, draws.taken)
    return carried, dict(enumerate(writes, len(state)))


def _agreeing(number: int, *values: Any) -> tuple[Term, ...]:
    """One result of each branch, as terms of one dtype and shape."""
    dtype = ops.result_type(*[value.kind.dtype if type(value) is Term else concrete(value) for value in values])
    first, second = (value if type(value) is Term else _beside(value, dtype) for value in values)
    if first.kind.dtype is not second.kind.dtype or first.shape != second.shape:
        raise TypeError(f"cond: result {number} is {_described(first)} if true, but {_described(second)} if false")
    return first, second


def _is_number(value: Any) -> bool:
    return type(concrete(value)) in (bool, int, float)


def _beside(value: Any, dtype: DType) -> Term:
    """A Python number takes `dtype` if it would in arithmetic."""
    return term_of(value, dtype if _is_number(value) and ops.result_type(dtype, concrete(value)) is dtype else None)


def _as_tensor(body: Body, operand: Any) -> Any:
    return wrap(term_of(operand), body.scope) if isinstance(operand, np.ndarray) else operand


def _devices(body: Body, groups: Sequence[Sequence[Term]]) -> list[str | None]:
    return [common_device(body.name, [term.kind for term in group]) for group in groups]


def _described(term: Term) -> str:
    return f"{term.kind.dtype} of shape {term.shape}"
