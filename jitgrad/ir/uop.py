"""The node: an immutable operation on other nodes, interned so that equal means identical."""

from __future__ import annotations

import itertools
import struct
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import ref

from jitgrad.ir import dtypes
from jitgrad.ir.bounds import Bounds, bounds_of
from jitgrad.ir.dtypes import DType, Scalar
from jitgrad.ir.opcodes import COMPARISONS, Ops
from jitgrad.ir.operators import Operators
from jitgrad.ir.payloads import Shape
from jitgrad.ir.shapes import BROADCASTING, SHAPE_RULES


class Origin(NamedTuple):
    """The line of the user's program that made a node."""

    file: str
    line: int


class LabelledOrigin(Origin):
    """That of a node of a model's file, which has no lines to read. `line` is the node's number."""

    label: str

    def __new__(cls, file: str, line: int, label: str = "") -> LabelledOrigin:
        origin = super().__new__(cls, file, line)
        origin.label = label
        return origin


class GradientOrigin(Origin):
    """That of a node which computes part of the line's gradient. It equals the line's own."""

    __slots__ = ()


class _Entry(ref["UOp"]):
    """A node's place in its table."""

    __slots__ = ("key", "table")

    key: tuple[Any, ...]
    table: dict[tuple[Any, ...], _Entry]


_interned: dict[Ops, dict[DType, dict[tuple[Any, ...], _Entry]]] = {op: {} for op in Ops}
"""Most nodes have no payload, so their own tuple of sources is their key. The garbage collector's time, which is much
of the time to build a large graph, goes by the number of objects."""
_allocate = object.__new__
_serials = itertools.count()
# Looking a member up on an Enum takes Python 3.11 five times as long as reading a global.
_CONST, _LEAF, _DETACH, _WHERE = Ops.CONST, Ops.LEAF, Ops.DETACH, Ops.WHERE
_SINK, _RANGE, _FOLD, _STORE = Ops.SINK, Ops.RANGE, Ops.FOLD, Ops.STORE
_bits = struct.Struct("d").pack
_KEEP: Any = object()
_NO_RANGES: frozenset[UOp] = frozenset()


def _forget(entry: _Entry, remove: Any = _remove_dead_weakref) -> None:
    """Drop an entry only if it is dead, atomically, as WeakValueDictionary does: another thread may have renewed it.

    `remove` is bound here because nodes also die while the module is torn down.
    """
    remove(entry.table, entry.key)


