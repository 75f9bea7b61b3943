"""Takes a function of nodes from `jitgrad.ops`. Gives the same function of tensors, arrays, lists and scalars."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from inspect import CO_VARARGS
from itertools import repeat
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from jitgrad import ops
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.uop import Origin
from jitgrad.tensor.conversion import node_of
from jitgrad.tensor.eager import PENDING_LIMIT, limit_pending
from jitgrad.tensor.handle import Handle, operand_node
from jitgrad.tensor.mode import EAGER, current_mode
from jitgrad.tensor.scalars import RuntimeScalar, default_dtype, derive, pin, scalar_node, weak_kind

if TYPE_CHECKING:
    from jitgrad.tensor.scopes import Scope
    from jitgrad.tensor.tensor import Tensor

Converter = Callable[[Any], Any]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_set_origin = vars(UOp)["origin"].__set__  # the slot itself, without the Python check of `UOp.__setattr__`
_new, _new_tuple = object.__new__, tuple.__new__


def _tensor(value: Any) -> UOp | None:
    return None if value is None else node_of(value)


def _tensors(values: Any) -> Any:
    return None if values is None else [node_of(value) for value in values]


def _operand(value: Any) -> Any:
    return node_of(value) if isinstance(value, (Handle, list, tuple, range, np.ndarray)) else value


def _setting(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_setting, value))
    return operand_node(value) if isinstance(value, Handle) else pin(value)


def _operand_or_setting(value: Any) -> Any:
    return _setting(value) if isinstance(value, (tuple, list)) else _operand(value)


def _key(key: Any) -> tuple[Any, ...]:
    """An index. An integer that changes from call to call indexes as a tensor, and so may the start of a slice."""
    items = [_key_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    if any(isinstance(item, UOp) and item.dtype is dtypes.bool for item in items):
        return tuple(map(pin, items))
    return tuple(_running_index(item) if type(item) is RuntimeScalar else item for item in items)


def _key_item(item: Any) -> Any:
    if isinstance(item, (list, tuple, range)) and not len(item):
        return node_of(item, dtypes.int64)
    return _operand(item)


def _running_index(index: Any) -> Any:
    return (default_dtype(index) is dtypes.int64 and scalar_node(index, dtypes.int64)) or pin(index)


_CONVERTERS: dict[str, Converter] = {
    "UOp": node_of,
    "UOp | None": _tensor,
    "Sequence[UOp]": _tensors,
    "tuple[UOp, UOp] | None": _tensors,
    "Operand": _operand,
    "Operand | None": _operand,
    "Operand | Sequence[Any]": _operand_or_setting,
}


class _Signature:
    """How to convert each argument of a function, which its annotations tell."""

    def __init__(self, function: Callable[..., Any]) -> None:
        code, annotations = function.__code__, function.__annotations__
        named = code.co_argcount + code.co_kwonlyargcount
        self.converters = {
            name: _key if name == "key" and annotation == "Any" else _CONVERTERS.get(annotation, _setting)
            for name, annotation in annotations.items()
        }
        self.names = code.co_varnames[: code.co_argcount]
        self.rest = code.co_varnames[named] if code.co_flags & CO_VARARGS else ""

    def convert(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any], int]:
        """The arguments for the function of nodes, and the pending work under them."""
        if "out" in kwargs and kwargs["out"] is None:  # which `np.sum(tensor)` passes on to the method
            del kwargs["out"]
        names = [*self.names[: len(args)], *[self.rest] * (len(args) - len(self.names)), *kwargs]
        given = [*args, *kwargs.values()]
        values = [self.converters.get(name, _setting)(value) for name, value in zip(names, given, strict=True)]
        if RuntimeScalar in map(type, values):
            values = [_scalar_operand(each, names, values) if type(each) is RuntimeScalar else each for each in values]
        pending = 0
        for value in given:
            for each in value if type(value) in (list, tuple) and value and isinstance(value[0], Handle) else (value,):
                pending += each._pending if isinstance(each, Handle) else 0
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True)), pending


def _scalar_operand(scalar: RuntimeScalar, names: list[str], values: list[Any]) -> Any:
    """A run-time scalar as a node of the dtype that the plain number would have been given."""
    peers = [
        value
        for name, value in zip(names, values, strict=True)
        if (isinstance(value, UOp) and name not in ("condition", "indices")) or (name == "dtype" and value is not None)
    ]
    dtype = ops.result_type(*peers, False)
    if not dtype.is_float:
        dtype = ops.result_type(dtype, pin(derive(weak_kind, scalar)))
    return scalar_node(scalar, dtype) or pin(scalar)


def _stamp_all(node: UOp, origin: Origin) -> None:
    pending = [node]
    for node in pending:
        if node.origin is None and node.src:
            _set_origin(node, origin)
            pending += node.src


def _wrapped(node: UOp, pending: int, scope: Scope | None) -> Tensor:
    """A result of a lifted function, with the user's line."""
    tensor = _new(Handle.tensor_type)
    tensor._node, tensor._scope, tensor._pending = node, scope, pending
    tensor._buffer = tensor._token = tensor._grad = None
    if node.origin is None:
        frame = sys._getframe(2)
        while (file := frame.f_code.co_filename).startswith(_PACKAGE) and frame.f_back is not None:
            frame = frame.f_back
        (_set_origin if scope is None else _stamp_all)(node, _new_tuple(Origin, (file, frame.f_lineno)))
    return tensor


