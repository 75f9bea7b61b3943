"""Takes a user's record of a machine. Checks that code can be made for it, and gives it a name that all tools know."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import fields, replace

from jitgrad.cpu.targets import TARGETS as PROCESSORS
from jitgrad.cpu.targets import host_target
from jitgrad.engine.devices import REGISTERED, target_names
from jitgrad.gpu.targets import INSTRUCTION_SETS
from jitgrad.gpu.targets import TARGETS as CARDS
from jitgrad.ir.target import Target
from jitgrad.llvm.probe import complaint_about

_WORD = re.compile(r"\w[\w.-]*", re.ASCII)
_TRIPLE = re.compile(r"(x86_64|aarch64|arm64)(-[\w.]+){2,3}", re.ASCII)

_SWITCHES = frozenset({"soft-float", "16bit-mode", "32bit-mode", "help"})
"""LLVM takes these as features, and then fails on some kernels or makes code that no process can run."""

_LIMITS = {
    "vector_bytes": (8, 128),
    "vector_registers": (8, 256),
    "l1_bytes": (1 << 12, 1 << 32),
    "l2_bytes": (1 << 12, 1 << 32),
    "cores": (1, 1 << 12),
    "max_arguments": (8, 256),
    "max_scratch_bytes": (1 << 14, 1 << 30),
    "hertz": (1 << 20, 1 << 40),
    "memory_bandwidth": (1 << 20, 1 << 50),
}
"""What the heuristics can work with: a vector holds a float64, and a kernel a few buffers and one register tile."""
_CARD_LIMITS = {
    "vector_bytes": (16, 16),
    "warp_size": (32, 32),
    "max_threads": (1024, 1024),
    "threads_per_core": (1024, 1 << 12),
    "registers_per_core": (1 << 16, 1 << 20),
    "max_scratch_bytes": (48 << 10, 1 << 20),
    "shared_bytes_per_core": (48 << 10, 1 << 20),
}
"""Every card that jitgrad runs on has at least this."""


def register_target(target: Target) -> Target:
    """Make `target.name` a name for `inspect_ir`, `analyze`, passes, lowerings and the option `target`.

    Start from a built-in record: `replace(target_named("avx2"), name="mine", l2_bytes=2 << 20)`.
    """
    if not isinstance(target, Target):
        raise TypeError(f"register_target: expected a Target, not {type(target).__name__}")
    if isinstance(target.features, set | list | tuple):
        target = replace(target, features=frozenset(target.features))
    if isinstance(target.name, str) and REGISTERED.get(target.name) == target:
        return target
    for faults in (_form_faults, _limit_faults, _card_faults if target.device == "cuda" else _processor_faults):
        for reason in faults(target):
            raise ValueError(f"register_target: {reason}")
    REGISTERED[target.name] = target
    return target


def _form_faults(target: Target) -> Iterator[str]:
    model = PROCESSORS["avx2"]
    for field in fields(target):
        value, kind = getattr(target, field.name), type(getattr(model, field.name))
        if type(value) is not kind and (type(value), kind) != (int, float):
            yield f"{field.name} must be of type {kind.__name__}, not {value!r}"
    for word in (target.name, target.cpu, *target.features):
        if not isinstance(word, str) or not _WORD.fullmatch(word):
            yield f"a name is made of letters, digits, '_', '.' and '-', and {word!r} is none"
    if target.name in ("host", *target_names()):
        yield f"the name {target.name!r} is taken by another target"
    if target.device not in ("cpu", "cuda"):
        yield f"device must be 'cpu' or 'cuda', not {target.device!r}"


def _limit_faults(target: Target) -> Iterator[str]:
    for name, (low, high) in (_LIMITS | (_CARD_LIMITS if target.device == "cuda" else {"warp_size": (1, 1)})).items():
        if not low <= (value := getattr(target, name)) <= high:
            yield f"{name} must be {low if low == high else f'from {low} to {high}'} on {target.device}, not {value}"
    if target.vector_bytes.bit_count() != 1:
        yield f"vector_bytes must be a power of two, not {target.vector_bytes}"


def _card_faults(target: Target) -> Iterator[str]:
    model = CARDS["sm_90a"]
    known = {f"sm_{capability}": capability for capability in INSTRUCTION_SETS} | {model.cpu: model.capability}
    if target.cpu not in known:
        yield f"a GPU's cpu must be one of {', '.join(known)}, not {target.cpu!r}"
    if target.capability != known[target.cpu]:
        yield f"the capability of {target.cpu} is {known[target.cpu]}, not {target.capability}"
    if (target.triple, target.features) != (model.triple, model.features):
        yield f"a GPU's triple is {model.triple!r}, and its features are {set(model.features)}"
    if target.max_scratch_bytes > target.shared_bytes_per_core:
        yield "max_scratch_bytes cannot be more than shared_bytes_per_core"


def _processor_faults(target: Target) -> Iterator[str]:
    if not _TRIPLE.fullmatch(target.triple):
        yield f"a CPU's triple is for x86_64 or aarch64, such as {PROCESSORS['avx2'].triple!r}, not {target.triple!r}"
    for feature in target.features & _SWITCHES:
        yield f"{feature!r} is a switch of LLVM's, and no feature of a processor"
    known = (host_target(), *PROCESSORS.values(), *REGISTERED.values())
    new = all((each.triple, each.cpu, each.features) != (target.triple, target.cpu, target.features) for each in known)
    if new and (complaint := complaint_about(target)):
        yield f"LLVM cannot compile for the cpu {target.cpu!r} with these features: {complaint}"
