"""Buffers, and the pool of blocks behind them."""

import copy
import pickle
import resource
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jitgrad.cpu import memory
from jitgrad.cpu.memory import Buffer
from jitgrad.ir import dtypes
from jitgrad.runtime.pool import SMALL_BYTES
from tests.cpu.kernels import linux_only, resident_bytes, run_script

SIZES = [0, 1, 65, 4097, SMALL_BYTES + 1, memory.HUGE_PAGE_BYTES + 1]


def of_bytes(size):
    return Buffer(dtypes.uint8, (size,))


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5, 7)])
def test_a_view_shows_the_buffer(dtype, shape):
    for buffer in (Buffer(dtype, shape), Buffer.allocator(dtype, shape)()):
        view = buffer.view()
        assert (buffer.dtype, buffer.shape, buffer.nbytes) == (dtype, shape, view.nbytes)
        assert (view.dtype, view.shape, view.ctypes.data) == (dtype.storage, shape, buffer.address)
        assert view.flags.c_contiguous and view.flags.writeable


@pytest.mark.parametrize("size", SIZES)
def test_live_buffers_are_aligned_and_apart(size):
    buffers = [of_bytes(size) for _ in range(5)]
    assert all(buffer.address % 64 == 0 for buffer in buffers)
    assert np.diff(sorted(buffer.address for buffer in buffers)).min() >= max(size, 1)


def test_a_size_class_fits_with_little_to_spare():
    for nbytes in [*range(2000), *((1 << power) + nudge for power in range(11, 40) for nudge in (-1, 0, 1))]:
        assert nbytes <= memory.POOL.size_class(nbytes).size <= max(nbytes + 64, nbytes * 1.25)


def _unaligned():
    array = np.zeros(41, np.uint8)[1:].view(np.float32)
    array[:] = np.arange(10)
    return array


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
ARRAYS = {
    "plain": GRID,
    "strided": GRID[::2, 1::3],
    "transposed": GRID.T,
    "reversed": GRID[::-1, ::-1],
    "broadcast": np.broadcast_to(GRID[0], (3, 6)),
    "unaligned": _unaligned(),
    "big-endian": GRID.astype(">f4"),
    "another dtype": GRID.astype(np.int64),
    "empty": GRID[:0],
    "0-d": np.array(2.5, np.float32),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_from_numpy_copies_any_array(kind):
    view = Buffer.from_numpy(ARRAYS[kind], dtypes.float32).view()
    np.testing.assert_array_equal(view, ARRAYS[kind].astype(np.float32), strict=True)
    assert not np.shares_memory(view, ARRAYS[kind])


def test_bfloat16_is_taken_as_bits_and_never_as_truncated_values():
    assert Buffer.from_numpy(np.array([0x3F80], ">u2"), dtypes.bfloat16).view().tolist() == [0x3F80]
    with pytest.raises(TypeError):
        Buffer.from_numpy(GRID, dtypes.bfloat16)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_duplicate_has_its_own_memory(duplicate):
    buffer = Buffer.from_numpy(GRID, dtypes.float32)
    other = duplicate(buffer)
    assert other.address != buffer.address and other.dtype is dtypes.float32
    np.testing.assert_array_equal(other.view(), GRID)


@pytest.mark.parametrize("size", SIZES)
def test_only_views_refer_to_a_buffer_and_its_memory_is_recycled_after_them(size):
    buffer, plain = of_bytes(size), object()
    assert sys.getrefcount(buffer) == sys.getrefcount(plain)
    address, alive, view = buffer.address, weakref.ref(buffer), buffer.view()[::2]
    del buffer
    other = of_bytes(size)
    assert alive() and other.address != address
    del view
    assert not alive()
    assert of_bytes(size).address == address


def test_dropping_a_small_buffer_runs_no_python_that_could_swallow_ctrl_c():
    buffer, events = of_bytes(100), []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del buffer
    sys.setprofile(None)
    assert "call" not in events


@pytest.mark.parametrize("shape", [(1 << 58,), (1 << 40, 1 << 40)])
def test_a_tensor_too_large_is_a_memory_error(shape):
    with pytest.raises(MemoryError, match=r"cannot allocate [\d,]+ bytes for a float32 tensor of shape \(\d+"):
        Buffer(dtypes.float32, shape)


def test_a_negative_extent_is_an_error():
    with pytest.raises(ValueError, match="negative"):
        Buffer(dtypes.float32, (-2, -3))


@linux_only
def test_repeated_allocation_takes_no_page_faults():
    def fill():
        for buffer in [of_bytes(size) for size in SIZES * 2]:
            buffer.view().fill(1)

    fill()
    fill()
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(100):
        fill()
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 50


@linux_only
@pytest.mark.parametrize("size", [1000, 100_000, 3 << 20])
def test_idle_memory_is_bounded(size, monkeypatch):
    monkeypatch.setattr(memory.POOL, "idle_limit", 8 << 20)
    of_bytes(1 << 20)  # Its return trims the pool to the new limit.
    before = resident_bytes()
    buffers = [of_bytes(size) for _ in range((48 << 20) // size)]
    while buffers:
        buffers.pop().view().fill(1)
    assert resident_bytes() - before < 24 << 20


def test_the_blocks_idle_longest_go_first(monkeypatch):
    monkeypatch.setattr(memory.POOL, "idle_limit", 1 << 20)
    sizes = [384 << 10, 256 << 10, 320 << 10, 448 << 10]
    for size in sizes:
        of_bytes(size)
    assert [len(memory.POOL.size_class(size).idle) for size in sizes] == [0, 1, 1, 1]


@linux_only
def test_idle_blocks_make_way_when_memory_runs_out():
    run_script("""
        import resource
        from jitgrad.cpu.memory import Buffer
        from jitgrad.ir import dtypes

        Buffer(dtypes.uint8, (192 << 20,))
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (32 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
        Buffer(dtypes.uint8, (128 << 20,))
    """)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_large_buffers_ask_for_huge_pages():
    buffer = of_bytes(5 << 20)
    assert buffer.address % memory.HUGE_PAGE_BYTES == 0
    inside = False
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            start, end = (int(bound, 16) for bound in first.split("-"))
            inside = start <= buffer.address < end
        elif inside and first == "VmFlags:":
            flags = rest
    assert "hg" in flags


def test_a_forked_child_cannot_change_its_parent():
    run_script(f"""
        from jitgrad.cpu.memory import Buffer
        from jitgrad.ir import dtypes

        views = [Buffer.from_numpy(np.zeros(size), dtypes.uint8).view() for size in {SIZES}]
        in_child(lambda: [view.fill(1) for view in views])
        assert not any(view.any() for view in views)
    """)


def test_threads_never_get_the_same_block(monkeypatch):
    monkeypatch.setattr(memory.POOL, "idle_limit", 200_000)

    def churn(mark):
        for _ in range(1000):
            views = [of_bytes(size).view()[:8] for size in (64, 40_000, 70_000)]
            for view in views:
                view.fill(mark)
            assert all((view == mark).all() for view in views)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(churn, range(4)))
    finally:
        sys.setswitchinterval(interval)
