"""Keep attention's scores out of a GPU's memory: the kernel that weighs the values computes them itself.

It takes in the kernels that make its weights, and those that reduce them row by row, whose results it then stores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, index_of, lone_atom, node_of
from jitgrad.ir.uop import sink
from jitgrad.schedule.analysis.attention import Chain
from jitgrad.schedule.analysis.contraction import Contraction
from jitgrad.schedule.loops import Kind
from jitgrad.schedule.plan import Kernel, Plan, Step
from jitgrad.schedule.ranges import extent_of, new_range, nodes_of, points, reindex, store

MOST_ROUNDS = 6
"""The kernels between the first product and the last, in the longest gradient."""
_FEATURES = -1  # the number of a range that no kernel has


@dataclass(frozen=True)
class Chained:
    """`kernel` does the work of the kernels that wrote `scores` and `statistics`, and still writes the latter."""

    kernel: Kernel
    scores: frozenset[UOp]
    statistics: frozenset[UOp]


class Chainer:
    def __init__(self, plan: Plan) -> None:
        self.coordinates = dict(plan.coordinates)
        self.scores: dict[UOp, Kernel] = {}
        """The kernel of each buffer that holds a contraction, or elementwise work on such a buffer."""
        self.statistics: dict[UOp, Kernel] = {}
        """The kernel of each buffer that holds a reduction of scores, such as a row's maximum."""
        writers = plan.writer_counts()
        for step in plan.steps:
            if isinstance(step, Kernel) and self._is_plain(step) and writers[memory := step.body.src[0].src[0]] == 1:
                axes = set(step.body.src[0].bound_ranges)
                loads = [load for load in step.loads if load.src[0] in self.scores]
                if Contraction.find(step.body, axes) or any(load.ranges == axes for load in loads):
                    self.scores[memory] = step
                elif loads and step.folds:
                    self.statistics[memory] = step

    def _is_plain(self, kernel: Kernel) -> bool:
        written = kernel.body.src[0]
        if kernel.is_ordered or written.src[3] is not TRUE or written not in self.coordinates:
            return False
        return all(place == 0 or lone_atom(place) for place in self.coordinates[written])

    def chained(self, last: Kernel) -> Chained | None:
        found = None if last.is_ordered else Contraction.of_kernel(last.body)
        if found is None or len(found.reduced) != 1:
            return None
        tries = (self._through(last, weights.ranges, *found.reduced) for weights in found.operands)
        return next(filter(None, tries), None)

    def _through(self, last: Kernel, axes: frozenset[UOp], keys: UOp) -> Chained | None:
        """`axes` are the weights'."""
        body, scores, statistics = last.body, set[UOp](), set[UOp]()
        for _ in range(MOST_ROUNDS):
            values, stores = {}, []
            for load in nodes_of(body, Ops.LOAD):
                memory, rows = load.src[0], self.statistics.get(load.src[0])
                if load.ranges == axes and memory in self.scores and (value := self._read(self.scores, load, keys)):
                    values[load] = value
                    scores.add(memory)
                of_ours = load.ranges == axes - {keys} and rows and not rows.reads.isdisjoint(scores)
                if of_ours and (value := self._read(self.statistics, load, keys)):
                    values[load] = value
                    ranges = sorted(load.ranges, key=lambda axis: axis.arg)
                    stores += [store(memory, index_of(load.src[1]), value, ranges)] * (memory not in statistics)
                    statistics.add(memory)
            if not values:
                break
            body = sink((*reindex(body, values).src, *stores))
        if not scores or not (chain := Chain.find(body)) or not nodes_of(chain.weights, Ops.EXP):
            return None
        taken = (*(self.scores[memory] for memory in scores), *(self.statistics[memory] for memory in statistics))
        origins = last.origins.union(*(kernel.origins for kernel in taken))
        joined = tuple((memory, "a later kernel needs this reduction of the scores") for memory in statistics)
        chained = replace(last, body=body, origins=origins, joined_reasons=joined)
        return Chained(chained, frozenset(scores), frozenset(statistics))

    def _read(self, writers: dict[UOp, Kernel], load: UOp, keys: UOp) -> UOp | None:
        """What a load would give, as its writer computes it. A reduction of scores must be one over the keys."""
        kernel = writers[load.src[0]]
        (written,) = kernel.body.src
        if load.src[2] is not TRUE or load not in self.coordinates:
            return None
        places = zip(self.coordinates[written], self.coordinates[load], strict=True)
        names = {axis: node_of(place) for own, place in places if (axis := lone_atom(own))}
        is_product = Contraction.find(kernel.body, written.bound_ranges)
        for axis in (axis for node in kernel.folds for axis in node.bound_ranges):
            name = new_range(_FEATURES, extent_of(axis)) if is_product else keys
            if names.setdefault(axis, name) is not name or axis.src != name.src:
                return None
        if any(len(node.bound_ranges) > 1 for node in kernel.folds):
            return None
        for inner in (each for each in kernel.loads if each in self.coordinates):
            moved = (index_of(reindex(node_of(place), names)) for place in self.coordinates[inner])
            self.coordinates[reindex(inner, names)] = tuple(moved)
        return reindex(written.src[2], names)


