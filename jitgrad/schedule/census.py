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
from jitgrad.schedule.plan import BLOCK, Check, Group, Handwritten, Kernel, Repeat, Step, varies_by_block
from jitgrad.schedule.ranges import estimate, extent_of, nodes_of

_FREE = (Ops.CAST, Ops.BITCAST)


class Census(NamedTuple):
    flops: int
    """Floating-point operations. A multiply-add counts two, and a maths function one."""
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
            launch.arg.operations, Counter({each: each.arg.size * each.dtype.itemsize for each in launch.src})
        )
    blocks = evaluate(step.blocks, sizes) if isinstance(step, Group) else 1
    flops, visits = 0, Counter[tuple[Ops, UOp]]()
    for kernel in kernels_of(step):
        axes, known = nodes_of(kernel.body, Ops.RANGE), {**sizes, **{size.arg.name: n for size, n in kernel.given}}
        uneven = any(map(varies_by_block, axes))
        for block, times in ((block, 1) for block in range(blocks)) if uneven else [(0, blocks)]:
            extents = {axis: _value(extent_of(axis), known | {BLOCK: block}) for axis in axes}
            flops += times * sum(count * math.prod(map(extents.__getitem__, over)) for count, over in _sums(kernel))
            for access in (*kernel.loads, *kernel.body.src):
                visits[access.op, access.src[0]] += times * math.prod(extents[axis] for axis in access.src[1].ranges)
    traffic = Counter[UOp]()
    for (_, memory), count in visits.items():
        if memory in step.reads or memory in step.writes:
            traffic[memory] += min(count, _value(memory.arg.size, sizes)) * memory.dtype.itemsize
    return Census(flops, traffic)


def _sums(kernel: Kernel) -> Iterator[tuple[int, frozenset[UOp]]]:
    """The operations that each node of floating-point arithmetic counts for, and the ranges that it is done over."""
    for node in kernel.nodes:
        if node.op in (Ops.FOLD, Ops.SCAN) and node.src[0].dtype.is_float:
            yield 1, node.ranges.union(node.src[1:])
        elif node.dtype.is_float and node.op in ELEMENTWISE and node.op not in _FREE:
            yield 2 if node.op is Ops.FMA else 1, node.ranges


def _value(extent: Index, sizes: Mapping[str, int]) -> int:
    """An extent that depends on another range counts as its greatest."""
    known = {node: sizes[node.arg.name] for node in nodes_of(node_of(extent), Ops.SIZE) if node.arg.name in sizes}
    return estimate(substitute(extent, known))
