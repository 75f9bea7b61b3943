"""`grad` and `value_and_grad`: take a function of tensors, and give the function of its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad import ops
from jitgrad.ops.arguments import require_function
from jitgrad.tensor.lazy.graphs import Graph
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import ModeChange, current_mode
from jitgrad.tensor.lazy.operations import apply
from jitgrad.tensor.lazy.placement import free_device
from jitgrad.tensor.lazy.scalars import NUMBERS
from jitgrad.tensor.lazy.templates import MARK
from jitgrad.tensor.lazy.terms import SAME, Role, Step, Term, kind_of, marked
from jitgrad.tensor.running.backward import as_result, gradients_at, has_no_history
from jitgrad.tensor.running.conversion import placed, term_of
from jitgrad.tensor.running.eager import realize
from jitgrad.tensor.state.trees import leaves, map_leaves, with_leaves


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`."""
    require_function("grad", fun)
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise TypeError(f"grad: argnums is {argnums}, but the call has {len(args)} positional arguments")
        if len({number % len(args) for number in numbers}) < len(numbers):
            raise ValueError(f"grad: argnums {argnums} names an argument twice")
        output, gradients = _differentiate(fun, list(args), kwargs, numbers, has_aux)
        if not current_mode().differentiating:  # together, so that they share their work
            realize(*[leaf for leaf in leaves((output, gradients)) if isinstance(leaf, Handle)])
        return output, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of `fun`'s single value with respect to the arguments at `argnums`.

    Those may be nested containers. With `has_aux`, `fun` returns `(value, aux)` and the new function `(gradient, aux)`.
    """
    both = value_and_grad(fun, argnums, has_aux)

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        output, gradient = both(*args, **kwargs)
        return (gradient, output[1]) if has_aux else gradient

    return differentiated


def _differentiate(
    fun: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], numbers: list[int], has_aux: bool
) -> tuple[Any, tuple[Any, ...]]:
    mode = current_mode()
    chosen = tuple(args[number] for number in numbers)
    points = [_point(leaf) for leaf in leaves(chosen)]
    for number, tree in zip(numbers, with_leaves(chosen, [wrap(point, mode.scope) for point in points]), strict=True):
        args[number] = tree
    with ModeChange(recording=True, differentiating=True):
        output = fun(*args, **kwargs)
        if has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
            raise TypeError(f"grad: with has_aux the function must return a pair, not {type(output).__name__}")
        root = _single_value(output[0] if has_aux else output)
    found = gradients_at(Graph([root], has_no_history), None, points)
    gradients = [found.get(point) or apply(ops.zeros_like, point) for point in points]
    if mode.scope is not None:
        mode.scope.note_gradients(gradients)
    given = [term_of(leaf) for leaf in leaves(output) if isinstance(leaf, Handle)]
    _forget(points, [*given, *gradients])
    results = iter([wrap(as_result(term), mode.scope) for term in (*given, *gradients)])
    output = map_leaves(lambda leaf: next(results) if isinstance(leaf, Handle) else leaf, output)
    return output, with_leaves(chosen, list(results))


def _point(argument: Any) -> Term:
    if not isinstance(argument, (Handle, np.ndarray, *NUMBERS)):
        found = type(argument).__name__
        raise TypeError(
            f"grad: can only differentiate with respect to tensors, numbers and containers of them, not {found}"
            + ". For a module's parameters, call backward() on the loss" * hasattr(argument, "parameters")
        )
    term = term_of(argument)
    if not term.kind.dtype.is_float:
        raise TypeError(f"grad: can only differentiate with respect to floats, but an argument is {term.kind.dtype}")
    if term.kind.device is None and (device := free_device()):
        term = placed(term, device)
    return marked(term, Step(MARK), Role.DERIVED)


def _single_value(value: Any) -> Term:
    if not isinstance(value, Handle):
        advice = ". To return more beside it, pass has_aux=True" * isinstance(value, tuple)
        raise TypeError(f"grad: the function must return a tensor, not {type(value).__name__}{advice}")
    if not value.dtype.is_float or any(extent != 1 for extent in value.shape):
        raise TypeError(f"grad: the function must return a single float, not {value.dtype} of shape {value.shape}")
    return term_of(value)


def _forget(points: list[Term], roots: list[Term]) -> None:
    """Make plain each term under the roots that was tracked for the sake of these points alone."""
    graph, sources = Graph(roots, has_no_history), set(points)
    for term in map(graph.terms.__getitem__, graph.layout.order):
        touched = term in sources or not sources.isdisjoint(term.operands)
        if touched and term.kind.derived and not any(operand.kind.tracked for operand in term.operands):
            sources.add(term)
            term.kind = kind_of(term.kind.dtype, term.shape, term.kind.device)
            if term.buffer is not None:
                term.step, term.operands = SAME, ()
