"""Takes a term. If it only slices, reorders or reinterprets a mapped file, gives it as a view, with no kernel.

Other memory is not viewed like this: a view would keep its whole source alive, and from being written in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad.cpu.memory import Buffer, Mapped
from jitgrad.ir import Ops, UOp
from jitgrad.tensor.lazy.graphs import param
from jitgrad.tensor.lazy.placement import GPU
from jitgrad.tensor.lazy.terms import Term, stored


def _sliced(array: NDArray[Any], node: UOp) -> NDArray[Any]:
    key: list[Any] = [slice(span.start, span.start + span.step * span.extent, span.step) for span in node.arg]
    return array[*key, ...]


def _reshaped(array: NDArray[Any], node: UOp) -> NDArray[Any] | None:
    keeps_axes = [n for n in node.shape if n != 1] == [n for n in array.shape if n != 1]
    return array.reshape(node.arg) if keeps_axes or array.flags.c_contiguous else None


_VIEWS: dict[Ops, Callable[[NDArray[Any], UOp], NDArray[Any] | None]] = {
    Ops.SHRINK: _sliced,
    Ops.RESHAPE: _reshaped,
    Ops.PERMUTE: lambda array, node: array.transpose(node.arg),
    Ops.FLIP: lambda array, node: np.flip(array, node.arg),
    Ops.BITCAST: lambda array, node: array.view(node.dtype.storage),
}


def mapped_array(term: Term) -> NDArray[Any] | None:
    """A read-only array of the term's value over a mapped file, if there is one."""
    steps = []
    while (buffer := term.buffer) is None:
        step, operands = term.step, term.operands
        if not step.template.only_views or not operands or term.kind.device == GPU:
            return None
        steps.append(step)
        term = operands[0]
    if type(buffer) is not Mapped:
        return None
    node = param(0, term.kind)
    for step in reversed(steps):
        node = step.template.build([node], iter(step.scalars), None, False)
    array: NDArray[Any] | None = buffer.view()
    for each in node.toposort()[1:]:
        array = None if array is None else _VIEWS[each.op](array, each)
    return array


def give_views(terms: Iterable[Term]) -> bool:
    """Give a buffer to each pending term that is one run of a mapped file. False if there was none."""
    given = False
    for term in terms:
        if term.buffer is None and (array := mapped_array(term)) is not None and array.flags.c_contiguous:
            term.buffer, given = Mapped(term.kind.dtype, array), True
    return given


def apart_from_files(term: Term) -> Term:
    """The term, or a copy of its value if it is a view of a file."""
    if (array := mapped_array(term)) is None:
        return term
    return stored(Buffer.from_numpy(array, term.kind.dtype))
