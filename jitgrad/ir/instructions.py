"""A GPU's instructions for moving and multiplying matrices: the records that INSTRUCTION nodes carry.

Each says what its node's sources are. All the threads of a block run it, where it stands among the statements.

*Fragments* are a warp's matrix of 8R by 8C elements as a tile of shape (R, C, 2), in which the thread numbered `lane`
holds the element `[8r + lane // 4, 8c + 2 * (lane % 4) + i]` at `[r, c, i]`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from jitgrad.ir.payloads import TensorMap

GROUP = 128
"""The threads of a warpgroup: four warps, which each hold 16 rows of its sums."""
DOT_DEPTH = 16
"""The products that one instruction of a tensor core adds to each sum."""
CHUNK_BYTES = 16
"""The longest asynchronous copy, a row of what `LoadMatrices` reads, and what swizzling keeps together."""


class Queue(Enum):
    """Work that finishes after its instruction, batch by batch in the order of issue."""

    COPIES = "copies"
    DOTS = "dots"
    STORES = "stores"


@dataclass(frozen=True, eq=False)
class Instruction:
    """Records have identity, so that two uses of an instruction are two nodes."""

    shape: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Commit(Instruction):
    """(): closes a batch."""

    queue: Queue


@dataclass(frozen=True, eq=False, kw_only=True)
class Await(Instruction):
    """(): waits until no more than `pending` of this thread's batches are unfinished."""

    queue: Queue
    pending: int


class Landed(Instruction):
    """(sums,): the result of a `GroupDot` that has been awaited."""


class Publish(Instruction):
    """(): lets the copy engine and warpgroups see what this thread wrote to shared memory, after the next barrier."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(Instruction):
    """(shared, place, memory, index, count), in COPIES: for each row, `count` elements and then zeros up to `width`.

    Both ends are aligned to the width. A bool count stands for all or none.
    """

    width: int


class ResetSignal(Instruction):
    """(signals, slot): starts a signal, a word of shared memory, at its phase 0."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CopyBox(Instruction):
    """(shared, place, memory, mask, signals, slot, *corner): one copy for the block, in the signal's present phase.

    If `paired`, it is of two boxes one below the other. Both blocks of a cluster ask for it, and each fetches one.
    """

    map: TensorMap
    paired: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class MeetPair(Instruction):
    """(): a barrier for all blocks of a cluster. Only with `ordering` do they then see what their threads wrote."""

    ordering: bool


class MeetWarp(Instruction):
    """(): a barrier for the threads of each warp."""


@dataclass(frozen=True, eq=False, kw_only=True)
class MeetSome(Instruction):
    """(): the barrier of this `number`, for the `count` threads from `first` on. They are whole warps."""

    number: int
    first: int
    count: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Fence(Instruction):
    """(): orders this thread's accesses, as the "block", the "cluster" or the "device" sees them. A CPU has it too."""

    scope: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Stagger(Instruction):
    """(): half of a barrier. The first warpgroup waits at the late half, until the others have come to the `early` one.

    So it may then write over what any thread read before the early half, and it runs ahead of them by what is between.
    """

    early: bool


class Arrive(Instruction):
    """(signals, slot, mask): lets the signal's phase end once its boxes have been copied."""


class AwaitSignal(Instruction):
    """(signals, slot, parity): waits while the number of the signal's phase has this parity."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StoreBox(Instruction):
    """(shared, place, memory, *corner), in STORES: one copy for the block, of the part that lies in the map."""

    map: TensorMap


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadMatrices(Instruction):
    """(shared, index of shape (R / 2, C / 2, 1)): fragments of 16-bit elements, a square of four matrices at a time.

    Each eight threads name the rows of one 8 by 8 matrix. The second matrix is `below` the first, or else beside it.
    """

    transposed: bool
    below: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpDot(Instruction):
    """(sums, left, right), all fragments: `sums + left[:, start : start + 16] @ right.T`, in float32."""

    start: int


@dataclass(frozen=True)
class Described:
    """How a warpgroup finds an operand in shared memory: as swizzled panels `width` elements wide, `apart` apart.

    Lines run along the reduction, unless the operand is `turned`.
    """

    width: int
    apart: int
    turned: bool

    def offset(self, own: Any, step: Any) -> Any:
        """Where an element lies before swizzling, or an array of them."""
        line, place = (step, own) if self.turned else (own, step)
        return place // self.width * self.apart + line * self.width + place % self.width


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupDot(Instruction):
    """(sums, shared, start, shared, start), a batch in DOTS: `sums + left @ right.T` for a warpgroup, in float32.

    Without `left`, the left operand is one source, of fragments. With `fresh`, the sums are taken to be zero.
    """

    depth: int
    left: Described | None
    right: Described
    fresh: bool
