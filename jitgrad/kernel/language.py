"""The functions that a kernel calls: ids, new tiles, loops and conditions, and the ways to wait for other threads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, all_of, index_of, lower, node_of, upper
from jitgrad.ir.tiles import WARP
from jitgrad.kernel.arrays import Array, condition
from jitgrad.kernel.recorder import Region, recorder
from jitgrad.kernel.statements import (
    Barrier,
    Extents,
    Fence,
    Loop,
    Product,
    Statement,
    Wait,
    axes_of,
    flattened,
    read,
    reads_in,
    values_of,
)
from jitgrad.kernel.tiles import Tile, Value, as_tile, common_shape, hold, integer, is_whole, operand
from jitgrad.ops.arguments import as_axis, as_int, as_tuple
from jitgrad.ops.promotion import as_dtype, common_dtype
from jitgrad.tensor.lazy.scalars import pin

_FIRST_NAME, _NAMES = 2, 16
"""A block has 16 barriers, of which the compiler uses two."""
_MOST_PASSES = 2**31


def at_least(name: str, what: str, value: Any, least: int) -> int:
    if (number := as_int(name, what, pin(value))) < least:
        raise ValueError(f"{name}: {what} must be at least {least}, not {number}")
    return number


def as_extents(name: str, shape: Any, least: int = 1) -> Extents:
    return tuple(at_least(name, "an extent", extent, least) for extent in as_tuple(shape))


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """How many tiles of `divisor` elements it takes to cover `dividend`. Either may be a number or a tile."""
    return (dividend + divisor - 1) // divisor


def block_id(axis: int = 0) -> Tile:
    """Where this block lies along an axis of the grid."""
    ids = recorder("block_id").ids
    return Tile(ids[as_axis("block_id", axis, len(ids))], ())


def block_count(axis: int = 0) -> int:
    """The extent of an axis of the grid."""
    grid = recorder("block_count").grid
    return grid[as_axis("block_count", axis, len(grid))]


def thread_id() -> Tile:
    """Each thread's number, as a tile of shape `(threads,)`. Thread `i` has element `i` of any tile of that shape."""
    return arange(recorder("thread_id").threads)


def arange(count: int) -> Tile:
    """The integers from 0 to `count - 1`."""
    shape = as_extents("arange", (count,))
    return Tile(node_of(axes_of(shape)[0]), shape)


def full(shape: int | Sequence[int], value: Value, dtype: Any = None) -> Tile:
    """A tile filled with a number, or with a smaller tile that is broadcast."""
    tile, extents = as_tile("full", value, None if dtype is None else as_dtype(dtype)), as_extents("full", shape)
    if common_shape("full", extents, tile.shape) != extents:
        raise ValueError(f"full: a tile of shape {tile.shape} does not broadcast to {extents}")
    return Tile(tile._node, extents)


def zeros(shape: int | Sequence[int], dtype: Any = dtypes.float32) -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def shared(shape: int | Sequence[int], dtype: Any = dtypes.float32) -> Array:
    """Row-major memory for the threads of this block, which starts as zeros.

    What one thread has stored, another may load after a `barrier`, and the other way round.
    """
    record = recorder("shared")
    record.shared.append(record.array(as_dtype(dtype), as_extents("shared", shape)))
    return Array(record.shared[-1], "shared")


def loop(start: Value, stop: Value, body: Callable[..., Any], state: Any = None, stages: int = 1) -> Any:
    """Run `state = body(counter, state)` for each counter from `start` up to `stop`, and give the last state.

    `state` is a tile, a number or a tuple of those, and keeps its shapes and dtypes. Without it, `body` takes the
    counter alone. On a GPU, the operands of `dot` are copied up to `stages - 1` passes ahead.
    """
    record, stages = recorder("loop"), at_least("loop", "stages", stages, 1)
    bounds = [integer("loop", "its bounds", each, -_MOST_PASSES, _MOST_PASSES) for each in (start, stop)]
    if any(bound.shape for bound in bounds):
        raise ValueError(
            f"loop: its bounds have the shapes {bounds[0].shape} and {bounds[1].shape}, but all of a block's threads "
            "make the same passes. Loop to the `max`, and use `when` or `where` inside"
        )
    first, last = (bound._node for bound in bounds)
    initial = [as_tile("loop", each) for each in _parts(state)]
    carried = tuple(record.array(each.dtype, each.shape) for each in initial)

    def like_state(arrays: Sequence[UOp]) -> Any:
        tiles = tuple(Tile(read(array), like.shape) for array, like in zip(arrays, initial, strict=True))
        return tiles if isinstance(state, tuple | list) else tiles[0] if tiles else None

    low = lower(index_of(first))
    counter = record.counter(low, max(upper(index_of(last)) - 1, low))
    with record.inside(record.loop_region(counter, first, last)) as region:
        found = _parts(body(Tile(counter, ()), *([] if state is None else [like_state(carried)])))
        if len(found) != len(initial):
            raise ValueError(f"loop: its state has {len(initial)} tiles, but the body returned {len(found)}")
        following = [_following(region, value, like) for value, like in zip(found, initial, strict=True)]
    statements = _with_running_sums(region.statements, carried, following)
    record.add(
        Loop(counter, first, last, statements, carried, tuple(t._node for t in initial), tuple(following), stages)
    )
    return like_state(carried)


