"""Takes pending tensors and gives them buffers, by one compiled program that is found by the graph's structure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import gt
from sys import getrefcount
from typing import Any

from jitgrad import engine
from jitgrad.cpu.memory import Buffer, allocator
from jitgrad.ir import UOp, dtypes
from jitgrad.settings import Options, current_options
from jitgrad.tensor.handle import MEGABYTE_BITS, Handle
from jitgrad.tensor.mode import current_mode
from jitgrad.tensor.outline import Outline, Variation
from jitgrad.tensor.storing import Storing, plan_storing
from jitgrad.tensor.tokens import buffer_node

PENDING_LIMIT = 256
"""A graph this long compiles in a fraction of a second, and is longer than what usually fuses into one kernel."""

_VARIANTS = 32  # of one structure; a loop uses two or three
_set_value = vars(UOp)["value"].__set__  # the slot itself, without the Python check of `UOp.__setattr__`
_graph = Handle._graph


def _references(outline: Outline) -> list[int]:
    return [*map(getrefcount, outline.nodes + outline.buffers)]


# What the counts are for a node and its buffer that nothing holds. They depend on the version of Python.
_NODE_ALONE, _BUFFER_ALONE = _references(Outline(map(buffer_node, map(Buffer, [dtypes.bool], [()]))))
_BUFFER_LISTS = 2  # that `_references` counts


@dataclass(frozen=True, slots=True)
class _Program:
    options: Options
    storing: Storing
    varying: tuple[int, ...]
    compiled: engine.Compiled | None
    call: Callable[..., object]
    """For the sizes that it was first bound to."""
    allocators: tuple[Callable[[], Buffer], ...]


class _Plan:
    """What is known of one structure."""

    __slots__ = ("limits", "programs", "variation")

    def __init__(self, _structure: tuple[Any, ...]) -> None:
        self.limits: list[int] = []
        self.programs: dict[tuple[Any, ...], _Program] = {}
        self.variation = Variation()

    def held(self, outline: Outline) -> tuple[bool, ...]:
        """Whether more than the graph, and one tensor for each root, refers to each node and then to each buffer."""
        if not self.limits:
            limits = [_NODE_ALONE + (place < outline.roots) for place in range(len(outline.nodes))]
            for sources in outline.sources().values():
                for source in sources:
                    limits[source] += 1
            self.limits = limits + [_BUFFER_ALONE] * len(outline.buffers)
        return tuple(map(gt, _references(outline), self.limits))

    def program(self, outline: Outline, held: tuple[bool, ...], may_overwrite: bool) -> _Program:
        varying, options = self.variation.observe(outline.scalars), current_options()
        program = self.programs.get(key := (held, varying, may_overwrite))
        if program is None or (program.options is not options and program.options != options):
            if len(self.programs) >= _VARIANTS:
                self.programs.clear()
            program = _compile(outline, plan_storing(outline, held, may_overwrite), varying, options)
            self.programs[key] = program
        return program


_plan_for = lru_cache(maxsize=1024)(_Plan)


def realize(*tensors: Handle) -> None:
    """Compute the tensors together, in one program. While tracing this does nothing."""
    if current_mode().scope is None:
        compute(tensors)


def buffers_of(*tensors: Handle) -> list[Buffer]:
    while True:
        buffers = [tensor._buffer for tensor in tensors]
        if None not in buffers:
            return buffers  # type: ignore[return-value]
        compute(tensors)


def compute(tensors: Sequence[Handle], may_overwrite: bool = True) -> None:
    pending = []
    for tensor in tensors:
        if tensor._buffer is None:
            if _graph(tensor).tracked and tensor._token is None:
                may_overwrite = False  # the graph stays, for its gradient
            if tensor._buffer is None:
                pending.append(tensor)
    if not pending:
        return
    outline = Outline(map(_graph, pending))
    arguments: list[Any] = [buffer.address for buffer in outline.buffers]
    plan = _plan_for(outline.structure)
    held = plan.held(outline)
    program = plan.program(outline, held, may_overwrite)
    call = program.call
    if program.varying:
        scalars, sizes = outline.bindings(program.varying)
        arguments += scalars
        if sizes and program.compiled:
            call = program.compiled.bind(sizes).call
    outputs = []
    for allocate in program.allocators:
        outputs.append(allocate())
        arguments.append(outputs[-1].address)
    if not program.storing.updates:
        call(*arguments)
        roots = _remember(outline, program.storing, outputs)
        for tensor in pending:
            if (node := tensor._node) is not None and node in roots:
                tensor._settle(node, roots[node])
    elif not _overwrite(
        pending, outline, program.storing, outputs, lambda: held == plan.held(outline), call, arguments
    ):
        compute(pending, may_overwrite=False)


def _compile(outline: Outline, storing: Storing, varying: tuple[int, ...], options: Options) -> _Program:
    if not storing.results:
        return _Program(options, storing, (), None, _nothing, ())
    updated = dict(storing.updates)
    fresh = [outline.nodes[place] for number, place in enumerate(storing.results) if number not in updated]
    allocators = tuple(allocator(node.dtype, node.shape) for node in fresh)
    compiled = engine.compile_function(outline.close(storing.results, varying), options, storing.updates)
    return _Program(options, storing, varying, compiled, compiled.bind(outline.bindings(varying)[1]).call, allocators)


def _nothing(*arguments: object) -> None:
    """The program of roots that are buffers already."""


def _remember(outline: Outline, storing: Storing, outputs: list[Buffer]) -> dict[UOp | None, Buffer]:
    """Leave the values with the nodes that others hold, and give those of the roots."""
    for number, param in storing.updates:
        outputs.insert(number, outline.buffers[param])
    nodes, buffers = outline.nodes, outline.buffers + outputs
    for place, number in storing.memos:
        _set_value(nodes[place], buffers[number])
    return dict(zip(nodes, map(buffers.__getitem__, storing.roots)))  # noqa: B905 (the roots come first)


def _overwrite(
    tensors: list[Handle],
    outline: Outline,
    storing: Storing,
    outputs: list[Buffer],
    is_unshared: Callable[[], bool],
    call: Callable[..., object],
    arguments: list[Any],
) -> bool:
    """Make a call that writes over inputs, while readers wait. False if another thread picked up the graph first."""
    nodes = [_withhold(tensor) for tensor in tensors]
    written = all(map(outline.places.__contains__, nodes)) and is_unshared()
    try:
        if written:
            call(*arguments)
    except Exception:  # raised before any write, whereas Ctrl-C arrives after all of them
        written = False
        raise
    finally:
        roots = _remember(outline, storing, outputs) if written else {}
        for tensor, node in zip(tensors, nodes, strict=True):
            if tensor._node is None and tensor._buffer is None:
                tensor._buffer, tensor._node = (roots[node], None) if written else (None, node)
    return written


def _withhold(tensor: Handle) -> UOp | None:
    node, tensor._node = tensor._node, None
    return node


def limit_pending(tensor: Handle) -> None:
    """Realize a tensor whose estimate has passed the limit, so that a loop that reads nothing stays bounded.

    The estimate counts a shared node many times, so the graph is counted first.
    """
    weight = 0
    for node in tensor._graph().toposort(lambda node: node.value is None or not node.tracked):
        weight += 1
        if isinstance(node.arg, Buffer) and getrefcount(node.arg) <= _BUFFER_ALONE - _BUFFER_LISTS:
            weight += node.arg.nbytes >> MEGABYTE_BITS
    tensor._pending = weight
    if weight >= PENDING_LIMIT // 2:
        del node
        compute([tensor])
