"""`Tile`, the value that a kernel computes with: its operators, its indexing and its reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from jitgrad import ops
from jitgrad.errors import TracingError
from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import EXACT_LIMIT, TRUE, index_of, lower, maximum, minimum, node_of, nonnegative, upper, within
from jitgrad.ir.opcodes import MATHS
from jitgrad.ir.payloads import Index
from jitgrad.kernel.recorder import recorder
from jitgrad.kernel.statements import Extents, Hold, Product, Reduce, axes_of, element, extents, read
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axes, as_int, broadcast_shape
from jitgrad.ops.promotion import as_dtype, as_scalar, common_dtype, convert
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.scalars import pin

Value: TypeAlias = "Tile | bool | int | float"

MAX_ELEMENTS = 1 << 22
"""The most in one tile. More would overflow any core's own caches."""
_NEAR = 2**31
"""An index that may lie further outside its axis is clamped, so that its address cannot overflow."""


def _quotient(divide: Callable[[Index, Index], Index]) -> Callable[[Index, Index], UOp | None]:
    return lambda a, b: node_of(divide(a, b)) if isinstance(b, int) and b > 0 else None


_ON_INDICES: dict[Callable[..., UOp], Callable[..., UOp | None]] = {
    ops.negative: lambda a: node_of(-a),
    ops.add: lambda a, b: node_of(a + b),
    ops.subtract: lambda a, b: node_of(a - b),
    ops.multiply: lambda a, b: node_of(a * b) if isinstance(a, int) or isinstance(b, int) else None,
    ops.floor_divide: _quotient(operator.floordiv),
    ops.remainder: _quotient(operator.mod),
    ops.minimum: lambda a, b: node_of(minimum(a, b)),
    ops.maximum: lambda a, b: node_of(maximum(a, b)),
    ops.less: lambda a, b: nonnegative(b - a - 1),
    ops.less_equal: lambda a, b: nonnegative(b - a),
    ops.greater: lambda a, b: nonnegative(a - b - 1),
    ops.greater_equal: lambda a, b: nonnegative(a - b),
}


def _is_exact(node: UOp) -> bool:
    return bool(node.vmin > -EXACT_LIMIT and node.vmax < EXACT_LIMIT)


def operand(name: str, value: Any) -> tuple[UOp | bool | int | float, Extents]:
    """A tile's expression or a plain number, and its shape."""
    if isinstance(value, Tile):
        if not value._region.is_open:
            raise TracingError(
                f"{name}: this tile was made inside a loop, a `when` or a kernel that has ended. "
                "Carry it out as a loop's state, or choose with `where`"
            )
        return value._node, value.shape
    if isinstance(value, Handle | np.ndarray):
        raise TypeError(f"{name}: a kernel takes a tensor only as one of its arguments")
    if not isinstance(value := pin(value), int | float | np.generic):
        raise TypeError(f"{name}: expected a tile or a number, not {type(value).__name__}. Index an array to load it")
    return as_scalar(name, value), ()


def as_tile(name: str, value: Any, dtype: DType | None = None) -> Tile:
    node, shape = operand(name, value)
    return Tile(convert(name, node, dtype or common_dtype(name, [node])), shape)


def common_shape(name: str, *shapes: Extents) -> Extents:
    return tuple(map(upper, broadcast_shape(name, *shapes)))


def apply(function: Callable[..., UOp], *values: Any) -> Tile:
    """An elementwise function of `jitgrad.ops`, on tiles and numbers."""
    name = function.__name__
    operands, shapes = zip(*(operand(name, value) for value in values), strict=True)
    node = function(*operands)
    if function in _ON_INDICES and common_dtype(name, operands) is dtypes.int64:
        sources = [each.cast(dtypes.int64) if isinstance(each, UOp) else int(each) for each in operands]
        if all(abs(each) < EXACT_LIMIT if isinstance(each, int) else _is_exact(each) for each in sources):
            found = _ON_INDICES[function](*(each if isinstance(each, int) else index_of(each) for each in sources))
            node = found if found is not None and _is_exact(found) else node
    return Tile(node, common_shape(name, *shapes))


def _method(function: Callable[..., UOp], reflected: bool = False) -> Callable[..., Tile]:
    return lambda *values: apply(function, *(values[::-1] if reflected else values))


