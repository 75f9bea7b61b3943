"""The thread pool: every task runs once, whatever the workers, the other callers and the process are doing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from jitgrad.cpu.native import routine, sharing
from jitgrad.cpu.targets import host_target
from jitgrad.engine.devices import target_named
from jitgrad.llvm.loader import compile_object
from jitgrad.llvm.procedures import procedures_text
from jitgrad.runtime.program import Jump, Operand
from tests.cpu.kernels import launch, linux_only, literal, load, meeting, run_script, wait_until, words


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_task_runs_once(threads):
    for tasks in (0, 1, 2, 3, 6, 7, 8, 127, 128, 129, 255, 256, 257, 897, 100_003):
        marks = words(tasks + 2)
        load(launch("mark", Operand(0, 8), tasks=tasks), threads=threads)(marks)
        assert marks.tolist() == [0, *[1] * tasks, 0]


def mirrored(tasks, threads, passes):
    """Kernels of changing widths, back to back, each of which reads what the last one wrote."""
    steps = [
        launch("mirror", Operand(1), Operand(0), literal(tasks), tasks=tasks),
        launch("mark", Operand(2), tasks=2),
        launch("mirror", Operand(0), Operand(1), literal(tasks), tasks=tasks),
        launch("count", Operand(3), Operand("arena"), literal(passes)),
        Jump(0, unless=Operand("arena")),
    ]
    values, marks = np.arange(tasks), words(2)
    load(*steps, arguments=4, arena=1, threads=threads)(values, words(tasks), marks, words())
    np.testing.assert_array_equal(values, np.arange(tasks) + 2 * passes)
    assert marks.tolist() == [passes, passes]


@pytest.mark.parametrize(("tasks", "threads"), [(2, 2), (9, 2), (5, 5), (31, 4), (700, 3)])
def test_no_task_is_lost_doubled_or_early_under_stress(tasks, threads):
    mirrored(tasks, threads, passes=30_000)


def test_several_python_threads_call_at_once():
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda tasks: mirrored(tasks, 3, passes=10_000), [4, 9, 33, 300]))


def test_a_caller_runs_alone_while_another_has_the_pool():
    arrived, marks = words(), words(8)
    hold = load(launch("meet", Operand(0), Operand(1), literal(3), tasks=2), arguments=2, threads=2)
    holder = threading.Thread(target=hold, args=(words(2), arrived))
    holder.start()
    wait_until(lambda: arrived[0] == 2)
    load(launch("mark", Operand(0), tasks=8), threads=2)(marks)
    arrived[0] = 3
    holder.join()
    assert marks.tolist() == [1] * 8


def test_threads_have_their_own_scratch_and_keep_their_shares():
    places = meeting(5)
    assert all(place % 64 == 0 for place in places)
    assert np.diff(sorted(places[1:])).min() >= host_target().max_scratch_bytes
    assert places[0] not in places[1:]
    # A thread that waits in its first task cannot take another's, so the order is fixed.
    assert meeting(5)[1:] == places[1:]


def test_a_call_lends_the_workers_scratch_that_is_larger_than_their_own():
    own, needed = meeting(3), host_target().max_scratch_bytes + 1
    lent = meeting(3, needed)
    assert all(place % 64 == 0 for place in lent) and np.diff(sorted(lent)).min() >= needed
    assert meeting(3)[1:] == own[1:]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_program_uses_no_more_threads_than_it_asks_for(threads):
    meeting(6)
    places = words(600)
    step = launch("meet", Operand(0), Operand(1), literal(0), tasks=len(places))
    call = load(step, arguments=2, threads=threads)
    for _ in range(5):
        call(places, words())
        assert len(set(places.tolist())) <= threads


@pytest.mark.parametrize("slow_task", [0, 8, 16])
def test_others_take_over_the_share_of_a_thread_that_is_held_up(slow_task):
    arrived = words()
    load(launch("straggle", literal(slow_task), Operand(0), literal(24), tasks=24), threads=3)(arrived)
    assert arrived[0] == 24


def test_denormals_are_kept():
    values = np.full(100_000, 1e-39, np.float32)
    expected = values * np.float32(0.5)
    load(launch("halve", Operand(0), tasks=len(values)), threads=3)(values)
    np.testing.assert_array_equal(values.view(np.uint32), expected.view(np.uint32))
    assert values.all()


@pytest.mark.parametrize("target", [target_named("neon"), replace(target_named("neon"), triple="arm64-apple-darwin")])
def test_the_runtime_compiles_for_other_machines(target):
    assert compile_object(procedures_text(routine.PROCEDURES + sharing.PROCEDURES, target), target)


@linux_only
def test_workers_start_on_demand_sleep_when_idle_and_wake_again():
    run_script("""
        def threads():
            return set(os.listdir("/proc/self/task"))

        def status(thread):
            lines = Path(f"/proc/self/task/{thread}/status").read_text().splitlines()
            return [line.split()[1] for line in lines if line.startswith("State") or "ctxt_switches" in line]

        def stay_asleep(workers):
            before = [status(worker) for worker in workers]
            time.sleep(0.05)
            return all(state == "S" for state, *_ in before) and before == [status(worker) for worker in workers]

        others = threads()
        load(launch("mark", Operand(0), tasks=1), threads=70)(words())
        load(launch("mark", Operand(0), tasks=9), threads=1)(words(9))
        assert threads() == others
        memory = resident_bytes()
        for _ in range(2):
            assert len(set(meeting(70))) == 70
            assert len(threads() - others) == 69
            wait_until(lambda: stay_asleep(threads() - others))
        assert resident_bytes() - memory < 20 << 20
    """)


def test_a_worker_on_its_way_to_sleep_misses_no_launch():
    run_script("""
        call = load(launch("meet", Operand(0), Operand(1), literal(2), tasks=2), arguments=2, threads=2)
        for microseconds in range(100, 300):
            call(words(2), words())
            resume = time.perf_counter() + microseconds * 1e-6
            while time.perf_counter() < resume:
                pass
    """)


def test_launches_do_without_workers_that_cannot_start():
    run_script("""
        threading.stack_size(1 << 60)
        marks = words(9)
        load(launch("mark", Operand(0), tasks=9), threads=4)(marks)
        assert marks.tolist() == [1] * 9
    """)


def test_a_forked_child_has_a_pool_of_its_own():
    run_script("""
        def meets():
            return len(set(meeting(3))) == 3

        in_child(meets)
        assert meets()
        in_child(lambda: meets() and in_child(meets) is None)

        arrived = words()
        step = launch("meet", Operand(0), Operand(1), literal(3), tasks=2)
        holder = threading.Thread(target=load(step, arguments=2, threads=2, arena=100_000), args=(words(2), arrived))
        holder.start()
        wait_until(lambda: arrived[0] == 2)
        in_child(lambda: meets() and load(arguments=0, arena=100_000)() is None)
        arrived[0] = 3
        holder.join()
        assert meets()
    """)


def test_the_process_ends_cleanly_while_daemon_threads_are_in_calls():
    run_script("""
        def repeat(call, marks):
            while True:
                call(marks)

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        slow_exit = SlowExit()
        for ending in ((), (Jump(0),)):
            marks = words(64)
            call = load(launch("mark", Operand(0), tasks=64), *ending, threads=3, arena=100_000)
            threading.Thread(target=repeat, args=(call, marks), daemon=True).start()
            wait_until(marks.all)
    """)
