"""Mistakes are refused in the user's terms."""

import pytest

import jitgrad as jg
from jitgrad import kernel as k
from jitgrad.errors import ScheduleError, TracingError


def barrier_for_some(x, out):
    with k.when(k.thread_id() < 32):
        k.barrier()


def changed_under_a_condition(x, out):
    value = x[0]
    with k.when(value > 0):
        value = value + 1
    out[0] = value


MISTAKES = [
    (lambda x, out: x[0] + x[:, 0], ValueError, r"add: shapes \(6,\) and \(4,\) do not broadcast"),
    (lambda x, out: x[:] @ x[:], ValueError, r"dot: tiles of shapes \(4, 6\) and \(4, 6\)"),
    (lambda x, out: k.dot(x[:], x[:].T, k.zeros((4, 5))), ValueError, "do not broadcast"),
    (lambda x, out: out.store(0, x[:]), ValueError, r"shape \(4, 6\) does not fit a place of shape \(6,\)"),
    (lambda x, out: x.store(0, 1), TypeError, "inputs are read-only"),
    (lambda x, out: out.copy(0, 1), TypeError, "only a shared tile"),
    (lambda x, out: 1 if x[0, 0] > 0 else 2, TracingError, "Use `when`, `where`"),
    (lambda x, out: range(k.block_id()), TracingError, "`loop`"),
    (lambda x, out: jg.exp(x[0]), TypeError, "not Tile"),
    (lambda x, out: x[0] + jg.ones(6), TypeError, "only as one of its arguments"),
    (lambda x, out: x[0] + x, TypeError, "Index an array"),
    (lambda x, out: x[4], IndexError, "4 is not from 0 to 3"),
    (lambda x, out: x[-1], IndexError, "does not count from the end"),
    (lambda x, out: x[:-1], IndexError, "does not count from the end"),
    (lambda x, out: x[0, 0, 0], IndexError, "too many indices"),
    (lambda x, out: x[x[0, 0]], TypeError, "must be of integers, not float32"),
    (lambda x, out: x[: k.block_id()], TypeError, "fixed whole length"),
    (lambda x, out: x[0][k.arange(7)], IndexError, "may lie outside the tile"),
    (lambda x, out: x.load(0, mask=x[0]), TypeError, "must be of bool"),
    (lambda x, out: k.block_id(1), (ValueError, IndexError), "axis 1"),
    (lambda x, out: k.zeros((4096, 4096)), ValueError, "loop over smaller ones"),
    (lambda x, out: k.loop(0, k.thread_id(), print), ValueError, "make the same passes"),
    (lambda x, out: k.loop(0, 2, lambda n, s: s + x[0], 0.0), ValueError, r"returned float32 of shape \(6,\)"),
    (lambda x, out: k.loop(0, 2, lambda n, s: s + x[0, 0], 0), ValueError, r"starts as Tile\(\(\), int64\)"),
    (lambda x, out: k.loop(0, 2, lambda n, s: None, 0), ValueError, "the body returned 0"),
    (lambda x, out: k.loop(0, 2, lambda n: k.barrier("cluster")), ValueError, "outside every"),
    (lambda x, out: k.barrier(range(48)), ValueError, "whole warps"),
    (lambda x, out: k.barrier(range(256)), ValueError, "past the block's 128 threads"),
    (lambda x, out: k.barrier("grid"), ValueError, "not 'grid'"),
    (lambda x, out: x[0], TypeError, "returns nothing"),
    (barrier_for_some, ValueError, "all the threads of the block must reach it"),
    (changed_under_a_condition, TracingError, "has ended"),
]


@pytest.mark.parametrize(("body", "error", "message"), MISTAKES)
def test_mistakes_in_a_kernel(body, error, message):
    with pytest.raises(error, match=message):
        k.kernel(body)(jg.ones(4, 6), k.Output((4, 6)), grid=2)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"threads": 48}, "power of two from 32 to 1024"),
        ({"grid": -1}, "at least 0"),
        ({"grid": (2**20, 2**20)}, "more than 2,147,483,647 blocks"),
        ({"grid": 3, "cluster": 2}, "divide the last axis"),
    ],
)
def test_mistakes_in_a_launch(launch, message):
    with pytest.raises(ValueError, match=message):
        k.kernel(lambda out: None)(k.Output(1), **launch)


def test_the_language_works_only_in_a_kernel():
    with pytest.raises(TracingError, match="only inside a function that is running as a tile kernel"):
        k.block_id()


def test_what_does_not_fit_a_gpu():
    @k.kernel
    def roomy(x, out, size):
        (tile := k.shared(size))[:] = x[:size]
        out[:] = tile[:8]

    def compiled(size, threads):
        return jg.inspect_ir(
            lambda x: roomy(x, k.Output(8), size, threads=threads), jg.ones(8), level="tile", target="sm_75"
        )

    with pytest.raises(
        ScheduleError, match="roomy: a block needs 131,072 bytes of shared memory, and sm_75 has 65,536"
    ):
        compiled(2**15, 1024)
    with pytest.raises(ScheduleError, match=r"shape \(131072,\) does not fit the registers of 32 threads"):
        compiled(2**17, 32)
