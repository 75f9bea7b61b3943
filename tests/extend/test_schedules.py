"""Schedules by hand: what each edit does, the reasons for refusing one, and that any that is allowed is right."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad.engine.pipeline import Job, plan_function
from jitgrad.extend import ScheduleError, schedule, target_named
from jitgrad.ir.interpreter.numbers import from_storage, rounded, to_storage
from jitgrad.settings import Options, current_options
from jitgrad.tensor.transforms.jit import trace_function
from tests.engine.running import TARGETS, expected, run_native
from tests.gpu import sweeps


def arrays(*shapes, seed=0):
    return [np.random.default_rng([seed, n]).standard_normal(s).astype(np.float32) for n, s in enumerate(shapes)]


A, B = arrays((70, 50), (50, 45))
PROGRAMS = {
    "matmul": (lambda a, b: (a @ b).relu(), (37, 50), (50, 45)),
    "long": (lambda a, b: a.T @ b, (700, 9), (700, 19)),
    "batched": (lambda a, b: a @ b.mT, (3, 17, 20), (3, 33, 20)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (2, 3, 7, 9), (10, 3, 3, 3)),
    "transpose": (lambda a, b: a.T + b, (19, 34), (34, 19)),
    "softmax": (lambda a, b: (a + b).softmax(-1), (5, 7, 41), (7, 1)),
    "sums": (lambda a, b: (a * b).sum(axis=(0, 2)), (6, 11, 35), (6, 1, 35)),
    "argmax": (lambda a, b: (a + b).argmax(axis=0), (21, 18), (18,)),
    "scan": (lambda a, b: jg.cumulative_sum(a + b, axis=1), (9, 40), (40,)),
    "scatter": (jg.grad(lambda a, b: (a[(b[:, 0] * 2).astype(jg.int32)] * b).sum()), (9, 12), (25, 12)),
}


def random_edit(nest, generator):
    choice, axis, gpu = generator.choice, generator.choice(list(nest.extents)), nest.target.is_gpu
    edits = [
        lambda: nest.tile(axis, choice([1, 5, 16, 32, 48, 64])),
        lambda: nest.reorder(*generator.sample(list(nest.extents), min(2, len(nest.extents)))),
        lambda: nest.parallel(axis),
        lambda: nest.parallel(axis, choice([32, 64, 16]) if gpu else None),
        lambda: nest.vectorize(axis, choice([None, 2, 4, 8])),
        lambda: nest.vectorize(nest.axes[-1]),
        lambda: nest.unroll(axis, choice([2, 3])),
        lambda: nest.cache_read(choice(nest.inputs or "x"), choice(["block", "row", "program"]), choice([None, axis])),
        lambda: nest.cache_write(choice([None, axis])),
        lambda: nest.pipeline(choice([2, 2, 3, 5])),
        lambda: nest.fuse(*generator.choices(list(nest.extents), k=2)),
    ]
    choice(edits)()


def at_random(seeds):
    def edit(nest):
        for seed in seeds if nest.axes else ():
            random_edit(nest, random.Random(seed))

    return schedule(edit)


def job_of(function, inputs, target, passes):
    with jg.options(device="cpu"):
        traced = trace_function(function, inputs, {})[0]
    return Job(traced, target, Options(verify=1, passes=passes))


def assert_right(job, tolerance=1e-5):
    """A GPU's kernels run on the card if there is one, and otherwise in the interpreter."""
    params = job.function.params
    values = [rounded(array, p.dtype) for array, p in zip(arrays(*(p.shape for p in params)), params, strict=True)]
    stored = [to_storage(array, p.dtype) for array, p in zip(values, params, strict=True)]
    (found,), (wanted,) = (sweeps.run if job.target.is_gpu else run_native)(job, stored), expected(job.function, values)
    found = from_storage(found, job.function.results[0].dtype)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def gpu():
    card = target_named("cuda") if current_options().device == "cuda" else sweeps.SMALL
    return card if card.is_gpu else sweeps.SMALL


def walk(name, seed, target):
    """Edits are added one by one, and each is kept if the schedule is still allowed."""
    (function, *shapes), generator, seeds = PROGRAMS[name], random.Random(f"{name}{seed}"), []
    job = job_of(function, arrays(*shapes), target, ())
    for _ in range(12):
        longer = [*seeds, generator.random()]
        with suppress(ScheduleError):
            plan_function(replace(job, options=Options(passes=at_random(longer))))
            seeds = longer
    assert_right(replace(job, options=Options(verify=1, passes=at_random(seeds))))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_allowed_is_right(name, seed):
    walk(name, seed, [*TARGETS.values(), gpu()][seed])


