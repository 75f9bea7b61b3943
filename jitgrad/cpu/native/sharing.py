"""The native code of the thread pool: how the tasks of one launch are shared out, run and waited for.

Thread 0 is the caller and the others are workers. Each has a *share*: a contiguous run of the tasks, cut into batches.
A thread claims batches from the front of its own share, and then from the back of the others'. The launch is over when
every batch is done, whoever did it, so nobody waits for a worker that is late or asleep.

A late worker may still be looking at shares when the next launch begins. That is harmless, because a claim is one
compare-and-swap on a word that names the launch, and only a thread with a claim reads what there is to run.
"""

from __future__ import annotations

import time
from enum import IntEnum

from jitgrad.cpu.native.loading import nanoseconds
from jitgrad.llvm.procedures import WORD_BYTES, Condition, Procedure, Word

MAX_THREADS = 1024
"""As many as a default CPU affinity mask has bits."""
RECORD_BYTES = 128
"""The room for the pool's record and for each share after it: the pair of cache lines that a core fetches together."""

# A claim costs a few nanoseconds, so a share of many tasks is claimed in runs. The worst imbalance is under 1%.
_MAX_BATCHES = 128
# The word of claims is `launch * _LAUNCH + back * _BACK + front`; batches `front` to `back` - 1 are unclaimed.
_BACK = 1 << 8
_LAUNCH = 1 << 16

# A worker spins for 160 microseconds in all, which outlasts the Python between two calls. Between rounds it offers
# its core to others.
_IDLE_ROUNDS = 8
_IDLE_ROUND_NANOSECONDS = 20_000
# A caller that yields may lose its core for milliseconds, so it first gives a running worker time to finish.
_JOIN_ROUND_NANOSECONDS = 100_000
# About a microsecond of pauses, beside which a look at the clock is cheap.
_PAUSES = 32


class Pool(IntEnum):
    THREADS = 0  # the workers that have started, and the caller
    THREADS_ASKED = 1  # more than THREADS if the system refused some
    SHARE_OUT = 2  # the address of `share_out`
    BUSY = 3  # 1 while a caller has the pool
    LAUNCH = 4  # the latest launch's number times _LAUNCH


class Share(IntEnum):
    # One cache line carries a launch to a worker, and its completion back.
    CLAIMS = 0
    UNFINISHED = 1  # batches
    KERNEL = 2
    OPERANDS = 3
    FIRST_TASK = 4
    END_TASK = 5
    BATCH_TASKS = 6
    THREADS = 7  # how many take part in the launch
    # The other line seldom changes.
    ASLEEP = 8
    ALARM = 9  # a lock of Python's, as a portable semaphore: the worker sleeps by taking it
    POOL = 10
    THREAD = 11
    SCRATCH = 12
    LENT = 13  # scratch that the caller has for this thread in place of its own, or 0


def _share_of(pool: Word, thread: Word) -> Word:
    return pool + (thread + 1) * RECORD_BYTES


def share_out(
    code: Procedure, pool: Word, wanted: Word, kernel: Word, operands: Word, tasks: Word, scratch: Word, lent: Word
) -> None:
    """Run all of a kernel's tasks on up to `wanted` threads, which is no more than `tasks`.

    Unless `lent` is zero, so many bytes for each thread lie at `scratch`.
    """
    with code.when(pool.exchange(Pool.BUSY, 1) != 0):
        code.give(code.call(kernel, operands, 0, tasks, scratch))
    threads = wanted.at_most(pool.acquire(Pool.THREADS))
    launch = pool[Pool.LAUNCH] + _LAUNCH
    pool[Pool.LAUNCH] = launch
    with code.count(threads) as index:
        # The caller's and then the workers' from the last: a thread that sees its own share also sees the caller's,
        # and those of the workers that it wakes.
        thread = (index == 0).choose(0, threads - index)
        first, end = tasks * thread // threads, tasks * (thread + 1) // threads
        batch_tasks = (end - first + (_MAX_BATCHES - 1)) // _MAX_BATCHES
        batches = (end - first + batch_tasks - 1) // batch_tasks
        share = _share_of(pool, thread)
        share[Share.UNFINISHED] = batches
        share[Share.KERNEL] = kernel
        share[Share.OPERANDS] = operands
        share[Share.FIRST_TASK] = first
        share[Share.END_TASK] = end
        share[Share.BATCH_TASKS] = batch_tasks
        place = (lent == 0).choose(0, scratch + thread * lent)
        with code.when(share[Share.LENT] != place):
            share[Share.LENT] = place
        share.release(Share.THREADS, threads)
        share.release(Share.CLAIMS, launch + batches * _BACK)
    code.call(take_part, pool, 0, threads, launch, scratch)
    with code.count(threads) as thread:
        share = _share_of(pool, thread)
        with code.loop():
            unfinished = share.acquire(Share.UNFINISHED)
            code.leave_if(unfinished == 0)
            code.call(watch, share + Share.UNFINISHED * WORD_BYTES, unfinished, _JOIN_ROUND_NANOSECONDS)
    pool.release(Pool.BUSY, 0)


