"""The schedules that a search may try on a GPU give the right answers: on the card, or else in the interpreter."""

import random
from dataclasses import replace

import pytest

from jitgrad import ops
from jitgrad.engine.pipeline import plan_function
from jitgrad.engine.search import winners
from jitgrad.engine.search.task import uses_in, with_winners
from jitgrad.gpu.heuristics.moves import moves_from
from jitgrad.ir import dtypes
from jitgrad.schedule.space import Space
from jitgrad.settings import Options
from tests.engine.running import job_for
from tests.gpu.products import check, function_of, small

pytestmark = pytest.mark.skipif("config.getoption('device') == 'simulated'", reason="the simulator has the CPU's moves")

TARGET = small("sm_90a")
CASES = {
    "map": (lambda x, y: ops.add(ops.exp(x), y), [(70, 130), (130,)], dtypes.float32),
    "transpose": (ops.matrix_transpose, [(70, 130)], dtypes.float32),
    "rows": (lambda x: ops.softmax(x, 1), [(9, 1030)], dtypes.float32),
    "columns": (lambda x: ops.sum(x, 0), [(300, 70)], dtypes.float32),
    "scan": (lambda x: ops.cumulative_sum(x, axis=1), [(5, 600)], dtypes.float32),
    "product": (ops.matmul, [(70, 40), (40, 50)], dtypes.float32),
    "tensor cores": (ops.matmul, [(72, 80), (80, 56)], dtypes.bfloat16),
}


def wander(seed, steps):
    """A change to a plan that makes some random moves in each of its kernels."""

    def revise(plan, target):
        found, choose = {}, random.Random(seed).choice
        for use in uses_in(plan, target).values():
            for _ in range(steps):
                moves = moves_from(Space(use.task), found.get(use.task, use.task.default))
                found[use.task] = choose(list(moves.values()))
        return with_winners(found, plan, target)

    return revise


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_neighbours_keep_the_answer(name, seed):
    check(*CASES[name], TARGET, revise=wander(seed, 1 + 2 * seed))


def test_a_pipelined_winner_is_remembered():
    tasks = []
    job = job_for(function_of(*CASES["tensor cores"]), TARGET)
    plan_function(replace(job, revise=lambda plan, target: tasks.extend(uses_in(plan, target).values()) or plan))
    task = tasks[-1].task
    found = {task: [*moves_from(Space(task), task.default).values()][-1]}
    winners.remember([task], found, Options(beam=2))
    assert found[task].pipeline and winners.recall([task], Options(beam=2)) == found
