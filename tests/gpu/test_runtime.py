"""Memory and programs on the GPU: on the card under `--device cuda`, and otherwise in the simulator."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine import Compiled, compile_function, statistics
from jitgrad.engine.devices import device_named
from jitgrad.gpu import graphs, memory
from jitgrad.gpu.driver import driver
from jitgrad.gpu.memory import GpuBuffer, synchronize
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import size
from jitgrad.ir.payloads import Function, WhileLoop
from jitgrad.settings import current_options
from tests.cpu.test_memory import ARRAYS
from tests.engine.running import assert_close, call, expected, job_for, param, randn, trace
from tests.gpu import simulator

pytestmark = pytest.mark.usefixtures("card")
simulated = pytest.mark.skipif("config.getoption('device') == 'cuda'", reason="counts the simulator's calls")


def compiled_for(build, *arrays, **settings):
    return Compiled(job_for(trace(build, *arrays), device_named("cuda").target(), **settings))


def on_card(array):
    return GpuBuffer.from_numpy(array, dtypes.BY_NAME[array.dtype.name])


def run(executable, *arguments):
    outputs = [GpuBuffer(*each) for each in executable.outputs]
    executable.call(*(getattr(each, "address", each) for each in (*arguments, *outputs)))
    return outputs


def chain(x, y):
    """Kernels that each need the whole of the one before."""
    centred = x - ops.max(ops.mean(x, 1) * 2)
    return ops.subtract(ops.multiply(centred, ops.max(centred + y, 0)), ops.max(centred * y, 1, keepdims=True))


def chained(x, y):
    centred = x - (x.mean(1) * 2).max()
    return centred * (centred + y).max(0) - (centred * y).max(1, keepdims=True)


@pytest.mark.parametrize("kind", ARRAYS)
def test_any_array_goes_there_and_back(kind):
    found = GpuBuffer.from_numpy(ARRAYS[kind], dtypes.float32).copy().view()
    np.testing.assert_array_equal(found, ARRAYS[kind].astype(np.float32), strict=True)


@pytest.mark.parametrize("nbytes", [memory.INLINE_BYTES, memory.INLINE_BYTES + 1, (21 << 20) + 3])
def test_an_array_may_change_as_soon_as_its_copy_is_queued(nbytes):
    array, buffers = np.arange(nbytes).astype(np.uint8) % 251, []
    for _ in range(6):
        buffers.append(on_card(array))
        array += 1
    for number, buffer in enumerate(buffers):
        assert np.array_equal(buffer.view(), array - np.uint8(6 - number))


@pytest.mark.parametrize("nbytes", [0, 1, 1000, 1 << 20])
def test_memory_is_aligned_and_recycled(nbytes):
    first, second = (GpuBuffer(dtypes.uint8, (nbytes,)) for _ in range(2))
    address = first.address
    assert address % 256 == second.address % 256 == 0 and abs(second.address - address) >= max(nbytes, 1)
    del first
    assert GpuBuffer(dtypes.uint8, (nbytes,)).address == address


@pytest.mark.parametrize("lent", [False, True])
def test_a_buffer_that_dies_in_a_cycle_returns_its_memory_to_the_pool_and_not_to_the_driver(lent):
    gc.collect()
    cycle = [buffer := on_card(randn(777))]
    cycle.append(cycle)
    synchronize()
    address, held = buffer.address, len(driver().held)
    for _ in range(2 * lent):
        buffer.lend()
    del cycle, buffer
    gc.collect()
    synchronize()
    assert (len(driver().held), on_card(randn(777)).address) == (held, address)


@pytest.mark.parametrize("share", [1, 2**30])
def test_a_tensor_too_large_is_a_memory_error_and_the_card_goes_on(share):
    held = on_card(randn(1 << 16))
    with pytest.raises(MemoryError, match=r"cannot allocate [\d,]+ bytes for a uint8 tensor of shape .* on cuda"):
        GpuBuffer(dtypes.uint8, (driver().memory_bytes * share,))
    np.testing.assert_array_equal(held.view(), randn(1 << 16))


@simulated
def test_idle_memory_is_bounded_and_makes_way():
    buffers = [GpuBuffer(dtypes.uint8, (simulator.MEMORY_BYTES // 16,)) for _ in range(10)]
    buffers.clear()
    synchronize()
    assert simulator.MEMORY_BYTES // 8 < simulator.counts["bytes"] < simulator.MEMORY_BYTES // 3
    GpuBuffer(dtypes.uint8, (simulator.MEMORY_BYTES * 7 // 8,))


def test_results_are_fresh_whatever_addresses_the_calls_have():
    arrays = [randn(300, 70, seed=seed) for seed in range(3 * graphs.GRAPHS_PER_RUN)]
    executable, buffers = compiled_for(chain, *arrays[:2]).bind(), list(map(on_card, arrays))
    pairs = [(0, 0), (0, 1), (0, 1), *((n, n // 3) for n in range(len(arrays))), (0, 1), (2, 2), (0, 1)]
    results = [run(executable, buffers[x], buffers[y])[0] for x, y in pairs]
    assert_close([each.view() for each in results], [chained(arrays[x], arrays[y]) for x, y in pairs])


@simulated
def test_a_steady_call_is_one_graph_launch_and_a_new_address_updates_only_its_kernels():
    compiled, x = compiled_for(chain, *[randn(300, 70)] * 2), on_card(randn(300, 70))
    executable = compiled.bind()
    for _ in range(3):
        run(executable, x, x)
    before = simulator.counts.copy()
    run(executable, x, x)
    assert len(compiled.kernels) > 1 and simulator.counts - before == {"cuGraphLaunch": 1}
    kept = [run(executable, x, x) for _ in range(3 * graphs.GRAPHS_PER_RUN)]
    before = simulator.counts.copy()
    kept += run(executable, x, x)
    assert (simulator.counts - before)["cuGraphExecKernelNodeSetParams_v2"] == 1


@pytest.mark.parametrize("call_name", ["cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"])
def test_ctrl_c_while_a_graph_is_built_leaves_the_card_working(call_name, monkeypatch):
    x = randn(300, 70)
    executable, library = compiled_for(chain, x, x).bind(), driver().library
    function = getattr(library, call_name)

    def interrupted(*arguments):
        function(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(library, call_name, interrupted)
        run(executable, x, x)
    synchronize()
    assert_close([run(executable, x, x)[0].view()], [chained(x, x)])


def test_arguments_may_lie_on_the_host():
    small, large, empty = randn(3), randn(3, 10_000), randn(0)
    executable = compiled_for(lambda a, b, c, d: (a * ops.sum(b, 1) + c, d + d), small, large, randn(), empty).bind()
    results = [run(executable, small + n, large * n, ctypes.c_float(n), empty)[0] for n in range(4)]
    assert_close([each.view() for each in results], [(small + n) * (large * n).sum(1) + n for n in range(4)])


def test_a_failed_check_touches_nothing_and_is_raised_once_at_the_next_wait():
    table, good = randn(5, 4), np.array([1, 4])

    def step(table, rows, columns):
        picked = ops.take(ops.take(table, rows, axis=0), columns, axis=1)
        return table + ops.sum(picked), picked

    executable, state = compiled_for(step, table, good, good, updates=[(0, 0)]).bind(), on_card(table)
    for rows, columns, extent in [(good << 40, good - 1, 5), (good, good, 4), (good + 1, good - 1, 5)]:
        run(executable, state, rows, columns)
        with pytest.raises(IndexError, match=str(extent)):
            synchronize()
        np.testing.assert_array_equal(state.view(), table)
    run(executable, state, good, good)
    (picked,) = run(executable, state, good, good - 1)
    with pytest.raises(IndexError):
        picked.view()
    np.testing.assert_array_equal(picked.view(), table[good][:, good - 1])


def walk(table, limit):
    """Adds up the table's first `limit` entries in a loop."""
    params = (param(0, (), dtypes.int64), param(1, ()), param(2, table.shape), param(3, (), dtypes.int64))
    place, total, inner, end = params
    body = Function(params, (place + 1, total + ops.take(inner, place, axis=0)))
    state = (UOp.const(dtypes.int64, 0), UOp.const(dtypes.float32, 0), table, limit)
    loop = UOp(Ops.WHILE, dtypes.void, state, WhileLoop(Function(params, (place < end,)), body))
    return UOp(Ops.RESULT, dtypes.float32, (loop,), 1) * 2