def take_part(code: Procedure, pool: Word, thread: Word, threads: Word, launch: Word, scratch: Word) -> None:
    """One thread's part in a launch."""
    # Waking is a system call, so it spreads down a binary tree. The fence pairs with the one in `wait_for_launch`:
    # either a worker sees its new share, or it is seen to be asleep.
    code.fence()
    with code.count(2) as side:
        child = thread * 2 + side + 1
        with code.when(child < threads):
            code.call(wake, _share_of(pool, child))
    with code.count(threads) as distance:
        owner = thread + distance
        share = _share_of(pool, (owner < threads).choose(owner, owner - threads))
        _run_batches(code, share, distance == 0, launch, scratch)


def _run_batches(code: Procedure, share: Word, is_own: Condition, launch: Word, scratch: Word) -> None:
    done = code.variable(0)
    with code.loop():
        claims = share.acquire(Share.CLAIMS)
        front, back = claims & (_BACK - 1), (claims & (_LAUNCH - 1)) // _BACK
        code.leave_if(((claims & -_LAUNCH) != launch) | (front == back))
        with code.when(share.replace(Share.CLAIMS, claims, claims + is_own.choose(1, -_BACK))):
            batch_tasks = share[Share.BATCH_TASKS]
            first = share[Share.FIRST_TASK] + is_own.choose(front, back - 1) * batch_tasks
            end = (first + batch_tasks).at_most(share[Share.END_TASK])
            code.call(share[Share.KERNEL], share[Share.OPERANDS], first, end, scratch)
            done.set(done + 1)
    with code.when(done != 0):
        share.subtract(Share.UNFINISHED, done)


def watch(code: Procedure, address: Word, old: Word, patience: Word) -> None:
    """Give 1 as soon as the word at `address` is not `old`. After `patience` nanoseconds, yield the core and give 0."""
    deadline = code.variable(0)
    with code.loop():
        with code.count(_PAUSES):
            with code.when(address.acquire(0) != old):
                code.give(1)
            code.pause()
        now = nanoseconds(code, time.CLOCK_MONOTONIC)
        deadline.set((deadline == 0).choose(now + patience, deadline))
        code.leave_if(now >= deadline)
    code.call("sched_yield")


def wake(code: Procedure, share: Word) -> None:
    """Ring a worker's alarm, once for each time that it goes to sleep."""
    with code.when(share.acquire(Share.ASLEEP) != 0), code.when(share.exchange(Share.ASLEEP, 0) != 0):
        code.call("PyThread_release_lock", share[Share.ALARM])


def wait_for_launch(code: Procedure, share: Word, claims: Word) -> None:
    """Spin, and then sleep, while a worker's word of claims is `claims`."""
    with code.count(_IDLE_ROUNDS):
        changed = code.call(watch, share + Share.CLAIMS * WORD_BYTES, claims, _IDLE_ROUND_NANOSECONDS)
        with code.when(changed != 0):
            code.give()
    share.release(Share.ASLEEP, 1)
    code.fence()
    with code.when(share.acquire(Share.CLAIMS) != claims):
        code.call(wake, share)
    code.call("PyThread_acquire_lock", share[Share.ALARM], 1)


def work(code: Procedure, share: Word) -> None:
    """A worker's life."""
    latest = code.variable(0)
    with code.loop():
        claims = share.acquire(Share.CLAIMS)
        launch = claims & -_LAUNCH
        with code.when(launch == latest):
            code.call(wait_for_launch, share, claims)
        with code.when(launch != latest):
            latest.set(launch)
            threads = share.acquire(Share.THREADS)
            lent = share[Share.LENT]
            scratch = (lent == 0).choose(share[Share.SCRATCH], lent)
            code.call(take_part, share[Share.POOL], share[Share.THREAD], threads, launch, scratch)


def add_worker(code: Procedure, pool: Word, scratch: Word) -> None:
    """Start one more worker and give 1, or give 0 if that cannot be done. The caller holds the GIL throughout."""
    thread = pool[Pool.THREADS]
    alarm = code.call("PyThread_allocate_lock")
    with code.when((thread == MAX_THREADS) | (alarm == 0)):
        code.give(0)
    code.call("PyThread_acquire_lock", alarm, 1)
    share = _share_of(pool, thread)
    share[Share.CLAIMS] = 0
    share[Share.ASLEEP] = 0
    share[Share.ALARM] = alarm
    share[Share.POOL] = pool
    share[Share.THREAD] = thread
    share[Share.SCRATCH] = scratch
    with code.when(code.call("PyThread_start_new_thread", code.address_of(work), share) == -1):
        code.give(0)
    pool.release(Pool.THREADS, thread + 1)
    code.give(1)


PROCEDURES = (share_out, take_part, watch, wake, wait_for_launch, work, add_worker)
