"""Takes pending terms and gives them buffers, by one compiled program that is found by the graph's structure."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, starmap
from operator import gt, length_hint
from sys import getrefcount
from typing import Any, TypeAlias

from jitgrad import engine
from jitgrad.cpu.memory import Buffer
from jitgrad.engine.devices import device_named
from jitgrad.errors import TracingError
from jitgrad.ir import dtypes
from jitgrad.ir.payloads import Function
from jitgrad.runtime.recording import logs, phase
from jitgrad.runtime.storage import Storage
from jitgrad.settings import Options, current_options
from jitgrad.tensor.lazy.file_views import give_views
from jitgrad.tensor.lazy.graphs import Graph, Layout, Structure, Variation
from jitgrad.tensor.lazy.handle import Handle
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.placement import CPU, GPU, copy_to, is_away
from jitgrad.tensor.lazy.templates import STAND_IN, Scalar
from jitgrad.tensor.lazy.terms import MEGABYTE_BITS, SAME, Term, stored
from jitgrad.tensor.lazy.writing import BeingWritten, overwrite, set_buffer, wait_for_writers
from jitgrad.tensor.running.storing import plan_storing
from jitgrad.tensor.state.passes import revised, running_passes

PENDING_LIMIT = 256
"""A graph this long compiles in a fraction of a second, and is longer than what usually fuses into one kernel."""

_VARIANTS = 32  # of one structure; a loop uses two or three
_CONSTANT_VARIANTS = 8  # under a user's passes, which may match constants; a loop soon shows more than a person tries


def _references_when_alone() -> list[int]:
    graph = Graph([stored(Buffer(dtypes.bool, ()))])
    return [*map(getrefcount, graph.terms + graph.buffers)]


_TERM_ALONE, _BUFFER_ALONE = _references_when_alone()


def _limits(layout: Layout) -> list[int]:
    """How many references each term, and then each buffer, has if only the graph refers to it. Roots do not matter."""
    terms = [_TERM_ALONE + readers for readers in layout.readers[layout.roots :]]
    return [sys.maxsize] * layout.roots + terms + [_BUFFER_ALONE] * layout.templates.count(None)


_Setting: TypeAlias = tuple[list[int], list[Scalar], bool, Options]
"""What decides the program for a structure: the references to its terms and then to its buffers, its scalars, whether
it may write in place, and the options."""


@dataclass(frozen=True, slots=True)
class _Program:
    varying: tuple[int, ...]
    compiled: engine.Compiled | None
    call: Callable[..., object]
    """For the sizes that it was first bound to."""
    allocators: tuple[Callable[[], Storage], ...]
    stores: tuple[tuple[int, int], ...]
    spent: tuple[tuple[int, int], ...]
    """The place and the number of each input that is written over."""
    hosted: tuple[int, ...] = ()
    """The numbers of the inputs that a program on the GPU takes from the CPU's memory."""
    fetched: tuple[int, ...] = ()
    """The numbers of its results that belong there."""
    sizes: Mapping[str, int] | None = None
    allowance: Iterator[bool] | None = None
    """For code that serves many sizes: `sizes` binds it, and `allowance` counts the calls before it is specialized."""


class _Plan:
    """The programs compiled for one structure of graph, and which of its constants vary."""

    __slots__ = ("limits", "programs", "recent", "variation", "views")

    def __init__(self, structure: Structure) -> None:
        layout = Layout(structure)
        if STAND_IN in layout.templates:
            raise missing_value()
        self.limits = _limits(layout)
        self.views = any(template and template.only_views for template in layout.templates[: layout.roots])
        self.programs: dict[tuple[Any, ...], _Program] = {}
        self.variation = Variation()
        self.recent: tuple[_Setting | None, Any] = None, None

    def program(self, graph: Graph, setting: _Setting) -> _Program:
        references, scalars, may_overwrite, options = setting
        held = tuple(map(gt, references, self.limits))
        key: tuple[Any, ...] = (held, (), may_overwrite, options, *scalars)
        if not options.passes or (key not in self.programs and self._variants(options) >= _CONSTANT_VARIANTS):
            key = held, self.variation.observe(scalars), may_overwrite, options
        if (program := self.programs.get(key)) is None or (program.allowance and not length_hint(program.allowance)):
            if len(self.programs) >= _VARIANTS:
                self.programs.clear()
            with running_passes(options):
                program = self.programs[key] = _compile(graph, *key[:4])
        self.recent = setting, program
        return program

    def _variants(self, options: Options) -> int:
        return [key[3] for key in list(self.programs)].count(options)


_plan_for = lru_cache(maxsize=1024)(_Plan)
_families = engine.Families()


def missing_value() -> TracingError:
    if current_mode().scope is None:
        return TracingError(
            "this tensor was made while a function was traced, as by jit or scan, and has no value outside it: "
            "return it, or keep it in a variable, attribute or container that the function names"
        )
    return TracingError(
        "Python needs the value of a traced tensor (as `if`, `while`, `.item()` and `.numpy()` do), which exists only "
        "when the compiled function runs: choose with `where(condition, a, b)` or `cond`, and repeat with `while_loop` "
        "or `scan`"
    )


def realize(*tensors: Handle) -> None:
    """Compute the tensors together, in one program. While tracing this does nothing."""
    for tensor in tensors:
        if not isinstance(tensor, Handle):
            raise TypeError(f"realize: expected tensors, got {type(tensor).__name__}")
    if current_mode().scope is None and (pending := [each._term for each in tensors if each._term.buffer is None]):
        _compute_apart(pending)


