"""Takes a call. Gives a run of it in the interpreter, at one level, that pauses after each operation."""

from __future__ import annotations

import itertools
import string
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.engine.pipeline import build_tiles
from jitgrad.explore.inputs import inputs_of, sizes_of
from jitgrad.explore.labels import code_of, place_of
from jitgrad.explore.lowering import Lowering
from jitgrad.ir import Ops, UOp
from jitgrad.ir.interpreter.arrays import Computed, concrete, extent_of
from jitgrad.ir.interpreter.graph import step_graph
from jitgrad.ir.interpreter.kernel import step_kernel
from jitgrad.ir.interpreter.numbers import Array, from_storage
from jitgrad.ir.interpreter.tiles import step_tiles
from jitgrad.ir.printer import format_graph, format_payload, format_type, operation_name, value_names
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.uop import Origin
from jitgrad.schedule.analysis.naming import kernel_name
from jitgrad.schedule.plan import BLOCK, Check, Group, Handwritten, Kernel, Plan, Repeat
from jitgrad.tensor.transforms.jit import drafted

_SILENT = (Ops.CONST, Ops.SINK)
_SHOWN_ELEMENTS = 32  # a larger array shows only its corners


def has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value).any())


@dataclass(frozen=True, eq=False, repr=False)
class Stop:
    """An operation that has just been carried out. Its `repr` shows all of it."""

    node: UOp
    name: str
    """What the listing calls the value, or the memory that is stored to. Inside a loop or a kernel others have none."""
    operands: dict[str, Array]
    """Each under its name, or else under a letter."""
    value: Any
    """An array. A loop or a handwritten kernel has a list of them, and a barrier None."""
    lines: tuple[Origin, ...]
    """The user's line, or below the graph level those that the kernel comes from."""
    kernel: str = ""

    @property
    def operation(self) -> str:
        """Its name in listings, such as `log` or `Softmax`."""
        return operation_name(self.node)

    @property
    def makes_nan(self) -> bool:
        """Whether the value has a NaN that was neither in an operand nor read from memory."""
        is_computed = self.node.op not in (Ops.LOAD, Ops.RESULT)
        return is_computed and has_nan(self.value) and not any(map(has_nan, self.operands.values()))

    def __repr__(self) -> str:
        return "\n    ".join(self._lines())

    def _lines(self) -> list[str]:
        node = self.node
        memory = [_memory_name(node)] if node.op in (Ops.LOAD, Ops.STORE) else []
        call = f"{self.operation}({', '.join([*memory, *self.operands, *format_payload(node)])})"
        head = call if memory or not self.name else f"{self.name}: {format_type(node)} = {call}"
        arrays = {**self.operands, **({} if node.op is Ops.STORE else {"result": self.value})}
        return [
            head + f" in kernel {self.kernel}" * bool(self.kernel),
            *(f"at {place_of(line)}: {code_of(line)}".rstrip(": ") for line in self.lines),
            *(_shown(name, array) for name, array in arrays.items() if isinstance(array, np.ndarray)),
        ]


def _shown(name: str, array: Array) -> str:
    text = np.array2string(array, threshold=_SHOWN_ELEMENTS, edgeitems=2, precision=5, prefix=f"{name} = ")
    return textwrap.indent(f"{name} = {text}", "    ").lstrip()


def _memory_name(access: UOp) -> str:
    memory = access.src[0]
    while memory.op is Ops.AFTER:
        memory = memory.src[0]
    return format_payload(memory)[0]


def _letters() -> Iterator[str]:
    return itertools.chain(string.ascii_lowercase, (f"a{number}" for number in itertools.count()))


def _distinct(names: list[str]) -> list[str]:
    """A name that is missing or used again gives way to a letter."""
    taken: dict[str, None] = {}
    letters = (letter for letter in _letters() if letter not in taken)
    for name in names:
        taken[name if name and name not in taken else next(letters)] = None
    return list(taken)


class GraphRun:
    """The function as it was traced, before any pass."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with drafted(function, args, kwargs) as draft:
            self.roots, self.sizes, self.inputs = draft.function.results, sizes_of(draft), inputs_of(draft)
        self.values: dict[UOp, Any] = {
            node: from_storage(each.read(), node.dtype) for node, each in self.inputs.items()
        }
        self.names = value_names(self.roots)
        self.nodes = {each.name: node for node, each in self.inputs.items()}
        self.nodes |= {name: node for node, name in self.names.items() if node.op is not Ops.CONST}
        self.results: list[Array] | None = None

    def stops(self) -> Iterator[Stop]:
        for node, operands, value in step_graph(self.roots, self.values, self.sizes):
            if node.op in _SILENT:
                continue
            arrays = [] if any(isinstance(operand, list) for operand in operands) else operands
            names = [self._name(source, array) for source, array in zip(node.src, arrays, strict=False)]
            named = dict(zip(_distinct(names), arrays, strict=True))
            yield Stop(node, self._name(node, value), named, value, (node.origin,) if node.origin else ())
        self.results = [np.array(self.values[root]) for root in self.roots]

    def _name(self, node: UOp, value: Any) -> str:
        """A loop's body may have a node that is also outside it, with another value."""
        if node.op is Ops.CONST or self.values.get(node) is not value:
            return ""
        return self.inputs[node].name if node in self.inputs else self.names.get(node, "")

    def value(self, name: str) -> Any:
        if name not in self.nodes:
            raise KeyError(f"no input or value is named {name!r}; listing() shows the names")
        if self.nodes[name] not in self.values:
            raise KeyError(f"{name} has not been computed yet")
        return self.values[self.nodes[name]]

    def listing(self) -> str:
        inputs = (f"# {self.names[node]} is {each.name}" for node, each in self.inputs.items() if node in self.names)
        return "\n".join([*inputs, format_graph(self.roots)])


