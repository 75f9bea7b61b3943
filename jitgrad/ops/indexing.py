"""`x[key]` and `x[key] = value` as NumPy means them. A key holds nodes where the user gave arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jitgrad.ir import UOp, affine, dtypes
from jitgrad.ir.affine import Affine
from jitgrad.ir.payloads import Index, Shape, Span
from jitgrad.ir.shapes import element_count
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_index, as_int, common_shape, describe, require_broadcast
from jitgrad.ops.promotion import Operand, convert

__all__ = ["getitem", "setitem"]

Pick: TypeAlias = "Index | Span | UOp"
"""What a key takes along one axis: one place, evenly spaced places (the step may be negative), or a tensor of them."""


class PlacesNeeded(IndexError):
    """A key cannot be applied without the places where its boolean masks are true."""


def checked_index(name: str, index: UOp, extent: Index, wraps: bool = True) -> UOp:
    """An index tensor as int64 places in range. Negative ones count from the end if it `wraps`."""
    if not index.dtype.is_integer:
        raise IndexError(f"{name}: indices must be integers, not {index.dtype}")
    if 0 in index.shape:
        return index.cast(dtypes.int64)
    if extent == 0 and all(affine.lower(each) > 0 for each in index.shape):
        raise IndexError(f"{name}: every index is out of range for an axis of extent 0")
    places, limit = index.cast(dtypes.int64), nodes.extent_value(extent)
    wraps = wraps and index.vmin < 0
    # One unsigned comparison tests both ends, so that checking takes no longer than reading.
    shifted, room = (places + limit, nodes.extent_value(2 * extent)) if wraps else (places, limit)
    valid = shifted.bitcast(dtypes.uint64) < room.cast(dtypes.uint64)
    if wraps:
        places = (places < 0).where(shifted, places)
    if -affine.lower(extent) * wraps <= index.vmin and index.vmax < affine.lower(extent):
        return places
    return nodes.check(places, valid, f"{name}: an index is out of range for an axis of extent {extent}")


def _from_front(name: str, place: Index, extent: Index) -> Index:
    if affine.lower(place) < 0 <= affine.upper(place):
        raise IndexError(f"{name}: cannot tell whether {place} counts from the start or from the end")
    return place + extent if affine.lower(place) < 0 else place


def _span(name: str, cut: slice, extent: Index) -> Span:
    step = 1 if cut.step is None else as_int(name, "a slice's step", cut.step)
    if step == 0:
        raise ValueError(f"{name}: a slice's step cannot be zero")
    start, stop = (
        None if end is None else _from_front(name, as_index(name, "a slice's limit", end), extent)
        for end in (cut.start, cut.stop)
    )
    # Each end is held only where it would lengthen the slice, so that `1:` and `:-1` get the same run-time extent.
    if step > 0:
        first = 0 if start is None else affine.maximum(start, 0)
        distance = (extent if stop is None else affine.minimum(stop, extent)) - first
    else:
        first = extent - 1 if start is None else affine.minimum(start, extent - 1)
        distance = first - (-1 if stop is None else affine.maximum(stop, -1))
    count = affine.maximum(affine.ceil_div(distance, abs(step)), 0)
    return Span(0, 1, 0) if count == 0 else Span(first, 1 if count == 1 else step, count)


def _sliced(x: UOp, spans: dict[int, Span]) -> UOp:
    backward = {
        axis: Span(span.start + span.step * (span.extent - 1), -span.step, span.extent)
        for axis, span in spans.items()
        if span.step < 0
    }
    return nodes.flip(nodes.shrink(x, spans | backward), backward)


def slice_axis(name: str, x: UOp, axis: int, cut: slice) -> UOp:
    return _sliced(x, {axis: _span(name, cut, x.shape[axis])})


def _pick(name: str, item: Any, axis: int, extent: Index) -> Pick:
    if isinstance(item, slice):
        return _span(name, item, extent)
    if isinstance(item, UOp):
        return checked_index(name, item, extent)
    index = as_index(name, "an index", item)
    place = _from_front(name, index, extent)
    if affine.upper(place) < 0 or affine.upper(extent - place) < 1:
        raise IndexError(f"{name}: {index} is out of range for axis {axis} of extent {extent}")
    if affine.lower(place) >= 0 and affine.lower(extent - place) >= 1:
        return place
    return checked_index(name, nodes.extent_value(index), extent)


def _is_mask(item: Any) -> bool:
    return isinstance(item, UOp) and item.dtype is dtypes.bool


def _items(name: str, key: Any) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    for number, item in enumerate(items):
        if isinstance(item, bool | np.bool_):
            items[number] = UOp.const(dtypes.bool, bool(item))
        elif not (item is None or item is ... or isinstance(item, slice | UOp | Affine | int | np.integer)):
            raise IndexError(f"{name}: a key holds integers, slices, None, ... and tensors, not {describe(item)}")
    return items


def _with_every_axis(name: str, items: list[Any], shape: Shape) -> list[Any]:
    """The items of a key, with whole slices for its `...` or else for the axes after its end."""
    ellipses = [number for number, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError(f"{name}: a key can hold only one ellipsis (...)")
    used = sum(len(item.shape) if _is_mask(item) else item is not None and item is not ... for item in items)
    if used > len(shape):
        raise IndexError(f"{name}: {used} indices are too many for a tensor of shape {shape}")
    place = ellipses[0] if ellipses else len(items)
    return [*items[:place], *[slice(None)] * (len(shape) - used), *items[place + 1 :]]


@dataclass(frozen=True)
class _Selection:
    """The elements that a key names: a pick for each axis of the source, and where its axes start in `shape`."""

    shape: Shape
    picks: list[Pick]
    starts: list[int]

    def indices(self) -> list[UOp]:
        """One index an axis, as GATHER and SCATTER take them."""
        indices = []
        for pick, start in zip(self.picks, self.starts, strict=True):
            if isinstance(pick, Span):
                pick = nodes.progression(pick.start, pick.step, pick.extent)
            index = pick if isinstance(pick, UOp) else nodes.extent_value(pick)
            indices.append(nodes.along(index, self.shape, start))
        return indices


def _select(name: str, source: Shape, items: list[Any]) -> _Selection:
    picks: list[Pick] = []
    shape: list[Index] = []
    starts: list[int] = []
    for item in _with_every_axis(name, items, source):
        if item is None:
            shape.append(1)
            continue
        pick = _pick(name, item, len(picks), source[len(picks)])
        picks.append(pick)
        starts.append(len(shape))
        if isinstance(pick, Span):
            shape.append(pick.extent)
    shapes = [pick.shape for pick in picks if isinstance(pick, UOp)]
    block = common_shape(shapes)
    if block is None:
        raise IndexError(f"{name}: index tensors of shapes {' and '.join(map(str, shapes))} do not broadcast")
    if block:
        # The index tensors' axes stand where those stood if they and the integers are adjacent, and else in front.
        places = [number for number, item in enumerate(items) if isinstance(item, UOp | Affine | int | np.integer)]
        adjacent = places[-1] - places[0] < len(places)
        at = next(s for s, pick in zip(starts, picks, strict=True) if not isinstance(pick, Span)) if adjacent else 0
        shape[at:at] = block
        for axis, pick in enumerate(picks):
            if isinstance(pick, UOp):
                starts[axis] = at + len(block) - len(pick.shape)
            elif starts[axis] >= at:
                starts[axis] += len(block)
    return _Selection(tuple(shape), picks, starts)


def _without_masks(name: str, x: UOp, items: list[Any], places: Sequence[UOp]) -> tuple[UOp, list[Any]]:
    """The axes under each mask, however many, become one, and the mask's true places index that."""
    shape: list[Index] = []
    axis = 0
    for item in _with_every_axis(name, items, x.shape):
        if item is not None:
            extents = x.shape[axis : axis + (len(item.shape) if _is_mask(item) else 1)]
            if _is_mask(item) and any(own not in (0, other) for own, other in zip(item.shape, extents, strict=True)):
                raise IndexError(f"{name}: a mask of shape {item.shape} does not match axes of extents {extents}")
            shape.append(element_count(extents))
            axis += len(extents)
    if not places:
        raise PlacesNeeded(f"{name}: the shape that a boolean mask selects depends on its values")
    remaining = iter(places)
    return nodes.reshape(x, tuple(shape)), [next(remaining) if _is_mask(item) else item for item in items]


