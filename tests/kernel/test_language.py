"""Each part of the language against NumPy."""

from functools import partial

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import kernel as k
from jitgrad.errors import CompilerError
from tests.kernel.running import check, interpreted, ptx_of, randn

EVERY_GPU = ("sm_75", "sm_80", "sm_90a")


@k.kernel
def softmax(x, out, rows, width):
    at = k.block_id() * rows
    scores = x.load((slice(at, at + rows), slice(0, width)), other=-np.inf)
    weights = k.exp(scores - scores.max(axis=1, keepdims=True))
    out[at : at + rows, :width] = weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("shape", "rows", "width"), [((7, 1000), 1, 1024), ((37, 33), 8, 33), ((9, 256), 4, 256)])
def test_softmax(shape, rows, width):
    x = 10 * randn(*shape)
    weights = np.exp(x - x.max(1, keepdims=True))
    function = lambda x: softmax(x, k.Output(shape), rows, width, grid=k.ceil_div(shape[0], rows))  # noqa: E731
    assert "shfl" in ptx_of(function, check(function, [x], weights / weights.sum(1, keepdims=True)))


@k.kernel
def transpose_kernel(x, out, meet):
    row, column, tile = k.block_id(0) * 32, k.block_id(1) * 32, k.shared((32, 33), x.dtype)
    tile[:, :32] = x[row : row + 32, column : column + 32]
    if meet:
        k.barrier()
    out[column : column + 32, row : row + 32] = tile[k.arange(32), k.arange(32)[:, None]]


def transpose(x, meet=True):
    return transpose_kernel(x, k.Output(x.shape[::-1], x.dtype), meet, grid=[k.ceil_div(n, 32) for n in x.shape])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "float64", "bool"])
def test_transpose_through_shared_memory(dtype):
    x = (4 * randn(45, 70)).astype(np.int8).astype(dtype)
    check(transpose, [x], x.T)


def test_the_interpreter_finds_a_missing_barrier():
    with pytest.raises(CompilerError, match="needs a barrier"):
        interpreted(partial(transpose, meet=False), [jg.Tensor(randn(32, 32))], "sm_90a")


@pytest.mark.parametrize("threads", [32, 256])
def test_block_reduction_with_thread_ids_and_barriers(threads):
    @k.kernel
    def totals(x, out):
        row, thread, parts = k.block_id(), k.thread_id(), k.shared(threads)
        passes = k.ceil_div(x.shape[1], threads)
        parts[thread] = k.loop(0, passes, lambda n, total: total + x[row, n * threads + thread], k.zeros(threads))
        for half in (threads >> n for n in range(1, threads.bit_length())):
            k.barrier("block" if half >= 32 else "warp")
            with k.when(thread < half):
                parts[thread] = parts[thread] + parts.load(thread + half, mask=thread < half)
        with k.when(thread == 0):
            out[row] = parts[thread]

    x = randn(3, 1001)
    check(lambda x: totals(x, k.Output(3), grid=3, threads=threads), [x], x.sum(1))


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2)])
def test_reductions_over_any_axes(axis):
    @k.kernel
    def reduced(x, *outputs):
        tile = x[:]
        for out, value in zip(outputs, (tile.sum(axis), tile.min(axis), (tile > 0).sum(axis)), strict=True):
            out[...] = value

    x = randn(3, 17, 20)
    wanted = tuple(map(np.asarray, (x.sum(axis), x.min(axis), (x > 0).sum(axis))))
    check(lambda x: reduced(x, *(k.Output(each.shape, each.dtype) for each in wanted)), [x], wanted)


