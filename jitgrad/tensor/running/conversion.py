"""Between tensors and the host's data: NumPy arrays, nested lists and scalars."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad import ops
from jitgrad.engine.devices import device_named
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.tensor.lazy.exchange import lies_on_gpu, term_from_gpu
from jitgrad.tensor.lazy.file_views import mapped_array
from jitgrad.tensor.lazy.graphs import CARRIERS
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.operations import apply, cast, term_from_node
from jitgrad.tensor.lazy.placement import CPU, GPU, copy_to, default_device
from jitgrad.tensor.lazy.scalars import RuntimeScalar, default_dtype, pin, scalar_term
from jitgrad.tensor.lazy.templates import MOVE
from jitgrad.tensor.lazy.terms import MEGABYTE_BITS, SAME, Role, Step, Term, copied, kind_of, new_term, stored
from jitgrad.tensor.running.eager import buffers_of

DTYPES = {dtype.storage: dtype for dtype in dtypes.ALL if dtype is not dtypes.bfloat16}
"""By NumPy's dtype, in the machine's byte order."""
MAX_AXES = 64
"""NumPy's limit, through which values are read."""
_MOVE = Step(MOVE)


def placed(term: Term, device: str) -> Term:
    """The same value on a device. Outside a trace, a tensor is computed where it is and copied at once."""
    kind, mode = term.kind, current_mode()
    if kind.device == device:
        return term
    role = Role.DERIVED if kind.tracked and mode.recording else Role.PLAIN
    moved = kind_of(kind.dtype, kind.shape, device, role)
    buffer = term.buffer if mode.scope or kind.device is None else buffers_of(term)[0]
    if buffer is not None:
        buffer = buffer if buffer.device == device else copy_to(buffer, device)
        step, operands = (_MOVE, (term,)) if moved.derived else (SAME, ())
        return new_term(moved, step, operands, buffer, buffer.nbytes >> MEGABYTE_BITS)
    if not term.operands and term.step.template.lines:  # a constant stays one, which a trace makes use of
        return new_term(moved, term.step, (), None, term.weight)
    return new_term(moved, _MOVE, (term,), None, term.weight + 1)


def tensor_term(data: Any, dtype: DType | None = None, device: str | None = None) -> Term:
    """Like `term_of`, but on `device`, or else where the data is, or else on the default device."""
    term = term_of(data, dtype, usual := device or default_device())
    wanted = device or term.kind.device or usual
    return term if term.kind.device == wanted else placed(term, wanted)


def term_of(data: Any, dtype: DType | None = None, device: str | None = None) -> Term:
    """The value of `data`. Host data is copied: straight to `device`, where that saves a step."""
    if isinstance(data, Handle):
        return cast(data._local()._term, dtype)
    if isinstance(data, UOp):
        return cast(term_from_node(data), dtype)
    if type(data) is RuntimeScalar:
        exact = dtype or (DTYPES.get(data.dtype) if isinstance(data, np.generic) else None)
        return scalar_term(data, exact or default_dtype(data)) or term_of(pin(data), dtype)
    if isinstance(data, (list, tuple)) and _holds_tensor(data):
        items = [item if isinstance(item, (bool, int, float)) else term_of(item, dtype) for item in data]
        dtype = dtype or ops.result_type(*[item.kind.dtype if type(item) is Term else pin(item) for item in items])
        terms = [cast(item, dtype) if type(item) is Term else term_of(item, dtype) for item in items]
        try:
            return apply(ops.stack, terms)
        except ValueError as error:
            raise ValueError(f"expected one tensor, got a {type(data).__name__} of unlike ones ({error})") from None
    if type(data) is np.ndarray and data.dtype in DTYPES:
        array = data
    elif lies_on_gpu(data):
        return cast(term_from_gpu(data), dtype)
    else:
        array = _host_array(data, dtype)
    if dtype is dtypes.bfloat16:
        return cast(term_of(array, None, device), dtype)
    own = DTYPES.get(array.dtype)
    dtype = dtype or own or dtypes.BY_NAME[array.dtype.name]
    if array.ndim == 0 and current_mode().scope is not None:
        return apply(UOp.const, dtype, array.astype(dtype.storage).item())
    if dtype is own and array.flags.c_contiguous and device != GPU:
        return copied(array, dtype, array.shape, device is not None)
    return stored(device_named(device or CPU).storage.from_numpy(array, dtype), device is not None)


def _holds_tensor(data: list[Any] | tuple[Any, ...]) -> bool:
    level = [data]
    for _ in range(MAX_AXES + 1):
        kinds = set(map(type, chain.from_iterable(level)))
        if any(issubclass(kind, Handle) or kind is RuntimeScalar for kind in kinds):
            return True
        if not any(issubclass(kind, (list, tuple)) for kind in kinds):
            return False
        level = list({id(item): item for items in level for item in items if isinstance(item, (list, tuple))}.values())
    raise ValueError(f"Tensor: the data holds itself, or is nested more than {MAX_AXES} deep")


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
    if array.dtype not in DTYPES and array.dtype.name not in dtypes.BY_NAME:
        found = type(data).__name__ if array.ndim == 0 else f"{type(data).__name__} of {array.dtype}"
        raise TypeError(f"Tensor: expected booleans, floats or integers of up to 64 bits, got {found}")
    if is_python and dtype is None and array.dtype == np.float64:
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    return array


def single_value(tensor: Handle) -> Any:
    """The first element, as a Python value."""
    term = tensor._local()._term
    carrier, scalar_type = CARRIERS[term.kind.dtype]
    if carrier is not term.kind.dtype or term.kind.device == GPU:
        return shared_array(tensor).item()
    buffer = term.buffer or buffers_of(term)[0]
    return scalar_type.from_address(buffer.address).value


def shared_array(tensor: Handle) -> NDArray[Any]:
    """A read-only array over the tensor's memory, or a copy from the GPU. bfloat16 comes as float32."""
    term = tensor._local()._term
    if term.kind.dtype is dtypes.bfloat16:
        term = cast(term, dtypes.float32)
    array = mapped_array(term) if term.step.template.only_views else None
    if array is None:
        array = (term.buffer or buffers_of(term)[0]).view()
    array.flags.writeable = False
    return array
