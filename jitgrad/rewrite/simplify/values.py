"""What the rules share: tensors that hold one value throughout, and whether a subgraph may be thrown away."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from jitgrad.ir.dtypes import Scalar
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Shape
from jitgrad.ir.uop import UOp

_may_raise: WeakKeyDictionary[UOp, bool] = WeakKeyDictionary()


def may_raise(root: UOp) -> bool:
    """Whether a CHECK or a collective may lie under `root`. No rule may discard such a node, and its error with it."""
    for node in root.toposort(lambda node: node not in _may_raise):
        if node not in _may_raise:
            own = node.op in (Ops.CHECK, Ops.WHILE, Ops.COMPOSITE, Ops.COLLECTIVE)
            _may_raise[node] = own or any(_may_raise[source] for source in node.src)
    return _may_raise[root]


def expanded(value: UOp, shape: Shape) -> UOp:
    return value if value.shape == shape else UOp(Ops.EXPAND, value.dtype, (value,), shape)


def scalar_of(node: UOp) -> UOp | None:
    """The node without axes that `node` is, or repeats."""
    inner = node.src[0] if node.op is Ops.EXPAND else node
    return None if inner.shape else inner


def constant_of(node: UOp) -> Scalar | None:
    scalar = scalar_of(node)
    return scalar.arg if scalar is not None and scalar.op is Ops.CONST else None


def filled(node: UOp, value: Scalar) -> UOp | None:
    """A constant in place of `node`, unless that would lose an index check."""
    return None if may_raise(node) else expanded(UOp.const(node.dtype, value), node.shape)


def chosen(node: UOp, kept: UOp, discarded: UOp) -> UOp | None:
    """One source in place of `node`, unless the other has an index check."""
    return None if may_raise(discarded) else expanded(kept, node.shape)
