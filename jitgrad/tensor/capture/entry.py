"""Takes a trace. Gives the Function for the engine, and an entry: straight-line Python that makes one call of it."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable
from functools import partial
from sys import getrefcount
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

from jitgrad import engine
from jitgrad.cpu.memory import Mapped
from jitgrad.engine.devices import device_named
from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.payloads import Function, Shape
from jitgrad.runtime.storage import Storage
from jitgrad.settings import Options, current_options
from jitgrad.tensor.capture.effects import Effects
from jitgrad.tensor.capture.guards import Guards
from jitgrad.tensor.capture.source import Source, listed
from jitgrad.tensor.capture.trace import Trace
from jitgrad.tensor.lazy import generator, writing
from jitgrad.tensor.lazy.file_views import mapped_array
from jitgrad.tensor.lazy.graphs import Graph
from jitgrad.tensor.lazy.handle import Handle, reforms
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.placement import CPU, copy_to, is_away
from jitgrad.tensor.lazy.scalars import Extents
from jitgrad.tensor.lazy.scopes import View
from jitgrad.tensor.lazy.terms import Term, unmarked
from jitgrad.tensor.running.eager import missing_value
from jitgrad.tensor.state.passes import revised, revised_passes

Entry = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# Preparing costs about one call's packing, and makes whoever writes the tensor copy it. It takes a few calls to repay.
_WORTHWHILE_CALLS = 4
_STRIKES = 3  # early changes in a row, after which a tensor is no longer prepared
MOST_COPIED_BYTES = 128 << 20
"""A prepared copy of a file's weights doubles their memory, and gains only a few percent on products of many rows."""

_prepared: WeakValueDictionary[tuple[object, ...], Storage] = WeakValueDictionary()


class Prepared:
    """The packed weights and other work done once on an entry's constants.

    It holds their buffers, so that a writer must copy them. The same buffer therefore always has the same contents.
    Entries that do the same work on the same buffers, as one model's may at two shapes, share the result.
    """

    __slots__ = ("calls", "current", "executable", "give_up", "ingredients", "recipe", "storage", "strikes", "tensors")

    def __init__(
        self,
        compiled: engine.Compiled,
        executable: engine.Executable,
        tensors: list[Handle],
        give_up: Callable[[Handle], None],
        storage: type[Storage],
    ) -> None:
        self.executable, self.tensors, self.give_up, self.storage = executable, tensors, give_up, storage
        routine, job = compiled.blueprint.routine, compiled.job
        self.recipe, self.ingredients = (routine.recipe or object(), job.target, job.options), routine.ingredients()
        self.current: tuple[Any, ...] = (None,) * (len(tensors) + 1)
        """The buffer of each tensor, and then the prepared memory."""
        self.calls = _WORTHWHILE_CALLS
        self.strikes: Counter[int] = Counter()

    def refresh(self, buffers: tuple[Storage, ...], *arguments: object) -> tuple[Storage, ...]:
        if self.calls >= _WORTHWHILE_CALLS:
            self.strikes.clear()
        else:
            self.strikes.update(place for place, buffer in enumerate(buffers) if buffer is not self.current[place])
            for place in [place for place, count in self.strikes.items() if count >= _STRIKES]:
                self.give_up(self.tensors[place])
        addresses = (arguments[number] for number in self.ingredients)
        key = (self.recipe, *(each if type(each) is int else object() for each in addresses))
        if (memory := _prepared.get(key)) is None:
            memory = self.storage(dtypes.uint8, (self.executable.prepared_bytes,))
            assert self.executable.prepare is not None
            self.executable.prepare(*arguments, memory.address)
            _prepared[key] = memory
        current = self.current = (*buffers, memory)
        self.calls = 0
        return current


def _allocator(storage: type[Storage], dtype: DType, shape: Shape, extents: Extents) -> Callable[[], Storage]:
    return storage.allocator(dtype, extents.shape(shape))


def _left_in_files(constants: dict[int, Term]) -> set[int]:
    """The constants to read where they lie, as other inputs are: all the mapped ones, if those are many bytes."""
    frugal = {number: term for number, term in constants.items() if getattr(term.buffer, "frugal", True)}
    mapped = {number: array for number, term in frugal.items() if (array := mapped_array(term)) is not None}
    return set(mapped) if sum(array.nbytes for array in mapped.values()) > MOST_COPIED_BYTES else set()