def test_maths_and_promotion_are_those_of_tensors():
    def formula(xp, x, n):
        return xp.where(n % 3 == 1, xp.tanh(x) / (n - 7), xp.sqrt(abs(x)) * 2**x + (-n // 4) + xp.maximum(x, n >> 2))

    @k.kernel
    def mapped(x, out):
        out[:] = formula(k, x[:], k.arange(50))

    x = randn(50)
    x[3] = np.nan
    check(lambda x: mapped(x, k.Output(50)), [x], formula(jg, jg.Tensor(x), jg.arange(50)).numpy())


def test_accesses_outside_an_array_are_masked():
    @k.kernel
    def stray(x, places, gathered, scattered, shifted, windows):
        at, block = places[:], k.shared(4)
        block[at] = 1
        gathered[:] = x.load(at, other=-1) + x[at * 2**62 + 2**61]
        scattered[at] = at
        shifted[k.arange(16) - 3] = x[k.arange(16) - 5]
        for number in range(places.shape[0]):
            windows[number] = x[(start := places[number]) : start + 2]
        x.prefetch(at)

    x, places = randn(10), np.array([0, 9, 10, -1, 2**63 - 1, -(2**63), 2**32 + 1, 4])
    inside, padded = (places >= 0) & (places < 10), np.pad(x, (2, 3))
    scattered = np.where(np.isin(np.arange(10), places), np.arange(10), 0)
    windows = padded[np.clip(places, -2, 10)[:, None] + [2, 3]]
    wanted = np.where(inside, x[places % 10], -1), scattered, padded[:10], windows
    outputs = k.Output(8), k.Output(10, jg.int64), k.Output(10), k.Output((8, 2))
    function = lambda x, places: stray(x, places, *outputs)  # noqa: E731
    assert "prefetch" in ptx_of(function, check(function, [x, places], wanted))


def test_what_is_not_written_is_zero():
    @k.kernel
    def sparse(x, every_other, masked, short):
        at = k.block_id() * 8
        every_other[2 * at : 2 * at + 16 : 2] = x[at : at + 8]
        masked.store(slice(at, at + 8), 1, mask=x[at : at + 8] > 0)
        short[at : at + 8] = k.shared(8)[:] + 1

    x = randn(32)
    for _ in range(3):
        jg.full((64,), 7.0).realize()  # leaves memory in the pool that is not zero
    wanted = np.stack([x, 0 * x], 1).ravel(), (x > 0) * np.float32(1), (np.arange(64) < 32) * np.float32(1)
    check(lambda x: sparse(x, k.Output(64), k.Output(32), k.Output(64), grid=4), [x], wanted)


def test_loops_carry_values_all_at_once_and_take_bounds_from_data():
    @k.kernel
    def fibonacci(counts, out):
        count = counts[k.block_id()].sum()
        first, _, passes = k.loop(
            1, count, lambda _, s: (s[1], s[0] + s[1], s[2] + 1), (k.arange(40), k.full(40, 1), 0)
        )
        with k.when(passes != 2):
            out[k.block_id()] = first

    counts, wanted = np.array([[5, 4], [-3, 0], [1, 2], [1, 1]]), np.zeros((4, 40), np.int64)
    for row, count in zip(wanted, counts.sum(1), strict=True):
        a, b = np.arange(40), np.ones(40, np.int64)
        for _ in range(1, count):
            a, b = b, a + b
        row[:] = a * (count != 3)
    check(lambda counts: fibonacci(counts, k.Output((4, 40), jg.int64), grid=4), [counts], wanted)


def test_a_load_keeps_the_value_that_it_saw():
    @k.kernel
    def swap(x, out):
        tile, thread = k.shared(128), k.thread_id()
        tile[thread] = x[thread]

        def step(_):
            old = tile[thread]
            tile[thread] = 3 * old
            out[thread] = out[thread] + old - tile[thread]

        k.loop(0, 3, step)

    x = randn(128)
    check(lambda x: swap(x, k.Output(128)), [x], -26 * x)


def test_a_tile_moves_between_threads():
    @k.kernel
    def shuffled(x, out):
        tile = x[:] - x[:].max(axis=0)
        sums = tile.sum(axis=1)
        out[:] = (tile * sums[(k.arange(24) + 5) % 24, None]).T + sums[3]

    x = randn(24, 40)
    tile = x - x.max(0)
    check(lambda x: shuffled(x, k.Output((40, 24))), [x], (tile * np.roll(tile.sum(1), -5)[:, None]).T + tile[3].sum())


@pytest.mark.parametrize("length", [2048, 1999])
def test_copies_run_ahead_of_the_work(length):
    @k.kernel
    def reversed_sums(x, out):
        slots = k.shared((2, 512))
        slots.copy(0, x[:512])

        def step(n, total):
            slots.copy((n + 1) % 2, x[512 * (n + 1) : 512 * (n + 2)])
            k.wait(pending=1)
            k.barrier()
            total += slots[n % 2, 511 - k.arange(512)]
            k.barrier()
            return total

        out[:] = k.loop(0, 4, step, k.zeros(512))

    x = randn(length)
    function = lambda x: reversed_sums(x, k.Output(512))  # noqa: E731
    tensors = check(function, [x], np.pad(x, (0, 2048 - length)).reshape(4, 512).sum(0)[::-1], EVERY_GPU)
    assert "cp.async.cg" in ptx_of(function, tensors)


def test_named_barriers_join_some_warps():
    @k.kernel
    def halves(x, out):
        tile, thread = k.shared(128), k.thread_id()
        tile[thread] = x[thread]
        k.fence()
        k.barrier(range(64))
        k.barrier(range(64, 128))
        out[thread] = tile[thread ^ 63]

    x = randn(128)
    function = lambda x: halves(x, k.Output(128))  # noqa: E731
    assert "barrier.sync 3, 64" in ptx_of(function, check(function, [x], x.reshape(2, 64)[:, ::-1].ravel()))


def test_the_blocks_of_a_cluster_see_one_another():
    @k.kernel
    def rotate(x, staged, out):
        block = k.block_id()
        own = x[block] - x[block].max()
        staged[block] = own
        k.fence("cluster")
        k.barrier("cluster")
        out[block] = own + staged[block // 4 * 4 + (block + 1) % 4]
        k.fence("device")

    x = randn(8, 100)
    own = x - x.max(1, keepdims=True)
    function = lambda x: rotate(x, k.Output(x.shape), k.Output(x.shape), grid=8, cluster=4)[1]  # noqa: E731
    tensors = check(function, [x], own + np.roll(own.reshape(2, 4, 100), -1, 1).reshape(8, 100), ["sm_80"])
    assert "barrier.cluster" in ptx_of(function, tensors) and "cluster" not in ptx_of(function, tensors, "sm_80")


def test_every_block_of_a_grid_runs_once():
    @k.kernel
    def numbered(out):
        i, j, n = map(k.block_id, range(3))
        out[i, j, n] = (i * k.block_count(1) + j) * k.block_count(2) + n

    wanted = np.arange(2 * 11 * 3).reshape(2, 11, 3)
    check(lambda: numbered(k.Output(wanted.shape, jg.int64), grid=wanted.shape), [], wanted)
    check(lambda: numbered(k.Output((2, 2, 2), jg.int64), grid=(2, 0, 2)), [], np.zeros((2, 2, 2), np.int64))
