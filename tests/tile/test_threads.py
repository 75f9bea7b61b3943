"""A GPU's blocks at the tile level: teams of threads, and the rules that the verifier and the interpreter hold."""

import numpy as np
import pytest

from jitgrad.errors import CompilerError
from jitgrad.gpu.targets import TARGETS
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.interpreter import run_tiles
from jitgrad.ir.payloads import Memory, Variable
from jitgrad.ir.printer import format_tiles
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.verify import verify_tiles
from jitgrad.tile.accumulate import filled
from jitgrad.tile.builder import Builder, positions
from jitgrad.tile.threads import Team, across, exchange, running

TASK = UOp(Ops.VARIABLE, dtypes.int64, (), Variable("task", (), (0, 0)))
DATA = UOp(Ops.MEMORY, dtypes.int32, (), Memory(0, 512))


def block(body, threads=256):
    builder = Builder(TASK, threads)
    body(builder)
    return TileKernel("block", (DATA,), TASK, 1, builder.finish(), threads)


def changed(change):
    """What each thread's pair of the numbers 0 to 511 becomes."""

    def body(builder):
        index = builder.thread * 2 + positions(2, 0)
        builder.store(DATA, index, change(builder, builder.load(DATA, index)))

    kernel, data = block(body), np.arange(512, dtype=np.int32)
    verify_tiles(kernel, TARGETS["sm_75"])
    run_tiles(kernel, {DATA: data})
    return data


@pytest.mark.parametrize(("count", "stride"), [(4, 1), (8, 4), (64, 1), (256, 1), (16, 8), (2, 32), (4, 64)])
def test_teams(count, stride):
    team, numbers = Team(count, stride), np.arange(512).reshape(-1, count, stride, 2)
    totals = np.broadcast_to(numbers.sum(1, keepdims=True), numbers.shape).ravel()
    assert (changed(lambda builder, x: across(builder, Ops.ADD, x, team, {})) == totals).all()
    assert (changed(lambda builder, x: running(builder, Ops.ADD, x, team, {})[1]) == totals).all()
    before = (numbers.cumsum(1) - numbers).ravel()
    assert (changed(lambda builder, x: running(builder, Ops.ADD, x, team, {})[0]) == before).all()


def test_threads_may_leave_a_loop_at_different_times():
    found = changed(lambda builder, x: builder.loop(0, builder.thread % 3, lambda _, s: (s[0] + x,), (x,))[0])
    assert (found == np.arange(512) * (1 + np.arange(512) // 2 % 3)).all()


@pytest.mark.parametrize("barriers", [(), (0,), (1,), (0, 1)])
def test_the_interpreter_finds_races(barriers):
    def body(builder):
        shared = builder.shared(dtypes.int32, 256)
        for turn in range(2):
            builder.store(shared, builder.thread, UOp.const(dtypes.int32, turn))
            if 0 in barriers:
                builder.barrier()
            builder.store(DATA, builder.thread, builder.load(shared, 255 - builder.thread))
            if 1 in barriers:
                builder.barrier()

    if len(barriers) == 2:
        run_tiles(block(body), {DATA: np.zeros(512, np.int32)})
        assert "barrier" in format_tiles(block(body))
    else:
        with pytest.raises(CompilerError, match="threads race"):
            run_tiles(block(body), {DATA: np.zeros(512, np.int32)})


def in_a_loop(passes, statement):
    def body(builder):
        builder.loop(0, passes(builder.thread) + 2, lambda step, _: statement(builder, step) or ())

    return body


def barrier(builder, step):
    builder.barrier()


def shuffle(builder, step):
    builder.store(DATA, builder.thread, exchange(builder, builder.load(DATA, step), 1))


def carry(builder):
    builder.loop(0, 2, lambda _, state: (state[0] + 1,), (filled(Ops.ADD, dtypes.float32, (20, 4)),))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (block(in_a_loop(lambda thread: thread // 32, barrier)), "BARRIER is in a loop"),
        (block(in_a_loop(lambda thread: thread % 2, shuffle)), "SHUFFLE is in a loop"),
        (block(lambda builder: shuffle(builder, 0), 48), "whole warps"),
        (block(lambda builder: builder.barrier(), 2048), "2048 threads"),
        (block(lambda b: b.store(b.shared(dtypes.int32, 20_000), 0, b.load(DATA, 0))), "80,000 bytes of shared"),
        (block(lambda b: b.store(b.scratch(dtypes.int32, 1), 0, b.load(DATA, 0))), "no scratch"),
        (block(carry, 1024), "80 registers"),
    ],
)
def test_the_verifier_refuses(kernel, reason):
    with pytest.raises(CompilerError, match=reason):
        verify_tiles(kernel, TARGETS["sm_75"])


def test_whole_warps_may_shuffle_apart_from_the_rest():
    verify_tiles(block(in_a_loop(lambda thread: thread // 32, shuffle)), TARGETS["sm_75"])