def _parts(state: Any) -> list[Any]:
    return [] if state is None else list(state) if isinstance(state, tuple | list) else [state]


def _following(region: Region, value: Any, like: Tile) -> UOp:
    """The array, made in this pass, that holds the next value of one part of a loop's state."""
    node, shape = operand("loop", value)
    dtype = node.dtype if isinstance(node, UOp) else common_dtype("loop", (like.dtype, node))
    if dtype is not like.dtype or common_shape("loop", shape, like.shape) != like.shape:
        raise ValueError(f"loop: its state starts as {like}, but the body returned {dtype} of shape {shape}")
    tile = Tile(as_tile("loop", value, dtype)._node, like.shape)
    made = {getattr(statement, "result", None) for statement in region.statements}
    return (tile if is_whole(tile) and tile._node.src[0] in made else hold(tile))._node.src[0]


def _with_running_sums(body: list[Statement], carried: Sequence[UOp], following: list[UOp]) -> tuple[Statement, ...]:
    """A product that adds to a carried tile does so in place, if nothing else in the loop reads either value."""
    readers = Counter(node.src[0] for each in flattened(body) for v in values_of(each) for node in reads_in(v))
    readers.update(following)
    for place, statement in enumerate(body):
        if isinstance(statement, Product) and statement.result in following and readers[statement.result] == 1:
            number = following.index(statement.result)
            if statement.start is read(carried[number]) and readers[carried[number]] == 1:
                body[place], following[number] = replace(statement, result=carried[number]), carried[number]
    return tuple(body)


@contextmanager
def when(holds: Value) -> Iterator[None]:
    """A block that takes effect only where a condition holds. Tiles that are made in it cannot be used after it.

    A condition without axes is a branch for the whole block. Any other is a mask for the stores inside.
    """
    record, test = recorder("when"), condition("when", holds)
    outer = record.region
    if test.shape:
        mask, shape = all_of((outer.mask, test._node)), common_shape("when", outer.mask_shape, test.shape)
        with record.inside(Region(outer.passes, outer.counters, mask, shape)) as region:
            yield
        outer.statements += region.statements
        return
    node = test._node
    counter, stop = record.counter(0, 0), node_of(int(node.arg)) if node.op is Ops.CONST else node.cast(dtypes.int64)
    with record.inside(record.loop_region(counter, node_of(0), stop)) as region:
        yield
    record.add(Loop(counter, node_of(0), stop, tuple(region.statements)))


def wait(pending: int = 0) -> None:
    """Wait until all but the last `pending` copies are done. Other threads see a thread's part after a `barrier`."""
    recorder("wait").add(Wait(at_least("wait", "pending", pending, 0)))


def barrier(scope: str | range = "block") -> None:
    """Wait for the other threads of this "warp", "block" or "cluster", and then see what they have stored.

    A range of threads that are whole warps, such as `range(64, 128)`, names a barrier for those alone.
    """
    record = recorder("barrier")
    if isinstance(scope, range):
        if scope.step != 1 or scope.start % WARP or scope.stop % WARP or not 0 <= scope.start < scope.stop:
            raise ValueError(f"barrier: {scope} is not a run of whole warps, which have {WARP} threads each")
        if scope.stop > record.threads:
            raise ValueError(f"barrier: {scope} reaches past the block's {record.threads} threads")
        if (number := record.teams.setdefault(scope, _FIRST_NAME + len(record.teams))) >= _NAMES:
            raise ValueError(f"barrier: a kernel may name at most {_NAMES - _FIRST_NAME} ranges of threads")
        return record.add(Barrier("named", number, scope.start, len(scope)))
    if scope not in ("warp", "block", "cluster"):
        raise ValueError(f"barrier: the scope is 'warp', 'block', 'cluster' or a range of threads, not {scope!r}")
    if scope != "warp" and record.region.mask is not TRUE:
        raise ValueError(
            f"barrier: all the threads of the {scope} must reach it, but it is inside a `when` whose condition "
            "differs between them. Move it after that block"
        )
    if scope == "cluster" and record.region is not record.body:
        raise ValueError("barrier: that of a cluster must stand outside every `loop` and `when`")
    return record.add(Barrier(scope))


def fence(scope: str = "block") -> None:
    """Let the threads of this "block", "cluster" or "device" see earlier stores no later than those that follow."""
    if scope not in ("block", "cluster", "device"):
        raise ValueError(f"fence: the scope is 'block', 'cluster' or 'device', not {scope!r}")
    recorder("fence").add(Fence(scope))
