"""Takes a trace. Gives the Function for the engine, and an entry: straight-line Python that makes one call of it."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable
from sys import getrefcount
from typing import Any

from jitgrad import engine
from jitgrad.cpu.memory import Buffer, allocator
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.settings import Options, current_options
from jitgrad.tensor import generator
from jitgrad.tensor.capture.effects import Effects
from jitgrad.tensor.capture.guards import Guards
from jitgrad.tensor.capture.source import Source, listed
from jitgrad.tensor.capture.trace import Trace
from jitgrad.tensor.eager import buffers_of
from jitgrad.tensor.handle import Handle, reforms
from jitgrad.tensor.mode import current_mode
from jitgrad.tensor.outline import Outline

Entry = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# Preparing costs about one call's packing, and makes whoever writes the tensor copy it. It takes a few calls to repay.
_WORTHWHILE_CALLS = 4
_STRIKES = 3

# The variable and the argument. Python may lend a variable to a call without counting it, but not an item of a list.
_ALONE = 2


class Prepared:
    """The work done on an entry's constants. Holding their buffers keeps those from being written in place, so a
    buffer's identity tells its contents."""

    __slots__ = ("calls", "current", "executable", "give_up", "strikes", "tensors")

    def __init__(self, executable: engine.Executable, tensors: list[Handle], give_up: Callable[[Handle], None]) -> None:
        self.executable, self.tensors, self.give_up = executable, tensors, give_up
        self.current: tuple[Any, ...] = (None,) * (len(tensors) + 1)
        """The buffer of each tensor, and then the prepared memory."""
        self.calls = _WORTHWHILE_CALLS
        self.strikes: Counter[int] = Counter()

    def refresh(self, buffers: tuple[Buffer, ...], *arguments: object) -> tuple[Buffer, ...]:
        if self.calls >= _WORTHWHILE_CALLS:
            self.strikes.clear()
        else:
            self.strikes.update(place for place, buffer in enumerate(buffers) if buffer is not self.current[place])
            for place in [place for place, count in self.strikes.items() if count >= _STRIKES]:
                self.give_up(self.tensors[place])
        memory = Buffer(dtypes.uint8, (self.executable.prepared_bytes,))
        assert self.executable.prepare is not None
        self.executable.prepare(*arguments, memory.address)
        current = self.current = (*buffers, memory)
        self.calls = 0
        return current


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
        guards = Guards(trace, source)
        self.views = {view.stand_in: view for view in trace.scope.views.values()}
        if any(
            isinstance(found.value, Handle) and guards.is_held(found.value) for found in trace.known.values()
        ) or any(guards.is_held(view.original) for view in self.views.values()):
            source.miss_if(f"{source.constant(reforms)}[0] != {reforms[0]}")
        self.inputs = guards.inputs | {trace.key: source.fresh(), trace.counter: source.fresh()}

        before, source.lines = source.lines, []
        effects = self.effects = Effects(trace, guards, source)
        effects.attach_recipes(self.inputs)
        self.after, source.lines = source.lines, before

        # A result that is an input needs no work, unless that input is written over or is not a Buffer.
        written = {view.stand_in for view, _ in effects.overwrites}
        self.results = [
            node
            for node in effects.outputs
            if node.op is not Ops.BUFFER or node in written or (node in self.inputs and node not in self.views)
        ]
        outline = self.outline = Outline(self.results)
        self.varying = trace.experience.variation(outline.structure).observe(outline.scalars)
        self.function = outline.close(range(len(self.results)), self.varying)
        self.params = [outline.nodes[place] for place in outline.inputs]
        numbers = {node: number for number, node in enumerate(self.params)}
        free = set() if outline.may_be_interrupted() else numbers.keys() - set(effects.kept)
        updates: dict[int, int] = {}
        for view, node in effects.overwrites:
            if view.stand_in in free and node.op is not Ops.BUFFER:
                updates.setdefault(outline.places[node], numbers[view.stand_in])
        self.updates = tuple(updates.items())
        steady = {
            node
            for node, view in self.views.items()
            if guards.is_held(view.original)
            and node not in written
            and id(view.original) not in trace.experience.unsteady
        }
        self.constants = frozenset(
            number for number, node in enumerate(self.params) if node in steady or _fixed_buffer(node) is not None
        )

    def finish(self, options: Options, give_up: Callable[[Handle], None]) -> Entry:
        """Compile. `give_up` is told of each constant that turns out to keep changing."""
        source, effects = self.source, self.effects
        arguments = [self._argument(node) for node in self.params]
        scalars, sizes = self.outline.bindings(self.varying)
        arguments += map(source.constant, scalars)
        self._take_draws()
        for node in effects.outputs.keys() - set(self.results):
            source.line(f"{effects.outputs[node]} = {self.inputs.get(node) or source.constant(node.arg)}")
        if self.results:
            executable = engine.compile_function(self.function, options, self.updates, self.constants).bind(sizes)
            last = [self._prepare(executable, arguments, give_up)] if executable.prepared_bytes else []
            updated = dict(self.updates)
            for number, node in enumerate(self.results):
                if number not in updated:
                    source.line(f"{effects.outputs[node]} = {source.call(allocator(node.dtype, node.shape))}")
                    arguments.append(f"{effects.outputs[node]}.address")
            self._call(source.call(executable.call, *arguments, *last))
        source.lines += self.after
        if (draws := self.trace.scope.draws).seed is not None:
            source.line(source.call(generator.restart, str(draws.seed), str(draws.taken)))
        source.line(f"return {effects.result}")
        return source.compile()

    def _argument(self, node: UOp) -> str:
        if node in self.inputs:
            return self.inputs[node] + ".address" * (node in self.views)
        buffer = _fixed_buffer(node) or node.arg  # a stand-in of another trace has no address, and says so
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

    def _prepare(self, executable: engine.Executable, arguments: list[str], give_up: Callable[[Handle], None]) -> str:
        source = self.source
        nodes = [self.params[number] for number in sorted(self.constants) if self.params[number] in self.views]
        prepared = source.constant(Prepared(executable, [self.views[node].original for node in nodes], give_up))
        buffers, current = [self.inputs[node] for node in nodes], source.let(f"{prepared}.current")
        stale = [f"{current}[{place}] is not {buffer}" for place, buffer in enumerate(buffers)]
        refresh = f"{prepared}.refresh(({listed(buffers)}), {listed(arguments)})"
        source.line(f"if {' or '.join(stale) or f'{current}[0] is None'}: {current} = {refresh}")
        source.line(f"{prepared}.calls += 1")
        return f"{current}[{len(nodes)}].address"

    def _call(self, call: str) -> None:
        source = self.source
        if not self.updates:
            source.line(call)
            return
        nodes = [self.params[param] for _, param in self.updates]
        tensors, buffers = [source.name(self.views[node].original) for node in nodes], [self.inputs[x] for x in nodes]
        pairs = list(zip(tensors, buffers, strict=True))
        # Threads change hands only at calls, so the test and the withholding are one step. Readers then wait.
        moved = " or ".join(f"{tensor}._buffer is not {buffer}" for tensor, buffer in pairs)
        source.line(f"while {moved}: {listed(buffers)}= {source.call(buffers_of, *tensors)}")
        source.line("".join(f"{tensor}._buffer = " for tensor in tensors) + "None")
        source.line("try:")
        for tensor, buffer in pairs:
            source.line(f"    {tensor}._node = None")
            references = source.call(getrefcount, f"[{buffer}][0]")
            source.line(f"    if {references} > {_ALONE}: {buffer} = {source.call(_copy, buffer)}")
        source.line(f"    {call}")
        source.line("finally:")
        for tensor, buffer in pairs:
            source.line(f"    {tensor}._buffer = {buffer}; {tensor}._node = None")
        for (result, _), buffer in zip(self.updates, buffers, strict=True):
            source.line(f"{self.effects.outputs[self.results[result]]} = {buffer}")


def _fixed_buffer(node: UOp) -> Buffer | None:
    """The data of an input that the trace itself made."""
    buffer = node.value or node.arg
    return buffer if isinstance(buffer, Buffer) else None


def _copy(buffer: Buffer) -> Buffer:
    return Buffer.from_numpy(buffer.view(), buffer.dtype)
