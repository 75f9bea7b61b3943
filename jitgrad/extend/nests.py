"""What a user's schedule is written on: a kernel's axes and inputs by name, and the edits made to them so far."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

from jitgrad.errors import ScheduleError
from jitgrad.ir import Ops, UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.loops import Dots, Place
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import extent_of
from jitgrad.schedule.reshaping import fuse_ranges, rigid_ranges


@dataclass
class Edits:
    """Sizes are in elements. What is said of one axis or input replaces what was said of it before."""

    tiles: dict[UOp, int] = field(default_factory=dict)
    parallel: set[UOp] = field(default_factory=set)
    threads: dict[UOp, int] = field(default_factory=dict)
    lanes: dict[UOp, int] = field(default_factory=dict)
    unrolled: dict[UOp, int] = field(default_factory=dict)
    orders: list[tuple[UOp, ...]] = field(default_factory=list)
    reads: dict[UOp, tuple[Place, UOp | None]] = field(default_factory=dict)
    sums: list[UOp | None] = field(default_factory=list)
    """The axis of `cache_write`, if that has been called."""
    slots: int | None = None
    units: Dots | None = None


class LoopNest:
    """One kernel's loops, at first plain and on one thread. Edits chain, and may come in any order after `fuse`.

    `axes` names the result's axes (`i0`, `i1`, ...), and `reduced` those that it is reduced over (`k0`, ...), outermost
    first. An axis of extent 1 is left out, and neighbours that memory cannot tell apart are one.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target, self.edits = kernel, target, Edits()
        found = Axes(kernel)
        self.ranges = {f"i{number}": axis for number, axis in enumerate(found.stored)}
        self.ranges |= {f"k{number}": axis for number, axis in enumerate(found.reduced)}

    def __repr__(self) -> str:
        extents = ", ".join(f"{name}={extent}" for name, extent in self.extents.items())
        return f"LoopNest({extents}; inputs {', '.join(self.inputs)})"

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the result's axes."""
        return tuple(name for name in self.ranges if name.startswith("i"))

    @property
    def reduced(self) -> tuple[str, ...]:
        """The names of the axes that only reductions run through."""
        return tuple(name for name in self.ranges if name.startswith("k"))

    @property
    def extents(self) -> dict[str, int | None]:
        """The length of each axis, or None where it is known only at run time."""
        return {name: n if isinstance(n := extent_of(axis), int) else None for name, axis in self.ranges.items()}

    @property
    def is_contraction(self) -> bool:
        """Whether the kernel is one sum of products, as a matmul or a convolution is."""
        return Axes(self.kernel).contraction is not None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of a contraction's two operands, or else of the kernel's loads: `x0`, `x1`, ..."""
        return tuple(self._values())

    def tile(self, axis: str, size: int) -> Self:
        """Cut an axis into blocks of `size` elements. The loops over blocks run outside all others."""
        self.edits.tiles[self._axis("tile", axis)] = _count("tile", size)
        return self

    def fuse(self, outer: str, inner: str) -> str:
        """Make one axis of two, and give its name."""
        pair = [self._axis("fuse", name) for name in (outer, inner)]
        binders = [node.bound_ranges for node in self.kernel.nodes]
        if self.edits != Edits():
            raise ScheduleError("fuse: it changes the axes, so it must come before the other edits")
        if outer == inner or any((pair[0] in bound) != (pair[1] in bound) for bound in binders):
            raise ScheduleError(f"fuse: {outer} and {inner} must be two axes of the same results or reductions")
        if not rigid_ranges(self.kernel.nodes).isdisjoint(pair):
            raise ScheduleError(f"fuse: the steps of {outer} or {inner} must keep their order, or decide an extent")
        body, fused = fuse_ranges(self.kernel.body, pair)
        self.kernel, name = replace(self.kernel, body=body), f"{outer}*{inner}"
        renamed = {outer: (name, fused)}
        self.ranges = dict(renamed.get(old, (old, axis)) for old, axis in self.ranges.items() if old != inner)
        return name

    def reorder(self, *axes: str) -> Self:
        """Nest these axes in this order, outermost first, in the places that they have."""
        self.edits.orders.append(tuple(self._axis("reorder", axis) for axis in axes))
        return self

    def parallel(self, axis: str, threads: int | None = None) -> Self:
        """Share an axis's blocks among the cores. On a GPU, `threads` of a block also share each of those."""
        found = self._axis("parallel", axis)
        if threads is not None:
            self.edits.threads[found] = _count("parallel", threads)
        if threads is None or found in Axes(self.kernel).rows:
            self.edits.parallel.add(found)
        return self

    def vectorize(self, axis: str, lanes: int | None = None) -> Self:
        """Run `lanes` steps of an axis as one vector: by default as many as the target's hold."""
        values = (node for node in self.kernel.nodes if node.op in (Ops.MEMORY, Ops.FOLD))
        usual = self.target.vector_bytes // max(node.dtype.itemsize for node in values)
        self.edits.lanes[self._axis("vectorize", axis)] = usual if lanes is None else _count("vectorize", lanes)
        return self

    def unroll(self, axis: str, count: int) -> Self:
        """Hold `count` steps of an axis in registers together, or that many vectors if it is vectorised."""
        self.edits.unrolled[self._axis("unroll", axis)] = _count("unroll", count)
        return self

    def cache_read(self, value: str, at: str = "block", along: str | None = None) -> Self:
        """Copy an input to where it is quick to read: for each "block" or "row", or once for the "program".

        The copy lies `along` an axis, by default the vector's.
        """
        if not isinstance(value, str) or value not in (values := self._values()):
            raise ScheduleError(f"cache_read: there is no input {value!r}; the inputs are {', '.join(self.inputs)}")
        axis = None if along is None else self._axis("cache_read", along)
        self.edits.reads[values[value]] = _member("cache_read", Place, at), axis
        return self

    def cache_write(self, along: str | None = None) -> Self:
        """Keep a block of a contraction's sums in scratch, and write them out `along` an axis once they are whole."""
        self.edits.sums = [None if along is None else self._axis("cache_write", along)]
        return self

    def pipeline(self, slots: int = 2, units: str | None = None) -> Self:
        """Fetch ahead: on a CPU the next panel or row, and on a GPU into `slots` buffers of shared memory.

        There `units` says who multiplies: each "thread", or on tensor cores each "warp" or "group" of four warps.
        """
        self.edits.slots = _count("pipeline", slots)
        self.edits.units = None if units is None else _member("pipeline", Dots, units)
        return self

    def _axis(self, edit: str, name: str) -> UOp:
        if not isinstance(name, str) or name not in self.ranges:
            raise ScheduleError(f"{edit}: there is no axis {name!r} in {self}")
        return self.ranges[name]

    def _values(self) -> dict[str, UOp]:
        found = Axes(self.kernel).contraction
        return {f"x{number}": value for number, value in enumerate(found.operands if found else self.kernel.loads)}


def _count(edit: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ScheduleError(f"{edit}: expected a whole number from 1 up, not {value!r}")
    return int(value)


def _member(edit: str, kind: Any, word: str) -> Any:
    if word not in (words := [member.value for member in kind]):
        raise ScheduleError(f"{edit}: expected {' or '.join(map(repr, words))}, not {word!r}")
    return kind(word)
