"""Takes a blueprint's host call. Gives the Python function that the device's routine calls for it.

MPI works on the CPU's buffers in place. A GPU's are copied to the host and back.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import numpy as np

from jitgrad.engine.blueprint import HostCall
from jitgrad.engine.devices import CPU
from jitgrad.engine.world import Tensors, World, world
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import evaluate, node_of
from jitgrad.ir.uop import toposort
from jitgrad.runtime.device import Device


def host_function(step: HostCall, device: Device) -> tuple[Callable[..., None], list[UOp]]:
    """The function, and the sizes whose values it takes after the addresses of the source and of the result."""
    extents = [each.arg.size for each in step.operands]
    extents += (extent for bucket in step.transfer.tensors for _, shape in bucket for extent in shape)
    sizes = [node for node in toposort(map(node_of, extents)) if node.op is Ops.SIZE]
    names = [node.arg.name for node in sizes]
    at = lru_cache(lambda values: _transfer(step, dict(zip(names, values, strict=True)), device))
    return lambda source, result, *values: at(values)(source, result), sizes


def _transfer(step: HostCall, sizes: Mapping[str, int], device: Device) -> Callable[[int, int], None]:
    ranks, transfer = world(), step.transfer
    assert ranks is not None
    source_bytes, result_bytes = (evaluate(each.arg.size, sizes) * each.dtype.itemsize for each in step.operands)
    if transfer.kind == "agree":
        tensors = tuple(
            tuple((dtype, tuple(evaluate(extent, sizes) for extent in shape)) for dtype, shape in bucket)
            for bucket in transfer.tensors
        )
        return partial(_agree, ranks, transfer.label, tensors, device)

    def start(source: int, result: int) -> None:
        if device is CPU:
            sent, received = map(ranks.mpi.buffer.fromaddress, (source, result), (source_bytes, result_bytes))
        else:
            sent, received = np.empty(source_bytes, np.uint8), np.empty(result_bytes, np.uint8)
            device.download(sent, source)
        ranks.start(transfer.kind, transfer.root, sent, received, result)

    def finish(source: int, result: int) -> None:
        received = ranks.finish(result)
        if device is not CPU:
            device.upload(result, received.data)

    return finish if step.finishes else start


def _agree(ranks: World, label: str, tensors: Tensors, device: Device, source: int, result: int) -> None:
    """`source` holds the number of this collective, and `result` gets that of the next."""
    device.download(turn := np.empty(1, np.int64), source)
    ranks.agree(turn.item(), label, tensors)
    device.upload(result, (turn + 1).data)
