"""Between tensors on the GPU and other libraries' arrays there."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from jitgrad import ops
from jitgrad.ir import UOp
from jitgrad.tensor.lazy.operations import apply
from jitgrad.tensor.lazy.terms import Term, stored

DLPACK_DEVICES = {"cpu": (1, 0), "cuda": (2, 0)}


def gpu_exchange() -> Any:
    """The module that speaks the protocols, which a process without a GPU never needs."""
    return import_module("jitgrad.gpu.exchange")


def lies_on_gpu(data: Any) -> bool:
    if hasattr(data, "__dlpack_device__"):
        return bool(data.__dlpack_device__()[0] == DLPACK_DEVICES["cuda"][0])
    return hasattr(data, "__cuda_array_interface__")


def term_from_gpu(array: Any) -> Term:
    found = gpu_exchange().copy_of(array)
    term = stored(found.buffer)
    return term if found.strides is None else apply(_strided, term, found.shape, found.strides, found.start)


def _strided(span: UOp, shape: tuple[int, ...], strides: tuple[int, ...], start: int) -> UOp:
    places = ops.full((), start)
    for extent, stride in zip(shape, strides, strict=True):
        places = ops.add(ops.expand_dims(places, axis=-1), ops.multiply(ops.arange(extent), stride))
    return ops.getitem(span, places)
