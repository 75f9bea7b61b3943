"""Random programs give the graph interpreter's answers at each level, with the schedules of each instruction set."""

import pytest

from tests.engine.running import TARGETS, assert_close, expected, job_for, run_interpreted, run_native
from tests.fuzz.programs import LARGE, Program

SEEDS_A_TEST = 25


def programs(batch, *settings):
    for seed in range(batch * SEEDS_A_TEST, (batch + 1) * SEEDS_A_TEST):
        program = Program(seed, *settings)
        target = list(TARGETS.values())[seed % len(TARGETS)]
        job = job_for(program.function, target, program.updates.items(), program.constants)
        yield job, program.arrays, expected(program.function, program.arrays)


@pytest.mark.parametrize("batch", range(12))
def test_kernels(batch):
    for job, arrays, wanted in programs(batch):
        assert_close(run_interpreted(job, arrays), wanted)


@pytest.mark.parametrize("batch", range(12, 20))
def test_tiles(batch):
    for job, arrays, wanted in programs(batch):
        assert_close(run_interpreted(job, arrays, tiles=True), wanted)


@pytest.mark.parametrize("batch", range(20, 28))
def test_machine_code(batch):
    for job, arrays, wanted in programs(batch):
        assert_close(run_native(job, arrays), wanted)


@pytest.mark.parametrize("batch", range(40, 48))
def test_machine_code_at_sizes_that_split_and_thread(batch):
    for job, arrays, wanted in programs(batch, LARGE, 200_000):
        assert_close(run_native(job, arrays), wanted)
