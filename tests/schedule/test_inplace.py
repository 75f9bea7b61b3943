"""Updates write over their inputs, in an order that loses no old value."""

from itertools import pairwise

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine import Compiled
from jitgrad.engine.devices import device_named
from jitgrad.schedule.arena import Arena
from jitgrad.schedule.ranges import points
from tests.engine.running import job_for, randn, trace
from tests.schedule.test_kernel_counts import planned


def written(plan):
    return sum(points(store.bound_ranges) for kernel in plan.kernels() for store in kernel.body.src)


def test_writing_one_row_costs_one_row():
    plan = planned(lambda cache, row: ops.setitem(cache, 7, row), randn(100, 64), randn(64), updates=[(0, 0)])
    assert written(plan) == 64


def test_a_chain_of_writes_copies_once():
    def build(x):
        for row in range(1, 9):
            x = ops.setitem(x, row, ops.add(ops.getitem(x, row - 1), 1))
        return x

    assert written(planned(build, randn(100, 64))) <= 100 * 64 + 2 * 8 * 64


def test_a_shift_goes_through_a_temporary():
    plan = planned(lambda x: ops.setitem(x, slice(1, None), ops.getitem(x, slice(-1))), randn(5000), updates=[(0, 0)])
    assert written(plan) == 2 * 4999


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: (b, a),
        lambda a, b: (ops.add(a, b), ops.subtract(a, b)),
        lambda a, b: (ops.matrix_transpose(a), ops.flip(b)),
        lambda a, b: (ops.matmul(a, b), ops.matmul(b, a)),
        lambda a, b: (ops.subtract(a, ops.mean(a, axis=0)), ops.cumulative_sum(ops.add(a, b), axis=1)),
        lambda a, b: (a, ops.multiply(a, 2)),
    ],
)
def test_updates_that_read_each_other(build):
    planned(build, randn(70, 70), randn(70, 70, seed=1), updates=[(0, 0), (1, 1)])


def test_the_old_value_is_read_before_it_is_overwritten_with_no_copy():
    plan = planned(lambda w, x: (ops.add(w, 1), ops.matmul(x, w)), randn(64, 64), randn(9, 64), updates=[(0, 0)])
    assert written(plan) == 64 * 64 + 9 * 64


def test_a_bad_index_stops_the_call_before_any_update():
    arrays = randn(50), randn(20, 8), np.array([3, 20])
    function = trace(lambda state, table, rows: (ops.add(state, 1), ops.take(table, rows, axis=0)), *arrays)
    job = job_for(function, updates=[(0, 0)])
    executable, storage = Compiled(job).bind(), device_named(job.target.device).storage
    buffers = [storage.from_numpy(array, param.dtype) for array, param in zip(arrays, function.params, strict=True)]
    with pytest.raises(IndexError):
        executable.call_and_check(*(buffer.address for buffer in (*buffers, storage(*executable.outputs[0]))))
    np.testing.assert_array_equal(buffers[0].view(), arrays[0])


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_never_overlap_in_the_arena(seed):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(0, 3000, 40).tolist()
    steps = [[(key, sizes[key]) for key in generator.integers(max(n - 6, 0), n + 1, 3).tolist()] for n in range(40)]
    arena = Arena(steps)
    lives = {key: [n for n, step in enumerate(steps) if key in dict(step)] for key in arena.offsets}
    for now in range(len(steps)):
        spans = sorted(
            (arena.offsets[k], sizes[k]) for k, life in lives.items() if life[0] <= now <= life[-1] and sizes[k]
        )
        ends = [start + size for start, size in spans]
        assert all(end <= start for end, (start, _) in zip(ends, [*spans[1:], (arena.size, 0)], strict=True))
    assert arena.size < sum(sizes[key] for key in lives) / 2


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_keep_their_order_never_overlap_at_other_sizes(seed):
    generator = np.random.default_rng(seed)
    likely, sizes = generator.integers(1, 3000, (2, 40)).tolist()
    steps = [generator.integers(max(n - 6, 0), n + 1, 3).tolist() for n in range(40)]
    starts = {}
    for key, lower in Arena([[(key, likely[key]) for key in step] for step in steps]).beneath().items():
        starts[key] = max((starts[each] + sizes[each] for each in lower), default=0)
    lives = {key: [n for n, step in enumerate(steps) if key in step] for key in starts}
    for now in range(len(steps)):
        alive = sorted((key for key, life in lives.items() if life[0] <= now <= life[-1]), key=starts.get)
        assert all(starts[a] + sizes[a] <= starts[b] for a, b in pairwise(alive))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: (ops.setitem(ops.setitem(x, 1, ops.getitem(x, 2)), 2, ops.getitem(x, 1)),),
        lambda x: (ops.setitem(x, 1, ops.sum(ops.getitem(x, 2))),),
        lambda x: (ops.setitem(x, 1, row := ops.add(ops.getitem(x, 2), 1)), row),
    ],
    ids=["swap", "sum", "kept"],
)
def test_a_row_that_is_made_of_others_costs_a_few_rows(build):
    assert written(planned(build, randn(100, 64), updates=[(0, 0)])) <= 4 * 64


def test_two_tables_that_take_each_others_rows_are_not_copied():
    def build(a, b, rows):
        return ops.index_add(a, 0, rows, ops.getitem(b, rows)), ops.index_add(b, 0, rows, ops.getitem(a, rows))

    plan = planned(build, randn(100, 64), randn(100, 64, seed=1), np.array([3, 7]), updates=[(0, 0), (1, 1)])
    assert written(plan) < 10 * 64
