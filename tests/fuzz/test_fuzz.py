"""A seeded slice of the fuzzer, and the faults that longer runs have found."""

from dataclasses import replace

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import ops
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.loops import Place
from tests.engine.running import TARGETS, assert_close, job_for, randn, run_native, trace
from tests.fuzz.compare import WAYS, check, program_of
from tests.fuzz.large import check_large


@pytest.mark.parametrize("seed", range(120))
def test_random_programs(seed, pytestconfig):
    check(program_of(seed), [way for way in WAYS if way != "schedules" or pytestconfig.getoption("device") == "cpu"])


@pytest.mark.filterwarnings("ignore:.*needs the sizes of its dynamic axes")
@pytest.mark.parametrize("seed", range(15))
def test_large_programs(seed):
    check_large(seed)


def test_a_wrong_answer_is_reported_with_its_program(monkeypatch):
    monkeypatch.setattr(jg, "permute_dims", lambda x, axes: x)
    programs = (program_of(seed) for seed in range(120))
    with pytest.raises(Exception, match=r"(?s)seed \d+, in the interpreter:.*def program.*permute_dims"):
        for program in programs:
            if "permute_dims" in program.source:
                check(program, ())


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_a_last_lane_that_is_narrowed_leaves_its_neighbour_alone(dtype):
    def both_ways(xp, x):
        narrow = xp.astype(xp.abs(x + xp.flip(x)), dtype)
        return xp.stack([narrow, xp.flip(narrow)], axis=1)

    x = np.arange(40 * 33).reshape(40, 33) ** 2 % 60
    np.testing.assert_array_equal(both_ways(jg, jg.Tensor(x)).numpy(), both_ways(np, x))


def test_a_reduction_across_a_few_rows_does_not_leave_its_last_row_kept():
    def shifted(x):
        sums = ops.sum(x, axis=0)
        return ops.add(sums, ops.max(sums))

    def keep_loads(plan, target):
        (kernel,) = plan.steps
        return plan.with_steps([replace(kernel, schedule=Axes(kernel).plain().cache_read(kernel.loads[0], Place.ROW))])

    x = randn(155, 5)
    job = replace(job_for(trace(shifted, x), TARGETS["avx2"]), revise=keep_loads)
    assert_close(run_native(job, [x]), [x.sum(0) + x.sum(0).max()])
