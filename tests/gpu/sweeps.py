"""Run a graph's GPU kernels: on the card if pytest was given one that fits, and otherwise in the interpreter."""

from dataclasses import replace

from jitgrad.engine.devices import device_named
from jitgrad.engine.pipeline import build_tiles, plan_function
from jitgrad.gpu.targets import TARGETS
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import assembly
from jitgrad.settings import current_options
from tests.engine.running import VERIFY, assert_close, expected, job_for, run_interpreted, run_native, trace

H100 = TARGETS["sm_90a"]
SMALL = replace(TARGETS["sm_80"], cores=2, threads_per_core=256)
"""So small a card that little inputs take the schedules of large ones."""


def run(job, arrays, sizes=None):
    if current_options().device == "cuda" and device_named("cuda").runs(job.target):
        return run_native(job, arrays, sizes)
    return run_interpreted(job, arrays, sizes, tiles=True)


def check(build, *arrays, target=SMALL):
    function = trace(build, *arrays)
    assert_close(run(job_for(function, target), arrays), expected(function, arrays))


def kernels_of(function, target=H100):
    return list(plan_function(job_for(function, target)).kernels())


def ptx_of(function, target=H100):
    tiles = (build_tiles(kernel, target, VERIFY) for kernel in kernels_of(function, target))
    return assembly("".join(emit_kernel(each, f"k{n}", target).text for n, each in enumerate(tiles)), target)
