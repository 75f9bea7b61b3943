"""Graphs and records as JSON: the same text in every process, and other text for anything that compiles differently.

A text holds a table of nodes, sources first, and then the value. A tuple is a list, and all else that JSON lacks is an
object whose one key says what it is.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import Affine, index_of
from jitgrad.ir.payloads import Memory, Size
from jitgrad.schedule.plan import Plan

_AS_THEY_ARE = frozenset({type(None), bool, int, str})

_NOTES = frozenset({"origins", "reason", "coordinates", "numbers"})
"""The fields of a plan and its steps that do not bear on their code."""


class NotPlainError(TypeError):
    """A value means more than its fields show: it has identity, or its class is not part of the compiler's source."""


def encode(value: object) -> bytes:
    encoder = _Encoder()
    plain = encoder.plain(value)
    return json.dumps([encoder.rows, plain], separators=(",", ":"), check_circular=False).encode()


def decode(text: bytes, records: Iterable[type]) -> Any:
    """The value again, if it is made of these records, tuples, whole numbers, strings, extents and MEMORY nodes."""
    classes = {_name_of(record): record for record in (Memory, Size, *records)}
    nodes: list[UOp] = []

    def restore(plain: Any) -> Any:
        if isinstance(plain, list):
            return tuple(map(restore, plain))
        if not isinstance(plain, dict):
            return plain
        ((tag, content),) = plain.items()
        if tag == "node":
            return nodes[content]
        if tag == "affine":
            return sum(factor * math.prod(map(index_of, atoms)) for factor, atoms in restore(content))
        return classes[tag](*restore(content))

    rows, value = json.loads(text)
    for op, dtype, sources, arg in rows:
        nodes.append(UOp(Ops[op], dtypes.BY_NAME[dtype], [nodes[number] for number in sources], restore(arg)))
    return restore(value)


class _Encoder:
    def __init__(self) -> None:
        self.numbers: dict[UOp, int] = {}
        self.rows: list[Any] = []

    def plain(self, value: Any) -> Any:
        kind: type = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is tuple:
            return [*map(self.plain, value)]
        if kind is UOp:
            return {"node": self._number(value)}
        tag, content = _way_for(kind)
        return {tag: self.plain(content(value))}

    def _number(self, root: UOp) -> int:
        numbers = self.numbers
        if root not in numbers:
            for node in root.toposort(lambda node: node not in numbers):
                if node not in numbers:
                    # A loop's functions are in its payload, and may number this graph's other nodes ahead of it.
                    arg = None if node.op is Ops.LEAF else self.plain(node.arg)
                    numbers[node] = len(self.rows)
                    self.rows.append((node.op.name, node.dtype.name, [numbers[each] for each in node.src], arg))
        return numbers[root]


def _terms(index: Affine) -> tuple[tuple[int, tuple[UOp, ...]], ...]:
    """In an order that does not depend on which node is older."""
    return tuple(sorted(((n, tuple(sorted(atoms, key=repr))) for atoms, n in index.terms.items()), key=repr))


_WAYS: dict[type, tuple[str, Callable[[Any], Any]]] = {
    float: ("float", lambda number: struct.pack(">d", number).hex()),
    frozenset: ("set", lambda items: tuple(sorted(items, key=repr))),
    DType: ("dtype", lambda dtype: dtype.name),
    Affine: ("affine", _terms),
}


@lru_cache(maxsize=256)
def _way_for(kind: type) -> tuple[str, Callable[[Any], Any]]:
    """The tag of a class, and what gives the content of an instance."""
    if kind in _WAYS:
        return _WAYS[kind]
    name = _name_of(kind)
    if issubclass(kind, np.number | np.bool_):
        return name, lambda number: number.tobytes().hex()
    if name.startswith("jitgrad.") and "<locals>" not in name:
        if issubclass(kind, Enum):
            return name, lambda member: member.name
        if issubclass(kind, tuple):
            return name, tuple
        planned = kind.__module__ == Plan.__module__
        if is_dataclass(kind) and (planned or kind.__eq__ is not object.__eq__):
            names = [field.name for field in fields(kind) if not planned or field.name not in _NOTES]
            return name, lambda record: tuple([getattr(record, each) for each in names])
    raise NotPlainError(f"a {name} cannot be written down")


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
