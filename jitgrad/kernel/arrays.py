"""`Array`, the memory that a kernel loads from and stores to: its inputs, its outputs and its shared tiles."""

from __future__ import annotations

from typing import Any, Literal

from jitgrad.errors import TracingError
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.affine import TRUE, all_of, within
from jitgrad.kernel.recorder import Recorder, recorder
from jitgrad.kernel.statements import Extents, Prefetch, Store, axes_of, element, extents, read
from jitgrad.kernel.tiles import Tile, Value, as_tile, common_shape, expression, hold, places
from jitgrad.tile.builder import CACHE_LINE, select


def condition(name: str, value: Any) -> Tile:
    if (tile := as_tile(name, value)).dtype is not dtypes.bool:
        raise TypeError(f"{name}: a condition must be of bool, not {tile.dtype}")
    return tile


class Array:
    """An input, an output or a shared tile. `array[key]` loads a tile, and `array[key] = tile` stores one.

    A key holds integers, tiles of integers, `None` and slices of fixed length, such as `row : row + 16`.
    Whatever lies outside the array is masked: it loads as zero, and is not stored.
    """

    def __init__(self, node: UOp, role: Literal["input", "output", "shared"]) -> None:
        self._node, self._role, self._recorder = node, role, recorder("an array")

    @property
    def shape(self) -> Extents:
        """Its extents, as plain integers."""
        return extents(self._node)

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._node.dtype

    def __repr__(self) -> str:
        return f"Array({self.shape}, {self.dtype}, {self._role})"

    def _own_recorder(self, name: str) -> Recorder:
        if recorder(name) is not self._recorder:
            raise TracingError(f"{name}: this array belongs to another call of a kernel")
        return self._recorder

    def load(self, key: Any, mask: Value = True, other: Value = 0) -> Tile:
        """The tile that the key names, with `other` where the mask is false and outside the array."""
        record, (index, shape) = self._own_recorder("load"), places(key, self.shape)
        tile, wanted, filler = Tile(read(self._node, index), shape), condition("load", mask), as_tile("load", other)
        if self._role != "input":  # what it holds may change before the tile is used
            record.note_read(self._node)
            tile = hold(tile)
        fill = expression("load", other, self.dtype)
        inside = TRUE if fill is UOp.const(self.dtype, 0) else all_of(map(within, index, self.shape))
        value = select(all_of((inside, wanted._node)), tile._node, fill)
        return Tile(value, common_shape("load", shape, wanted.shape, filler.shape))

    def store(self, key: Any, value: Value, mask: Value = True) -> None:
        """Write a tile, converted to this dtype, where the mask is true. Of several for one element, any may win."""
        self._write("store", key, value, mask, queued=False)

    def copy(self, key: Any, value: Value) -> None:
        """Start to store to a shared tile, without waiting. The value is there after `wait`.

        A GPU copies a tile that is loaded straight from an input without passing it through registers.
        """
        if self._role != "shared":
            raise TypeError(f"copy: only a shared tile takes asynchronous copies, and this is an {self._role}")
        self._write("copy", key, value, True, queued=True)

    def _write(self, name: str, key: Any, value: Value, mask: Value, queued: bool) -> None:
        record = self._own_recorder(name)
        if self._role == "input":
            raise TypeError(f"{name}: a kernel's inputs are read-only. Store to an Output")
        (index, selected), wanted, region = places(key, self.shape), condition(name, mask), record.region
        place = Tile(read(self._node, index), common_shape(name, selected, wanted.shape, region.mask_shape))
        shape, tile = place.shape, as_tile(name, value, self.dtype)
        aligned = zip(tile.shape[::-1], shape[::-1], strict=False)
        if len(tile.shape) > len(shape) or any(ours not in (1, theirs) for ours, theirs in aligned):
            raise ValueError(f"{name}: a tile of shape {tile.shape} does not fit a place of shape {shape}")
        record.add(Store(place._node, tile._node, all_of((wanted._node, region.mask)), shape, queued))

    def prefetch(self, key: Any) -> None:
        """Start to bring part of an input into the cache. No result depends on it."""
        record, (index, shape) = self._own_recorder("prefetch"), places(key, self.shape)
        if self._role != "input":
            raise TypeError(f"prefetch: only inputs are prefetched, and this is {self}")
        place, line = read(self._node, index), CACHE_LINE // self.dtype.itemsize
        if shape:
            lines = (*shape[:-1], -(-shape[-1] // line))
            *rows, last = axes_of(lines)
            place, shape = element(place, shape, (*rows, last * line)), lines
        record.add(Prefetch(place, shape))

    def __getitem__(self, key: Any) -> Tile:
        return self.load(key)

    def __setitem__(self, key: Any, value: Value) -> None:
        self.store(key, value)
