"""Kernels as machine code. Equal kernels compile once, for as long as any function uses them."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from jitgrad.engine.pipeline import build_tiles
from jitgrad.ir import UOp
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import Library, compile_object
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.settings import Options


@dataclass
class Statistics:
    """How much this process has compiled."""

    kernels_compiled: int = 0
    functions_compiled: int = 0


statistics = Statistics()


@dataclass(frozen=True, eq=False)
class Binary:
    """`arguments` are in the kernel's canonical names."""

    library: Library
    address: int
    arguments: tuple[UOp, ...]
    tasks: Index
    scratch_bytes: int


_Key = tuple[UOp, Schedule | None, Target]
_binaries: WeakValueDictionary[_Key, Binary] = WeakValueDictionary()


def compile_kernels(
    kernels: Iterable[Kernel], target: Target, options: Options
) -> dict[Kernel, tuple[Binary, tuple[UOp, ...]]]:
    """Each kernel's code, with its own buffers and sizes in the order that the code takes them."""
    forms = {kernel: kernel.canonical() for kernel in kernels}
    wanted = {(form.body, form.schedule, target): form for form, _ in forms.values()}
    found = {key: binary for key in wanted if (binary := _binaries.get(key))}
    if missing := {key: build_tiles(form, target, options) for key, form in wanted.items() if key not in found}:
        emitted = [emit_kernel(tiles, f"{tiles.name}.{n}", target) for n, tiles in enumerate(missing.values())]
        library = Library(compile_object("\n".join(each.text for each in emitted), target))
        for (key, tiles), code in zip(missing.items(), emitted, strict=True):
            address = library.address(code.symbol)
            found[key] = _binaries[key] = Binary(library, address, tiles.arguments, tiles.tasks, code.scratch_bytes)
            if options.debug:
                print(f"jitgrad: compiled {tiles.name}", file=sys.stderr)
        statistics.kernels_compiled += len(missing)
    compiled = {}
    for kernel, (form, buffers) in forms.items():
        binary = found[form.body, form.schedule, target]
        compiled[kernel] = binary, tuple(buffers.get(argument, argument) for argument in binary.arguments)
    return compiled
