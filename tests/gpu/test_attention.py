"""Attention and its gradients on a GPU: right on each unit, and with no buffer of scores."""

import numpy as np
import pytest

from jitgrad.autodiff import gradients
from jitgrad.engine.pipeline import plan_function
from jitgrad.gpu.heuristics import attention as heuristics
from jitgrad.gpu.targets import TARGETS
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import size, upper
from jitgrad.ops import nodes
from jitgrad.ops.linalg import matmul
from jitgrad.ops.manipulation import matrix_transpose
from jitgrad.ops.neural.activations import softmax
from jitgrad.ops.neural.attention import scaled_dot_product_attention as attention
from jitgrad.schedule.loops import Dots, Kind
from jitgrad.tile.pipelined import attention as tiles
from tests.engine.running import job_for, trace
from tests.gpu.products import assemble, check, function_of, pipelines, ptx_of, small
from tests.gpu.sweeps import kernels_of, run

UNITS = [
    ("sm_90a", dtypes.float32, Dots.THREAD),
    ("sm_80", dtypes.float16, Dots.WARP),
    ("sm_90a", dtypes.bfloat16, Dots.GROUP),
]
on_each_unit = pytest.mark.parametrize(("name", "dtype", "dots"), UNITS, ids=[dots.value for *_, dots in UNITS])


@pytest.fixture(autouse=True)
def short_rows_on_warpgroups(monkeypatch):
    monkeypatch.setattr(heuristics, "LONG_ROW", 0)


def with_gradients(**options):
    def build(query, key, value, seed):
        leaves = [UOp(Ops.LEAF, each.dtype, (each,), object()) for each in (query, key, value)]
        result = attention(*leaves, **options)
        return *gradients([result], [seed], leaves), result

    return build


def largest_buffer(job):
    return max(upper(memory.arg.size) for step in plan_function(job).steps for memory in step.writes)


def assert_one_kernel(job, dots):
    assert [each.dots for each in pipelines(job)] == [dots]
    assert len(plan_function(job).steps) == 1


@on_each_unit
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "features", "width"), [(150, 300, 64, 64), (70, 37, 40, 24), (130, 256, 96, 128)]
)
def test_forward(name, dtype, dots, causal, queries, keys, features, width):
    shapes = [(queries, features), (keys, features), (keys, width)]
    assert_one_kernel(check(lambda *x: attention(*x, is_causal=causal), shapes, dtype, small(name)), dots)


@on_each_unit
@pytest.mark.parametrize("kind", ["bool", "float", "hides a row"])
def test_masks(name, dtype, dots, kind):
    def build(query, key, value, mask):
        return attention(query, key, value, {"bool": mask < 1, "float": mask, "hides a row": mask < -2}[kind])

    assert_one_kernel(check(build, [(2, 70, 32), (2, 90, 32), (2, 90, 32), (70, 90)], dtype, small(name)), dots)


@on_each_unit
def test_a_band_of_keys_that_leaves_the_last_queries_none(name, dtype, dots):
    def build(query, key, value):
        distance = nodes.diagonals((400, 260))
        return attention(query, key, value, (distance <= 10) & (distance >= -70))

    assert_one_kernel(check(build, [(400, 32), (260, 32), (260, 32)], dtype, small(name)), dots)


@on_each_unit
def test_shared_heads_and_dropout(name, dtype, dots):
    def build(query, key, value):
        draw = (UOp.const(dtypes.uint64, 7), UOp.const(dtypes.uint64, 0))
        return attention(query, key, value, dropout_p=0.25, is_causal=True, enable_gqa=True, draw=draw)

    assert_one_kernel(check(build, [(4, 70, 32), (2, 70, 32), (2, 70, 32)], dtype, small(name)), dots)


@on_each_unit
def test_run_time_lengths(name, dtype, dots):
    shapes, given = [(2, size("n"), 32)] * 3, [(2, 141, 32)] * 3
    job = check(lambda *x: attention(*x, is_causal=True), shapes, dtype, small(name), None, {"n": 141}, given)
    assert_one_kernel(job, dots)


