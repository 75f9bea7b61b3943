"""Between tensors and the host's data: NumPy arrays, nested lists and scalars."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad import ops
from jitgrad.cpu.memory import Buffer
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.tensor.eager import buffers_of
from jitgrad.tensor.handle import Handle, operand_node, wrap
from jitgrad.tensor.mode import current_mode
from jitgrad.tensor.scalars import RuntimeScalar, default_dtype, pin, scalar_node
from jitgrad.tensor.tokens import buffer_node


def check_device(device: object) -> None:
    if device is None or device == "cpu":
        return
    if isinstance(device, str) and device.partition(":")[0] == "cuda":
        raise RuntimeError(f"device {device!r} is not available: this version of jitgrad runs on 'cpu' only")
    raise ValueError(f"unknown device {device!r}; the only device is 'cpu'")


def value_of(data: Any, dtype: DType | None = None) -> UOp | Buffer:
    """What a tensor of `data` holds. Host data is copied."""
    if isinstance(data, (Handle, UOp)):
        node = data if isinstance(data, UOp) else operand_node(data)
        return node.cast(dtype or node.dtype)
    if type(data) is RuntimeScalar:
        exact = dtype or (dtypes.BY_NAME.get(data.dtype.name) if isinstance(data, np.generic) else None)
        return scalar_node(data, exact or default_dtype(data)) or value_of(pin(data), dtype)
    if isinstance(data, (list, tuple)) and _holds_tensor(data):
        items = [item if isinstance(item, (bool, int, float)) else node_of(item, dtype) for item in data]
        dtype = dtype or ops.result_type(*map(pin, items))
        return ops.stack([node_of(item, dtype) for item in items])
    array = _host_array(data, dtype)
    if dtype is dtypes.bfloat16:
        return node_of(array).cast(dtype)
    dtype = dtype or dtypes.BY_NAME[array.dtype.name]
    if array.ndim == 0 and current_mode().scope is not None:
        return UOp.const(dtype, array.astype(dtype.storage).item())
    return Buffer.from_numpy(array, dtype)


def node_of(data: Any, dtype: DType | None = None) -> UOp:
    value = value_of(data, dtype)
    return value if isinstance(value, UOp) else buffer_node(value)


def _holds_tensor(data: list[Any] | tuple[Any, ...]) -> bool:
    pending = [data]
    for items in pending:
        kinds = set(map(type, items))
        if any(issubclass(kind, Handle) or kind is RuntimeScalar for kind in kinds):
            return True
        if any(issubclass(kind, (list, tuple)) for kind in kinds):
            pending += [item for item in items if isinstance(item, (list, tuple))]
    return False


def _host_array(data: Any, dtype: DType | None) -> NDArray[Any]:
    first = data
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    is_python = isinstance(first, (list, tuple, range, bool, int, float)) and not isinstance(first, np.generic)
    try:
        # Given the integer dtype, NumPy refuses a Python number that does not fit.
        array = np.asarray(data, dtype.storage if is_python and dtype is not None and dtype.is_integer else None)
    except ValueError as error:
        raise ValueError(f"Tensor: the data is not a rectangular block of numbers ({error})") from None
    if array.dtype.name not in dtypes.BY_NAME:
        found = type(data).__name__ if array.ndim == 0 else f"{type(data).__name__} of {array.dtype}"
        raise TypeError(f"Tensor: expected booleans, floats or integers of up to 64 bits, got {found}")
    if is_python and dtype is None and array.dtype == np.float64:
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    return array


def shared_array(tensor: Handle) -> NDArray[Any]:
    """A read-only array over the tensor's memory. NumPy has no bfloat16, so that comes as float32."""
    local = tensor._local()
    if local.dtype is dtypes.bfloat16:
        local = wrap(local._untracked().cast(dtypes.float32), None)
    array = (local._buffer or buffers_of(local)[0]).view()
    array.flags.writeable = False
    return array