def test_a_loop_runs_until_its_condition_or_a_check_fails():
    table = randn(6)
    executable = compiled_for(walk, table, np.array(0)).bind()
    for limit in (0, 6, 3):
        assert_close([run(executable, table, np.array(limit))[0].view()], [table[:limit].sum() * 2])
    with pytest.raises(IndexError):
        run(executable, table, np.array(10**9))
    synchronize()


def test_constants_are_prepared():
    arrays = randn(33, 90), randn(70, 90)
    compiled = compiled_for(lambda x, w: ops.matmul(x, ops.matrix_transpose(ops.tanh(w))), *arrays, constants=[1])
    assert_close(call(compiled, arrays), [arrays[0] @ np.tanh(arrays[1]).T])


def test_a_stored_function_is_loaded_and_takes_any_run_time_size():
    x = param(0, (size("rows"), size("columns", 1)))
    function = Function((x,), (ops.softmax(x, 0) * ops.sum(x),))
    compile_function(function, current_options(), device="cuda")
    compile_function.cache_clear()
    loaded = statistics.functions_loaded
    stored = compile_function(function, current_options(), device="cuda")
    assert statistics.functions_loaded == loaded + 1
    for rows, columns in ((0, 3), (1, 1), (200, 70)):
        arrays, sizes = [randn(rows, columns)], {"rows": rows, "columns": columns}
        assert_close(call(stored, arrays, sizes), expected(function, arrays, sizes))


def test_threads_share_a_function():
    executable = compiled_for(chain, *[randn(300, 70)] * 2).bind()

    def work(seed):
        x = randn(300, 70, seed=seed)
        results = [run(executable, on_card(x), x + n)[0] for n in range(20)]
        assert_close([each.view() for each in results], [chained(x, x + n) for n in range(20)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(8)))


def test_a_dropped_function_frees_its_code_and_graphs():
    def held_after(count):
        executable, x = compiled_for(lambda x: x * x + 7, randn(count)).bind(), on_card(randn(count))
        for _ in range(3):
            run(executable, x)
        del executable, x
        gc.collect()
        synchronize()
        return len(driver().held)

    assert held_after(11) >= held_after(12) >= held_after(13)


def test_debug_2_times_each_kernel(capsys):
    arrays = [randn(300, 70)] * 2
    job = job_for(trace(chain, *arrays), device_named("cuda").target())
    compiled = Compiled(replace(job, options=job.options.changed(debug=2)))
    assert_close(call(compiled, arrays), [chained(*arrays)])
    assert capsys.readouterr().err.count("GB/s") == len(compiled.kernels)


def test_a_search_keeps_the_answer():
    arrays = [randn(64, 96)]
    job = job_for(trace(lambda x: ops.softmax(x, 1), *arrays), device_named("cuda").target())
    compiled = Compiled(replace(job, options=job.options.changed(beam=1, search_seconds=0.5)))
    assert_close(call(compiled, arrays), expected(job.function, arrays))
