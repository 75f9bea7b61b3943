"""Takes a function of nodes from `jitgrad.ops`. Gives the same function of tensors, arrays, lists and scalars."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from inspect import CO_VARARGS
from typing import TYPE_CHECKING, Any, overload
from weakref import WeakSet

import numpy as np

from jitgrad import ops
from jitgrad.hints import keyword_advice
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.runtime.recording import logs, users_line
from jitgrad.settings import current_options
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.operations import Result, results_of
from jitgrad.tensor.lazy.placement import free_device, settle
from jitgrad.tensor.lazy.scalars import RuntimeScalar, default_dtype, derive, pin, scalar_term, symbolic, weak_kind
from jitgrad.tensor.lazy.terms import Kind, Step, Term
from jitgrad.tensor.running.conversion import term_of
from jitgrad.tensor.running.eager import PENDING_LIMIT, limit_pending

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor

Converter = Callable[[Any], Any]

_operations: WeakSet[_Operation] = WeakSet()
_SHORTCUTS = 512  # for one function; a large model calls it on a few hundred kinds of operands
_SIMPLE = {float, int, bool, type(None), type(...), DType}
_ABSENT: Any = object()
_new = object.__new__


def _tensor(value: Any) -> Term | None:
    return None if value is None else term_of(value)


def _tensors(values: Any) -> Any:
    return None if values is None else [term_of(value) for value in values]


def _operand(value: Any) -> Any:
    return term_of(value) if isinstance(value, (Handle, list, tuple, range, np.ndarray)) else value


def _setting(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_setting, value))
    return term_of(value) if isinstance(value, Handle) else symbolic(value)


def _plain(value: Any) -> Any:
    """A setting that no node can be, so an integer tensor without axes gives its value."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    if isinstance(value, Handle.tensor_type) and value.dtype.is_integer and not value.shape:
        return value.__index__()
    return _setting(value)


def _operand_or_setting(value: Any) -> Any:
    return _setting(value) if isinstance(value, (tuple, list)) else _operand(value)


