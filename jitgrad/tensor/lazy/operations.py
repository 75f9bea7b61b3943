"""Takes a function of nodes, and terms in their place. Gives its results as terms, and runs it once for each kind of
call: what it built is kept as templates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.affine import Affine
from jitgrad.ir.uop import Origin, sink
from jitgrad.runtime.storage import Storage
from jitgrad.tensor.lazy.graphs import param
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.placement import common_device
from jitgrad.tensor.lazy.templates import pick, template_of
from jitgrad.tensor.lazy.terms import Kind, Role, Step, Term, kind_of, new_term, stored

_CONSTANT_LINES = 16  # enough for a range that has been shifted, scaled and given axes
_IMMUTABLE = {int, bool, str, type(None), type(...), DType, type, range, UOp, Affine}


class Result(NamedTuple):
    """How to make the term of one result from the operands of a call."""

    kind: Kind
    step: Step
    used: list[int]
    """The numbers of the operands that it depends on."""

    @staticmethod
    def of(node: UOp, operands: Mapping[UOp, int], recording: bool, device: str | None) -> Result:
        template, scalars, used, _ = template_of(node, operands)
        return Result(_kind_of(node, recording, device), Step(template, scalars), used)

    def term(self, operands: Sequence[Term], origin: Origin | None = None) -> Term:
        kind, step, used = self
        taken = tuple(operands if len(used) == len(operands) else [operands[number] for number in used])
        weight = 1
        for operand in taken:
            weight += operand.weight
        return new_term(
            kind, step if origin is None else Step(step.template, step.scalars, origin), taken, None, weight
        )


class Bundle(NamedTuple):
    """Results that share their work: one void term does it all, and each result picks its part from that."""

    whole: Result
    parts: list[tuple[Kind, Step]]

    @staticmethod
    def of(nodes: Sequence[UOp], operands: Mapping[UOp, int], recording: bool, devices: Sequence[str | None]) -> Bundle:
        parts = [(_kind_of(node, recording, devices[n]), Step(pick(n))) for n, node in enumerate(nodes)]
        template, scalars, used, origins = template_of(whole := sink(nodes), operands)
        step = Step(template, scalars, origins if current_mode().scope else None)  # only a trace knows its lines
        return Bundle(Result(_kind_of(whole, recording, None), step, used), parts)

    def terms(self, operands: Sequence[Term]) -> list[Term]:
        """They have no weight, since computing one of them early would repeat the work of the others."""
        whole = (self.whole.term(operands),)
        return [new_term(kind, step, whole, None, 0) for kind, step in self.parts]


def _kind_of(node: UOp, recording: bool, device: str | None) -> Kind:
    return kind_of(node.dtype, node.shape, device, Role.DERIVED if recording and node.tracked else Role.PLAIN)


def placeholder(number: int, kind: Kind) -> UOp:
    """The node that stands for an operand."""
    return UOp(Ops.LEAF, kind.dtype, (param(number, kind),), kind) if kind.tracked else param(number, kind)


def results_of(
    function: Callable[..., Any], args: Sequence[Any], names: tuple[str, ...] = ()
) -> tuple[type | None, list[Result], list[Term]]:
    """The type of sequence that a call returns, if any, its results, and its operands. The last `args` have `names`."""
    mode = current_mode()
    operands: list[Term] = []
    return *_results(function, _described(args, operands, mode.scope is not None), names, mode.recording), operands


def apply(function: Callable[..., UOp], *args: Any) -> Term:
    _, (result,), operands = results_of(function, args)
    return result.term(operands)


def cast(term: Term, dtype: DType | None) -> Term:
    return term if dtype is None or dtype is term.kind.dtype else apply(UOp.cast, term, dtype)


def _described(values: Sequence[Any], operands: list[Term], tracing: bool) -> tuple[Any, ...]:
    """A cache key for arguments, which differs wherever a function could tell them apart. Terms go to `operands`."""
    parts: list[Any] = []
    for value in values:
        sort = type(value)
        if sort is Term:
            # A trace lets the function see small constants, such as an index that is a range, for a better graph.
            if tracing and (constant := _constant(value)) is not None:
                parts.append((UOp, constant, value.kind))
            else:
                parts.append(value.kind)
                operands.append(value)
        elif sort in _IMMUTABLE or isinstance(value, np.dtype):
            parts.append((sort, value))
        elif sort is float or isinstance(value, np.floating):
            parts.append((sort, value, math.copysign(1, value)))
        elif sort is tuple or sort is list:
            parts.append((sort, _described(value, operands, tracing)))
        elif sort is slice:
            parts.append((sort, _described((value.start, value.stop, value.step), operands, tracing)))
        else:
            parts.append((sort, value) if isinstance(value, (np.integer, np.bool_)) else _Unique(value))
    return tuple(parts)


class _Unique:
    """Describes a value that could change, and equals no other description."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _constant(term: Term) -> UOp | None:
    step = term.step
    if term.operands or not 0 < len(step.template.lines) <= _CONSTANT_LINES:
        return None
    return step.template.build([], iter(step.scalars), step.origin, True)


def _restored(parts: tuple[Any, ...], operands: dict[UOp, int], kinds: list[Kind]) -> list[Any]:
    """The arguments, with nodes for terms. `kinds` gets the kind of each term, the constants too."""
    values: list[Any] = []
    for part in parts:
        if isinstance(part, Kind):
            values.append(placeholder(len(operands), part))
            operands[values[-1]] = len(operands)
            kinds.append(part)
        elif isinstance(part, _Unique):
            values.append(part.value)
        elif part[0] in (tuple, list, slice):
            items = _restored(part[1], operands, kinds)
            values.append(slice(*items) if part[0] is slice else part[0](items))
        else:
            values.append(part[1])
            kinds += part[2:] if part[0] is UOp else ()
    return values


@lru_cache(maxsize=1024)  # a large model has a few hundred kinds of call
def _results(
    function: Callable[..., Any], described: tuple[Any, ...], names: tuple[str, ...], recording: bool
) -> tuple[type | None, list[Result]]:
    operands: dict[UOp, int] = {}
    kinds: list[Kind] = []
    args = _restored(described, operands, kinds)
    device = common_device(function.__name__.lstrip("_"), kinds)
    count = len(args) - len(names)
    nodes = function(*args[:count], **dict(zip(names, args[count:], strict=True)))
    if type(nodes) is UOp:
        return None, [Result.of(nodes, operands, recording, device)]
    return type(nodes), [Result.of(node, operands, recording, device) for node in nodes]


def term_from_node(root: UOp) -> Term:
    """The value of a graph over BUFFERs, without its gradient."""
    inputs = [node for node in root.toposort() if node.op is Ops.BUFFER]
    operands = [stored(node.arg) if isinstance(node.arg, Storage) else node.arg for node in inputs]
    device = common_device("Tensor", [operand.kind for operand in operands])
    return Result.of(root, {node: number for number, node in enumerate(inputs)}, False, device).term(operands)