@overload
def lift(function: Callable[..., UOp]) -> Callable[..., Tensor]: ...
@overload
def lift(function: Callable[..., list[UOp]]) -> Callable[..., list[Tensor]]: ...
@overload
def lift(function: Callable[..., tuple[UOp, ...]]) -> Callable[..., tuple[Tensor, ...]]: ...
def lift(function: Callable[..., Any]) -> Callable[..., Any]:
    """Parameters annotated `UOp` take tensors or host data, and those annotated `Operand` scalars as well."""
    signature = _Signature(function)
    # The types that each positional parameter takes as they are.
    plain = [
        () if signature.converters.get(name) in (node_of, _tensor) else (float, int, bool) for name in signature.names
    ]
    direct = len(plain) if not {_key, _tensors}.intersection(signature.converters.values()) else -1

    @functools.wraps(function)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        operands: list[Any] = []
        pending = 0
        if mode is EAGER and len(args) <= direct:
            for arg in args:
                if isinstance(arg, Handle):
                    node = arg._node
                    operands.append(node if node is not None and node.value is None else arg._graph())
                    pending += arg._pending
                elif type(arg) in plain[len(operands)]:
                    operands.append(arg)
                else:
                    break
        if len(operands) < len(args) or (kwargs and not _are_simple(kwargs, signature)):
            operands, kwargs, pending = signature.convert(args, kwargs)
        result = function(*operands, **kwargs) if kwargs else function(*operands)
        if type(result) is not UOp:
            return type(result)(map(_wrapped, result, repeat(pending + 1), repeat(mode.scope)))
        tensor = _wrapped(result, pending + 1, mode.scope)
        if pending >= PENDING_LIMIT and mode.scope is None:
            operands = result = node = None  # type: ignore[assignment]  # or they would count as held by the user
            limit_pending(tensor)
        return tensor

    return lifted


def _are_simple(kwargs: dict[str, Any], signature: _Signature) -> bool:
    for name, value in kwargs.items():
        if type(value) not in (int, bool, str, float) or signature.converters.get(name) is not _setting:
            return False
    return True


def anchored(node: UOp) -> UOp:
    """Eagerly, a node made from no tensor gets a marker. That tells what is built on it from the equal nodes in cached
    functions, so that it can remember its value."""
    if current_mode().scope is not None or node.tracked:
        return node
    return UOp(Ops.DETACH, node.dtype, (node,)).made_for(node)
