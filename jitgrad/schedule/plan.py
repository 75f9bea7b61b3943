"""A function at the schedule level: steps in order, over flat buffers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.affine import node_of, upper
from jitgrad.ir.payloads import Index, Memory, Shape, Transfer, Write
from jitgrad.ir.uop import Origin, sink
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.ranges import dense_offset, load, nodes_of, point_count, reindex, store


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` is a SINK of STOREs. Its loads see memory as it was before the kernel."""

    body: UOp
    origins: frozenset[Origin] = frozenset()
    reason: str = ""
    """Why its result is stored and not fused into what reads it."""
    schedule: Schedule | None = None
    alone: bool = False
    """Whether it must stay a kernel of its own, for the sake of a write in place or of its order through memory."""
    given: tuple[tuple[UOp, int], ...] = ()
    """SIZE nodes in the body with known values, which are passed in only so that other kernels can share its code."""
    joined_reasons: tuple[tuple[UOp, str], ...] = ()
    """The buffers of the kernels that have joined it, each with its own `reason`."""

    @staticmethod
    def of(*stores: UOp, like: Kernel | None = None, reason: str = "") -> Kernel:
        if like is None:
            return Kernel(sink(stores), reason=reason)
        return Kernel(sink(stores), like.origins, reason or like.reason, given=like.given)

    @cached_property
    def nodes(self) -> list[UOp]:
        return self.body.toposort()

    @cached_property
    def loads(self) -> list[UOp]:
        return [node for node in self.nodes if node.op is Ops.LOAD]

    @cached_property
    def accesses(self) -> list[UOp]:
        """Its loads, and then its stores."""
        return [*self.loads, *self.body.src]

    @cached_property
    def folds(self) -> list[UOp]:
        return [node for node in self.nodes if node.op is Ops.FOLD]

    @cached_property
    def reads(self) -> frozenset[UOp]:
        return frozenset(load.src[0] for load in self.loads)

    @cached_property
    def writes(self) -> frozenset[UOp]:
        return frozenset(store.src[0] for store in self.body.src)

    @cached_property
    def is_ordered(self) -> bool:
        """Whether it scans, or scatters to places that may collide."""
        return any(store.arg != Write() for store in self.body.src) or any(n.op is Ops.SCAN for n in self.nodes)

    @property
    def reasons(self) -> dict[UOp, str]:
        """Why each buffer that it writes is stored."""
        joined = dict(self.joined_reasons)
        return {memory: joined.get(memory, self.reason) for memory in by_number(self.writes)}

    def renamed(self, buffers: Mapping[UOp, UOp]) -> Kernel:
        if (self.reads | self.writes).isdisjoint(buffers):
            return self
        body, schedule = reindex(self.body, buffers), self.schedule and self.schedule.over(buffers)
        joined = tuple((buffers.get(memory, memory), reason) for memory, reason in self.joined_reasons)
        return replace(self, body=body, schedule=schedule, joined_reasons=joined)

    def canonical(self) -> tuple[Kernel, dict[UOp, UOp]]:
        """This kernel with its buffers numbered in order of use, so equal kernels are one node; and the way back."""
        buffers = [node for node in self.nodes if node.op is Ops.MEMORY]
        names = {old: old.replace(arg=Memory(number, old.arg.size)) for number, old in enumerate(buffers)}
        return self.renamed(names), {new: old for old, new in names.items()}


@dataclass(frozen=True, eq=False)
class Handwritten(Kernel):
    """A user's tile kernel. `body` is a SINK of one KERNEL node, and its schedule has no loops."""

    @cached_property
    def reads(self) -> frozenset[UOp]:
        (launch,) = self.body.src
        inputs = len(launch.src) - len(launch.arg.results)
        return frozenset((*launch.src[:inputs], *(launch.src[inputs + number] for number in launch.arg.cleared)))

    @cached_property
    def writes(self) -> frozenset[UOp]:
        (launch,) = self.body.src
        return frozenset(launch.src[-len(launch.arg.results) :])


@dataclass(frozen=True, eq=False)
class Sealed:
    """Holds a handwritten kernel until the last pass, so that the others see only what it reads and writes."""

    kernel: Kernel

    @property
    def reads(self) -> frozenset[UOp]:
        return self.kernel.reads

    @property
    def writes(self) -> frozenset[UOp]:
        return self.kernel.writes

    def renamed(self, buffers: Mapping[UOp, UOp]) -> Sealed:
        return Sealed(self.kernel.renamed(buffers))


@dataclass(frozen=True, eq=False)
class Check:
    """Ends the call with an IndexError unless `flag` holds. No later step may run before it."""

    flag: UOp
    message: str
    writes: frozenset[UOp] = frozenset()

    @property
    def reads(self) -> frozenset[UOp]:
        return frozenset((self.flag,))

    def renamed(self, buffers: Mapping[UOp, UOp]) -> Check:
        return replace(self, flag=buffers.get(self.flag, self.flag))


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs `body`, which updates the first `carried` operands, while `condition` gives true. Both take `operands`."""

    operands: tuple[UOp, ...]
    carried: int
    condition: Plan
    body: Plan
    turns: Index | None = None
    """How often the condition holds, if that is known."""

    @property
    def reads(self) -> frozenset[UOp]:
        return frozenset(self.operands)

    @property
    def writes(self) -> frozenset[UOp]:
        return frozenset(self.operands[: self.carried])

    def renamed(self, buffers: Mapping[UOp, UOp]) -> Repeat:
        return replace(self, operands=tuple(buffers.get(operand, operand) for operand in self.operands))


@dataclass(frozen=True, eq=False)
class HostCall:
    """Python starts a transfer between ranks, or waits until one `finishes`. No later step may run before it."""

    transfer: Transfer
    source: UOp
    result: UOp
    finishes: bool = False

    @property
    def reads(self) -> frozenset[UOp]:
        return frozenset((self.source,))

    @property
    def writes(self) -> frozenset[UOp]:
        return frozenset((self.result,))

    @property
    def name(self) -> str:
        if self.transfer.kind == "agree":
            return f"agree on {self.transfer.label}"
        return f"{'finish' if self.finishes else 'start'} {self.transfer.kind}"

    def renamed(self, buffers: Mapping[UOp, UOp]) -> HostCall:
        return replace(self, source=buffers.get(self.source, self.source), result=buffers.get(self.result, self.result))


BLOCK = "%block"
"""The name of the run-time size that tells a group's kernels which block they work on."""


