"""Python's operators on tensors, indexing and assignment."""

from __future__ import annotations

from collections.abc import Callable
from sys import getrefcount
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jitgrad import ops
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ops import Operand
from jitgrad.ops.indexing import PlacesNeeded
from jitgrad.ops.promotion import CATEGORIES
from jitgrad.tensor import functions
from jitgrad.tensor.callers import UNNAMED, refuse_lost_write
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.scalars import RuntimeScalar, pin
from jitgrad.tensor.lifting import lift
from jitgrad.tensor.methods import Methods
from jitgrad.tensor.running.conversion import placed
from jitgrad.tensor.running.eager import realize
from jitgrad.tensor.selecting import places_in_masks

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor

_COMPARABLE = (Handle, int, float, list, tuple, np.ndarray, np.generic)


def _reflected(function: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: function(other, self)


def _comparing(function: Callable[..., Tensor]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(self, other) if isinstance(other, _COMPARABLE) else NotImplemented


def _augmented(function: Callable[..., Tensor], symbol: str) -> Callable[[Any, Any], Any]:
    def method(self: Operators, other: Any) -> Operators:
        result = function(self, other)
        if result.shape != self.shape:
            raise ValueError(f"{symbol}: a result of shape {result.shape} does not fit a tensor of shape {self.shape}")
        if CATEGORIES[result.dtype.kind] > CATEGORIES[self.dtype.kind]:
            raise TypeError(f"{symbol}: a result of {result.dtype} does not fit a tensor of {self.dtype}")
        return self._become(result if result.dtype is self.dtype else result.astype(self.dtype))

    return method


@lift
def _assigned(x: UOp, value: Operand) -> UOp:
    return ops.setitem(x, ..., value)


_getitem, _setitem = lift(ops.getitem), lift(ops.setitem)


def _with_running_slice(x: Operators, key: Any) -> Any:
    """Turns `i : i + n`, for an `i` that changes from call to call, into the indices that it names."""
    items = key if isinstance(key, tuple) else (key,)
    running = [axis for axis, item in enumerate(items) if type(item) is slice and type(item.start) is RuntimeScalar]
    if len(running) != 1 or len(items) > len(x.shape) or not all(type(item) is slice for item in items):
        return key  # beside an integer or a tensor, indices would move their axis
    (axis,) = running
    start, stop, step = items[axis].start, items[axis].stop, items[axis].step
    if not (step is None and isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop <= x.shape[axis]):
        return key
    return (*items[:axis], Methods.arange(pin(stop - start), dtype=dtypes.int64) + start, *items[axis + 1 :])


class Operators(Methods):
    __slots__ = ()
    __array_priority__ = 1000  # so that an array on the left leaves the operation to the tensor

    __neg__, __pos__, __abs__ = functions.negative, functions.positive, functions.abs
    __invert__ = functions.bitwise_invert
    __lt__, __le__, __gt__, __ge__ = functions.less, functions.less_equal, functions.greater, functions.greater_equal
    __eq__ = _comparing(functions.equal)
    __ne__ = _comparing(functions.not_equal)
    __hash__ = object.__hash__

    __add__ = functions.add
    __radd__ = _reflected(functions.add)
    __iadd__ = _augmented(functions.add, "+=")
    __sub__ = functions.subtract
    __rsub__ = _reflected(functions.subtract)
    __isub__ = _augmented(functions.subtract, "-=")
    __mul__ = functions.multiply
    __rmul__ = _reflected(functions.multiply)
    __imul__ = _augmented(functions.multiply, "*=")
    __truediv__ = functions.divide
    __rtruediv__ = _reflected(functions.divide)
    __itruediv__ = _augmented(functions.divide, "/=")
    __floordiv__ = functions.floor_divide
    __rfloordiv__ = _reflected(functions.floor_divide)
    __ifloordiv__ = _augmented(functions.floor_divide, "//=")
    __mod__ = functions.remainder
    __rmod__ = _reflected(functions.remainder)
    __imod__ = _augmented(functions.remainder, "%=")
    __pow__ = functions.pow
    __rpow__ = _reflected(functions.pow)
    __ipow__ = _augmented(functions.pow, "**=")
    __matmul__ = functions.matmul
    __rmatmul__ = _reflected(functions.matmul)
    __imatmul__ = _augmented(functions.matmul, "@=")
    __and__ = functions.bitwise_and
    __rand__ = _reflected(functions.bitwise_and)
    __iand__ = _augmented(functions.bitwise_and, "&=")
    __or__ = functions.bitwise_or
    __ror__ = _reflected(functions.bitwise_or)
    __ior__ = _augmented(functions.bitwise_or, "|=")
    __xor__ = functions.bitwise_xor
    __rxor__ = _reflected(functions.bitwise_xor)
    __ixor__ = _augmented(functions.bitwise_xor, "^=")
    __lshift__ = functions.bitwise_left_shift
    __rlshift__ = _reflected(functions.bitwise_left_shift)
    __ilshift__ = _augmented(functions.bitwise_left_shift, "<<=")
    __rshift__ = functions.bitwise_right_shift
    __rrshift__ = _reflected(functions.bitwise_right_shift)
    __irshift__ = _augmented(functions.bitwise_right_shift, ">>=")

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return functions.floor_divide(self, other), functions.remainder(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return functions.floor_divide(other, self), functions.remainder(other, self)

    def __getitem__(self, key: Any) -> Tensor:
        try:
            return _getitem(self, key if type(key) is int else _with_running_slice(self, key))
        except PlacesNeeded:
            return _getitem(self, key, places_in_masks("index", key, self.device))

    def __setitem__(self, key: Any, value: Any) -> None:
        try:
            result = _setitem(self, _with_running_slice(self, key), value)
        except PlacesNeeded:
            result = _setitem(self, key, value, places_in_masks("assignment", key, self.device))
        self._become(result)
        if any(line.op is Ops.SCATTER for line in result._term.step.template.lines[-1:]):
            try:
                realize(self)  # now, while nothing else is built on the old value, so that it can be written in place
            except IndexError:
                self._term = result._term.operands[0]
                raise
        if (references := getrefcount(self)) == UNNAMED + 1:
            refuse_lost_write("assignment", references)

    def assign(self, value: Any) -> Self:
        """Take a new value, broadcast to this shape and converted to this dtype and device. No other tensor changes."""
        if isinstance(value, Handle.tensor_type) and value._term.kind.device not in (None, self.device):
            value = value.to(self._term.kind.device)
        self._become(_assigned(self, value))
        if (references := getrefcount(self)) == UNNAMED:
            refuse_lost_write("assign", references)
        return self

    def _become(self, other: Handle) -> Self:
        term, device = other._term, self._term.kind.device
        self._local()._rebind(term if device is None or term.kind.device == device else placed(term, device))
        return self
