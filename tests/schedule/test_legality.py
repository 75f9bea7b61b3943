"""The edits of a schedule, and each rule of legality with its reason."""

from dataclasses import replace

import pytest

from jitgrad import ops
from jitgrad.engine.pipeline import build_tiles, plan_function
from jitgrad.errors import ScheduleError
from jitgrad.ir import Ops, dtypes
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.legality import check_schedule, scratch_bytes
from jitgrad.schedule.loops import Kind, Loop, Place, Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import new_range, nodes_of
from tests.engine.running import VERIFY, param
from tests.schedule.kernels import TARGET, job_of, kernels_of
from tests.schedule.products import Product
from tests.schedule.schedules import at_random


def refuses(kernel, schedule, reason, target=TARGET):
    with pytest.raises(ScheduleError, match=reason):
        check_schedule(kernel, schedule, target)


def parts(kernel):
    axes = Axes(kernel)
    return kernel, axes.plain(), *axes.all


def matmul(m=200, k=300, n=200):
    (kernel,) = kernels_of(ops.matmul, (m, k), (k, n))
    i, j, r = Axes(kernel).all
    return kernel, Axes(kernel).plain_contraction().vectorize(j, 8).unroll(i, 4).tile(r, 300), i, j, r


def centred(rows=50, width=70):
    return parts(*kernels_of(lambda x: ops.subtract(y := ops.exp(x), ops.sum(y, axis=1, keepdims=True)), (rows, width)))


def pieces(schedule):
    return [(loop.axis.arg, loop.kind.value, loop.count) for loop in schedule.loops]


def test_edits_build_a_nest_and_undo_it():
    kernel, plain, i, j, r = parts(matmul()[0])
    edited = plain.vectorize(j, 8).unroll(j, 2).unroll(i, 4).parallel(j).parallel(i, 3).tile(j, 5).reorder(j, i)
    check_schedule(kernel, edited, TARGET)
    assert pieces(edited) == [
        *[(1, "thread", None), (0, "thread", None), (1, "serial", 5), (0, "serial", 3), (2, "reduce", None)],
        *[(0, "upcast", 4), (1, "upcast", 2), (1, "vector", 8)],
    ]
    assert edited.block(j) == 80
    assert edited.reorder(i, j, tasks=True).axes(Kind.THREAD) == [i, j]
    undone = edited.vectorize(j, 1).unroll(j, 1).unroll(i, 1).parallel(i, None).parallel(j, None).reorder(i, j, r)
    assert undone == plain


def test_a_value_has_one_stage():
    kernel, schedule, i, j, _ = matmul()
    right, fold = kernel.loads[1], kernel.folds[0]
    staged = schedule.cache_read(right, Place.PROGRAM, j).cache_write(fold, i, j).cache_read(right, Place.BLOCK, j, 8)
    check_schedule(kernel, staged, TARGET)
    assert [stage.place for stage in staged.stages] == [Place.BLOCK] * 2
    assert staged.uncached(right).uncached(fold) == schedule
    refuses(kernel, replace(staged, stages=staged.stages * 2), "staged twice")


def test_edits_that_mean_nothing():
    _, plain, i, _, _ = parts(matmul()[0])
    with pytest.raises(ScheduleError, match="neither parallel nor reduced"):
        plain.tile(i, 4)
    with pytest.raises(ScheduleError, match="no loop over r9"):
        plain.unroll(new_range(9, 5), 2)
    with pytest.raises(ScheduleError, match="named twice"):
        plain.reorder(i, i)


def test_the_form_of_the_loops():
    kernel, plain, i, j, r = parts(matmul()[0])
    refuses(kernel, Schedule(plain.loops[1:]), "loops over r0 must be serial, or thread then serial")
    refuses(kernel, Schedule((*plain.loops, Loop(new_range(9, 5), Kind.SERIAL))), "r9 is not an axis")
    refuses(kernel, Schedule(plain.vectorize(j, 8).loops[::-1]), "thread loops come first")
    refuses(kernel, Schedule((Loop(i, Kind.THREAD), *plain.loops)), "needs a count")
    refuses(kernel, plain.parallel(r), "loops over r2 must be reduce")
    refuses(kernel, plain.unroll(i, 0), "from 1 up")


def test_the_register_tile():
    kernel, plain, i, j, r = parts(matmul()[0])
    refuses(kernel, plain.vectorize(j, 12), "power of two")
    refuses(kernel, plain.vectorize(j, 64), "up to 32")
    refuses(kernel, plain.vectorize(j, 8).vectorize(r, 8), "r1 and r2 meet")
    refuses(kernel, plain.unroll(i, 30).unroll(j, 30), "too much code")


