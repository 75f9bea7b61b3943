"""Collectives on tensors, or on tuples, lists and dicts of them. All ranks must call the same ones in turn."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad import ops
from jitgrad.engine.world import world
from jitgrad.ir import UOp
from jitgrad.ir.shapes import with_extent
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axis
from jitgrad.ops.collectives import REDUCTIONS, Request, collective, reduced
from jitgrad.ops.promotion import floating
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.operations import Bundle, apply, cast, placeholder
from jitgrad.tensor.lazy.placement import CPU, free_device
from jitgrad.tensor.lazy.scalars import concrete, pin
from jitgrad.tensor.lazy.terms import Term
from jitgrad.tensor.running.conversion import term_of
from jitgrad.tensor.running.turns import pass_turn, turn
from jitgrad.tensor.state.trees import dict_keys, leaves, with_leaves

_SHOWN_KEYS = 8  # about a line of an error


def rank() -> int:
    """This process's number, from 0 up to `world_size() - 1`."""
    return ranks.rank if (ranks := world()) else 0


def world_size() -> int:
    """How many processes the launcher has started: 1 without one."""
    return ranks.size if (ranks := world()) else 1


def all_reduce(x: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "max" or "min" of every rank's `x`, element by element, with the same bits on each.

    The dtype stays, except that the mean of integers or bools is float32. The tensors of a container share buckets,
    and so under `jit` do the gradients of one backward pass that are reduced one after another.
    """
    terms, scope = _reducible("all_reduce", x, op), current_mode().scope
    passes = {scope.gradients.get(term, 0) for term in terms} if scope else set()
    backward = passes.pop() if len(passes) == 1 else 0
    request = Request("all_reduce", world_size(), _label(f"all_reduce(op={op!r})", x), op, backward=backward)
    return _tensors(x, communicate(request, terms))


def all_gather(x: Any, axis: int = 0) -> Any:
    """Every rank's `x`, joined along `axis` in the order of the ranks. Values without axes make a vector."""
    terms, axis = _terms("all_gather", x), pin(axis)
    axes = [as_axis("all_gather", axis, max(len(term.shape), 1)) for term in terms]
    stacks = communicate(Request("all_gather", world_size(), _label("all_gather", x)), terms)
    return _tensors(x, [apply(_joined, stack, each) for stack, each in zip(stacks, axes, strict=True)])


def reduce_scatter(x: Any, op: str = "sum", axis: int = 0) -> Any:
    """This rank's part of `all_reduce(x, op)`, which is cut along `axis` into an equal part for each rank."""
    stacks = [apply(_cut, term, pin(axis), world_size()) for term in _reducible("reduce_scatter", x, op)]
    request = Request("all_to_all", world_size(), _label(f"reduce_scatter(op={op!r}, axis={pin(axis)})", x))
    return _tensors(x, [apply(reduced, stack, op) for stack in communicate(request, stacks)])


def broadcast(x: Any, root: int = 0) -> Any:
    """The `x` of rank `root`. The others give tensors of the same shapes and dtypes, whose values do not matter."""
    if not 0 <= (root := operator.index(pin(root))) < world_size():
        raise ValueError(f"broadcast: root must be a rank from 0 to {world_size() - 1}, not {root}")
    label = _label(f"broadcast(root={root})", x)
    request = Request("broadcast", world_size(), label, root=root, is_root=root == rank())
    return _tensors(x, communicate(request, _terms("broadcast", x)))


def barrier() -> None:
    """Wait until every rank has come here."""
    communicate(Request("all_gather", world_size(), "barrier"), [])


def communicate(request: Request, values: Sequence[Term]) -> list[Term]:
    if request.ranks == 1:
        return [apply(_alone, value, request.kind == "all_gather") for value in values]
    operands = [turn()._local()._term, *values]
    sources = [placeholder(number, operand.kind) for number, operand in enumerate(operands)]
    numbers = {source: number for number, source in enumerate(sources)}
    devices = [CPU, *(value.kind.device or free_device() for value in values)]
    bundle = Bundle.of(collective(request, sources[0], sources[1:]), numbers, current_mode().recording, devices)
    following, *results = bundle.terms(operands)
    pass_turn(following, results)
    return results


def _label(call: str, tree: Any) -> str:
    """The ranks compare labels. Tensors are paired by place, so dicts with their keys in another order must differ."""
    if not (keys := [key for key in dict_keys(tree) if isinstance(key, str | int)]):
        return call
    checksum = f" and more, of checksum {zlib.crc32(repr(keys).encode()):08x}" * (len(keys) > _SHOWN_KEYS)
    return f"{call} with the keys {keys[:_SHOWN_KEYS]}{checksum}"


def _alone(x: UOp, stacked: bool) -> UOp:
    return nodes.insert_axis(x, 0) if stacked else x


def _terms(name: str, tree: Any) -> list[Term]:
    for leaf in (found := leaves(tree)):
        if not isinstance(concrete(leaf), Handle | np.ndarray | np.number | np.bool_ | int | float):
            raise TypeError(
                f"{name}: expected tensors, arrays, numbers or containers of them, not {type(leaf).__name__}"
            )
    return [term_of(leaf) for leaf in found]


def _reducible(name: str, tree: Any, op: str) -> list[Term]:
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"{name}: op must be one of {', '.join(map(repr, REDUCTIONS))}, not {op!r}")
    return [cast(term, floating(term.kind.dtype) if op == "mean" else None) for term in _terms(name, tree)]


def _tensors(like: Any, terms: Sequence[Term]) -> Any:
    return with_leaves(like, [wrap(term, current_mode().scope) for term in terms])


def _joined(stack: UOp, axis: int) -> UOp:
    ranks, *shape = stack.shape
    if not shape:
        return stack
    return nodes.reshape(ops.moveaxis(stack, 0, axis), with_extent(tuple(shape), axis, ranks * shape[axis]))


def _cut(x: UOp, axis: int, ranks: int) -> UOp:
    axis = as_axis("reduce_scatter", axis, len(x.shape))
    if (length := x.shape[axis] // ranks) * ranks != x.shape[axis]:
        raise ValueError(f"reduce_scatter: axis {axis} of shape {x.shape} does not divide among {ranks} ranks")
    return ops.moveaxis(nodes.reshape(x, (*x.shape[:axis], ranks, length, *x.shape[axis + 1 :])), axis, 0)
