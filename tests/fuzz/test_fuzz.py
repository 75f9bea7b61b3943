"""A seeded slice of the fuzzer, and the faults that longer runs have found."""

import numpy as np
import pytest

import jitgrad as jg
from tests.fuzz.compare import WAYS, check, program_of


@pytest.mark.parametrize("seed", range(120))
def test_random_programs(seed, pytestconfig):
    check(program_of(seed), [way for way in WAYS if way != "schedules" or pytestconfig.getoption("device") == "cpu"])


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
