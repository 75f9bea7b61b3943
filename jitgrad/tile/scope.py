"""A kernel's expressions as tile values, given where its ranges stand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, all_of, index_of, lower, node_of, rebuild, upper
from jitgrad.ir.payloads import Index
from jitgrad.ir.uop import toposort
from jitgrad.tile.builder import Builder, State
from jitgrad.tile.walk import Binding, Walk


@dataclass(eq=False)
class Scope:
    """The inside of the loops over one range. It remembers the values that vary with that range and no later one."""

    builder: Builder
    staged: dict[UOp, Callable[[Scope], UOp]] = field(default_factory=dict)
    """How to read the expressions that lie in scratch. All scopes of a kernel share it."""
    parent: Scope | None = None
    axis: UOp | None = None
    bindings: dict[UOp, Binding] = field(default_factory=dict)
    values: dict[UOp, UOp] = field(default_factory=dict)
    held: frozenset[UOp] = frozenset()

    def bind(self, axis: UOp, binding: Binding) -> Scope:
        bindings = {**self.bindings, axis: binding}
        held = frozenset().union(*(each.held for each in bindings.values()))
        return Scope(self.builder, self.staged, self, axis, bindings, {axis: node_of(binding.index)}, held)

    @property
    def on_border(self) -> bool:
        return any(binding.border for binding in self.bindings.values())

    def home(self, node: UOp) -> dict[UOp, UOp]:
        scope, ranges = self, node.ranges
        while scope.parent is not None and scope.axis not in ranges:
            scope = scope.parent
        return scope.values

    def unknown(self, roots: Iterable[UOp]) -> Iterator[UOp]:
        """The nodes under `roots` that have no value here yet, sources first."""

        def is_new(node: UOp) -> bool:
            return not node.ranges <= self.bindings.keys() or node not in self.home(node)

        return filter(is_new, toposort(roots, lambda node: node not in self.staged and is_new(node)))

    def value(self, root: UOp) -> UOp:
        """All of its ranges are bound, and its folds have been run."""
        for node in self.unknown([root]):
            if node in self.staged:
                found = self.staged[node](self)
            elif node in self.held:
                found = TRUE
            elif node.op is Ops.LOAD:
                found = self._load(node)
            else:
                assert node.op not in (Ops.FOLD, Ops.SCAN, Ops.RANGE), node.op
                found = rebuild(node, [self.home(source)[source] for source in node.src])
            self.home(node)[node] = found
        return self.home(root)[root]

    def index(self, index: Index) -> Index:
        return index_of(self.value(node_of(index)))

    def valid(self, axes: Iterable[UOp]) -> UOp:
        return all_of(self.bindings[axis].valid for axis in axes)

    def _load(self, node: UOp) -> UOp:
        """Lanes past an axis's end are masked off, unless they are sure to lie inside the buffer."""
        memory, place, mask = (self.home(source)[source] for source in node.src)
        index = index_of(place)
        if lower(index) < 0 or upper(index - memory.arg.size) >= 0:
            mask = all_of((mask, self.valid(node.ranges)))
        return self.builder.load(memory, index, mask)

    def store(self, stores: Sequence[UOp], only: UOp = TRUE) -> None:
        """Run STOREs whose ranges are all bound, where `only` holds."""
        values = [self.value(store.src[2]) for store in stores]
        if len(stores) > 1:
            self.builder.compute(values)
        for store, value in zip(stores, values, strict=True):
            memory, index = store.src[0], index_of(self.value(store.src[1]))
            mask = all_of((self.value(store.src[3]), self.valid(store.bound_ranges), only))
            if store.arg.accumulate:
                value = self.builder.load(memory, index, mask, again=True) + value
            self.builder.store(memory, index, value, mask, store.arg.atomic)

    def nest(
        self,
        axes: Sequence[UOp],
        walk_of: Callable[[Scope, UOp], Walk],
        body: Callable[[Scope, State], State],
        state: State = (),
        before: Callable[[Scope, Sequence[UOp]], None] | None = None,
    ) -> State:
        """Run `body` at each tile of the axes. `before` runs ahead of each level's loops, given the axes to come."""
        if before:
            before(self, axes)
        if not axes:
            return body(self, state)

        def inner(binding: Binding, state: State) -> State:
            return self.bind(axes[0], binding).nest(axes[1:], walk_of, body, state, before)

        return walk_of(self, axes[0]).run(self.builder, inner, state)
