"""Files, their errors, and the ways to call a model."""

import mmap
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import jitgrad as jg
from jitgrad.cpu.memory import Mapped
from jitgrad.onnx import Port
from tests.onnx.models import check, floats, load, parsed

W = floats(30, 4)
LINEAR = '(float[n, 30] x, float[n, ?] "the/bias:0") => (float[n, 4] y) { p = MatMul(x, w) y = Add(p, "the/bias:0") }'
X, BIAS = floats(2, 30), floats(2, 4)


def saved_apart(path, location="weights.bin"):
    onnx.save(parsed(LINEAR, w=W), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_ports_and_ways_to_call(tmp_path):
    onnx.save(parsed(LINEAR, w=W), path := tmp_path / "a model.onnx")
    model = load(path)
    assert model.inputs == (Port("x", jg.float32, ("n", 30)), Port("the/bias:0", jg.float32, ("n", None)))
    assert model.outputs == (Port("y", jg.float32, ("n", 4)),) and list(model.weights) == ["w"]
    assert "x: float32[n, 30]" in repr(model)
    for result in (
        model(X, BIAS),
        model({"the/bias:0": BIAS, "x": X}),
        model(jg.Tensor(X), **{"the/bias:0": BIAS.tolist()}),
        model(np.asfortranarray(X), BIAS.astype(">f4")),
        jg.jit(model)(X, BIAS),
    ):
        np.testing.assert_allclose(result["y"].numpy(), X @ W + BIAS, atol=1e-5)
    assert "a model.onnx:0" in jg.inspect_ir(model, X, BIAS)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((X,), {}, TypeError, "was not given 'the/bias:0'"),
        ((X,), {"bias": BIAS}, TypeError, "has no input 'bias'; its inputs are 'x', 'the/bias:0'"),
        ((X, BIAS, X), {}, TypeError, "but was given 3"),
        ((X, BIAS), {"x": X}, TypeError, "'x' twice"),
        ((X.astype(np.float64), BIAS), {}, TypeError, "'x' must be float32, not float64"),
        ((None, BIAS), {}, TypeError, "'x' must be float32, not NoneType"),
        ((X[0], BIAS), {}, ValueError, r"'x' must have the shape \('n', 30\), not \(30,\)"),
        ((X, floats(3, 4)), {}, ValueError, "'n' is 2 in the input 'x', but 3 in 'the/bias:0'"),
        ((X, floats(2, 5)), {}, ValueError, r"the Add node 'y': shapes \(2, 4\) and \(2, 5\) do not broadcast"),
        ((X, BIAS), {"w": W.T}, ValueError, "'w' must have the shape"),
    ],
)
def test_bad_inputs(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        load(parsed(LINEAR, w=W))(*args, **kwargs)


def test_an_index_out_of_range_names_its_node():
    model = load(parsed("(int64[n] ids) => (float[n, 4] rows) { rows = Gather(w, ids) }", w=W))
    with pytest.raises(IndexError, match="the Gather node 'rows'"):
        model([0, 30])["rows"].numpy()


def test_damaged_files(tmp_path):
    data, path = parsed(LINEAR, w=W).SerializeToString(), tmp_path / "model.onnx"
    cuts = [data[:length] for length in range(0, len(data) - 16, 7)]
    for contents in (
        *cuts,
        data.replace(b"MatMul", b"Mat\xfful"),
        b"version https://git-lfs.github.com/spec/v1\n",
        b"PK\x03\x04" + bytes(100),
    ):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"cannot load .*model\.onnx"):
            load(path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.onnx")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "nothing in it gives 'ghost'"),
        ("a = Neg(y) y = Neg(a)", "depends on its own result"),
        ("y = Neg(x) y = Abs(x)", "gives 'y' more than one value"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Cast(x)", "needs the attribute to of type INT"),
        ('y = Softmax<axis = "last">(x)', "needs the attribute axis of type INT"),
    ],
)
def test_inconsistent_graphs(body, message):
    with pytest.raises(ValueError, match=message):
        load(parsed(f"(float[2] x) => (float[2] y) {{ {body} }}"))


def test_shapes_that_no_operator_checks():
    text = "(float[1, 3, 4] boxes, float[1, 1, 9] scores) => (int64[] y) { y = NonMaxSuppression(boxes, scores, most) }"
    with pytest.raises(ValueError, match="the model is inconsistent"):
        load(parsed(text, most=np.array(2)))(floats(1, 3, 4), floats(1, 1, 9))


def test_nodes_in_any_order():
    model = load(parsed("(float[2] x) => (float[2] y) { y = Abs(a) a = Neg(x) }"))
    assert model([1, -2])["y"].tolist() == [1, 2]


def test_all_that_is_unsupported_is_named_at_once():
    proto = parsed("""(bool c, float[2] x) => (float[2] y) {
        a = own.First(x)
        b = Cast<to = 8>(a)
        d = Relu<colour = 1>(a)
        y = If(c) <then_branch = t() => (float[2] r) { r = own.Second(a) },
                   else_branch = e() => (float[2] r) { r = StringNormalizer(b) }> }""")
    names = "Relu with the attribute colour, StringNormalizer, own.First, own.Second, the element type STRING"
    with pytest.raises(NotImplementedError, match=names):
        load(proto)
    with pytest.raises(NotImplementedError, match="opset 99"):
        load(parsed(LINEAR, 99, w=W))


