"""What tensor code is doing in this thread: whether it records gradients, and which trace it belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitgrad.tensor.scopes import Scope


@dataclass(frozen=True, slots=True)
class Mode:
    recording: bool = True
    """False under `no_grad`."""
    scope: Scope | None = None
    """The innermost trace of a jitted function or of a loop."""
    differentiating: bool = False
    """True inside a function that `grad` is running."""


EAGER, EAGER_NO_GRAD = Mode(), Mode(recording=False)
# Jitted functions tell the two modes that they run in by identity.
_OUTERMOST = {EAGER: EAGER, EAGER_NO_GRAD: EAGER_NO_GRAD}

_current = ContextVar("jitgrad mode", default=EAGER)
current_mode = _current.get


@contextmanager
def changed_mode(**changes: Any) -> Iterator[None]:
    mode = replace(current_mode(), **changes)
    token = _current.set(_OUTERMOST.get(mode, mode))
    try:
        yield
    finally:
        _current.reset(token)


def no_grad() -> AbstractContextManager[None]:
    """A block, or as `@no_grad()` a function, whose results do not require gradients. It holds for this thread."""
    return changed_mode(recording=False)


def enable_grad() -> AbstractContextManager[None]:
    """Undoes `no_grad` for a block."""
    return changed_mode(recording=True)
