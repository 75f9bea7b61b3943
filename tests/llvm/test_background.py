"""Generating code on helper threads, through forks, Ctrl-C and exits."""

import ctypes
import threading

from jitgrad.cpu.targets import host_target
from jitgrad.llvm import background
from jitgrad.llvm.background import Errand
from jitgrad.llvm.loader import Compilation, Library, compile_object
from tests.cpu.kernels import run_script, wait_until


def summing(count):
    """A function that gives its argument times `count`, and takes LLVM a while."""
    steps = (f"store volatile i64 %v{n}, ptr %slot\n%v{n + 1} = add i64 %v{n}, %x" for n in range(count))
    lines = ["define i64 @sum(i64 %x) {", "%slot = alloca i64", "%v0 = add i64 0, 0", *steps, f"ret i64 %v{count}", "}"]
    return "\n".join(lines)


def result_of(compilation):
    library = Library(compilation.object_code())
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("sum"))(1)


def wait_for_helpers_to_end():
    wait_until(lambda: not any(helper.is_alive() for helper in background._helpers.values()))


def test_helpers_work_side_by_side_and_then_end():
    wait_for_helpers_to_end()
    meeting = threading.Barrier(3, timeout=60)
    errands = [Errand(meeting.wait, helpers=2) for _ in range(2)]
    meeting.wait()
    wait_until(lambda: all(errand.is_done for errand in errands))
    wait_for_helpers_to_end()


def test_each_call_is_made_once_and_is_over_when_finished():
    calls = []
    errands = [Errand(lambda number=number: calls.append(number), helpers=3) for number in range(500)]
    for number in reversed(range(500)):
        errands[number].finish()
        assert number in calls
    assert sorted(calls) == list(range(500))


def test_code_is_the_same_whoever_generates_it():
    texts = [summing(count) for count in range(100, 124)]
    compilations = [Compilation(text, host_target(), helpers=4) for text in texts]
    assert [each.object_code() for each in compilations] == [compile_object(text, host_target()) for text in texts]


def test_the_caller_does_the_work_if_no_thread_starts(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    wait_for_helpers_to_end()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert result_of(Compilation(summing(3), host_target(), helpers=2)) == 3


def test_a_fork_ctrl_c_and_the_exit_may_come_while_helpers_work():
    run_script("""
        import atexit
        from tests.llvm.test_background import Compilation, host_target, result_of, summing

        def begin():
            return [Compilation(summing(200), host_target(), helpers=2) for _ in range(6)]

        def all_are_right(compilations):
            return list(map(result_of, compilations)) == [200] * 6

        pending = begin()
        in_child(lambda: all_are_right(pending) and all_are_right(begin()))
        assert all_are_right(pending)

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for helpers in (0, 2):
            slow = Compilation(summing(3000), host_target(), helpers)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                slow._errand.finish()
                time.sleep(60)
            except KeyboardInterrupt:
                del slow
        assert all_are_right(begin())

        atexit.register(lambda: all_are_right(begin()) or os._exit(1))
        begin()
    """)
