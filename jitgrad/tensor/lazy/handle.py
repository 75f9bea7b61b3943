"""`Handle`, the state of a tensor: the term that is its value now, and its gradient.

A term's value never changes. Assigning to a tensor points its handle at another term.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from jitgrad.ir import DType
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.terms import Role, Term, marked

if TYPE_CHECKING:
    from jitgrad.tensor.lazy.scopes import Scope
    from jitgrad.tensor.tensor import Tensor

UNREAD: Any = object()
"""The gradient of a trace's view of an outside tensor, until the trace reads or sets it."""

reforms = [0]
"""Counts the times that any tensor has changed its shape, dtype or device. While the count is unchanged, a guard that
has checked a tensor's identity need not check those."""


class Handle:
    __slots__ = ("__weakref__", "_grad", "_scope", "_term")

    _term: Term
    """A term in the role of a leaf belongs to one handle, and no other may point at it."""
    _grad: Tensor | None
    _scope: Scope | None
    """The trace that made this tensor."""

    tensor_type: ClassVar[type[Tensor]]

    def _local(self) -> Handle:
        """This tensor as the running code sees it. A trace works on views of the tensors that it did not make."""
        scope = current_mode().scope
        return self if scope is None or self._scope is scope else scope.view(self)

    def _rebind(self, term: Term) -> None:
        """Point at another value. A leaf stays a leaf, so no gradient flows to what that value was computed from."""
        self._term = marked(term, self._term.step, Role.LEAF) if self._is_leaf() else term

    def _is_leaf(self) -> bool:
        return self._term.kind.role is Role.LEAF

    def _gradient(self) -> Tensor | None:
        if self._grad is UNREAD:
            assert self._scope is not None
            self._grad = self._scope.read_gradient(self)
        return self._grad

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        if (scope := current_mode().scope) is None or scope.ledger is None or scope.ledger.extents is None:
            return self._term.kind.shape
        return scope.ledger.shape(self._local()._term.kind.shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._term.kind.dtype

    @property
    def device(self) -> str:
        """Where the value lies: "cpu" or "cuda"."""
        return self._term.kind.device or "cpu"


def wrap(term: Term, scope: Scope | None) -> Tensor:
    tensor = object.__new__(Handle.tensor_type)
    tensor._term, tensor._grad, tensor._scope = term, None, scope
    return tensor
