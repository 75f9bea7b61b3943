"""Users' axes, shapes and settings, checked: each function takes the operation's name for its errors."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np

from jitgrad.ir import UOp
from jitgrad.ir.affine import Affine, upper
from jitgrad.ir.payloads import Index, Shape

Axes: TypeAlias = int | Sequence[int] | None
PerAxis: TypeAlias = int | Sequence[int]
ShapeLike: TypeAlias = "Index | Sequence[Index]"


def describe(value: Any) -> str:
    """A value as an error shows it."""
    return f"a tensor of shape {value.shape}" if isinstance(value, UOp) else repr(value)


def as_int(name: str, what: str, value: Any) -> int:
    if isinstance(value, Affine):
        raise ValueError(f"{name}: {what} must be known when compiling, but {value} is a run-time extent")
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {what} must be an integer, not {describe(value)}") from None


def as_index(name: str, what: str, value: Any) -> Index:
    """An integer that may be known only at run time."""
    return value if isinstance(value, Affine) else as_int(name, what, value)


def as_float(name: str, what: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name}: {what} must be a number, not {describe(value)}")
    return float(value)


def as_probability(name: str, what: str, value: Any) -> float:
    if not 0 <= (number := as_float(name, what, value)) <= 1:
        raise ValueError(f"{name}: {what} must be between 0 and 1, not {value}")
    return number


def as_tuple(value: Any) -> tuple[Any, ...]:
    """The items of a sequence, or a lone value as the only item."""
    is_sequence = isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return tuple(value) if is_sequence else (value,)


def as_extent(name: str, what: str, value: Any) -> Index:
    extent = as_index(name, what, value)
    if upper(extent) < 0:
        raise ValueError(f"{name}: {what} cannot be negative, but is {extent}")
    return extent


def as_shape(name: str, shape: ShapeLike) -> Shape:
    return tuple(as_extent(name, "an extent", extent) for extent in as_tuple(shape))


def as_axis(name: str, axis: Any, rank: int) -> int:
    """An axis counted from the front. NumPy's AxisError is both a ValueError and an IndexError."""
    number = as_int(name, "an axis", axis)
    if not -rank <= number < rank:
        raise np.exceptions.AxisError(f"{name}: axis {number} is out of range for {rank} dimensions")
    return number % rank


def as_axes(name: str, axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all."""
    if axes is None:
        return tuple(range(rank))
    numbers = tuple(as_axis(name, axis, rank) for axis in as_tuple(axes))
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"{name}: {axes} names an axis twice")
    return numbers


def per_axis(name: str, what: str, value: PerAxis, count: int, least: int) -> tuple[int, ...]:
    """A setting for each of `count` axes, given once for all or once for each."""
    numbers = tuple(as_int(name, what, each) for each in as_tuple(value))
    if len(numbers) not in (1, count):
        raise ValueError(f"{name}: {what} must be one integer or one for each of {count} axes, not {value}")
    if min(numbers) < least:
        raise ValueError(f"{name}: {what} must be at least {least}, not {value}")
    return numbers * (count // len(numbers))


def require_function(name: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"{name}: expected a function, got {type(function).__name__}")


def require_rank(name: str, x: UOp, least: int) -> None:
    if len(x.shape) < least:
        raise ValueError(f"{name}: needs a tensor of at least {least} dimensions, not one of shape {x.shape}")


def require_shape(name: str, what: str, x: UOp | None, shape: Shape) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name}: {what} must have shape {shape}, not {x.shape}")


def common_shape(shapes: Iterable[Shape]) -> Shape | None:
    """The shape that all of these broadcast to, if there is one."""
    extents: list[Index] = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = set(column) - {1}
        if len(distinct) > 1:
            return None
        extents.append(distinct.pop() if distinct else 1)
    return tuple(reversed(extents))


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    shape = common_shape(shapes)
    if shape is None:
        raise ValueError(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast")
    return shape


def require_broadcast(name: str, what: str, shape: Shape, target: Shape) -> None:
    if common_shape((shape, target)) != target:
        raise ValueError(f"{name}: {what} of shape {shape} does not broadcast to {target}")
