"""The header of a safetensors file: its length in eight bytes, and then JSON that says where each tensor lies."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from jitgrad.ir import DType, dtypes
from jitgrad.tensor.running.conversion import MAX_AXES

METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

_LENGTH_BYTES = 8
_DATA_ALIGNMENT = 64  # a cache line

_CODES = {dtype: f"{dtype.kind[0].upper()}{dtype.bits}" for dtype in dtypes.ALL}
_CODES |= {dtypes.bool: "BOOL", dtypes.bfloat16: "BF16"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}

_FROM_PYTORCH = "load_state_dict takes the tensors that torch.load gives"
_OTHER_FILES = {
    b"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint or an .npz file. {_FROM_PYTORCH}",
    b"\x80\x02\x8a\x0a": f"a PyTorch pickle. {_FROM_PYTORCH}",
    b"\x93NUMPY": "an .npy file, which np.load reads",
    b"GGUF": "a GGUF file",
    b"version ": "a Git LFS pointer, whose file `git lfs pull` fetches",
}


@dataclass(frozen=True)
class Entry:
    """A tensor's bytes are those from `start` up to `end`, counted from the end of the header."""

    dtype: DType
    shape: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True)
class Header:
    entries: dict[str, Entry]
    metadata: dict[str, str]

    @staticmethod
    def of(kinds: Mapping[str, tuple[DType, tuple[int, ...]]], metadata: dict[str, str]) -> Header:
        """Wider elements go first, which aligns every tensor, although the format allows no gaps."""
        entries, end = {}, 0
        for name, (dtype, shape) in sorted(kinds.items(), key=lambda item: -item[1][0].itemsize):
            entries[name] = Entry(dtype, shape, end, end := end + math.prod(shape) * dtype.itemsize)
        return Header({name: entries[name] for name in kinds}, metadata)

    def in_order(self) -> list[tuple[str, Entry]]:
        """The entries as their bytes follow one another."""
        return sorted(self.entries.items(), key=lambda item: (item[1].start, item[1].end))

    def to_bytes(self) -> bytes:
        fields: dict[str, Any] = {METADATA: self.metadata} if self.metadata else {}
        for name, entry in self.entries.items():
            offsets = entry.start, entry.end
            fields[name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT)
        if len(text) > MAX_HEADER_BYTES:
            raise ValueError(f"the names and plain values take {len(text):,} bytes, of {MAX_HEADER_BYTES:,} allowed")
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def read_header(file: BinaryIO, size: int) -> Header:
    """Leaves the file, which has `size` bytes, at its first tensor. A ValueError says what is wrong with it."""
    first = file.read(_LENGTH_BYTES)
    length = int.from_bytes(first, "little")
    if len(first) < _LENGTH_BYTES:
        raise ValueError(f"it is truncated: it has only {size} bytes" if size else "it is empty")
    if file.read(1) != b"{" and size > _LENGTH_BYTES:
        kind = next((f" but {what}" for magic, what in _OTHER_FILES.items() if first.startswith(magic)), "")
        raise ValueError(f"it is not a safetensors file{kind}")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes, and the format allows {MAX_HEADER_BYTES:,}")
    if _LENGTH_BYTES + length > size:
        raise ValueError(f"it is truncated: its header claims {length:,} bytes, but the file has {size:,}")
    file.seek(_LENGTH_BYTES)
    fields = parse_json(file.read(length), "its header")
    metadata = fields.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not a table of strings")
    header = Header({name: _entry(name, value) for name, value in fields.items()}, metadata)
    _check_offsets(header, size - _LENGTH_BYTES - length)
    return header


def parse_json(text: bytes | str, what: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is listed more than once")
    return table


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)


def _entry(name: str, fields: Any) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": shape, "data_offsets": [start, end]} if _are_counts([start, end]):
            if code not in _DTYPES:
                raise ValueError(f"tensor {name!r} has dtype {code}; jitgrad has {', '.join(_DTYPES)}")
            if not _are_counts(shape) or len(shape) > MAX_AXES:
                raise ValueError(f"the shape of tensor {name!r} is not a list of up to {MAX_AXES} sizes")
            if end - start != (needed := math.prod(shape) * _DTYPES[code].itemsize):
                raise ValueError(f"tensor {name!r}, {code} of shape {shape}, needs {needed} bytes, not {end - start}")
            return Entry(_DTYPES[code], tuple(shape), start, end)
    raise ValueError(f"tensor {name!r} needs a dtype, a shape and two data_offsets")


def _check_offsets(header: Header, available: int) -> None:
    end = 0
    for name, entry in header.in_order():
        if entry.start != end:
            fault = "overlaps the one before it" if entry.start < end else "follows bytes that no tensor has"
            raise ValueError(f"tensor {name!r} {fault}")
        end = entry.end
    if end > available:
        raise ValueError(f"it is truncated: its tensors need {end:,} bytes, but only {available:,} are there")
    if end < available:
        raise ValueError(f"it has {available - end:,} bytes after its last tensor")
