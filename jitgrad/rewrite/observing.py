"""How a tool watches the compiler: it is told of each pass, and of each rule that fires."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from jitgrad.ir.uop import UOp


@dataclass(frozen=True, eq=False)
class PassRun:
    """One run of one pass. `level` is that of `after`, and `seconds` include any passes that ran inside this one."""

    name: str
    level: str
    before: Any
    after: Any
    seconds: float


class Observer:
    """Override what you want to hear of. Passes nest: a loop's body is compiled while its function's pass runs."""

    def pass_started(self, name: str, level: str, before: Any) -> None:
        """The rules that fire from now on are this pass's, until it finishes or another starts inside it."""

    def pass_finished(self, run: PassRun) -> None:
        """Called before the result is verified, so a tool also sees a broken one."""

    def rule_fired(self, name: str, before: UOp, after: UOp) -> None:
        """`graph_rewrite` has replaced a node. Rules also fire outside any pass, as when a gradient is traced."""


_Watcher = TypeVar("_Watcher", bound=Observer)
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("jitgrad observers", default=())
current_observers = _observers.get


@contextmanager
def observing(observer: _Watcher) -> Iterator[_Watcher]:
    """Tell `observer` of what this thread compiles in the block. Code that comes from a cache runs no pass."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield observer
    finally:
        _observers.reset(token)
