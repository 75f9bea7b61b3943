"""Threads, forks, Ctrl-C and memory."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as executor:
        yield executor
    sys.setswitchinterval(interval)


def test_threads_share_a_jitted_function(pool):
    w = jg.arange(3) + 1
    f = jg.jit(lambda x, n: x * w + n)
    results = pool.map(lambda n: f(np.full(3, n), n).tolist(), range(400))
    assert list(results) == [[2 * n, 3 * n, 4 * n] for n in range(400)]


def test_threads_never_see_half_a_write(pool):
    x = jg.zeros(50_000, jg.int32)
    step = jg.jit(lambda: x.assign(x + 1) is None)

    def work(number):
        step()
        seen = np.asarray(x)
        first = seen[0]
        return (seen == first).all()

    assert all(pool.map(work, range(400)))
    assert x.numpy()[0] == 400


def test_threads_realize_one_tensor(pool):
    for n in range(100):
        x = Tensor(np.full(1000, n))
        x += 1
        assert set(pool.map(lambda tensor: tensor.numpy()[-1], [x] * 4)) == {n + 1}


def test_threads_draw_different_numbers(pool):
    draw = jg.jit(lambda: Tensor.rand(2))
    assert len(set(pool.map(lambda _: tuple(draw().tolist()), range(200)))) == 200


def test_a_trace_is_private_to_its_thread(pool):
    w = Tensor(1.0, requires_grad=True)

    def elsewhere():
        return (w * 2).requires_grad, w.item(), jg.jit(lambda: w + 1)().item()

    seen = []

    @jg.jit
    @jg.no_grad()
    def f():
        w.assign(w + 10)
        seen.append(pool.submit(elsewhere).result())

    f()
    assert (seen, w.item()) == ([(True, 1, 2)], 11)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_cannot_change_its_parent():
    x = jg.zeros(100_000)
    step = jg.jit(lambda: x.assign(x + 1).sum())
    step()
    if (child := os.fork()) == 0:
        code = 1
        try:
            code = int(step().item() != 200_000 or (x * 3).max().item() != 6)
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert step().item() == 200_000


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
def test_a_child_forked_during_a_write_sees_a_whole_value(run, pool):
    x, done = jg.zeros(2_000_000, jg.int32), threading.Event()
    step = run(lambda: x.assign(x + 1).realize() is None)
    step(), step()

    def write():
        while not done.is_set():
            step()

    writer = pool.submit(write)
    try:
        for _ in range(5):
            time.sleep(0.002)
            if (child := os.fork()) == 0:
                code = 1
                try:
                    signal.alarm(10)
                    code = int(np.ptp(x.numpy()) != 0)
                finally:
                    os._exit(code)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
    writer.result()


@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
def test_a_signal_handler_can_read_a_tensor_that_is_being_written(run):
    x, seen, steps = jg.zeros(20_000, jg.int32), [], 3
    step = run(lambda: x.assign(x + 1).realize() is None)
    step(), step(), step()
    previous = signal.signal(signal.SIGALRM, lambda *_: seen.append(np.ptp(x.numpy())))
    try:
        for attempt in range(200):
            signal.setitimer(signal.ITIMER_REAL, 2e-5 + attempt * 1e-7)
            while len(seen) <= attempt:
                step()
                steps += 1
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert (max(seen), x.numpy()[0]) == (0, steps)


@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
def test_ctrl_c_stops_a_loop_and_loses_nothing(run):
    x = Tensor(1)
    spin = run(lambda limit: x.assign(jg.while_loop(lambda n: n != limit, lambda n: n + 2, x)) is None)
    spin(Tensor(5))
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        spin(Tensor(0))
    assert x.item() == 5


def test_a_dropped_function_lets_go_of_everything():
    def make():
        w = Tensor([1.0, 2.0])
        f = jg.jit(lambda x: x * w)
        return f, f(Tensor(2.0)), weakref.ref(w), weakref.ref(w.uop.arg)

    f, result, *references = make()
    del f
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert result.tolist() == [2, 4]


def test_arguments_are_not_kept():
    f, x = jg.jit(lambda x: x[0] + 1), Tensor([1.0])
    buffer = weakref.ref(x.uop.arg)
    f([x])
    del x
    assert buffer() is None


def test_ever_new_operations_fill_only_bounded_caches():
    x = Tensor([1.0])

    def run(start):
        for n in range(start, start + 3000):
            x * (n + 0.5), x.maximum(n)
        return len(gc.get_objects())

    assert -run(0) + run(3000) < 3000


def test_repeated_calls_take_no_more_memory():
    w = Tensor([1.0, 2.0], requires_grad=True)
    f = jg.jit(lambda x, n: x * w + n)

    def run(start):
        for n in range(start, start + 500):
            (f(Tensor([1.0, 1.0]), n) * (n % 100)).sum().item()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run(0)
    tracemalloc.start()
    try:
        assert -run(500) + run(1000) < 20_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
def test_ctrl_c_never_leaves_a_write_half_done(run):
    x = jg.zeros(2, jg.int64)
    step = run(lambda: x.assign(x + 1).realize() is None)
    step(), step()
    steps, previous = 2, signal.signal(signal.SIGALRM, signal.default_int_handler)
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # a finalizer swallows Ctrl-C

    def step_for(seconds):  # a function, since Python 3.13.0 leaves a loop's jump back outside the `with` around it
        nonlocal steps
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            step()
            steps += 1
        time.sleep(1e-4)

    try:
        for attempt in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                step_for(2e-5 + attempt * 1e-7)
            assert x.tolist() in ([steps] * 2, [steps + 1] * 2)
            steps = x.tolist()[0]
    finally:
        signal.signal(signal.SIGALRM, previous)
        sys.unraisablehook = hook
