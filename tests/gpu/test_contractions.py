"""A GPU's contractions: each unit and each way into shared memory, on ragged, transposed and computed operands."""

import re
from dataclasses import replace

import numpy as np
import pytest

from jitgrad.autodiff import gradients
from jitgrad.engine.pipeline import plan_function
from jitgrad.errors import CompilerError, ScheduleError
from jitgrad.gpu.heuristics.contract import TILINGS, PipelinePlanner
from jitgrad.gpu.targets import TARGETS
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import size
from jitgrad.ir.interpreter.numbers import from_storage, rounded, to_storage
from jitgrad.ops.elementwise import exp
from jitgrad.ops.linalg import matmul
from jitgrad.ops.manipulation import matrix_transpose
from jitgrad.ops.neural.activations import relu
from jitgrad.ops.neural.convolution import conv2d
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.legality import check_schedule
from jitgrad.schedule.loops import Copies, Dots, Kind
from jitgrad.schedule.ranges import points
from jitgrad.tile.pipelined.feeds import Ring
from tests.engine.running import job_for
from tests.gpu.products import assemble, check, function_of, pipelines, ptx_of, small
from tests.gpu.sweeps import run

HOPPER = small("sm_90a")
UNITS = [(Dots.THREAD, dtypes.float32), (Dots.WARP, dtypes.float16), (Dots.GROUP, dtypes.bfloat16)]


def forced(dots, fits=lambda tiling: True, paired=False):
    """A revision that gives each contraction the best of some tilings."""

    def revise(plan, target):
        def scheduled(kernel):
            if not (found := Axes(kernel).contraction):
                return kernel
            planner = PipelinePlanner(kernel, found, target, frozenset(), True)
            choices = (each for each in planner.choices() if (each.tiling.dots, each.paired) == (dots, paired))
            return replace(kernel, schedule=planner.schedule(next(each for each in choices if fits(each.tiling))))

        return plan.with_steps(map(scheduled, plan.steps))

    return revise


@pytest.mark.parametrize(("dots", "dtype"), UNITS)
@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(136, 264, 72), (37, 75, 43)], ids=["aligned", "odd"])
def test_every_layout_of_ragged_operands(dots, dtype, turned, sizes):
    def build(*operands):
        return matmul(*(matrix_transpose(x) if flag else x for x, flag in zip(operands, turned, strict=True)))

    shapes = [shape[::-1] if flag else shape for shape, flag in zip((sizes[:2], sizes[1:]), turned, strict=True)]
    check(build, shapes, dtype, HOPPER, forced(dots))


@pytest.mark.parametrize(
    ("tiling", "dtype"),
    [(each, dtype) for dots, dtype in UNITS for each in TILINGS[dots][:: 1 if dots is Dots.GROUP else 3]],
    ids=lambda each: "-".join(map(str, each[1:])) if isinstance(each, tuple) else each.name,
)
def test_tilings(tiling, dtype):
    depth = 3 * tiling.depth + 8 if tiling.dots is not Dots.THREAD else tiling.depth + 4
    shapes = [(tiling.height + 3, depth), (depth, tiling.width + 8)]
    check(matmul, shapes, dtype, HOPPER, forced(tiling.dots, tiling.__eq__))


@pytest.mark.parametrize(("dots", "dtype"), UNITS)
def test_batches_with_work_before_and_after(dots, dtype):
    def build(a, b, c):
        product = matmul(relu(a), b)
        return exp(product * 0.125) + c, product

    check(build, [(3, 40, 72), (3, 72, 48), (3, 40, 48)], dtype, HOPPER, forced(dots))


@pytest.mark.parametrize(("dots", "dtype"), UNITS)
def test_convolution(dots, dtype):
    def build(image, weight):
        return conv2d(image, weight, stride=(2, 1), padding=1)

    check(build, [(2, 8, 9, 7), (24, 8, 3, 3)], dtype, HOPPER, forced(dots))


