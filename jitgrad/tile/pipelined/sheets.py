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
"""One vector more keeps vectors aligned, and moves what follows to the next set of banks."""


@dataclass(frozen=True)
class Layout:
    """`lines` of `length` elements, with padding after each `together` of them, which are what one thread reads.

    Without `together` they are cut into swizzled panels, as tensor cores read them.
    """

    lines: int
    length: int
    together: int = 0

    @property
    def swizzled(self) -> bool:
        return not self.together

    @property
    def width(self) -> int:
        """Of a panel."""
        return math.gcd(self.length, WIDEST_PANEL)

    @property
    def size(self) -> int:
        return self.lines * self.length + (0 if self.swizzled else self.lines // self.together * PADDING)

    def unswizzled(self, line: Index, place: Index) -> Index:
        panel, within = divide(place, self.width)
        return (panel * self.lines + line) * self.width + within

    def index(self, line: Index, place: Index) -> Index:
        if not self.swizzled:
            return line * self.length + line // self.together * PADDING + place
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
    def over(builder: Builder, layout: Layout, width: int) -> Spread:
        """Neighbouring threads take neighbouring vectors, which narrow until they go round evenly."""
        threads, lines, length = builder.threads, layout.lines, layout.length
        width = math.gcd(width, lines * length // threads)
        along = math.gcd(length // width, threads)
        assert lines * along % threads == 0, "a block's threads do not share this matrix evenly"
        line, vector = divide(builder.thread, along)
        line += positions(lines * along // threads, 2) * (threads // along)
        return Spread(line, (vector + positions(length // (width * along), 1) * along) * width, width)

    @property
    def lanes(self) -> Index:
        return positions(self.width, 0)