def loops(edit, target="avx2", function=jg.matmul, inputs=(A, B)):
    with jg.options(passes=schedule(edit)):
        return jg.inspect_ir(function, *inputs, target=target)


def test_the_edits_give_the_loops():
    def blocked(nest):
        (i, j), (k,) = nest.axes, nest.reduced
        assert nest.extents == {i: 70, j: 45, k: 50} and nest.is_contraction
        nest.tile(i, 12).tile(j, 32).tile(k, 25).reorder(j, i).parallel(j).cache_read(nest.inputs[1]).cache_write()
        nest.vectorize(j).unroll(j, 2).unroll(i, 6)

    text = loops(blocked)
    assert "kernel r_2_6_2_2_2_25_6_2_8:" in text and text.count("for each block") == 2


def test_fusing_leaves_one_loop():
    def flat(nest):
        nest.vectorize(nest.fuse(*nest.axes), 4)

    assert "kernel e_875_4:" in loops(flat, function=lambda a: a.T + 1, inputs=(A,))


def test_a_kernel_that_is_left_alone_keeps_its_schedule():
    assert loops(lambda nest: None) == jg.inspect_ir(jg.matmul, A, B, target="avx2")


@pytest.mark.parametrize(("dtype", "units", "tolerance"), [("float32", "thread", 1e-5), ("bfloat16", "warp", 2**-7)])
@pytest.mark.parametrize("slots", [2, 3])
def test_a_pipeline_on_a_gpu(dtype, units, tolerance, slots):
    edit = schedule(lambda nest: nest.tile("i0", 64).tile("i1", 32).pipeline(slots, units))
    job = job_of(jg.matmul, [jg.Tensor(x, dtype) for x in (A, B)], gpu(), edit)
    (kernel,) = plan_function(job).kernels()
    assert [kernel.schedule.block(axis) for axis in kernel.body.src[0].bound_ranges] == [64, 32]
    assert (kernel.schedule.pipeline.slots, kernel.schedule.pipeline.dots.value) == (slots, units)
    assert_right(job, tolerance)


@pytest.mark.cpu_only
def test_a_schedule_runs_under_jit():
    edit = schedule(lambda nest: nest.vectorize("i1").unroll("i0", 4).parallel("i0").pipeline())
    np.testing.assert_allclose(jg.jit(jg.matmul, passes=edit)(A, B).numpy(), A @ B, atol=1e-4)


@pytest.mark.parametrize(
    ("edit", "target", "reason"),
    [
        (lambda n: n.tile("j", 4), "avx2", r"no axis 'j' in LoopNest\(i0=70, i1=45, k0=50"),
        (lambda n: n.unroll("i0", 0), "avx2", "from 1 up"),
        (lambda n: n.parallel("k0"), "avx2", "k0 is reduced"),
        (lambda n: n.parallel("i0", threads=32), "avx2", "only a GPU"),
        (lambda n: n.vectorize("i1", 6), "avx2", "power of two"),
        (lambda n: n.vectorize("i1").vectorize("k0"), "avx2", "i1 and k0 meet"),
        (lambda n: n.vectorize("i1").tile("i1", 12), "avx2", "12 along i1 is no multiple of the 8"),
        (lambda n: n.reorder("k0", "i0"), "avx2", "runs inside"),
        (lambda n: n.reorder("i0", "i0"), "avx2", "named twice"),
        (lambda n: n.fuse("i1", "k0"), "avx2", "same results or reductions"),
        (lambda n: n.unroll("i0", 2).fuse("i0", "i1"), "avx2", "before the other edits"),
        (lambda n: n.cache_write(), "avx2", "only a contraction with a vector"),
        (lambda n: n.cache_read("b"), "avx2", "the inputs are x0, x1"),
        (lambda n: n.cache_read("x0", "l2"), "avx2", "expected 'program' or 'block' or 'row'"),
        (lambda n: n.pipeline(3), "avx2", "at most 2 slots"),
        (lambda n: n.unroll("i0", 70).unroll("i1", 45), "avx2", "too much code"),
        (lambda n: n.tile("i0", 24).pipeline(), "sm_80", "the nearest tiles of i0 x i1 x k0: "),
        (lambda n: n.pipeline(3, "warp"), "sm_80", "no such pipeline"),
        (lambda n: n.pipeline(1), "sm_80", "the fewest is 2"),
        (lambda n: n.pipeline(500), "sm_80", "bytes of shared memory"),
        (lambda n: n.parallel("i0", threads=8), "sm_80", "whole warps"),
    ],
)
def test_reasons(edit, target, reason):
    with pytest.raises(ScheduleError, match=reason):
        loops(edit, target)
