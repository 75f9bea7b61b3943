"""The threads of a GPU's block, run in lockstep: a value that differs between them has one more axis, in front."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jitgrad.ir.interpreter.arrays import Sizes, accumulate, compute, concrete, reduce
from jitgrad.ir.interpreter.numbers import Array
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Shape
from jitgrad.ir.tiles import WARP
from jitgrad.ir.uop import UOp

_OVER_AXES = (Ops.RESHAPE, Ops.EXPAND, Ops.PERMUTE, Ops.SHRINK, Ops.REDUCE, Ops.CUMULATIVE)


@dataclass(frozen=True)
class Threads:
    """`count` threads, whose axis lies ahead of the `rank` axes that a kernel's tiles have at most."""

    count: int
    rank: int

    @property
    def numbers(self) -> Array:
        return self.join(np.arange(self.count, dtype=np.int64))

    def differ_in(self, value: Array) -> bool:
        return value.ndim > self.rank

    def split(self, value: Array, shape: Shape) -> Array:
        """Each thread's tile of this shape, along a first axis."""
        extents = concrete(shape, {})
        padded = (self.count, *(1,) * (self.rank - len(extents)), *extents)
        return np.broadcast_to(value, padded).reshape(self.count, *extents)

    def join(self, tiles: Array) -> Array:
        """The value that `split` gives these tiles for."""
        return tiles.reshape(self.count, *(1,) * (self.rank + 1 - tiles.ndim), *tiles.shape[1:])

    def compute(self, node: UOp, operands: list[Array], sizes: Sizes) -> Array:
        """The value of any node that is a pure function of its sources' values in the block."""
        if node.op is Ops.THREAD:
            return self.numbers
        if node.op is Ops.SHUFFLE:
            sources = np.arange(self.count) // WARP * WARP + self.split(operands[1], ()) % WARP
            return self.join(self.split(operands[0], node.shape)[sources])
        if node.op in _OVER_AXES and self.differ_in(operands[0]):
            return self._over_axes(node, operands[0])
        return compute(node, operands, sizes)

    def _over_axes(self, node: UOp, value: Array) -> Array:
        if node.op in (Ops.RESHAPE, Ops.EXPAND):
            return self.join(self.split(value, node.shape))
        tiles = self.split(value, node.src[0].shape)
        if node.op is Ops.PERMUTE:
            return self.join(tiles.transpose(0, *(axis + 1 for axis in node.arg)))
        if node.op is Ops.SHRINK:
            return self.join(tiles[:, node.arg[0].start, None])
        axes = tuple(axis + 1 for axis in node.arg.axes)
        if node.op is Ops.REDUCE:
            return self.join(reduce(node.arg.op, node.dtype, tiles, axes))
        return self.join(accumulate(node.arg.op, node.dtype, tiles, axes[0]))
