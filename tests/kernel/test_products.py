"""`dot`, with each of a GPU's units, pipelined or not, and in a whole attention."""

from functools import partial

import numpy as np
import pytest

import jitgrad as jg
from benchmarks.tile_matmul import matmul_kernel
from jitgrad import kernel as k
from tests.kernel.running import as_arrays, check, ptx_of, randn


def matmul(a, b, tile, stages=3, threads=128):
    grid = k.ceil_div(a.shape[0], tile[0]), k.ceil_div(b.shape[1], tile[1])
    return matmul_kernel(a, b, k.Output((a.shape[0], b.shape[1])), *tile, stages, grid=grid, threads=threads)


def operands(dtype, *shapes):
    tensors = [jg.Tensor(randn(*shape, seed=seed)).astype(dtype).realize() for seed, shape in enumerate(shapes)]
    return tensors, [as_arrays(each)[0].astype(np.float64) for each in tensors]


@pytest.mark.parametrize(
    ("dtype", "size", "tile", "stages", "target", "instruction"),
    [
        ("float32", (70, 52, 68), (64, 32, 16), 3, "sm_90a", "cp.async"),
        ("float32", (33, 35, 31), (32, 32, 8), 2, "sm_75", "fma"),
        ("float32", (33, 20, 40), (32, 32, 16), 1, "sm_80", "fma"),
        ("float32", (9, 11, 13), (5, 7, 3), 2, "sm_80", "fma"),
        ("float32", (1, 1, 1), (32, 32, 16), 2, "sm_80", "fma"),
        ("bfloat16", (70, 136, 72), (64, 64, 32), 3, "sm_90a", "cp.async.bulk.tensor"),
        ("bfloat16", (64, 64, 384), (64, 96, 32), 2, "sm_90a", "wgmma"),
        ("float16", (65, 70, 33), (64, 32, 32), 3, "sm_90a", "wgmma"),
        ("bfloat16", (64, 48, 40), (64, 32, 16), 1, "sm_90a", "wgmma"),
        ("bfloat16", (40, 72, 40), (32, 32, 32), 2, "sm_90a", "mma.sync"),
        ("float16", (70, 40, 56), (64, 64, 16), 3, "sm_80", "mma.sync"),
        ("float16", (33, 40, 32), (32, 32, 16), 2, "sm_75", "fma"),
    ],
)
def test_matmul(dtype, size, tile, stages, target, instruction):
    tensors, (a, b) = operands(dtype, size[:2], size[1:])
    function = partial(matmul, tile=tile, stages=stages)
    check(function, tensors, a @ b, [target])
    assert instruction in ptx_of(function, tensors, target)


@pytest.mark.parametrize(("columns", "width"), [(200, 192), (72, 64), (100, 96), (168, 160)])
def test_the_copy_engine_writes_a_16_bit_result_whose_rows_suit_it(columns, width):
    def function(a, b):
        out, grid = k.Output((70, columns), a.dtype), (2, k.ceil_div(columns, width))
        return matmul_kernel(a, b, out, 64, width, 32, 3, grid=grid)

    tensors, (a, b) = operands("bfloat16", (70, 40), (40, columns))
    check(function, tensors, a @ b, tolerance=2**-8)
    assert (".global.shared::cta.bulk_group" in ptx_of(function, tensors)) == (columns % 8 == 0)


def test_an_empty_product_is_zero():
    check(partial(matmul, tile=(32, 32, 16)), [randn(5, 0), randn(0, 7)], np.zeros((5, 7), np.float32))


@pytest.mark.parametrize("passes", [0, 2])
def test_a_pipelined_loop_may_make_any_number_of_passes(passes):
    @k.kernel
    def partly(a, b, count, out):
        def step(n, total):
            return k.dot(a[:, :32], b[32 * n : 32 * n + 32], total)

        out[:] = k.loop(0, passes, step, k.loop(0, k.minimum(count[0], 3), step, k.zeros((64, 32)), 3), 3)

    tensors, (a, b) = operands("bfloat16", (64, 32), (96, 32))
    wanted = 2 * a @ b.reshape(3, 32, 32)[:passes].sum(0)
    check(lambda *x: partly(*x, k.Output((64, 32))), [*tensors, np.array([passes], np.uint8)], wanted)


def test_threads_that_copy_a_padded_operand_stay_inside_it():
    @k.kernel
    def by_columns(a, b, out):
        def one(block):
            def step(n, total):
                return k.dot(a[:, 32 * n : 32 * n + 32], b[32 * n : 32 * n + 32, 96 * block : 96 * block + 96], total)

            out[:, 96 * block : 96 * block + 96] = k.loop(0, 2, step, k.zeros((64, 96)), 3)

        k.loop(0, 4, one)

    tensors, (a, b) = operands("bfloat16", (64, 64), (64, 384))
    check(lambda a, b: by_columns(a, b, k.Output((64, 384))), tensors, a @ b)


def test_integers_multiply_exactly():
    @k.kernel
    def square(x, out):
        out[:] = x[:] @ x[:].T

    x = np.random.default_rng(0).integers(-99, 99, (16, 24), np.int32)
    check(lambda x: square(x, k.Output((16, 16), x.dtype)), [x], x @ x.T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_block_takes_several_tiles_of_a_batch(dtype):
    @k.kernel
    def products(a, b, out):
        def one(member):
            def step(n, total):
                return k.dot(a[member, :64, 32 * n : 32 * n + 32], b[member, :32, 32 * n : 32 * n + 32].T, total)

            out[member, :64, :32] = k.maximum(k.loop(0, 3, step, k.zeros((64, 32)), stages=3), 0)

        k.loop(0, a.shape[0], one)

    tensors, (a, b) = operands(dtype, (3, 60, 80), (3, 30, 80))
    check(lambda a, b: products(a, b, k.Output((3, 60, 30))), tensors, np.maximum(a @ b.mT, 0))


@k.kernel
def attention(queries, keys, values, out):
    head, first, features = k.block_id(0), k.block_id(1) * 64, queries.shape[2]
    rows = (first + k.arange(64))[:, None]

    def step(number, state):
        (total, peak, mass), at = state, number * 32
        scores = queries[head, first : first + 64] @ keys[head, at : at + 32].T * features**-0.5
        scores = k.where(at + k.arange(32) <= rows, scores, -np.inf)
        raised = k.maximum(peak, scores.max(axis=1, keepdims=True))
        weights, scale = k.exp(scores - raised), k.exp(peak - raised)
        total = k.dot(weights.astype(values.dtype), values[head, at : at + 32], total * scale)
        return total, raised, mass * scale + weights.sum(axis=1, keepdims=True)

    start = k.zeros((64, features)), k.full((64, 1), -np.inf), k.zeros((64, 1))
    total, _, mass = k.loop(0, first // 32 + 2, step, start, stages=2)
    out[head, first : first + 64] = total / mass


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-8)])
def test_causal_attention(dtype, tolerance):
    tensors, (queries, keys, values) = operands(dtype, *[(2, 90, 32)] * 3)
    weights = np.tril(np.exp(queries @ keys.mT * 32**-0.5))
    wanted = weights / weights.sum(-1, keepdims=True) @ values
    check(lambda *x: attention(*x, k.Output((2, 90, 32)), grid=(2, 2)), tensors, wanted, ["sm_90a", "sm_80"], tolerance)
