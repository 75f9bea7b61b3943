"""A loaded tensor, and a slice or bit cast of it, is a view of the file, which no write reaches."""

import copy
import json
import os
import pickle

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, nn
from jitgrad.engine import statistics
from jitgrad.files import checkpoints

pytestmark = pytest.mark.cpu_only
VALUES = np.random.default_rng(0).standard_normal((37, 6, 19), np.float32)


@pytest.fixture(params=[0, 1], ids=["aligned", "at an odd address"])
def path(tmp_path, request, monkeypatch):
    monkeypatch.setattr(checkpoints, "LEAST_MAPPED_BYTES", 0)
    header = json.dumps({"x": {"dtype": "F32", "shape": VALUES.shape, "data_offsets": [0, VALUES.nbytes]}})
    header = header.ljust(120 + request.param).encode()
    (path := tmp_path / "x").write_bytes(contents := len(header).to_bytes(8, "little") + header + VALUES.tobytes())
    yield path
    assert not path.exists() or path.read_bytes() == contents


def compiled():
    return statistics.functions_compiled + statistics.functions_loaded


RUNS = [lambda x: x[3], lambda x: x[5:9], lambda x: x[-1, 2, 4], lambda x: x.reshape(-1)[7:][:9], lambda x: x[None, 2:]]
STRIDED = [lambda x: x[:, 1], lambda x: x[::-3, None, :, 2:9:2], lambda x: x.T[4]]


@pytest.mark.parametrize("view", RUNS + STRIDED)
def test_a_slice_and_its_bit_cast_need_no_kernel_and_no_copy(path, view):
    x, before = jg.load(path)["x"], compiled()
    for part, wanted in ((view(x), view(VALUES)), (view(x).bitcast(jg.int32), view(VALUES.view(np.int32)))):
        array = np.asarray(part.realize() if view in RUNS else part)
        np.testing.assert_array_equal(array, wanted, strict=True)
        assert np.shares_memory(array, np.asarray(x)) and not array.flags.writeable
    assert compiled() == before


@pytest.mark.parametrize("view", RUNS + STRIDED + [lambda x: x.T.reshape(-1), lambda x: x[4:4]])
def test_kernels_read_views(path, view):
    x = jg.load(path)["x"]
    np.testing.assert_array_equal(view(x).realize() * 2, view(VALUES) * 2)
    np.testing.assert_array_equal(jg.jit(lambda part: part + 1)(view(x)), view(VALUES) + 1)


def test_products_read_the_file_in_place(path):
    x = jg.load(path)["x"]
    product = jg.jit(lambda left: left @ x.reshape(37, -1))
    left = VALUES[:, :, 0].T
    np.testing.assert_allclose(product(left), left @ VALUES.reshape(37, -1), atol=1e-5)


def add_one(x):
    x += 1


@pytest.mark.parametrize("write", [add_one, jg.jit(add_one)], ids=["eager", "jit"])
def test_a_write_changes_one_tensor_and_not_the_file(path, write):
    x = jg.load(path)["x"]
    row = x[3].realize()
    write(row)
    np.testing.assert_array_equal(row, VALUES[3] + 1)
    np.testing.assert_array_equal(x, VALUES)
    write(x)
    np.testing.assert_array_equal(x, VALUES + 1)


def test_gradients_flow_through_views(path):
    x = jg.load(path)["x"].requires_grad_()
    part = x[2].realize()
    (part * part).sum().backward()
    np.testing.assert_array_equal(x.grad[2], 2 * VALUES[2])


def test_copies_outlive_a_file_that_is_overwritten_in_place(path):
    x, layer = jg.load(path)["x"], nn.Linear(19, 6, bias=False)
    layer.load_state_dict({"weight": x[0]})
    copies = [Tensor(x[0]), layer.weight, pickle.loads(pickle.dumps(x[0])), copy.deepcopy(x[0])]
    copies += [Tensor(x[0], jg.float64), jg.asarray(x[0], copy=True)]
    path.write_bytes(bytes(path.stat().st_size))
    path.unlink()
    for each in copies:
        np.testing.assert_array_equal(each, VALUES[0])


def test_the_file_is_closed_with_its_last_view(path):
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        assert jg.load(path)["x"][1].realize().shape == (6, 19)
    assert len(os.listdir("/dev/fd")) <= before


def test_a_data_set_of_small_files_keeps_none_open(tmp_path):
    jg.save(tmp_path / "sample", {"x": VALUES})
    before = len(os.listdir("/dev/fd"))
    samples = [jg.load(tmp_path / "sample")["x"] for _ in range(20)]
    assert len(os.listdir("/dev/fd")) <= before
    np.testing.assert_array_equal(samples[-1][3], VALUES[3])
