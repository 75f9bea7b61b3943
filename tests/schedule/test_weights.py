"""Products with weights: 16-bit ones stay 16-bit in memory, and few rows stream them where they lie."""

import gc
import re

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad.tensor.capture import entry

INNER, OUTER = 330, 610


def repeated(x, w):
    wide = w.astype(jg.float32)
    return jg.scan(lambda x, _: (x @ wide.T @ wide, None), x, jg.arange(3))[0]


USES = {
    "joined": ((OUTER, INNER), lambda x, w: x @ jg.concat([w[100:], w[:100]]).T),
    "widened before a loop": ((OUTER, INNER), repeated),
    "linear": ((OUTER, INNER), lambda x, w: F.linear(x, w)),
    "matmul": ((INNER, OUTER), lambda x, w: x @ w),
    "weights on the left": ((OUTER, INNER), lambda x, w: w @ x.T),
    "widened for two uses": ((OUTER, INNER), lambda x, w: F.linear(x, wide := w.astype(jg.float32)).relu() @ wide),
    "tied embedding": ((OUTER, INNER), lambda x, w: F.linear(x + F.embedding(x.argmax(axis=1), w), w)),
}


def drawn(shape, dtype=jg.float32, seed=0):
    return jg.Tensor(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype).realize()


def float32_sizes(function, *arguments, **settings):
    schedule = jg.inspect_ir(function, *arguments, level="schedule", **settings)
    return [int(size) for size in re.findall(r"float32\[(\d+)\]", schedule)]


def assert_close(found, expected):
    assert found.dtype is jg.float32
    assert np.linalg.norm(found.numpy() - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("target", ["avx2", "avx512", "sm_90a"])
@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize("use", USES)
def test_16_bit_weights_get_no_float32_copy(use, rows, target):
    shape, function = USES[use]
    x, w = drawn((rows, INNER)), drawn(shape, jg.bfloat16)
    assert max(float32_sizes(lambda x: function(x, w), x, target=target)) < w.size
    assert max(float32_sizes(function, x, w, target=target)) < w.size


@pytest.mark.cpu_only
@pytest.mark.parametrize("target", ["avx2", "avx512", "sm_90a"])
@pytest.mark.parametrize(("side", "taps"), [(14, 3), (14, 1), (4, 3)])
def test_16_bit_filters_get_no_float32_copy(side, taps, target):
    x, w = drawn((1, 512, side, side)), drawn((512, 512, taps, taps), jg.float16)
    assert max(float32_sizes(lambda x: F.conv2d(x, w, padding=taps // 2), x, target=target)) < w.size


@pytest.mark.parametrize(("rows", "dtype"), [(1, jg.float32), (1, jg.bfloat16), (3, jg.float16), (37, jg.bfloat16)])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_are_float32_arithmetic(rows, dtype, transposed):
    x, w = drawn((rows, INNER), seed=1), drawn((OUTER, INNER) if transposed else (INNER, OUTER), dtype)

    def product(x):
        return x @ (w.T if transposed else w)

    values = w.astype(jg.float64).numpy()
    expected = x.numpy() @ (values.T if transposed else values)
    assert_close(product(x), expected)
    assert_close(jg.jit(product)(x), expected)


@pytest.mark.parametrize("use", ["joined", "widened before a loop", "weights on the left"])
def test_16_bit_weights_give_what_their_float32_values_do(use):
    shape, function = USES[use]
    x, w = drawn((20, INNER), seed=1), drawn(shape, jg.bfloat16)
    assert_close(jg.jit(lambda x: function(x, w))(x), function(x, w.astype(jg.float32).realize()).numpy())


@pytest.mark.cpu_only
def test_a_small_layer_of_16_bit_filters_takes_winograds_algorithm():
    x, w = drawn((1, 32, 24, 24)), drawn((32, 32, 3, 3), jg.float16)
    assert 36 * 32 * 32 in float32_sizes(lambda x: F.conv2d(x, w, padding=1), x, target="avx2")


def test_convolutions_are_float32_arithmetic():
    x, w = drawn((1, 24, 9, 9), seed=1), drawn((40, 24, 3, 3), jg.bfloat16)
    windows = np.lib.stride_tricks.sliding_window_view(x.numpy(), (3, 3), (2, 3))
    assert_close(jg.jit(lambda x: F.conv2d(x, w))(x), np.einsum("ncyxij,fcij->nfyx", windows, w.astype(float).numpy()))


@pytest.mark.cpu_only
@pytest.mark.parametrize("use", ["linear", "matmul"])
def test_one_row_reads_weights_in_place_and_ahead(use):
    shape, function = USES[use]
    x, w = drawn((1, INNER)), drawn(shape, jg.bfloat16)
    levels = jg.inspect_ir(lambda x: function(x, w), x, level="all", target="avx512")
    assert levels["schedule"].count("bfloat16[") == 1
    assert "prefetch" in levels["tile"]


def gated_layer(x, w):
    normed = F.rms_norm(x, INNER)
    return F.linear(normed, w[:300]) * F.linear(normed, w[300:600])


def one_query(x, w):
    keys = w.reshape(-1)[: 12 * 256 * 64].reshape(12, 256, 64).astype(jg.float32)
    return F.scaled_dot_product_attention(x[:, :64].broadcast_to((12, 1, 64)), keys, keys)


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [gated_layer, one_query])
def test_a_gpu_reads_a_matrix_with_many_blocks(function):
    x, w = drawn((1, INNER)), drawn((OUTER, INNER), jg.bfloat16)
    kernels = jg.inspect_ir(function, x, w, level="tile", target="sm_90a").split("kernel ")
    blocks = [re.search(r"parallel\((\d+)", kernel) for kernel in kernels if "bfloat16[" in kernel]
    assert blocks and all(count and int(count[1]) > 12 for count in blocks)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("limit", "copies"), [(1 << 20, 1), (1 << 19, 0)])
def test_only_small_mapped_weights_are_packed(tmp_path, monkeypatch, limit, copies):
    monkeypatch.setattr(entry, "MOST_COPIED_BYTES", limit)
    jg.save(tmp_path / "weights", {"w": drawn((OUTER, INNER))})
    x, w = drawn((70, INNER), seed=1), jg.load(tmp_path / "weights")["w"]
    assert len({size for size in float32_sizes(lambda x: x @ w.T, x) if size > w.size}) == copies
    assert_close(jg.jit(lambda x: x @ w.T)(x), x.numpy().astype(float) @ w.numpy().T)


@pytest.mark.cpu_only
def test_functions_share_packed_weights_while_those_are_the_same():
    def copies():
        gc.collect()
        return sum(memory.nbytes > w.size * 4 for memory in entry._prepared.values())

    x, w, other = drawn((70, INNER)), drawn((OUTER, INNER), seed=1).realize(), drawn((OUTER, INNER), seed=2).realize()
    before = copies()
    plain, doubled = jg.jit(lambda x: x @ w.T), jg.jit(lambda x, y: (y @ w.T) * 2 + x)
    another = jg.jit(lambda x: x @ other.T)
    for turn in range(3):
        wanted = x.numpy().astype(float) @ w.numpy().T
        assert_close(plain(x), wanted)
        assert_close(doubled(jg.zeros(()), x), 2 * wanted)
        assert_close(another(x), x.numpy().astype(float) @ other.numpy().T)
        assert copies() - before == 2
        w.assign(w * 0.5 + turn / 100).realize()
