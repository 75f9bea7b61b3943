"""The ways in which one Python object holds others, each seen as a mapping from keys to values."""

from __future__ import annotations

import dataclasses
import operator
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

MISSING: Any = object()
"""The value under a key that is not there."""


@dataclass(frozen=True, eq=False)
class Access:
    contents: Callable[[Any], dict[Any, Any]]
    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], None]
    """Putting MISSING removes."""
    store: str
    """Source text for what `read` applies to, given the owner."""
    read: str
    """Source text for one value, given the store and the key."""


def _put_item(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _put_element(sequence: Any, place: int, value: Any) -> None:
    if value is MISSING:
        while len(sequence) > place:
            sequence.pop()
    elif place < len(sequence):
        sequence[place] = value
    else:
        sequence.append(value)


def _put_member(members: Any, member: Any, value: Any) -> None:
    (members.discard if value is MISSING else members.add)(member)


def _put_slot(owner: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(owner, type) else object  # past any `__setattr__`, which has run in the trace
    if value is not MISSING:
        base.__setattr__(owner, name, value)
    else:
        with suppress(AttributeError, ValueError):
            base.__delattr__(owner, name)


def _slots(owner: Any) -> dict[str, Any]:
    if type(owner) is MethodType:
        return {"__func__": owner.__func__, "__self__": owner.__self__}
    found = {}
    for cls in type(owner).__mro__:
        for name, descriptor in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(descriptor) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = descriptor.__get__(owner)
    return found


def _cell(cell: CellType) -> dict[str, Any]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _attribute(owner: Any, name: str) -> Any:
    return vars(owner)[name]


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    _put_item(vars(owner), name, value)


ITEMS = Access(lambda mapping: dict(mapping.items()), operator.getitem, _put_item, "{}", "{}[{}]")
ELEMENTS = Access(lambda sequence: dict(enumerate(list(sequence))), operator.getitem, _put_element, "{}", "{}[{}]")
MEMBERS = Access(lambda members: dict.fromkeys(members, True), operator.contains, _put_member, "{}", "({1} in {0})")
ATTRIBUTES = Access(lambda owner: dict(vars(owner)), _attribute, _put_attribute, "{}.__dict__", "{}[{}]")
CLASS_ATTRIBUTES = Access(ATTRIBUTES.contents, _attribute, _put_slot, "{}.__dict__", "{}[{}]")
SLOTS = Access(_slots, getattr, _put_slot, "{}", "getattr({}, {})")
CELL = Access(_cell, getattr, _put_slot, "{}", "{}.cell_contents")

_CONTAINERS = ((dict, ITEMS), ((list, tuple, deque), ELEMENTS), (set, MEMBERS))


def container_access(value: object) -> Access | None:
    return next((access for kinds, access in _CONTAINERS if issubclass(type(value), kinds)), None)


def attribute_accesses(value: object) -> list[Access]:
    """How an instance keeps its attributes."""
    kind = type(value)
    has_dict = kind.__dictoffset__ != 0 or issubclass(kind, threading.local)
    has_slots = kind is MethodType or any(vars(cls).get("__slots__") for cls in kind.__mro__)
    return [access for access, present in ((ATTRIBUTES, has_dict), (SLOTS, has_slots)) if present]


def is_record(value: object) -> bool:
    """Whether it is an instance that is nothing but its attributes."""
    return type(value) in (SimpleNamespace, MethodType) or dataclasses.is_dataclass(type(value))
