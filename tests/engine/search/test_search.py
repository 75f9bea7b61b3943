"""The search of whole functions: its options, its answers, its share of the time, its caches and what it prints."""

import io
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import ops
from jitgrad.cpu.targets import host_target
from jitgrad.engine.pipeline import plan_function
from jitgrad.engine.search import driver, search_function, winners
from jitgrad.ir.payloads import Function
from jitgrad.schedule.loops import Kind
from jitgrad.settings import Options, current_options
from tests.engine.running import assert_close, expected, job_for, param, randn, run_native
from tests.engine.search.rigs import Model, rig_of
from tests.fuzz.programs import Program

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:jitgrad.engine.search")
GRID = Options(grid={"vectors": [1, 7]}, search_seconds=1e6, cache_dir="off")


@pytest.fixture(autouse=True)
def _no_winners():
    winners._entries.clear()


def searched(cost, options=GRID, widths=(1000, 2000)):
    """The vectors in a tile of each of some unrelated kernels, and the device."""
    params = tuple(param(number, (width,)) for number, width in enumerate(widths))
    job, device = job_for(Function(params, tuple(map(ops.exp, params))), replace(host_target(), cores=2)), Model(cost)
    revise = search_function(lambda each: plan_function(replace(job, revise=each)), rig_of(device), options)
    return [vectors(kernel) for kernel in plan_function(replace(job, revise=revise)).steps], device


def vectors(kernel):
    return kernel.schedule.count(kernel.body.src[0].bound_ranges[0], Kind.UPCAST)


def width(kernel):
    return kernel.body.src[0].src[0].arg.size


def seven_wins(kernel, alone):
    return 0.5 if vectors(kernel) == 7 else 1


def test_winners_replace_the_defaults():
    assert searched(seven_wins)[0] == [7, 7]


def test_a_winner_that_loses_among_the_other_kernels_is_dropped():
    def cost(kernel, alone):
        return 1.1 if vectors(kernel) == 7 and width(kernel) == 1000 and not alone else seven_wins(kernel, alone)

    first, second = searched(cost)[0]
    assert first != 7 == second


def test_winners_that_slow_the_rest_are_dropped():
    ran = []

    def cost(kernel, alone):
        ran.append(kernel)
        if width(kernel) == 1000:
            return seven_wins(kernel, alone)
        return 3 if not alone and vectors(ran[-2]) == 7 else 1

    assert 7 not in searched(cost)[0]


def test_time_goes_to_the_kernels_that_take_it(monkeypatch):
    allowed = {}

    def note(self, task, deadline, observe):
        allowed[width(task.kernel)] = deadline
        return {}

    monkeypatch.setattr(driver._Search, "_search_one", note)
    weights = {1000: 1, 2000: 3, 3000: 0.001}
    searched(lambda kernel, _: weights[width(kernel)], widths=[*weights])
    assert [*allowed] == [2000, 1000]
    assert allowed[2000] / allowed[1000] > 0.7


def test_equal_kernels_are_searched_once():
    found, device = searched(seven_wins, widths=(1000, 1000, 1000))
    assert found == [7] * 3
    assert sum(vectors(kernel) == 1 for kernel in device.loaded) == 1


@pytest.mark.parametrize("where", ["process", "disk"])
def test_winners_are_cached(where):
    options = GRID if where == "process" else replace(GRID, cache_dir=os.environ["JITGRAD_CACHE_DIR"])
    searched(seven_wins, options)
    if where == "disk":
        winners._entries.clear()
    found, device = searched(None, options)
    assert (found, device.loaded) == ([7, 7], [])
    found, device = searched(seven_wins, options, widths=(1000, 3000))
    assert found == [7, 7]
    assert {width(kernel) for kernel in device.loaded if vectors(kernel) == 1} == {3000}
    assert searched(seven_wins, replace(options, grid={"vectors": 2}))[0] != [7, 7]


def test_another_process_finds_the_winners():
    code = """
import numpy as np, jitgrad as jg
x = np.ones((40, 50), np.float32)
assert jg.jit(lambda x: x @ x.T, grid={"rows": [2, 3]}, debug=1)(x).numpy()[0, 0] == 50
"""
    first, second = (subprocess.run([sys.executable, "-c", code], capture_output=True, check=True) for _ in range(2))
    assert b"searched" in first.stderr
    assert b"searched" not in second.stderr


def test_progress_is_for_terminals(monkeypatch, capsys):
    searched(seven_wins)
    assert capsys.readouterr().err == ""
    searched(seven_wins, replace(GRID, debug=1), widths=[300])
    log = capsys.readouterr().err
    assert "1,000.0 -> 500.0 us, 2 tried" in log and "(vectors=7)" in log and "changed 1 of 1 kernels" in log
    assert "\r" not in log
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    searched(seven_wins, widths=[400])
    assert "\rjitgrad: searching 1/1 e_" in terminal.getvalue()
    assert terminal.getvalue().endswith("us\n")


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, capsys):
    program = Program(seed)
    job = job_for(program.function, None, program.updates.items(), program.constants)
    job = replace(job, options=replace(current_options(), beam=[2, 101][seed % 2], search_seconds=0.25, debug=1))
    assert_close(run_native(job, program.arrays), expected(program.function, program.arrays))
    assert "refused" not in capsys.readouterr().err


def test_loops_and_groups_share_one_search(capsys):
    def attend(q):
        def step(state):
            return state[0] + 1, F.scaled_dot_product_attention(state[1], q, q, is_causal=True)

        return jg.while_loop(lambda state: state[0] < 2, step, (jg.Tensor(0), q))[1] * 2

    q = randn(1, 4, 400, 16)
    found = jg.jit(attend, grid={"rows": 2}, debug=1)(q).numpy()
    log = capsys.readouterr().err
    assert log.count("searched") == 1 and "refused" not in log
    assert_close([found], [jg.jit(attend)(q).numpy()])


def test_a_search_leaves_the_users_tensors_alone():
    x, at = jg.Tensor(np.zeros((30, 20), np.float32)), np.array([29, 0, 29])

    @jg.jit(beam=1, search_seconds=0.3)
    def bump(at):
        x.assign(x + 1)
        return x[at]

    assert (bump(at).numpy() == 1).all() and (x.numpy() == 1).all()
    with pytest.raises(IndexError):
        bump(np.array([30, 0, 0])).numpy()


def test_another_machines_code_is_not_run(capsys):
    with jg.options(beam=4, debug=1):
        assert "kernel e_" in jg.inspect_ir(lambda x: x * 3, randn(500), target="neon")
    assert "searched" not in capsys.readouterr().err


def test_a_grid_is_one_value_however_it_is_written():
    one, other = Options(grid={"vectors": 2, "rows": [6, 4, 4]}), Options(grid={"rows": range(4, 7, 2), "vectors": [2]})
    assert one == other == replace(one) and hash(one) == hash(other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beam": -1}, "beam must be a whole number"),
        ({"search_seconds": 0}, "above 0"),
        ({"search_seconds": float("nan")}, "above 0"),
        ({"grid": [4, 6]}, "must be a dict"),
        ({"grid": (4, 6)}, "must be a dict"),
        ({"grid": {"row": [4]}}, "no choice called 'row'; there are rows"),
        ({"grid": {"rows": []}}, "whole numbers from 1 up"),
        ({"grid": {"rows": [0]}}, "whole numbers from 1 up"),
        ({"grid": {"rows": "4"}}, "whole numbers from 1 up"),
        ({"grid": {"lanes": [12]}}, "powers of two"),
    ],
)
def test_bad_options(change, message):
    with pytest.raises(ValueError, match=message):
        jg.jit(**change)
