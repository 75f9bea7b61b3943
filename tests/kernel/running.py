"""Run a function that calls tile kernels: on the default device, and as each GPU's tiles in the interpreter."""

import tempfile
from pathlib import Path

import numpy as np

import jitgrad as jg
from jitgrad.gpu.targets import TARGETS
from jitgrad.ir.interpreter.numbers import from_storage, to_storage
from jitgrad.tensor.transforms.jit import trace_function
from tests.engine.running import job_for, run_interpreted
from tests.gpu.products import assemble


def randn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def as_arrays(results):
    tensors = results if isinstance(results, tuple) else (results,)
    return [each.astype(jg.float32).numpy() if each.dtype is jg.bfloat16 else each.numpy() for each in tensors]


def interpreted(function, tensors, target):
    """The interpreter refuses a stray address, a read of unwritten memory and a race for shared memory."""
    traced = trace_function(function, tuple(tensors), {})[0]
    arrays = [to_storage(as_arrays(each)[0], each.dtype) for each in tensors]
    found = run_interpreted(job_for(traced, TARGETS[target]), arrays, tiles=True)
    return [from_storage(array, like.dtype) for array, like in zip(found, traced.results, strict=True)]


def ptx_of(function, tensors, target="sm_90a"):
    """It is also assembled, where ptxas is installed."""
    ptx = jg.inspect_ir(function, *tensors, level="target", target=target)
    with tempfile.TemporaryDirectory() as folder:
        assemble(ptx, TARGETS[target], Path(folder))
    return ptx


def check(function, arrays, wanted, targets=("sm_90a",), tolerance=1e-5):
    tensors = [each if isinstance(each, jg.Tensor) else jg.Tensor(each) for each in arrays]
    runs = [as_arrays(function(*tensors)), *(interpreted(function, tensors, target) for target in targets)]
    for found in runs:
        for ours, theirs in zip(found, wanted if isinstance(wanted, tuple) else (wanted,), strict=True):
            assert ours.shape == theirs.shape
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if theirs.dtype.kind == "f" else 0
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
    return tensors
