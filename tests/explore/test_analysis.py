"""`analyze` counts what can be counted by hand, for any target, and runs nothing."""

from dataclasses import replace

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, engine
from jitgrad.explore.tables import format_lines, scaled
from jitgrad.extend import register_target, target_named
from jitgrad.gpu.targets import TARGETS, occupancy
from jitgrad.ir.uop import Origin

pytestmark = pytest.mark.cpu_only


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


ROWS = 37 * 101
BY_HAND = {
    "add": (lambda x, y: x + y, [ones(37, 101)] * 2, ROWS, 3 * 4 * ROWS),
    "multiply-add": (lambda x, y: x * y + 2, [ones(37, 101), ones(101)], 2 * ROWS, 4 * (2 * ROWS + 101)),
    "float64": (lambda x: x.exp(), [ones(37, 101, dtype=np.float64)], ROWS, 2 * 8 * ROWS),
    "integers": (lambda x: x * 3, [ones(37, 101, dtype=np.int16)], 0, 2 * 2 * ROWS),
    "sum": (lambda x: x.sum(axis=1), [ones(37, 101)], ROWS, 4 * (ROWS + 37)),
    "argmax": (lambda x: x.argmax(axis=1), [ones(37, 101)], ROWS, 4 * ROWS + 8 * 37),
    "slice": (lambda x: x[:5] * 2, [ones(37, 101)], 505, 2 * 4 * 505),
    "neighbours": (lambda x: x[1:] - x[:-1], [ones(500)], 499, 4 * (500 + 499)),
    "transpose": (lambda x: x.T, [ones(37, 101)], 0, 2 * 4 * ROWS),
    "matmul": (lambda a, b: a @ b, [ones(24, 40), ones(40, 32)], 2 * 24 * 40 * 32, 4 * (960 + 1280 + 768)),
    "softmax": (  # a maximum, a difference, an exponential, a sum and a quotient
        lambda x: (weights := (x - x.max(axis=1, keepdims=True)).exp()) / weights.sum(axis=1, keepdims=True),
        [ones(37, 101)],
        5 * ROWS,
        2 * 4 * ROWS,
    ),
}


@pytest.mark.parametrize("target", ["avx2", "neon", "sm_80"])
@pytest.mark.parametrize("name", BY_HAND)
def test_counts(name, target):
    function, arguments, flops, moved = BY_HAND[name]
    (kernel,) = jg.analyze(function, *[each.copy() for each in arguments], target=target).kernels
    assert (kernel.flops, kernel.bytes, kernel.intensity) == (flops, moved, flops / moved)


@pytest.mark.parametrize("target", ["avx512", "sm_90a"])
def test_a_convolution(target):
    analysis = jg.analyze(F.conv2d, ones(2, 3, 20, 20), ones(16, 3, 5, 5), target=target)
    assert analysis.flops == 2 * (2 * 16 * 16 * 16) * (3 * 5 * 5)


def test_a_group_counts_all_its_blocks_and_none_of_its_scratch():
    heads, length, depth = 4, 1000, 64
    arguments = [ones(heads, length, depth) for _ in range(3)]
    analysis = jg.analyze(lambda q, k, v: (q @ k.mT).relu() @ v, *arguments, target="avx2")
    (group,) = [kernel for kernel in analysis.kernels if " x " in kernel.name]
    assert group.flops == heads * length * length * (4 * depth + 1)
    assert 4 * arguments[0].nbytes <= group.bytes < 4.1 * arguments[0].nbytes  # panels are padded


def test_dynamic_axes_count_at_the_size_of_the_call():
    function = jg.jit(lambda x: x * 3, dynamic_axes={"x": {0: "rows"}})
    assert [jg.analyze(function, ones(rows, 7)).flops for rows in (5, 90)] == [35, 630]


@pytest.mark.parametrize("target", ["avx2", "sm_90a"])
def test_bounds(target):
    def bound(function, *arguments):
        return max(jg.analyze(function, *arguments, target=target).kernels, key=lambda kernel: kernel.flops).bound

    big = np.broadcast_to(np.float32(1), (2048, 2048))
    assert bound(lambda x: x @ x, big) == "compute"
    assert bound(lambda x: x + 1, big) == "memory"
    assert bound(lambda x: x.sin().exp().tanh().log().cos(), big) == "compute"  # though it is only five FLOPs
    assert bound(lambda x: x + 1, ones(8)) == "latency"


def test_an_h100_has_its_published_peaks():
    analysis = jg.analyze(lambda x: x @ x, ones(1024, 1024, dtype=np.float16), target="sm_90a")
    peaks, (kernel,) = analysis.roofline.peaks, analysis.kernels
    assert [round(peaks[each] / 1e12) for each in ("float32", "float64")] == [67, 33]
    assert kernel.precision == "tensor cores" and kernel.least_seconds == kernel.flops / peaks["tensor cores"]


def test_weights_that_fit_the_cache_singly_but_not_together_come_from_memory():
    def levels(layers):
        def network(x, weights):
            for weight in weights:
                x = (weight @ x).relu()
            return x

        analysis = jg.analyze(network, ones(200), [ones(200, 200) for _ in range(layers)], target="avx2")
        return {kernel.level.name for kernel in analysis.kernels}

    assert (levels(2), levels(14)) == ({"L2"}, {"memory"})


def test_a_registered_target_has_its_own_roofline():
    register_target(replace(target_named("avx2"), name="slow-clock", hertz=2e6, cores=1))
    (kernel,) = jg.analyze(lambda x: x + 1, ones(1 << 20), target="slow-clock").kernels
    assert kernel.least_seconds == pytest.approx((1 << 20) / 64e6)
    assert kernel.bound == "compute"


def test_nothing_is_compiled_or_changed_and_the_table_has_it_all():
    state = Tensor(ones(13, 1001))

    def step(x):
        state.assign(state + x)

    before = replace(engine.statistics)
    analysis = jg.analyze(step, ones(1001), target="avx2")
    assert engine.statistics == before and state.numpy().max() == 1
    (kernel,) = analysis.kernels
    assert kernel.lines == (Origin(__file__, step.__code__.co_firstlineno + 1),) and "new value" in kernel.reason
    row = str(analysis).splitlines()[2].split()
    assert row[:7] + row[-1:] == [kernel.name, format_lines(kernel.lines), "13", "k", "108", "kB", "0.12", "memory"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown target 'z80'"):
        jg.analyze(abs, ones(3), target="z80")
    with pytest.raises(TypeError, match="expected a function"):
        jg.analyze(ones(3))
    assert jg.analyze(lambda x: x, ones(3)).flops == 0


@pytest.mark.parametrize(("number", "text"), [(0, "0 s"), (999.7, "1 ks"), (0.01234, "12.3 ms"), (2e-11, "0.02 ns")])
def test_scaled(number, text):
    assert scaled(number, "s") == text


@pytest.mark.parametrize(
    ("target", "threads", "registers", "shared", "warps"),
    [
        ("sm_90a", 256, 32, 0, 64),
        ("sm_90a", 256, 33, 0, 48),  # 33 registers take as much as 40
        ("sm_90a", 32, 16, 0, 32),  # 32 blocks at most
        ("sm_90a", 384, 168, 0, 12),
        ("sm_90a", 128, 32, 114 << 10, 4),  # the driver's kilobyte keeps a second block out
        ("sm_90a", 128, 32, 113 << 10, 8),
        ("sm_75", 128, 64, 32 << 10, 8),
    ],
)
def test_occupancy(target, threads, registers, shared, warps):
    assert occupancy(TARGETS[target], threads, registers, shared) == warps * 32 / TARGETS[target].threads_per_core
