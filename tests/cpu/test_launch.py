"""The native routine: arguments, steps, workspaces, errors and signals."""

import gc
import resource
import sys
import threading
import weakref
from types import BuiltinFunctionType

import numpy as np
import pytest

from jitgrad.runtime.program import Jump, Operand, Require
from tests.cpu.kernels import launch, linux_only, literal, load, resident_bytes, run_script, wait_until, words

ON_STACK, OFF_STACK = 1000, 100_000


def test_an_empty_program_is_a_builtin_that_gives_none():
    call = load(arguments=0)
    assert isinstance(call, BuiltinFunctionType)
    assert call() is None


def test_arguments_are_addresses_or_buffers():
    call, out = load(launch("put", Operand(0), Operand(1, 8)), arguments=2), words()
    frozen = np.arange(3.0)
    frozen.flags.writeable = False
    for argument in (frozen, frozen.data, np.zeros((), np.float16), np.zeros((2, 3), bool)):
        call(out.ctypes.data, argument)
        assert out[0] == np.asarray(argument).ctypes.data + 8
    for address in (0, 1, 1 << 47):
        call(out, address)
        assert out[0] == address + 8


@pytest.mark.parametrize("value", [0, -1, -(1 << 63), (1 << 63) - 1, (1 << 64) - 1])
def test_a_literal_is_any_word(value):
    out = words()
    load(launch("put", Operand(0), literal(value)))(out)
    assert int(out[0]) % (1 << 64) == value % (1 << 64)


@pytest.mark.parametrize("count", [0, 2])
def test_the_number_of_arguments_is_checked(count):
    with pytest.raises(TypeError, match="takes 1"):
        load()(*[0] * count)


@pytest.mark.parametrize(
    ("bad", "error"), [(None, TypeError), (1.5, TypeError), (1 << 70, OverflowError), (words(4)[::2], ValueError)]
)
def test_a_bad_argument_runs_nothing_and_leaves_no_buffer_held(bad, error):
    before, after = bytearray(8), bytearray(8)
    with pytest.raises(error):
        load(launch("mark", Operand(0)), arguments=3)(before, bad, after)
    assert before == bytes(8)
    before.clear()  # A bytearray cannot be resized while its buffer is held.
    after.clear()


@pytest.mark.parametrize("arena", [ON_STACK, OFF_STACK])
def test_calls_leave_reference_counts_alone(arena):
    message, flag = "".join(["out of ", "range"]), np.ones(1, bool)
    call = load(Require(Operand(0), message), arena=arena)
    counts = sys.getrefcount(message), sys.getrefcount(flag)
    call(flag)
    flag[0] = False
    with pytest.raises(IndexError):
        call(flag)
    assert (sys.getrefcount(message), sys.getrefcount(flag)) == counts


def test_thousands_of_steps_and_arguments():
    cells = [words() for _ in range(5000)]
    steps = [launch("put", Operand(number), literal(number)) for number in range(len(cells))]
    load(*steps, arguments=len(cells))(*[cell if n % 3 else cell.ctypes.data for n, cell in enumerate(cells)])
    np.testing.assert_array_equal(np.concatenate(cells), np.arange(len(cells)))


@pytest.mark.parametrize("flag", [0, 1, 2])
def test_a_jump_is_taken_unless_its_flag_is_true(flag):
    out = words(3)
    steps = [
        Jump(3, unless=Operand(1)),
        launch("mark", Operand(0)),
        Jump(5),
        launch("mark", Operand(0, 16), tasks=0),
        launch("mark", Operand(0, 8)),
    ]
    load(*steps, arguments=2)(out, bytes([flag]))
    assert out.tolist() == ([1, 0, 0] if flag else [0, 1, 0])


def test_a_loop_goes_on_where_it_was_after_looking_for_signals():
    out, passes = words(2), 20_000_000
    steps = [
        launch("mark", Operand(0, 8)),
        launch("count", Operand(0), Operand("arena"), literal(passes)),
        Jump(1, unless=Operand("arena")),
    ]
    load(*steps, arena=1)(out)
    assert out.tolist() == [passes, 1]


def test_a_failed_requirement_ends_the_call_with_its_own_message():
    out = words(2)
    steps = [
        Require(Operand(1), "first"),
        launch("mark", Operand(0)),
        Require(Operand(1, 1), "índex 100% out of range"),
        launch("mark", Operand(0, 8)),
    ]
    with pytest.raises(IndexError, match=r"^índex 100% out of range$"):
        load(*steps, arguments=2)(out, bytes([1, 0]))
    assert out.tolist() == [1, 0]


