"""The `jitgrad` command, as a user calls it."""

import base64
import gzip
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.command import main

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4) - 5
X, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([2, 0])


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Gives the exit status, and what was printed: for a failure, the one line on standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as end:
            status = end.code
        printed, errors = capsys.readouterr()
        assert len(errors.splitlines()) == bool(status)
        return status, errors or printed

    return run


@pytest.fixture
def model(tmp_path):
    """Gives `relu(x @ WEIGHT)` and `WEIGHT[ids]`, the latter under a name that `np.savez` refuses."""
    onnx = pytest.importorskip("onnx")
    make, port = onnx.helper, onnx.helper.make_tensor_value_info
    floats, integers = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    nodes = [
        make.make_node("MatMul", ["x", "w"], ["product"]),
        make.make_node("Relu", ["product"], ["y"]),
        make.make_node("Gather", ["w", "ids"], ["file"]),
    ]
    inputs = [port("x", floats, ["batch", 3]), port("ids", integers, ["batch"])]
    outputs = [port("y", floats, ["batch", 4]), port("file", floats, ["batch", 4])]
    graph = make.make_graph(nodes, "model", inputs, outputs, [onnx.numpy_helper.from_array(WEIGHT, "w")])
    onnx.save(make.make_model(graph), tmp_path / "my model.onnx")
    np.save(tmp_path / "x.npy", X.astype(np.float64))
    np.save(tmp_path / "ids.npy", IDS.astype(np.int32))
    np.savez(tmp_path / "both.npz", x=X, ids=IDS)
    jg.save(tmp_path / "both.safetensors", {"x": X, "ids": IDS})
    return "my model.onnx"


def test_info_and_cache_need_neither_onnx_nor_a_gpu(tmp_path):
    script = """
import runpy, sys
sys.modules.update(onnx=None, pycuda=None)
for sys.argv[1:] in (["info"], ["cache"], ["run", "model.onnx"]):
    try:
        runpy.run_module("jitgrad", run_name="__main__")
    except SystemExit as end:
        print("status", end.code)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert [line[-1] for line in done.stdout.splitlines() if line.startswith("status")] == ["0", "0", "1"]
    assert "-bit vectors" in done.stdout and "needs pycuda" in done.stdout and "0 entries" in done.stdout
    assert done.stderr.count("\n") == 1 and 'pip install "jitgrad[onnx]"' in done.stderr


def test_clearing_the_cache_spares_other_files(command, tmp_path):
    with jg.options(cache_dir=tmp_path / "cache"):
        assert command("cache", "clear")[1].startswith("deleted 0 entries") and not (tmp_path / "cache").exists()
        jg.jit(lambda x: x * 77)(X)
        count = len(list((tmp_path / "cache").glob("*.entry")))
        others = [tmp_path / "cache" / name for name in ("notes.txt", "mine.entry", "0" * 64 + ".entry")]
        others[0].touch(), others[1].touch(), others[2].mkdir()
        assert count and command("cache")[1].startswith(f"{count} entries")
        assert command("cache", "clear")[1].startswith(f"deleted {count} entries")
    assert set((tmp_path / "cache").iterdir()) == set(others)
    with jg.options(cache_dir="off"):
        assert command("cache", "clear") == (0, "the cache is off\n")


@pytest.mark.parametrize(
    ("inputs", "output"),
    [
        (["x=x.npy", "ids=ids.npy"], "out.npz"),
        (["both.npz"], "out.safetensors"),
        (["both.safetensors"], "out.npz"),
        (["x=both.npz", "ids=both.safetensors"], "out.npz"),
    ],
)
def test_run_from_files(command, model, inputs, output):
    status, printed = command("run", model, *(f"--input={each}" for each in inputs), "-o", output)
    saved = dict(np.load(output)) if output.endswith("npz") else jg.load(output, "cpu")
    np.testing.assert_array_equal(saved["y"], np.maximum(X @ WEIGHT, 0))
    np.testing.assert_array_equal(saved["file"], WEIGHT[IDS])
    assert status == 0 and "random" not in printed
    assert printed.splitlines()[-1].split() == ["output", "file", "float32", "(2,", "4)", "-5", "0.5", "6", "0"]


def test_random_inputs_follow_the_seed_and_the_dimensions(command, model):
    first, again, other = (command("run", model, "-d", "batch=5", "--seed", seed)[1] for seed in "001")
    assert first == again != other and first.count("random input") == 2 and "(5, 4)" in first
    assert "(1, 4)" in command("run", model)[1] and "(0, 4)" in command("run", model, "-d", "batch=0")[1]
    assert "(2,)" in command("run", model, "-i", "x=x.npy")[1]


def test_run_on_the_gpu(command, model, card):
    assert command("run", model, "-i", "both.npz", "--device", "cuda") == command("run", model, "-i", "both.npz")


def test_profile(command, model, tmp_path):
    status, printed = command("profile", model, "-d", "batch=7", "--runs=3", "--roofline=r.svg", "--trace=t.json")
    assert status == 0 and "the first call" in printed and "tracing" in printed and "my model.onnx:0" in printed
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(event["cat"] == "running" for event in events) >= 4 and "<circle" in (tmp_path / "r.svg").read_text()


def test_view(command, model, tmp_path):
    assert command("view", model, "-o", "page.html", "--target", "neon")[0] == 0
    packed = re.search(r'application/gzip">([^<]*)<', (tmp_path / "page.html").read_text(encoding="utf-8"))[1]
    assert b"fmla" in gzip.decompress(base64.b64decode(packed))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i missing.npz", "missing.npz: No such file"),
        ("-i x.npy", "say which input x.npy is"),
        ("-i z=x.npy", "no input 'z'; its inputs are 'x', 'ids'"),
        ("-i x=x.npy -i both.npz", "'x' is given twice"),
        ("-i x=x.csv", "expected a name that ends in .npy"),
        ("-i x=text.npy", "text.npy is damaged"),
        ("-i x=objects.npy", "not a NumPy file of numbers"),
        ("-i x=ids.npy", "must have the shape"),
        ("-i ids=halves.npy", "'ids' is int64, which cannot hold"),
        ("-i ids=far.npy", "out of"),
        ("-i both.npz -d batch=3", "'batch' is 3, but 2 in the input 'x'"),
        ("-d length=3", "no dimension 'length'; its named ones are 'batch'"),
        ("-d batch=-1", "a whole number from 0 up"),
        ("-d 3", "NAME=SIZE"),
        ("-d batch=1000000000000000", "allocate"),
        ("--device tpu", "unknown device 'tpu'"),
        ("-o out.npy", "the model has 2 outputs"),
        ("-o nowhere/out.npz", "there is no folder nowhere"),
    ],
)
def test_bad_input_is_one_line(command, model, tmp_path, arguments, message):
    (tmp_path / "text.npy").write_text("1, 2, 3")
    for name, values in {"objects": [{}], "halves": [0.5], "far": [9]}.items():
        np.save(tmp_path / name, np.array(values))
    status, printed = command("run", model, *arguments.split())
    assert status and message in printed


def test_bad_models_and_commands(command, model):
    assert command("run", "x.npy")[0] == command("run", "missing.onnx")[0] == command("run", ".")[0] == 1
    assert command("view", model, "-o", model) == (1, f"jitgrad: cannot write {model}: it is the model\n")
    assert command("run", model, "-i", "x=x.npy", "-o", "x.npy") == (1, "jitgrad: cannot write x.npy: it is an input\n")
    assert command()[0] == command("fly")[0] == command("cache", "burn")[0] == 2
