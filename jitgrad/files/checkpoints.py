"""`save` and `load`: between dicts of tensors and safetensors files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from jitgrad.cpu.memory import LEAST_MAPPED_BYTES, Mapped, map_file
from jitgrad.engine.atomic import replacing
from jitgrad.files.header import Entry, Header, read_header
from jitgrad.files.nesting import OUTLINE, flatten, nest
from jitgrad.ir import dtypes
from jitgrad.tensor import Tensor
from jitgrad.tensor.lazy.handle import wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.placement import default_device, usable
from jitgrad.tensor.lazy.terms import stored
from jitgrad.tensor.running.conversion import term_of
from jitgrad.tensor.running.eager import buffers_of


def save(path: str | os.PathLike[str], tensors: Mapping[Any, Any], metadata: Mapping[str, str] | None = None) -> None:
    """Write a dict of tensors or arrays to a safetensors file. If this fails, a file that was there is untouched.

    The dict may also hold numbers, strings, None, and further dicts, lists and tuples, as an optimizer's state does.
    `metadata` is a dict of strings, for `load_metadata` and for other programs.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: the path comes first, and then the tensors; got a {type(path).__name__} as the path")
    metadata = dict(metadata or {})
    if OUTLINE in metadata or not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError(f"save: metadata must be a dict of strings, without the key {OUTLINE!r}")
    named, outline = flatten(tensors)
    terms = {name: term_of(value) for name, value in named.items()}
    header = Header.of({name: (term.kind.dtype, term.shape) for name, term in terms.items()}, metadata | outline)
    with replacing(path) as file:
        file.write(header.to_bytes())
        for name, _ in header.in_order():
            file.write(buffers_of(terms.pop(name))[0].view().reshape(-1).data)


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[Any, Any]:
    """What `save` was given, or the tensors of any safetensors file by name.

    On the CPU the tensors are views of the file, which is never written. From 4 MiB up it is mapped, and read as
    they are used.
    """
    device = default_device() if device is None else usable(device)
    with _opened(path) as (file, header):
        data = _rest_of(file)
        tensors = {name: _tensor(name, entry, data).to(device) for name, entry in header.entries.items()}
        return nest(tensors, header.metadata)


def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """The strings that a safetensors file holds beside its tensors."""
    with _opened(path) as (_, header):
        return {key: value for key, value in header.metadata.items() if key != OUTLINE}


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, Header]]:
    with open(os.fspath(path), "rb") as file:
        try:
            yield file, read_header(file, os.fstat(file.fileno()).st_size)
        except ValueError as error:
            raise ValueError(f"cannot load {os.fspath(path)!r}: {error}") from None


def _rest_of(file: BinaryIO) -> memoryview:
    if os.fstat(file.fileno()).st_size < LEAST_MAPPED_BYTES:
        return memoryview(file.read())
    return map_file(file)[file.tell() :]


def _tensor(name: str, entry: Entry, data: memoryview) -> Tensor:
    array = np.frombuffer(data[entry.start : entry.end], entry.dtype.storage).reshape(entry.shape)
    if entry.dtype is dtypes.bool and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError(f"tensor {name!r} is boolean, but has bytes other than 0 and 1")
    return wrap(stored(Mapped(entry.dtype, array)), current_mode().scope)
