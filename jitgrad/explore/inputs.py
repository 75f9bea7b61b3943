"""Takes an open draft of a call. Gives each input of its function, with the user's name for it and its value."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from jitgrad.ir import DType, UOp
from jitgrad.ir.interpreter.numbers import Array
from jitgrad.tensor.capture.entry import Draft
from jitgrad.tensor.capture.trace import Trace
from jitgrad.tensor.lazy import generator
from jitgrad.tensor.lazy.scalars import concrete
from jitgrad.tensor.lazy.terms import Term
from jitgrad.tensor.running.eager import buffers_of
from jitgrad.tensor.state import access as ways
from jitgrad.tensor.state.snapshot import Found, Holder, is_atom
from jitgrad.tensor.state.usage import positional_names

_LONGEST_PATH = 200  # characters, or the names along a linked list would take quadratic room


@dataclass(frozen=True)
class Input:
    """`name` is an expression such as `model.fc.weight`. `read()` gives a copy of the value, as memory holds it."""

    name: str
    read: Callable[[], Array]


def inputs_of(draft: Draft) -> dict[UOp, Input]:
    """By PARAM, in order. The random state is the one that the next call would get, and is not used up."""
    trace, paths = draft.trace, _Paths(draft.trace)
    seed, counter = generator.reserve(0)
    known = {
        trace.key: Input("random seed", partial(np.array, seed, np.uint64)),
        trace.counter: Input("random counter", partial(np.array, counter, np.uint64)),
    }
    for (holder, key), term in trace.arrays.items():
        known[term] = Input(paths.of_slot(holder, key), partial(_array_value, holder.before[key], term.kind.dtype))
    for feed, term, _ in trace.ledger.feeds.values():
        known[term] = _number(concrete(feed))
    for term, view in draft.views.items():
        name = paths.by_id.get(id(view.original), "a tensor")
        known[term] = Input(name, partial(_value_of, view.original._term))
        if view.gradient is not None:
            paths.by_id.setdefault(id(view.gradient), f"{name}.grad")
    inputs = [known.get(term) or Input("a constant", partial(_value_of, term)) for term in draft.params]
    inputs += map(_number, draft.graph.bindings(draft.varying)[0])
    return dict(zip(draft.function.params, inputs, strict=True))


def sizes_of(draft: Draft) -> dict[str, int]:
    """The value of each run-time size in the call."""
    return draft.graph.bindings(draft.varying)[1] | draft.trace.sizes.extents.sizes


def _value_of(term: Term) -> Array:
    return buffers_of(term)[0].view().copy()


def _array_value(array: Array, dtype: DType) -> Array:
    return np.array(array, array.dtype.newbyteorder("="), order="C").view(dtype.storage)


def _number(packed: Any) -> Input:
    return Input("a number", partial(np.array, packed))


class _Paths:
    """The expression by which the trace first reached each object."""

    def __init__(self, trace: Trace) -> None:
        self.args, self.kwargs = (trace.state.found[id(each)] for each in trace.state.call.value)
        function = trace.state.function.value
        self.positional = positional_names(getattr(function, "forward", function))
        self.by_id: dict[int, str] = {}
        # Twice, since an object that is a key, as a parameter is in an optimizer's state, gets its own name later.
        for number, found in [*trace.state.found.items()] * 2:
            if found.parents:
                self.by_id[number] = self.of_slot(*found.parents[0])
            # The walk does not enter an ONNX model, whose weights cannot be replaced.
            if isinstance(weights := inspect.getattr_static(found.value, "weights", None), MappingProxyType):
                self.by_id |= {id(tensor): str(name) for name, tensor in weights.items()}

    def of_slot(self, holder: Holder, key: Any) -> str:
        owner: Found = holder.found
        if owner is self.args:
            return self.positional[key] if key < len(self.positional) else f"args[{key}]"
        if owner is self.kwargs or id(owner.value) not in self.by_id:
            return holder.label or ("self" if key == "__self__" else str(key))
        path = self.by_id[id(owner.value)][-_LONGEST_PATH:]
        if holder.access not in (ways.ITEMS, ways.ELEMENTS):
            return f"{path}.{key}"
        return f"{path}[{repr(key) if is_atom(key) else self.by_id.get(id(key), '...')}]"
