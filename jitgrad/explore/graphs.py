"""Takes a call, a tensor or a node. Gives its graph, which can be measured, searched, compared and drawn."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jitgrad.explore.dot import format_dot
from jitgrad.explore.inputs import inputs_of, sizes_of
from jitgrad.explore.labels import INPUTS, is_operation
from jitgrad.explore.tables import shortened
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import evaluate
from jitgrad.ir.opcodes import MOVEMENT
from jitgrad.ir.printer import format_graph, operation_name
from jitgrad.ir.uop import toposort
from jitgrad.schedule.ranges import estimate
from jitgrad.tensor.tensor import Tensor
from jitgrad.tensor.transforms.jit import drafted

_VIEWS = MOVEMENT | {Ops.LEAF, Ops.DETACH, Ops.CHECK, Ops.STORED}
"""These take no memory, and keep their first source's alive."""


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes. `peak` is the most held at once besides the inputs, if each operation stored its result."""

    inputs: int
    results: int
    peak: int


@dataclass(frozen=True)
class Pattern:
    """A tree of operations, such as `Relu(Linear(_, _, _))`, and the last node of each place where it occurs."""

    text: str
    nodes: tuple[UOp, ...]


@dataclass(frozen=True)
class Comparison:
    """How one graph differs from another. Two nodes match if they and all that they read do."""

    same: bool
    """Whether the graphs give matching results in one order."""
    shared: int
    removed: tuple[UOp, ...]
    """The operations that only the first graph has, sources first. So it departs from the other at `removed[0]`."""
    added: tuple[UOp, ...]
    counts: dict[str, int]
    """How many more of each operation the second graph has, where the numbers differ."""

    def __str__(self) -> str:
        if self.same:
            return "the same graph"
        head = f"{self.shared} operations shared, {len(self.removed)} removed, {len(self.added)} added"
        return "\n".join([head, *(f"{change:+5} {name}" for name, change in self.counts.items())])


class Graph:
    """The nodes under `results`, as `graph_of` gives them. A composite, a loop or a branch is one operation."""

    def __init__(self, results: Sequence[UOp], names: Mapping[UOp, str] = {}, sizes: Mapping[str, int] = {}) -> None:
        self.results, self.names, self._sizes = tuple(results), names, sizes
        self.nodes = toposort(results)
        """All of them, sources first."""
        self.operations = list(filter(is_operation, self.nodes))
        """Those that are neither inputs nor constants."""

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each operation occurs, under its name in the listing."""
        return Counter(map(operation_name, self.operations))

    @cached_property
    def _depths(self) -> dict[UOp, int]:
        depths: dict[UOp, int] = {}
        for node in self.nodes:
            depths[node] = is_operation(node) + max(map(depths.__getitem__, node.src), default=0)
        return depths

    @property
    def depth(self) -> int:
        """The number of operations on the critical path."""
        return max(self._depths.values(), default=0)

    @property
    def critical_path(self) -> list[UOp]:
        """A longest chain of operations in which each reads the one before."""
        path: list[UOp] = []
        candidates = self.results
        while candidates and is_operation(deepest := max(candidates, key=self._depths.__getitem__)):
            path.append(deepest)
            candidates = deepest.src
        return path[::-1]

    @property
    def width(self) -> int:
        """The most operations that run side by side if each starts as soon as its sources are there."""
        return max(Counter(map(self._depths.__getitem__, self.operations)).values(), default=0)

    @cached_property
    def memory(self) -> MemoryEstimate:
        """What running the operations in order would take. Fusion saves most of the peak, and movement is free."""
        owners: dict[UOp, UOp] = {}
        last_use: dict[UOp, int] = {}
        for place, node in enumerate(self.nodes):
            owners[node] = owners[node.src[0]] if node.op in _VIEWS else node
            last_use |= dict.fromkeys((owners[each] for each in (node, *node.src)), place)
        last_use |= dict.fromkeys((owners[result] for result in self.results), len(self.nodes))
        changes = [0] * (len(self.nodes) + 2)
        for place, node in enumerate(self.nodes):
            if is_operation(node) and owners[node] is node:
                changes[place] += self._bytes(node)
                changes[last_use[node] + 1] -= self._bytes(node)
        inputs = sum(self._bytes(node) for node in self.nodes if node.op in INPUTS)
        return MemoryEstimate(inputs, sum(map(self._bytes, self.results)), max(itertools.accumulate(changes)))

    def _bytes(self, node: UOp) -> int:
        extents = (evaluate(extent, self._sizes) if self._sizes else estimate(extent) for extent in node.shape)
        return math.prod(extents) * node.dtype.itemsize

    def patterns(self, depth: int = 2) -> list[Pattern]:
        """The trees of `depth` levels of operations that occur more than once, the commonest first."""
        if not isinstance(depth, int) or depth < 1:
            raise ValueError(f"patterns: depth must be a whole number of at least 1, not {depth!r}")
        if depth > self.depth:
            return []
        texts = ["_"]
        trees: dict[UOp, int] = {}
        for _ in range(depth):
            numbers: dict[tuple[str, tuple[int, ...]], int] = {}
            below, trees = trees, {}
            for node in self.operations:
                key = operation_name(node), tuple(below.get(source, 0) for source in node.src)
                trees[node] = numbers.setdefault(key, len(numbers) + 1)
            texts = ["_", *(shortened(f"{name}({', '.join(texts[n] for n in parts)})") for name, parts in numbers)]
        places = defaultdict(list)
        for node, tree in trees.items():
            if self._depths[node] >= depth:
                places[tree].append(node)
        repeated = [Pattern(texts[tree], tuple(nodes)) for tree, nodes in places.items() if len(nodes) > 1]
        return sorted(repeated, key=lambda pattern: -len(pattern.nodes))

    def compare(self, other: Graph) -> Comparison:
        """Inputs are paired by name where both graphs have it, and otherwise in the order in which they are read."""
        if not isinstance(other, Graph):
            raise TypeError(f"compare: expected a graph from graph_of, got {type(other).__name__}")
        forms: dict[Hashable, int] = {}
        common = set(self._input_keys().values()) & set(other._input_keys().values())
        ours, theirs = self._forms(forms, common), other._forms(forms, common)
        both = set(ours.values()) & set(theirs.values())
        removed = tuple(node for node in self.operations if ours[node] not in both)
        added = tuple(node for node in other.operations if theirs[node] not in both)
        changes = {name: other.counts[name] - self.counts[name] for name in sorted(self.counts | other.counts)}
        same = [ours[node] for node in self.results] == [theirs[node] for node in other.results]
        counts = {name: change for name, change in changes.items() if change}
        return Comparison(same, len(self.operations) - len(removed), removed, added, counts)

    def _input_keys(self) -> dict[UOp, Hashable]:
        return {node: self.names.get(node, node) for node in self.nodes if node.op in INPUTS}

    def _forms(self, forms: dict[Hashable, int], common: set[Hashable]) -> dict[UOp, int]:
        """For each node a number, which is one in all the graphs that share `forms` and have such a node."""
        numbers: dict[UOp, int] = {}
        inputs, met = self._input_keys(), Counter[Hashable]()
        for node in self.nodes:
            key: Hashable
            if node in inputs:
                kind = inputs[node] if inputs[node] in common else None, node.dtype, node.shape
                met[kind] += 1
                key = kind, met[kind]
            else:
                payload = None if node.op is Ops.LEAF else node.arg
                key = (node.op, node.dtype, payload, *map(numbers.__getitem__, node.src)) if node.src else node
            numbers[node] = forms.setdefault(key, len(forms))
        return numbers

    def to_dot(self) -> str:
        """Source for Graphviz's `dot`, with the critical path in bold."""
        return format_dot(self.nodes, self.names, self.results, self.critical_path)

    def listing(self) -> str:
        """One line for each node."""
        return format_graph(self.results)

    def __repr__(self) -> str:
        memory, commonest = self.memory, (f"{count} {name}" for name, count in self.counts.most_common())
        return (
            f"{len(self.nodes)} nodes, {len(self.operations)} operations, depth {self.depth}, width {self.width}\n"
            f"{memory.inputs:,} bytes in, {memory.results:,} out, {memory.peak:,} at the peak if nothing is fused\n"
            + ", ".join(commonest)
        )


def graph_of(subject: Any, /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `subject(*args, **kwargs)` as `jit` would trace it, of a tensor not yet computed, or of a UOp.

    Nothing is compiled or run, and no tensor changes.
    """
    if isinstance(subject, Tensor | UOp):
        if args or kwargs:
            raise TypeError(f"graph_of: a {type(subject).__name__} takes no arguments; only a function does")
        root = subject if isinstance(subject, UOp) else subject.uop
        return Graph(root.src if root.op is Ops.SINK else (root,))
    if not callable(subject):
        raise TypeError(f"graph_of: expected a function, a tensor or a UOp, got {type(subject).__name__}")
    with drafted(subject, args, kwargs) as draft:
        names = {param: each.name for param, each in inputs_of(draft).items()}
        return Graph(draft.function.results, names, sizes_of(draft))
