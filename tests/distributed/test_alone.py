"""One process: collectives are the identity and need no MPI, unless a launcher has started several."""

import os
import subprocess
import sys

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor, nn
from jitgrad import distributed as dist

COLLECTIVES = [dist.all_reduce, dist.all_gather, dist.reduce_scatter, dist.broadcast]


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_collective_is_the_identity(collective):
    x = Tensor([[1.0, 2.0]], requires_grad=True)
    result = collective({"x": x})["x"]
    (result * x).sum().backward()
    assert result is not x and result.tolist() == jg.jit(collective)(x).tolist() == [[1, 2]]
    assert x.grad.tolist() == [[2, 4]]


def test_training_is_unchanged(tmp_path):
    model, state = nn.Linear(2, 1), jg.random.get_state()
    assert dist.replicate(model) is model and jg.random.get_state() == state
    model(Tensor([3.0, 4.0])).sum().backward()
    dist.average_gradients(model.parameters())
    dist.save(tmp_path / "saved", {"gradient": model.weight.grad})
    assert (dist.rank(), dist.world_size()) == (0, 1)
    assert jg.load(tmp_path / "saved")["gradient"].tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: dist.all_reduce(x, "avg"), ValueError, "op must be one of 'sum', 'mean', 'max', 'min', not 'avg'"),
        (lambda x: dist.broadcast(x, 1), ValueError, "root must be a rank from 0 to 0, not 1"),
        (lambda x: dist.all_gather(x, 2), (ValueError, IndexError), "all_gather: axis 2"),
        (lambda x: dist.all_gather("text"), TypeError, "all_gather: expected tensors, .* not str"),
        (lambda x: dist.average_gradients({Tensor(x)}), TypeError, "in the same order on every rank"),
        (dist.replicate, TypeError, "expected a Module, got ndarray"),
        (jg.jit(lambda x: dist.replicate(nn.ReLU())), jg.TracingError, "not inside a traced function"),
    ],
)
def test_mistakes_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action(np.ones(2, np.float32))


def error_of(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120).stderr


@pytest.mark.cpu_only
def test_mpi_is_not_loaded_until_a_rank_needs_it_and_must_then_be_there():
    program = """
import sys, jitgrad
assert "mpi4py" not in sys.modules
sys.modules["mpi4py"] = None
jitgrad.distributed.rank()
"""
    assert error_of(program) == ""
    assert "started as one of several ranks, but mpi4py cannot be loaded" in error_of(program, PMI_SIZE="2")
