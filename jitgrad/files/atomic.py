"""Takes a path. Gives a file to write, which takes the path's place only when it is whole and on the disk."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, it follows a link, keeps the permissions, and spares a read-only file."""
    target = Path(os.path.realpath(path))
    if exists := target.exists():
        if not target.is_file():
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file", os.fspath(path))
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(path))
    draft = target.with_name(f".jitgrad-{os.urandom(8).hex()}.partial")
    try:
        with draft.open("xb") as file:
            if exists:
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
