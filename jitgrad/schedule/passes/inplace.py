"""Writing in place: a result takes over the buffer that it replaces, once every reader of the old value has run."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE
from jitgrad.ir.uop import sink
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.plan import Kernel, Plan, Step, may_fail, spill
from jitgrad.schedule.ranges import dense_offset, extent_of, load, nodes_of, store_copy


def copied(step: Step) -> tuple[UOp, UOp] | None:
    """The source and destination of a kernel that only copies one whole buffer to another."""
    if isinstance(step, Kernel) and len(step.body.src) == 1 and not step.is_ordered:
        destination, index, value, mask, *axes = step.body.src[0].src
        if mask is TRUE and value.op is Ops.LOAD and value.src[1:] == (index, TRUE):
            sizes = {destination.arg.size, value.src[0].arg.size, extent_of(axes[0]) if axes else 1}
            if len(axes) <= 1 and len(sizes) == 1 and value is load(value.src[0], dense_offset(axes)):
                return value.src[0], destination
    return None


def drop_copies(plan: Plan) -> Plan:
    """A scatter or a loop starts from a copy. Where nothing reads the original afterwards, it takes the original."""
    steps = list(_reads_before_copies(plan))
    last_use = {memory: place for place, step in enumerate(steps) for memory in step.reads | step.writes}
    first_use = {memory: place for place, step in reversed(list(enumerate(steps))) for memory in step.writes}
    fixed = {*plan.inputs, *plan.outputs}
    renamed: dict[UOp, UOp] = {}
    kept: list[Step] = []
    for place, step in reversed(list(enumerate(steps))):
        copy = copied(step)
        if copy and copy[0] not in fixed and last_use[copy[0]] == place == first_use[copy[1]]:
            renamed[copy[0]] = renamed.get(copy[1], copy[1])
        else:
            kept.append(step.renamed(renamed))
    return plan.with_steps(reversed(kept))


def _reads_before_copies(plan: Plan) -> Iterator[Step]:
    """Send a scatter's values through a temporary if they come from what it overwrites, as in `x[1:] = x[:-1]`.

    So too if they come from what another overwrites, since each of the two might have to wait for the other.
    """
    steps, pairs = list(plan.steps), dict(plan.updates)
    tables = {copy[0] for step in steps if (copy := copied(step))}.intersection(pairs.values())
    for place, step in enumerate(steps):
        if isinstance(step, Kernel) and (copy := copied(step)):
            (old, new), scatter = copy, steps[place + 1] if place + 1 < len(steps) else None
            is_kept = old in plan.inputs and old not in pairs.values()
            endangered = tables if old in tables else set() if is_kept else {old}
            if isinstance(scatter, Kernel) and scatter.writes == {new} and scatter.reads & endangered:
                early, steps[place + 1] = _through_temporary(scatter, scatter.body.src[0], plan)
                yield early
            step = replace(step, alone=pairs.get(new) is old)
        yield step


def _through_temporary(kernel: Kernel, written: UOp, plan: Plan) -> tuple[Kernel, Kernel]:
    """A kernel that leaves the values of one of its stores in a new buffer, and another that stores them from there."""
    memory, index, value, *rest = written.src
    others = [each for each in kernel.body.src if each is not written]
    kept = written.bound_ranges if others else value.ranges
    spilled, read = spill(value, [axis for axis in Axes(kernel).in_memory_order if axis in kept], plan)
    reason = "it is read from the buffer that it is written to"
    early = replace(kernel, body=sink([*others, spilled]), reason=reason, alone=True)
    return early, Kernel.of(written.replace(src=(memory, index, read, *rest)), like=kernel)


def _reads_apart(plan: Plan, unchanged: set[Step]) -> Iterator[Step]:
    """Part what reads an input from what writes a piece of its copy, as the second half of a swap of two rows does."""
    originals = {new: old for step in unchanged for old in step.reads for new in step.writes}
    for step in plan.steps:
        later: list[Step] = []
        for written in step.body.src if isinstance(step, Kernel) and step not in unchanged else ():
            if isinstance(step, Kernel) and originals.get(written.src[0]) in step.reads:
                step, late = _through_temporary(step, written, plan)
                later.append(late)
        yield from (step, *later)


def update_in_place(plan: Plan) -> Plan:
    """Make each updated output its input, by ordering the steps; where no order allows it, copy it there at the end."""
    if not plan.updates:
        return plan
    pairs = dict(plan.updates)
    unchanged = {step for step in plan.steps if (copy := copied(step)) and pairs.get(copy[1]) is copy[0]}
    order = _order(list(_reads_apart(plan, unchanged)), pairs, unchanged)
    steps = [step.renamed(pairs) for step in order if not (step in unchanged and next(iter(step.writes)) in pairs)]
    for output, old in plan.updates:
        if output not in pairs:
            copy_back = store_copy(old, output)
            steps.append(Kernel.of(copy_back, reason="it takes its new value only now that nothing needs the old"))
    updated = {output for output, _ in plan.updates}
    return replace(plan.with_steps(steps), outputs=tuple(o for o in plan.outputs if o not in updated), updates=())


def _overwrites_safely(step: Step, output: UOp, old: UOp) -> bool:
    """Whether a step reads each element of `old` only where it writes that element of `output`."""
    if old not in step.reads:
        return True
    if not isinstance(step, Kernel) or step.is_ordered or any(old in nodes_of(node, Ops.MEMORY) for node in step.folds):
        return False
    written = [each for each in step.body.src if each.src[0] is output]
    sweeps = {frozenset(e.bound_ranges) for e in step.body.src if e in written or old in nodes_of(e, Ops.MEMORY)}
    same_sweep = len(sweeps) == 1
    return (
        same_sweep and len(written) == 1 and all(e.src[1] is written[0].src[1] for e in step.loads if e.src[0] is old)
    )


def _order(steps: Sequence[Step], pairs: dict[UOp, UOp], unchanged: set[Step]) -> list[Step]:
    """The steps, with each write of an output held back until its input's readers and all checks have run.

    Pairs for which that cannot be done are removed from `pairs`.
    """
    readers: dict[UOp, set[int]] = defaultdict(set)
    for place, step in enumerate(steps):
        for memory in step.reads:
            readers[memory].add(place)
        for output in step.writes & pairs.keys():
            if not _overwrites_safely(step, output, pairs[output]) or may_fail(step):
                del pairs[output]
    checks = {place for place, step in enumerate(steps) if may_fail(step)}

    def obstacles(place: int) -> dict[UOp, int]:
        outputs = () if steps[place] in unchanged else steps[place].writes & pairs.keys()
        waits = {output: (readers[pairs[output]] - {place}) or checks for output in outputs}
        return {output: max(others) for output, others in waits.items() if others}

    waiting, followers = _dependencies(steps)
    ready = [place for place, count in enumerate(waiting) if count == 0]
    held: dict[int, list[int]] = defaultdict(list)
    order: list[Step] = []
    while len(order) < len(steps):
        if not ready:  # the steps that remain wait for one another, so the first gives up its place
            obstacle = min(held, key=lambda key: min(held[key]))
            ready = sorted(held.pop(obstacle))
            for output in obstacles(ready[0]):
                del pairs[output]
        place = heapq.heappop(ready)
        if found := obstacles(place):
            held[max(found.values())].append(place)
            continue
        order.append(steps[place])
        checks.discard(place)
        for memory in steps[place].reads:
            readers[memory].discard(place)
        for follower in followers[place]:
            waiting[follower] -= 1
        for freed in [*held.pop(place, ()), *(follower for follower in followers[place] if waiting[follower] == 0)]:
            heapq.heappush(ready, freed)
    return order


def _dependencies(steps: Sequence[Step]) -> tuple[list[int], list[list[int]]]:
    """How many steps each must wait for, and which wait for it. Reads, writes and checks are the effects."""
    writer: dict[UOp, int] = {}
    readers: dict[UOp, list[int]] = defaultdict(list)
    last_check: list[int] = []
    waiting: list[int] = []
    followers: list[list[int]] = [[] for _ in steps]
    for place, step in enumerate(steps):
        before = {writer[memory] for memory in step.reads | step.writes if memory in writer}.union(last_check)
        for memory in step.writes:
            before.update(readers.pop(memory, ()))
            writer[memory] = place
        for memory in step.reads - step.writes:
            readers[memory].append(place)
        last_check = [place] if may_fail(step) else last_check
        waiting.append(len(before))
        for other in before:
            followers[other].append(place)
    return waiting, followers
