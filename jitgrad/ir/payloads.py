"""The frozen records that nodes carry as `arg`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from jitgrad.ir.dtypes import DType, Scalar
from jitgrad.ir.opcodes import Ops

if TYPE_CHECKING:
    from jitgrad.ir.affine import Affine
    from jitgrad.ir.target import Target
    from jitgrad.ir.tiles import TileKernel
    from jitgrad.ir.uop import UOp

Index: TypeAlias = "int | Affine"
Shape: TypeAlias = "tuple[Index, ...]"


@dataclass(frozen=True, slots=True)
class Param:
    """The payload of `Ops.PARAM`: which input of a function it is, counted from 0, and its shape."""

    number: int
    shape: Shape


@dataclass(frozen=True, slots=True)
class Size:
    """A run-time extent between `low` and `high`. Extents of one name are equal."""

    name: str
    low: int = 0
    high: int = 2**40


@dataclass(frozen=True, slots=True)
class Span:
    """Evenly spaced places along an axis, all inside the longer side. `extent` is the result's."""

    start: Index
    step: int
    extent: Index


@dataclass(frozen=True, slots=True)
class Window:
    """Windows slide along `axis`, and the axis `taps` runs through each. `extent` is the result's along `axis`."""

    axis: int
    taps: int
    stride: int
    dilation: int
    extent: Index


@dataclass(frozen=True, slots=True)
class Reduction:
    """`op` is ADD, MUL, MAX, MIN, AND, OR or ARGMAX, and `axes` are sorted and not negative."""

    op: Ops
    axes: tuple[int, ...]


def identity(op: Ops, dtype: DType) -> Scalar:
    """What a reduction of nothing gives."""
    if op in (Ops.MAX, Ops.ARGMAX):
        return dtype.lowest
    return dtype.highest if op is Ops.MIN else dtype.convert({Ops.ADD: 0, Ops.OR: 0, Ops.MUL: 1, Ops.AND: -1}[op])


@dataclass(frozen=True)
class Composite(ABC):
    """An operation that stays one node until it is compiled. Subclasses add their settings as fields."""

    shape: Shape

    @abstractmethod
    def decompose(self, *sources: UOp) -> UOp:
        """The same value from simpler operations, which may be composites too."""


@dataclass(frozen=True, slots=True)
class Function:
    """A closed graph: `params[i]` is the PARAM numbered `i`, and no BUFFER is among the results' sources."""

    params: tuple[UOp, ...]
    results: tuple[UOp, ...]


@dataclass(frozen=True)
class Call(Composite):
    """A composite that calls a function. It is void, is read through RESULT, and decomposes into a SINK."""

    function: Function

    def result_shape(self, number: int) -> Shape:
        return self.function.results[number].shape


@dataclass(frozen=True, slots=True)
class WhileLoop:
    """Both functions take the state and then the captured values. One gives a lone bool, the other the next state."""

    condition: Function
    body: Function


@dataclass(frozen=True)
class TileProgram(ABC):
    """A kernel that a user has written. `results` are PARAMs, which give the dtype and shape of what it writes."""

    name: str
    results: tuple[UOp, ...]
    cleared: frozenset[int]
    """The numbers of the results that must hold zeros when it starts, since it may not write all of them."""
    operations: int
    """About how many it does on floats."""

    @abstractmethod
    def tiles(self, memories: tuple[UOp, ...], target: Target) -> TileKernel:
        """Its code over the buffers of its inputs and then of its results, all row-major."""

    @abstractmethod
    def interpret(self, inputs: list[Any]) -> list[Any]:
        """The arrays of its results, from the interpreter."""


@dataclass(frozen=True, slots=True)
class Transfer:
    """Moves row-major bytes between ranks, into a result of `shape`.

    "exchange" sends each rank an equal share, "gather" sends all to all, and "broadcast" sends those of `root`.
    "agree" takes a count and gives the next, once all ranks have come with the same count, `label` and `tensors`.
    """

    kind: Literal["agree", "exchange", "gather", "broadcast"]
    shape: Shape
    root: int = 0
    label: str = ""
    tensors: tuple[tuple[tuple[str, Shape], ...], ...] = ()
    """The dtype's name and the shape of each, bucket by bucket."""


@dataclass(frozen=True, slots=True)
class Memory:
    """`size` elements: a buffer of the program (or a kernel's argument), a CPU thread's own, or a GPU block's own."""

    number: int
    size: Index
    space: Literal["global", "scratch", "shared"] = "global"


@dataclass(frozen=True, slots=True)
class TensorMap:
    """How a GPU's copy engine sees `memory` from `offset` on, and the `box` that one copy takes. Outside, it reads 0.

    All counts are of elements, with the innermost axis first, whose stride is 1. `swizzle_bytes` is 0, 32, 64 or 128.
    """

    memory: UOp
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int


@dataclass(frozen=True, slots=True)
class Write:
    """How a STORE writes. Points of its first `ordered` ranges may hit one element, so they run in order."""

    accumulate: bool = False
    ordered: int = 0
    atomic: Ops | None = None
    """ADD or MAX, to combine each value with what is there in one step, at any time and in any order."""


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    """A name with identity. A counter has bounds."""

    name: str
    shape: tuple[int, ...] = ()
    bounds: tuple[int, int] | None = None
