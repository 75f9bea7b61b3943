"""`jit`: takes a function of tensors, and gives one that is traced once for each kind of call and runs natively."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary, ref

import numpy as np

from jitgrad.errors import TracingError
from jitgrad.ir import dtypes
from jitgrad.ir.payloads import Function
from jitgrad.ops.arguments import require_function
from jitgrad.runtime.recording import phase
from jitgrad.settings import Options, current_options
from jitgrad.settings import options as changed_options
from jitgrad.tensor.capture.axes import DynamicAxes, Sizes
from jitgrad.tensor.capture.entry import Draft, Entry
from jitgrad.tensor.capture.experience import Experience
from jitgrad.tensor.capture.source import MISS
from jitgrad.tensor.capture.trace import trace
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.running.backward import GradientLeavesTrace
from jitgrad.tensor.state.passes import running_passes
from jitgrad.tensor.state.trees import leaves, map_leaves
from jitgrad.tensor.tensor import Tensor

Result = TypeVar("Result")

MAX_ENTRIES = 128
"""For one function. Trying them all costs about what a small eager operation does."""

_SUSPICIOUS_TRACES = 50  # few functions have so many kinds of call
_ATTEMPTS = 8  # at a trace whose guards hold, while other threads change the state that it reads


def _always_miss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


class _Cache:
    __slots__ = ("__weakref__", "axes", "changes", "entries", "experience", "function", "locks", "recent", "traces")

    def __init__(self, function: Callable[..., Any], axes: DynamicAxes | None, changes: dict[str, Any]) -> None:
        self.function, self.axes, self.changes = function, axes, changes
        self.entries: tuple[Entry, ...] = ()
        self.recent: Entry = _always_miss
        self.experience = Experience()
        self.locks: dict[int, Any] = {}
        """By process, since a forked child would wait for ever for a thread that it does not have."""
        self.traces = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that the most recent entry has missed."""
        mode = current_mode()
        if mode.scope is not None or mode.differentiating:
            return self.inline(args, kwargs)
        tried: set[Entry] = set()
        for _ in range(_ATTEMPTS):
            for entry in self.entries:
                if entry not in tried:
                    if (result := entry(args, kwargs)) is not MISS:
                        self.put_first(entry)
                        return result
                    tried.add(entry)
            with self.locks.setdefault(os.getpid(), threading.RLock()):
                if tried.issuperset(self.entries):  # or else another thread has traced meanwhile
                    try:
                        with phase("tracing", _name(self.function)):
                            entry = self.trace(args, kwargs)
                    except GradientLeavesTrace:
                        return self.inline(args, kwargs)
                    self.put_first(entry)
                    if (result := entry(args, kwargs)) is not MISS:
                        return result
                    tried.add(entry)
        raise TracingError(f"jit: the state that {_name(self.function)} reads keeps changing while it is traced")

    def inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "passes" in self.changes and not {*Options(passes=self.changes["passes"]).passes} <= {
            *current_options().passes
        }:
            warnings.warn(
                f"jit: the passes of {_name(self.function)} do not run, because it is inlined into another jitted "
                "function or a transform. Give them to the outermost jit, or to options(passes=...) around the call",
                RuntimeWarning,
                stacklevel=4,
            )
        if any(map(_is_array, leaves((args, kwargs)))):
            args, kwargs = map_leaves(lambda leaf: Tensor(leaf) if _is_array(leaf) else leaf, (args, kwargs))
        return self.function(*args, **kwargs)

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        sizes = self.sizes(args, kwargs)
        try:
            return self.trace_with(args, kwargs, sizes)
        except (ValueError, IndexError, TypeError) as error:
            if not sizes.arguments:
                raise
            reason = str(error)
        entry = self.trace_with(args, kwargs, Sizes())
        warnings.warn(
            f"jit: {_name(self.function)} needs the sizes of its dynamic axes, and is traced for each ({reason})",
            RuntimeWarning,
            stacklevel=4,
        )
        return entry

    def sizes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sizes:
        return self.axes.of_call(args, kwargs) if self.axes else Sizes()

    def trace_with(self, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sizes) -> Entry:
        with changed_options(**self.changes) as options:  # gradients are taken while tracing, and passes may come first
            traced, outdated = trace(self.function, args, kwargs, self.experience, sizes)
        try:
            with running_passes(options):
                entry = Draft(traced).finish(options, functools.partial(_give_up, ref(self)))
        except BaseException:
            traced.state.restore_arrays()
            raise
        finally:
            traced.close()
        traced.apply_side_effects()
        if traced.state.advances_iterator():
            warnings.warn(
                f"jit: {_name(self.function)} calls next() on an iterator from outside, which advances only when the "
                "function is traced. Call next() outside, and pass the item as an argument",
                RuntimeWarning,
                stacklevel=5,
            )
        if outdated:
            self.clear()
        self.traces += 1
        if self.traces == _SUSPICIOUS_TRACES:
            warnings.warn(
                f"jit has traced {_name(self.function)} {self.traces} times. A new object or string traces again, "
                "as do a new shape without dynamic_axes and a changing number that Python itself uses, as in range(n)",
                RuntimeWarning,
                stacklevel=5,
            )
        return entry

    def put_first(self, entry: Entry) -> None:
        self.recent = entry
        self.entries = (entry, *[other for other in self.entries if other is not entry][: MAX_ENTRIES - 1])

    def clear(self) -> None:
        self.recent, self.entries = _always_miss, ()