def _key(key: Any) -> tuple[Any, ...]:
    """An index. An integer that changes from call to call indexes as a tensor, and so may the start of a slice."""
    items = [_key_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    if any(type(item) is Term and item.kind.dtype is dtypes.bool for item in items):
        return tuple(map(pin, items))
    return tuple(_running_index(item) if type(item) is RuntimeScalar else item for item in items)


def _key_item(item: Any) -> Any:
    if type(item) is slice:
        return slice(_plain(item.start), _plain(item.stop), _plain(item.step))
    if isinstance(item, (list, tuple, range)) and not len(item):
        return term_of(item, dtypes.int64)
    return _operand(item)


def _running_index(index: Any) -> Any:
    return (default_dtype(index) is dtypes.int64 and scalar_term(index, dtypes.int64)) or pin(index)


_CONVERTERS: dict[str, Converter] = {
    "UOp": term_of,
    "UOp | None": _tensor,
    "Sequence[UOp]": _tensors,
    "tuple[UOp, UOp] | None": _tensors,
    "Operand": _operand,
    "Operand | None": _operand,
    "Operand | Sequence[Any]": _operand_or_setting,
}


def _converter(name: str, annotation: str) -> Converter:
    if name == "key" and annotation == "Any":
        return _key
    may_be_node = "UOp" in annotation or "Operand" in annotation or "Any" in annotation
    return _CONVERTERS.get(annotation, _setting if may_be_node else _plain)


class _Signature:
    """How to convert each argument of a function, which its annotations tell."""

    def __init__(self, function: Callable[..., Any]) -> None:
        code, annotations = function.__code__, function.__annotations__
        named = code.co_argcount + code.co_kwonlyargcount
        self.converters = {name: _converter(name, str(annotation)) for name, annotation in annotations.items()}
        self.names = code.co_varnames[: code.co_argcount]
        self.rest = code.co_varnames[named] if code.co_flags & CO_VARARGS else ""
        self.name, self.keywords = function.__name__, code.co_varnames[code.co_posonlyargcount : named]

    def adapt(self, kwargs: dict[str, Any]) -> None:
        """Turn the keywords that `np.std(tensor)` and its like pass on to a method into the function's own."""
        if kwargs.keys() <= self.converters.keys():
            return
        for name in ("out", "dtype"):
            if name not in self.converters and kwargs.get(name, ...) is None:
                del kwargs[name]
        if "ddof" in kwargs and "correction" in self.converters:
            kwargs.setdefault("correction", kwargs.pop("ddof"))
        for name in kwargs:
            if name not in self.converters:
                advice = keyword_advice(name, f"its keywords are {', '.join(self.keywords) or 'none'}")
                raise TypeError(f"{self.name}() got an unexpected keyword argument {name!r}: {advice}")

    def convert(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The positional arguments and then the others, with terms for nodes."""
        names = self.names[: len(args)]
        if kwargs or len(names) < len(args):
            names, args = (*names, *[self.rest] * (len(args) - len(names)), *kwargs), (*args, *kwargs.values())
        converters, values = self.converters, []
        for name, value in zip(names, args):  # noqa: B905 (as long by construction, and a keyword takes time)
            values.append(converters.get(name, _setting)(value))
        if RuntimeScalar in map(type, values):
            values = [_scalar_operand(each, names, values) if type(each) is RuntimeScalar else each for each in values]
        return values


def _scalar_operand(scalar: RuntimeScalar, names: Sequence[str], values: list[Any]) -> Any:
    """A run-time scalar as a term of the dtype that the plain number would have been given."""
    peers: list[Any] = [
        value.kind.dtype if type(value) is Term else value
        for name, value in zip(names, values, strict=True)
        if (type(value) is Term and name not in ("condition", "indices")) or (name == "dtype" and value is not None)
    ]
    dtype = ops.result_type(*peers, False)
    if not dtype.is_float:
        dtype = ops.result_type(dtype, pin(derive(weak_kind, scalar)))
    return scalar_term(scalar, dtype) or pin(scalar)


class _Operation:
    """A lifted function, but for its shortest path."""

    def __init__(self, function: Callable[..., Any], any_number: bool) -> None:
        self.function, self.signature, self.any_number = function, _Signature(function), any_number
        self.shortcuts: dict[tuple[Any, ...] | None, tuple[Kind, Step]] = {}
        """The eager calls seen so far that have one or two arguments, each a tensor or a simple value."""
        _operations.add(self)

    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], key: tuple[Any, ...] | None, given: tuple[Term, ...]
    ) -> Any:
        """`key` is the call's among the shortcuts, if it can have one, and `given` are the terms of its tensors."""
        scope, options = current_mode().scope, current_options()
        # Finding the line would double the time of an eager operation, where only these options and a profile show it.
        origin = users_line() if scope or logs or options.debug or options.verify else None
        family, number = self._family(args, key)
        if family and (known := self.shortcuts.get(family)):
            step = Step(known[1].template, (UOp.const(given[0].kind.dtype, number),))
            term = Result(known[0], step, [0]).term(given, origin)
        else:
            if kwargs:
                self.signature.adapt(kwargs)
            sequence, results, operands = results_of(self.function, self.signature.convert(args, kwargs), (*kwargs,))
            if sequence:
                return sequence(wrap(_settled(result.term(operands, origin)), scope) for result in results)
            term = _settled(results[0].term(operands, origin))
        if key and not origin and term.operands == given:
            if len(self.shortcuts) >= _SHORTCUTS:
                self.shortcuts.clear()
            self.shortcuts[key] = self.shortcuts[family or key] = term.kind, term.step
        if scope:
            term.weight = 0
        elif term.weight > PENDING_LIMIT:
            limit_pending(term)
        return wrap(term, scope)

    def _family(self, args: tuple[Any, ...], key: tuple[Any, ...] | None) -> tuple[tuple[Any, ...] | None, float]:
        """The key of all the calls that differ from this one only in their float, if those build one template."""
        if self.any_number and key and float in key:
            place = key.index(float)
            if args[2 - place].dtype.is_float:
                return key[: place + 1] + key[place + 2 :], args[place - 1]
        return None, 0.0


def _settled(term: Term) -> Term:
    return term if term.kind.device else settle(term, free_device())


def forget_shortcuts() -> None:
    """Make every operation take the way that finds the user's line, for as long as anything is recording."""
    for operation in list(_operations):
        operation.shortcuts.clear()


@overload
def lift(function: Callable[..., UOp], *, any_number: bool = ...) -> Callable[..., Tensor]: ...
@overload
def lift(function: Callable[..., list[UOp]]) -> Callable[..., list[Tensor]]: ...
@overload
def lift(function: Callable[..., tuple[UOp, ...]]) -> Callable[..., tuple[Tensor, ...]]: ...
def lift(function: Callable[..., Any], *, any_number: bool = False) -> Callable[..., Any]:
    """Parameters annotated `UOp` take tensors or host data, and those annotated `Operand` scalars as well.

    What the function builds must depend on its arguments alone, since it is run once for each kind of call.
    `any_number` promises that beside a float tensor, a Python float is nothing but one constant in the graph.
    """
    operation = _Operation(function, any_number)
    shortcuts = operation.shortcuts

    @functools.wraps(function)
    def lifted(first: Any = _ABSENT, second: Any = _ABSENT, /, *more: Any, **kwargs: Any) -> Any:
        # Written out, since this is nearly all the time that a repeated operation takes. `or` tells 0.0 from -0.0.
        key: tuple[Any, ...] | None = None
        operands: tuple[Term, ...] = ()
        if more or kwargs:
            pass
        elif isinstance(first, Handle):
            a = first._term
            if isinstance(second, Handle):
                b = second._term
                key, operands, weight = (current_mode(), a.kind, b.kind), (a, b), a.weight + b.weight
            elif second is _ABSENT:
                key, operands, weight = (current_mode(), a.kind), (a,), a.weight
            elif type(second) in _SIMPLE:
                key, operands, weight = (current_mode(), a.kind, type(second), second or repr(second)), (a,), a.weight
        elif isinstance(second, Handle) and type(first) in _SIMPLE:
            b = second._term
            key, operands, weight = (current_mode(), type(first), first or repr(first), b.kind), (b,), b.weight
        if (known := shortcuts.get(key)) is None or weight >= PENDING_LIMIT:
            args = () if first is _ABSENT else (first,) if second is _ABSENT else (first, second, *more)
            return operation.call(args, kwargs, key, operands)
        term = Term()
        term.kind, term.step = known
        term.operands, term.buffer, term.weight = operands, None, weight + 1
        tensor = _new(Handle.tensor_type)
        tensor._term, tensor._grad, tensor._scope = term, None, None
        return tensor

    lifted.__module__ = sys._getframe(1).f_globals["__name__"]  # where pickle will find it
    return lifted
