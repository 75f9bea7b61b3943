"""`Tensor`: an array whose operations build a graph, which is compiled and run when a value is needed."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Iterator
from typing import Any, Self
from weakref import finalize

import numpy as np
from numpy.typing import NDArray

from jitgrad import ops
from jitgrad.engine.devices import device_named
from jitgrad.errors import DeviceError, TracingError
from jitgrad.hints import add_hints
from jitgrad.ir import UOp
from jitgrad.tensor.callers import calls_attribute
from jitgrad.tensor.lazy.exchange import DLPACK_DEVICES, gpu_exchange
from jitgrad.tensor.lazy.file_views import apart_from_files
from jitgrad.tensor.lazy.graphs import node_of
from jitgrad.tensor.lazy.handle import Handle, reforms, wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.placement import CPU, GPU, default_device, usable
from jitgrad.tensor.lazy.terms import Leaf, Role, Term, detached, marked, stored
from jitgrad.tensor.operators import Operators
from jitgrad.tensor.running.backward import backward
from jitgrad.tensor.running.conversion import placed, shared_array, single_value, tensor_term
from jitgrad.tensor.running.eager import buffers_of, compute

_shown: dict[tuple[int, int], object] = {}

_UNTRACEABLE = {
    "array": "NumPy cannot take a traced tensor: write jg.sin(x) for np.sin(x), and jg.asarray(a)[x] for a[x]",
    "float": "`float` and `math` cannot take a traced tensor: write jg.sqrt(x) for math.sqrt(x)",
    "index": "a traced tensor cannot be a shape, the limit of a slice or a range, or a list's index: pass a Python "
    "integer as an argument, or write x[start + jg.arange(n)] for a slice",
    "format": "a traced tensor cannot be formatted: return it, and print it outside",
}
"""By what has asked for the value."""


def _explained(error: TracingError, reader: str) -> TracingError:
    return (
        TracingError(f"{_UNTRACEABLE[reader]}.\n{error}") if reader in _UNTRACEABLE and current_mode().scope else error
    )


class Tensor(Operators):
    """An array of one dtype on one device. Its operations are recorded, and run when a value is needed.

    `data` is copied. Python floats make float32, Python integers int64, and arrays keep their dtype.
    """

    __slots__ = ()

    def __init__(self, data: Any, dtype: Any = None, device: str | None = None, requires_grad: bool = False) -> None:
        dtype = None if dtype is None else ops.as_dtype(dtype)
        if isinstance(data, Handle):  # a view of a file is copied now, since a conversion would read it only later
            value = detached(data._local()._term)
            data = wrap(value if device == GPU else apart_from_files(value), current_mode().scope)
        term = tensor_term(data, dtype, None if device is None else usable(device))
        self._term = detached(term) if requires_grad else term
        self._grad, self._scope = None, current_mode().scope
        if requires_grad:
            self.requires_grad = True

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        if calls_attribute(sys._getframe(1)):
            raise TypeError("size is the number of elements, not a method: write x.shape, or x.shape[axis]")
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take in memory."""
        return self.size * self.dtype.itemsize

    @property
    def uop(self) -> UOp:
        """The node that gives this tensor's value."""
        return node_of(self._local()._term)

    @property
    def T(self) -> Tensor:
        """The axes reversed."""
        return self.permute_dims()

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return self.matrix_transpose()

    def to(self, device: Any = None, dtype: Any = None) -> Tensor:
        """This tensor on a device, in a dtype, or both. Itself if it is so already."""
        if dtype is None and device is not None and not isinstance(device, str):
            device, dtype = None, device
        moved = self
        if device is not None and (device := usable(device)) != self._term.kind.device:
            moved = wrap(placed(self._local()._term, device), current_mode().scope)
        return moved if dtype is None or ops.as_dtype(dtype) is self.dtype else moved.astype(dtype)

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """The Array API's name for `to(device)`."""
        return self.to(device)

    # Gradients

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to or through this tensor. Setting it makes the tensor a leaf, or detaches it."""
        return self._local()._term.kind.tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        local = self._local()
        if wanted and not self.dtype.is_float:
            raise TypeError(f"requires_grad: only floats have gradients, and this tensor is {self.dtype}")
        if bool(wanted) != (term := local._term).kind.tracked:
            local._term = marked(term, Leaf(local), Role.LEAF) if wanted else detached(term)

    @property
    def is_leaf(self) -> bool:
        """False if gradients flow through this tensor to others, so that it gets no `.grad` of its own."""
        return not self._local()._term.kind.derived

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and give this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has found for this tensor, if it was made to require them."""
        return self._local()._gradient()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"grad: expected a tensor or None, got {type(value).__name__}")
        if value is not None and (value.shape != self.shape or value.dtype is not self.dtype):
            wanted, found = (f"{each.dtype} of shape {each.shape}" for each in (self, value))
            raise ValueError(f"grad: the gradient of {wanted} cannot be {found}")
        if value is not None and value.device != self.device:
            raise DeviceError(f"grad: the gradient of a tensor on {self.device} cannot be on {value.device}")
        self._local()._grad = value

    def backward(self, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False) -> None:
        """Add this tensor's gradient to the `.grad` of each tensor under it that was made with `requires_grad`.

        `gradient` weighs the elements, and a single value needs none. Afterwards this tensor is detached, unless
        `retain_graph`. With `create_graph` the gradients can themselves be differentiated.
        """
        backward(self, gradient, create_graph if retain_graph is None else retain_graph, create_graph)

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows."""
        return wrap(detached(self._local()._term), current_mode().scope)

    @property
    def data(self) -> Tensor:
        """The detached value. Setting it is `assign`, but takes on the new value's shape, dtype and device."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        value = Tensor(value, device=None if isinstance(value, Handle) else self.device)
        if value.shape != self.shape or value.dtype is not self.dtype or value.device != self.device:
            if current_mode().scope not in (None, self._scope):
                raise TracingError(
                    "data: a traced function cannot change the shape, dtype or device of an outside tensor"
                )
            if self.requires_grad and not value.dtype.is_float:
                raise TypeError(f"data: a tensor that requires gradients cannot become {value.dtype}")
            reforms[0] += 1
        self._local()._rebind(value._term)

    # Values

    def realize(self) -> Self:
        """Compute the value now. While tracing this does nothing."""
        if self._term.buffer is None and current_mode().scope is None:
            compute((self._term,))
        return self

    def numpy(self) -> NDArray[Any]:
        """A copy that the caller owns. bfloat16 comes as float32."""
        array = shared_array(self)
        if self._term.kind.device != GPU:
            return array.copy()
        array.flags.writeable = True
        return array

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers, or as one number if there are no axes."""
        return shared_array(self).tolist()

    def item(self) -> Any:
        """The only value, as a Python number."""
        return self._only_value("item")

    def _only_value(self, name: str) -> Any:
        if self.shape and self.size != 1:
            advice = ". Reduce it with any() or all(), and write & and | for `and` and `or`" * (name == "bool")
            raise ValueError(f"{name}: needs a tensor of one value, but this one has shape {self.shape}{advice}")
        try:
            return single_value(self)
        except TracingError as error:
            raise _explained(error, name) from None

    def __bool__(self) -> bool:
        return bool(self._only_value("bool"))

    def __int__(self) -> int:
        return int(self._only_value("int"))

    def __float__(self) -> float:
        return float(self._only_value("float"))

    def __complex__(self) -> complex:
        return complex(self._only_value("complex"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._only_value("round"), ndigits)

    def __index__(self) -> int:
        if not self.dtype.is_integer or self.shape:
            raise TypeError(f"only an integer tensor without axes is an index, not {self.dtype} of shape {self.shape}")
        return int(self._only_value("index"))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor without axes has no length and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self[...].__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(self.equal(value).any())

    def __repr__(self) -> str:
        name, tracked = type(self).__name__, ", requires_grad=True" if self.requires_grad else ""
        try:
            values = np.array2string(shared_array(self), separator=", ", prefix=f"{name}(")
            if "..." in values or (not self.size and self.ndim > 1):
                values += f", shape={self.shape}"
        except TracingError:
            values = f"<traced, shape {self.shape}>"
        device = "" if self.device == CPU else f", device={self.device!r}"
        return f"{name}({values}, dtype={self.dtype}{device}{tracked})"

    def __format__(self, spec: str) -> str:
        return format(self._only_value("format"), spec) if spec else repr(self)

    # Exchange

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.device == GPU:
            raise ValueError("a tensor on cuda cannot become a NumPy array without a copy")
        try:
            return np.array(shared_array(self), dtype, copy=copy)
        except TracingError as error:
            raise _explained(error, "array") from None

    def __array_wrap__(self, array: NDArray[Any], context: Any = None, return_scalar: bool = False) -> Any:
        """NumPy passes each result of a ufunc of this tensor through here."""
        mode = current_mode()
        if context and mode.differentiating and mode.recording and self.requires_grad and array.dtype.kind == "f":
            raise RuntimeError(  # NumPy would swallow a TypeError
                f"grad: no gradient passes through NumPy's {context[0].__name__}. Call jitgrad's function, or give "
                "NumPy x.detach()"
            )
        return array[()] if return_scalar else array

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if self.device == GPU and dl_device in (None, DLPACK_DEVICES[GPU]):
            (buffer,) = buffers_of(self._local()._term)
            return gpu_exchange().capsule_of(buffer.copy() if copy else buffer, max_version)
        # Before version 1, DLPack cannot say that memory is read-only.
        array = shared_array(self) if max_version is not None and max_version[0] >= 1 else self.numpy()
        return array.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_DEVICES[self.device]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device != GPU:
            raise AttributeError("only a tensor on cuda has __cuda_array_interface__")
        (buffer,) = buffers_of(self._local()._term)
        if (id(self), id(buffer)) not in _shown:  # the taker holds only this tensor, which may go on to other values
            _shown[id(self), id(buffer)] = buffer
            finalize(self, _shown.pop, (id(self), id(buffer)))
        interface: dict[str, Any] = gpu_exchange().interface_of(buffer)
        return interface

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise ValueError(f"jitgrad follows the Array API standard up to 2024.12, not {api_version}")
        return sys.modules["jitgrad"]

    def __reduce__(self) -> tuple[Any, ...]:
        local = self._local()
        state = buffers_of(local._term)[0], local._is_leaf(), self.grad, getattr(self, "__dict__", None)
        return object.__new__, (type(self),), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        value, is_leaf, gradient, attributes = state
        self._term, self._scope = value if isinstance(value, Term) else stored(value), current_mode().scope
        self.requires_grad, self._grad = is_leaf, gradient
        if attributes:
            vars(self).update(attributes)

    def __copy__(self) -> Self:
        return self._copied(lambda part: part)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._copied(lambda part: copy.deepcopy(part, memo))

    def _copied(self, copy_part: Any) -> Self:
        """Another name for the value, which needs no copy since values never change, unless it lies in a file."""
        local, other = self._local(), object.__new__(type(self))
        parts = copy_part((self.grad, getattr(self, "__dict__", None)))
        other.__setstate__((apart_from_files(detached(local._term)), local._is_leaf(), *parts))
        return other


Handle.tensor_type = Tensor
add_hints(Tensor)


def synchronize(device: str | None = None) -> None:
    """Wait until the device has done the work that it was given. A call on the CPU is done when it returns."""
    device_named(default_device() if device is None else usable(device)).synchronize()