_caches: WeakKeyDictionary[Callable[..., Any], ref[_Cache]] = WeakKeyDictionary()


def _give_up(owner: ref[_Cache], tensor: Handle) -> None:
    if (cache := owner()) is not None:
        cache.experience.unsteady[id(tensor)] = tensor
        cache.clear()


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in dtypes.BY_NAME


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


@overload
def jit(function: Callable[..., Result], /, *, dynamic_axes: Any = None, **options: Any) -> Callable[..., Result]: ...
@overload
def jit(*, dynamic_axes: Any = None, **options: Any) -> Callable[[Callable[..., Result]], Callable[..., Result]]: ...
def jit(
    function: Callable[..., Any] | None = None, /, *, dynamic_axes: Any = None, **options: Any
) -> Callable[..., Any]:
    """Compile a function of tensors into one native call that returns, and does to tensors, what the function would.

    `dynamic_axes={"x": {0: "batch"}}` traces once for every size of those axes. Other keywords are those of `options`.
    """
    Options().changed(**options)
    if "device" in options:
        raise TypeError("jit: a function runs where its tensors lie; move them, or call it under options(device=...)")
    if function is None:
        return functools.partial(jit, dynamic_axes=dynamic_axes, **options)
    require_function("jit", function)
    cache = _Cache(function, None if dynamic_axes is None else DynamicAxes(function, dynamic_axes), options)

    @functools.wraps(function, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        result = cache.recent(args, kwargs)
        return cache.call(args, kwargs) if result is MISS else result

    _caches[jitted] = ref(cache)
    return jitted


def options_of(function: Callable[..., Any]) -> Options:
    """The options that a call of this function compiles with: the current ones, and its keywords if it is jitted."""
    cache = _caches[function]() if isinstance(function, FunctionType) and function in _caches else None
    return current_options().changed(**cache.changes if cache else {})


@contextmanager
def drafted(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Draft]:
    """What `jit` would compile for this call, with its trace still open. No state is left changed."""
    experience, sizes, passes = Experience(), Sizes(), options_of(function).passes
    if isinstance(function, FunctionType) and function in _caches and (cache := _caches[function]()) is not None:
        function, experience, sizes = cache.function, cache.experience.borrowed(), cache.sizes(args, kwargs)
    with changed_options(passes=passes):
        traced, _ = trace(function, tuple(args), dict(kwargs), experience, sizes)
    try:
        yield Draft(traced)
    finally:
        traced.state.restore_arrays()
        traced.close()


def trace_function(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Function, tuple[tuple[int, int], ...], frozenset[int]]:
    """The function, updates and constants that `jit` would compile for this call. No state is left changed."""
    with drafted(function, args, kwargs) as draft:
        return draft.function, draft.updates, draft.constants
