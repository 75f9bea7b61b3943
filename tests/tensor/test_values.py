"""A tensor's value is fixed when its line runs, and eager code does no more work than it must."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, dtypes
from jitgrad.ir import Ops, UOp
from jitgrad.tensor import runtime_scalar
from jitgrad.tensor.running.eager import PENDING_LIMIT
from tests.tensor.helpers import address, assert_close, compiling_at_most, values

WRITES = {
    "item": lambda x: x.__setitem__(1, 9.0),
    "augmented": lambda x: x.__iadd__(1),
    "assign": lambda x: x.assign(x * 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("realized", [False, True])
def test_a_write_changes_one_tensor_alone(write, realized):
    array = values(4)
    witnesses = [lambda x: x * 1, lambda x: x[:], lambda x: x[::-1][::-1], Tensor, Tensor.detach, np.asarray]
    for witness in [*witnesses, lambda x: np.from_dlpack(x, device="cpu")]:
        x = Tensor(array)
        other = witness(x)
        if realized and isinstance(other, Tensor):
            other.realize()
        WRITES[write](x)
        assert not np.array_equal(x.numpy(), array)
        assert_close(other, array)


def test_equal_expressions_are_separate_tensors():
    base = Tensor([1.0, 2.0])
    for make in (lambda: base + 1, lambda: jg.full(2, 2.0) + jg.arange(2)):
        a, b = make(), make()
        a.realize()
        a[0] = 0
        a += 1
        assert (a.tolist(), b.tolist(), make().tolist()) == ([1, 4], [2, 3], [2, 3])


def test_any_order_of_reading():
    for order in itertools.permutations(range(3)):
        x = Tensor([1.0, 2.0])
        y = x * 10
        x += 1
        z = x + y
        x += 1
        tensors, expected = (x, y, z), ([3, 4], [10, 20], [12, 23])
        assert all(tensors[place].tolist() == expected[place] for place in order)


def test_random_programs_agree_with_numpy():
    """Whatever is held, dropped or read in between, and so whatever is stored or written in place."""
    random = np.random.default_rng(0)
    for _ in range(6):
        arrays = [random.integers(9, size=3) for _ in range(3)]
        tensors = [Tensor(array) for array in arrays]
        for action, i, j in random.integers(0, [6, 3, 3], (25, 3)).tolist():
            if action == 0:
                tensors[i], arrays[i] = tensors[j] + 1, arrays[j] + 1
            elif action == 1:
                tensors[i] += tensors[j]
                arrays[i] = arrays[i] + arrays[j]
            elif action == 2:
                tensors[i], arrays[i] = tensors[j].detach(), arrays[j]
            else:
                assert tensors[i].tolist() == arrays[i].tolist()
                tensors[i][j], arrays[i] = action, np.where(np.arange(3) == j, action, arrays[i])
        assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]


@pytest.mark.parametrize("write", WRITES)
def test_writes_are_in_place_where_nothing_else_sees_the_old_value(write):
    x = Tensor(values(4))
    before = address(x)
    for _ in range(3):
        WRITES[write](x)
        assert address(x) == before


def test_rows_of_a_cache_are_written_in_place_by_one_program():
    cache, rows = jg.zeros(20, 3).realize(), values(20, 3)
    before = address(cache)
    with compiling_at_most(3):
        for place, row in enumerate(rows):
            cache[place] = row
            assert_close(cache.sum(axis=0), rows[: place + 1].sum(axis=0))
    assert address(cache) == before


def test_rows_that_are_made_of_other_rows_are_written_in_place():
    x, expected = Tensor(values(6, 3)), values(6, 3)
    before = address(x)
    for each in (x, expected):
        each[1] = each[2] + 1
        each[0] = each[1]
        each[3] += each[0]
        each[:, 1] *= 2
    assert address(x) == before
    assert_close(x, expected)


def test_overlapping_write():
    x = Tensor([1, 2, 3, 4])
    x[1:] = x[:-1]
    x += x[::-1]
    assert x.tolist() == [4, 3, 3, 4]


def test_writes_keep_shape_and_dtype():
    x = Tensor([1, 2], jg.int8)
    x += Tensor([1, 1])
    assert (x.dtype, x.assign(2.9).tolist()) == (jg.int8, [2, 2])
    with pytest.raises(TypeError, match=r"\+=: a result of float32"):
        x += 0.5
    with pytest.raises(ValueError, match=r"\*=: a result of shape \(2, 2\)"):
        x *= Tensor([[1], [2]])
    with pytest.raises(ValueError, match="assignment"):
        x.assign([1, 2, 3])


@pytest.mark.cpu_only
def test_who_owns_memory():
    array = np.ones(3, np.float32)
    x = Tensor(array)
    product = x * array
    array[:] = 5
    x.numpy()[:] = 7
    assert x.tolist() == product.tolist() == [1, 1, 1]
    for shared in (np.asarray(x), np.from_dlpack(x)):
        assert shared.ctypes.data == address(x)
        assert not shared.flags.writeable
    assert np.array(x).flags.writeable
    assert jg.from_dlpack(array).tolist() == [5, 5, 5]


def test_an_index_out_of_range_loses_nothing():
    x = Tensor([1.0, 2.0, 3.0])
    for action in (lambda: x[3], lambda: x[Tensor([0, -4])].numpy(), lambda: x.__setitem__(Tensor([0, 3]), 9.0)):
        with pytest.raises(IndexError):
            action()
        assert x.tolist() == [1, 2, 3]
    assert x[Tensor([-1])].tolist() == [3]


def test_a_changing_scalar_or_slice_compiles_twice():
    array = values(40, 2)
    x = Tensor(array)
    with compiling_at_most(2):
        for scale in (2.0, 3.0, 0.0, -0.0, 1e-3):
            np.testing.assert_array_equal(np.signbit((x * scale).numpy()), np.signbit(array * scale))
            assert_close(x * scale, array * np.float32(scale))
    with compiling_at_most(2):
        for start in range(0, 37, 4):
            assert_close(x[start : start + 4] + 1, array[start : start + 4] + 1)


@pytest.mark.parametrize("dtype", [jg.uint64, jg.int8, jg.float16, jg.bfloat16, jg.float64, jg.bool])
def test_changing_scalars_of_every_kind_are_exact(dtype):
    for value in (dtype.highest, dtype.lowest, dtype.convert(2.7), dtype.convert(0)):
        assert jg.full(1, value, dtype).item() == value


def test_a_runtime_scalar_is_never_compiled_in():
    settings, x = {"rate": 1.0, "pair": (1, 2)}, Tensor([1.0, 2.0], jg.float64)
    with compiling_at_most(1):
        for settings["rate"] in (0.1, 0.2, 3):
            result = x * (runtime_scalar(settings, "rate") * runtime_scalar(settings, "pair")[1])
            assert result.tolist() == [2 * settings["rate"], 4 * settings["rate"]]


@pytest.mark.parametrize("start", [lambda: Tensor(np.zeros(5, np.float32)), lambda: jg.zeros(5)])
def test_a_loop_that_reads_a_summary_is_linear(start):
    x = start()
    with compiling_at_most(2):
        for step in range(1, 30):
            x = x + 1
            assert x.sum().item() == 5 * step
            assert len(x.uop.toposort()) == 1


def test_a_repeated_expression_builds_no_nodes():
    def run():
        x, w = Tensor(values(3, 4)), Tensor(values(4, 2))
        return ((x[1:] @ w).relu() * 2.0 - 1).sum(axis=0).realize()

    run()
    before = UOp(Ops.SINK, dtypes.void, (), object()).serial
    run()
    assert UOp(Ops.SINK, dtypes.void, (), object()).serial == before + 1


def test_operations_tell_equal_arguments_apart():
    n, x = Tensor([1], jg.int8), Tensor([1.0])
    for _ in range(2):
        assert [(Tensor([True]) * each).dtype for each in (1, 1.0, True)] == [jg.int64, jg.float32, jg.bool]
        assert [(n * each).dtype for each in (0, 0.0, np.float32(0))] == [jg.int8, jg.float32, jg.float32]
        for zero in (0.0, -0.0, np.float32(0), np.float32(-0.0)):
            signs = [np.signbit(each.item()) for each in (x * zero, zero * x, x.copysign(zero), jg.full(1, zero))]
            assert signs == [np.signbit(zero)] * 4
        assert [(x - 3.0).item(), (3.0 - x).item(), (x - 5.0).item(), (5.0 - x).item()] == [-2, 2, -4, 4]


def test_an_expression_is_told_from_others_by_what_it_shares():
    x, y = Tensor([2]), Tensor([3])
    for a, b, c in itertools.product((x, y), repeat=3):
        assert (a * b - c).item() == a.item() * b.item() - c.item()


def test_held_intermediates_are_stored():
    x = Tensor(values(4))
    product = x * x
    total = product + x
    first, second = total.relu(), total.exp()
    del total
    first.realize()
    assert (product.uop.src, second.uop.src[0].src) == ((), ())  # the second still needs the total


def test_a_tensor_like_another_does_not_keep_it():
    x = Tensor(values(4))
    before, like = address(x), jg.zeros_like(x)
    x += 1
    assert (address(x), like.tolist()) == (before, [0] * 4)


def test_a_held_broadcast_is_not_stored():
    a = Tensor(values(1000))
    differences = a[:, None] - a
    differences.sum().realize()
    assert differences.uop.src


def test_a_loop_that_reads_nothing_stays_bounded():
    x = Tensor([0, 1])
    with compiling_at_most(3):
        for _ in range(10_000):
            x = x + 1
        assert len(x.uop.toposort()) <= 2 * PENDING_LIMIT
        assert x.tolist() == [10_000, 10_001]


def test_shared_nodes_do_not_cut_a_short_graph():
    x = Tensor([1.0])
    with compiling_at_most(0):
        for _ in range(20):
            x = x * x


def test_a_sum_of_large_arrays_lets_go_of_them():
    total, buffers = Tensor(0, jg.uint8), []
    for _ in range(12):
        frame = Tensor(np.ones(48 << 20, np.uint8))
        buffers.append(weakref.ref(frame.uop.arg))
        total = total + frame[0]
    assert sum(buffer() is not None for buffer in buffers) <= 8
    assert total.item() == 12


def test_memory_is_freed_without_the_collector():
    gc.disable()
    try:
        x = Tensor(values(3), requires_grad=True)
        buffer = weakref.ref(x.detach().uop.arg)
        (x * x).sum().backward()
        del x
        assert buffer() is None
    finally:
        gc.enable()
