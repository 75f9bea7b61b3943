"""Map, Rows and Ordered kernels on a GPU: their answers, their schedules and their PTX."""

import re
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.autodiff import gradients
from jitgrad.engine.pipeline import build_tiles
from jitgrad.errors import ScheduleError
from jitgrad.gpu.targets import TARGETS
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE, size
from jitgrad.ir.payloads import Function
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.ops import random
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.legality import check_schedule, objection
from jitgrad.schedule.loops import Kind, Loop
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import points
from tests.engine.running import VERIFY, assert_close, expected, job_for, param, randn, trace
from tests.fuzz.programs import LARGE, Program
from tests.gpu.products import assemble
from tests.gpu.sweeps import H100, SMALL, check, kernels_of, ptx_of, run
from tests.tile.accuracy import REFERENCES, samples, true_values, ulps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CARDS = (*TARGETS.values(), SMALL)


def function_of(build, *shapes, dtype=dtypes.float32):
    params = tuple(param(number, shape, dtype) for number, shape in enumerate(shapes))
    results = build(*params)
    return Function(params, results if isinstance(results, tuple) else (results,))


def check_program(program, target):
    job = job_for(program.function, target, program.updates.items(), program.constants)
    assert_close(run(job, program.arrays), expected(program.function, program.arrays))
    for kernel in kernels_of(program.function, target):
        check_schedule(kernel, kernel.schedule, target)


@pytest.mark.parametrize("seed", range(120))
def test_random_programs(seed):
    check_program(Program(seed), CARDS[seed % 4])


@pytest.mark.parametrize("seed", range(20))
def test_large_random_programs(seed):
    check_program(Program(seed, LARGE, 80_000), CARDS[2 + seed % 2])


@pytest.mark.parametrize("target", [H100, SMALL], ids=["few rows", "many rows"])
@pytest.mark.parametrize("shape", [(9, 7), (33, 64), (5, 1001), (3, 4096), (2, 40_001), (700, 33)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns(shape, axis, target):
    def build(x):
        return ops.softmax(x, axis), ops.argmax(x, axis=axis), ops.cumulative_sum(x, axis=axis), ops.var(x, axis=axis)

    check(build, randn(*shape), target=target)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(40, 200), (37, 203)], ids=str)
def test_every_size_of_element(dtype, shape):
    x = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    check(lambda x: (ops.matrix_transpose(x), ops.flip(x), ops.max(x, axis=1), ops.min(x, axis=0)), x)


@pytest.mark.parametrize("target", [TARGETS["sm_75"], SMALL], ids=lambda target: target.name)
@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
def test_rounding_to_16_bits(half, target):
    (x,) = samples(Ops.EXP, np.dtype("float32"), 500)
    function = trace(lambda x: ops.astype(ops.astype(x, half), dtypes.float32), x)
    np.testing.assert_array_equal(run(job_for(function, target), [x])[0], expected(function, [x])[0])


@pytest.mark.parametrize("op", REFERENCES, ids=lambda op: op.name)
def test_maths_within_4_ulp(op):
    inputs = samples(op, np.dtype("float32"), 1000)
    (found,) = run(job_for(trace(lambda *x: UOp(op, dtypes.float32, x), *inputs), SMALL), inputs)
    assert ulps(found, true_values(op, *inputs)).max() <= 4


def test_a_root_after_an_epsilon():
    x = np.float32([0, 1e-44, 3, -1e-5, np.nextafter(np.float32(-1e-5), 0), -1, np.inf, np.nan])
    (found,) = run(job_for(trace(lambda x: ops.rsqrt(x + 1e-5), x), SMALL), [x])
    assert ulps(found, true_values(Ops.RSQRT, x + np.float32(1e-5))).max() <= 4


