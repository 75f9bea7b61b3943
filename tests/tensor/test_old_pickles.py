"""What version 0.1.0 pickled still loads and trains on. `old.pickle` is that version's `pickle.dumps(state())`."""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn, optim

pytestmark = pytest.mark.cpu_only
FUNCTIONS = [jg.relu, jg.zeros, jg.topk, Tensor.randn, F.gelu, F.relu, nn.init.normal_]
FUNCTIONS += [jg.checkpoint, jg.grad, jg.jit, jg.no_grad, jg.realize, jg.vmap]
"""As a module may hold in its attributes."""


def train(saved):
    for optimizer in saved["optimizers"]:
        optimizer.zero_grad()
        saved["loss"](saved["model"](saved["x"]), jg.ones((2, 2))).backward()
        optimizer.step()
    saved["scheduler"].step()
    return saved


def state():
    jg.manual_seed(0)
    convolution = nn.Conv1d(1, 2, 2, bias=False), nn.BatchNorm1d(2), nn.ReLU(), nn.AvgPool1d(2)
    model = nn.Sequential(*convolution, nn.Flatten(), nn.Linear(4, 2), nn.Softmax(-1))
    optimizers = [optim.Adam(model.parameters()), optim.SGD(model.parameters(), 0.1, momentum=0.9)]
    parts = {"x": Tensor.randn(2, 1, 5), "model": model, "loss": nn.MSELoss(), "optimizers": optimizers}
    others = [nn.GRU(1, 1), nn.MultiheadAttention(1, 1), jg.topk(Tensor([1, 3, 2], jg.bfloat16), 2), *FUNCTIONS]
    return train(parts | {"scheduler": optim.lr_scheduler.StepLR(optimizers[1], 1), "others": others})


def test_they_load_and_train_on():
    old, new = train(pickle.loads(Path(__file__).with_name("old.pickle").read_bytes())), train(state())
    for name, tensor in new["model"].state_dict().items():
        assert_allclose(old["model"].state_dict()[name].numpy(), tensor.numpy(), rtol=1e-4, atol=1e-6)
    _, _, top, *functions = old["others"]
    assert top.values.dtype is jg.bfloat16 and top.values.tolist() == [3, 2] and functions == FUNCTIONS
