"""Keeps what the transforms build from a graph, for the next eager call that makes an equal one.

The user's function still runs at every call, and the keys hold all of what it made, so nothing here can be stale.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

from jitgrad.runtime.recording import logs
from jitgrad.settings import current_options
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.state.passes import revised_passes

Built = TypeVar("Built")


@lru_cache(maxsize=256)
def _slot(*key: Hashable) -> list[Any]:
    return []


def remembered(build: Callable[[], Built], *key: Hashable) -> Built:
    """What `build` gives, which `key` and the user's passes decide.

    A jitted function's trace, or any that is being profiled, builds afresh so as to have the lines of its own code.
    """
    scope, options = current_mode().scope, current_options()
    if scope is not None and (scope.ledger is not None or logs):
        return build()
    slot = _slot(*key, options.passes and (revised_passes(options.passes), options.optimize))
    if not slot:
        slot.append(build())
    built: Built = slot[0]
    return built
