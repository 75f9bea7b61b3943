"""The viewer's file, and its page as a user drives it in Chromium."""

import base64
import fnmatch
import gzip
import json
import re
import runpy
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn, optim
from jitgrad.ir import Ops
from jitgrad.rewrite import Pass, PatternMatcher, UPat
from tests.explore.browser import CHROMIUM, Browser

X = np.ones((8, 16), np.float32)


def block(x, weight):
    hidden = F.relu(x @ weight) * 1.0
    return F.softmax(hidden + x, dim=-1)


def deep(x):
    for _ in range(60):
        x = jg.abs(x) - 1
    return x.sum()


def contents(path):
    packed = re.search(r'application/gzip">([^<]*)<', path.read_text("utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    started = Browser(tmp_path_factory.mktemp("chromium"))
    yield started
    started.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of a call. By the test's end it must have had no error, and have asked for nothing."""

    def opened(function, *args, width=1280, **kwargs):
        browser.open(jg.view(function, *args, path=tmp_path / "a page.html", **kwargs), width)
        return browser

    yield opened
    assert not browser.errors()
    assert [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")] == [
        (tmp_path / "a page.html").as_uri()
    ]


def test_finding_a_node_and_its_kernels(show):
    page = show(block, X, np.eye(16, dtype=np.float32))
    assert page.text("#title") == "block"
    assert page.text("#summary").startswith("5 operations, depth 5")
    page.press("/", *"relu")
    assert (page.text("#found"), page.text(".details h2")) == ("1 of 1", "Relu")
    assert "hidden = F.relu(x @ weight) * 1.0" in page.text(".details")
    page.press("ArrowDown", "ArrowDown")
    assert page.text(".details h2") == "add"
    page.click(".details .link", "x")
    assert page.text(".details h2") == "x"
    page.press("Escape")
    assert not page.texts(".details")
    page.click("#lines button", "softmax")
    assert (page.text("#found"), page.text(".details h2")) == ("1 of 2", "add")
    page.click(".details .link", "kernel")
    page.press("ArrowDown")
    assert "exp(" in page.text("#code")


def test_stepping_through_rewrites(show):
    page = show(block, X, np.eye(16, dtype=np.float32))
    page.press("2")
    assert page.text("#rule") == "Pass: decompose"
    page.press("ArrowRight")
    assert (page.text("#rule"), page.text("#position").split()[0]) == ("decompose", "2")
    page.click("#passes button", "times_one")
    assert page.text("#rule") == "times_one"
    assert "hidden = F.relu" in page.text("#rule-note")
    page.click("#after canvas")
    assert page.text("#after .details h2") == "max"
    page.click("#passes button", "choose schedules")
    assert any("# loops:" in line for line in page.texts("#text-after .added"))
    assert not any("for r" in line for line in page.texts("#text-after .added"))


def test_each_level_of_a_kernel(show):
    page = show(block, X, np.eye(16, dtype=np.float32), target="cpu")
    page.press("3")
    assert re.search(r"time\s+[\d.]+ [mun]?s, [\d.]+% of the call", page.text("#kernel-facts"))
    for sign in ("for r0 in range(", "in parallel(", "define ", "ret"):
        assert sign in page.text("#code")
        page.press("ArrowRight")
    page.press("/", *"nothing")
    assert (page.text("#found"), page.texts("#kernel-list button")) == ("no match", [])


@pytest.mark.parametrize("width", [1280, 400])
def test_panning_and_zooming_a_long_graph(show, width):
    page = show(deep, X, width=width)
    assert page.run("document.documentElement.scrollWidth") == width
    page.press("/", *"abs", "Enter", "Enter")
    assert page.text("#found") == "3 of 60"
    page.press("Escape")
    x, y = page.centre("#whole canvas")
    page.drag(x, y, down=-70 * 0.8)  # one row
    page.drag(x, y)
    assert page.text(".details h2") == "sub"
    page.press("Escape")
    near = page.screenshot()
    page.press("0")
    assert page.screenshot() != near
    page.drag(x, 788)  # from afar, a click goes to the nearest node
    assert page.text(".details h2") in ("reduce", "reshape")


def test_names_stay_text(show, tmp_path):
    name = "<img src=x onerror=alert(1)>$data</script><!--"
    source = tmp_path / "<b>model.py"
    source.write_text(f"def run(inputs):\n    return -(-inputs[{name!r}]).sum(axis=1)\n", encoding="utf-8")
    run = runpy.run_path(str(source))["run"]
    run.__name__ = name
    rule = PatternMatcher([(UPat(Ops.NEG, src=(UPat.var("x"),)), lambda x: x * -2.0, name)])
    page = show(jg.jit(run, dynamic_axes={0: {0: name}}, passes=[Pass(name, "graph", rule)]), {name: X})
    assert page.text("#title") == name
    assert "<b>model.py:2" in page.text("#lines")
    page.press("/", *"inputs[")
    assert page.text(".details").count(name) == 2
    page.press("Escape", "2", "ArrowRight")
    assert page.text("#rule") == name
    page.press("3")
    assert name in page.text("#code")
    assert page.run("document.querySelectorAll('img, b').length") == 0


def test_an_onnx_model_has_its_own_names(show, tmp_path):
    onnx, name = pytest.importorskip("onnx"), "<img src=x onerror=alert(1)>"
    given, made = (onnx.helper.make_tensor_value_info(each, onnx.TensorProto.FLOAT, X.shape) for each in "xy")
    nodes, weight = [onnx.helper.make_node("Mul", ["x", name], ["y"], name)], onnx.numpy_helper.from_array(X, name)
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "", [given], [made], [weight])), tmp_path / "a.onnx")
    page = show(import_module("jitgrad.onnx").load(tmp_path / "a.onnx"), X)
    assert page.text("#title") == "a.onnx"
    assert page.text("#lines code") == f"the Mul node {name!r}"
    page.press("/", *"mul node")
    assert page.texts(".details .link")[:2] == ["args[0]", name]