class PlanRun:
    """The compiled kernels, at the schedule level or as tiles."""

    def __init__(self, lowering: Lowering, as_tiles: bool) -> None:
        self.lowering, self.as_tiles, self.sizes = lowering, as_tiles, lowering.sizes
        pairs = list(zip(lowering.plan.inputs, lowering.inputs.values(), strict=True))
        self.memory = {buffer: each.read().ravel() for buffer, each in pairs}
        """That of the plan which is running, since a loop's body numbers its own."""
        self.inputs = {each.name: (buffer, self.memory[buffer]) for buffer, each in pairs}
        self.tiles: dict[Kernel, TileKernel] = {}
        self.results: list[Array] | None = None

    def stops(self) -> Iterator[Stop]:
        plan, job, memory = self.lowering.plan, self.lowering.job, self.memory
        yield from self._plan(plan, memory)
        updates, fresh = dict(job.updates), iter(plan.outputs)
        self.results = []
        for number, result in enumerate(job.function.results):
            stored = memory[plan.inputs[updates[number]] if number in updates else next(fresh)]
            self.results.append(from_storage(stored, result.dtype).reshape(concrete(result.shape, self.sizes)))

    def _plan(self, plan: Plan, memory: dict[UOp, Array]) -> Iterator[Stop]:
        self._allocate(plan.outputs, memory)
        for step in (*plan.preparation, *plan.steps):
            self.memory = memory
            self._allocate(step.reads | step.writes, memory)
            if isinstance(step, Check):
                if not memory[step.flag].all():
                    raise IndexError(step.message)
            elif isinstance(step, Repeat):
                yield from self._repeat(step, [memory[operand] for operand in step.operands])
            elif isinstance(step, Group):
                self._allocate(step.local, memory)
                blocks, turns, rounds = range(extent_of(step.blocks, self.sizes)), step.turns, 1
                if turns:
                    rounds = min(turns.at_once, extent_of(turns.total, self.sizes) - int(memory[turns.counter][0]))
                for block, _, kernel in itertools.product(blocks, range(rounds), step.kernels):
                    yield from self._kernel(kernel, {**self.sizes, BLOCK: block})
            elif isinstance(step, Kernel):
                yield from self._kernel(step, self.sizes)
            else:
                raise ValueError("debug: a collective needs the other ranks, so the interpreter cannot run it")
        self.memory = memory

    def _allocate(self, buffers: tuple[UOp, ...] | frozenset[UOp], memory: dict[UOp, Array]) -> None:
        for buffer in buffers:
            if buffer not in memory:
                memory[buffer] = np.zeros(extent_of(buffer.arg.size, self.sizes), buffer.dtype.storage)

    def _repeat(self, loop: Repeat, operands: list[Array]) -> Iterator[Stop]:
        while True:
            tested = dict(zip(loop.condition.inputs, operands, strict=True))
            yield from self._plan(loop.condition, tested)
            if not tested[loop.condition.outputs[0]].all():
                return
            yield from self._plan(loop.body, dict(zip(loop.body.inputs, operands, strict=True)))

    def _kernel(self, kernel: Kernel, sizes: Mapping[str, int]) -> Iterator[Stop]:
        assert kernel.schedule is not None
        name, lines = kernel_name(kernel.body, kernel.schedule), tuple(sorted(kernel.origins))
        given = {size.arg.name: value for size, value in kernel.given}
        for node, operands, value in self._computed(kernel, {**sizes, **given}):
            if node.op not in _SILENT:
                roles = _ROLES.get(node.op) or _letters()
                stored = _memory_name(node) if node.op is Ops.STORE else ""
                yield Stop(node, stored, dict(zip(roles, operands, strict=False)), value, lines, name)

    def _computed(self, kernel: Kernel, sizes: Mapping[str, int]) -> Iterator[Computed]:
        if not self.as_tiles and not isinstance(kernel, Handwritten):  # which exists only as tiles
            return step_kernel(kernel.body, self.memory, sizes)
        if kernel not in self.tiles:
            self.tiles[kernel] = build_tiles(kernel, self.lowering.job.target, self.lowering.job.options)
        return step_tiles(self.tiles[kernel], self.memory, sizes)

    def value(self, name: str) -> Array:
        buffers = {format_payload(buffer)[0]: (buffer, array) for buffer, array in self.memory.items()}
        if (found := buffers.get(name) or self.inputs.get(name)) is None:
            raise KeyError(f"no input or memory in use so far is named {name!r}; listing() shows the names")
        return from_storage(found[1], found[0].dtype).copy()

    def listing(self) -> str:
        return self.lowering.schedule()


_ROLES = {Ops.LOAD: ("index", "mask"), Ops.STORE: ("index", "value", "mask")}
