"""A trace's own picture of the world: views of the tensors from outside, on which stand-ins take the place of data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jitgrad.errors import TracingError
from jitgrad.ir import DType, Ops, UOp
from jitgrad.tensor.handle import UNREAD, Handle, wrap
from jitgrad.tensor.mode import current_mode
from jitgrad.tensor.tokens import Leaf, Token

if TYPE_CHECKING:
    from jitgrad.tensor.scalars import Ledger
    from jitgrad.tensor.tensor import Tensor


class StandIn:
    """The `arg` of a BUFFER whose contents exist only when the compiled function runs."""

    __slots__ = ("shape",)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    @property
    def address(self) -> int:
        if current_mode().scope is None:
            raise TracingError(
                "this tensor was made while a jitted function or a while_loop was traced, and has no value outside "
                "it: return it, or keep it in a variable, attribute or container that the function names"
            )
        raise TracingError(
            "Python needs the value of a traced tensor (as `if`, `while`, `.item()` and `.numpy()` do), which exists "
            "only when the compiled function runs: use `where` or `cond` to choose, and `while_loop` to repeat"
        )


class Boundary(Token):
    """Where a trace loses sight of the graph of a tensor from outside."""

    __slots__ = ()


def stand_in(dtype: DType, shape: tuple[int, ...]) -> UOp:
    return UOp(Ops.BUFFER, dtype, (), StandIn(shape))


@dataclass(eq=False, slots=True)
class View:
    """`local` takes every read and write that the traced code aims at `original`."""

    original: Handle
    local: Handle
    stand_in: UOp
    token: Token | None
    """The one that `local` started with."""
    gradient: Tensor | None = UNREAD
    """What the trace found in `.grad`, if it looked before it set it."""

    @property
    def written(self) -> bool:
        node = self.local._graph()
        return (node.src[0] if node.op is Ops.LEAF and node.arg is self.local._token else node) not in self._starts

    @property
    def _starts(self) -> tuple[UOp, ...]:
        return (self.stand_in,) if self.token is None else (self.stand_in, self.token.attach(self.stand_in))

    @property
    def gradient_written(self) -> bool:
        return self.local._grad is not UNREAD and self.local._grad is not self.gradient


@dataclass(eq=False, slots=True)
class Draws:
    """The random draws of a trace use `key`, and the counters from `counter` on."""

    key: UOp
    counter: UOp
    taken: int = 0
    seed: int | None = None
    """What the traced code last gave `manual_seed`."""


class Scope:
    def __init__(self, ledger: Ledger | None, draws: Draws, in_loop: bool = False) -> None:
        self.in_loop = in_loop
        self.parent = current_mode().scope
        self.ledger = ledger
        self.draws = draws
        self.views: dict[int, View] = {}
        """By the `id` of the original."""
        self._by_local: dict[int, View] = {}
        self.spent: set[UOp] = set()
        """The nodes that `backward` has freed."""

    def view(self, tensor: Handle) -> Handle:
        if (view := self.views.get(id(tensor))) is None:
            outer = self._outer(tensor)
            node = stand_in(outer.dtype, outer.shape)
            local = wrap(node, self)
            token = Leaf(local) if isinstance(outer._token, Leaf) else Boundary() if outer._tracks() else None
            if token is not None:
                local._node, local._token = token.attach(node), token if isinstance(token, Leaf) else None
            local._grad = UNREAD
            view = self.views[id(tensor)] = self._by_local[id(local)] = View(tensor, local, node, token)
        return view.local

    def read_gradient(self, local: Handle) -> Tensor | None:
        view = self._by_local[id(local)]
        view.gradient = self._outer(view.original)._gradient()
        return view.gradient

    def _outer(self, tensor: Handle) -> Handle:
        return tensor if self.parent is None or tensor._scope is self.parent else self.parent.view(tensor)

    def close(self) -> None:
        """Let go of everything, since the tensors that the trace made still point here."""
        self.views, self._by_local, self.spent, self.ledger, self.parent = {}, {}, set(), None, None
