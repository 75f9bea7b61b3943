"""Tensors from data, shapes and numbers. Each function also takes `device` and `requires_grad`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jitgrad import ops
from jitgrad.ir import UOp
from jitgrad.tensor.lazy.exchange import lies_on_gpu
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.placement import default_device, settle, usable
from jitgrad.tensor.lifting import lift

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like", "linspace",
    "ones", "ones_like", "zeros", "zeros_like",
]  # fmt: skip


def creating(function: Callable[..., UOp]) -> Callable[..., Tensor]:
    """Like `lift`, but the function also takes `device` and `requires_grad`."""
    lifted = lift(function)

    @functools.wraps(lifted)
    def create(*args: Any, device: str | None = None, requires_grad: bool = False, **kwargs: Any) -> Tensor:
        tensor = lifted(*args, **kwargs)
        if device is not None or tensor._term.kind.device is None:
            settle(tensor._term, default_device() if device is None else usable(device))
        return tensor.requires_grad_() if requires_grad else tensor

    own, added = inspect.signature(function), inspect.signature(create, follow_wrapped=False).parameters
    parameters = [*own.parameters.values(), added["device"], added["requires_grad"]]
    vars(create)["__signature__"] = own.replace(parameters=parameters, return_annotation="Tensor")
    return create


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, np.integer)) or (isinstance(value, Handle) and not value.shape)


def spreading(function: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
    """Lets the shape or axes at `place` among the arguments be given as separate integers: `zeros(2, 3)`."""

    @functools.wraps(function)
    def gather(*args: Any, **kwargs: Any) -> Tensor:
        end = place
        while end < len(args) and _is_integer(args[end]):
            end += 1
        if end > place + 1:
            args = (*args[:place], args[place:end], *args[end:])
        return function(*args, **kwargs)

    return gather


arange = creating(ops.arange)
empty = spreading(creating(ops.empty), 0)
empty_like = creating(ops.empty_like)
eye = creating(ops.eye)
full = creating(ops.full)
full_like = creating(ops.full_like)
linspace = creating(ops.linspace)
ones = spreading(creating(ops.ones), 0)
ones_like = creating(ops.ones_like)
zeros = spreading(creating(ops.zeros), 0)
zeros_like = creating(ops.zeros_like)
_astype = lift(ops.astype)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """`x` converted to a dtype, with floats truncated to integers. Without `copy`, it may come back itself."""
    unchanged = not copy and isinstance(x, Handle.tensor_type) and x.dtype is ops.as_dtype(dtype)
    converted: Tensor = x if unchanged else _astype(x, dtype)
    return converted if device is None else converted.to(device)


def asarray(obj: Any, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor of the data. A tensor that already has the dtype and device comes back itself, unless `copy` is set."""
    device = None if device is None else usable(device)
    dtype = None if dtype is None else ops.as_dtype(dtype)
    if isinstance(obj, Handle.tensor_type):
        if dtype in (None, obj.dtype) and device in (None, obj.device) and not copy:
            return obj
        if copy and not obj.requires_grad:
            return Handle.tensor_type(obj, dtype, device)
        if copy is not False:
            return obj.astype(dtype or obj.dtype).to(device)
    if copy is False:
        raise ValueError("asarray: a tensor owns its memory, so this needs a copy")
    return Handle.tensor_type(obj, dtype, device)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor with the contents of any object that speaks DLPack."""
    return asarray(x if isinstance(x, Handle) or lies_on_gpu(x) else np.from_dlpack(x), device=device, copy=copy)