def test_rows_share_their_reductions():
    kernel, plain, row, column = centred()
    check_schedule(kernel, plain.parallel(row), TARGET)
    refuses(kernel, plain.parallel(column), "share a reduction")
    refuses(kernel, replace(plain, contract=True), "not one sum of products")
    refuses(kernel, plain.cache_read(kernel.folds[0], Place.ROW), "along the row")
    refuses(kernel, plain.cache_read(kernel.folds[0], Place.PROGRAM, row), "reduction cannot be staged ahead")
    refuses(kernel, plain.cache_read(kernel.loads[0], Place.BLOCK, row), "only a contraction")
    refuses(kernel, plain.cache_read(kernel.loads[0], Place.PROGRAM), "along one of its value's axes")
    refuses(kernel, plain.cache_read(row, Place.ROW), "loads or computes")


def test_a_very_long_row_fits_no_scratch():
    kernel, plain, *_ = centred(width=2**30)
    refuses(kernel, plain.cache_read(nodes_of(kernel.body, Ops.EXP)[0], Place.ROW), "bytes of scratch")


def test_scans():
    kernel, plain, row, along = parts(*kernels_of(lambda x: ops.cumulative_sum(x, axis=1), (9, 40)))
    check_schedule(kernel, plain.parallel(row).vectorize(along, 8), TARGET)
    refuses(kernel, plain.parallel(along), "each step of a scan")
    refuses(kernel, plain.unroll(along, 2), "one vector at a time")


def test_colliding_writes():
    places = param(1, (9, 7), dtypes.int64)
    found = kernels_of(lambda x, at, v: ops.setitem(x, at, ops.matrix_transpose(v)), (5,), places, (7, 9))
    kernel, plain, a, b = parts(found[-1])
    refuses(kernel, plain.parallel(a), "writes may collide")
    refuses(kernel, plain.vectorize(a, 4), "writes may collide")
    refuses(kernel, plain.reorder(b, a), "keep their order")


def test_an_extent_that_depends_on_an_axis():
    kernel, plain, part, inner = parts(kernels_of(ops.sum, (1_000_003,))[0])
    refuses(kernel, plain.reorder(inner, part), "decides its extent")
    refuses(kernel, plain.unroll(part, 2), "decides another axis's extent")
    refuses(kernel, plain.cache_read(kernel.loads[0], Place.PROGRAM, inner), "depends on another axis")
    refuses(kernel, plain.cache_read(inner.src[0], Place.PROGRAM, part), "part of an axis's extent")


def test_contractions():
    kernel, schedule, i, j, r = matmul()
    (left, right), fold = kernel.loads, kernel.folds[0]
    check_schedule(kernel, schedule, TARGET)
    refuses(kernel, schedule.vectorize(j, 1), "needs one vector axis")
    refuses(kernel, schedule.unroll(r, 2), "cannot include the reduced r2")
    refuses(kernel, schedule.tile(r, 100), "needs its sums staged")
    refuses(kernel, schedule.cache_read(right, Place.BLOCK, j, 24), "as wide as the register tile")
    refuses(kernel, schedule.cache_read(left, Place.BLOCK, j), "along one of its value's axes")
    refuses(kernel, schedule.cache_read(left, Place.ROW), "no rows")
    small = replace(TARGET, max_scratch_bytes=10_000)
    refuses(kernel, schedule.tile(i, 50).tile(j, 25).cache_write(fold, j), "bytes of scratch", small)


def test_runs_of_sums_keep_the_accuracy():
    kernel, schedule, _, j, r = matmul(k=5000)
    schedule = schedule.cache_write(kernel.folds[0], j)
    check_schedule(kernel, schedule.tile(r, 512), TARGET)
    refuses(kernel, schedule.tile(r, 513), "a run of 513 products")
    refuses(kernel, schedule.tile(r, 4), "1250 runs of only 4")


@pytest.mark.parametrize("seed", range(40))
def test_the_bound_on_scratch_holds(seed):
    for step in plan_function(job_of(Product(seed), seed, at_random(seed))).steps:
        if isinstance(step, Kernel):
            emitted = emit_kernel(build_tiles(step, TARGET, VERIFY), "kernel", TARGET)
            assert emitted.scratch_bytes <= scratch_bytes(Axes(step), step.schedule)
