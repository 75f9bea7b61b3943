"""Takes an ONNX file. Gives its protocol buffer, in which the large weights have become external data.

They go to a temporary file that has no name, and are mapped from there. So they take memory only while they are in use,
are aligned, and do not change when the model's file does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, StringStringEntryProto, TensorProto

from jitgrad.cpu.memory import ALIGNMENT, LEAST_MAPPED_BYTES, map_file
from jitgrad.onnx.tensors import TensorReader

LEAST_MOVED_BYTES = 64 << 10
"""Linux maps this much around each page that is read, so a smaller weight would keep its neighbours in memory."""

_LOCATION = "\0"  # which no file is called
_WEIGHTS = [
    message.DESCRIPTOR.fields_by_name[name].number
    for message, name in ((ModelProto, "graph"), (GraphProto, "initializer"), (TensorProto, "raw_data"))
]
_NUMBER, _BYTES = 0, 2  # the wire types of all fields on that path
_LONGEST_NUMBER = 10


def read_model(path: Path) -> tuple[ModelProto, TensorReader]:
    data, reader = path.read_bytes(), TensorReader(path.absolute())
    if len(data) >= LEAST_MAPPED_BYTES:
        with TemporaryFile() as file:
            data = b"".join(_moving(memoryview(data), _WEIGHTS, file))
            if file.tell():
                file.flush()
                reader.mappings[_LOCATION] = map_file(file)
    return ModelProto.FromString(data), reader


def _moving(message: memoryview, path: Sequence[int], file: IO[bytes]) -> Iterator[bytes | memoryview]:
    """The parts of a message, with the large values at a path of field numbers written to the file instead."""
    kept = place = 0
    while place < len(message):
        tag, after_tag = _number_at(message, place)
        if tag < 8 or tag & 7 not in (_NUMBER, _BYTES):
            break
        length, start = _number_at(message, after_tag)
        end = start + length * (tag & 7 == _BYTES)
        if tag >> 3 == path[0] and start + LEAST_MOVED_BYTES <= end <= len(message):
            yield message[kept:place]
            if path[1:]:
                inner = b"".join(_moving(message[start:end], path[1:], file))
                yield from (message[place:after_tag], _encoded(len(inner)), inner)
            else:
                yield _moved(message[start:end], file)
            kept = end
        place = end
    yield message[kept:]


def _moved(data: memoryview, file: IO[bytes]) -> bytes:
    """The fields by which a tensor finds its data."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    where = {"location": _LOCATION, "offset": file.tell(), "length": file.write(data)}
    entries = [StringStringEntryProto(key=key, value=str(value)) for key, value in where.items()]
    return bytes(TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries).SerializeToString())


def _number_at(message: memoryview, start: int) -> tuple[int, int]:
    """A number in groups of seven bits, the lowest first, and where it ends. A byte's top bit says that more follow."""
    number = 0
    for count, byte in enumerate(message[start : start + _LONGEST_NUMBER]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise DecodeError


def _encoded(number: int) -> bytes:
    *groups, last = (number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7))
    return bytes([*(group | 0x80 for group in groups), last])
