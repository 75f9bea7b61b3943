"""The statements of the tile level, and the kernel that they make up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from jitgrad.ir import dtypes
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Index, TensorMap
from jitgrad.ir.uop import UOp

WARP = 32
"""The threads of a GPU's block that run each instruction together."""


@dataclass(frozen=True)
class Loop:
    """The parts of a LOOP node: `body` runs for `counter` from `start` up to `stop`, perhaps not at all.

    Each `carried` variable begins as its `initial` value and takes its `following` one after each pass, all at once.
    All three have one shape. RESULT reads what is left at the end.
    """

    initial: tuple[UOp, ...]
    carried: tuple[UOp, ...]
    following: tuple[UOp, ...]
    counter: UOp
    start: UOp
    stop: UOp
    body: UOp

    @staticmethod
    def of(node: UOp) -> Loop:
        count, src = (len(node.src) - 4) // 3, node.src
        return Loop(src[:count], src[count : 2 * count], src[2 * count : 3 * count], *src[-4:])

    def node(self) -> UOp:
        head = (self.counter, self.start, self.stop, self.body)
        return UOp(Ops.LOOP, dtypes.void, self.initial + self.carried + self.following + head)


@dataclass(frozen=True)
class TileKernel:
    """`body` runs once for each value of the variable `task` below `tasks`, in any order and on any thread.

    `arguments` are its global MEMORY nodes and then its SIZE nodes. Scratch holds nothing when a task begins.
    On a GPU a task is a block of `threads`, which all run `body`.
    """

    name: str
    arguments: tuple[UOp, ...]
    task: UOp
    tasks: Index
    body: UOp
    threads: int = 1
    maps: tuple[TensorMap, ...] = ()
    """Views of some of the arguments, which the kernel takes after them."""
    cluster: int = 1
    """How many neighbouring blocks run at the same time, within reach of one another."""
    resident: int = 1
    """How many blocks must fit a multiprocessor's registers at once."""


def free_variables(nodes: Iterable[UOp]) -> dict[UOp, frozenset[UOp]]:
    """For nodes listed sources first: the VARIABLEs under each that no LOOP under it binds."""
    free: dict[UOp, frozenset[UOp]] = {}

    def under(*sources: UOp) -> frozenset[UOp]:
        return frozenset().union(*(free[source] for source in sources))

    for node in nodes:
        if node.op is Ops.LOOP:
            loop = Loop.of(node)
            inside = under(loop.body, *loop.following) - {loop.counter, *loop.carried}
            free[node] = inside | under(loop.start, loop.stop, *loop.initial)
        else:
            free[node] = frozenset((node,)) if node.op is Ops.VARIABLE else under(*node.src)
    return free