@dataclass(frozen=True)
class Turns:
    """Each block of a group goes round `at_once` times, or what is left of the `total` after those in `counter`."""

    counter: UOp
    at_once: int
    total: Index


@dataclass(frozen=True, eq=False)
class Group:
    """Runs `kernels` in turn for each of `blocks` blocks, which threads share out. Each has its own `local` buffers."""

    kernels: tuple[Kernel, ...]
    blocks: Index
    local: frozenset[UOp]
    turns: Turns | None = None

    @cached_property
    def reads(self) -> frozenset[UOp]:
        counter = frozenset([self.turns.counter] if self.turns else [])
        return counter.union(*(kernel.reads for kernel in self.kernels)) - self.local - self.writes

    @cached_property
    def writes(self) -> frozenset[UOp]:
        return frozenset().union(*(kernel.writes for kernel in self.kernels)) - self.local

    def renamed(self, buffers: Mapping[UOp, UOp]) -> Group:
        kernels = tuple(kernel.renamed(buffers) for kernel in self.kernels)
        turns = self.turns and replace(self.turns, counter=buffers.get(self.turns.counter, self.turns.counter))
        return Group(kernels, self.blocks, frozenset(buffers.get(each, each) for each in self.local), turns)


Step: TypeAlias = HostCall | Kernel | Sealed | Check | Repeat | Group


@dataclass(frozen=True, eq=False)
class Plan:
    """Buffers are MEMORY nodes. Those that are neither inputs nor outputs are temporary."""

    steps: tuple[Step, ...]
    inputs: tuple[UOp, ...]
    outputs: tuple[UOp, ...]
    updates: tuple[tuple[UOp, UOp], ...] = ()
    """Pairs of an output and the input that it must end up in."""
    constants: frozenset[UOp] = frozenset()
    """The inputs that seldom change."""
    preparation: tuple[Step, ...] = ()
    """Steps that depend on constants alone. What they write outlives the call."""
    coordinates: Mapping[UOp, Shape] = field(default_factory=dict)
    """Straight after rangeify, where each LOAD and STORE lies along its tensor's axes."""
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_buffer(self, dtype: DType, size: Index) -> UOp:
        return UOp(Ops.MEMORY, dtype, (), Memory(next(self.numbers), size))

    def with_steps(self, steps: Iterable[Step]) -> Plan:
        return replace(self, steps=tuple(steps))

    def expanded(self, parts_of: Callable[[Step], Iterable[Step]]) -> Plan:
        """The plan with any number of steps in place of each one."""
        return self.with_steps(part for step in self.steps for part in parts_of(step))

    def writer_counts(self) -> Counter[UOp]:
        """How many steps write each buffer."""
        return Counter(memory for step in self.steps for memory in step.writes)

    def kernels(self) -> Iterator[Kernel]:
        """All the kernels of a call, those in loops too."""
        for step in self.steps:
            if isinstance(step, Repeat):
                yield from itertools.chain(step.condition.kernels(), step.body.kernels())
            elif isinstance(step, Sealed):
                yield step.kernel
            elif not isinstance(step, Check | HostCall):
                yield from step.kernels if isinstance(step, Group) else (step,)


def unseal(plan: Plan) -> Plan:
    return plan.with_steps(step.kernel if isinstance(step, Sealed) else step for step in plan.steps)


def may_fail(step: Step) -> bool:
    """Whether the call can end in this step: by a bad index, by Ctrl-C in a loop, or by ranks that disagree."""
    return isinstance(step, Check | Repeat | HostCall)


def writes_only(step: Step, buffers: Set[UOp]) -> bool:
    """Whether a step writes some of these buffers, and no other."""
    return bool(step.writes) and step.writes <= buffers


def by_number(buffers: Iterable[UOp]) -> tuple[UOp, ...]:
    """A set's own order differs from one process to the next."""
    return tuple(sorted(buffers, key=lambda buffer: buffer.arg.number))


def arguments_of(body: UOp) -> list[UOp]:
    """A kernel's buffers, and then the run-time sizes that it needs."""
    return nodes_of(body, Ops.MEMORY) + nodes_of(body, Ops.SIZE)


def varies_by_block(value: UOp) -> bool:
    return any(node.arg.name == BLOCK for node in nodes_of(value, Ops.SIZE))


def spill(value: UOp, axes: list[UOp], plan: Plan) -> tuple[UOp, UOp]:
    """A store of `value` to a new buffer laid out in the order of `axes`, and the load that reads it back."""
    size = point_count(axes)
    memory = plan.new_buffer(value.dtype, upper(size) if varies_by_block(node_of(size)) else size)
    return store(memory, dense_offset(axes), value, axes), load(memory, dense_offset(axes))


Updates: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of the number of a function's result and that of the parameter which it is written over."""
