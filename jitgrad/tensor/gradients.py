"""`backward`, `grad` and `value_and_grad`: the graph-level gradients of `jitgrad.autodiff`, for tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jitgrad import autodiff, ops
from jitgrad.errors import TracingError
from jitgrad.ir import Ops, UOp
from jitgrad.ir.uop import toposort
from jitgrad.tensor.conversion import node_of
from jitgrad.tensor.eager import realize
from jitgrad.tensor.handle import Handle, detached, operand_node, wrap
from jitgrad.tensor.lifting import anchored
from jitgrad.tensor.mode import changed_mode, current_mode
from jitgrad.tensor.scopes import Boundary
from jitgrad.tensor.tokens import Leaf, Recipe, Token, with_recipes_followed
from jitgrad.tensor.trees import leaves, map_leaves, with_leaves

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor


class GradientLeavesTrace(TracingError):
    """`backward` in a trace has reached a tensor whose graph lies outside it."""


def backward(tensor: Handle, gradient: Any, retain_graph: bool, create_graph: bool) -> None:
    local = tensor._local()
    if not local._tracks():
        raise RuntimeError(
            "backward: this tensor does not require gradients. Either nothing it came from does, or it was made under "
            "no_grad, or an earlier backward has freed its graph (which retain_graph=True prevents)"
        )
    if gradient is None and any(extent != 1 for extent in local.shape):
        raise ValueError(f"backward: a tensor of shape {local.shape} needs a `gradient`; only a single value does not")
    with changed_mode(recording=create_graph):
        owners, totals = _totals(local, gradient, create_graph)
    if not retain_graph and not isinstance(local._token, Leaf):
        if (scope := current_mode().scope) is not None:
            spent = local._graph().toposort(lambda node: node.tracked)
            scope.spent.update(node for node in spent if node.tracked and node.op is not Ops.LEAF)
        local._retoken(None)
    realize(local, *totals)  # first, so that an IndexError leaves the gradients as they were
    for owner, total in zip(owners, totals, strict=True):
        owner._grad = total


def _totals(tensor: Handle, gradient: Any, create_graph: bool) -> tuple[list[Handle], list[Tensor]]:
    """The leaves under `tensor`, and what each one's `.grad` is to be."""
    root, scope = tensor._graph(), current_mode().scope
    seed = ops.ones_like(root) if gradient is None else node_of(gradient, root.dtype)
    if seed.shape != root.shape:
        raise ValueError(f"backward: the gradient has shape {seed.shape}, but the tensor {root.shape}")
    points = autodiff.leaves_of([root])
    if any(isinstance(point.arg, Recipe) for point in points):
        root = with_recipes_followed(root)
        points = autodiff.leaves_of([root])
    if any(isinstance(point.arg, Boundary) for point in points):
        raise GradientLeavesTrace("backward: inside a while_loop, gradients cannot flow to tensors computed outside it")
    owners = ((point, point.arg.owner()) for point in points if isinstance(point.arg, Leaf))
    owned = {point: owner for point, owner in owners if owner is not None and isinstance(owner._token, Leaf)}
    totals: dict[Handle, UOp] = {}
    for owner, part in zip(owned.values(), autodiff.gradients([root], [seed], list(owned)), strict=True):
        if part is not None and part.shape == owner.shape:
            if owner not in totals and (old := owner._gradient()) is not None:
                totals[owner] = operand_node(old)
            totals[owner] = totals[owner] + part.cast(owner.dtype) if owner in totals else part.cast(owner.dtype)
    return list(totals), [wrap(node if create_graph else anchored(detached(node)), scope) for node in totals.values()]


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
    with changed_mode(recording=True, differentiating=True):
        output = fun(*args, **kwargs)
        if has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
            raise TypeError(f"grad: with has_aux the function must return a pair, not {type(output).__name__}")
        root = _single_value(output[0] if has_aux else output)
        given = [operand_node(leaf) for leaf in leaves(output) if isinstance(leaf, Handle)]
    found = autodiff.gradients([root], [ops.ones_like(root)], points)
    found_or_zero = [part or anchored(ops.zeros_like(point)) for part, point in zip(found, points, strict=True)]
    nodes = _without(points, [*given, *found_or_zero])
    results = iter([wrap(node if mode.recording else detached(node), mode.scope) for node in nodes])
    output = map_leaves(lambda leaf: next(results) if isinstance(leaf, Handle) else leaf, output)
    return output, with_leaves(chosen, list(results))


def _point(argument: Any) -> UOp:
    node = node_of(argument)
    if not node.dtype.is_float:
        raise TypeError(f"grad: can only differentiate with respect to floats, but an argument is {node.dtype}")
    return Token().attach(node)


def _single_value(value: Any) -> UOp:
    if not isinstance(value, Handle):
        raise TypeError(f"grad: the function must return a tensor, not {type(value).__name__}")
    if not value.dtype.is_float or any(extent != 1 for extent in value.shape):
        raise TypeError(f"grad: the function must return a single float, not {value.dtype} of shape {value.shape}")
    return operand_node(value)


def _without(points: list[UOp], roots: list[UOp]) -> list[UOp]:
    """The roots, no longer tracked to these LEAF nodes."""
    built = {point: point.src[0] for point in points}
    oldest = min((point.serial for point in points), default=0)
    for node in toposort(roots, lambda node: node.tracked and node.serial > oldest and node not in built):
        if node.tracked and node.serial > oldest and node not in built:
            new = built[node] = node.replace(src=[built.get(source, source) for source in node.src])
            if node.value is not None:
                new.value = node.value
    return [built.get(root, root) for root in roots]