@on_each_unit
def test_keys_in_several_runs(name, dtype, dots, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_RUNS", 2)
    monkeypatch.setattr(tiles, "ROUNDED_RUN", 128)

    def band(query, key, value):
        distance = nodes.diagonals((400, 330))
        return attention(query, key, value, (distance <= 200) & (distance >= -30))

    check(band, [(400, 32), (330, 32), (330, 32)], dtype, small(name))
    check(with_gradients(is_causal=True), [(200, 32)] * 4, dtype, small(name))


@pytest.mark.parametrize(
    ("keys", "slope"), [(1 << 13, 0), *(pytest.param(1 << 22, slope, marks=pytest.mark.needs_card) for slope in (0, 1))]
)
def test_the_error_does_not_grow_with_the_keys(keys, slope):
    scores = np.linspace(0, slope, keys, dtype=np.float32)
    query, key = np.ones((16, 16), np.float32), np.outer(scores, np.eye(16, dtype=np.float32)[0])
    value = 0.1 + key
    job = job_for(trace(lambda *x: attention(*x, scale=1), query, key, value), TARGETS["sm_90a"])
    assert_one_kernel(job, Dots.THREAD)
    weights = np.exp(scores.astype(np.float64))
    np.testing.assert_allclose(run(job, [query, key, value])[0][0], weights @ value / weights.sum(), rtol=2e-6)


@on_each_unit
@pytest.mark.parametrize("causal", [False, True])
def test_gradients_keep_no_scores(name, dtype, dots, causal):
    shapes = [(230, 32), (300, 32), (300, 32), (230, 32)]
    job = check(with_gradients(is_causal=causal), shapes, dtype, small(name))
    assert [each.dots for each in pipelines(job)] == [dots] * 4
    assert largest_buffer(job) == 300 * 32


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16])
def test_gradients_of_short_sequences(dtype):
    check(with_gradients(is_causal=True), [(2, 40, 32)] * 4, dtype, small("sm_90a"))


def test_attention_written_by_hand():
    def build(query, key, value):
        scores = matmul(query, matrix_transpose(key)) * 0.2
        return matmul(softmax((nodes.diagonals(scores.shape) <= 0).where(scores, -1e9), -1), value)

    check(build, [(2, 70, 32)] * 3, dtypes.float32, small("sm_90a"))


@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name, dtype, _ in UNITS] + [("sm_75", dtypes.float16)])
def test_long_sequences_assemble(name, dtype, tmp_path):
    features = 64 if name == "sm_75" else 128
    job = job_for(function_of(with_gradients(is_causal=True), [(32, 3001, features)] * 4, dtype), TARGETS[name])
    assert largest_buffer(job) == 32 * 3001 * features
    for ptx in ptx_of(job)[: 4 if dtype is dtypes.bfloat16 else 1]:
        assert "Performance Loss" not in assemble(ptx, job.target, tmp_path)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
def test_stored_scores_have_the_bits_of_recomputed_ones(dtype, request):
    def build(query, key, value):
        leaf = UOp(Ops.LEAF, dtype, (value,), object())
        result = attention(query * 2.0**30, key, leaf)
        return gradients([result], [nodes.full(result.shape, 1, dtype)], [leaf])[0]

    shapes, target = [(260, 128)] * 3, TARGETS["sm_90a"]
    schedules = [kernel.schedule for kernel in kernels_of(function_of(build, shapes, dtype), target)]
    (stored,) = (each for each in schedules if each.contract)
    assert all(loop.count == 1 for loop in stored.loops if loop.kind is Kind.GROUP)
    if dtype is dtypes.bfloat16 or request.config.getoption("device") == "cuda":  # the other is slow to interpret
        check(build, shapes, dtype, target)


def test_huge_scores_do_not_overflow_in_16_bits():
    def build(query, key, value):
        return attention(query * 2.0**20, key * 2.0**20, value, scale=0.3)

    check(build, [(1, 64, 32)] * 3, dtypes.bfloat16, small("sm_90a", 4))