class Tile:
    """A small array of fixed shape that a block computes with, kept in its registers. It never changes.

    Operators, dtypes and broadcasting are those of tensors. A tile without axes is a number that the threads agree on.
    """

    __slots__ = ("_node", "_region", "shape")
    __array_ufunc__ = None

    def __init__(self, node: UOp, shape: Extents) -> None:
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(f"a tile of shape {shape} has more than {MAX_ELEMENTS:,} elements: loop over smaller ones")
        self._node, self.shape, self._region = node, shape, recorder("a tile").region

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._node.dtype

    def __repr__(self) -> str:
        return f"Tile({self.shape}, {self.dtype})"

    def _unknown(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(
            "a tile has no value while its kernel is being traced, so Python cannot test it, count with it or pass it "
            "to a function of tensors. Use `when`, `where`, `loop` and the other functions of jitgrad.kernel"
        )

    __bool__ = __index__ = __int__ = __float__ = __array__ = _unknown

    __neg__, __abs__, __invert__ = _method(ops.negative), _method(ops.abs), _method(ops.bitwise_invert)
    __lt__, __le__ = _method(ops.less), _method(ops.less_equal)
    __gt__, __ge__ = _method(ops.greater), _method(ops.greater_equal)
    __eq__, __ne__ = _method(ops.equal), _method(ops.not_equal)  # type: ignore[assignment]
    __add__, __radd__ = _method(ops.add), _method(ops.add, True)
    __sub__, __rsub__ = _method(ops.subtract), _method(ops.subtract, True)
    __mul__, __rmul__ = _method(ops.multiply), _method(ops.multiply, True)
    __truediv__, __rtruediv__ = _method(ops.divide), _method(ops.divide, True)
    __floordiv__, __rfloordiv__ = _method(ops.floor_divide), _method(ops.floor_divide, True)
    __mod__, __rmod__ = _method(ops.remainder), _method(ops.remainder, True)
    __pow__, __rpow__ = _method(ops.pow), _method(ops.pow, True)
    __and__ = __rand__ = _method(ops.bitwise_and)
    __or__ = __ror__ = _method(ops.bitwise_or)
    __xor__ = __rxor__ = _method(ops.bitwise_xor)
    __lshift__, __rlshift__ = _method(ops.bitwise_left_shift), _method(ops.bitwise_left_shift, True)
    __rshift__, __rrshift__ = _method(ops.bitwise_right_shift), _method(ops.bitwise_right_shift, True)

    def __matmul__(self, other: Tile) -> Tile:
        return dot(self, other)

    def __getitem__(self, key: Any) -> Tile:
        node, (index, shape) = expression("index", self), places(key, self.shape)
        if any(within(place, extent) is not TRUE for place, extent in zip(index, self.shape, strict=True)):
            raise IndexError(f"index: it may lie outside the tile of shape {self.shape}. Use a shared tile, or `%`")
        return Tile(element(node, self.shape, index), shape)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("a tile cannot be changed: use `where`, or store to a shared tile or an output")

    @property
    def T(self) -> Tile:
        """With its axes reversed."""
        return Tile(element(expression("T", self), self.shape, axes_of(self.shape[::-1])[::-1]), self.shape[::-1])

    def astype(self, dtype: Any) -> Tile:
        """Converted to a dtype."""
        return as_tile("astype", self, as_dtype(dtype))

    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tile:
        """The sum over some axes, or all. Integers and bools add up in int64, and 16-bit floats in float32."""
        return self._reduced("sum", Ops.ADD, self.dtype if self.dtype.is_float else dtypes.int64, axis, keepdims)

    def max(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tile:
        """The greatest element along some axes, or NaN if there is one."""
        return self._reduced("max", Ops.MAX, self.dtype, axis, keepdims)

    def min(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tile:
        """The least element along some axes, or NaN if there is one."""
        return self._reduced("min", Ops.MIN, self.dtype, axis, keepdims)

    def _reduced(self, name: str, op: Ops, dtype: DType, axis: Any, keepdims: bool) -> Tile:
        record, axes, node = recorder(name), as_axes(name, axis, len(self.shape)), expression(name, self)
        if self._region is record.region and any(each.op in MATHS for each in node.toposort()):
            self._node = node = hold(self)._node  # it is often used again, as a softmax's exponentials are
        kept = tuple(1 if number in axes else extent for number, extent in enumerate(self.shape))
        value = nodes.widen(node.cast(dtype))
        result = record.array(value.dtype, kept)
        record.add(Reduce(result, value, self.shape, nodes.operation_for(op, dtype)))
        whole = Tile(read(result).cast(dtype), kept)
        return whole if keepdims else whole[tuple(0 if number in axes else slice(None) for number in range(len(kept)))]


def expression(name: str, value: Any, dtype: DType | None = None) -> UOp:
    return as_tile(name, value, dtype)._node


def hold(tile: Tile) -> Tile:
    """The same tile, computed here and now."""
    record = recorder("hold")
    result = record.array(tile.dtype, tile.shape)
    record.add(Hold(result, tile._node))
    return Tile(read(result), tile.shape)


def dot(left: Tile, right: Tile, start: Value = 0) -> Tile:
    """`start + left @ right`, for two matrices. 16-bit floats give float32, and use a GPU's tensor cores.

    A running sum is fastest with itself as `start`.
    """
    record, (left, right) = recorder("dot"), (as_tile("dot", each) for each in (left, right))
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0]:
        raise ValueError(f"dot: tiles of shapes {left.shape} and {right.shape} are not two matrices that align")
    if (common := common_dtype("dot", (left.dtype, right.dtype))) is dtypes.bool:
        raise TypeError("dot: not defined for bool")
    shape, dtype = (left.shape[0], right.shape[1]), dtypes.float32 if common in dtypes.HALVES else common
    if isinstance(start, Tile) and (start.dtype is not dtype or common_shape("dot", shape, start.shape) != shape):
        raise ValueError(f"dot: the product is {dtype} of shape {shape}, so it cannot be added to {start}")
    result = record.array(dtype, shape)
    sums, first, second = (expression("dot", each, dtype) for each in (start, left, right))
    record.add(Product(result, sums, first, second, left.shape[1]))
    return Tile(read(result), shape)


def integer(name: str, what: str, value: Any, low: int, high: int) -> Tile:
    """A tile of int64 that is the same from `low` to `high`, and otherwise lies on the same side of them."""
    tile = as_tile(name, value)
    if not tile.dtype.is_integer:
        raise TypeError(f"{name}: {what} must be of integers, not {tile.dtype}")
    node = (tile._node.minimum(EXACT_LIMIT) if tile.dtype is dtypes.uint64 else tile._node).cast(dtypes.int64)
    index = index_of(node) if tile._node.op is not Ops.CONST else int(tile._node.arg)
    if lower(index) < low - _NEAR or upper(index) > high + _NEAR:
        index = minimum(maximum(index, low), high)
    return Tile(node_of(index), tile.shape)


def _span(item: slice, extent: int) -> tuple[Index, int, int]:
    """The start, the step and the count of a slice, which may reach outside its axis."""
    step = 1 if item.step is None else as_int("index", "a slice's step", pin(item.step))
    start = as_tile("index", 0 if item.start is None else item.start)
    stop = as_tile("index", extent if item.stop is None else item.stop)
    first, last = start._node, stop._node
    is_shifted = last.op is Ops.ADD and last.src[0] is first and last.src[1].op is Ops.CONST
    length = last.src[1] if is_shifted else apply(ops.subtract, stop, start)._node
    if start.shape or length.op is not Ops.CONST or not length.dtype.is_integer:
        raise TypeError("index: a slice in a kernel needs a fixed whole length, as `start : start + 16` has")
    if step < 1 or length.arg < 1 or (first.op is Ops.CONST and first.arg < 0):
        raise IndexError("index: a slice in a kernel runs forwards, is not empty, and does not count from the end")
    return index_of(integer("index", "a slice", start, -length.arg, extent)._node), step, -(-length.arg // step)


def places(key: Any, shape: Extents) -> tuple[list[Index], Extents]:
    """The index along each axis that a key names, and the shape that it selects.

    Tiles in the key broadcast together, and their axes stand where the first of them does.
    """
    items = list(key) if isinstance(key, tuple) else [key]
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    gaps = [number for number, item in enumerate(items) if item is ...] or [len(items)]
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"index: too many indices for the shape {shape}")
    items[gaps[0] : gaps[0] + 1] = [slice(None)] * missing
    joint = common_shape("index", *(item.shape for item in items if isinstance(item, Tile)))
    selected: list[int] = []
    parts: list[tuple[int, Any]] = []
    joint_at = None
    for item in items:
        if item is None:
            selected.append(1)
            continue
        extent = shape[len(parts)]
        if isinstance(item, slice):
            parts.append((len(selected), span := _span(item, extent)))
            selected.append(span[2])
            continue
        tile = integer("index", "an index", item, -1, extent)
        if not isinstance(item, Tile) and not 0 <= tile._node.arg < extent:
            raise IndexError(f"index: {item} is not from 0 to {extent - 1}. A kernel does not count from the end")
        if tile.shape and joint_at is None:
            joint_at = len(selected)
            selected += joint
        parts.append((joint_at or 0, tile))
    axes = axes_of(tuple(selected))
    index = [
        index_of(element(part._node, joint, axes[at : at + len(joint)]))
        if isinstance(part, Tile)
        else part[0] + part[1] * axes[at]
        for at, part in parts
    ]
    return index, tuple(selected)


def is_whole(tile: Tile) -> bool:
    """Whether it is all of one array, as that lies."""
    node = tile._node
    return node.op is Ops.GATHER and node is read(node.src[0]) and extents(node.src[0]) == tile.shape