@pytest.mark.parametrize(("work", "loops", "held"), [(100, False, 1), (10**9, False, 0), (100, True, 0)])
def test_the_gil_is_kept_only_for_tiny_work(work, loops, held):
    out = words()
    load(launch("gil", Operand(0)), Jump(0 if loops else 2, unless=Operand(1)), arguments=2, work=work)(out, b"\1")
    assert out[0] == held


@pytest.mark.parametrize("size", [1, ON_STACK, OFF_STACK, 5 << 20])
def test_arena_and_scratch_are_aligned_and_apart(size):
    out = words(3)
    steps = [
        launch("fill", Operand("arena"), literal(size), literal(size)),
        launch("put", Operand(0), Operand("arena")),
        launch("meet", Operand(0, 8), Operand(0, 16), literal(1)),
    ]
    load(*steps, arena=size, scratch=size)(out)
    arena, scratch, _ = out.tolist()
    assert arena % 64 == scratch % 64 == 0
    assert abs(arena - scratch) >= size


@pytest.mark.parametrize("size", [ON_STACK, OFF_STACK])
def test_each_running_call_has_its_own_arena(size):
    steps = [launch("put", Operand(0), Operand("arena")), launch("meet", Operand(0, 8), Operand(1), literal(3))]
    call, outs, arrived = load(*steps, arguments=2, arena=size), [words(2) for _ in range(3)], words()
    threads = [threading.Thread(target=call, args=(out, arrived)) for out in outs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.diff(sorted(out[0] for out in outs)).min() >= size


@linux_only
def test_programs_take_turns_with_one_arena_and_take_no_page_faults():
    out, places = words(), set()
    calls = [
        load(
            launch("fill", Operand("arena"), literal(0), literal(size)),
            launch("put", Operand(0), Operand("arena")),
            arena=size,
        )
        for size in (100_000, 1 << 20, 9 << 20)
    ]
    calls[-1](out)
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for call in calls * 50:
        call(out)
        places.add(int(out[0]))
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 25
    assert len(places) == 1


@linux_only
def test_an_enormous_arena_is_not_kept():
    touched = 64 << 20
    call = load(launch("fill", Operand("arena"), literal(0), literal(touched)), arguments=0, arena=(1 << 30) + 1)
    before = resident_bytes()
    call()
    assert resident_bytes() - before < touched // 2


@pytest.mark.parametrize("size", [1 << 60, 1 << 80])
def test_an_arena_too_large_is_a_memory_error(size):
    with pytest.raises(MemoryError, match=r"cannot allocate [\d,]+ bytes .* intermediate"):
        load(arguments=0, arena=size)()
    load(arguments=0, arena=OFF_STACK)()


def test_owners_live_exactly_as_long_as_the_builtin():
    owner = threading.Event()
    call, alive = load(owners=(owner,)), weakref.ref(owner)
    del owner
    gc.collect()
    assert alive()
    del call
    assert not alive()


@linux_only
def test_memory_stays_flat_over_calls_and_programs():
    def churn():
        for number in range(2000):
            call = load(launch("mark", Operand(0), tasks=4), arena=number * 100, threads=2)
            for _ in range(50):
                call(words(4))

    churn()
    before = resident_bytes()
    churn()
    assert resident_bytes() - before < 400_000


def test_other_threads_run_during_a_loop():
    state = words(2)
    call = load(launch("mark", Operand(0)), Jump(0, unless=Operand(0, 8)), work=1)
    thread = threading.Thread(target=call, args=(state,))
    thread.start()
    wait_until(lambda: state[0] > 0)
    state[1] = 1
    thread.join()


def test_ctrl_c_stops_an_endless_loop_and_calls_work_afterwards():
    run_script("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for threads in (1, 3):
            state = words(4)
            call = load(launch("mark", Operand(0), tasks=4), Jump(0), threads=threads, arena=100_000)

            def interrupt():
                wait_until(lambda: state[0] > 0)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt).start()
            try:
                call(state)
            except KeyboardInterrupt:
                assert len(set(state.tolist())) == 1
        assert len(set(meeting(3))) == 3
    """)


def test_a_signal_handler_may_call_programs_and_let_the_loop_go_on():
    run_script("""
        state = words(2)
        finish = load(launch("put", Operand(0, 8), literal(1)), arena=100_000)
        call = load(launch("mark", Operand(0)), Jump(0, unless=Operand(0, 8)), arena=100_000)
        signal.signal(signal.SIGALRM, lambda *_: finish(state))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        call(state)
    """)