@pytest.mark.parametrize(("dots", "dtype"), UNITS)
@pytest.mark.parametrize(("rows", "depth"), [(70, 150), (1, 0)])
def test_run_time_sizes(dots, dtype, rows, depth):
    shapes, given = [(size("m"), size("k")), (size("k"), 40)], [(rows, depth), (depth, 40)]
    check(matmul, shapes, dtype, HOPPER, forced(dots), {"m": rows, "k": depth}, given)


def test_blocks_take_tiles_in_turn_and_in_bands():
    job = check(
        matmul, [(600, 136), (136, 72)], dtypes.bfloat16, HOPPER, forced(Dots.GROUP, lambda t: t[1:3] == (64, 32))
    )
    assert [pipeline.blocks for pipeline in pipelines(job)] == [2]


@pytest.mark.parametrize("turned", [False, True])
def test_pairs_of_blocks_share_the_right_operand(turned):
    def build(a, b):
        return matmul(a, matrix_transpose(b) if turned else b)

    shapes = [(300, 328), (264, 328) if turned else (328, 264)]
    job = check(build, shapes, dtypes.bfloat16, small("sm_90a", 4), forced(Dots.GROUP, paired=True))
    assert "multicast" in ptx_of(job)[0]


def test_misaligned_operands_are_packed_for_the_copy_engine():
    job = check(matmul, [(515, 67), (67, 513)], dtypes.bfloat16, HOPPER, forced(Dots.GROUP))
    assert len(plan_function(job).steps) == 3
    assert "cp.async.bulk.tensor" in ptx_of(job)[0]


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16])
def test_a_skinny_product_is_split(dtype):
    job = check(matmul, [(16, 4200), (4200, 16)], dtype, small("sm_90a", 4))
    assert (len(plan_function(job).steps), len(pipelines(job))) == (2, 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dots": Dots.WARP}, "cannot multiply these operands by warp"),
        ({"copies": Copies.BOXES}, "has no boxes"),
        ({"slots": 1}, "the fewest is 2"),
        ({"paired": True}, "run in pairs"),
    ],
)
def test_pipelines_that_do_not_fit_are_refused(change, reason):
    (kernel,) = plan_function(job_for(function_of(matmul, [(64, 64)] * 2, dtypes.float32), HOPPER)).steps
    with pytest.raises(ScheduleError, match=reason):
        check_schedule(kernel, replace(kernel.schedule, pipeline=replace(kernel.schedule.pipeline, **change)), HOPPER)


def test_a_long_sum_runs_in_blocks():
    check(matmul, [(32, 1100), (1100, 32)], dtypes.float32, HOPPER, forced(Dots.THREAD, lambda t: t.shares == 1))


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.int32, dtypes.int64, dtypes.float64, dtypes.bfloat16])
@pytest.mark.parametrize("name", ["sm_75", "sm_90a"])
def test_other_types_and_older_cards(dtype, name):
    assert pipelines(check(matmul, [(35, 40), (40, 36)], dtype, small(name)))


@pytest.mark.parametrize(
    ("name", "dtype", "dots", "copies", "instruction"),
    [
        ("sm_75", dtypes.float16, Dots.THREAD, Copies.PLAIN, "fma.rn.f32"),
        ("sm_80", dtypes.float16, Dots.WARP, Copies.ASYNC, "mma.sync"),
        ("sm_90a", dtypes.float32, Dots.THREAD, Copies.ASYNC, "cp.async.cg"),
        ("sm_90a", dtypes.bfloat16, Dots.GROUP, Copies.BOXES, "wgmma.mma_async"),
    ],
)
def test_large_products_take_the_best_units_and_assemble(name, dtype, dots, copies, instruction, tmp_path):
    job = job_for(function_of(matmul, [(3001, 2904), (2904, 3112)], dtype), TARGETS[name])
    assert [(each.dots, each.copies) for each in pipelines(job)] == [(dots, copies)]
    (ptx,) = ptx_of(job)
    assert instruction in ptx
    assert "tf32" not in ptx
    report = assemble(ptx, job.target, tmp_path)
    assert "Performance Loss" not in report
    assert all(int(count) <= 16 for count in re.findall(r"(\d+) bytes spill", report))  # an address or two, no sums


