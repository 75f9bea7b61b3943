"""Takes a blueprint's host call with its sizes. Gives the Python function that the device's routine calls for it.

MPI works on the CPU's buffers in place. A GPU's are copied to the host and back.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jitgrad.engine.blueprint import HostCall
from jitgrad.engine.world import Tensors, World, world
from jitgrad.gpu.memory import download, upload
from jitgrad.ir.affine import evaluate


def host_function(step: HostCall, sizes: Mapping[str, int], on_gpu: bool) -> Callable[[int, int], None]:
    """It takes the addresses of the source and of the result."""
    ranks, transfer = world(), step.transfer
    assert ranks is not None
    source_bytes, result_bytes = (evaluate(each.arg.size, sizes) * each.dtype.itemsize for each in step.operands)
    if transfer.kind == "agree":
        tensors = tuple(
            tuple((dtype, tuple(evaluate(extent, sizes) for extent in shape)) for dtype, shape in bucket)
            for bucket in transfer.tensors
        )
        return partial(_agree, ranks, transfer.label, tensors, on_gpu)

    def start(source: int, result: int) -> None:
        if on_gpu:
            sent, received = _downloaded(source, source_bytes), np.empty(result_bytes, np.uint8)
        else:
            sent, received = map(ranks.mpi.buffer.fromaddress, (source, result), (source_bytes, result_bytes))
        ranks.start(transfer.kind, transfer.root, sent, received, result)

    def finish(source: int, result: int) -> None:
        received = ranks.finish(result)
        if on_gpu:
            upload(result, received.data)

    return finish if step.finishes else start


def _downloaded(address: int, size: int) -> Any:
    download(array := np.empty(size, np.uint8), address)
    return array


def _agree(ranks: World, label: str, tensors: Tensors, on_gpu: bool, source: int, result: int) -> None:
    """Takes the turn, and gives the next."""
    turn = _downloaded(source, 8).view(np.int64).item() if on_gpu else ctypes.c_int64.from_address(source).value
    ranks.agree(turn, label, tensors)
    if on_gpu:
        upload(result, np.array([turn + 1], np.int64).data)
    else:
        ctypes.c_int64.from_address(result).value = turn + 1
