"""Accesses at places that data picks: a tile of writes that may collide, and fetching the rows that come next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import all_of, ceil_div, index_of, minimum, node_of, upper
from jitgrad.ir.payloads import Index
from jitgrad.schedule.contraction import contiguous_axis
from jitgrad.schedule.ranges import dense_strides, extent_of, nodes_of, offset, points, stride_of
from jitgrad.tile.builder import CACHE_LINE, Builder, State, expand, positions, shape_of
from jitgrad.tile.scope import Scope
from jitgrad.tile.walk import Binding

PREFETCH_BYTES = 4096
"""How far ahead to fetch: what one core reads while memory answers, with some to spare."""
MOST_LINES = 12
"""Of a row. The processor has seen by then that it is read in order, and fetches the rest itself."""
LISTED_STEPS = 1024
"""Their list stays in the first cache, and the few rows at its start that come unfetched count for little."""
WRITES_A_STEP = 8
"""With so many between two counts of a loop, counting takes no time that shows."""


def store_in_turn(scope: Scope, written: UOp) -> None:
    """Compute a tile of a scatter's places and values as vectors, and then make its writes one by one."""
    builder, memory = scope.builder, written.src[0]
    place, value, mask = map(scope.value, written.src[1:4])
    shape = shape_of(*(scope.bindings[axis].index for axis in written.bound_ranges))
    place = place.cast(dtypes.int32) if upper(memory.arg.size) < 2**31 else place
    readers = [
        _spilled(builder, each, shape) for each in (place, value, all_of((mask, scope.valid(written.bound_ranges))))
    ]
    count = math.gcd(math.prod(shape), WRITES_A_STEP)

    def write(step: Index, state: State) -> State:
        for turn in range(count):
            place, value, mask = (read(step * count + turn) for read in readers)
            index = index_of(place.cast(dtypes.int64))
            value = builder.load(memory, index, mask, again=True) + value if written.arg.accumulate else value
            builder.store(memory, index, value, mask)
        return state

    builder.loop(0, math.prod(shape) // count, write)


def _spilled(builder: Builder, tile: UOp, shape: tuple[int, ...]) -> Callable[[Index], UOp]:
    """How to read each element of a tile, in row-major order."""
    if not tile.shape:
        return lambda _: tile
    memory = builder.scratch(tile.dtype, math.prod(shape))
    index = (positions(extent, len(shape) - 1 - axis) for axis, extent in enumerate(shape))
    builder.store(memory, offset(index, dense_strides(shape)), expand(tile, shape))
    return lambda element: builder.load(memory, element)


def picked_rows(nodes: Iterable[UOp]) -> list[tuple[UOp, UOp]]:
    """The loads and stores of whole rows whose places come from memory, each with the range along its rows."""
    accesses = [(node, contiguous_axis(node)) for node in nodes if node.op in (Ops.LOAD, Ops.STORE)]
    picked = [(node, run) for node, run in accesses if run and any(e.ranges for e in nodes_of(node.src[1], Ops.LOAD))]
    return [(node, run) for node, run in picked if not nodes_of(node.src[1], Ops.FOLD)]


def fetch_rows(scope: Scope, rows: Sequence[tuple[UOp, UOp]], coming: Callable[[int], Index] | None = None) -> None:
    """Fetch the rows that a later step of the scope's axis picks. `coming` gives the step that is so many ahead."""
    axis, parent = scope.axis, scope.parent
    if axis is None or parent is None:
        return
    for access, run in rows:
        needed = access.src[1].ranges - {run}
        if run in scope.bindings or not needed <= scope.bindings.keys() or stride_of(access, axis) is not None:
            continue
        if shape_of(*(scope.bindings[each].index for each in needed)):
            continue
        line = CACHE_LINE // access.src[0].dtype.itemsize
        lines = min(-(-(points([run]) - 1) // line) + 1, MOST_LINES)
        ahead, last = PREFETCH_BYTES // (CACHE_LINE * lines), scope.index(extent_of(axis)) - 1
        step = coming(ahead) if coming else minimum(scope.bindings[axis].index + ahead, last)
        start = parent.bind(axis, Binding(step, step)).bind(run, Binding(0, 0)).index(index_of(access.src[1]))
        for number in range(lines):
            scope.builder.prefetch(access.src[0], start + min(number * line, points([run]) - 1))


def walk_where(scope: Scope, axis: UOp, mask: UOp, body: Callable[[Scope, Callable[[int], Index]], None]) -> None:
    """Run `body` at the steps of an axis where a mask holds, with a function that gives such a step further on.

    They are first listed, a block at a time and with no branch, since no processor could predict one.
    """
    builder, extent = scope.builder, scope.index(extent_of(axis))
    listed = builder.scratch(dtypes.int64, LISTED_STEPS)

    def note(step: Index, state: State) -> State:
        builder.store(listed, index_of(state[0]), node_of(step))
        return (state[0] + scope.bind(axis, Binding(step, step)).value(mask).cast(dtypes.int64),)

    def run_block(number: Index, state: State) -> State:
        start = number * LISTED_STEPS
        count = index_of(builder.loop(start, minimum(start + LISTED_STEPS, extent), note, (node_of(0),))[0])

        def visit(place: Index, state: State) -> State:
            step = index_of(builder.load(listed, place))
            body(
                scope.bind(axis, Binding(step, step)),
                lambda n: index_of(builder.load(listed, minimum(place + n, count - 1))),
            )
            return state

        return builder.loop(0, count, visit, state, (0, LISTED_STEPS - 1))

    builder.loop(0, ceil_div(extent, LISTED_STEPS), run_block)
