"""Beam, tree and grid search, against a model of the times: what they try, what they find, and when they stop."""

import math
from dataclasses import replace

import pytest

from jitgrad import ops
from jitgrad.engine.search.grid import GRID_EDITS
from jitgrad.engine.search.race import clearly_faster
from jitgrad.engine.search.strategies import beam_search, grid_search, tree_search
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.loops import Kind
from jitgrad.schedule.space import Space
from jitgrad.settings import GRID_NAMES, Options
from tests.engine.search.rigs import Model, judge_of, task_of
from tests.schedule.kernels import kernels_of


def matmul(naive=False):
    (kernel,) = kernels_of(ops.matmul, (96, 200), (200, 128))
    return task_of(kernel, Axes(kernel).plain() if naive else None)


def ideal(kernel, alone):
    """Least with vectors along r1, threads, and 3 rows of r0: three separate changes to a naive schedule."""
    schedule, (rows, columns, _) = kernel.schedule, Axes(kernel).all
    scalar, one_thread = schedule.count(columns, Kind.VECTOR) == 1, not schedule.axes(Kind.THREAD) or schedule.serial
    return 4**scalar * 2**one_thread * (1 + 0.2 * abs(schedule.count(rows, Kind.UPCAST) - 3))


@pytest.mark.parametrize(("search", "size"), [(beam_search, 1), (beam_search, 4), (tree_search, 101)])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_search_combines_moves_to_reach_the_best(search, size, noise):
    task = matmul(naive=True)
    judge = judge_of(task, Model(ideal, noise))
    search(Space(task), judge, size)
    assert ideal(replace(task.kernel, schedule=judge.winner().schedule), True) == 1


def test_a_tree_search_times_as_many_candidates_as_asked():
    judge = judge_of(task := matmul(), Model(ideal))
    tree_search(Space(task), judge, 120)
    assert len(judge.candidates) == 121


@pytest.mark.parametrize("search", [beam_search, tree_search])
def test_a_search_ends_when_the_schedules_run_out(search):
    judge = judge_of(task := task_of(*kernels_of(ops.negative, (2,))), Model(lambda *_: 1))
    search(Space(task), judge, 10_000)
    assert judge.winner() is judge.default


@pytest.mark.parametrize("seed", range(6))
def test_noise_does_not_unseat_the_default(seed):
    task = matmul()
    judge = judge_of(task, Model(lambda kernel, _: 1 if kernel.schedule == task.default else 1.01, 0.3, seed))
    beam_search(Space(task), judge, 2)
    assert judge.winner() is judge.default


def test_a_busy_machine_does_not_cost_a_long_kernel_its_threads():
    space = Space(task := task_of(*kernels_of(ops.exp, (1_000_000,))))
    judge = judge_of(task, Model(lambda kernel, _: space.tasks(kernel.schedule)))
    beam_search(space, judge, 4)
    assert space.tasks(judge.winner().schedule) == task.target.cores


def test_clearly_faster_needs_a_margin_in_most_rounds():
    assert clearly_faster([0.9] * 8 + [5], [1] * 9)
    assert not clearly_faster([0.9, 1.8, 0.9], [1, 2, 1])
    assert not clearly_faster([0.99] * 9, [1] * 9)
    assert not clearly_faster([0.9] * 5 + [1.1] * 4, [1] * 9)


def test_nothing_is_tried_after_the_deadline():
    task = matmul()
    judge = judge_of(task, Model(ideal), deadline=0)
    beam_search(Space(task), judge, 4)
    tree_search(Space(task), judge, 200)
    grid_search(Space(task), judge, Options(grid={"rows": [2, 3]}).grid)
    assert len(judge.candidates) == 1


def test_a_grid_tries_each_legal_combination():
    space, grid = Space(task := matmul()), {"rows": [3, 5], "vectors": [1, 4], "depth": 50, "lanes": [4, 256]}
    judge = judge_of(task, Model(ideal))
    grid_search(space, judge, Options(grid=grid).grid)

    def facts(schedule):
        (columns,) = space.vector_axes(schedule)
        tile = [schedule.count(axis, Kind.UPCAST) for axis in (space.row_axis(schedule), columns)]
        return *tile, schedule.count(columns, Kind.VECTOR), space.depth(schedule)

    assert [facts(schedule) for schedule in judge.candidates][1:] == [(r, v, 4, 50) for r in (3, 5) for v in (1, 4)]
    assert judge.winner().moves[0].startswith("rows=3")


@pytest.mark.parametrize("tasks", [1, 2, 8])
def test_a_grid_sets_the_tasks_and_passes_over_what_does_not_apply(tasks):
    space = Space(task := task_of(*kernels_of(ops.exp, (4096,))))
    judge = judge_of(task, Model(lambda *_: 1))
    grid_search(space, judge, Options(grid={"tasks": tasks, "depth": [8, 16], "rows": [2, 3]}).grid)
    assert len(judge.candidates) <= 2
    assert space.tasks([*judge.candidates][-1]) == tasks
    assert all(math.isfinite(candidate.seconds) for candidate in judge.candidates.values())


def test_the_options_and_the_edits_have_the_same_names():
    assert set(GRID_NAMES) == set(GRID_EDITS)
