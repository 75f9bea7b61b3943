"""Operators that make tensors, read shapes, and rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from jitgrad import ops
from jitgrad.cpu.memory import Buffer
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.payloads import Index, Span
from jitgrad.ir.shapes import element_count
from jitgrad.onnx.extents import at_most, common_shape, fitted, maximum, minimum, same
from jitgrad.onnx.operators.common import axis_of, joined, scalar
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Setting, Step
from jitgrad.ops import nodes
from jitgrad.ops.arguments import as_axes, as_shape, require_rank


def _constant(
    step: Step,
    value: Buffer | None = None,
    sparse_value: Buffer | None = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> UOp:
    if buffer := value or sparse_value:
        return step.translation.constant(buffer)
    if value_int is not None or value_ints is not None:
        return step.literal(value_ints if value_int is None else value_int)
    return step.literal(value_floats if value_float is None else value_float, dtypes.float32)


def _shape_from(step: Step, shape: Setting) -> tuple[Index, ...]:
    extents = step.indices(shape)
    if not all(at_most(0, extent) for extent in extents):
        raise ValueError(f"the shape {extents} has a negative extent")
    return as_shape("shape", extents)


def _constant_of_shape(step: Step, shape: UOp, value: Buffer | None = None) -> UOp:
    fill = UOp.const(dtypes.float32, 0) if value is None else scalar(step.translation.constant(value))
    return nodes.expand(fill, _shape_from(step, shape))


def _range(step: Step, start: UOp, limit: UOp, delta: UOp, stash_type: int = 1) -> UOp:
    first, last, stride = (nodes.widen(scalar(each)) for each in (start, limit, delta))
    if first.dtype.is_float:
        count = ops.ceil((last - first) / stride).cast(dtypes.int64)
    else:
        first, last, stride = (each.cast(dtypes.int64) for each in (first, last, stride))
        count = ((stride < 0).where(first - last, last - first) + abs(stride) - 1) // abs(stride)
    places = nodes.iota(step.length(count.maximum(0))).cast(first.dtype)
    return (places * stride + first).cast(start.dtype)


def _reshape(step: Step, x: UOp, shape: Setting, allowzero: int = 0) -> UOp:
    asked, total = step.indices(shape), element_count(x.shape)
    wanted = [x.shape[axis] if not allowzero and same(n, 0) else n for axis, n in enumerate(asked)]
    if -1 in wanted and not same(others := element_count(tuple(n for n in wanted if n != -1)), 0):
        wanted[wanted.index(-1)] = total // others
    if not all(at_most(0, extent) for extent in wanted) or not same(count := element_count(tuple(wanted)), total):
        raise ValueError(f"the elements of shape {x.shape} do not fill shape {asked}")
    return ops.reshape(x if count == total else nodes.narrow(nodes.flatten(x), 0, 0, count), wanted)


def _flatten(step: Step, x: UOp, axis: int = 1) -> UOp:
    cut = axis if axis == len(x.shape) else axis_of(x, axis)
    return nodes.reshape(x, (element_count(x.shape[:cut]), element_count(x.shape[cut:])))


def _squeeze(step: Step, x: UOp, axes: Setting = ()) -> UOp:
    named = as_axes("axes", step.integers(axes), len(x.shape))
    units = named or [axis for axis, extent in enumerate(x.shape) if same(extent, 1)]
    return ops.squeeze(fitted(x, tuple(1 if axis in units else n for axis, n in enumerate(x.shape))), units)


def _expand(step: Step, x: UOp, shape: UOp) -> UOp:
    target = common_shape(_shape_from(step, shape), x.shape)
    return nodes.expand(fitted(x, target), target)


def _span(extent: Index, start: Index, stop: Index, stride: int) -> Span:
    """The places of a slice, from the lowest on."""
    start, stop = (end if at_most(0, end) else end + extent for end in (start, stop))
    if stride > 0:
        first = maximum(start, 0)
        distance = minimum(stop, extent) - first
    else:
        first = minimum(maximum(start, 0), extent - 1)
        distance = first - maximum(stop, -1)
    if not at_most(0, distance) or (count := (distance + abs(stride) - 1) // abs(stride)) == 0:
        return Span(0, 1, 0)
    return Span(first + min(stride, 0) * (count - 1), 1 if count == 1 else abs(stride), count)


def _slice(
    step: Step, x: UOp, starts: Setting, ends: Setting, axes: Setting | None = None, steps: Setting | None = None
) -> UOp:
    firsts, lasts = step.indices(starts), step.indices(ends)
    along = as_axes("axes", range(len(firsts)) if axes is None else step.integers(axes), len(x.shape))
    strides = (1,) * len(firsts) if steps is None else step.integers(steps)
    if len({len(firsts), len(lasts), len(along), len(strides)}) > 1 or 0 in strides:
        raise ValueError(f"starts {firsts}, ends {lasts}, axes {along} and steps {strides} make no slice")
    spans = {axis: _span(x.shape[axis], *rest) for axis, *rest in zip(along, firsts, lasts, strides, strict=True)}
    return nodes.flip(nodes.shrink(x, spans), (axis for axis, by in zip(along, strides, strict=True) if by < 0))


def pieces(x: UOp, axis: int, sizes: Sequence[Index]) -> list[UOp]:
    if not same(sum(sizes), x.shape[axis]) or not all(at_most(0, size) for size in sizes):
        raise ValueError(f"pieces of {tuple(sizes)} do not make up an axis of extent {x.shape[axis]}")
    return [nodes.narrow(x, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _split(step: Step, x: UOp, split: Setting = (), axis: int = 0, num_outputs: int = 0) -> tuple[UOp, ...]:
    along, count = axis_of(x, axis), num_outputs or step.outputs
    size = (x.shape[along] + count - 1) // count
    ends = [minimum(size * part, x.shape[along]) for part in range(count)] + [x.shape[along]]
    return tuple(pieces(x, along, step.indices(split) or [ends[part + 1] - ends[part] for part in range(count)]))


def _pad(
    step: Step,
    x: UOp,
    pads: Setting,
    value: UOp | float | None = None,
    axes: Setting | None = None,
    mode: str = "constant",
) -> UOp:
    along = as_axes("axes", None if axes is None else step.integers(axes), len(x.shape))
    given = step.indices(pads)
    if len(given) != 2 * len(along):
        raise ValueError(f"pads {given} are not two for each of {len(along)} axes")
    borders: list[Any] = [(0, 0)] * len(x.shape)
    cuts = borders.copy()
    for axis, before, after in zip(along, given, given[len(along) :], strict=False):
        borders[axis], cuts[axis] = ([maximum(sign * n, 0) for n in (before, after)] for sign in (1, -1))

    def cropped(x: UOp) -> UOp:
        for axis, (before, after) in enumerate(cuts):
            x = pieces(x, axis, (before, x.shape[axis] - before - after, after))[1]
        return x

    if mode != "constant":
        return ops.pad(cropped(x), borders, mode)
    if isinstance(value, UOp):
        value = None if 0 in value.shape else scalar(value)
    return cropped(ops.pad(x, borders, mode, 0 if value is None else value))


def _depth_to_space(step: Step, x: UOp, blocksize: int, mode: str = "DCR") -> UOp:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    split, order = ((*block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (0, 1, 4, 2, 5, 3))
    moved = nodes.permute(ops.reshape(x, (batch, *split, height, width)), order)
    return nodes.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


def _space_to_depth(step: Step, x: UOp, blocksize: int, mode: str = "DCR") -> UOp:
    batch, channels, height, width = x.shape
    blocks = ops.reshape(x, (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    moved = nodes.permute(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return nodes.reshape(moved, (batch, channels * blocksize**2, height // blocksize, width // blocksize))


def _triangle(step: Step, x: UOp, k: UOp | None = None, upper: int = 1) -> UOp:
    require_rank("Trilu", x, 2)
    diagonals, limit = nodes.diagonals(x.shape), 0 if k is None else scalar(k)
    return ops.where(diagonals >= limit if upper else diagonals <= limit, x, UOp.const(x.dtype, 0))


def _eye_like(step: Step, x: UOp, dtype: DType | None = None, k: int = 0) -> UOp:
    rows, columns = x.shape
    return ops.eye(rows, columns, k, dtype or x.dtype)


OPERATORS: dict[str, Operator] = {
    "Concat": lambda step, *inputs, axis=1: joined(inputs, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": lambda step, x: x,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda step, x, start=0, end=None: step.literal(x.shape[start:end]),
    "Size": lambda step, x: nodes.extent_value(element_count(x.shape)),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda step, x, repeats: ops.tile(x, _shape_from(step, repeats)),
    "Transpose": lambda step, x, perm=None: ops.permute_dims(x, perm),
    "Trilu": _triangle,
    "Unsqueeze": lambda step, x, axes: ops.expand_dims(x, step.integers(axes)),
}
