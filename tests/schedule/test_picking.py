"""Gathers and scatters: how they are shared out and vectorised, and their answers beside NumPy's."""

from dataclasses import replace

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine.pipeline import build_tiles
from jitgrad.ir import Ops, dtypes
from jitgrad.schedule.loops import Kind
from jitgrad.schedule.plan import Repeat
from jitgrad.schedule.ranges import nodes_of, stride_of
from tests.engine.running import TARGETS, VERIFY, job_for, randn, run_native, trace
from tests.schedule.test_inplace import written
from tests.schedule.test_kernel_counts import TARGET, planned

EACH_TARGET = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def places(count, *shape):
    return np.random.default_rng(count).integers(0, count, shape)


def run(build, *arrays, target=TARGET):
    return run_native(job_for(trace(build, *arrays), target), arrays)[0]


def scatter_of(plan):
    """The last kernel that scatters to places from the inputs."""
    return [k for k in plan.kernels() if k.body.src[0].arg.ordered and not k.reads.isdisjoint(plan.inputs)][-1]


def test_a_count_reads_its_values_once_in_vectors_on_both_threads():
    def build(x):
        return ops.counts_in_bins(ops.astype(ops.clip(ops.multiply(x, 20), 0, 49), "int32"), None, 50)

    x = randn(20_011)
    plan = planned(build, x)
    kernel = scatter_of(plan)
    assert [each for each in plan.kernels() if plan.inputs[0] in each.reads] == [kernel]
    assert kernel.schedule.axes(Kind.THREAD) and kernel.schedule.axes(Kind.VECTOR)
    np.testing.assert_array_equal(run(build, x), np.bincount(np.clip(x * 20, 0, 49).astype(int)))


@EACH_TARGET
@pytest.mark.parametrize("shape", [(1013,), (7, 131)])
@pytest.mark.parametrize("write", [ops.scatter, ops.scatter_add])
def test_writes_that_collide_within_a_vector_keep_their_order(write, shape, target):
    def build(base, x):
        rounded = ops.floor(ops.abs(ops.subtract(ops.multiply(ops.add(x, 1), 2), 1)))
        return write(base, ops.clip(ops.astype(ops.clip(rounded, 0, 9), "int32"), 0, 2), x)

    base, x = randn(*shape[:-1], 3), randn(*shape, seed=1)
    kernel = scatter_of(planned(build, base, x, target=target))
    assert kernel.body.src[0].bound_ranges[0] in kernel.schedule.axes(Kind.VECTOR)
    key, expected = (*np.indices(shape)[:-1], np.abs((x + 1) * 2 - 1).clip(0, 2).astype(int)), base.astype(np.float64)
    (np.add.at if write is ops.scatter_add else np.ndarray.__setitem__)(expected, key, x)
    np.testing.assert_allclose(run(build, base, x, target=target), expected, atol=1e-4)


@pytest.mark.parametrize("cores", [2, 3])
@pytest.mark.parametrize("rows", [7001, 40_000])
def test_threads_own_the_rows_of_a_large_table_and_fetch_them_early(rows, cores):
    def build(table, at, values):
        return ops.index_add(table, 0, at, values)

    target = replace(TARGET, cores=cores)
    arrays = table, at, values = randn(rows, 41), places(rows, 5003) - rows // 2, randn(5003, 41, seed=1)
    kernel = scatter_of(planned(build, *arrays, target=target))
    (owner,) = kernel.schedule.axes(Kind.THREAD)
    assert stride_of(kernel.body.src[0], owner) == 0
    assert nodes_of(build_tiles(kernel, target, VERIFY).body, Ops.PREFETCH)
    summed, last = table.astype(np.float64), table.copy()
    np.add.at(summed, at, values)
    last[at] = values
    np.testing.assert_allclose(run(build, *arrays, target=target), summed, atol=1e-5)
    np.testing.assert_array_equal(run(ops.setitem, *arrays, target=target), last)


@pytest.mark.parametrize("cores", [1, 2])
def test_only_the_crowded_rows_of_a_large_table_are_summed_wide(cores):
    def build(values, ids):
        return ops.segment_sum(values, ids, 9001)

    ids, target = places(9001, 50_000), replace(TARGET, cores=cores)
    ids[::2], values = 77, np.full((len(ids), 20), 0.1, np.float32)
    (written,) = scatter_of(planned(build, values, ids, target=target)).body.src
    assert written.src[0].dtype is written.src[2].dtype is dtypes.float32
    np.testing.assert_allclose(run(build, values, ids, target=target)[:, 19], 0.1 * np.bincount(ids), rtol=1e-6)


@EACH_TARGET
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("step", [0.3, 1, 1.9, 2.2, -1])
def test_gathers_of_places_that_lie_close_together(step, dtype, target):
    x = (100 * randn(3, 301)).astype(dtype)
    at = (np.arange(333) * step).astype(np.int32) % 301

    def build(x, at):
        taken = ops.take(x, at, axis=1)
        return ops.pad(ops.add(ops.multiply(ops.add(taken, 1), taken), 2), ((0, 0), (3, 5)))

    expected = np.pad((x[:, at].astype(np.float64) + 1) * x[:, at] + 2, ((0, 0), (3, 5)))
    np.testing.assert_allclose(run(build, x, at, target=target), expected, rtol=1e-6, atol=1e-5)


def test_shrinking_an_image_stores_nothing_but_its_tables():
    plan = planned(lambda x: ops.interpolate(x, (150, 170), mode="bilinear"), randn(1, 3, 240, 270))
    assert written(plan) == 3 * 150 * 170 + 4 * (150 + 170)


def test_what_is_gathered_along_its_rows_keeps_its_layout():
    plan = planned(lambda x: ops.interpolate(x, (150, 170), mode="bilinear"), randn(1, 3, 70, 80))
    stores = [store for kernel in plan.kernels() for store in kernel.body.src]
    assert all(stride_of(store, store.bound_ranges[-1]) == 1 for store in stores)


def test_rows_that_lie_by_columns_are_turned_before_they_are_added():
    def build(table, at, columns):
        return ops.index_add(table, 0, at, ops.matrix_transpose(columns))

    kernel = scatter_of(planned(build, randn(3000, 40), places(3000, 2000), randn(40, 2000)))
    assert all(stride_of(load, axis) in (0, 1) for load in kernel.loads for axis in kernel.schedule.axes(Kind.VECTOR))


def test_the_top_few_of_a_long_row_need_no_merging():
    x = np.round(randn(3, 20_011) * 20)  # with many ties
    plan = planned(lambda x: ops.places_of_top(x, 7, -1, True), x)
    assert not any(isinstance(step, Repeat) for step in plan.steps)
    found = run(lambda x: ops.places_of_top(x, 7, -1, True), x)
    np.testing.assert_array_equal(found, np.argsort(-x, kind="stable")[:, :7])


def test_an_image_that_shrinks_severalfold_has_its_rows_fetched_early():
    (*_, kernel) = planned(lambda x: ops.interpolate(x, (70, 90), mode="bilinear"), randn(1, 2, 400, 500)).kernels()
    assert nodes_of(build_tiles(kernel, TARGET, VERIFY).body, Ops.PREFETCH)
