"""Movement operations as index maps: given the index of a result, the index of its source and where that is valid."""

from __future__ import annotations

from collections.abc import Callable

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, all_of, divide, nonnegative, within
from jitgrad.ir.payloads import Index, Shape
from jitgrad.ir.shapes import with_extent
from jitgrad.schedule.ranges import dense_strides, offset


def _reshape(node: UOp, index: Shape) -> tuple[Shape, UOp]:
    """Axes that the two shapes share keep their indices; each run between them is flattened and cut anew."""
    old, new = node.src[0].shape, node.shape
    result: list[Index] = [0] * len(old)
    old_run: list[int] = []
    new_run: list[int] = []
    old_size: Index = 1
    new_size: Index = 1
    new_axes = [axis for axis in reversed(range(len(new))) if new[axis] != 1]
    old_axes = [axis for axis in reversed(range(len(old))) if old[axis] != 1]
    while old_axes or new_axes:
        if old_axes and (not new_axes or not old_run or (new_run and _smaller(old_size, new_size))):
            old_run.append(old_axes.pop())
            old_size = old_size * old[old_run[-1]]
        else:
            new_run.append(new_axes.pop())
            new_size = new_size * new[new_run[-1]]
        if old_run and (old_size == new_size or not (old_axes or new_axes)):
            flat = offset((index[axis] for axis in new_run), dense_strides(tuple(new[axis] for axis in new_run)))
            for axis in reversed(old_run[1:]):
                flat, result[axis] = divide(flat, old[axis])
            result[old_run[0]] = flat
            old_run, new_run, old_size, new_size = [], [], 1, 1
    return tuple(result), TRUE


def _smaller(a: Index, b: Index) -> bool:
    return a < b if isinstance(a, int) and isinstance(b, int) else divide(b, a)[1] == 0


def _permute(node: UOp, index: Shape) -> tuple[Shape, UOp]:
    return tuple(index[node.arg.index(axis)] for axis in range(len(index))), TRUE


def _expand(node: UOp, index: Shape) -> tuple[Shape, UOp]:
    return tuple(0 if extent == 1 else place for extent, place in zip(node.src[0].shape, index, strict=False)), TRUE


def spanned(node: UOp, index: Shape) -> Shape:
    """Where an index of the shorter side of a SHRINK or PAD falls in the longer."""
    return tuple(span.start + span.step * place for span, place in zip(node.arg, index, strict=True))


def _unstride(place: Index, step: int, extent: Index) -> tuple[Index, UOp]:
    """Which of `extent` places, `step` apart, is at `place`, and whether any is."""
    quotient, remainder = divide(place, step)
    return quotient, all_of((within(place, extent * step), nonnegative(-remainder)))


def _pad(node: UOp, index: Shape) -> tuple[Shape, UOp]:
    found = [
        (place, TRUE) if span.extent == extent else _unstride(place - span.start, span.step, extent)
        for span, place, extent in zip(node.arg, index, node.src[0].shape, strict=True)
    ]
    return tuple(place for place, _ in found), all_of(mask for _, mask in found)


def _flip(node: UOp, index: Shape) -> tuple[Shape, UOp]:
    return tuple(node.shape[axis] - 1 - place if axis in node.arg else place for axis, place in enumerate(index)), TRUE


def _window(node: UOp, index: Shape) -> tuple[Shape, UOp]:
    window = node.arg
    place = window.stride * index[window.axis] + window.dilation * index[window.taps]
    return with_extent(index, window.axis, place), TRUE


def _spread(node: UOp, index: Shape) -> tuple[Shape, UOp]:
    window = node.arg
    start = index[window.axis] - window.dilation * index[window.taps]
    place, mask = _unstride(start, window.stride, node.src[0].shape[window.axis])
    return with_extent(index, window.axis, place), mask


INDEX_MAPS: dict[Ops, Callable[[UOp, Shape], tuple[Shape, UOp]]] = {
    Ops.RESHAPE: _reshape,
    Ops.PERMUTE: _permute,
    Ops.EXPAND: _expand,
    Ops.SHRINK: lambda node, index: (spanned(node, index), TRUE),
    Ops.PAD: _pad,
    Ops.FLIP: _flip,
    Ops.WINDOW: _window,
    Ops.SPREAD: _spread,
}
