"""The node of a user's operation. It holds the graphs of the user's functions and none of their code, so it is as
good a key for a cache as any other node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitgrad.ir import UOp
from jitgrad.ir.payloads import Call, Function
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink
from jitgrad.ops.control import inline


@dataclass(frozen=True)
class Custom(Call):
    """Calls the function. Its sources are the user's arguments, and then whatever else the user's functions read."""

    name: str
    settings: tuple[tuple[str, Any], ...] = ()
    gradient: Function | None = None
    """Takes the sources, the results' gradients and the results. Gives the gradients of the user's arguments."""
    targets: tuple[str, ...] = ()
    lowerings: tuple[Function, ...] = ()
    """For each of `targets`, what to call there instead."""

    def decompose(self, *sources: UOp) -> UOp:
        return sink(inline(self.function, sources))

    def lower(self, target: Target, *sources: UOp) -> UOp | None:
        """The lowering that names the target most closely, if there is one."""
        name = next(filter(self.targets.__contains__, target.names), None)
        return None if name is None else sink(inline(self.lowerings[self.targets.index(name)], sources))
