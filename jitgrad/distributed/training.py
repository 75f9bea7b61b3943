"""Data-parallel training: every rank has the whole model, and its own part of each batch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from jitgrad import files
from jitgrad.distributed.collectives import broadcast, communicate, rank, world_size
from jitgrad.errors import DistributedError, TracingError
from jitgrad.nn import Module
from jitgrad.ops.collectives import Request
from jitgrad.tensor import Tensor, no_grad
from jitgrad.tensor.lazy import generator
from jitgrad.tensor.lazy.handle import wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.running.conversion import term_of

Model = TypeVar("Model", bound=Module)


def replicate(model: Model) -> Model:
    """Give the model rank 0's parameters and buffers, and this rank a random stream of its own. Returns the model.

    The stream holds under any later seed or state, and rank 0's is that of a single process.
    """
    if not isinstance(model, Module):
        raise TypeError(f"replicate: expected a Module, got {type(model).__name__}")
    if current_mode().scope is not None:
        raise TracingError("replicate: call it once before training, not inside a traced function")
    if world_size() > 1:
        tensors = [*model.parameters(), *model.buffers()]
        with no_grad():
            for tensor, value in zip(tensors, broadcast(tensors), strict=True):
                tensor.assign(value)
        generator.choose_stream(rank())
    return model


def average_gradients(parameters: Module | Tensor | Iterable[Tensor]) -> None:
    """Replace each `.grad` by its mean over the ranks. Call it after the last `backward`, and before clipping.

    Inside `jit` the gradients travel while the rest of them are computed. All ranks must have the same ones.
    """
    listed = parameters.parameters() if isinstance(parameters, Module) else parameters
    tensors = [listed] if isinstance(listed, Tensor) else list(listed)
    if isinstance(parameters, set | frozenset) or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError("average_gradients: expected a Module, or tensors in the same order on every rank")
    if world_size() == 1:
        return
    missing = [number for number, tensor in enumerate(tensors) if tensor.grad is None]
    label = "average_gradients" + f" (no gradient for parameters {missing})" * bool(missing)
    owners = [tensor for tensor in tensors if tensor.grad is not None]
    request = Request("all_reduce", world_size(), label, "mean")
    for owner, mean in zip(owners, communicate(request, [term_of(owner.grad) for owner in owners]), strict=True):
        owner.grad = wrap(mean, current_mode().scope)


def save(path: str | os.PathLike[str], tensors: Mapping[Any, Any], metadata: Mapping[str, str] | None = None) -> None:
    """`jitgrad.save` on rank 0 alone. Every rank calls it, and goes on once the file is whole, or else raises."""
    if current_mode().scope is not None:
        raise TracingError("save: cannot be called inside a traced function")
    try:
        if rank() == 0:
            files.save(path, tensors, metadata)
    except Exception:
        _from_first_rank(saved=False)
        raise
    if not _from_first_rank(saved=True):
        raise DistributedError(f"save: rank 0 could not write {path}, and has raised an error that says why")


def _from_first_rank(saved: bool) -> bool:
    (outcomes,) = communicate(Request("all_gather", world_size(), "save"), [term_of(saved, device="cpu")])
    return bool(wrap(outcomes, None).numpy()[0])
