"""Memory on the card, lent to other libraries and copied from them, by DLPack and `__cuda_array_interface__`.

Either way the card's queued work is finished first, so nobody's streams matter.
"""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.gpu.memory import GpuBuffer, copy_on_card, synchronize
from jitgrad.ir import DType, dtypes

DLPACK_CUDA = 2
_DEFAULT_STREAM = 1
_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_BFLOAT_CODE = 4
_VERSIONED_HEAD_BYTES = 32  # the version, the context, the deleter and the flags come before the tensor

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _code_of(dtype: DType) -> int:
    return _BFLOAT_CODE if dtype is dtypes.bfloat16 else _CODES[dtype.kind]


_BY_CODE = {(_code_of(dtype), 8 * dtype.itemsize, 1): dtype for dtype in dtypes.ALL}


class _Disguise:
    """Passes a buffer off as the host's memory. NumPy then writes the capsule and its deleter, and reads nothing."""

    def __init__(self, buffer: GpuBuffer, read_only: bool) -> None:
        self.buffer = buffer
        data, kind = (buffer.address, read_only), buffer.dtype.storage.str
        self.__array_interface__ = {"version": 3, "data": data, "shape": buffer.shape, "typestr": kind}


def capsule_of(buffer: GpuBuffer, max_version: tuple[int, int] | None) -> Any:
    """A DLPack capsule that keeps the buffer alive. Before version 1 it cannot say that the memory is read-only."""
    buffer.lend()
    versioned = max_version is not None and max_version[0] >= 1
    capsule = np.asarray(_Disguise(buffer, versioned)).__dlpack__(max_version=max_version)
    start = _capsule_pointer(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    tensor = _DLTensor.from_address(start + _VERSIONED_HEAD_BYTES * versioned)
    tensor.device_type, tensor.code = DLPACK_CUDA, _code_of(buffer.dtype)
    return capsule


def interface_of(buffer: GpuBuffer) -> dict[str, Any]:
    """The caller keeps the buffer alive. PyTorch refuses memory that says it is read-only, so this does not."""
    if buffer.dtype is dtypes.bfloat16:
        raise TypeError("__cuda_array_interface__ has no bfloat16: use DLPack, as in torch.from_dlpack(tensor)")
    buffer.lend()
    data = (buffer.address if buffer.nbytes else 0, False)
    return {"version": 3, "data": data, "shape": buffer.shape, "typestr": buffer.dtype.storage.str, "stream": None}


@dataclass(frozen=True)
class Strided:
    """An array whose element at an index lies in `buffer` at `start`, plus the index times `strides`."""

    buffer: GpuBuffer
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """None if `buffer` is the array itself."""
    start: int = 0


def copy_of(array: Any) -> Strided:
    """The contents of another library's array on the card."""
    if not hasattr(array, "__dlpack__"):
        return _copy_by_interface(array.__cuda_array_interface__)
    capsule = array.__dlpack__(stream=_DEFAULT_STREAM)  # it frees itself, as it is never marked as taken
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.device_number:
        raise ValueError(f"Tensor: the data lies on card {tensor.device_number}, and jitgrad uses only the first")
    dtype = _BY_CODE.get((tensor.code, tensor.bits, tensor.lanes))
    shape, strides = (tuple(each[: tensor.ndim]) if each else None for each in (tensor.shape, tensor.strides))
    if dtype and strides:  # CuPy divides a negative stride by the element's size as if it had no sign
        strides = tuple(ctypes.c_int64(each * dtype.itemsize).value // dtype.itemsize for each in strides)
    return _copy(tensor.data + tensor.byte_offset, dtype, shape or (), strides)


def _copy_by_interface(interface: dict[str, Any]) -> Strided:
    kind, strides = np.dtype(interface["typestr"]), interface.get("strides")
    if interface.get("mask") is not None or not kind.isnative or any(each % kind.itemsize for each in strides or ()):
        raise ValueError("Tensor: data on the GPU must be unmasked, aligned and little-endian")
    strides = strides and tuple(each // kind.itemsize for each in strides)
    return _copy(interface["data"][0], dtypes.BY_NAME.get(kind.name), tuple(interface["shape"]), strides)


def _copy(address: int, dtype: DType | None, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Strided:
    if dtype is None:
        raise TypeError("Tensor: expected booleans, floats of 16 to 64 bits, or integers of up to 64 bits")
    dense = (shape[axis] == 1 or step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(strides or ()))
    if strides is None or 0 in shape or all(dense):
        found = Strided(GpuBuffer(dtype, shape), shape, None)
    else:
        reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
        span = GpuBuffer(dtype, (sum(map(abs, reaches)) + 1,))
        found = Strided(span, shape, strides, -sum(min(reach, 0) for reach in reaches))
    synchronize()
    copy_on_card(found.buffer.address, address - found.start * dtype.itemsize, found.buffer.nbytes)
    synchronize()
    return found