def test_the_same_random_numbers():
    key, counter = np.array(7, np.uint64), np.array(3, np.uint64)
    function = trace(lambda *a: (random.uniform(*a, (33, 65)), random.integers(*a, -5, 10**12, (999,))), key, counter)
    for found, wanted in zip(
        run(job_for(function, SMALL), [key, counter]), expected(function, [key, counter]), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("length", [3, 33, 200, 5000])
def test_nan_ties_and_infinities(length):
    x = np.random.default_rng(length).integers(0, 3, (8, length)).astype(np.float32)
    x[1, length // 2 :], x[2], x[3, -1] = np.nan, -np.inf, np.inf
    check(lambda x: (ops.argmax(x, axis=1), ops.max(x, axis=1), ops.argmin(x, axis=0)), x, target=H100)


def test_a_lone_block_runs_along_its_longest_axis():
    def build(x, counted):
        return ops.divide(ops.multiply(x, counted), ops.sum(counted))

    check(build, randn(95, 10), abs(randn(95, 1)), target=H100)
    (kernel,) = kernels_of(function_of(build, (95, 10), (95, 1)))
    assert [points([axis]) for axis in kernel.schedule.axes(Kind.GROUP)] == [95]


def test_no_fusion_leaves_one_block_a_whole_matrix():
    def build(logits, labels):
        leaf = UOp(Ops.LEAF, logits.dtype, (logits,), object())
        loss = ops.cross_entropy(leaf, labels)
        (errors,) = gradients([loss], [UOp.const(loss.dtype, 1)], [leaf])
        return ops.matmul(ops.matrix_transpose(logits), errors), ops.sum(errors, axis=0), loss

    for kernel in kernels_of(trace(build, randn(95, 10), np.arange(95) % 10)):
        assert all(len(set(store.bound_ranges) - Axes(kernel).rows) <= 1 for store in kernel.body.src)


def test_a_long_sum_is_split_also_where_it_is_broadcast():
    def build(x, table):
        return ops.divide(table, ops.sum(x, axis=1, keepdims=True))

    x, table = abs(randn(3, 100_003)), randn(3, 5)
    check(build, x, table, target=H100)
    assert [len(kernel.folds) for kernel in kernels_of(trace(build, x, table))] == [1, 1]


@pytest.mark.parametrize(("last", "kind"), [(3, Kind.UPCAST), (6, Kind.LOCAL)])
def test_threads_run_along_a_short_last_axis_unless_it_is_a_point(last, kind):
    (kernel,) = kernels_of(function_of(ops.multiply, (5001, 1), (last,)))
    assert kernel.schedule.count(kernel.body.src[0].bound_ranges[-1], kind) > 1


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16"])
def test_the_greatest_of_a_few_short_integers(dtype):
    x = np.array([[-1], [0], [1]]).astype(dtype)
    check(lambda x: ops.argmax(ops.pad(x, [(0, 0), (1, 1)]), axis=1), x, target=H100)
    ptx = ptx_of(trace(lambda x: ops.argmax(ops.pad(x, [(0, 0), (1, 1)]), axis=1), x))
    assert not re.search(r"(max|min)\.[su]16", ptx)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("length", [100, 1 << 13], ids=["alone", "in pairs"])
def test_selects_that_amount_to_a_short_maximum(dtype, length, tmp_path):
    def build(a, b):
        most, capped = (b < a).where(a, b), (a < 99).where(a, 99)
        return most, most.eq(a), (b < a).where(a - b, b - a), (capped < 0).where(0, capped), a >> b

    a, b = np.random.default_rng(0).integers(-(2**15), 2**15, (2, length)).astype(dtype)
    target = replace(H100, cores=1, threads_per_core=256)
    check(build, a, b, target=target)
    ptx = ptx_of(trace(build, a, b), target)
    assert not re.search(r"(max|min)\S*\.[su]16", ptx)
    assemble(ptx, target, tmp_path)


@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((100_003, 3), 0), ((5, 100_003), 1)])
def test_the_error_of_a_sum_does_not_grow(shape, axis):
    tenths = np.full(shape, 0.1, np.float32)
    function = trace(lambda x: (ops.sum(x, axis=axis), ops.cumulative_sum(x, axis=axis)), tenths)
    total, running = run(job_for(function, SMALL), [tenths])
    np.testing.assert_allclose(total, tenths.sum(axis, np.float64), rtol=1e-6)
    np.testing.assert_allclose(running, tenths.cumsum(axis, np.float64), rtol=1e-6)


@pytest.mark.parametrize("n", [1, 31, 256, 1025])
def test_run_time_sizes(n):
    def build(x, y):
        return ops.softmax(x, 1), ops.sum(y, axis=0), y * 2, ops.cumulative_sum(x, axis=1)

    function, arrays = function_of(build, (5, size("n", 1)), (size("n", 1), 12)), [randn(5, n), randn(n, 12)]
    assert_close(run(job_for(function, H100), arrays, {"n": n}), expected(function, arrays, {"n": n}))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
