"""Any legal schedule gives the interpreter's answers, and every schedule that the heuristics propose is legal."""

import pytest

from jitgrad.engine.pipeline import plan_function
from jitgrad.schedule.legality import check_schedule
from jitgrad.schedule.plan import Kernel
from tests.engine.running import assert_close, expected, run_interpreted, run_native
from tests.fuzz.programs import LARGE, Program
from tests.schedule.kernels import job_of
from tests.schedule.products import Product
from tests.schedule.schedules import at_random


def check(program, seed, sizes=None):
    """Every fourth also runs as tiles in the interpreter, which checks each address."""
    job, wanted = job_of(program, seed, at_random(seed)), expected(program.function, program.arrays, sizes)
    if seed % 4 == 0:
        assert_close(run_interpreted(job, program.arrays, sizes, tiles=True), wanted)
    assert_close(run_native(job, program.arrays, sizes), wanted)


@pytest.mark.parametrize("seed", range(100))
def test_random_programs(seed):
    check(Program(seed), seed)


@pytest.mark.parametrize("seed", range(100))
def test_products_and_convolutions(seed):
    product = Product(seed)
    check(product, seed, product.sizes)


@pytest.mark.parametrize("seed", range(60))
def test_the_heuristics_are_legal_on_large_programs(seed):
    def checked(plan, target):
        for step in plan.steps:
            if isinstance(step, Kernel):
                check_schedule(step, step.schedule, target)
        return plan

    plan_function(job_of(Program(seed, LARGE, 300_000), seed, checked))
