"""Saving and loading: what comes back, what other programs see, and what a failure leaves."""

import json
import os
import stat

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, dtypes, nn, optim
from jitgrad.optim import lr_scheduler


@pytest.fixture
def path(tmp_path):
    return tmp_path / "état final.safetensors"


def samples():
    """Random bits of every dtype, at odd sizes that would misalign what follows."""
    ml_dtypes, rng = pytest.importorskip("ml_dtypes"), np.random.default_rng(0)
    arrays = {"bool": rng.random(7) < 0.5, "empty": np.zeros((0, 3), np.float32), "scalar": np.array(2.5)}
    for dtype in dtypes.ALL[1:]:
        kind = ml_dtypes.bfloat16 if dtype is dtypes.bfloat16 else dtype.storage
        arrays[f"é/{dtype}"] = rng.integers(0, 256, (3, 5 * dtype.itemsize), np.uint8).view(kind)
    return arrays


def bits(tensor):
    return (tensor.bitcast(jg.uint16) if tensor.dtype is jg.bfloat16 else tensor).numpy().tobytes()


def test_the_safetensors_package_reads_and_writes_the_same_bits(path):
    reference, arrays = pytest.importorskip("safetensors.numpy"), samples()
    reference.save_file(arrays, path, metadata={"format": "pt"})
    tensors = jg.load(path)
    assert jg.load_metadata(path) == {"format": "pt"}
    found = {name: (each.dtype.name, each.shape, bits(each)) for name, each in tensors.items()}
    assert found == {name: (each.dtype.name, each.shape, each.tobytes()) for name, each in arrays.items()}

    jg.save(path, tensors, {"by": "jitgrad"})
    with pytest.importorskip("safetensors").safe_open(path, "np") as file:
        assert file.metadata() == {"by": "jitgrad"}
        back = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
    assert {name: (each.dtype.name, each.shape, each.tobytes()) for name, each in back.items()} == found


def test_any_array_and_any_pending_tensor_is_saved_in_the_order_given(path):
    grid = np.arange(12, dtype=np.int16).reshape(3, 4)
    given = {"z": grid.T[::-1], "big": grid.astype(">f8"), "lazy": Tensor(grid)[1:] * 2, "weight": nn.Parameter([1.5])}
    jg.save(path, given)
    loaded = jg.load(path)
    assert [(name, each.tolist()) for name, each in loaded.items()] == [(n, v.tolist()) for n, v in given.items()]
    assert not loaded["weight"].requires_grad


def test_a_nested_state_comes_back_as_it_was(path):
    plain = {"betas": (0.9, 1e-300), 3: [None, True, "naïve", 2**70, -np.inf], "none": {}, "tensor": "tuple"}
    jg.save(path, {"plain": plain, "state": {0: {"mean": Tensor([1.0, 2.0])}}, "step": np.int64(7)})
    loaded = jg.load(path)
    assert (loaded["plain"], loaded["step"], loaded["state"][0]["mean"].tolist()) == (plain, 7, [1, 2])
    assert jg.load_metadata(path) == {}
    assert list(pytest.importorskip("safetensors.numpy").load_file(path)) == ["state.0.mean"]


def test_version_one_of_the_outline_opens(path):
    outline = '[1,{"dict":[["a",{"dict":[[0,{"tensor":"a.0"}]]}],["b",{"tuple":[1.5,[null]]}]]}]'
    entry = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}
    header = json.dumps({"__metadata__": {"jitgrad.outline": outline}, "a.0": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\x04\x05")
    loaded = jg.load(path)
    assert (loaded["a"][0].tolist(), loaded["b"]) == ([4, 5], (1.5, [None]))


def test_saving_over_the_source_leaves_the_loaded_tensors_alone(path):
    values = np.arange(100_000, dtype=np.float32)
    jg.save(path, {"x": values, "y": values + 1})
    old = jg.load(path)
    jg.save(path, {"x": old["y"][:10]})
    np.testing.assert_array_equal(old["x"], values)
    np.testing.assert_array_equal(jg.load(path)["x"], values[:10] + 1)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    jg.save(path, {"x": Tensor([1, 2])})
    before = path.read_bytes()
    with pytest.raises(IndexError):
        jg.save(path, {"x": Tensor([3, 4]), "y": Tensor([1, 2])[Tensor([5])]})

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*final\.safetensors"):
        jg.save(path, {"x": Tensor([3, 4])})
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_link_is_followed_and_permissions_are_kept(path, tmp_path):
    jg.save(path, {})
    path.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    jg.save(link, {"x": Tensor([1])})
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600 and jg.load(path)["x"].item() == 1


def holding_itself():
    state = {}
    state["loop"] = state
    return state


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (lambda: nn.ReLU(), TypeError, r"got ReLU; save its state_dict\(\)"),
        (lambda: {"model": nn.ReLU()}, TypeError, r"'model' is a ReLU; save its state_dict\(\)"),
        (lambda: Tensor([1]), TypeError, "expected a dict of tensors by name"),
        (lambda: {"a": [print]}, TypeError, "'a.0' is a builtin_function_or_method"),
        (lambda: {(1, 2): 3}, TypeError, "a key must be a string or a number"),
        (lambda: {"a.b": Tensor(1), "a": {"b": Tensor(2)}}, ValueError, "'a.b' is taken"),
        (lambda: {"__metadata__": Tensor(1)}, ValueError, "'__metadata__' is taken"),
        (holding_itself, ValueError, "'loop' holds itself"),
    ],
)
def test_what_cannot_be_saved_is_named(path, state, error, message):
    with pytest.raises(error, match=message):
        jg.save(path, state())
    assert not os.listdir(path.parent)


def test_mistaken_paths_are_named(tmp_path):
    with pytest.raises(TypeError, match="the path comes first"):
        jg.save({"x": Tensor(1)}, "file")
    with pytest.raises(IsADirectoryError):
        jg.save(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="missing/file"):
        jg.save(tmp_path / "missing" / "file", {})
    with pytest.raises(TypeError, match="metadata must be a dict of strings"):
        jg.save(tmp_path / "file", {}, {"step": 1})


def test_saving_inside_a_traced_function_is_refused(path):
    with pytest.raises(jg.TracingError):
        jg.jit(lambda x: jg.save(path, {"x": x}))(Tensor([1.0]))
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: (opt := optim.AdamW(p, lr=0.01, amsgrad=True), lr_scheduler.OneCycleLR(opt, 0.1, total_steps=12)),
        lambda p: (opt := optim.SGD(p, lr=0.1, momentum=0.9), lr_scheduler.MultiStepLR(opt, [2, 7, 7])),
    ],
)
def test_training_resumes_exactly(path, make):
    def run(seed, steps, resume=False):
        jg.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(0.3), nn.Linear(9, 1))
        parts = dict(zip(("model", "optimizer", "schedule"), (model, *make(model.parameters())), strict=True))
        if resume:
            saved = jg.load(path)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            jg.random.set_state(saved["random"])

        @jg.jit
        def step(x):
            F.mse_loss(model(x), x[:, :1]).backward()
            parts["optimizer"].step()
            parts["optimizer"].zero_grad()

        for _ in range(steps):
            step(Tensor.randn(8, 5))
            parts["schedule"].step()
        jg.save(path, {"random": jg.random.get_state()} | {name: part.state_dict() for name, part in parts.items()})
        return path.read_bytes()

    whole, half = run(0, 10), run(0, 5)
    assert run(1, 5, resume=True) == whole != half