@pytest.mark.parametrize(("places", "count"), [(3, 5000), (300, 1000), (5000, 300)])
def test_scatters_that_collide(dtype, places, count):
    numbers = np.random.default_rng(places)
    index, values = numbers.integers(0, min(places, 100), count), numbers.uniform(0, 200, count).astype(dtype)
    base = np.arange(places).astype(dtype)
    check(lambda *a: (ops.scatter(*a), ops.scatter_add(*a)), base, index, values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("places", [10, 1000])
def test_a_scatter_adds_any_floats_closely(dtype, places):
    limits = np.finfo(dtype)
    rows = [[1e30, 1e30, -1e30], [1e-30, 3e-30, -7e-31], [limits.smallest_subnormal] * 3, [limits.max, -limits.max, 0]]
    rows += [
        [np.inf, 1, 2],
        [np.inf, -np.inf, 0],
        [-np.inf, 5, -np.inf],
        [np.nan, 1, 1],
        [1, limits.eps / 2, limits.eps / 2],
    ]
    values, index = np.array(rows, dtype).ravel(), np.repeat(np.arange(len(rows)), 3)
    function = trace(lambda i, x: ops.scatter_add(ops.zeros(places, dtype=x.dtype), i, x), index, values)
    (found,) = run(job_for(function, SMALL), [index, values])
    wanted = values.reshape(-1, 3).sum(1, np.longdouble).astype(dtype)
    np.testing.assert_allclose(found[: len(rows)], wanted, rtol=limits.eps / 2)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize("row", [(2,), (8,), (3, 5)])
def test_rows_are_added_whether_or_not_they_have_rivals(dtype, row):
    numbers = np.random.default_rng(0)
    index, values = numbers.integers(-40, 40, 60) * 5, numbers.uniform(0, 200, (60, *row)).astype(dtype)
    index[-1] = index[0]
    if dtype != "uint8":
        values[::3, 0], values[1::9, 1] = np.inf, np.nan

    def build(base, index, values):
        index = ops.broadcast_to(ops.reshape(index, (60, *(1 for _ in row))), values.shape)
        return ops.scatter_add(base, index, values, axis=0)

    arrays = numbers.uniform(0, 200, (200, *row)).astype(dtype), index, values
    check(build, *arrays)
    stores = (each for kernel in kernels_of(trace(build, *arrays)) for each in kernel.body.src)
    assert all(each.mask is not TRUE for each in stores if each.arg.atomic is Ops.ADD)


def test_a_histogram_and_an_embeddings_gradient_take_many_threads():
    for base, shape in (((256,), (10**6,)), ((50_000, 64), (8192, 64))):
        params = param(0, base), param(1, shape, dtypes.int64), param(2, shape)
        for kernel in kernels_of(Function(params, (ops.scatter_add(*params, axis=0),))):
            assert not any(store.arg.ordered for store in kernel.body.src)


@pytest.mark.parametrize(("length", "held"), [(1000, []), (100_000, [3])])
def test_a_thread_takes_a_whole_stack_only_if_every_multiprocessor_keeps_a_warp(length, held):
    (kernel,) = kernels_of(function_of(lambda x: ops.stack([x + 1, x * x, ops.exp(x)]), (length,)))
    assert [loop.count for loop in kernel.schedule.loops if loop.kind is Kind.UPCAST] == held


def test_many_reductions_share_their_shared_memory():
    def build(x):
        return sum(ops.max(x * n, axis=0) for n in range(2, 12))

    check(build, randn(64, 512))
    (kernel,) = kernels_of(function_of(build, (64, 80_000)))
    assert emit_kernel(build_tiles(kernel, H100, VERIFY), "k", H100).scratch_bytes <= 4096


@pytest.mark.parametrize(
    "build",
    [lambda x, y: ops.divide(x, ops.sum(y)), lambda x, y: ops.subtract(top := ops.max(x, axis=1), ops.sum(top))],
    ids=["a small sum scales a large array", "a sum of long reductions"],
)
def test_one_result_does_not_leave_the_rest_to_one_block(build):
    for kernel in kernels_of(function_of(build, (2000, 5000), (100,))):
        if any(load.src[0].arg.size == 10**7 for load in kernel.loads):
            assert build_tiles(kernel, H100, VERIFY).tasks >= H100.cores


def test_all_pairs():
    def gravity(position, mass):
        offset = ops.subtract(ops.reshape(position, (1, -1, 3)), ops.reshape(position, (-1, 1, 3)))
        pull = ops.multiply(mass, ops.rsqrt(ops.sum(offset * offset, axis=2) + 0.01))
        return ops.sum(ops.multiply(offset, ops.reshape(pull, (*pull.shape, 1))), axis=1)

    check(gravity, randn(301, 3), randn(301))
    assert "ld.global.v" in ptx_of(function_of(gravity, (9001, 3), (9001,)))


@pytest.mark.parametrize("seed", range(40))
def test_random_schedules(seed):
    program, choose = Program(1000 + seed), Random(seed).choice

    def rescheduled(kernel, target):
        walks = [loop for loop in kernel.schedule.loops if loop.kind in (Kind.THREAD, Kind.SERIAL, Kind.REDUCE)]
        axes = Axes(kernel)
        for _ in range(0 if kernel.schedule.contract else 50):
            group, pieces = choose([2, 8, 64]), [Loop(axis, Kind.UPCAST, choose([1, 2, 3, 4])) for axis in axes.all]
            pieces += (
                Loop(a, *((Kind.LOCAL, choose([2, 8, 32])) if a in axes.rows else (Kind.GROUP, group)))
                for a in axes.all
            )
            vectors = [Loop(axis, Kind.VECTOR, choose([2, 4])) for axis in axes.all]
            loops = [loop for loop in [*sorted(pieces, key=lambda _: choose(range(99))), *vectors] if choose([0, 1])]
            if not objection(axes, schedule := replace(kernel.schedule, loops=(*walks, *loops)), target):
                return replace(kernel, schedule=schedule)
        return kernel

    def revise(plan, target):
        return plan.with_steps(rescheduled(s, target) if isinstance(s, Kernel) else s for s in plan.steps)

    job = replace(job_for(program.function, H100), revise=revise)
    assert_close(run(job, program.arrays), expected(program.function, program.arrays))


def normalized(x, residual, weight):
    return ops.layer_norm(x + residual, x.shape[-1:], weight, weight)


def test_a_row_is_read_once_in_whole_vectors():
    function = function_of(normalized, (9000, 4096), (9000, 4096), (4096,), dtype=dtypes.bfloat16)
    (kernel,) = kernels_of(function)
    ptx, vectors = ptx_of(function), 4096 // 8 // kernel.schedule.threads
    accesses = re.findall(r"(ld|st)\.global\.(v4\.b32|v2\.b64)", ptx)
    assert [kind for kind, _ in accesses].count("ld") == 3 * vectors
    assert len(accesses) == 4 * vectors
    assert "cvt.rn.bf16x2.f32" in ptx


@pytest.mark.parametrize("build", [ops.softmax, ops.sum, ops.tanh, lambda x: ops.sum(x, axis=0)])
def test_float32_work_needs_no_float64(build):
    assert ".f64" not in ptx_of(function_of(build, (4000, 3001)))


FAMILIES = {
    "map": lambda x: (*(UOp(op, x.dtype, (x,) * (1 + (op.value > Ops.RSQRT.value))) for op in REFERENCES), x // 3),
    "transpose": lambda x: ops.pad(ops.matrix_transpose(x), 1),
    "rows": lambda x: (ops.softmax(x), ops.argmax(x, axis=0), ops.sum(x), ops.any(ops.greater(x, 0), axis=1)),
    "scan": lambda x: (ops.cumulative_sum(x, axis=0), ops.cumulative_sum(x, axis=1)),
    "scatter": lambda x: tuple(f(x, ops.astype(x, dtypes.int64), x, 0) for f in (ops.scatter, ops.scatter_add)),
}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16, dtypes.float64], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_ptx_assembles(family, dtype, target, tmp_path):
    ptx = ptx_of(function_of(FAMILIES[family], (40, 72), dtype=dtype), target)
    assert ".extern .func" not in ptx
    assemble(ptx, target, tmp_path)


@pytest.mark.parametrize(
    ("pieces", "reason"),
    [
        ([(0, Kind.GROUP, 32)], "r0 cannot be group"),
        ([(1, Kind.LOCAL, 32)], "r1 cannot be local"),
        ([(1, Kind.GROUP, 48)], "power of two"),
        ([(1, Kind.GROUP, 8)], "whole warps"),
        ([(0, Kind.LOCAL, 8), (1, Kind.GROUP, 256)], "at most 1024 threads"),
    ],
)
def test_illegal_threads(pieces, reason):
    (kernel,) = kernels_of(function_of(ops.softmax, (500, 300)))
    axes = {loop.axis.arg: loop.axis for loop in kernel.schedule.loops}
    walks = [loop for loop in kernel.schedule.loops if loop.kind in (Kind.THREAD, Kind.SERIAL)]
    loops = (*walks, *(Loop(axes[number], kind, count) for number, kind, count in pieces))
    with pytest.raises(ScheduleError, match=reason):
        check_schedule(kernel, replace(kernel.schedule, loops=loops), H100)
