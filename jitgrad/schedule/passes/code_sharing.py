"""Kernels that differ only in where they start in their buffers become one kernel, which is told the starts.

A Python loop over `x[t]`, or a `stack` of many parts, would otherwise compile a kernel for each step.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import index_of, node_of, size, terms_of
from jitgrad.ir.payloads import Index
from jitgrad.ir.resizing import bits_of, carrier, from_bits
from jitgrad.ir.target import Target
from jitgrad.schedule.costs import MAX_NODES, length_of
from jitgrad.schedule.plan import Kernel, Plan, Step, varies_by_block
from jitgrad.schedule.ranges import with_accesses

MIN_FAMILY = 4
"""Fewer kernels than this keep their constants, which prove more about their masks."""


def share_starts(plan: Plan, target: Target) -> Plan:
    if target.is_gpu or len(plan.steps) < MIN_FAMILY:  # a GPU's wide accesses need constant starts
        return plan
    families: dict[UOp, list[tuple[Kernel, dict[UOp, int]]]] = defaultdict(list)
    for kernel in _alike(plan, lambda kernel: tuple(_starts(kernel).values()), MIN_FAMILY):
        starts = _starts(kernel)
        form = _shifted(kernel, {memory: -start for memory, start in starts.items() if start})
        families[form.canonical()[0].body].append((kernel, starts))
    shared: dict[Step, Kernel] = {}
    for family in families.values():
        if len({tuple(starts.values()) for _, starts in family}) >= MIN_FAMILY:
            columns = list(zip(*(starts.values() for _, starts in family), strict=True))
            shared.update((kernel, _taking_starts(kernel, starts, columns)) for kernel, starts in family)
    return plan.with_steps(shared.get(step, step) for step in plan.steps)


def share_constants(plan: Plan, target: Target) -> Plan:
    """The same for kernels that differ only in their floats, where that spares a long kernel's compile."""
    if target.is_gpu or len(plan.steps) < MIN_FAMILY:
        return plan
    families: dict[UOp, list[tuple[Kernel, tuple[UOp, ...]]]] = defaultdict(list)
    for kernel in _alike(plan, _floats, 2):
        families[_taking_constants(kernel, _floats(kernel)).canonical()[0].body].append((kernel, _floats(kernel)))
    shared: dict[Step, Kernel] = {}
    for family in families.values():
        spared = len({floats for _, floats in family}) - 1
        if spared * sum(map(length_of, family[0][0].nodes)) >= MAX_NODES:
            varying = [len(set(column)) > 1 for column in zip(*(floats for _, floats in family), strict=True)]
            shared.update(
                (kernel, _taking_constants(kernel, [*compress(floats, varying)])) for kernel, floats in family
            )
    return plan.with_steps(shared.get(step, step) for step in plan.steps)


def _alike(plan: Plan, trait: Callable[[Kernel], Hashable], fewest: int) -> Iterator[Kernel]:
    """Kernels with buffers like enough others' that differ in a trait. This is quick to tell, and rules out most."""
    similar: dict[Hashable, list[Kernel]] = defaultdict(list)
    for step in plan.steps:
        if isinstance(step, Kernel):
            similar[tuple(each.src[0].arg.size for each in (*step.loads, *step.body.src))].append(step)
    for kernels in similar.values():
        if len(kernels) >= fewest and len(set(map(trait, kernels))) >= fewest:
            yield from (kernel for kernel in kernels if not varies_by_block(kernel.body))


def _floats(kernel: Kernel) -> tuple[UOp, ...]:
    return tuple(node for node in kernel.nodes if node.op is Ops.CONST and node.dtype.is_float)


def _taking_constants(kernel: Kernel, constants: Sequence[UOp]) -> Kernel:
    sizes = {constant: carrier(f"%constant{number}") for number, constant in enumerate(constants)}
    body = kernel.body.substitute({constant: from_bits(bits, constant.dtype) for constant, bits in sizes.items()})
    return replace(kernel, body=body, given=(*kernel.given, *((bits, bits_of(each)) for each, bits in sizes.items())))


def _starts(kernel: Kernel) -> dict[UOp, int]:
    """For each buffer, in order of use, the constant in its first access."""
    starts = dict.fromkeys((node for node in kernel.nodes if node.op is Ops.MEMORY), 0)
    for access in reversed(kernel.accesses):
        starts[access.src[0]] = terms_of(index_of(access.src[1])).get((), 0)
    return starts


def _taking_starts(kernel: Kernel, starts: Mapping[UOp, int], columns: Sequence[Sequence[int]]) -> Kernel:
    """`columns` has, for each buffer, where each kernel of the family starts in it."""
    shifts: dict[UOp, Index] = {}
    given: list[tuple[UOp, int]] = []
    for number, ((memory, start), column) in enumerate(zip(starts.items(), columns, strict=True)):
        least = min(column)
        if step := math.gcd(*(each - least for each in column)):
            steps = size(f"%start{number}", 0, (max(column) - least) // step)
            shifts[memory] = least + steps * step - start
            given.append((node_of(steps), (start - least) // step))
    return replace(_shifted(kernel, shifts), given=tuple(given))


def _shifted(kernel: Kernel, shifts: Mapping[UOp, Index]) -> Kernel:
    def shifted(access: UOp, src: list[UOp]) -> list[UOp]:
        return [src[0], node_of(index_of(src[1]) + shifts.get(src[0], 0)), *src[2:]]

    return replace(kernel, body=with_accesses(kernel.body, shifted)) if shifts else kernel
