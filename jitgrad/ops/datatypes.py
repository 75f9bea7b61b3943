"""Questions about dtypes, as the Array API asks them."""

from __future__ import annotations

from dataclasses import dataclass

from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ops.arguments import as_tuple
from jitgrad.ops.promotion import JOINS, Operand, as_dtype, common_dtype

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

_KINDS: dict[str, tuple[DType, ...]] = {
    "bool": (dtypes.bool,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": (),
    "numeric": dtypes.INTEGERS + dtypes.FLOATS,
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: UOp | DType) -> DType:
    return value.dtype if isinstance(value, UOp) else as_dtype(value)


def result_type(*arrays_and_dtypes: Operand | DType) -> DType:
    """The dtype that these tensors, dtypes and scalars promote to."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: needs at least one tensor or dtype")
    operands = (each if isinstance(each, Operand) else as_dtype(each) for each in arrays_and_dtypes)
    return common_dtype("result_type", operands)


def can_cast(from_: UOp | DType, to: DType, /) -> bool:
    """Whether promotion can take one dtype to the other."""
    target = as_dtype(to)
    return JOINS.get((_dtype_of(from_), target)) is target


def finfo(type: UOp | DType, /) -> FloatInfo:
    """The limits of a float dtype."""
    dtype = _dtype_of(type)
    if not dtype.is_float:
        raise ValueError(f"finfo: {dtype} is not a float dtype")
    eps = 2.0**-dtype.fraction_bits
    largest = (2 - eps) * 2.0**dtype.max_exponent
    return FloatInfo(dtype.bits, eps, largest, -largest, 2.0 ** (1 - dtype.max_exponent), dtype)


def iinfo(type: UOp | DType, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of(type)
    if not dtype.is_integer:
        raise ValueError(f"iinfo: {dtype} is not an integer dtype")
    return IntegerInfo(dtype.bits, int(dtype.highest), int(dtype.lowest), dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether a dtype is `kind`: a dtype, a name such as "integral" or "real floating", or any of a tuple of those."""
    members: list[DType] = []
    for each in as_tuple(kind):
        if isinstance(each, str) and each not in _KINDS:
            raise ValueError(f"isdtype: unknown kind {each!r}; the kinds are {', '.join(map(repr, _KINDS))}")
        members += _KINDS[each] if isinstance(each, str) else (as_dtype(each),)
    return as_dtype(dtype) in members
