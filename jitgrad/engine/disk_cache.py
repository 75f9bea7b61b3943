"""The disk cache: bytes kept under a key, for other processes with the same compiler and processor.

An entry is one file, which holds a checksum and then the data. Any failure is a miss, or an entry that is not kept.
"""

from __future__ import annotations

import os
import re
import stat
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from hashlib import sha256

import numpy as np

from jitgrad.engine.atomic import through_draft
from jitgrad.llvm.loader import LLVMLITE_VERSION, host_processor
from jitgrad.settings import Options, current_options

OFF = "off"
LIMIT_BYTES = 256 << 20
"""Hundreds of large models, or tens of thousands of single kernels."""

_BLOCK_BYTES = 4096  # what the smallest file takes on most file systems
_SWEEPS_PER_TURNOVER = 8
_TALLY = "jitgrad.tally"
"""A file that grows by a byte for each block written, so that no write has to list the folder."""
_OUR_FILE = r"[0-9a-f]{64}\.(entry|partial)"
"""The folder is the user's choice, and may hold other things."""

_CHECKSUM_BYTES = sha256().digest_size
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_IMPORTED_AT = time.time()


def read(key: bytes, options: Options | None = None) -> bytes | None:
    """What was written under `key`, if it is still there and whole. `options` default to the current ones."""
    with suppress(OSError), _opened(options, create=False) as folder:
        name = _name_for(key)
        with open(name, "rb", opener=partial(_open_in, folder)) as file:
            content = file.read() if _is_private(file.fileno()) else b""
        checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum == _checksum(name, data):
            with suppress(OSError):
                os.utime(name, dir_fd=folder)  # eviction goes by this time
            return data
    return None


def write(key: bytes, data: bytes, options: Options | None = None) -> None:
    """Keep `data` under `key`. A reader sees all of it, or else what was there before."""
    if len(data) > LIMIT_BYTES // _SWEEPS_PER_TURNOVER:
        return
    with suppress(OSError), _opened(options, create=True) as folder:
        name, draft = _name_for(key), f"{os.urandom(32).hex()}.partial"
        _make_room(folder, _blocks(_CHECKSUM_BYTES + len(data)))
        with through_draft(name, draft, 0o600, folder) as file:  # no fsync: what a crash cuts short fails its checksum
            file.write(_checksum(name, data) + data)


def folder_of(options: Options) -> str | None:
    """Where the cache lies, or None if it is off or the user has no home."""
    if options.cache_dir:
        return None if options.cache_dir == OFF else os.path.expanduser(options.cache_dir)
    usual = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    caches = next(filter(os.path.isabs, (os.environ.get("XDG_CACHE_HOME", ""), usual)), None)
    return caches and os.path.join(caches, "jitgrad")


def own_files(folder: str) -> list[os.DirEntry[str]]:
    """The cache's own files in a folder. Any of them can be deleted at any time."""
    with suppress(FileNotFoundError), os.scandir(folder) as files:
        ours = (file for file in files if file.name == _TALLY or re.fullmatch(_OUR_FILE, file.name))
        return [file for file in ours if file.is_file(follow_symlinks=False)]
    return []


@contextmanager
def _opened(options: Options | None, create: bool) -> Iterator[int]:
    """The folder as a descriptor, so that the one that is used is the one that was checked."""
    if (path := folder_of(options or current_options())) is None:
        raise OSError("the cache is off")
    if create:
        os.makedirs(path, 0o700, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(folder):  # entries hold machine code
            _warn_once(f"jitgrad is not using its cache folder {path}, because other users can write to it")
            raise PermissionError(path)
        yield folder
    finally:
        os.close(folder)


def _open_in(folder: int, name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _name_for(key: bytes) -> str:
    if (compiler := _compiler_digest()) is None:
        raise OSError("the compiler's source is not known")
    return f"{sha256(compiler + key).hexdigest()}.entry"


def _checksum(name: str, data: bytes) -> bytes:
    return sha256(name.encode() + data).digest()


@cache
def _compiler_digest() -> bytes | None:
    """All that decides the machine code besides a key. None if the source is missing, or is not what was imported."""
    processor = host_processor()
    versions = (LLVMLITE_VERSION, np.__version__, sys.version)
    digest = sha256(repr((versions, processor.triple, processor.cpu, sorted(processor.features))).encode())
    paths = sorted(f"{at}/{name}" for at, _, names in os.walk(_PACKAGE) for name in names if name.endswith(".py"))
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            source = file.read()
            if _IMPORTED_AT < os.fstat(file.fileno()).st_mtime <= time.time():
                return None
        digest.update(repr((path.removeprefix(_PACKAGE), len(source))).encode() + source)
    return digest.digest() if paths else None


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def _make_room(folder: int, blocks: int) -> None:
    """Count a write. Whenever the room that the last sweep left is used up, drop the entries unused for longest."""
    limit = _blocks(LIMIT_BYTES)
    room = limit // _SWEEPS_PER_TURNOVER
    with open(_TALLY, "ab", buffering=0, opener=partial(_open_in, folder)) as tally:
        if tally.tell() + blocks > room:
            tally.truncate(0)
            _sweep(folder, limit - room)
        tally.write(bytes(blocks))


def _sweep(folder: int, blocks: int) -> None:
    files = []
    for name in filter(re.compile(_OUR_FILE).fullmatch, os.listdir(folder)):
        with suppress(OSError):  # another process may be sweeping too
            status = os.stat(name, dir_fd=folder)
            files.append((status.st_mtime_ns, _blocks(status.st_size), name))
    for _, size, name in sorted(files, reverse=True):
        blocks -= size
        if blocks < 0:
            with suppress(OSError):
                os.unlink(name, dir_fd=folder)
