"""Matrices in a GPU's shared memory, laid out so that the threads of a warp use different banks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitgrad.ir import UOp
from jitgrad.ir.affine import divide, index_of, node_of
from jitgrad.ir.payloads import Index
from jitgrad.tile.builder import Builder, positions

_CHUNK, WIDEST_PANEL = 8, 64
"""The 16-bit elements in 16 bytes, and across all the banks."""
PADDING = 4
"""One vector more in each line keeps vectors aligned, and puts eight lines in eight different sets of banks."""


@dataclass(frozen=True)
class Layout:
    """`lines` of `length` elements: each padded, or else cut into swizzled panels as tensor cores read them."""

    lines: int
    length: int
    swizzled: bool

    @property
    def width(self) -> int:
        """Of a panel."""
        return math.gcd(self.length, WIDEST_PANEL) if self.swizzled else self.length + PADDING

    @property
    def size(self) -> int:
        return self.lines * (self.length if self.swizzled else self.width)

    def unswizzled(self, line: Index, place: Index) -> Index:
        panel, within = divide(place, self.width) if self.swizzled else (0, place)
        return (panel * self.lines + line) * self.width + within

    def index(self, line: Index, place: Index) -> Index:
        if not self.swizzled:
            return self.unswizzled(line, place)
        chunks, (chunk, within) = self.width // _CHUNK, divide(place, _CHUNK)
        (panel, chunk), turn = divide(chunk, chunks), line // (WIDEST_PANEL // self.width) % chunks
        return (panel * self.lines + line) * self.width + index_of(node_of(chunk) ^ node_of(turn)) * _CHUNK + within


@dataclass(frozen=True)
class Sheet:
    """A matrix at `start` in a shared memory. An operand's lines run along the reduction unless it is `turned`."""

    memory: UOp
    layout: Layout
    start: Index = 0
    turned: bool = False

    @staticmethod
    def new(builder: Builder, like: UOp, layout: Layout, slots: int = 1) -> Sheet:
        return Sheet(builder.shared(like.dtype, slots * layout.size), layout)

    def slot(self, number: Index) -> Sheet:
        return replace(self, start=number * self.layout.size)

    def index(self, line: Index, place: Index) -> Index:
        return self.start + self.layout.index(line, place)

    def oriented(self, own: Index, step: Index) -> tuple[Index, Index]:
        """The line and the place of an operand's element, at a step of the reduction."""
        return (step, own) if self.turned else (own, step)


class Spread(NamedTuple):
    """Where a thread's vectors start in a matrix that the block sweeps over."""

    line: Index
    place: Index
    width: int

    @staticmethod
    def over(builder: Builder, lines: int, length: int, width: int, abreast: int | None = None) -> Spread:
        """Up to `abreast` neighbouring threads take neighbouring vectors, which narrow until they go round evenly."""
        threads = builder.threads
        while True:
            along = math.gcd(length // width, abreast or threads)
            if lines % (threads // along) == 0:
                break
            assert width > 1 or abreast, "a matrix has fewer elements than its block has threads"
            width, abreast = (width // 2, abreast) if width > 1 else (1, None)
        line, vector = divide(builder.thread, along)
        line += positions(lines * along // threads, 2) * (threads // along)
        return Spread(line, (vector + positions(length // (width * along), 1) * along) * width, width)

    @property
    def lanes(self) -> Index:
        return positions(self.width, 0)