def functions(count, body):
    header = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    chain = "\n".join(f"{header} f{n} (x) => (y) {{ {body.format(next=f'own.f{n + 1}')} }}" for n in range(count))
    last = f"{header} f{count} <slope: float = 0.5> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}"
    return parsed(f"(float[2] x) => (float[2] y) {{ y = own.f0(x) }}\n{chain}\n{last}")


def test_local_functions():
    assert load(functions(2, "a = {next}(x) y = {next}(a)"))([-32, 3])["y"].tolist() == [-2, 3]
    assert load(functions(1, "y = {next}<slope = 0.25>(x)"))([-32, 3])["y"].tolist() == [-8, 3]


@pytest.mark.parametrize(
    ("count", "body", "message"),
    [
        (3000, "y = {next}(x)", "nest over 24 deep"),
        (20, "a = {next}(x) b = {next}(a) y = {next}(b)", "expand to over 1,000,000 nodes"),
        (1, "y = own.f0(x)", "'f0' calls itself"),
    ],
)
def test_functions_that_never_end(count, body, message):
    with pytest.raises(ValueError, match=message):
        load(functions(count, body))


def test_deep_subgraphs():
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [])]
    graph = leaf = helper.make_graph([helper.make_node("Constant", [], ["y"], value_float=1.0)], "leaf", [], outputs)
    for _ in range(27):
        graph = helper.make_graph(
            [helper.make_node("If", ["c"], ["y"], then_branch=graph, else_branch=leaf)], "g", [], outputs
        )
    with pytest.raises(ValueError, match="nest over 24 deep"):
        load(helper.make_model(graph))


@pytest.mark.cpu_only
def test_external_data_is_mapped_and_never_written(tmp_path):
    model = load(saved_apart(tmp_path / "model.onnx"))
    assert type(model.weights["w"]._term.buffer) is Mapped
    check(parsed(LINEAR, w=W), model, X, BIAS)
    model.weights["w"].assign(model.weights["w"] * 2)
    check(parsed(LINEAR, w=2 * W), model, X, BIAS)
    assert (tmp_path / "weights.bin").read_bytes() == W.tobytes()


def large_model(path):
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal((1000, 1000), np.float32) / 32 for name in "vw"}
    text = "(float[n, 1000] x) => (float[n, 1000] y) { h = MatMul(x, v) y = MatMul(h, w) }"
    onnx.save(parsed(text, **weights), path)
    x = rng.standard_normal((40, 1000), np.float32)
    return x, x @ weights["v"] @ weights["w"]


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's page table")
def test_weights_inside_a_file_leave_memory_once_packed(tmp_path):
    x, expected = large_model(tmp_path / "model.onnx")
    model = load(tmp_path / "model.onnx")
    np.testing.assert_allclose(model(x)["y"].numpy(), expected, atol=1e-4)
    buffer = model.weights["w"]._term.buffer
    assert type(buffer) is Mapped
    first, count = buffer.address // mmap.PAGESIZE, buffer.nbytes // mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        table.seek(first * 8)
        is_present = np.frombuffer(table.read(count * 8), np.int64) < 0
    assert is_present.mean() < 0.5
    np.testing.assert_allclose(x @ model.weights["v"].numpy() @ model.weights["w"].numpy(), expected, atol=1e-4)


def test_a_large_file_may_be_written_over_and_one_cut_short_is_refused(tmp_path):
    x, expected = large_model(path := tmp_path / "model.onnx")
    model, data = load(path), path.read_bytes()
    for damaged in (data[:-1], data[: 5 << 20], b"\xff" * (5 << 20), bytes(5 << 20)):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot load .* cut short"):
            load(path)
    np.testing.assert_allclose(model(x)["y"].numpy(), expected, atol=1e-4)


def test_external_data_behind_links_to_one_folder(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    saved_apart(tmp_path / "blobs" / "model.onnx")
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    check(parsed(LINEAR, w=W), load(tmp_path / "snapshot" / "model.onnx"), X, BIAS)


def test_bad_external_data(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (outside := tmp_path / "outside.bin").write_bytes(W.tobytes())
    (folder / "link.bin").symlink_to(outside)
    (folder / "short.bin").write_bytes(W.tobytes()[:-1])
    for location in ("../outside.bin", str(outside), "link.bin"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            load(saved_apart(folder / "model.onnx", location))
    with pytest.raises(ValueError, match=r"the tensor 'w' cannot be read: .* 'short\.bin', which has 479"):
        load(saved_apart(folder / "model.onnx", "short.bin"))
    with pytest.raises(FileNotFoundError, match=r"absent\.bin"):
        load(saved_apart(folder / "model.onnx", "absent.bin"))


def test_float16_weights_stay_float16():
    half = {"x": X.astype(np.float16), "the/bias:0": BIAS.astype(np.float16)}
    model = load(parsed(LINEAR.replace("float", "float16"), w=W.astype(np.float16)))
    assert model.weights["w"].dtype is model(half)["y"].dtype is jg.float16
    np.testing.assert_allclose(model(half)["y"].numpy(), X @ W + BIAS, atol=0.02)


def test_the_onnx_package_is_an_extra():
    script = "import sys, jitgrad; assert 'onnx' not in sys.modules; sys.modules['onnx'] = None; import jitgrad.onnx"
    assert (
        'pip install "jitgrad[onnx]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
