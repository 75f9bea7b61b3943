"""Takes a Python function of arrays. Gives an operation on tensors, which records that function at each call."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.engine.compiled import target_for
from jitgrad.engine.devices import device_named
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import TRUE
from jitgrad.ir.payloads import Span
from jitgrad.ir.tiles import WARP
from jitgrad.kernel.arrays import Array
from jitgrad.kernel.language import as_extents, at_least
from jitgrad.kernel.program import Program
from jitgrad.kernel.recorder import Recorder
from jitgrad.kernel.statements import Barrier, Source, Statement, Store, extents, read
from jitgrad.ops.control import launch
from jitgrad.ops.promotion import as_dtype
from jitgrad.settings import current_options
from jitgrad.tensor import Tensor
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.scalars import pin
from jitgrad.tensor.lifting import lift

# The limits of a GPU's launch. They hold on a CPU too, so that a kernel runs on both or on neither.
MAX_THREADS, MAX_CLUSTER, MAX_BLOCKS, MAX_ARRAYS = 1024, 8, 2**31 - 1, 64


@dataclass(frozen=True)
class Output:
    """An argument that stands for a new tensor, which the kernel writes and the call returns. It starts as zeros."""

    shape: int | Sequence[int]
    dtype: Any = dtypes.float32


def kernel(function: Callable[..., object]) -> Callable[..., Any]:
    """Make an operation of a function that says what one block of threads does.

    Call the result with the function's arguments, and with `grid`, the count of blocks along each axis; `threads` for
    each block; and `cluster`, the number of neighbours along the last axis that can meet at a barrier.
    Each tensor and each `Output` reaches the function as an `Array`, and all else as it is.
    The call returns the output, or a tuple if there are several.
    """
    if not callable(function):
        raise TypeError(f"kernel: expected a function to decorate, got {type(function).__name__}")
    title = str(getattr(function, "__name__", "kernel"))
    name = re.sub(r"[^A-Za-z0-9]+", "_", title).lstrip("_0123456789").rstrip("_") or "kernel"  # it becomes a symbol

    @functools.wraps(function)
    def call(*args: Any, grid: Any = 1, threads: int = 128, cluster: int = 1, **kwargs: Any) -> Any:
        record, given = _recorder(title, grid, threads, cluster), [*args, *kwargs.values()]
        tensors = {n: Tensor(v) if isinstance(v, np.ndarray) else v for n, v in enumerate(given) if _is_data(v)}
        inputs = {n: record.array(x.dtype, as_extents(title, x.shape, 0)) for n, x in tensors.items()}
        wanted = {n: value for n, value in enumerate(given) if isinstance(value, Output)}
        outputs = {n: record.array(as_dtype(o.dtype), as_extents(title, o.shape, 0)) for n, o in wanted.items()}
        if not outputs or len(inputs) + len(outputs) > MAX_ARRAYS:
            raise TypeError(f"{title}: a kernel takes at least one Output, and at most {MAX_ARRAYS} arrays in all")
        with record.inside(record.body):
            arrays = {n: Array(node, "input" if n in inputs else "output") for n, node in (inputs | outputs).items()}
            values = [arrays.get(number) or pin(value) for number, value in enumerate(given)]
            if function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))) is not None:
                raise TypeError(f"{title}: a kernel returns nothing. Store its results to an Output")
        program = _program(name, record, tuple(inputs.values()), tuple(outputs.values()))
        results = _launch(list(tensors.values()), program)
        if current_mode().scope is None:  # eager code compiles later, far from the line that an error is about
            program.tiles(program.memories, target_for(current_options(), device_named(results[0].device).target()))
        return results[0] if len(results) == 1 else tuple(results)

    return call


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _recorder(name: str, grid: Any, threads: Any, cluster: Any) -> Recorder:
    grid = as_extents(f"{name}: grid", grid, 0) or (1,)
    threads, cluster = at_least(name, "threads", threads, 1), at_least(name, "cluster", cluster, 1)
    if threads.bit_count() > 1 or not WARP <= threads <= MAX_THREADS:
        raise ValueError(f"{name}: threads must be a power of two from {WARP} to {MAX_THREADS}, not {threads}")
    if cluster > MAX_CLUSTER or grid[-1] % cluster:
        raise ValueError(f"{name}: cluster must be at most {MAX_CLUSTER} and divide the last axis of the grid {grid}")
    if math.prod(grid) > MAX_BLOCKS:
        raise ValueError(f"{name}: the grid {grid} has more than {MAX_BLOCKS:,} blocks")
    return Recorder(grid, threads, cluster)


def _program(name: str, record: Recorder, inputs: tuple[UOp, ...], outputs: tuple[UOp, ...]) -> Program:
    body: list[Statement] = [
        Store(read(array), UOp.const(array.dtype, 0), TRUE, extents(array))
        for array in record.shared
        if array in record.read_early
    ]
    body += [Barrier("block")] * bool(body) + record.body.statements
    is_empty = 0 in record.grid
    grid = (record.cluster,) * len(record.grid) if is_empty else record.grid
    shape = grid, record.ids, record.threads, record.cluster
    source = Source(inputs, outputs, tuple(record.shared), *shape, () if is_empty else tuple(body))
    cleared = frozenset(number for number, array in enumerate(outputs) if is_empty or record.needs_zeros(array))
    return Program(name, outputs, cleared, record.operations, source)


@lift
def _launch(tensors: Sequence[UOp], program: Any) -> list[UOp]:
    return launch(program, list(map(_of_shape, tensors, program.source.inputs)))


def _of_shape(x: UOp, like: UOp) -> UOp:
    """A run-time extent has been read as a number, so the trace holds for that number alone."""
    return x if x.shape == like.shape else UOp(Ops.SHRINK, x.dtype, (x,), tuple(Span(0, 1, n) for n in like.shape))
