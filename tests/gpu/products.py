"""Run a graph's products for a GPU: on the card if pytest was given one that fits, and otherwise in the interpreter."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np

from jitgrad.engine.devices import device_named
from jitgrad.engine.pipeline import build_tiles, plan_function
from jitgrad.gpu.targets import TARGETS
from jitgrad.ir import dtypes
from jitgrad.ir.interpreter.numbers import from_storage, rounded, to_storage
from jitgrad.ir.payloads import Function
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import assembly
from jitgrad.schedule.legality import check_schedule
from jitgrad.settings import current_options
from tests.engine.running import VERIFY, expected, job_for, param, randn, run_interpreted, run_native

TOLERANCES = {dtypes.bfloat16: 2**-7, dtypes.float16: 2**-10, dtypes.float32: 1e-5, dtypes.float64: 1e-13}
"""By norm: for 16 bits, two roundings."""


def small(name, cores=2):
    """With few multiprocessors, small problems get the tiles of large ones."""
    return replace(TARGETS[name], cores=cores)


def function_of(build, shapes, dtype):
    params = tuple(param(number, shape, dtype) for number, shape in enumerate(shapes))
    results = build(*params)
    return Function(params, tuple(results) if isinstance(results, (tuple, list)) else (results,))


def pipelines(job):
    kernels = [kernel for kernel in plan_function(job).kernels() if kernel.schedule.pipeline]
    for kernel in kernels:
        check_schedule(kernel, kernel.schedule, job.target)
    return [kernel.schedule.pipeline for kernel in kernels]


def check(build, shapes, dtype, target, revise=None, sizes=None, given=None):
    """Assert that the kernels agree with the graph's interpreter, and give the job. `given` are the run-time shapes."""
    function = function_of(build, shapes, dtype)
    job = replace(job_for(function, target), revise=revise)
    values = [rounded(4 ** (not dtype.is_float) * randn(*s, seed=n), dtype) for n, s in enumerate(given or shapes)]
    stored = [to_storage(array, dtype) for array in values]
    if current_options().device == "cuda" and device_named("cuda").runs(target):
        found = run_native(job, stored, sizes)
    else:
        found = run_interpreted(job, stored, sizes, tiles=True)
    for result, ours, theirs in zip(function.results, found, expected(function, values, sizes), strict=True):
        error = np.linalg.norm(from_storage(ours, result.dtype).astype(np.float64) - theirs)
        assert error <= TOLERANCES.get(dtype, 0) * np.linalg.norm(theirs.astype(np.float64))
    return job


def ptx_of(job):
    """Of each pipelined kernel."""
    kernels = (kernel for kernel in plan_function(job).kernels() if kernel.schedule.pipeline)
    texts = (emit_kernel(build_tiles(kernel, job.target, VERIFY), "k", job.target).text for kernel in kernels)
    return [assembly(text, job.target) for text in texts]


def assemble(ptx, target, folder):
    """What ptxas reports, where it is installed."""
    if not shutil.which("ptxas"):
        return ""
    (folder / "k.ptx").write_text(ptx)
    command = ["ptxas", "-v", f"-arch={target.name}", "k.ptx", "-o", "k.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr
