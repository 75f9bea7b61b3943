"""The devices and the targets by name. The GPU's code is imported only when something asks for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

from jitgrad.cpu import device as cpu
from jitgrad.cpu import targets
from jitgrad.errors import DeviceError
from jitgrad.ir.target import Target
from jitgrad.runtime.device import Device

CPU = cpu.DEVICE
DEVICES = {CPU.name: CPU}
REGISTERED: dict[str, Target] = {}
"""Users' targets. A name never changes its meaning, since caches are keyed on it."""


def device_named(name: str) -> Device:
    """Nothing here needs the hardware."""
    if name == "cuda" and name not in DEVICES:
        DEVICES[name] = import_module("jitgrad.gpu.device").DEVICE
    return DEVICES[name]


def target_named(name: str) -> Target:
    """A device's name stands for the hardware that is here."""
    if name == "cuda":
        return device_named(name).target()
    if name in ("cpu", "host"):
        return CPU.target()
    require_target_names([name])
    return _records()[name]


def _records() -> dict[str, Target]:
    cards: dict[str, Target] = import_module("jitgrad.gpu.targets").TARGETS
    return targets.TARGETS | cards | REGISTERED


def target_names() -> list[str]:
    """Those of the devices, of the built-in targets and of the registered ones."""
    return ["cpu", "cuda", *_records()]


def require_target_names(names: Iterable[str], prefix: str = "") -> None:
    for name in names:
        if name not in target_names():
            raise ValueError(f"{prefix}unknown target {name!r}; the targets are {', '.join(target_names())}")


def running_target(device: str, name: str) -> Target:
    """What to compile for on a device: the target of that name if it is one of this device's, or else the hardware."""
    here = device_named(device).target()
    if not name or name == "cuda" or (wanted := target_named(name)).device != device:
        return here
    if here.is_gpu:
        fits = wanted.cpu == here.cpu or (wanted.capability <= here.capability and not wanted.cpu.endswith("a"))
        lacking = [f"the instructions of {wanted.cpu}"] * (not fits)
        limits = ("max_scratch_bytes", "shared_bytes_per_core", "max_threads", "registers_per_core")
        lacking += [f"its {limit}" for limit in limits if getattr(wanted, limit) > getattr(here, limit)]
    else:
        architecture = wanted.triple.partition("-")[0]
        foreign = here.triple.replace("arm64", "aarch64").partition("-")[0] != architecture
        lacking = [f"the instructions of {architecture}"] if foreign else sorted(wanted.features - here.features)
        # A processor's name implies features that the record need not list.
        wanted = replace(wanted, triple=here.triple, cpu=here.cpu, cores=min(wanted.cores, here.cores))
    if lacking:
        raise DeviceError(f"code for target {name!r} cannot run on this machine, which lacks {', '.join(lacking)}")
    return wanted
