"""The one record of settings: read once from `JITGRAD_*` variables, and changed for a block by `options`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class Options:
    """Settings for compiling and running. All of them are part of the key of a compiled function."""

    debug: int = 0
    """1 prints each kernel as it is compiled. 2 also prints its time and rates whenever it runs."""

    verify: int = 0
    """Check the IR after each pass."""

    threads: int = 0
    """The most threads that a call uses. 0 means every core that the process may use."""

    cache_dir: str | os.PathLike[str] = ""
    """The folder of the disk cache. Empty means `jitgrad` in the user's cache folder, and "off" turns it off."""

    def __post_init__(self) -> None:
        for name in ("debug", "verify", "threads"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"option {name} must be a whole number from 0 up, not {value!r}")
        if not isinstance(self.cache_dir, str | os.PathLike) or "\0" in str(self.cache_dir):
            raise ValueError(f"option cache_dir must be a path or 'off', not {self.cache_dir!r}")

    def changed(self, **changes: Any) -> Options:
        known = [field.name for field in fields(self)]
        for name in changes:
            if name not in known:
                raise TypeError(f"unknown option {name!r}; the options are {', '.join(known)}")
        return replace(self, **changes)


def _from_environment() -> Options:
    found: dict[str, Any] = {}
    for field in fields(Options):
        variable = f"JITGRAD_{field.name.upper()}"
        if text := os.environ.get(variable):
            try:
                found[field.name] = type(getattr(Options, field.name))(text)
            except ValueError:
                raise ValueError(f"{variable} must be a whole number, not {text!r}") from None
    return Options(**found)


_current = ContextVar("jitgrad options", default=_from_environment())  # noqa: B039 (the record is frozen)
current_options = _current.get


@contextmanager
def options(**changes: Any) -> Iterator[Options]:
    """Change settings for a block, in this thread: `with jg.options(threads=1): ...`."""
    token = _current.set(current_options().changed(**changes))
    try:
        yield current_options()
    finally:
        _current.reset(token)
