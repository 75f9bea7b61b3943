"""Terms, the values that tensors name: each is a buffer, or one operation that waits to be run on other terms.

A term is far cheaper to make than the nodes that it stands for, which are built only to compile or differentiate.
"""

from __future__ import annotations

import ctypes
from enum import Enum, auto
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary, ref

from jitgrad.cpu.memory import Buffer
from jitgrad.ir import DType
from jitgrad.runtime.storage import Storage
from jitgrad.tensor.lazy.templates import IDENTITY, MARK, STAND_IN, Origins, Scalar, Template

if TYPE_CHECKING:
    from jitgrad.tensor.lazy.handle import Handle

MEGABYTE_BITS = 20
_FEW_BYTES = 1 << 14  # copying these twice is quicker than making an array over a buffer


class Role(Enum):
    __hash__ = object.__hash__

    PLAIN = auto()
    LEAF = auto()
    """Made with `requires_grad=True`."""
    DERIVED = auto()
    """Gradients flow through it, so it keeps its operands even once it has a buffer."""


class Kind:
    """All that an operation needs to know of an operand. Kinds compare by identity: get them from `kind_of`.

    `device` is None for host data that is no tensor yet, such as an array among an operation's arguments. That lies in
    the CPU's memory, and goes wherever the tensors that it meets are.
    """

    __slots__ = ("__weakref__", "derived", "device", "dtype", "role", "shape", "tracked")

    def __init__(self, dtype: DType, shape: tuple[int, ...], role: Role, device: str | None) -> None:
        self.dtype, self.shape, self.role, self.device = dtype, shape, role, device
        self.tracked, self.derived = role is not Role.PLAIN, role is Role.DERIVED


_kinds: WeakValueDictionary[tuple[object, ...], Kind] = WeakValueDictionary()


@lru_cache(maxsize=1024)
def kind_of(dtype: DType, shape: tuple[int, ...], device: str | None, role: Role = Role.PLAIN) -> Kind:
    return _kinds.setdefault((dtype, shape, role, device), Kind(dtype, shape, role, device))


class Step:
    """What a term does to its operands."""

    __slots__ = ("origin", "scalars", "template")

    def __init__(self, template: Template, scalars: tuple[Scalar, ...] = (), origin: Origins = None) -> None:
        self.template, self.scalars, self.origin = template, scalars, origin


class Leaf(Step):
    """Marks the values of a tensor to whose `.grad` `backward` adds."""

    __slots__ = ("owner",)

    def __init__(self, owner: Handle) -> None:
        super().__init__(MARK)
        self.owner = ref(owner)  # weak, since the owner holds the term


SAME = Step(IDENTITY)
"""Also the step of a plain term that has its buffer."""
UNKNOWN = Step(STAND_IN)


class Term:
    """With neither buffer nor the operands that its step needs, it is being written in place: see `writing`.

    The code that makes a term sets every slot, since calling an `__init__` would take as long again.
    """

    __slots__ = ("buffer", "kind", "operands", "step", "weight")

    kind: Kind
    step: Step
    operands: tuple[Term, ...]
    buffer: Storage | None
    weight: int
    """An upper estimate of what the term keeps waiting, in operations and megabytes."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape


def new_term(kind: Kind, step: Step, operands: tuple[Term, ...], buffer: Storage | None, weight: int) -> Term:
    term = Term()
    term.kind, term.step, term.operands = kind, step, operands
    term.buffer, term.weight = buffer, weight
    return term


def stored(buffer: Storage, placed: bool = True) -> Term:
    kind = kind_of(buffer.dtype, buffer.shape, buffer.device if placed else None)
    return new_term(kind, SAME, (), buffer, buffer.nbytes >> MEGABYTE_BITS)


def copied(data: Any, dtype: DType, shape: tuple[int, ...], placed: bool = False) -> Term:
    """A term of a copy of the memory of a C-contiguous array, or of a scalar of `ctypes`, which holds such values."""
    buffer = Buffer(dtype, shape)
    if buffer.nbytes <= _FEW_BYTES:
        ctypes.memmove(buffer.address, bytes(memoryview(data)), buffer.nbytes)
    else:
        buffer.view()[...] = data
    return stored(buffer, placed)


def stand_in(dtype: DType, shape: tuple[int, ...], device: str | None = None) -> Term:
    return new_term(kind_of(dtype, shape, device), UNKNOWN, (), None, 0)


def marked(term: Term, step: Step, role: Role) -> Term:
    """The same value in another role."""
    kind, buffer = kind_of(term.kind.dtype, term.kind.shape, term.kind.device, role), term.buffer
    if buffer is not None and not kind.derived:
        return new_term(kind, step, (), buffer, term.weight)
    return new_term(kind, step, (term,), None, term.weight + 1)


def detached(term: Term) -> Term:
    return marked(term, SAME, Role.PLAIN) if term.kind.tracked else term


def unmarked(term: Term) -> Term:
    while term.step.template in (IDENTITY, MARK) and term.operands:
        term = term.operands[0]
    return term
