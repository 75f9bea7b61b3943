"""The GPU, as the engine sees a device."""

from __future__ import annotations

from contextlib import suppress

from jitgrad.errors import DeviceError
from jitgrad.gpu.driver import driver
from jitgrad.gpu.heuristics import propose_schedule
from jitgrad.gpu.heuristics.moves import moves_from
from jitgrad.gpu.launch import load_program
from jitgrad.gpu.library import Compilation, Library, residency
from jitgrad.gpu.memory import ALIGNMENT, GpuBuffer, download, synchronize, upload
from jitgrad.gpu.timing import lap_kernel, seconds
from jitgrad.ir.target import Target
from jitgrad.runtime.device import Device


def _runs(target: Target) -> bool:
    with suppress(DeviceError):
        return target.cpu == driver().target.cpu
    return False


DEVICE = Device(
    name="cuda",
    propose_schedule=propose_schedule,
    groups_kernels=False,
    moves=moves_from,
    target=lambda: driver().target,
    runs=_runs,
    compile=Compilation,
    load=Library,
    loader=lambda steps: load_program,
    storage=GpuBuffer,
    alignment=ALIGNMENT,
    download=download,
    upload=upload,
    synchronize=synchronize,
    seconds=seconds,
    lap_kernel=lap_kernel,
    residency=residency,
)
