"""The measures of a graph, its repeats, its comparison with another, and its export to Graphviz."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, dtypes, nn
from jitgrad.explore import MemoryEstimate
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Param

X = np.ones((10, 25), np.float32)


def diamond(x):
    return jg.exp(jg.sin(x)) + jg.cos(x) * jg.tanh(x)


def test_a_function_a_tensor_and_a_node_measure_alike():
    pending = diamond(Tensor(X))
    for graph in (jg.graph_of(diamond, X), jg.graph_of(pending), jg.graph_of(pending.uop)):
        assert (len(graph.nodes), len(graph.operations), graph.depth, graph.width) == (7, 6, 3, 3)
        assert graph.counts == dict.fromkeys(("sin", "exp", "cos", "tanh", "mul", "add"), 1)
        assert [node.op for node in graph.critical_path] == [Ops.SIN, Ops.EXP, Ops.ADD]
        assert graph.memory == MemoryEstimate(inputs=1000, results=1000, peak=4000)
        assert repr(graph).startswith("7 nodes, 6 operations, depth 3, width 3")


def test_a_graph_without_operations():
    for graph in (jg.graph_of(Tensor(X)), jg.graph_of(lambda: None), jg.graph_of(UOp.const(dtypes.int, 1))):
        assert (graph.depth, graph.width, graph.critical_path, graph.patterns(), graph.memory.peak) == (0, 0, [], [], 0)
        assert graph.compare(graph).same


def test_a_view_takes_no_memory_but_keeps_its_source():
    assert jg.graph_of(lambda x: jg.exp(x).T[:5].sum(), X).memory == MemoryEstimate(1000, 4, 1004)


def test_run_time_sizes_are_those_of_the_call():
    assert jg.graph_of(jg.jit(diamond, dynamic_axes={"x": {0: "rows"}}), X).memory.peak == 4000


def test_patterns():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(25, 25), nn.ReLU())))
    graph = jg.graph_of(model, X)
    found = [(pattern.text, len(pattern.nodes)) for pattern in graph.patterns()]
    assert found == [("Relu(Linear(_, _, _))", 3), ("Linear(Relu(_), _, _)", 2)]
    assert graph.patterns(4)[0].text == "Relu(Linear(Relu(Linear(_, _, _)), _, _))"
    assert graph.patterns(5) == graph.patterns(10**9) == []


def test_comparison():
    plain = jg.graph_of(lambda x, y: F.relu(x * 2 - y).sum(), X, X + 1)
    assert plain.compare(jg.graph_of(lambda a, b: F.relu(a * 2 - b).sum(), X, X + 1)).same
    assert not plain.compare(jg.graph_of(lambda x, y: F.relu(y * 2 - x).sum(), X, X + 1)).same
    assert not plain.compare(jg.graph_of(lambda x, y: F.relu(x * 3 - y).sum(), X, X + 1)).same
    change = plain.compare(jg.graph_of(lambda x, y: jg.tanh(x * 2 - y).sum(), X, X + 1))
    assert (change.same, change.shared, change.counts) == (False, 2, {"Relu": -1, "tanh": 1})
    assert (change.removed[0].op, change.added[0].op) == (Ops.COMPOSITE, Ops.TANH)
    assert str(change).splitlines() == ["2 operations shared, 3 removed, 3 added", "   -1 Relu", "   +1 tanh"]
    assert jg.graph_of(diamond(Tensor(X))).compare(jg.graph_of(diamond, X)).same


def test_a_deep_graph_with_sharing():
    node = UOp(Ops.PARAM, dtypes.float32, (), Param(0, (2,)))
    for _ in range(20_000):
        node = node + node
    graph = jg.graph_of(node)
    assert (graph.depth, len(graph.critical_path), graph.width, graph.memory.peak) == (20_000, 20_000, 1, 16)
    assert len(graph.patterns(12)[0].text) <= 200
    assert graph.compare(jg.graph_of(node.src[0])).removed == (node,)
    assert graph.to_dot().count("->") == 40_000


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="expected a function, a tensor or a UOp, got ndarray"):
        jg.graph_of(X)
    with pytest.raises(TypeError, match="a Tensor takes no arguments"):
        jg.graph_of(Tensor(X), X)
    with pytest.raises(TypeError, match="expected a graph from graph_of, got function"):
        jg.graph_of(diamond, X).compare(diamond)
    with pytest.raises(ValueError, match="at least 1, not 0"):
        jg.graph_of(diamond, X).patterns(0)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_odd_names_as_they_are():
    names = ['"]; a -> b; //', "ends\\", "\\N\\G\\l", "<b>&amp;{a|b}", "größe 层"]
    spelt = {"two\nlines\0": "two\\nlines\\x00", "\udcff": "\\udcff", "n" * 20_000: "n" * 197 + "..."}
    graph = jg.graph_of(lambda **inputs: sum(inputs.values()), **dict.fromkeys([*names, *spelt], X))
    drawn = subprocess.run(["dot", "-Tsvg"], input=graph.to_dot().encode(), capture_output=True, check=True)
    assert not drawn.stderr
    shown = {text.text for text in ElementTree.fromstring(drawn.stdout).iterfind(".//{*}text")}
    assert shown >= {*names, *spelt.values(), "add", "float32[10, 25]"}


def test_the_tools_are_imported_only_when_used():
    script = "import sys, jitgrad; assert 'jitgrad.explore' not in sys.modules and 'view' in dir(jitgrad); jitgrad.view"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
