"""The Array API's questions about dtypes and about the library, which take tensors and give Python values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jitgrad import ops
from jitgrad.errors import DeviceError
from jitgrad.ir import DType, dtypes
from jitgrad.settings import current_options, device_name
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.placement import CPU, GPU, usable
from jitgrad.tensor.lazy.scalars import pin
from jitgrad.tensor.running.conversion import MAX_AXES

__all__ = ["__array_namespace_info__", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

Answer = TypeVar("Answer")


def _on_dtypes(function: Callable[..., Answer]) -> Callable[..., Answer]:
    @functools.wraps(function)
    def ask(*args: Any) -> Answer:
        return function(*[each.dtype if isinstance(each, Handle) else pin(each) for each in args])

    return ask


can_cast, result_type = _on_dtypes(ops.can_cast), _on_dtypes(ops.result_type)
finfo, iinfo = _on_dtypes(ops.finfo), _on_dtypes(ops.iinfo)
isdtype = ops.isdtype


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_AXES}

    def default_device(self) -> str:
        return current_options().device

    def devices(self) -> list[str]:
        try:
            return [CPU, usable(GPU)]
        except DeviceError:
            return [CPU]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        device_name(CPU if device is None else device)
        return {"real floating": dtypes.float32, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        device_name(CPU if device is None else device)
        standard = [dtype for dtype in dtypes.ALL if dtype not in dtypes.HALVES]
        return {dtype.name: dtype for dtype in standard if kind is None or ops.isdtype(dtype, kind)}


__array_namespace_info__ = NamespaceInfo
