"""Damaged, inconsistent and foreign files are refused with the cause."""

import json
import pickle

import numpy as np
import pytest

import jitgrad as jg


def entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


def file_of(header, size=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"\x02" * size


def outlined(outline):
    return file_of({"__metadata__": {"jitgrad.outline": outline}, "x": entry(0, 1)}, 1)


FAULTS = {
    "it is empty": b"",
    "not a safetensors file$": b"<!DOCTYPE html><html>",
    "a zip archive": b"PK\x03\x04" + bytes(40),
    "a PyTorch pickle": pickle.dumps(0x1950A86A20F9469CFC6C, 2),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "the format allows 100,000,000": (2**40).to_bytes(8, "little") + b"{}",
    "header is not valid JSON": file_of(b'{"x": \xff}'),
    "header is nested too deeply": file_of(b'{"x":' + b"[" * 200_000),
    "'x' is listed more than once": file_of(b'{"x": 1, "x": 1}'),
    "metadata is not a table of strings": file_of({"__metadata__": {"step": 1}}),
    "'x' needs a dtype, a shape and two data_offsets": file_of({"x": entry(-1, 1)}, 1),
    "'x' has dtype F8_E4M3": file_of({"x": entry(0, 1, "F8_E4M3")}, 1),
    "shape of tensor 'x' is not a list": file_of({"x": entry(0, 1, shape=[-1, -1])}, 1),
    "up to 64 sizes": file_of({"x": entry(0, 1, shape=[2**62] * 100_000)}, 1),
    r"F32 of shape \[3\], needs 12 bytes, not 8": file_of({"x": entry(0, 8, "F32", [3])}, 8),
    "'y' overlaps": file_of({"x": entry(0, 4), "y": entry(3, 5)}, 5),
    "'y' follows bytes that no tensor has": file_of({"x": entry(0, 4), "y": entry(5, 6)}, 6),
    "3 bytes after its last tensor": file_of({"x": entry(0, 4)}, 7),
    "bytes other than 0 and 1": file_of({"x": entry(0, 2, "BOOL")}, 2),
    "a newer jitgrad wrote it": outlined("[2, 0]"),
    "outline is damaged": outlined('[1, {"dict": [[[], 1]]}]'),
    "names a tensor 'y' that it lacks": outlined('[1, {"dict": [["y", {"tensor": "y"}]]}]'),
    "no place for tensor 'x'": outlined('[1, {"dict": []}]'),
    "outline is nested more than 64": outlined('[1, {"dict": [["y", ' + "[" * 99 + "]" * 99 + "]]}]"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_cause_is_named(tmp_path, message):
    (path := tmp_path / "model.safetensors").write_bytes(FAULTS[message])
    with pytest.raises(ValueError, match=rf"cannot load '.*model\.safetensors': .*{message}"):
        jg.load(path)


@pytest.fixture
def whole(tmp_path):
    jg.save(path := tmp_path / "whole", {"a": {"x": np.ones((2, 3), np.float32)}, "y": np.ones(3, bool)})
    return path.read_bytes()


def test_every_truncation_is_called_one(tmp_path, whole):
    for length in range(1, len(whole)):
        (path := tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="it is truncated"):
            jg.load(path)


@pytest.mark.cpu_only
def test_a_changed_byte_gives_a_state_or_an_error_that_names_the_file(tmp_path, whole):
    rng = np.random.default_rng(0)
    for number in range(600):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.choice(list(b'0159-.e[]{}",: \x00\xff'))
        (path := tmp_path / str(number)).write_bytes(damaged)
        try:
            assert isinstance(jg.load(path), dict)
        except ValueError as error:
            assert str(path) in str(error)
