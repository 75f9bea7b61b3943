"""A function's IR at each level, as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, overload

from jitgrad.explore.lowering import Lowering
from jitgrad.ops.arguments import require_function

Level = Literal["graph", "schedule", "tile", "llvm", "target"]
LEVELS = ("graph", "schedule", "tile", "llvm", "target")


@overload
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: Literal["all"], target: str | None = ..., **kwargs: Any
) -> dict[str, str]: ...
@overload
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: Level = ..., target: str | None = ..., **kwargs: Any
) -> str: ...
def inspect_ir(
    f: Callable[..., Any], /, *args: Any, level: str = "schedule", target: str | None = None, **kwargs: Any
) -> str | dict[str, str]:
    """What `jit` would compile for `f(*args, **kwargs)`, without running it or changing any tensor.

    `level` is "graph", "schedule", "tile", "llvm" or "target" (one module of assembly), or "all" for a dict of them.
    `target` is "cpu" for this machine, or "avx2", "avx512" or "neon"; "cuda" for its card, or "sm_75", "sm_80" or
    "sm_90a", which need no card; or one that you have registered. By default it is the option `target`, or "cpu".
    """
    if level not in (*LEVELS, "all"):
        raise ValueError(f"inspect_ir: unknown level {level!r}; the levels are {', '.join(LEVELS)} and all")
    require_function("inspect_ir", f)
    lowering = Lowering(f, args, kwargs, target)
    texts: dict[str, str] = {name: getattr(lowering, name)() for name in LEVELS if level in (name, "all")}
    return texts if level == "all" else texts[level]
