"""The devices and the targets by name. The GPU's code is imported only when something asks for it."""

from __future__ import annotations

from importlib import import_module

from jitgrad.cpu import device as cpu
from jitgrad.cpu import targets
from jitgrad.ir.target import Target
from jitgrad.runtime.device import Device

CPU = cpu.DEVICE
DEVICES = {CPU.name: CPU}


def device_named(name: str) -> Device:
    """Nothing here needs the hardware."""
    if name == "cuda" and name not in DEVICES:
        DEVICES[name] = import_module("jitgrad.gpu.device").DEVICE
    return DEVICES[name]


def target_named(name: str) -> Target:
    """A device's name stands for the hardware that is here."""
    if name == "cuda":
        return device_named(name).target()
    cards: dict[str, Target] = import_module("jitgrad.gpu.targets").TARGETS
    try:
        return cards.get(name) or targets.target_named(name)
    except ValueError as error:
        raise ValueError(f"{error}, and the GPU's are cuda, {', '.join(cards)}") from None
