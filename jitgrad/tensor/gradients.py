"""`backward`, `grad` and `value_and_grad`: the graph-level gradients of `jitgrad.autodiff`, for tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jitgrad import autodiff, ops
from jitgrad.errors import TracingError
from jitgrad.ir.uop import sink
from jitgrad.tensor.conversion import placed, term_of
from jitgrad.tensor.eager import realize
from jitgrad.tensor.graphs import Graph
from jitgrad.tensor.handle import Handle, wrap
from jitgrad.tensor.mode import ModeChange, current_mode
from jitgrad.tensor.operations import Bundle, apply, cast
from jitgrad.tensor.placement import CPU, free_device
from jitgrad.tensor.remembering import remembered
from jitgrad.tensor.scalars import NUMBERS
from jitgrad.tensor.scopes import BOUNDARY
from jitgrad.tensor.templates import MARK
from jitgrad.tensor.terms import SAME, Leaf, Role, Step, Term, detached, kind_of, marked
from jitgrad.tensor.trees import leaves, map_leaves, with_leaves
from jitgrad.tensor.turns import ends_of_collectives, pass_turn_after
from jitgrad.tensor.watching import before_gradients

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor


class GradientLeavesTrace(TracingError):
    """`backward` in a trace has reached a tensor whose graph lies outside it."""


def _is_input(term: Term) -> bool:
    return not term.kind.derived


def _gradients(graph: Graph, seed: Term | None, points: Sequence[Term]) -> dict[Term, Term]:
    """The gradient of the graph's first root at each of the points that it reaches. No `seed` means ones."""
    places, mode = graph.places, current_mode()
    wanted = tuple(places[point] for point in points if point in places)
    seed_place = None if seed is None else places[seed]

    def build() -> tuple[Bundle, list[int]]:
        nodes = graph.nodes(params := graph.params(), tracking=True)
        first = ops.ones_like(nodes[0]) if seed_place is None else nodes[seed_place]
        root, *ends = before_gradients(sink(nodes[place] for place in (0, *wanted))).src
        found = zip(wanted, autodiff.gradients([root], [first], ends), strict=True)
        parts = {place: part for place, part in found if part is not None}
        # Each term that the gradients read is an operand, so a value that is there already is not computed again.
        operands = {nodes[place]: place for place in reversed(graph.layout.order)}
        operands |= {param: place for place, param in params.items()}
        ends = ends_of_collectives(list(parts.values()), operands)
        devices = [graph.terms[place].kind.device for place in parts] + [CPU] * len(ends)
        return Bundle.of([*parts.values(), *ends], operands, mode.recording, devices), list(parts)

    known = remembered(build, "gradients", graph.structure, tuple(graph.scalars), wanted, seed_place, mode.recording)
    terms, count = known[0].terms(graph.terms), len(known[1])
    if len(terms) > count:
        pass_turn_after(terms[count:], terms[:count])
    return dict(zip(map(graph.terms.__getitem__, known[1]), terms, strict=False))


def backward(tensor: Handle, gradient: Any, retain_graph: bool, create_graph: bool) -> None:
    local = tensor._local()
    if not local._term.kind.tracked:
        raise RuntimeError(
            "backward: this tensor does not require gradients. Either nothing it came from does, or it was made under "
            "no_grad, or an earlier backward has freed its graph (which retain_graph=True prevents)"
        )
    if gradient is None and any(extent != 1 for extent in local.shape):
        raise ValueError(
            f"backward: a tensor of shape {local.shape} needs a `gradient`; only a single value does not, so take its "
            "sum() or mean() first"
        )
    with ModeChange(recording=create_graph):
        totals = _totals(local._term, gradient, retain_graph)
    if not retain_graph and not local._is_leaf():
        local._term = detached(local._term)
    realize(local, *totals.values())  # first, so that an IndexError leaves the gradients as they were
    for owner, total in totals.items():
        owner._grad = total


def _totals(root: Term, gradient: Any, retain_graph: bool) -> dict[Handle, Tensor]:
    """What the `.grad` of each leaf under `root` is to be."""
    scope = current_mode().scope
    seed = None if gradient is None else _renamed(term_of(gradient, root.kind.dtype))
    if seed is not None and seed.shape != root.shape:
        raise ValueError(f"backward: the gradient has shape {seed.shape}, but the tensor {root.shape}")
    graph = Graph([root, seed or root], _is_input)
    if scope is not None:
        if any(term.step is BOUNDARY for term in graph.terms):
            inside = scope.transform or "trace"
            raise GradientLeavesTrace(f"backward: inside a {inside}, gradients cannot flow to tensors from outside it")
        scope.spent.update(() if retain_graph else (term for term in graph.terms if term.kind.derived))
    leaves = ((term, term.step.owner()) for term in graph.terms if isinstance(term.step, Leaf))
    owners = {term: owner for term, owner in leaves if owner is not None and owner._is_leaf()}
    totals: dict[Handle, Term] = {}
    for point, part in _gradients(graph, seed, list(owners)).items():
        if part.shape == (owner := owners[point])._term.shape:
            if owner not in totals and (old := owner._gradient()) is not None:
                totals[owner] = term_of(old)
            part = placed(cast(part, owner.dtype), owner.device)
            totals[owner] = apply(ops.add, totals[owner], part) if owner in totals else part
    if scope is not None:
        scope.note_gradients(totals.values())
    return {owner: wrap(total, scope) for owner, total in totals.items()}


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`."""
    if not callable(fun):
        raise TypeError(f"grad: expected a function, got {type(fun).__name__}")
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
    found = _gradients(Graph([root], _is_input), None, points)
    gradients = [found.get(point) or apply(ops.zeros_like, point) for point in points]
    if mode.scope is not None:
        mode.scope.note_gradients(gradients)
    given = [term_of(leaf) for leaf in leaves(output) if isinstance(leaf, Handle)]
    _forget(points, [*given, *gradients])
    results = iter([wrap(_renamed(term), mode.scope) for term in (*given, *gradients)])
    output = map_leaves(lambda leaf: next(results) if isinstance(leaf, Handle) else leaf, output)
    return output, with_leaves(chosen, list(results))


def _renamed(term: Term) -> Term:
    """The term as an operation that changes nothing would give it: never a leaf, and plain under `no_grad`."""
    return marked(term, SAME, Role.DERIVED) if current_mode().recording and term.kind.tracked else detached(term)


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
    graph, sources = Graph(roots, _is_input), set(points)
    for term in map(graph.terms.__getitem__, graph.layout.order):
        touched = term in sources or not sources.isdisjoint(term.operands)
        if touched and term.kind.derived and not any(operand.kind.tracked for operand in term.operands):
            sources.add(term)
            term.kind = kind_of(term.kind.dtype, term.shape, term.kind.device)
            if term.buffer is not None:
                term.step, term.operands = SAME, ()
