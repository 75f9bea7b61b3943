"""Which dtype mixed operands share: the Array API's rules, then PyTorch's. Scalars are weak: they never widen."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.affine import Affine
from jitgrad.ir.dtypes import Scalar
from jitgrad.ir.uop import python_dtype
from jitgrad.ops import nodes
from jitgrad.ops.arguments import describe

Operand: TypeAlias = UOp | Scalar | np.generic | Affine

CATEGORIES = {"bool": 0, "int": 1, "uint": 1, "float": 2}
"""The order of the kinds of dtype. A higher one wins a promotion, whatever the widths."""
_PYTHON_TYPES = {bool: dtypes.bool, int: dtypes.int64, float: dtypes.float32}


def _join(a: DType, b: DType) -> DType | None:
    if a is b or CATEGORIES[a.kind] != CATEGORIES[b.kind]:
        return max(a, b, key=lambda dtype: CATEGORIES[dtype.kind])
    if a.kind == b.kind:
        return dtypes.float32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    return dtypes.BY_NAME.get(f"int{max(signed.bits, 2 * unsigned.bits)}")


JOINS = {(a, b): joined for a in dtypes.ALL for b in dtypes.ALL if (joined := _join(a, b))}
"""The promoted dtype of each pair that has one. No integer holds both uint64 and a signed integer."""


def as_dtype(dtype: Any, default: DType | None = None) -> DType:
    """The dtype meant by a dtype, a name, a NumPy dtype or a Python type, or by None where there is a default."""
    if isinstance(dtype, DType):
        return dtype
    if dtype is None and default is not None:
        return default
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    is_numpy = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    label = np.dtype(dtype).name if is_numpy else dtype
    if not isinstance(label, str) or label not in dtypes.BY_NAME:
        raise TypeError(f"{describe(dtype)} is not a dtype; the dtypes are {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[label]


def as_scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = float(value) if isinstance(value, np.floating) else value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"{name}: expected a tensor or a real number, not {type(value).__name__}")
    return value


def common_dtype(name: str, operands: Iterable[Operand | DType]) -> DType:
    strong: DType | None = None
    weak: list[Scalar] = []
    for operand in operands:
        if not isinstance(operand, UOp | DType):
            weak.append(0 if isinstance(operand, Affine) else as_scalar(name, operand))
            continue
        dtype = operand.dtype if isinstance(operand, UOp) else operand
        if strong is not None and (strong, dtype) not in JOINS:
            raise TypeError(f"{name}: no dtype holds both {strong} and {dtype}; convert one with astype")
        strong = JOINS[strong or dtype, dtype]
    if strong is not None and not weak:
        return strong
    default = python_dtype(*weak)
    return default if strong is None or CATEGORIES[default.kind] > CATEGORIES[strong.kind] else strong


def convert(name: str, operand: Operand, dtype: DType) -> UOp:
    """An operand as a node of this dtype. A tensor is cast; a scalar must fit."""
    if isinstance(operand, UOp):
        return operand.cast(dtype)
    if isinstance(operand, Affine):
        return nodes.extent_value(operand, dtype)
    value = as_scalar(name, operand)
    if dtype.is_integer and value != value:
        raise ValueError(f"{name}: nan is not an integer, so {dtype} cannot hold it")
    if dtype.is_integer and not dtype.lowest - 1 < value < dtype.highest + 1:
        raise OverflowError(f"{name}: {value} is out of range for {dtype}")
    return UOp.const(dtype, value)


def promote(name: str, *operands: Operand) -> list[UOp]:
    dtype = common_dtype(name, operands)
    return [convert(name, operand, dtype) for operand in operands]


def floating(dtype: DType) -> DType:
    """The dtype of a real function of such values."""
    return dtype if dtype.is_float else dtypes.float32


def as_floating(x: UOp) -> UOp:
    return x if x.dtype.is_float else x.cast(dtypes.float32)


def promote_floating(name: str, *operands: Operand) -> list[UOp]:
    dtype = floating(common_dtype(name, operands))
    return [convert(name, operand, dtype) for operand in operands]
