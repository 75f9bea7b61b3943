"""Made-up operands for a kernel: values for its run-time sizes, and seeded data that keeps every access in bounds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgrad.engine.search.runner import Sizes
from jitgrad.errors import CompilerError
from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import atoms_of, coefficient_of, evaluate, index_of, lower, node_of, upper
from jitgrad.ir.interpreter import run_kernel
from jitgrad.ir.interpreter.numbers import to_storage
from jitgrad.ir.payloads import Memory
from jitgrad.ir.uop import sink, toposort
from jitgrad.schedule.plan import Kernel
from jitgrad.schedule.ranges import estimate, fold, load, nodes_of, points, reindex, store

SIZE_FRACTIONS = (1.0, 0.618, 0.277)
"""Where run-time sizes are tried, from their least value to their likely one. No two fall alike in a period."""
MAX_GUESSED_BYTES = 256 << 20
"""A buffer that guessed sizes make larger than this is probably nothing like the real one."""
MAX_PROBED_POINTS = 1 << 24
"""The interpreter checks this many addresses in a few tenths of a second."""
PERIOD = 65_537
"""Data repeats after this many elements: a prime, so that no stride meets it."""
STEPS = 16
"""Floats are multiples of one over this, up to 1, so that sums of them and of their products are exact in any order."""


def sizes_for(root: UOp) -> list[Sizes]:
    """The settings of the run-time sizes to time at, the largest first."""
    limits = {node.arg.name: (node.vmin, estimate(index_of(node))) for node in _size_nodes(root)}
    settings = [{name: low + int(f * (high - low)) for name, (low, high) in limits.items()} for f in SIZE_FRACTIONS]
    return list(settings if limits else settings[:1])


def _size_nodes(root: UOp) -> list[UOp]:
    extents = (node_of(memory.arg.size) for memory in nodes_of(root, Ops.MEMORY))
    return [node for node in toposort((root, *extents)) if node.op is Ops.SIZE]


def length_of(memory: UOp) -> int:
    return max(evaluate(memory.arg.size, sizes) for sizes in sizes_for(memory))


def seeded(memory: UOp, length: int, positive: bool = False) -> NDArray[Any]:
    """Small values of both signs, or with `positive` such as a logarithm or a divisor wants."""
    dtype = memory.dtype
    low = 1 if positive else 0 if dtype.kind == "uint" else -STEPS
    values = np.random.default_rng(memory.arg.number).integers(low, STEPS + 1, min(length, PERIOD))
    if dtype.is_float:
        return np.resize(_stored(values / STEPS, dtype), length)
    return np.resize(_stored(values % 2 if dtype is dtypes.bool else values, dtype), length)


def _stored(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return to_storage(values.astype(np.float32 if dtype is dtypes.bfloat16 else dtype.storage), dtype)


def _places(memory: UOp, limit: int) -> NDArray[Any]:
    limit = min(limit, 2**memory.dtype.fraction_bits if memory.dtype.is_float else int(memory.dtype.highest) + 1)
    return _stored(np.random.default_rng(memory.arg.number).integers(0, limit, length_of(memory)), memory.dtype)


def index_data(kernel: Kernel) -> dict[UOp, NDArray[Any]] | None:
    """Contents for the buffers that decide addresses, as widely spread as is safe. None if there are none such.

    With these and the sizes of `sizes_for`, the kernel stays inside its buffers whatever the others hold.
    """
    memories = kernel.reads | kernel.writes
    guessed = (memory for memory in memories if not isinstance(memory.arg.size, int))
    if any(length_of(memory) * memory.dtype.itemsize > MAX_GUESSED_BYTES for memory in guessed):
        return None
    doubtful = [read for access in kernel.accesses if _is_doubtful(read := _as_load(access))]
    deciding = {node for node in toposort(s for read in doubtful for s in read.src[1:]) if node.op is Ops.MEMORY}
    if not deciding.isdisjoint(kernel.writes):  # its second run would have other addresses
        return None
    limit = min((_widest_spread(read) for read in doubtful), default=1)
    while True:
        data = {memory: _places(memory, limit) for memory in deciding}
        if all(_stays_inside(read, data, sizes) for sizes in sizes_for(kernel.body) for read in doubtful):
            return data
        if limit == 1:
            return None
        limit = max(limit // 4, 1)


def _as_load(access: UOp) -> UOp:
    return access if access.op is Ops.LOAD else UOp(Ops.LOAD, access.src[0].dtype, (*access.src[:2], access.mask))


def _is_doubtful(read: UOp) -> bool:
    """Whether an address relies on data or sizes that the kernel's caller has checked."""
    relies = any(node.op is Ops.LOAD for node in toposort(read.src[1:])) or bool(_size_nodes(read))
    return relies and not _is_bounded(read, read.src[0].arg.size)


def _is_bounded(read: UOp, length: Any) -> bool:
    index = index_of(read.src[1])
    return lower(index) >= 0 and upper(index - length) < 0


def _widest_spread(read: UOp) -> int:
    index = index_of(read.src[1])
    steps: Iterable[int] = (abs(estimate(coefficient_of(index, a))) for a in atoms_of(index) if nodes_of(a, Ops.LOAD))
    return max(length_of(read.src[0]) // max((1, *steps)), 1)


def _stays_inside(read: UOp, data: Mapping[UOp, NDArray[Any]], sizes: Sizes) -> bool:
    """By its bounds, or else by running it in the interpreter, which checks every address."""
    length = evaluate(read.src[0].arg.size, sizes)
    read = reindex(read, {node: node_of(sizes[node.arg.name]) for node in nodes_of(read, Ops.SIZE)})
    if read.op is not Ops.LOAD or _is_bounded(read, length):
        return True
    if points(nodes_of(read, Ops.RANGE)) > MAX_PROBED_POINTS:
        return False
    source, result = (UOp(Ops.MEMORY, dtypes.bool, (), Memory(number, n)) for number, n in ((-1, length), (-2, 1)))
    axes = sorted(read.ranges, key=lambda axis: len(axis.ranges))
    probe = store(result, 0, fold(Ops.OR, load(source, index_of(read.src[1]), read.src[2]), axes), ())
    try:
        run_kernel(sink([probe]), {**data, source: np.zeros(length, bool), result: np.zeros(1, bool)}, sizes)
    except CompilerError:
        return False
    return True
