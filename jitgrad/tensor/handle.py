"""The state of a tensor: a name for a value, which is a pending graph or a buffer. Values never change; names do."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, ClassVar

from jitgrad.cpu.memory import Buffer
from jitgrad.ir import DType, Ops, UOp
from jitgrad.tensor.mode import current_mode
from jitgrad.tensor.tokens import History, Leaf, Token, buffer_node

if TYPE_CHECKING:
    from jitgrad.tensor.scopes import Scope
    from jitgrad.tensor.tensor import Tensor

MEGABYTE_BITS = 20
UNREAD: Any = object()
"""The gradient of a trace's view of an outside tensor, until the trace reads or sets it."""

reforms = [0]
"""How often a tensor has taken another shape or dtype. While it stands still, a tensor's identity tells both."""


class Handle:
    """With neither node nor buffer, it is being written in place by a running call, and readers wait for that."""

    __slots__ = ("__weakref__", "_buffer", "_grad", "_node", "_pending", "_scope", "_token")

    _buffer: Buffer | None
    _node: UOp | None
    """Beside a buffer, only a cache."""
    _token: Token | None
    """A pending tensor has none unless it is a leaf: its node knows whether it is tracked."""
    _grad: Tensor | None
    _scope: Scope | None
    """The trace that made this tensor."""
    _pending: int
    """An upper estimate of what the node keeps waiting, in operations and megabytes."""

    tensor_type: ClassVar[type[Tensor]]

    def _start(self, value: UOp | Buffer, scope: Scope | None) -> None:
        self._node, self._buffer = (value, None) if isinstance(value, UOp) else (None, value)
        self._token = self._grad = None
        self._scope = scope
        self._pending = 0

    def _local(self) -> Handle:
        """This tensor as the running code sees it. A trace works on views of the tensors that it did not make."""
        scope = current_mode().scope
        return self if scope is None or self._scope is scope else scope.view(self)

    def _form(self) -> UOp | Buffer:
        """Something with this tensor's shape and dtype."""
        while (form := self._buffer or self._node) is None:
            time.sleep(1e-4)
        return form

    def _graph(self) -> UOp:
        form = self._form()
        if isinstance(form, UOp):
            if form.value is None:
                return form
            self._settle(form, form.value)
            return self._graph()
        node, token = self._node, self._token
        if node is None:
            node = buffer_node(form) if token is None else token.attach(buffer_node(form))
            if self._buffer is form:  # or else another thread has assigned since
                self._node, self._pending = node, form.nbytes >> MEGABYTE_BITS
        return node

    def _untracked(self) -> UOp:
        node = self._graph()
        if node.tracked and (buffer := self._buffer) is not None:
            return buffer_node(buffer)
        return detached(node)

    def _settle(self, node: UOp, buffer: Buffer) -> None:
        """Take `buffer` as the value of `node`, if that is still this tensor's."""
        token = History(node) if self._token is None and node.tracked else self._token
        if self._node is node:
            self._token, self._buffer, self._node = token, buffer, None

    def _rebind(self, node: UOp, pending: int = 0) -> None:
        """Name another value. A leaf stays one, and forgets where the value came from."""
        token = self._token if isinstance(self._token, Leaf) else None
        node = node if token is None else token.attach(detached(node))
        self._node, self._buffer, self._token, self._pending = node, None, token, pending

    def _retoken(self, token: Token | None) -> None:
        """Keep the value, and forget its past."""
        value = self._untracked()
        if self._buffer is None:
            self._node, self._token = value if token is None else token.attach(value), token
        else:
            self._node, self._token = None, token

    def _tracks(self) -> bool:
        form = self._form()
        return form.tracked if isinstance(form, UOp) else self._token is not None

    def _gradient(self) -> Tensor | None:
        if self._grad is UNREAD:
            assert self._scope is not None
            self._grad = self._scope.read_gradient(self)
        return self._grad

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form().shape  # type: ignore[return-value]

    @property
    def dtype(self) -> DType:
        return self._form().dtype


def detached(node: UOp) -> UOp:
    if node.op is Ops.LEAF:
        node = node.src[0]
    return UOp(Ops.DETACH, node.dtype, (node,)) if node.tracked else node


def wrap(value: UOp | Buffer, scope: Scope | None) -> Tensor:
    tensor = object.__new__(Handle.tensor_type)
    tensor._start(value, scope)
    return tensor


def operand_node(tensor: Handle) -> UOp:
    """The node that an operation on `tensor` builds on."""
    local = tensor._local()
    return local._graph() if current_mode().recording else local._untracked()
