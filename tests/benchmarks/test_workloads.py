import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.workloads import GROUPS, WORKLOADS, draw_case, rows_on, select
from benchmarks.workloads.case import Draw, Values


def sizes(seed):
    return [draw_case(name, seed).sizes for name in WORKLOADS]


def test_sizes_follow_the_seed():
    assert sizes(3) == sizes(3)
    assert sum(a != b for a, b in zip(sizes(3), sizes(4), strict=True)) > len(WORKLOADS) // 2


@pytest.mark.parametrize("name", rows_on("cpu") + rows_on("cuda"))
def test_every_workload_has_an_odd_size(name):
    for seed in range(20):
        assert any(extent % 2 and extent > 3 for values in draw_case(name, seed).inputs for extent in values.shape)


def test_sizes_stay_near_the_nominal_one():
    draw = Draw(0, "any")
    for _ in range(200):
        assert 880 <= draw.near(1000) <= 1120
        assert draw.width(104) in (88, 96, 104, 112, 120)


def test_values_follow_the_seed_and_keep_their_range():
    values = Values((7, 5), 2, 3)
    first, again = (values.make(np.random.default_rng(1)) for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert (first.dtype, first.nbytes) == (np.float32, values.nbytes)
    assert 2 <= first.min() < first.max() <= 3


def test_operations_and_footprint_of_a_product():
    case = draw_case("large_matmul", 0)
    (m, k), (_, n) = (values.shape for values in case.inputs)
    assert case.operations == 2 * m * k * n
    assert case.footprint == 4 * (m * k + k * n + m * n)


def test_selecting_rows_and_groups():
    assert len(select(list(GROUPS))) == 26 + 20 + 9
    assert select(["models", "softmax", "encoder"]) == ["softmax", "resnet18", "encoder"]
    with pytest.raises(ValueError, match="no workload or group is called 'sofmax'"):
        select(["sofmax"])


def test_importing_the_adapter_compiles_nothing():
    """The first call's time and the peak memory are counted from after that import."""
    check = "import benchmarks.frameworks.jitgrad, jitgrad.engine as e; print(e.statistics.functions_compiled)"
    environment = os.environ | {"JITGRAD_CACHE_DIR": "off"}
    assert (
        subprocess.check_output([sys.executable, "-c", check], cwd=Path(__file__).parents[2], env=environment) == b"0\n"
    )
