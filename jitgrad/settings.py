"""The one record of settings: read once from `JITGRAD_*` variables, and changed for a block by `options`."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from jitgrad.hints import keyword_advice

Grid = tuple[tuple[str, tuple[int, ...]], ...]
GRID_NAMES = ("rows", "vectors", "lanes", "depth", "tasks")
OPTIMIZATION_LEVELS = (0, 1, 2, 3)
DEVICES = {"cpu": "cpu", "cuda": "cuda", "cuda:0": "cuda"}


@dataclass(frozen=True)
class Options:
    """Settings for compiling and running. All of them are part of the key of a compiled function."""

    device: str = "cpu"
    """Where a new tensor lies if neither an argument nor another tensor says: "cpu" or "cuda"."""

    debug: int = 0
    """1 prints each kernel as it is compiled. 2 also prints its time and rates whenever it runs."""

    verify: int = 0
    """Check the IR after each pass."""

    threads: int = 0
    """The most threads that a call uses. 0 means every core that the process may use."""

    cache_dir: str | os.PathLike[str] = ""
    """The folder of the disk cache. Empty means `jitgrad` in the user's cache folder, and "off" turns it off."""

    beam: int = 0
    """Search for faster schedules: with a beam this wide up to 100, and above that by a tree of this many."""

    grid: Grid = ()
    """Choices to time in every combination, given as a dict such as `{"rows": [4, 6], "vectors": [2, 4]}`."""

    search_seconds: float = 10.0
    """About the longest that the search of one function takes."""

    optimize: int = 3
    """Which passes run: 0 only those that code needs, 1 also algebra, 2 also the merging of kernels, and 3 all."""

    passes: tuple[Any, ...] = ()
    """A user's passes, given as a PassManager, a Pass, a PatternMatcher or a function, or as a list of those."""

    target: str = ""
    """The name of the target to compile for on its device, in place of the record of the hardware that is here."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", device_name(self.device))
        for name in ("debug", "verify", "threads", "beam"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"option {name} must be a whole number from 0 up, not {value!r}")
        if not isinstance(self.cache_dir, str | os.PathLike) or "\0" in str(self.cache_dir):
            raise ValueError(f"option cache_dir must be a path or 'off', not {self.cache_dir!r}")
        if not isinstance(self.search_seconds, int | float) or not self.search_seconds > 0:
            raise ValueError(f"option search_seconds must be a number above 0, not {self.search_seconds!r}")
        if self.optimize not in OPTIMIZATION_LEVELS:
            raise ValueError(f"option optimize must be 0, 1, 2 or 3, not {self.optimize!r}")
        if not isinstance(self.target, str):
            raise ValueError(f"option target must be the name of a target, not {self.target!r}")
        object.__setattr__(self, "passes", _as_passes(self.passes))
        object.__setattr__(self, "search_seconds", float(self.search_seconds))
        object.__setattr__(self, "grid", _as_grid(self.grid))

    def changed(self, **changes: Any) -> Options:
        """A copy with these settings replaced. An unknown name raises TypeError."""
        known = [field.name for field in fields(self)]
        for name in changes:
            if name not in known:
                advice = keyword_advice(name, f"the options are {', '.join(known)}")
                raise TypeError(f"unknown option {name!r}; {advice}")
        return replace(self, **changes)


def device_name(device: object) -> str:
    """The plain name of a device that a user has given."""
    if isinstance(device, str) and device in DEVICES:
        return DEVICES[device]
    if isinstance(device, str) and device.startswith("cuda:"):
        raise ValueError(f"unknown device {device!r}; 'cuda' is the first card that CUDA_VISIBLE_DEVICES lists")
    raise ValueError(f"unknown device {device!r}; the devices are 'cpu' and 'cuda'")


def _as_grid(given: object) -> Grid:
    """A user's choices in a form that hashes, and that is equal whatever order they came in."""
    if not isinstance(given, Mapping | tuple) or (isinstance(given, tuple) and not all(map(_is_pair, given))):
        raise ValueError(f"option grid must be a dict such as {{'rows': [4, 6]}}, not {given!r}")
    grid = []
    for name, choices in dict(given).items():
        if name not in GRID_NAMES:
            raise ValueError(f"option grid has no choice called {name!r}; there are {', '.join(GRID_NAMES)}")
        values = list(choices) if isinstance(choices, Iterable) else [choices]
        if not values or not all(isinstance(value, Integral) and int(value) > 0 for value in values):
            raise ValueError(f"option grid needs whole numbers from 1 up for {name!r}, not {choices!r}")
        if name == "lanes" and any(value & (value - 1) for value in values):
            raise ValueError(f"option grid needs powers of two for 'lanes', not {choices!r}")
        grid.append((name, tuple(sorted(set(map(int, values))))))
    return tuple(sorted(grid))


def _as_passes(given: object) -> tuple[Any, ...]:
    passes = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    for each in passes:
        if not (callable(each) or hasattr(each, "passes") or hasattr(each, "rules")) or not isinstance(each, Hashable):
            raise ValueError(f"option passes takes a PassManager, Pass, PatternMatcher or function, not {each!r}")
    return passes


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _from_environment() -> Options:
    found: dict[str, Any] = {}
    for field in fields(Options):
        variable = f"JITGRAD_{field.name.upper()}"
        kind = type(getattr(Options, field.name))
        if kind is not tuple and (text := os.environ.get(variable)):
            try:
                found[field.name] = kind(text)
            except ValueError:
                raise ValueError(f"{variable} must be a {'whole ' * (kind is int)}number, not {text!r}") from None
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
