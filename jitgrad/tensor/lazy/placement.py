"""Where values lie: the device of an operation's result, of a program, and of a tensor that is moved."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from jitgrad.engine.devices import device_named
from jitgrad.errors import DeviceError
from jitgrad.runtime.storage import Storage
from jitgrad.settings import current_options, device_name
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.terms import Kind, Term, kind_of

CPU, GPU = "cpu", "cuda"


def usable(device: object) -> str:
    """The plain name of a device that a user has asked for. Raises if it is not there."""
    if (name := device_name(device)) != CPU:
        device_named(name).target()
    return name


def default_device() -> str:
    device = current_options().device
    return device if device == CPU else usable(device)


def free_device() -> str | None:
    """The device of a result computed from host data alone. In a trace that is None, so it can meet any tensor."""
    device = default_device()
    return None if device == CPU and current_mode().scope is not None else device


def common_device(operation: str, kinds: Collection[Kind]) -> str | None:
    """The device of an operation's results. A CPU tensor without axes counts as a number, which goes anywhere."""
    devices = {kind.device for kind in kinds}
    if GPU not in devices:
        return CPU if CPU in devices else None
    for kind in kinds:
        if kind.device == CPU and kind.shape:
            raise DeviceError(
                f"{operation}: one tensor is on cuda, but another, of shape {kind.shape}, is on cpu. "
                "Move one of them with .to(device)"
            )
    return GPU


def running_device(kinds: Iterable[Kind]) -> str:
    """A program with any value on the GPU runs there as a whole, and its other inputs and results are copied."""
    return GPU if any(kind.device == GPU for kind in kinds) else CPU


def is_away(kind: Kind, device: str) -> bool:
    """Whether a value lies on another device than `device`, where a program runs, and so must be copied."""
    return (kind.device or CPU) != device


def kind_on(kind: Kind, device: str | None) -> Kind:
    return kind_of(kind.dtype, kind.shape, device, kind.role)


def settle(term: Term, device: str | None) -> Term:
    """Give a device to a pending term that nothing refers to yet."""
    if term.kind.device != device:
        term.kind = kind_on(term.kind, device)
    return term


def copy_to(buffer: Storage, device: str) -> Storage:
    return device_named(device).storage.from_numpy(buffer.view(), buffer.dtype)
