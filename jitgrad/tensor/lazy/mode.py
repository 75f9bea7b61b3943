"""What tensor code is doing in this thread: whether it records gradients, and which trace it belongs to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import isgeneratorfunction
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

if TYPE_CHECKING:
    from jitgrad.tensor.lazy.scopes import Scope

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True, eq=False)
class Mode:
    recording: bool = True
    """False under `no_grad`."""
    scope: Scope | None = None
    """The innermost trace of a jitted function or of a loop."""
    differentiating: bool = False
    """True inside a function that `grad` is running."""


# Outside a trace there is one object for each mode, since operations and jitted functions tell modes by identity.
_EAGER = {(a, b): Mode(a, None, b) for a in (False, True) for b in (False, True)}

_current = ContextVar("jitgrad mode", default=_EAGER[True, False])
current_mode = _current.get


class ModeChange:
    """A block in which the given settings hold. It may be entered again, or decorate a function or a generator."""

    __slots__ = ("_differentiating", "_outer", "_recording", "_scope")

    def __init__(
        self, recording: bool | None = None, scope: Scope | None = None, differentiating: bool = False
    ) -> None:
        self._recording, self._scope, self._differentiating = recording, scope, differentiating
        self._outer: list[Mode] = []

    def __enter__(self) -> None:
        self._outer.append(old := current_mode())
        recording = old.recording if self._recording is None else self._recording
        scope, differentiating = self._scope or old.scope, self._differentiating or old.differentiating
        _current.set(Mode(recording, scope, differentiating) if scope else _EAGER[recording, differentiating])

    def __exit__(self, *error: object) -> None:
        _current.set(self._outer.pop())

    def __call__(self, function: _Function) -> _Function:
        if not callable(function):
            raise TypeError(f"expected a function to decorate, got {type(function).__name__}")

        def call(action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with ModeChange(self._recording):  # one for each call, since threads share the function
                return action(*args, **kwargs)

        def plain(*args: Any, **kwargs: Any) -> Any:
            return call(function, *args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Any:
            generator, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield call(generator.send, sent)
            except StopIteration as end:
                return end.value
            finally:
                call(generator.close)

        return cast(_Function, functools.wraps(function)(generating if isgeneratorfunction(function) else plain))


@overload
def no_grad() -> ModeChange: ...
@overload
def no_grad(function: _Function, /) -> _Function: ...
def no_grad(function: Any = None, /) -> Any:
    """A block, or as a decorator a function, whose results do not require gradients. It holds for this thread."""
    return ModeChange(False) if function is None else ModeChange(False)(function)


@overload
def enable_grad() -> ModeChange: ...
@overload
def enable_grad(function: _Function, /) -> _Function: ...
def enable_grad(function: Any = None, /) -> Any:
    """Undoes `no_grad` for a block or a function."""
    return ModeChange(True) if function is None else ModeChange(True)(function)
