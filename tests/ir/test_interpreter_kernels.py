import numpy as np
import pytest

from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import index_of, node_of, nonnegative, size
from jitgrad.ir.interpreter import run_kernel, run_tiles
from jitgrad.ir.payloads import Reduction
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.uop import sink
from tests.ir.builders import (
    axis,
    block,
    fold,
    iota,
    load,
    loop,
    matmul_kernel,
    matmul_tiles,
    memory,
    on,
    reduced,
    result,
    store,
    variable,
)

pytestmark = pytest.mark.filterwarnings("error")
data, scratch = memory(0, 4), memory(0, 4, space="scratch")
i, j = axis(0, 4), axis(1, 4)
task, step, lane = variable("task"), variable("step"), index_of(iota(4))
one = UOp.const(dtypes.float32, 1)


def after_stores(*stores):
    array = np.array([1, 5, 3, 5], np.float32)
    run_kernel(sink(stores), {data: array})
    return array.tolist()


def after_tiles(*statements, tasks=1):
    array = np.array([1, 5, 3, 5], np.float32)
    run_tiles(TileKernel("test", (data,), task, tasks, block(*statements)), {data: array})
    return array.tolist()


@pytest.mark.parametrize(("build", "run"), [(matmul_kernel, run_kernel), (matmul_tiles, run_tiles)])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 5, 7), (1, 1, 1), (2, 0, 3), (0, 2, 2)])
def test_matmul_with_a_run_time_extent(build, run, m, k, n):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, shape).astype(np.float32) for shape in ((m, k), (k, n), (m, n))]
    kernel, memories = build(m, k, size("n"))
    run(kernel, {node: array.reshape(-1) for node, array in zip(memories, arrays, strict=True)}, {"n": n})
    np.testing.assert_array_equal(arrays[2], arrays[0] @ arrays[1])


def test_loads_see_memory_as_it_was():
    assert after_stores(store(data, 0, one * 9), store(data, i, load(data, 3 - i), i)) == [5, 3, 5, 1]


def test_masks_guard_loads_and_stores():
    shifted = load(data, i - 2, nonnegative(i - 2))
    assert after_stores(store(data, i + 1, shifted, i, mask=nonnegative(2 - i))) == [1, 0, 0, 1]


def test_colliding_stores_run_in_order_or_accumulate():
    order = node_of(i * 4 + j).cast(data.dtype)
    assert after_stores(store(data, (i + j) % 4, order, i, j, ordered=2)) == [13, 14, 15, 12]
    assert after_stores(store(data, i // 2, load(data, i), i, accumulate=True, ordered=1)) == [7, 13, 3, 5]


def test_a_fold_hides_an_outer_binding_of_its_range():
    assert after_stores(store(data, i, load(data, i) - fold(Ops.MAX, load(data, i), i), i)) == [-4, 0, -2, 0]
    inner = fold(Ops.ADD, load(data, i) * load(data, j), i)
    assert after_stores(store(data, i, fold(Ops.ADD, inner * load(data, i), j), i)) == [196, 980, 588, 980]


def test_folds_over_several_ranges_and_over_unused_ones():
    assert after_stores(store(data, 0, fold(Ops.ADD, load(data, i), i, axis(1, 3))))[0] == 42
    assert after_stores(store(data, 0, fold(Ops.ARGMAX, load(data, i), i).cast(data.dtype)))[0] == 1


def test_an_extent_may_depend_on_an_outer_range():
    rest = axis(1, 3 - i)
    assert after_stores(store(data, i, fold(Ops.MUL, load(data, i + 1 + rest), rest), i)) == [75, 15, 5, 1]
    assert after_stores(store(data, i + rest, one, i, rest, accumulate=True, ordered=2)) == [2, 7, 6, 5]


def test_scan():
    assert after_stores(store(data, i, on(load(data, i), Ops.SCAN, Ops.ADD, node_of(i)), i, j)) == [1, 6, 9, 14]
    assert after_stores(store(data, j, on(one, Ops.SCAN, Ops.ADD, node_of(j)), i, j)) == [1, 2, 3, 4]


def test_bfloat16_memory_is_bits_or_float32():
    halves, bits, floats = memory(0, 1, dtypes.bfloat16), np.array([0x3F80], np.uint16), np.ones(1, np.float32)
    for array in (bits, floats):
        run_kernel(sink([store(halves, 0, load(halves, 0) * 2)]), {halves: array})
    assert (bits[0], floats[0]) == (0x4000, 2)


def test_faults_in_kernels():
    with pytest.raises(CompilerError, match="load at -1 is outside"):
        after_stores(store(data, i, load(data, i - 1), i))
    with pytest.raises(CompilerError, match="range 1"):
        after_stores(store(data, i, load(data, j), i))
    with pytest.raises(ValueError, match="flat array of 4"):
        run_kernel(sink([store(data, 0, one)]), {})


def test_a_value_keeps_until_its_variables_change():
    def doubling(source):
        return loop(step, 3, store(data, lane, load(source, lane) * 2))

    assert after_tiles(doubling(data)) == [2, 10, 6, 10]
    assert after_tiles(doubling(on(data, Ops.AFTER, None, step))) == [8, 40, 24, 40]


def test_a_value_in_a_block_is_computed_there():
    first, overwrite = load(data, 0), store(data, 0, one * 7)
    assert after_tiles(first, overwrite, store(data, 1, first)) == [7, 1, 3, 5]
    assert after_tiles(overwrite, store(data, 1, first)) == [7, 7, 3, 5]


@pytest.mark.parametrize(("passes", "expected"), [(0, [0, 1]), (6, [8, 13])])
def test_carried_values_change_all_at_once(passes, expected):
    a, b = variable("a", dtype=one.dtype), variable("b", dtype=one.dtype)
    numbers = loop(step, passes, carry=[(one - one, a, b), (one, b, a + b)])
    assert after_tiles(numbers, store(data, 0, result(numbers, 0)), store(data, 1, result(numbers, 1)))[:2] == expected


def test_operations_on_whole_tiles():
    square = load(data, index_of(iota(2, 1)) * 2 + index_of(iota(2)))
    places = index_of(iota(2, 1)) * 2 + index_of(iota(2))
    assert after_tiles(store(data, places, on(square, Ops.PERMUTE, (1, 0)))) == [1, 3, 5, 5]
    assert after_tiles(store(data, places, reduced(square, Ops.ADD, 1))) == [6, 6, 8, 8]
    assert after_tiles(store(data, places, on(square, Ops.CUMULATIVE, Reduction(Ops.ADD, (1,))))) == [1, 6, 3, 8]


def test_faults_in_tiles():
    with pytest.raises(CompilerError, match="store at 4 is outside"):
        after_tiles(store(data, lane + 1, one))
    with pytest.raises(CompilerError, match="element 0 of scratch memory 0 before it is written"):
        after_tiles(store(scratch, index_of(task), one), store(data, 0, load(scratch, 0)), tasks=2)
    with pytest.raises(CompilerError, match="variable step"):
        after_tiles(loop(step, 2, store(data, index_of(step), one)), store(data, index_of(step), one))
    with pytest.raises(CompilerError, match="before its loop has run"):
        after_tiles(store(data, 0, result(loop(step, 2, carry=[(one, variable("a", dtype=one.dtype), one)]))))
