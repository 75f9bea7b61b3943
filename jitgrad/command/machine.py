"""The subcommands that need no model: they print what jitgrad finds on this machine, and tend its disk cache."""

from __future__ import annotations

import os
import platform
from argparse import Namespace
from contextlib import suppress
from importlib import metadata

from jitgrad.engine import disk_cache
from jitgrad.engine.compiled import target_for
from jitgrad.engine.devices import target_named, target_names
from jitgrad.errors import DeviceError
from jitgrad.explore.tables import printable, scaled
from jitgrad.settings import current_options

_PACKAGES = ("jitgrad", "numpy", "llvmlite", "onnx", "pycuda", "mpi4py")


def info(given: Namespace) -> None:
    facts = {name: _version(name) for name in _PACKAGES}
    facts |= {"python": f"{platform.python_version()} on {platform.system()}", "cpu": _cpu(), "cuda": _card()}
    for name, fact in (facts | {"targets": ", ".join(target_names()), "cache": _usage()}).items():
        print(f"{name:<10}{fact}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpu() -> str:
    target = target_for(current_options())
    caches = f"{target.l1_bytes >> 10} KiB of L1 and {target.l2_bytes >> 10} KiB of L2 for each"
    return f"{target.cpu}, {8 * target.vector_bytes}-bit vectors, cores to use: {target.cores}, {caches}"


def _card() -> str:
    try:
        target = target_named("cuda")
    except DeviceError as error:
        return f"none ({error})"
    return f"{target.name}, {target.cores} multiprocessors, {scaled(target.memory_bandwidth, 'B/s')}"


def _usage() -> str:
    if (folder := disk_cache.folder_of(current_options())) is None:
        return "off"
    sizes = []
    for file in disk_cache.own_files(folder):
        with suppress(FileNotFoundError):  # another process may be sweeping
            sizes += [file.stat().st_size] * file.name.endswith(".entry")
    return f"{len(sizes)} entries, {scaled(sum(sizes), 'B')}, in {printable(folder)}"


def cache(given: Namespace) -> None:
    usage, folder = _usage(), disk_cache.folder_of(current_options())
    if folder is None:
        print("the cache is off")
    elif given.action == "size":
        print(usage)
    else:
        for file in disk_cache.own_files(folder):
            with suppress(FileNotFoundError):
                os.unlink(file)
        print(f"deleted {usage}")
