"""Takes a function of tensors and some settings for it. Gives the function with the settings that run fastest."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial, wraps
from typing import Any

import numpy as np

from jitgrad.engine.devices import device_named
from jitgrad.engine.search.race import ratio, take_turns
from jitgrad.errors import ScheduleError
from jitgrad.ir import DType
from jitgrad.ops.promotion import as_dtype
from jitgrad.settings import Options, current_options, options
from jitgrad.tensor import Tensor, jit
from jitgrad.tensor.creation import zeros
from jitgrad.tensor.lazy.placement import common_device, default_device
from jitgrad.tensor.lazy.scalars import pin
from jitgrad.tensor.state.trees import leaves

Settings = Mapping[str, Any]

RACE_SECONDS = 0.25
"""After the first few rounds, the timing stops once it has taken this long."""
_SAMPLE_SECONDS = 1e-3  # a thousand times the error of either device's clock
_REMEMBERED = 256


def autotune(*candidates: Settings) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that calls a function with whichever dict of keywords makes it fastest.

    The first call with new shapes, dtypes, other arguments or device compiles each candidate and times it on zeros.
    Those that do not fit the device are passed over. `function.choose(...)` gives the dict that a call would use.
    """
    if not candidates or not all(isinstance(each, Mapping) for each in candidates):
        raise TypeError("autotune: expected one dict of keywords for each candidate")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @lru_cache(maxsize=_REMEMBERED)
        def fastest(described: tuple[Any, ...], names: tuple[str, ...], given: Options) -> Settings:
            # A new context is outside any trace, so the candidates really run.
            return contextvars.Context().run(_race, function, candidates, described, names, given)

        def choose(*args: Any, **kwargs: Any) -> Settings:
            values = [*args, *kwargs.values()]
            device = common_device("autotune", [each._term.kind for each in values if isinstance(each, Tensor)])
            given = replace(current_options(), device=device or default_device())
            return fastest(tuple(map(_described, values)), tuple(kwargs), given)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs, **choose(*args, **kwargs))

        call.choose = choose  # type: ignore[attr-defined]
        return call

    return decorate


class _Like(tuple[tuple[int, ...], DType]):
    """The shape and the dtype of a tensor."""


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor | np.ndarray):
        return _Like((tuple(map(pin, value.shape)), as_dtype(value.dtype)))
    if not isinstance(value := pin(value), Hashable) or any(isinstance(each, Tensor) for each in leaves(value)):
        raise TypeError("autotune: each argument must be a tensor, or a hashable value that holds none")
    return value


def _race(
    function: Callable[..., Any],
    candidates: Sequence[Settings],
    described: Sequence[Any],
    names: Sequence[str],
    given: Options,
) -> Settings:
    with options(**vars(given)):
        values = [zeros(each[0], dtype=each[1]).realize() if isinstance(each, _Like) else each for each in described]
        count, seconds = len(values) - len(names), device_named(given.device).seconds
        args, kwargs = values[:count], dict(zip(names, values[count:], strict=True))
        fitting, rivals, refusals = [], [], []
        for settings in candidates:
            run = partial(jit(partial(function, **settings)), *args, **kwargs)
            try:
                run()
            except ScheduleError as refusal:
                refusals.append(f"{dict(settings)}: {refusal}")
                continue
            fitting.append(settings)
            rivals.append(partial(seconds, [run], int(_SAMPLE_SECONDS / max(seconds([run], 1)[0], 1e-6)) + 1))
        if not fitting:
            raise ScheduleError("\n".join([f"autotune: no candidate fits the device {given.device}", *refusals]))
        rounds = [[each[0] for each in taken] for taken in take_turns(rivals, time.perf_counter() + RACE_SECONDS)]
    return min(zip(fitting, rounds, strict=True), key=lambda pair: ratio(pair[1], rounds[0]))[0]
