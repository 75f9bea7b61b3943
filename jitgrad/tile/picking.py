"""Accesses at places that data picks: a tile of writes that may collide, and fetching the rows that come next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import all_of, ceil_div, from_terms, index_of, minimum, node_of, ranges_of, terms_of, upper
from jitgrad.ir.payloads import Index
from jitgrad.schedule.analysis.contraction import contiguous_axis
from jitgrad.schedule.ranges import dense_strides, estimate, extent_of, is_fixed, nodes_of, offset, points, stride_of
from jitgrad.tile.builder import CACHE_LINE, Builder, State, expand, positions, shape_of
from jitgrad.tile.scope import Scope
from jitgrad.tile.walk import Binding

PREFETCH_BYTES = 4096
"""How far ahead to fetch: what one core reads while memory answers, with some to spare."""
MOST_LINES = 12
"""To fetch of a row. The processor has seen by then that it is read in order, and fetches the rest itself."""
SPARSE = 8
"""A load that takes fewer than one in so many of an image's pixels skips rows, which the processor cannot foresee."""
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
    accesses = [
        (node, contiguous_axis(node) or _sampling_axis(node)) for node in nodes if node.op in (Ops.LOAD, Ops.STORE)
    ]
    picked = [(node, run) for node, run in accesses if run and any(e.ranges for e in nodes_of(node.src[1], Ops.LOAD))]
    return [(node, run) for node, run in picked if not nodes_of(node.src[1], Ops.FOLD)]


def _sampling_axis(access: UOp) -> UOp | None:
    """The range along which a load picks the same few places from each row, as in shrinking an image severalfold."""
    terms = terms_of(index_of(access.src[1]))
    axes = ranges_of(from_terms({product: 1}) for product, coefficient in terms.items() if coefficient == 1)
    is_sparse = estimate(access.src[0].arg.size) >= SPARSE * points(access.src[1].ranges)
    return next(filter(is_fixed, axes), None) if access.op is Ops.LOAD and len(axes) == 1 and is_sparse else None


def fetch_rows(scope: Scope, rows: Sequence[tuple[UOp, UOp]], coming: Callable[[int], Index] | None = None) -> None:
    """Fetch what a later step picks of the rows whose places the scope's axis settles.

    `coming` gives that axis's step so many ahead, if it skips some.
    """
    for access, run in {(each.src[0], _row_start(each, run)): (each, run) for each, run in rows}.values():
        needed = access.src[1].ranges - {run}
        if run in scope.bindings or scope.axis not in needed or not needed <= scope.bindings.keys():
            continue
        picking = [axis for axis in scope.bindings if axis in needed and stride_of(access, axis) is None]
        lanes = shape_of(*(scope.bindings[axis].index for axis in needed))[-1:]
        if picking and lanes in ((), (1,)) and not shape_of(*(scope.bindings[axis].index for axis in picking)):
            _fetch_row(scope, access, run, picking[-1], coming if picking[-1] is scope.axis else None)


def _fetch_row(scope: Scope, access: UOp, run: UOp, axis: UOp, coming: Callable[[int], Index] | None) -> None:
    builder, memory, is_dense = scope.builder, access.src[0], stride_of(access, run) is not None
    line = CACHE_LINE // memory.dtype.itemsize
    lines = min(-(-(points([run]) - 1) // line) + 1, MOST_LINES)
    ahead, last = PREFETCH_BYTES // (CACHE_LINE * lines) if is_dense else 1, scope.index(extent_of(axis)) - 1
    step = coming(ahead) if coming else minimum(scope.bindings[axis].index + ahead, last)

    def place(along: Index) -> Index:
        later = Scope(builder)
        for each, binding in (scope.bindings | {axis: Binding(step, step), run: Binding(along, along)}).items():
            later = later.bind(each, binding)
        return later.index(index_of(access.src[1]))

    def fetch(number: Index, state: State) -> State:
        builder.prefetch(memory, start + number * line)
        return state

    start = place(0)
    if is_dense:
        for number in range(lines):
            builder.prefetch(memory, start + min(number * line, points([run]) - 1))
    else:
        builder.loop(0, minimum((place(extent_of(run) - 1) - start) // line + 1, points([run])), fetch)


def _row_start(access: UOp, run: UOp) -> Index:
    terms = terms_of(index_of(access.src[1])).items()
    return from_terms({product: c for product, c in terms if not any(run in atom.ranges for atom in product)})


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