def chain_kernels(plan: Plan, runs_well: Callable[[Kernel], bool]) -> Plan:
    """Only chains whose scores then need no memory at all are made."""
    if not any(node.op is Ops.EXP for step in plan.steps if isinstance(step, Kernel) for node in step.nodes):
        return plan
    chainer, chains = Chainer(plan), dict[Step, Chained]()
    for step in plan.steps:
        if isinstance(step, Kernel) and (found := chainer.chained(step)) and runs_well(found.kernel):
            chains[step] = found
            chainer.scores.pop(step.body.src[0].src[0], None)
            for memory in found.statistics:
                del chainer.statistics[memory]
    while chains:
        steps, needed = _still_needed(plan, chains)
        useless = [step for step, chain in chains.items() if not chain.scores.isdisjoint(needed)]
        if not useless:
            ordered = _after_their_writers(steps, {memory for c in chains.values() for memory in c.statistics})
            return plan.with_steps(ordered) if ordered else plan
        chains = {step: chain for step, chain in chains.items() if step not in useless}
    return plan


def _still_needed(plan: Plan, chains: dict[Step, Chained]) -> tuple[list[Step], set[UOp]]:
    """The steps with the chains in place and without those that they replace, and the buffers that they read."""
    moved = {memory for chain in chains.values() for memory in chain.statistics}
    taken = {memory for chain in chains.values() for memory in chain.scores}
    steps, needed = [], set(plan.outputs)
    for step in reversed(plan.steps):
        if not step.writes or not (step.writes <= moved or (step.writes <= taken and step.writes.isdisjoint(needed))):
            steps.append(chains[step].kernel if step in chains else step)
            needed |= steps[-1].reads
    return steps[::-1], needed


def _after_their_writers(steps: Iterable[Step], late: set[UOp]) -> list[Step] | None:
    """The steps, with the kernels that read a `late` buffer put off until it is written. None if that cannot be."""
    ordered: list[Step] = []
    waiting: list[Step] = []
    for step in steps:
        queue, waiting, missing = [*waiting, step], [], set(late)
        while queue:
            each = queue.pop(0)
            if each.reads.isdisjoint(missing) and each.writes.isdisjoint(missing - late):
                ordered.append(each)
                if not each.writes.isdisjoint(late):
                    late = late - each.writes
                    queue, waiting, missing = waiting + queue, [], set(late)
            elif isinstance(each, Kernel):
                waiting.append(each)
                missing |= each.writes
            else:
                return None
    return None if waiting else ordered


def summed_alike(steps: list[Step]) -> list[Step]:
    """The scheduled steps, where any product that may be a chain's scores sums its features in turn, as chains do.

    A peak that one kernel finds must cancel another's scores to the last bit, or large scores would overflow.
    """

    def shape(fold: UOp) -> tuple[int, int]:
        return points(fold.ranges), points(fold.bound_ranges)

    piped = {s: s.schedule for s in steps if isinstance(s, Kernel) and s.schedule and s.schedule.pipeline}
    chains = (Chain.find(kernel.body) for kernel, schedule in piped.items() if not schedule.contract)
    shapes = {shape(product.fold) for chain in chains if chain for product in chain.products}
    changed: dict[Step, Step] = {}
    for kernel, schedule in piped.items():
        if schedule.contract and shape(kernel.folds[0]) in shapes:
            loops = tuple(replace(loop, count=1) if loop.kind is Kind.GROUP else loop for loop in schedule.loops)
            changed[kernel] = replace(kernel, schedule=replace(schedule, loops=loops))
    return [changed.get(step, step) for step in steps]
