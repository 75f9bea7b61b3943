"""Random tensors. Each call takes the next counter under the seed, so the order of the calls fixes every draw."""

from __future__ import annotations

import ctypes
import operator
from typing import TYPE_CHECKING, Any

from jitgrad import ops
from jitgrad.errors import TracingError
from jitgrad.ir import UOp, dtypes
from jitgrad.tensor.creation import creating, spreading
from jitgrad.tensor.lazy import generator
from jitgrad.tensor.lazy.handle import wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.operations import apply
from jitgrad.tensor.lazy.terms import copied

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor

_uniform, _normal = spreading(creating(ops.uniform), 2), spreading(creating(ops.normal), 2)
_integers = creating(ops.integers)


def manual_seed(seed: int) -> None:
    """Start the random draws of all threads again, from `seed`."""
    try:
        seed = operator.index(seed) % 2**64
    except TypeError:
        raise TypeError(f"manual_seed: the seed must be an integer, not {seed!r}") from None
    if (scope := current_mode().scope) is None:
        generator.restart(seed)
    elif scope.transform:
        raise TracingError(f"manual_seed: cannot be called inside a {scope.transform}")
    else:
        draws = scope.draws
        draws.key, draws.counter = (apply(UOp.const, dtypes.uint64, word) for word in (generator.key_of(seed), 0))
        draws.taken, draws.seed = 0, seed


def get_state() -> tuple[int, int]:
    """The seed and the number of draws since it was set, which `set_state` goes on from."""
    _refuse_tracing("get_state")
    return generator.position()


def set_state(state: tuple[int, int]) -> None:
    """Go on drawing from where `get_state` was called, as a resumed training run must."""
    _refuse_tracing("set_state")
    match state:
        case (int(seed), int(drawn)) if 0 <= seed < 2**64 and 0 <= drawn < 2**64:
            generator.restart(seed, drawn)
        case _:
            raise TypeError(f"set_state: expected the two integers that get_state gave, not {state!r}")


def _refuse_tracing(name: str) -> None:
    if current_mode().scope is not None:
        raise TracingError(f"{name}: cannot be called inside a traced function, which draws afresh at each call")


def draw(count: int = 1) -> tuple[Tensor, Tensor]:
    """The key and the counter of the next draw, for the random functions of `jitgrad.ops`. It takes `count` in all."""
    if (scope := current_mode().scope) is None:
        key, counter = (copied(ctypes.c_uint64(word), dtypes.uint64, ()) for word in generator.reserve(count))
        return wrap(key, None), wrap(counter, None)
    draws = scope.draws
    draws.taken += count
    return wrap(draws.key, scope), wrap(apply(ops.add, draws.counter, draws.taken - count), scope)


def rand(*shape: Any, **settings: Any) -> Tensor:
    """Floats drawn evenly from 0 up to but without 1. Takes `dtype`, `device` and `requires_grad`."""
    return _uniform(*draw(), *shape or [settings.pop("shape", ())], **settings)


def randn(*shape: Any, **settings: Any) -> Tensor:
    """Floats drawn from the standard normal distribution. Takes `dtype`, `device` and `requires_grad`."""
    return _normal(*draw(), *shape or [settings.pop("shape", ())], **settings)


def randint(low: int, high: Any = None, shape: Any = (), **settings: Any) -> Tensor:
    """Integers drawn evenly from `low` up to but without `high`. `randint(n, shape)` starts from 0."""
    if high is None or isinstance(high, (tuple, list)):
        low, high, shape = 0, low, shape if high is None else high
    return _integers(*draw(), low, high, shape, **settings)
