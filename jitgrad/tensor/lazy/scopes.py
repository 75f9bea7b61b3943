"""`Scope`: what one trace knows of the tensors made outside it, and of its random draws.

Traced code never touches such a tensor. It gets a `View`, a local tensor whose value is a stand-in.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jitgrad.tensor.lazy.handle import UNREAD, Handle, wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.templates import MARK
from jitgrad.tensor.lazy.terms import Leaf, Role, Step, Term, marked, stand_in, unmarked

if TYPE_CHECKING:
    from jitgrad.tensor.lazy.scalars import Ledger
    from jitgrad.tensor.tensor import Tensor

BOUNDARY = Step(MARK)
"""Where a trace loses sight of the history of a tensor from outside."""


@dataclass(eq=False, slots=True)
class View:
    """Every read and write of `original` by the traced code goes to `local` instead."""

    original: Handle
    local: Handle
    stand_in: Term
    start: Term
    """The stand-in in the role of the original, which is the term that `local` started with."""
    gradient: Tensor | None = UNREAD
    """What the trace found in `.grad`, if it looked before it set it."""

    @property
    def written(self) -> bool:
        """Whether the trace has given it another value, or the same value with another history for gradients."""
        term = self.local._term
        return term is not self.start and (term.kind.derived or unmarked(term) is not self.stand_in)

    @property
    def gradient_written(self) -> bool:
        return self.local._grad is not UNREAD and self.local._grad is not self.gradient


@dataclass(eq=False, slots=True)
class Draws:
    """The random draws of a trace use `key`, and the counters from `counter` on."""

    key: Term
    counter: Term
    taken: int = 0
    seed: int | None = None
    """What the traced code last gave `manual_seed`."""


class Scope:
    def __init__(self, ledger: Ledger | None, draws: Draws, transform: str = "") -> None:
        self.transform = transform
        """The name of the one that is tracing, unless that is `jit`."""
        self.parent = current_mode().scope
        self.ledger = ledger
        self.draws = draws
        self.views: dict[int, View] = {}
        """By the `id` of the original."""
        self._by_local: dict[int, View] = {}
        self.spent: set[Term] = set()
        """The terms that `backward` has freed."""
        self.gradients: dict[Term, int] = {}
        """The gradients that the trace has been given. Those that came together have one number, from 1 up."""

    def note_gradients(self, terms: Iterable[Term]) -> None:
        self.gradients |= dict.fromkeys(terms, len(self.gradients) + 1)

    def view(self, tensor: Handle, shape: Any = None) -> Handle:
        """The first call may give it a `shape` with run-time extents."""
        if (view := self.views.get(id(tensor))) is None:
            kind = self._outer(tensor)._term.kind
            value = stand_in(kind.dtype, shape or kind.shape, kind.device)
            local = wrap(value, self)
            if kind.tracked:
                local._term = marked(value, Leaf(local) if kind.role is Role.LEAF else BOUNDARY, kind.role)
            local._grad = UNREAD
            view = self.views[id(tensor)] = self._by_local[id(local)] = View(tensor, local, value, local._term)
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
        self.gradients = {}