class Draft:
    """An entry whose guards and effects are written. `function`, `updates` and `constants` are for the engine."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        source = self.source = Source()
        options = source.constant(current_options())
        source.miss_if(f"{source.call(current_mode)} is not {source.constant(current_mode())}")
        source.miss_if(
            f"{source.call(current_options)} is not {options} and {source.call(current_options)} != {options}"
        )
        guards = self.guards = Guards(trace, source)
        self.views = {view.stand_in: view for view in trace.scope.views.values()}
        if any(
            isinstance(found.value, Handle) and guards.is_held(found.value) for found in trace.known.values()
        ) or any(guards.is_held(view.original) for view in self.views.values()):
            source.miss_if(f"{source.constant(reforms)}[0] != {reforms[0]}")
        self.inputs = guards.inputs | {trace.key: source.fresh(), trace.counter: source.fresh()}

        effects = self.effects = Effects(trace, guards, source, self.inputs)

        # An output that is an input needs no work, unless that input is written over or is not a Buffer.
        written = {term: new for term, view in self.views.items() if (new := unmarked(view.local._term)) is not term}
        self.passed = [x for x in effects.outputs if x.buffer is not None or (x in self.views and x not in written)]
        graph = self.graph = Graph(term for term in effects.outputs if term not in self.passed)
        self.varying = trace.experience.variation(graph.structure).observe(graph.scalars)
        params, nodes = graph.close(self.varying)
        self.params = [graph.terms[place] for place in graph.layout.inputs]
        self.results: dict[UOp, list[str]] = {}
        """Each with the variables that expect its buffer."""
        self.device = device_named(graph.layout.device)
        self.fetched: set[UOp] = set()
        """The results of a program on the GPU that belong in the CPU's memory."""
        for term, node in zip(graph.terms[: graph.layout.roots], nodes, strict=False):
            self.results.setdefault(node, []).append(effects.outputs[term])
            self.fetched.update([node] if is_away(term.kind, self.device.name) else [])
        self.function = Function(params, tuple(self.results))

        numbers = {node: number for number, node in enumerate(self.results)}
        updates: dict[int, int] = {}
        for param, term in enumerate(self.params):
            if (
                written.get(term) in graph.places
                and term not in effects.kept
                and not is_away(term.kind, self.device.name)
            ):
                node = nodes[graph.places[written[term]]]
                if node.op not in (Ops.PARAM, Ops.RESULT):  # a loop works on a copy, which would be copied back
                    updates.setdefault(numbers[node], param)
        self.updates = tuple(updates.items())
        unread = (self.views[term].original for term in self.views.keys() - written.keys())
        steady = {id(tensor) for tensor in unread if guards.is_held(tensor)} - set(trace.experience.unsteady)
        constants = {
            number: term if term.buffer is not None else self.views[term].original._term
            for number, term in enumerate(self.params)
            if term.buffer is not None or (term in self.views and id(self.views[term].original) in steady)
        }
        self.constants = frozenset(constants.keys() - _left_in_files(constants))

    def finish(self, options: Options, give_up: Callable[[Handle], None]) -> Entry:
        """Compile. `give_up` is told of each constant that turns out to keep changing."""
        source, effects = self.source, self.effects
        if given := options.passes:
            options = revised(options)
            now = source.call(revised_passes, source.constant(given))
            source.miss_if(f"{now} is not {source.constant(options.passes)}")
        arguments = [self._argument(term) for term in self.params]
        scalars, sizes = self.graph.bindings(self.varying)
        arguments += map(source.constant, scalars)
        updated = {result: self.views[self.params[param]] for result, param in self.updates}
        settings = options, self.updates, self.constants, self.device.name
        code = self.trace.experience.families.compile(self.function, *settings) if self.results else None
        if code and code.allowance:
            source.miss_if(f"not next({source.constant(code.allowance)}, False)")
        self._take_draws()
        for term in self.passed:
            source.line(f"{effects.outputs[term]} = {self.inputs.get(term) or source.constant(term.buffer)}")
        if code:
            compiled, storage, sized = code.compiled, self.device.storage, self.guards.sized
            sizes |= code.sizes
            executable = compiled.bind(sizes | self.trace.sizes.extents.sizes)
            last = [self._prepare(compiled, executable, arguments, give_up)] if executable.prepared_bytes else []
            outputs = [" = ".join(variables) for variables in self.results.values()]
            for number, (node, variables) in enumerate(self.results.items()):
                if number not in updated:
                    source.line(f"{outputs[number]} = {sized(partial(_allocator, storage, node.dtype, node.shape))}()")
                    arguments.append(f"{variables[0]}.address")
            call = sized(lambda extents: compiled.bind(sizes | extents.sizes).call)
            self._call(f"{call}({listed(arguments + last)})", list(updated.values()))
            for number, view in updated.items():
                source.line(f"{outputs[number]} = {self.inputs[view.stand_in]}")
            for output, (node, variables) in zip(outputs, self.results.items(), strict=True):
                if node in self.fetched:
                    source.line(f"{output} = {source.call(copy_to, variables[0], repr(CPU))}")
        source.lines += effects.lines(list(updated.values()))
        if (draws := self.trace.scope.draws).seed is not None:
            source.line(source.call(generator.restart, str(draws.seed), str(draws.taken)))
        source.line(f"return {effects.result}")
        return source.compile()

    def _argument(self, term: Term) -> str:
        away = is_away(term.kind, self.device.name)
        if term in self.inputs:
            return self.inputs[term] + (".view()" if away else ".address") * (term in self.views)
        if term.buffer is None:  # a stand-in of another trace
            raise missing_value()
        buffer = copy_to(term.buffer, self.device.name) if away else term.buffer
        self.source.constant(buffer)
        return str(buffer.address)

    def _take_draws(self) -> None:
        source, trace = self.source, self.trace
        draws, key, counter = trace.scope.draws, self.inputs[trace.key], self.inputs[trace.counter]
        if draws.taken or trace.counter in self.params:
            source.line(f"{key}, {counter} = {source.call(generator.reserve, str(draws.taken))}")
            source.line(
                f"{key}, {counter} = {source.call(ctypes.c_uint64, key)}, {source.call(ctypes.c_uint64, counter)}"
            )

    def _prepare(
        self,
        compiled: engine.Compiled,
        executable: engine.Executable,
        arguments: list[str],
        give_up: Callable[[Handle], None],
    ) -> str:
        source = self.source
        terms = [self.params[number] for number in sorted(self.constants) if self.params[number] in self.views]
        tensors = [self.views[term].original for term in terms]
        prepared = source.constant(Prepared(compiled, executable, tensors, give_up, self.device.storage))
        buffers, current = [self.inputs[term] for term in terms], source.let(f"{prepared}.current")
        stale = [f"{current}[{place}] is not {buffer}" for place, buffer in enumerate(buffers)]
        refresh = f"{prepared}.refresh(({listed(buffers)}), {listed(arguments)})"
        source.line(f"if {' or '.join(stale) or f'{current}[0] is None'}: {current} = {refresh}")
        source.line(f"{prepared}.calls += 1")
        return f"{current}[{len(terms)}].address"

    def _call(self, call: str, updated: list[View]) -> None:
        """The call, as a writer if it updates anything: see `writing`."""
        source = self.source
        if not updated:
            source.line(call)
            return
        tensors = [source.name(view.original) for view in updated]
        terms, buffers = [self.guards.terms[v.start] for v in updated], [self.inputs[v.stand_in] for v in updated]
        states = list(zip(tensors, terms, buffers, strict=True))
        variables, writes = listed(terms + buffers), source.constant(writing.writes)
        thread = source.let(source.call(get_ident))
        moved = "".join(f" or {x}._term is not {term} or {term}.buffer is not {buffer}" for x, term, buffer in states)
        source.line(f"if {source.constant(writing.forks)}{moved}: {source.call(writing.wait_for_writers)}; continue")
        source.line("".join(f"{term}.buffer = " for term in terms) + "None")
        source.line(f"taken = [{variables}]; write = {thread}, taken; {writes}[:0] = [write]")
        source.line("try:")
        shared = f"sum(map({source.constant(getrefcount)}, taken)) > {writing.ALONE * len(terms)}"
        source.line(f"    if {shared} or {source.constant(Mapped)} in map(type, ({listed(buffers)})):")
        source.line(f"        try: {source.call(writing.unshare, 'taken', f'[{listed(tensors)}]')}")
        source.line(f"        finally: {variables}= taken")
        source.line(f"    {call}")
        source.line("finally:")
        for _, term, buffer in states:
            source.line(f"    {term}.buffer = {buffer}")
        source.line(f"    {writes}.remove(write)")
