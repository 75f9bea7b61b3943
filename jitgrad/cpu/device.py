"""The CPU, as the engine sees a device."""

from __future__ import annotations

from jitgrad.cpu.heuristics import propose_schedule
from jitgrad.cpu.heuristics.moves import moves_from
from jitgrad.cpu.launch import Table
from jitgrad.cpu.memory import ALIGNMENT, Buffer, download, upload
from jitgrad.cpu.targets import host_target
from jitgrad.cpu.timing import lap_kernel, seconds
from jitgrad.ir.target import Target
from jitgrad.llvm.loader import Compilation, Library
from jitgrad.runtime.device import Device


def _runs(target: Target) -> bool:
    host = host_target()
    return (target.triple, target.cpu) == (host.triple, host.cpu) and target.features <= host.features


DEVICE = Device(
    name="cpu",
    propose_schedule=propose_schedule,
    groups_kernels=True,
    moves=moves_from,
    target=host_target,
    runs=_runs,
    compile=Compilation,
    load=Library,
    loader=lambda steps: Table(steps).load,
    storage=Buffer,
    alignment=ALIGNMENT,
    download=download,
    upload=upload,
    synchronize=lambda: None,  # a call is done when it returns
    seconds=seconds,
    lap_kernel=lap_kernel,
    residency=lambda launch: None,
)