def _compute_apart(terms: Sequence[Term]) -> None:
    """Each device computes its own."""
    if len(terms) > 1 and 0 < len(on_gpu := [term for term in terms if term.kind.device == GPU]) < len(terms):
        compute(on_gpu)
        terms = [term for term in terms if term.buffer is None]
    compute(terms)


def buffers_of(*terms: Term) -> list[Storage]:
    while True:
        buffers = [term.buffer for term in terms]
        if None not in buffers:
            return buffers  # type: ignore[return-value]
        _compute_apart([term for term, buffer in zip(terms, buffers, strict=True) if buffer is None])


def compute(roots: Sequence[Term], may_overwrite: bool = True) -> None:
    """Give the roots their buffers. Terms under them that the user still holds get theirs too, if worth storing."""
    while True:
        graph = Graph(roots)
        terms, buffers = graph.terms, graph.buffers
        plan = _plan_for(graph.structure)
        if plan.views and give_views(roots):
            del graph, terms, buffers
            continue
        if (options := current_options()).passes:
            options = revised(options)
        setting = [*map(getrefcount, terms + buffers)], graph.scalars, may_overwrite, options
        recent, program = plan.recent
        if setting != recent or (program.allowance and not next(program.allowance, False)):
            try:
                program = plan.program(graph, setting)
            except BeingWritten:
                del graph, terms, buffers  # or the next writer would find them held, and copy
                wait_for_writers()
                continue
        if logs:
            with phase("other", "profiler"):
                graph.close(program.varying)  # gives source lines to the nodes of a program that was compiled without
        call = program.call
        arguments: list[object] = []
        for buffer in buffers:
            arguments.append(buffer.address)
        if program.hosted:
            for number in program.hosted:
                arguments[number] = buffers[number].view()
        if program.varying:
            scalars, sizes = graph.bindings(program.varying)
            arguments += scalars
            call = program.compiled.bind(sizes | program.sizes).call_and_check if sizes else call
        for allocate in program.allocators:
            buffers.append(buffer := allocate())
            arguments.append(buffer.address)
        if not program.spent:
            call(*arguments)
            break
        del buffer
        if _overwrite(graph, program, call, arguments):
            break
        may_overwrite = False
    if program.fetched:
        for number in program.fetched:
            buffers[number] = copy_to(buffers[number], CPU)
    for place, number in program.stores:
        term, buffer = terms[place], buffers[number]
        term.buffer, term.weight = buffer, buffer.nbytes >> MEGABYTE_BITS
        if not term.kind.derived:
            term.step, term.operands = term.step if term.kind.tracked else SAME, ()


@phase("tracing", "eager code")
def _compile(
    graph: Graph, held: Sequence[bool], varying: tuple[int, ...], may_overwrite: bool, options: Options
) -> _Program:
    params, nodes = graph.close(varying)
    layout, device = graph.layout, graph.layout.device
    storing = plan_storing(layout, nodes, held, may_overwrite)
    if not storing.results:
        return _Program((), None, _nothing, (), storing.stores, ())
    code = _families.compile(Function(params, storing.results), options, storing.updates, frozenset(), device)
    executable = code.compiled.bind({**graph.bindings(varying)[1], **code.sizes})
    spent = tuple((layout.inputs[number], number) for _, number in storing.updates)
    allocators = tuple(starmap(device_named(device).storage.allocator, executable.outputs))
    hosted = tuple(number for number, place in enumerate(layout.inputs) if is_away(layout.kinds[place], device))
    fetched = tuple({number for place, number in storing.stores if is_away(layout.kinds[place], device)} - {*hosted})
    call, stores = executable.call_and_check, storing.stores
    return _Program(
        varying, code.compiled, call, allocators, stores, spent, hosted, fetched, code.sizes, code.allowance
    )


def _nothing(*arguments: object) -> None:
    """The program of roots that only rename buffers."""


def _overwrite(graph: Graph, program: _Program, call: Callable[..., object], arguments: list[Any]) -> bool:
    terms, buffers = graph.terms, graph.buffers

    def running() -> Iterator[object]:
        """The call and the handing out of its results, as one step that Ctrl-C cannot break into."""
        takers, results = [terms[place] for place, _ in program.stores], [buffers[n] for _, n in program.stores]
        return chain(starmap(call, [arguments]), map(set_buffer, takers, results))

    return overwrite([terms[place] for place, _ in program.spent], [buffers[n] for _, n in program.spent], running)


def limit_pending(term: Term) -> None:
    """Compute a term whose weight has passed the limit, so that a loop that reads nothing stays bounded.

    A weight counts a shared term many times, and memory that others hold, so the graph is weighed first.
    """
    term.weight = _weight(Graph([term]))
    if term.weight >= PENDING_LIMIT // 2:
        compute([term])


def _weight(graph: Graph) -> int:
    count = len(graph.terms)
    megabytes = [buffer.nbytes >> MEGABYTE_BITS for buffer in graph.buffers]
    if not any(megabytes):
        return count
    held = [*map(gt, map(getrefcount, graph.terms + graph.buffers), _limits(graph.layout))]
    inputs = enumerate(zip(graph.layout.inputs, megabytes, strict=False), count)
    return count + sum(size for number, (place, size) in inputs if not held[place] and not held[number])
