"""`vmap`: takes a function of one example, and gives one of a batch. It is traced once, and its graph is batched."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar

from jitgrad.autodiff.batching import batch, batched
from jitgrad.errors import TracingError
from jitgrad.ir import UOp
from jitgrad.ir.payloads import Index
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axis, as_extent, require_function
from jitgrad.ops.control import is_stacked
from jitgrad.tensor.lazy.operations import apply
from jitgrad.tensor.lazy.scalars import pin, symbolic
from jitgrad.tensor.lazy.terms import Term
from jitgrad.tensor.running.conversion import term_of
from jitgrad.tensor.running.remembering import remembered
from jitgrad.tensor.running.turns import turn
from jitgrad.tensor.state.trees import StructureError, leaves, spread, with_leaves
from jitgrad.tensor.transforms.bodies import Body

Result = TypeVar("Result")


def vmap(
    fun: Callable[..., Result], in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None
) -> Callable[..., Result]:
    """The function that applies `fun` to each slice of its arguments, and stacks the results.

    `in_axes` is the axis to slice, or None for an argument that all share, or containers of those that match the top
    of the positional arguments. Keyword arguments are sliced along axis 0. `out_axes` places the results' new axis in
    the same way. Random draws differ across the batch. `axis_size` is its size, for when nothing is sliced.
    """
    require_function("vmap", fun)

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = _axes("in_axes", in_axes, args) + _axes("in_axes", 0, kwargs)
        with Body("vmap") as body:
            arguments = leaves((args, kwargs))
            size = _slice(body, arguments, axes, axis_size)
            args, kwargs = with_leaves((args, kwargs), arguments)
            with body.running():
                output = fun(*args, **kwargs)
                terms = [term_of(leaf) for leaf in leaves(output)]
            writes, count = body.writes(), len(terms)
            terms += writes.values()
            body.branch_draws((size,))
            closed = body.close(terms)
            call = closed.function, tuple(closed.sources), size
            likes, values = closed.function.results, list(remembered(lambda: batch(*call), "batch", *call))
            differing = [view.original for view in compress(writes, map(is_stacked, values[count:], likes[count:]))]
            if any(tensor is turn() for tensor in differing):
                raise TracingError("vmap: whether a collective runs cannot differ across the batch")
            if differing:
                raise TracingError(
                    "vmap: a tensor from outside cannot be assigned a value that differs across the batch"
                )
            for number, axis in enumerate(_axes("out_axes", out_axes, output)):
                values[number] = _stacked(values[number], likes[number], size, axis)
            devices = [term.kind.device for term in terms]
            return with_leaves(output, body.finish(closed, values, devices, dict(enumerate(writes, count))))

    return mapped


def _axes(name: str, axes: Any, tree: Any) -> list[Any]:
    try:
        return [pin(axis) for axis in spread(axes, tree)]
    except StructureError as error:
        raise ValueError(f"vmap: {name} does not match the values that it is for: {error}") from None


def _slice(body: Body, arguments: list[Any], axes: list[Any], axis_size: Any) -> Index:
    """Put one example in place of each argument that has an axis, and give the size of the batch."""
    sizes = [] if axis_size is None else [as_extent("vmap", "axis_size", symbolic(axis_size))]
    for number, axis in enumerate(axes):
        if axis is not None:
            whole: Term = term_of(arguments[number])
            if not whole.shape:
                raise ValueError("vmap: an argument has no axis to map over; give None for it in in_axes to share it")
            if axis := as_axis("vmap", axis, len(whole.shape)):
                whole = apply(_moved, whole, axis, 0)
            sizes.append(whole.shape[0])
            (arguments[number],) = body.tensors([body.argument(whole, whole.shape[1:])])
    if not sizes:
        raise ValueError("vmap: no argument has an axis to map over, and there is no axis_size")
    if len(set(sizes)) > 1:
        raise ValueError(f"vmap: the mapped axes must have one size, but have the sizes {sizes}")
    return sizes[0]


def _stacked(value: UOp, like: UOp, size: Index, axis: int | None) -> UOp:
    if axis is not None:
        return _moved(batched(value, like, size), 0, as_axis("vmap", axis, len(like.shape) + 1))
    if is_stacked(value, like):
        raise ValueError("vmap: out_axes is None for a result that differs across the batch")
    return value


def _moved(x: UOp, source: int, destination: int) -> UOp:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return nodes.permute(x, [*order[:destination], source, *order[destination:]])
