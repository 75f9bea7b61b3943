"""Every node case of the onnx package passes, is refused by name, or differs only by rounding or by its draws."""

import random
import re
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest

from jitgrad.onnx import backend
from jitgrad.onnx.operators import OPERATORS
from jitgrad.onnx.parsing import is_expanded
from jitgrad.settings import current_options
from tests.onnx.cases import all_cases, is_plain, operators_of, outcome, with_constants, with_dynamic_axes

PARTS = 16
SCHEMAS = {f"{each.domain}.{each.name}".lstrip("."): each for each in onnx.defs.get_all_schemas()}
EXPANDED = {name for name, schema in SCHEMAS.items() if is_expanded(schema)} - OPERATORS.keys()


def outcomes(cases, *form):
    found = {case.name: outcome(case, *form, device=current_options().device.upper()) for case in cases}
    assert not {name: reason for name, (kind, reason) in found.items() if kind == "wrong"}
    return [kind for kind, _ in found.values()]


def one_for_each_operator(seed):
    cases = [case for case in all_cases().values() if is_plain(case) and len(case.model.graph.node) == 1]
    random.Random(seed).shuffle(cases)
    return list({case.model.graph.node[0].op_type: case for case in cases}.values())


@pytest.mark.cpu_only
@pytest.mark.parametrize("part", range(PARTS))
def test_all_cases(part):
    kinds = outcomes([case for case in all_cases().values() if is_plain(case)][part::PARTS])
    assert kinds.count("passed") >= 0.9 * len(kinds)


@pytest.mark.parametrize("form", [with_constants, with_dynamic_axes])
def test_each_operator_as_real_models_use_it(form):
    kinds = outcomes(one_for_each_operator(len(form.__name__)), form)
    assert kinds.count("passed") >= 0.9 * len(kinds)


def test_cases_of_other_types_run_or_are_refused():
    assert "passed" in outcomes(case for case in all_cases().values() if not is_plain(case))


def test_an_operator_without_support_is_named():
    supported = {name.rpartition(".")[2] for name in OPERATORS.keys() | EXPANDED}
    lacking = [(case, names) for case in all_cases().values() if (names := operators_of(case) - supported)]
    assert lacking
    for case, names in lacking:
        kind, reason = outcome(case)
        assert kind == "refused" and all(name in reason for name in names)


def test_the_docs_list_the_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    lists = dict(re.findall(r"^### (.*?)\n\n(.*?)(?:\n\n|\Z)", page, re.MULTILINE | re.DOTALL))
    listed = {title: set(re.findall(r"[\w.]*\w", text)) for title, text in lists.items()}
    assert listed.pop("Expanded by the onnx package") == EXPANDED
    assert listed.pop("Not supported") == {name for name in SCHEMAS if "." not in name} - OPERATORS.keys() - EXPANDED
    assert set().union(*listed.values()) == OPERATORS.keys()


def test_the_backend_serves_the_onnx_test_runner():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        runner = onnx.backend.test.BackendTest(backend)
    result = unittest.TestResult()
    unittest.TestSuite(map(runner.test_cases["OnnxBackendNodeModelTest"], ["test_relu_cpu", "test_if_cpu"])).run(result)
    assert result.wasSuccessful() and result.testsRun == 2 and not result.skipped


def test_the_backend_runs_a_node():
    node, x = onnx.helper.make_node("TopK", ["x", "k"], ["values", "places"]), np.arange(100, dtype=np.float32)
    results = backend.run_node(node, [x, np.array([2])])
    assert results["values"].tolist() == [99, 98] and results[1].tolist() == [99, 98]
    assert backend.is_compatible(all_cases()["test_relu"].model)
    assert not backend.is_compatible(all_cases()["test_adam"].model)
    assert not backend.supports_device("TPU")
