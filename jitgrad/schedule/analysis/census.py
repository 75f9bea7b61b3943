"""How much a step of a plan computes and moves, given the run-time sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import evaluate, node_of, substitute
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.payloads import Index
from jitgrad.schedule.costs import OP_COSTS
from jitgrad.schedule.plan import BLOCK, Check, Group, Handwritten, Kernel, Repeat, Step, varies_by_block
from jitgrad.schedule.ranges import estimate, extent_of, nodes_of

_FREE = (Ops.CAST, Ops.BITCAST)


class Census(NamedTuple):
    flops: int
    """Floating-point operations. A multiply-add counts two, and a maths function one."""
    other_operations: int
    """About how many more it takes: on integers and booleans, and for the rest of each maths function or division."""
    traffic: Counter[UOp]
    """Bytes by buffer. An element counts once if it is read, and once if it is written. A group's scratch does not."""


def working_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps that take time, in the order in which they are linked: a loop gives way to its own, and checks go."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from working_steps((*step.condition.steps, *step.body.steps))
        elif not isinstance(step, Check):
            yield step


def kernels_of(step: Step) -> tuple[Kernel, ...]:
    return step.kernels if isinstance(step, Group) else (step,) if isinstance(step, Kernel) else ()


def census(step: Step, sizes: Mapping[str, int]) -> Census:
    if isinstance(step, Handwritten):
        (launch,) = step.body.src
        return Census(
            launch.arg.operations, 0, Counter({each: each.arg.size * each.dtype.itemsize for each in launch.src})
        )
    blocks = evaluate(step.blocks, sizes) if isinstance(step, Group) else 1
    flops, others, visits = 0, 0, Counter[tuple[Ops, UOp]]()
    for kernel in kernels_of(step):
        axes, known = nodes_of(kernel.body, Ops.RANGE), {**sizes, **{size.arg.name: n for size, n in kernel.given}}
        uneven = any(map(varies_by_block, axes))
        for block, times in ((block, 1) for block in range(blocks)) if uneven else [(0, blocks)]:
            extents = {axis: _value(extent_of(axis), known | {BLOCK: block}) for axis in axes}
            for own_flops, own_others, over in _arithmetic(kernel):
                count = times * math.prod(extents[axis] for axis in over)
                flops, others = flops + own_flops * count, others + own_others * count
            for access in kernel.accesses:
                visits[access.op, access.src[0]] += times * math.prod(extents[axis] for axis in access.src[1].ranges)
    if isinstance(step, Group) and step.turns and (total := evaluate(step.turns.total, sizes)):
        mean = total / -(-total // step.turns.at_once)
        flops, visits = int(flops * mean), Counter({access: int(count * mean) for access, count in visits.items()})
    traffic = Counter[UOp]()
    for (_, memory), count in visits.items():
        if memory in step.reads or memory in step.writes:
            traffic[memory] += min(count, _value(memory.arg.size, sizes)) * memory.dtype.itemsize
    return Census(flops, others, traffic)


def _arithmetic(kernel: Kernel) -> Iterator[tuple[int, int, frozenset[UOp]]]:
    """The FLOPs and the other operations that each node counts for, and the ranges that it is done over."""
    for node in kernel.nodes:
        if node.op in (Ops.FOLD, Ops.SCAN):
            on_floats = node.src[0].dtype.is_float
            yield on_floats, not on_floats, node.ranges.union(node.src[1:])
        elif node.op in ELEMENTWISE and node.op not in _FREE:
            on_floats = node.dtype.is_float
            yield on_floats * (2 if node.op is Ops.FMA else 1), OP_COSTS[node.op] - on_floats, node.ranges


def _value(extent: Index, sizes: Mapping[str, int]) -> int:
    """An extent that depends on another range counts as its greatest."""
    known = {node: sizes[node.arg.name] for node in nodes_of(node_of(extent), Ops.SIZE) if node.arg.name in sizes}
    return estimate(substitute(extent, known))
