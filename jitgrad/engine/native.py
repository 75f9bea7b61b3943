"""The native routine, the pool and the runner of groups: from the disk cache, or compiled beside the first function."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jitgrad.cpu.native import groups, routine, sharing
from jitgrad.cpu.native.loading import are_loaded, compile_procedures, load_procedures
from jitgrad.engine import disk_cache
from jitgrad.runtime.recording import phase
from jitgrad.settings import Options

_PARTS = {b"routine": routine.PROCEDURES, b"pool": sharing.PROCEDURES, b"groups": groups.PROCEDURES}


@contextmanager
def loading_runtime(options: Options, helpers: int) -> Iterator[None]:
    """All the parts are loaded when the block ends. Meanwhile all `helpers` but one compile them: the caller has the
    longer job, and keeps a core to itself."""
    compilations = {}
    for key, procedures in _PARTS.items():
        if not are_loaded(procedures):
            if object_code := disk_cache.read(key, options):
                load_procedures(procedures, object_code)
            else:
                with phase("LLVM"):
                    compilations[key] = compile_procedures(procedures, max(helpers - 1, 0))
    yield
    for key, compilation in reversed(compilations.items()):  # helpers take them from the front
        with phase("LLVM"):
            load_procedures(_PARTS[key], object_code := compilation.object_code())
        disk_cache.write(key, object_code, options)