@pytest.mark.parametrize(("dots", "dtype"), UNITS)
def test_the_interpreter_sees_a_slot_that_is_refilled_too_soon(dots, dtype, monkeypatch, request):
    if request.config.getoption("device") == "cuda":
        pytest.skip("only the interpreter reports races")
    monkeypatch.setattr(Ring, "_meet", lambda ring, pending: None)
    with pytest.raises(CompilerError, match=r"race|before it is written"):
        check(matmul, [(64, 1024), (1024, 64)], dtype, HOPPER, forced(dots))


@pytest.mark.parametrize("dots", [Dots.WARP, Dots.GROUP])
def test_a_long_sum_with_a_float32_result_runs_in_blocks(dots):
    def build(a, b):
        return matmul(a.cast(dtypes.float32), b.cast(dtypes.float32))

    job = check(build, [(70, 1000), (1000, 40)], dtypes.bfloat16, HOPPER, forced(dots))
    assert all(kernel.schedule.stage_of(kernel.folds[0]) for kernel in plan_function(job).kernels())


@pytest.mark.parametrize(("dtype", "tolerance"), [(dtypes.float32, 5e-6), (dtypes.float16, 2**-11)], ids=str)
@pytest.mark.parametrize("depth", [70_000, pytest.param(1 << 23, marks=pytest.mark.needs_card)])
def test_the_error_does_not_grow_with_a_run_time_depth(dtype, tolerance, depth):
    job = job_for(function_of(matmul, [(16, size("n")), (size("n"), 16)], dtype), HOPPER)
    left, right = (rounded(np.full(shape, 0.06, np.float32), dtype) for shape in ((16, depth), (depth, 16)))
    (found,) = run(job, [to_storage(left, dtype), to_storage(right, dtype)], {"n": depth})
    np.testing.assert_allclose(from_storage(found, dtype), depth * float(left[0, 0]) ** 2, rtol=tolerance)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize(("channels", "side"), [(32, 24), (512, 6)], ids=["a large image", "a split sum"])
def test_a_convolution_and_its_weights_gradient_read_whole_vectors(dtype, channels, side):
    def build(image, weight):
        leaf = UOp(Ops.LEAF, dtype, (weight,), object())
        result = conv2d(image, leaf, padding=1)
        return result, *(gradients([result], [result], [leaf]) if side > 6 else ())

    job = check(build, [(1, channels, side, side), (32, channels, 3, 3)], dtype, small("sm_90a", 16))
    kernels = [kernel for kernel in plan_function(job).kernels() if kernel.schedule.pipeline]
    assert len(kernels) == 1 + (side > 6)
    for kernel in kernels:
        planner = PipelinePlanner(kernel, Axes(kernel).contraction, job.target, frozenset(), False)
        windows = max((0, 1), key=lambda side: len(planner.operands[side].ranges))
        assert planner.sources[windows].aligned >= 16


@pytest.mark.parametrize(("dtype", "transformed"), [(dtypes.float32, True), (dtypes.bfloat16, False)], ids=str)
def test_wide_convolutions_take_winograds_products_unless_tensor_cores_run_them(dtype, transformed):
    def build(*arrays):
        leaves = [UOp(Ops.LEAF, dtype, (each,), object()) for each in arrays]
        result = conv2d(*leaves, padding=1)
        return result, *gradients([result], [result], leaves)

    job = job_for(function_of(build, [(8, 128, 28, 28), (128, 128, 3, 3)], dtype), TARGETS["sm_90a"])
    kernels = list(plan_function(job).kernels())
    work = [points(kernel.folds[0].src[0].ranges) for kernel in kernels if kernel.schedule.pipeline]
    assert len(work) == 3 and all((each < 8 * 28 * 28 * 128 * 128 * 9 // 3) == transformed for each in work)
    whole_tiles = [kernel for kernel in kernels if len(kernel.schedule.axes(Kind.UPCAST)) == 2 and not kernel.folds]
    assert not transformed or len(whole_tiles) >= 6