class UOp(Operators):
    """`op`, `dtype`, `src` and `arg` are the node. The other attributes follow from them or stand beside them."""

    __slots__ = (
        *("op", "dtype", "src", "arg", "shape", "serial", "tracked", "ranges", "origin"),
        *("_bounds", "_index", "_below", "__weakref__"),
    )

    op: Ops
    dtype: DType
    src: tuple[UOp, ...]
    arg: Any
    shape: Shape
    serial: int
    """Grows with each new node, so sources come first."""
    tracked: bool
    """Whether a gradient can flow from here to a LEAF."""
    ranges: frozenset[UOp]
    """The RANGE nodes that the value varies with."""
    origin: Origin | None
    _bounds: Bounds | None
    _index: Any
    _below: tuple[UOp, ...] | None

    def __new__(cls, op: Ops, dtype: DType, src: Iterable[UOp] = (), arg: Any = None) -> UOp:
        key: tuple[Any, ...]
        key = src = tuple(src)
        if op is _CONST:
            arg = dtype.convert(arg)
            key = (src, _bits(arg) if dtype.is_float else arg)  # Python holds 0.0 == -0.0 and nan != nan
        elif arg is not None:
            key = (src, arg)
        try:
            table = _interned[op][dtype]
        except KeyError:
            table = _interned[op].setdefault(dtype, {})
        known = table.get(key)
        if known is not None and (node := known()) is not None:
            return node
        node = _allocate(_draft)
        node.op = op
        node.dtype = dtype
        node.src = src
        node.arg = arg
        node.serial = next(_serials)
        node.origin = node._bounds = node._index = node._below = None
        node.tracked = op is _LEAF
        shape: Shape = ()
        alike = op in BROADCASTING  # and its sources have one shape or none, which saves a call
        ranges = frozenset((node,)) if op is _RANGE else _NO_RANGES
        for source in src:
            if more := source.ranges:
                ranges = more if ranges <= more else ranges if more <= ranges else ranges | more
            if source.tracked:
                node.tracked = op is not _DETACH and dtype.kind in ("float", "void")
            if (other := source.shape) and other is not shape:
                alike = alike and (not shape or other == shape)
                shape = other
        node.shape = shape if alike else SHAPE_RULES[op](src, arg)
        node.ranges = ranges.difference(node.bound_ranges) if op is _FOLD or op is _STORE else ranges
        node.__class__ = UOp
        entry = _Entry(node, _forget)
        entry.table, entry.key = table, key
        # `setdefault` is atomic, so two threads that build one node agree on it.
        while (winner := table.setdefault(key, entry)()) is None:
            _forget(entry)
        return winner

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("op", "dtype", "src", "arg", "shape"):
            raise AttributeError(f"a UOp is immutable: use replace({name}=...)")
        object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return UOp, (self.op, self.dtype, self.src, self.arg)

    def __repr__(self) -> str:
        order = self.toposort()
        readers = dict.fromkeys(order, 0)
        for source in itertools.chain.from_iterable(node.src for node in order):
            readers[source] += 1
        names: dict[UOp, str] = {}
        parts: list[str] = []
        pending: list[UOp | str] = [self]
        while pending:
            item = pending.pop()
            if isinstance(item, str) or item in names:
                parts.append(item if isinstance(item, str) else names[item])
                continue
            close = ")" if item.arg is None else f", arg={item.arg!r})"
            if readers[item] > 1:
                names[item] = f"x{len(names)}"
                parts.append(f"({names[item]} := ")
                close += ")"
            parts.append(f"UOp({item.op!r}, {item.dtype!r}" + (", (" if item.src else ""))
            pending.append((",)" if len(item.src) == 1 else ")" if item.src else "") + close)
            for place, source in reversed(list(enumerate(item.src))):
                pending += (source, ", ") if place else (source,)
        return "".join(parts)

    @staticmethod
    def const(dtype: DType, value: Scalar) -> UOp:
        """A constant without axes. The value is rounded or wrapped to the dtype."""
        return UOp(_CONST, dtype, (), value)

    def apply(self, op: Ops, *operands: UOp | Scalar) -> UOp:
        dtype = self.dtype
        if op is _WHERE:
            sides = [side.dtype for side in operands[1:] if isinstance(side, UOp)]
            dtype = sides[0] if sides else python_dtype(*operands[1:])
        src = [each if isinstance(each, UOp) else UOp(_CONST, dtype, (), each) for each in operands]
        return UOp(op, dtypes.bool if op in COMPARISONS else dtype, src)

    def cast(self, dtype: DType) -> UOp:
        """The value converted to a dtype, or this node if it has that one."""
        return self if dtype is self.dtype else UOp(Ops.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> UOp:
        """The same bits read as another dtype of the same size."""
        return self if dtype is self.dtype else UOp(Ops.BITCAST, dtype, (self,))

    def replace(
        self, op: Ops | None = None, dtype: DType | None = None, src: Iterable[UOp] | None = None, arg: Any = _KEEP
    ) -> UOp:
        """This node with some fields changed. It keeps the source line."""
        sources = self.src if src is None else tuple(src)
        if sources == self.src and op is None and dtype is None and arg is _KEEP:
            return self
        return UOp(op or self.op, dtype or self.dtype, sources, self.arg if arg is _KEEP else arg).made_for(self)

    def made_for(self, original: UOp) -> UOp:
        """This node, which takes the source line of the one it stands for unless it has its own."""
        if original.origin is not None and self.origin is None:
            _set_origin(self, original.origin)
        return self

    def toposort(self, enter: Callable[[UOp], bool] | None = None) -> list[UOp]:
        """Every node under this one, sources first. A node that `enter` refuses is listed without its sources."""
        if enter is not None or self.op is not _SINK:
            return toposort((self,), enter)
        if self._below is None:  # every pass asks this of the same kernels
            self._below = tuple(toposort(self.src))
        return [*self._below, self]

    def substitute(self, replacements: Mapping[UOp, UOp]) -> UOp:
        """This graph with some nodes replaced. The replacements are not searched again."""
        rebuilt: dict[UOp, UOp] = {}
        for node in self.toposort(lambda node: node not in replacements):
            rebuilt[node] = replacements.get(node) or node.replace(src=[rebuilt[source] for source in node.src])
        return rebuilt[self]

    @property
    def bounds(self) -> Bounds:
        """The least and greatest value of any element, wrap-around included."""
        if self._bounds is None:
            for node in toposort((self,), lambda node: node._bounds is None and not node.dtype.is_float):
                if node._bounds is None:
                    _set_bounds(node, bounds_of(node))
        assert self._bounds is not None
        return self._bounds

    @property
    def vmin(self) -> Any:
        """No element is less than this."""
        return self.bounds[0]

    @property
    def vmax(self) -> Any:
        """No element is greater than this."""
        return self.bounds[1]

    @property
    def bound_ranges(self) -> tuple[UOp, ...]:
        """The ranges that a FOLD or STORE runs through."""
        return self.src[1:] if self.op is _FOLD else self.src[4:] if self.op is _STORE else ()

    @property
    def memory(self) -> UOp:
        """The MEMORY that a LOAD or STORE goes to, whichever version of it that is."""
        node = self.src[0]
        while node.src:
            node = node.src[0]
        return node

    @property
    def mask(self) -> UOp:
        """Where a LOAD or STORE takes place."""
        return self.src[3 if self.op is _STORE else 2]


class _Draft(UOp):
    """A node under construction, whose fields can still be set, and at the speed of plain slots."""

    __slots__ = ()
    __setattr__ = object.__setattr__  # type: ignore[assignment]
    __delattr__ = object.__delattr__


_draft: type[UOp] = _Draft
# These go past `__setattr__`, which takes as long as finding a node.
_set_origin, _set_bounds = (vars(UOp)[name].__set__ for name in ("origin", "_bounds"))


def python_dtype(*values: Any) -> DType:
    """The dtype that Python scalars make when no tensor decides it."""
    if any(isinstance(value, float) for value in values):
        return dtypes.float32
    return dtypes.bool if all(isinstance(value, bool) for value in values) else dtypes.int64


def sink(nodes: Iterable[UOp]) -> UOp:
    return UOp(Ops.SINK, dtypes.void, nodes)


def toposort(roots: Iterable[UOp], enter: Callable[[UOp], bool] | None = None) -> list[UOp]:
    """Every node under the roots, once, with sources first and from left to right."""
    order: list[UOp] = []
    seen: set[UOp] = set()
    path: list[UOp] = []
    unvisited = [iter(roots)]
    while unvisited:
        for node in unvisited[-1]:
            if node in seen:
                continue
            seen.add(node)
            if node.src and (enter is None or enter(node)):
                path.append(node)
                unvisited.append(iter(node.src))
                break
            order.append(node)
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order