def getitem(x: UOp, key: Any, places: Sequence[UOp] = ()) -> UOp:
    """`x[key]`. For each boolean mask in the key, `places` has the places of its true elements in row-major order."""
    items = _items("index", key)
    if any(map(_is_mask, items)):
        x, items = _without_masks("index", x, items, places)
    selection = _select("index", x.shape, items)
    spans: dict[int, Span] = {}
    for axis, pick in enumerate(selection.picks):
        if isinstance(pick, UOp):
            return nodes.gather(x, selection.indices())
        spans[axis] = pick if isinstance(pick, Span) else Span(pick, 1, 1)
    return nodes.reshape(_sliced(x, spans), selection.shape)


def _assigned(value: UOp, shape: Shape) -> UOp:
    surplus = max(len(value.shape) - len(shape), 0)
    if all(extent == 1 for extent in value.shape[:surplus]):
        value = nodes.reshape(value, value.shape[surplus:])
    require_broadcast("assignment", "a value", value.shape, shape)
    return nodes.expand(value, shape)


def _filled(x: UOp, items: list[Any], value: UOp) -> UOp | None:
    """`x` after an assignment through a mask, if its places do not matter: it is alone, and all take the same value."""
    if sum(isinstance(item, UOp) for item in items) > 1:
        return None
    items = _with_every_axis("assignment", items, x.shape)
    place = next(number for number, item in enumerate(items) if _is_mask(item))
    mask = items[place]
    key = (*items[:place], *[slice(None)] * len(mask.shape), *items[place + 1 :])
    region = getitem(x, key)
    start = sum(item is None or isinstance(item, slice) for item in items[:place])
    end = start + len(mask.shape)
    varies = any(extent != 1 for extent in value.shape[: max(len(value.shape) - len(region.shape[end:]), 0)])
    if varies or region.shape[start:end] != mask.shape:
        return None
    filling = nodes.operand(_assigned(value, region.shape[end:]), region.shape)
    return setitem(x, key, nodes.along(mask, region.shape, start).where(filling, region))


def setitem(x: UOp, key: Any, value: Operand, places: Sequence[UOp] = ()) -> UOp:
    """`x` as it is after `x[key] = value`, with `places` as for `getitem`. Of repeated indices, the last wins."""
    items, values = _items("assignment", key), convert("assignment", value, x.dtype)
    if any(map(_is_mask, items)):
        if filled := _filled(x, items, values):
            return filled
        merged, items = _without_masks("assignment", x, items, places)
        return nodes.reshape(setitem(merged, tuple(items), values), x.shape)
    selection = _select("assignment", x.shape, items)
    values = _assigned(values, selection.shape)
    if selection.picks == [Span(0, 1, extent) for extent in x.shape]:
        return nodes.reshape(values, x.shape)
    return x if 0 in selection.shape else nodes.scatter(x, values, selection.indices())
