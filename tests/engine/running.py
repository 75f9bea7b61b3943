"""Run a graph at each level: as machine code, or its kernels or their tiles in the interpreter."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from jitgrad.cpu.targets import host_target
from jitgrad.engine import Compiled
from jitgrad.engine.devices import device_named, target_named
from jitgrad.engine.pipeline import Job, build_tiles, plan_function
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import evaluate as evaluate_extent
from jitgrad.ir.interpreter import evaluate, run_kernel, run_tiles
from jitgrad.ir.payloads import Function, Param
from jitgrad.schedule.plan import BLOCK, Check, Group
from jitgrad.settings import Options, current_options
from tests.cpu.kernels import on_host

VERIFY = Options(verify=True)
TARGETS = {name: on_host(target_named(name)) for name in ("avx2", "avx512", "neon")}


def param(number, shape, dtype=dtypes.float32):
    return UOp(Ops.PARAM, dtype, (), Param(number, tuple(shape)))


def trace(build, *arrays):
    """The function that `build` makes of one parameter for each array."""
    params = tuple(param(n, array.shape, dtypes.BY_NAME[array.dtype.name]) for n, array in enumerate(arrays))
    results = build(*params)
    return Function(params, tuple(results) if isinstance(results, (tuple, list)) else (results,))


def job_for(function, target=None, updates=(), constants=()):
    """Without a target, for the device that pytest was given."""
    device = current_options().device
    target = target or (replace(host_target(), cores=2) if device == "cpu" else device_named(device).target())
    return Job(function, target, VERIFY, tuple(updates), frozenset(constants))


def expected(function, arrays, sizes=None):
    return evaluate(function.results, dict(zip(function.params, arrays, strict=True)), sizes or {})


def call(compiled, arrays, sizes=None):
    """All the results, the updated parameters among them."""
    executable, storage = compiled.bind(sizes), device_named(compiled.job.target.device).storage
    inputs = [storage.from_numpy(a, p.dtype) for a, p in zip(arrays, compiled.job.function.params, strict=True)]
    outputs = [storage(dtype, shape) for dtype, shape in executable.outputs]
    for output in outputs:
        output.write(np.full(output.nbytes, 0x7F, np.uint8).view(output.dtype.storage).reshape(output.shape))
    prepared = [storage(dtypes.uint8, (executable.prepared_bytes,))] if executable.prepared_bytes else []
    if prepared:
        executable.prepare(*(buffer.address for buffer in inputs + prepared))
    executable.call(*(buffer.address for buffer in inputs + outputs + prepared))
    updates, fresh = dict(compiled.job.updates), iter(outputs)
    count = len(compiled.job.function.results)
    return [(inputs[updates[n]] if n in updates else next(fresh)).view().copy() for n in range(count)]


def run_native(job, arrays, sizes=None):
    return call(Compiled(job), arrays, sizes)


def run_interpreted(job, arrays, sizes=None, tiles=False):
    """The plan's kernels in the interpreter, which also checks every address. The function has no loops."""
    plan, sizes = plan_function(job), sizes or {}
    memory = {buffer: array.flatten() for buffer, array in zip(plan.inputs, arrays, strict=True)}
    steps = plan.preparation + plan.steps
    kernels = (*plan.preparation, *plan.kernels())
    for buffer in {*plan.outputs, *(buffer for step in kernels for buffer in step.reads | step.writes)} - memory.keys():
        memory[buffer] = np.zeros(evaluate_extent(buffer.arg.size, sizes), buffer.dtype.storage)
    for step in steps:
        if isinstance(step, Check):
            assert memory[step.flag].all()
            continue
        members, blocks = (step.kernels, step.blocks) if isinstance(step, Group) else ((step,), 1)
        runs = [
            partial(run_tiles, build_tiles(k, job.target, VERIFY)) if tiles else partial(run_kernel, k.body)
            for k in members
        ]
        given = {size.arg.name: value for size, value in members[0].given}
        for block, run in itertools.product(range(evaluate_extent(blocks, sizes)), runs):
            run(memory, {**sizes, **given, BLOCK: block})
    updates, fresh = dict(job.updates), iter(plan.outputs)
    return [
        memory[plan.inputs[updates[n]] if n in updates else next(fresh)].reshape(
            [evaluate_extent(e, sizes) for e in r.shape]
        )
        for n, r in enumerate(job.function.results)
    ]


def assert_close(found, wanted):
    """Integers exactly; floats within 1e-5 of the largest value, with NaN and infinity in the same places."""
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(build, *arrays, target=None, updates=(), constants=()):
    """Assert that machine code agrees with the graph's interpreter, and give the compiled function."""
    function = trace(build, *arrays)
    compiled = Compiled(job_for(function, target, updates, constants))
    assert_close(call(compiled, arrays), expected(function, arrays))
    return compiled


def randn(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
