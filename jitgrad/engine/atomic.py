"""Takes a path. Gives a file to write, which takes the path's place only when it is whole."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO


@contextmanager
def through_draft(name: str, draft: str, mode: int, folder: int | None = None) -> Iterator[BinaryIO]:
    """A new file `draft`, which is renamed to `name` if the block ends well, and is deleted otherwise."""
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode, dir_fd=folder)) as file:
            yield file
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """For a user's file, which is on the disk before it is renamed.

    Like `open(path, "wb")`, it follows a link, keeps the permissions, and spares a read-only file.
    """
    target, mode = Path(os.path.realpath(path)), 0o666
    if exists := target.exists():
        if not target.is_file():
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file", os.fspath(path))
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(path))
        mode = stat.S_IMODE(target.stat().st_mode)
    draft = target.with_name(f".jitgrad-{os.urandom(8).hex()}.partial")
    try:
        with through_draft(str(target), str(draft), mode) as file:
            if exists:
                os.fchmod(file.fileno(), mode)  # the umask may have taken some away
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
