"""Takes a function and its arguments. Gives a snapshot of every object that the function can read state from.

The walk goes through closure cells, the globals that code names, containers, and the attributes whose names occur in
any code that it has met. An attribute that no code names is left alone, so changing it traces nothing again.
"""

from __future__ import annotations

import copy
import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any
from weakref import ref

import numpy as np

from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.scalars import RuntimeScalar, same
from jitgrad.tensor.state import access as ways
from jitgrad.tensor.state.access import MISSING, Access
from jitgrad.tensor.state.usage import Author, Usage, author_of, author_of_class, usage_of

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, RuntimeScalar)
_FIXED_PARTS = (
    (partial, ("func", "args", "keywords")),
    ((staticmethod, classmethod), ("__func__",)),
    (property, ("fget", "fset")),
    (cached_property, ("func",)),
    (BuiltinMethodType, ("__self__",)),
)
_WINDOWS: tuple[type, ...] = (ref, MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
"""Objects that show one other object, and have no attribute for it."""
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_TRACED = ("__repr__", "__init_subclass__", "__getstate__", "__setstate__", "__del__")


def is_atom(value: object) -> bool:
    return issubclass(type(value), _ATOMS)


@dataclass(eq=False)
class Found:
    """An object that the walk has met."""

    value: Any
    site: int
    """Stands for the path by which it was first reached, so that two walks can be compared."""
    passed: bool
    """Whether that path starts at the arguments."""
    argument: bool
    """Whether that path starts at the arguments and leads only through containers and records."""
    holders: list[Holder] = field(default_factory=list)
    parts: list[Found] = field(default_factory=list)
    """The objects that it refers to through references that cannot be reassigned."""
    parents: list[tuple[Holder, Any]] = field(default_factory=list)
    working: Any = None
    """What the trace sees: the value, or a copy with run-time scalars and tensors put in."""


@dataclass(eq=False)
class Holder:
    """One way in which an object holds others, and what it held before the trace."""

    found: Found
    access: Access
    before: dict[Any, Any]
    wants: Callable[[Any, Any], bool] | None
    """Whether code may use this key, given its value. None for a container, all of which it may."""
    counted: bool = True
    """Whether a new key could change what the code does."""
    guarded: bool = True
    label: str = ""
    """The variable of a cell."""
    watched: dict[Any, Any] = field(default_factory=dict)
    planted: dict[Any, Any] = field(default_factory=dict)

    def site(self, key: Any) -> int:
        return hash((self.found.site, self.access, key if type(key) in (str, int) else id(key)))

    def changes(self) -> dict[Any, Any]:
        """What the trace has put under each key that it changed."""
        start, now = self.before | self.planted, self.access.contents(self.found.working)
        changed = {key: now.get(key, MISSING) for key in start | now}
        return {
            key: value
            for key, value in changed.items()
            if not same(value, start.get(key, MISSING))
            and (self.wants is None or key in self.watched or self.wants(key, value))
        }


class State:
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.found: dict[int, Found] = {}
        self.holders: list[Holder] = []
        self.arrays: list[tuple[Found, bytearray]] = []
        """Those outside the arguments that could change, with their contents."""
        self.usage = Usage()
        self.user_words: set[str] = set()
        self._globals: dict[int, set[str]] = {}
        self._imported: set[int] = set()
        self._constructed: set[int] = set()
        self._authors: dict[type, Author] = {}
        self._unexplored: list[Found] = []
        self.call = self._meet([args, kwargs], 0, passed=True, argument=True)
        self.function = self._meet(function, 1, passed=False)
        # Each piece of code may name attributes of objects met before it, so go round until nothing is new.
        while self._unexplored:
            for found in self._unexplored:
                self._explore(found)
            self._unexplored = []
            for holder in self.holders:
                if holder.wants is not None:
                    self._watch(holder)

    def slots(self) -> Iterator[tuple[Holder, Any, Any]]:
        return ((holder, key, value) for holder in self.holders for key, value in holder.watched.items())

    def author(self, cls: type) -> Author:
        if cls not in self._authors:
            self._authors[cls] = author_of_class(cls)
        return self._authors[cls]

    def is_log(self, found: Found) -> bool:
        """Whether it is a list that the code only ever appends to."""
        usage, names = self.usage, [holder.label or key for holder, key in found.parents]
        only_appended = (type(name) is str and name in usage.appended and name not in usage.read for name in names)
        return ways.container_access(found.value) is ways.ELEMENTS and bool(names) and all(only_appended)

    def advances_iterator(self) -> bool:
        """Whether the code may call `next` on an iterator from outside, other than a counter of its traces."""
        kinds = {type(found.value) for found in self.found.values()} - {itertools.count}
        return "next" in self.usage.globals and any(hasattr(kind, "__next__") for kind in kinds)

    def plant(self, holder: Holder, key: Any, value: Any) -> None:
        """Have the trace find `value` in a place. Tuples and the caller's arguments are copied for that."""
        pending = [(holder, key, value)]
        for holder, key, value in pending:
            found, working = holder.found, holder.found.working
            holder.planted[key] = value
            if isinstance(working, tuple):
                found.working = tuple.__new__(type(working), (holder.before | holder.planted).values())
            else:
                if found.argument and found.parents and working is found.value:
                    found.working = copy.copy(working)
                holder.access.put(found.working, key, value)
            if found.working is not working:
                pending += [(parent, place, found.working) for parent, place in found.parents]

    def restore(self, changes: dict[Holder, dict[Any, Any]]) -> None:
        for holder in self.holders:
            if holder.found.working is holder.found.value:
                for key in changes.get(holder, {}) | holder.planted:
                    holder.access.put(holder.found.value, key, holder.before.get(key, MISSING))

    def restore_arrays(self) -> None:
        for found, contents in self.arrays:
            array = found.value
            if not array.dtype.hasobject and not holds(array, contents):
                array[...] = np.frombuffer(contents, array.dtype).reshape(array.shape)

    def _meet(self, value: Any, site: int, passed: bool, argument: bool = False) -> Found:
        if (found := self.found.get(id(value))) is None:
            found = self.found[id(value)] = Found(value, site, passed, argument and is_data(value), working=value)
            self._unexplored.append(found)
        return found

    def _link(self, found: Found, name: str, part: Any) -> Found | None:
        if is_atom(part):
            return None
        found.parts.append(self._meet(part, hash((found.site, name)), found.passed))
        return found.parts[-1]

    def _hold(self, found: Found, access: Access, wants: Callable[[Any, Any], bool] | None, **more: Any) -> None:
        holder = Holder(found, access, access.contents(found.value), wants, **more)
        found.holders.append(holder)
        self.holders.append(holder)
        self._watch(holder)

    def _watch(self, holder: Holder) -> None:
        for key, value in holder.before.items():
            if key not in holder.watched and (holder.wants is None or holder.wants(key, value)):
                holder.watched[key] = value
                if holder.wants is None and not is_atom(key):
                    self._link(holder.found, f"key {len(holder.watched)}", key)
                if is_atom(value) or (holder.found.argument and isinstance(value, np.ndarray)):
                    continue
                found = self._meet(value, holder.site(key), holder.found.passed, holder.found.argument)
                found.parents.append((holder, key))
                if isinstance(value, type) and holder.label != "__class__":
                    self._constructed.add(id(value))

    def _explore(self, found: Found) -> None:
        value, kind = found.value, type(found.value)
        if found.holders or issubclass(kind, Handle):
            return
        if issubclass(kind, np.ndarray):
            if _can_change(value):
                self.arrays.append((found, bytearray(value.tobytes())))
        elif kind is FunctionType:
            self._explore_function(found)
        elif issubclass(kind, type):
            self._explore_class(found)
        elif issubclass(kind, ModuleType):
            if author_of(value.__name__, vars(value)) is Author.USER:
                self._imported.add(id(vars(value)))
                self._link_globals(found, vars(value), set())
        else:
            self._explore_instance(found)

    def _explore_function(self, found: Found) -> None:
        function = found.value
        namespace = function.__globals__
        author = author_of(str(namespace.get("__name__")), namespace)
        self._link(found, "wrapped", vars(function).get("__wrapped__"))
        self._hold(found, ways.ATTRIBUTES, lambda key, value: key in self.user_words, counted=False)
        if author is Author.LIBRARY:
            return
        usage = usage_of(function.__code__)
        self.usage.words |= usage.words
        self.usage.appended |= usage.appended
        self.usage.read |= usage.read
        self._link(found, "defaults", function.__defaults__)
        self._link(found, "keyword defaults", function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if (part := self._link(found, name, cell)) and not part.holders:
                self._hold(part, ways.CELL, None, counted=False, label=name)
        if author is Author.JITGRAD:
            for name in sorted(usage.globals):
                if isinstance(namespace.get(name), (FunctionType, type)):
                    self._link(found, name, namespace[name])
            return
        self.user_words |= usage.words
        self.usage.globals |= usage.globals
        self.usage.reflective |= usage.reflective
        for name in sorted(usage.imports):
            self._link(found, name, sys.modules.get(name))
        self._link_globals(found, namespace, usage.globals | usage.stored_globals)

    def _link_globals(self, found: Found, namespace: dict[str, Any], more_names: set[str]) -> None:
        names = self._globals.setdefault(id(namespace), set())
        names |= more_names

        def wants(key: str, value: Any) -> bool:
            return key in names or (id(namespace) in self._imported and self._is_named(key, value))

        if (part := self._link(found, "globals", namespace)) and not part.holders:
            self._hold(part, ways.ITEMS, wants, counted=False)

    def _explore_class(self, found: Found) -> None:
        cls = found.value

        def wants(key: str, value: Any) -> bool:
            if key in _CONSTRUCTORS:
                return id(cls) in self._constructed
            if key.startswith("__") and key.endswith("__"):
                return type(value) is FunctionType and key not in _NEVER_TRACED
            return key in self.usage.words or (self.usage.reflective and self.author(cls) is Author.USER)

        if self.author(cls) is not Author.LIBRARY:
            self._hold(found, ways.CLASS_ATTRIBUTES, wants, counted=False, guarded=self.author(cls) is Author.USER)
            for base in cls.__bases__:
                self._link(found, base.__name__, base)

    def _explore_instance(self, found: Found) -> None:
        value, kind = found.value, type(found.value)
        for kinds, names in _FIXED_PARTS:
            for name in names if issubclass(kind, kinds) else ():
                self._link(found, name, getattr(value, name))
        if issubclass(kind, _WINDOWS):
            self._link(found, "shown", value() if isinstance(value, ref) else gc.get_referents(value)[0])
        if (access := ways.container_access(value)) is not None:
            self._hold(found, access, None)
        if kind in (dict, list, tuple) or (
            self.author(kind) is Author.LIBRARY and kind.__module__.startswith("jitgrad")
        ):
            return
        self._link(found, "class", kind)
        wants: Callable[[Any, Any], bool] | None = self._is_named
        if self._is_own(kind):
            wants = self._is_named_or_member
        elif (found.argument and access is None) or kind is MethodType or self._hides_its_names(kind):
            wants = None
        for access in ways.attribute_accesses(value):
            self._hold(found, access, wants, counted=access is ways.ATTRIBUTES)

    def _hides_its_names(self, kind: type) -> bool:
        """Whether it is a library's class, such as a configuration, that finds what it is asked for by its own code."""
        lookups = (getattr(kind, name, None) for name in ("__getattr__", "__getitem__"))
        return self.author(kind) is Author.LIBRARY and any(type(lookup) is FunctionType for lookup in lookups)

    def _is_own(self, kind: type) -> bool:
        return any(self.author(cls) is Author.JITGRAD for cls in kind.__mro__)

    def _is_named(self, key: Any, value: Any) -> bool:
        if type(key) is str and key.startswith("__") and key.endswith("__"):
            return key == "__wrapped__"
        return self.usage.reflective or key in self.user_words

    def _is_named_or_member(self, key: Any, value: Any) -> bool:
        """jitgrad's code reads these attributes too, and a Module finds its tensors and children by their types."""
        named = key in self.usage.words or self._is_named(key, value)
        return named or isinstance(value, Handle) or self._is_own(type(value))


def is_data(value: object) -> bool:
    """Whether it is a tensor, or a container or record that is passed for what it holds."""
    return isinstance(value, Handle) or ways.container_access(value) is not None or ways.is_record(value)


def holds(array: np.ndarray[Any, Any], contents: bytearray) -> bool:
    """Whether the array has these bytes."""
    data: object = array.data if array.flags.c_contiguous and array.dtype.kind in "biuf" else array.tobytes()
    return contents == data


def _can_change(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return True
        array = array.base
    return False
