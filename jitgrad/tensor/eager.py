"""Takes pending tensors and gives them buffers, by one compiled program that is found by the graph's structure."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, compress, repeat
from operator import attrgetter, gt
from typing import Any

from jitgrad import engine
from jitgrad.cpu.memory import Buffer, allocator
from jitgrad.ir import UOp, dtypes
from jitgrad.settings import Options, current_options
from jitgrad.tensor.handle import MEGABYTE_BITS, Handle
from jitgrad.tensor.mode import current_mode
from jitgrad.tensor.outline import Outline, Variation
from jitgrad.tensor.storing import Storing, plan_storing, private_places
from jitgrad.tensor.tokens import buffer_node

PENDING_LIMIT = 256
"""A graph this long compiles in a fraction of a second, and is longer than what usually fuses into one kernel."""

_VARIANTS = 32  # of one structure; a loop uses two or three
_set_value = vars(UOp)["value"].__set__  # the slot itself, without the Python check of `UOp.__setattr__`
_graph, _node_of = Handle._graph, attrgetter("_node")
_set_node, _set_buffer = vars(Handle)["_node"].__set__, vars(Handle)["_buffer"].__set__


def _references(outline: Outline) -> list[int]:
    return [*map(sys.getrefcount, outline.nodes + outline.buffers)]


# What the counts are for a node and its buffer that nothing holds. They depend on the version of Python.
_NODE_ALONE, _BUFFER_ALONE = _references(Outline(map(buffer_node, map(Buffer, [dtypes.bool], [()]))))
_BUFFER_LISTS = 2  # of those references, the ones from the outline's list and from the joined list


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
            sources = outline.sources()
            for source in chain.from_iterable(sources.values()):
                limits[source] += 1
            for place in sources.keys() - private_places(outline, sources):
                limits[place] = sys.maxsize
            self.limits = limits + [_BUFFER_ALONE] * len(outline.buffers)
        return tuple(map(gt, _references(outline), self.limits))

    def is_unchanged(self, outline: Outline, held: tuple[bool, ...]) -> bool:
        """Whether the nodes have the holders that they had. Another thread can reach the buffers only through them."""
        count = len(outline.nodes)
        return self.held(outline)[:count] == held[:count]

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
    storing, nodes = program.storing, outline.nodes
    for number, param in storing.updates:
        outputs.insert(number, outline.buffers[param])
    buffers = outline.buffers + outputs
    if not storing.updates:
        call(*arguments)
    else:
        values = [buffers[number] for number in storing.roots]
        if not _overwrite(pending, outline, values, partial(plan.is_unchanged, outline, held), call, arguments):
            return compute(pending, may_overwrite=False)
    for place, number in storing.memos:
        _set_value(nodes[place], buffers[number])
    for tensor in pending:
        node = tensor._node
        if node is not None and (place := outline.places.get(node, outline.roots)) < outline.roots:
            tensor._settle(node, buffers[storing.roots[place]])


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


def _overwrite(
    tensors: list[Handle],
    outline: Outline,
    values: list[Buffer],
    is_unshared: Callable[[], bool],
    call: Callable[..., object],
    arguments: list[Any],
) -> bool:
    """Make a call that writes over inputs, while readers wait. False if another thread picked up the graph first.

    Taking the nodes from the tensors, and giving back nodes or buffers, each run as one loop of built-in functions,
    which neither Ctrl-C nor another thread can break into.
    """
    taken: list[UOp] = []
    taking = chain(map(_node_of, tensors), filter(None, map(_set_node, tensors, repeat(None))))
    ending = undoing = map(_set_node, compress(tensors, taken), filter(None, taken))
    try:
        taken += taking
        if all(map(outline.places.__contains__, taken)) and is_unshared():
            ending = map(_set_buffer, tensors, [values[outline.places[node]] for node in taken])
            call(*arguments)
    except Exception:  # raised before any write, whereas Ctrl-C arrives after all of them
        ending = undoing
        raise
    finally:
        list(ending)
    return ending is not undoing


def limit_pending(tensor: Handle) -> None:
    """Realize a tensor whose estimate has passed the limit, so that a loop that reads nothing stays bounded.

    The estimate counts a shared node many times, so the graph is counted first.
    """
    weight = 0
    for node in tensor._graph().toposort(lambda node: node.value is None or not node.tracked):
        weight += 1
        if isinstance(node.arg, Buffer) and sys.getrefcount(node.arg) <= _BUFFER_ALONE - _BUFFER_LISTS:
            weight += node.arg.nbytes >> MEGABYTE_BITS
    tensor._pending = weight
    if weight >= PENDING_LIMIT // 2:
        del node
        compute([tensor])
