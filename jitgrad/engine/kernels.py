"""Kernels as machine code. Equal kernels compile once, for as long as any function uses them."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from jitgrad.engine.devices import CPU, device_named
from jitgrad.engine.pipeline import build_tiles
from jitgrad.engine.selection import users_passes
from jitgrad.ir import UOp
from jitgrad.ir.payloads import Index
from jitgrad.ir.target import Target
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import release_freed_memory
from jitgrad.runtime.device import Compilation, Library
from jitgrad.runtime.program import Needs
from jitgrad.runtime.recording import phase
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Kernel
from jitgrad.settings import Options

MODULE_CHARACTERS = 50_000
"""LLVM takes about 20 ms over this much text, and each module costs 2 ms more. Threads share out whole modules."""
_MODULES_AHEAD = 4  # for each helper; this bounds LLVM's memory, and the work that goes on after Ctrl-C


@dataclass
class Statistics:
    """How much this process has compiled, and how many functions it has taken from the disk cache instead."""

    kernels_compiled: int = 0
    functions_compiled: int = 0
    functions_loaded: int = 0


statistics = Statistics()


@dataclass(frozen=True, eq=False)
class Binary:
    """`arguments` are in the kernel's canonical names."""

    symbol: str
    arguments: tuple[UOp, ...]
    tasks: Index
    needs: Needs
    library: Library


_Key = tuple[UOp, Schedule | None, Target]
_Draft = Callable[[Library], Binary]
_binaries: WeakValueDictionary[_Key, Binary] = WeakValueDictionary()


@phase("LLVM")
def compile_kernels(
    kernels: Iterable[Kernel], target: Target, options: Options
) -> dict[Kernel, tuple[Binary, tuple[UOp, ...]]]:
    """Each kernel's code, with its own buffers and sizes in the order that the code takes them."""
    forms = {kernel: kernel.canonical() for kernel in kernels}
    wanted = {(form.body, form.schedule, target): form for form, _ in forms.values()}
    shared = {} if users_passes(options, "tile", target) else _binaries  # a user's tile pass is not in the key
    found = {key: binary for key in wanted if (binary := shared.get(key))}
    missing = {key: form for key, form in wanted.items() if key not in found}
    modules = 0
    for compilation, drafts in _compilations(missing, target, options):
        library = device_named(target.device).load(compilation.object_code())
        for key, draft in drafts.items():
            found[key] = shared[key] = draft(library)
        statistics.kernels_compiled += len(drafts)
        modules += 1
    if modules > 1:  # a small function leaves too little to repay a walk over the heap
        release_freed_memory()
    compiled = {}
    for kernel, (form, buffers) in forms.items():
        binary = found[form.body, form.schedule, target]
        buffers |= {size: UOp.const(size.dtype, value) for size, value in kernel.given}
        compiled[kernel] = binary, tuple(buffers.get(argument, argument) for argument in binary.arguments)
    return compiled


def helpers_for(target: Target) -> int:
    """How many threads generate code beside the caller's."""
    cores = (target if target.device == CPU.name else CPU.target()).cores
    return cores if cores > 1 else 0


def _compilations(
    kernels: Mapping[_Key, Kernel], target: Target, options: Options
) -> Iterator[tuple[Compilation, dict[_Key, _Draft]]]:
    """Lower the kernels while LLVM works on the earlier ones. Each module is given once it is time to collect it."""
    helpers, start = helpers_for(target), device_named(target.device).compile
    started: deque[tuple[Compilation, dict[_Key, _Draft]]] = deque()
    text, drafts = "", dict[_Key, _Draft]()
    for count, (key, kernel) in enumerate(kernels.items(), 1):
        with phase("rewriting", "lowering a kernel"):
            tiles = build_tiles(kernel, target, options)
            code = emit_kernel(tiles, f"{tiles.name}__{count}", target)
        text += code.text
        drafts[key] = partial(Binary, code.symbol, tiles.arguments, tiles.tasks, Needs.of(tiles, code.scratch_bytes))
        if options.debug:
            print(f"jitgrad: compiled {tiles.name}", file=sys.stderr)
        if count == len(kernels):
            yield start(text, target, 0), drafts
        elif len(text) >= MODULE_CHARACTERS:
            started.append((start(text, target, helpers), drafts))
            text, drafts = "", {}
        while started and (started[0][0].is_ready or len(started) > _MODULES_AHEAD * helpers):
            yield started.popleft()
    yield from reversed(started)  # helpers take them from the front
