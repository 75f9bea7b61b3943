"""What the operating system says about this machine: its cache sizes, and how many cores this process may use."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_SIZE_UNITS = {"K": 1 << 10, "M": 1 << 20}
_DARWIN_CACHES = {1: b"hw.l1dcachesize", 2: b"hw.l2cachesize"}


def allowed_cores() -> set[int]:
    """The numbers of those that CPU affinity allows."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(root: Path = _ROOT, cores: int = 0) -> int:
    """So many cores, or by default those that CPU affinity allows; or fewer under a container's quota."""
    allowed = cores or len(allowed_cores())
    # Rounded down: threads that overspend a quota are all stopped for the rest of its period.
    return max(1, math.floor(min([allowed, *map(_quota, _control_groups(root))])))


def cache_bytes(level: int, root: Path = _ROOT) -> int | None:
    """The size of a core's data cache at `level`, if the system tells."""
    if platform.system() == "Darwin":
        size, length = ctypes.c_int64(), ctypes.c_size_t(8)
        ctypes.CDLL(None).sysctlbyname(_DARWIN_CACHES[level], ctypes.byref(size), ctypes.byref(length), None, None)
        return size.value or None
    for cache in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction":
            text = _read(cache / "size")
            if text[-1:] in _SIZE_UNITS:
                return int(text[:-1]) * _SIZE_UNITS[text[-1]] or None
    return None


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU control group, of version 1 or 2, and of each group above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container may see its own group at the mount point, under the host's path: the climb ends there.
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _quota(group: Path) -> float:
    """How many cores' worth of time a control group may spend."""
    words = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    return int(words[0]) / int(words[1]) if all(word.isdigit() for word in words) else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