def test_a_function_that_computes_nothing(show):
    page = show(lambda x: None, X)
    page.press("ArrowDown", "0", "2", "ArrowRight", "+", "3", "ArrowDown", "ArrowRight")
    assert page.text("#total").startswith("0 kernels")


def test_a_rewrite_has_what_it_removed_added_and_kept(tmp_path):
    data = contents(jg.view(lambda x: jg.exp(jg.sin(x)) / 2, X, path=tmp_path / "page.html"))
    (rewrite,) = next(each for each in data["passes"] if each["name"] == "simplify")["rewrites"]
    nodes = {part: [data["nodes"][n] for n in rewrite[part]] for part in ("removed", "added", "kept")}
    names = {part: {node["constant"] or node["title"] for node in each} for part, each in nodes.items()}
    assert names == {"removed": {"2.0", "div"}, "added": {"0.5", "mul"}, "kept": {"exp"}}


def test_a_loop_shows_its_body_and_a_foreign_target_no_times(tmp_path):
    def halve(x):
        return jg.while_loop(lambda x: x.max() > 1, lambda x: x / 3, x)

    data = contents(jg.view(halve, X * 9, path=tmp_path / "page.html"))
    assert "div(" in next(node for node in data["nodes"] if node["title"] == "while")["body"]
    assert [each["name"] for each in data["passes"]].count("rangeify") == 1
    data = contents(jg.view(halve, X * 9, path=tmp_path / "page.html", target="sm_75"))
    assert ".entry" in data["texts"][data["kernels"][0]["texts"][-1][0]]


def test_viewing_a_training_step_changes_nothing(tmp_path):
    def train(viewed):
        jg.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer = optim.Adam(model.parameters())

        @jg.jit
        def step(x):
            optimizer.zero_grad()
            (model(x + Tensor.randn(8, 16)) ** 2).sum().backward()
            optimizer.step()

        for _ in range(2):
            if viewed:
                jg.view(step, X, path=tmp_path / "page.html")
            step(X)
        return [*(each.tolist() for each in model.state_dict().values()), Tensor.rand(3).tolist()]

    assert train(viewed=True) == train(viewed=False)
    data = contents(tmp_path / "page.html")
    assert {"model.0.weight", "optimizer.state[model.0.weight]['exp_avg']"} <= {node["title"] for node in data["nodes"]}
    assert str(Path(__file__).parent) not in json.dumps(data)


def test_a_failure_leaves_the_old_file(tmp_path):
    (old := tmp_path / "page.html").write_text("old")
    with pytest.raises(ValueError, match="do not align"):
        jg.view(lambda x: x @ x, X, path=old)
    assert old.read_text() == "old"
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        jg.view(jg.exp, X, path=tmp_path / "missing" / "page.html")
    with pytest.raises(IsADirectoryError, match="must name the HTML file"):
        jg.view(jg.exp, X, path=tmp_path)


def test_the_page_is_package_data():
    package = Path(jg.__file__).parent
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    patterns = settings["tool"]["setuptools"]["package-data"]["jitgrad"]
    files = [file.relative_to(package).as_posix() for file in (package / "explore" / "page").iterdir()]
    assert files and all(any(fnmatch.fnmatch(file, pattern) for pattern in patterns) for file in files)
