"""Every workload can go in the disk cache: one that could not would only be slow to start, and never fail."""

import pytest

import benchmarks
from benchmarks.workloads import draw_case, rows_on
from jitgrad.cpu.targets import host_target
from jitgrad.engine import encoding
from jitgrad.engine.pipeline import Job
from jitgrad.settings import Options
from jitgrad.tensor.transforms.jit import trace_function


@pytest.mark.parametrize("row", [row for row in rows_on("cpu") if draw_case(row, 0).kind != "eager"])
def test_a_workload_has_a_key(row):
    function, updates, constants = trace_function(*benchmarks.load(row), {})
    assert encoding.encode(Job(function, host_target(), Options(), updates, constants))
