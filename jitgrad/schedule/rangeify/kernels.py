"""Rangeify: from a graph to kernels.

Ranges flow from consumers to producers, and each node is stored or inlined once all its uses are known. Then the
kernels' expressions are built from producers to consumers, and each buffer gets its layout.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import FALSE, TRUE, coefficient_of, index_of, lone_atom, ranges_of, upper
from jitgrad.ir.opcodes import ELEMENTWISE, MOVEMENT
from jitgrad.ir.payloads import Function, Index, Shape, Write
from jitgrad.ir.shapes import element_count, with_extent
from jitgrad.ir.target import Target
from jitgrad.ir.uop import sink, toposort
from jitgrad.ops.control import CountedLoop
from jitgrad.schedule.costs import HEAVY
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Check, Handwritten, HostCall, Kernel, Plan, Repeat, Sealed, Step, Updates
from jitgrad.schedule.rangeify.expressions import Element, Recipe, compute, element_of, gathered_index, recipe_for
from jitgrad.schedule.rangeify.layout import choose_order, with_channels_last
from jitgrad.schedule.rangeify.movement import INDEX_MAPS, spanned
from jitgrad.schedule.rangeify.storing import Role, Site, Use, admit, estimate_work, is_stack, reason_to_store
from jitgrad.schedule.ranges import (
    dense_strides,
    estimate,
    extent_of,
    load,
    offset,
    points,
    ranges_over,
    store,
    store_zeros,
)

PlanFunction = Callable[[Function, Updates, frozenset[int], "Index | None"], Plan]
"""Takes a part of a loop, its updates, its constant parameters, and the `turns` of a counted loop's body."""

MIN_TURNS = 4
"""A loop that turns this often repays laying out its other operands anew."""

_ALWAYS_STORED = {
    Ops.SCATTER: "a scatter or an assignment writes into it",
    Ops.CUMULATIVE: "each element needs the one before",
    Ops.RESULT: "a loop carries it",
}


class Layout(NamedTuple):
    memory: UOp
    strides: Shape


@dataclass
class Piece:
    """One kernel's part of a stored node: `source` goes to `place`, for each point of the site's ranges."""

    site: Site
    source: Element
    place: Shape
    computes: bool = False
    """Whether `source` is the stored node itself, to be computed here and not loaded."""
    how: Write = Write()  # noqa: RUF009 (frozen)


class Rangeify:
    def __init__(
        self,
        function: Function,
        updates: Updates,
        constants: frozenset[int],
        target: Target,
        plan_function: PlanFunction,
    ) -> None:
        self.target, self.plan_function = target, plan_function
        self.plan = Plan((), (), ())
        checks = [node for node in toposort(function.results) if node.op is Ops.CHECK]
        self.order = toposort((*checks, *function.results))  # checks first, as nothing can be moved across one
        self.work = estimate_work(self.order)
        self.uses: dict[UOp, dict[Use, None]] = defaultdict(dict)
        self.recipes: dict[Element, Recipe] = {}
        self.reasons: dict[UOp, str] = {}
        self.pieces: dict[UOp, list[Piece]] = {}
        self.layouts: dict[UOp, Layout] = {}
        self.constants: dict[UOp, UOp] = {}
        self.values: dict[Element, UOp] = {}
        self.index_values: dict[Element, UOp] = {}
        self.coordinates: dict[UOp, Shape] = {}

        inputs = tuple(self._fix_layout(param, "").memory for param in function.params)
        self.fixed = frozenset(inputs[number] for number in constants)
        self.copies: list[tuple[UOp, Layout, Piece]] = []
        updated = dict(updates)
        outputs = tuple(self._own_buffer(result, n in updated) for n, result in enumerate(function.results))
        self.plan = replace(self.plan, inputs=inputs, constants=self.fixed, outputs=outputs)

    def run(self) -> Plan:
        for node in reversed(self.order):
            self._decide(node)
        steps = [step for node in self.order for step in self._steps(node)]
        steps += (self._kernel(*copy) for copy in self.copies)
        return replace(self.plan.with_steps(steps), coordinates=self.coordinates)

    # From consumers to producers.

    def _new_layout(self, node: UOp, order: list[int] | None = None) -> Layout:
        size = element_count(node.shape if order is None else tuple(node.shape[axis] for axis in order))
        return Layout(self.plan.new_buffer(node.dtype, size), dense_strides(node.shape, order))

    def _fix_layout(self, node: UOp, reason: str) -> Layout:
        """Store a node in row-major order, because something needs its address now."""
        if node not in self.layouts:
            self.layouts[node], self.reasons[node] = self._new_layout(node), reason
        return self.layouts[node]

    def _own_buffer(self, result: UOp, is_update: bool) -> UOp:
        if result not in self.layouts:
            return self._fix_layout(result, "it is a tensor's new value" if is_update else "it is a result").memory
        self.copies.append((result, self._new_layout(result), self._piece(result)))
        return self.copies[-1][1].memory

    def _piece(self, source: UOp, takes_folds: bool = True, computes: bool = False) -> Piece:
        axes, index = ranges_over(source.shape)
        site = Site(axes, axes[-1] if axes else None, takes_folds)
        piece = Piece(site, element_of(source, index), index, computes)
        if not computes:
            self.uses[source][Use(piece.source, site, tuple(axes), Role.PLAIN)] = None
        return piece

    def _decide(self, node: UOp) -> None:
        uses = self.uses.pop(node, {})
        if node.op is Ops.CHECK:
            self._fix_layout(node.src[1], "it says whether the indices are in range")
        for source in node.src if node.op is Ops.STORED else ():
            self._fix_layout(source, "its operation's algorithm keeps it between two steps")
        if node.op is Ops.COLLECTIVE:
            for each in (node, *node.src):
                self._fix_layout(each, "it passes between ranks")
        elif node.op is Ops.WHILE:
            carried = len(node.arg.body.results)
            self.pieces[node] = [self._piece(source) for source in node.src[:carried]]
            for source in node.src[carried:]:
                self._fix_layout(source, "a loop reads it")
        elif node.op is Ops.KERNEL:
            for source in node.src:
                self._fix_layout(source, "a tile kernel reads it")
        elif node.op is not Ops.PARAM and (uses or node in self.layouts):
            reason = self.reasons.get(node) or _ALWAYS_STORED.get(node.op)
            if reason := reason or reason_to_store(node, uses, self.work[node], self.target):
                self.reasons[node] = reason
                self.pieces[node] = self._pieces(node)
            else:
                self._inline(node, list(uses))

    def _inline(self, node: UOp, uses: list[Use]) -> None:
        role = admit(node, uses)
        for use in uses:
            recipe, loops = self._recipe(use.element), use.loops
            if recipe.bound:
                loops = (*(axis for axis in loops if axis in use.element.ranges), *recipe.bound)
            for source in recipe.sources:
                self.uses[source.node][Use(source, use.site, loops, role or use.role)] = None

    def _recipe(self, element: Element) -> Recipe:
        if element not in self.recipes:
            self.recipes[element] = recipe_for(element, self._index_value)
        return self.recipes[element]

    def _pieces(self, node: UOp) -> list[Piece]:
        if node.op is Ops.RESULT:
            return []
        if node.op is Ops.CUMULATIVE:
            return [self._piece(node.src[0], takes_folds=False)]
        if node.op is Ops.PAD and self.work[node].reduces:
            inside = self._piece(node.src[0])
            return [replace(inside, place=spanned(node, inside.place))]
        if node.op is Ops.CONCAT and (self.work[node].reduces or not is_stack(node)):
            parts = [self._piece(source) for source in node.src]
            start: Index = 0
            for part in parts:
                part.place = with_extent(part.place, node.arg, part.place[node.arg] + start)
                start = start + part.source.node.shape[node.arg]
            return parts
        if node.op is Ops.SCATTER:
            return [self._piece(node.src[0]), self._scattered(node)]
        piece = self._piece(node, computes=True)
        self._inline(node, [Use(piece.source, piece.site, tuple(piece.site.axes), Role.PLAIN)])
        return [piece]

    def _scattered(self, node: UOp) -> Piece:
        axes, index = ranges_over(max((source.shape for source in node.src[1:]), key=len))
        place = tuple(self._index_value(element_of(source, index)) for source in node.src[2:])
        apart = {axis for axis in axes for p in place if _steps_with(p, axis)}
        ordered = [axis for axis in axes if axis not in apart]
        site = Site(ordered + [axis for axis in axes if axis in apart], None, takes_folds=False)
        piece = Piece(site, element_of(node.src[1], index), place, how=Write(node.arg is Ops.ADD, len(ordered)))
        self.uses[node.src[1]][Use(piece.source, site, tuple(site.axes), Role.PLAIN)] = None
        return piece

    def _index_value(self, element: Element) -> Index:
        """An element of a gather's or scatter's indices. It is needed at once, so all but light work is stored."""

        def stored(each: Element) -> UOp | None:
            node = each.node
            light = node.op in ELEMENTWISE and self.work[node].cost <= HEAVY
            if light or node.op in MOVEMENT or node.op in (Ops.CONST, Ops.IOTA, Ops.SIZE, Ops.CHECK):
                return None
            self._fix_layout(node, "it is used as an index")
            return self._load(each)

        return gathered_index(self._expression(element, stored, self.index_values))

    # From producers to consumers.

    def _load(self, element: Element) -> UOp | None:
        if (layout := self.layouts.get(element.node)) is None:
            return self.constants.get(element.node)
        value = load(layout.memory, offset(element.at, layout.strides), element.mask)
        self.coordinates[value] = element.at
        return value

    def _expression(self, root: Element, stored: Callable[[Element], UOp | None], known: dict[Element, UOp]) -> UOp:
        pending = [root]
        while pending:
            element = pending.pop()
            if element in known:
                continue
            if (value := stored(element)) is None:
                recipe = self._recipe(element)
                if missing := [source for source in recipe.sources if source not in known]:
                    pending += (element, *reversed(missing))
                    continue
                value = compute(element, recipe, [known[source] for source in recipe.sources])
            known[element] = value
        return known[root]

    def _value(self, piece: Piece) -> UOp:
        if not piece.computes:
            return self._expression(piece.source, self._load, self.values)
        recipe = self._recipe(piece.source)
        return compute(piece.source, recipe, [self._expression(s, self._load, self.values) for s in recipe.sources])

    def _steps(self, node: UOp) -> Iterator[Step]:
        if node.op is Ops.CHECK:
            yield Check(self.layouts[node.src[1]].memory, node.arg)
        if node.op is Ops.COLLECTIVE:
            start = HostCall(node.arg, self.layouts[node.src[-1]].memory, self.layouts[node].memory)
            yield from (start,) if node.arg.kind == "agree" else (start, replace(start, finishes=True))
        elif node.op is Ops.WHILE:
            yield from self._loop(node)
        elif node.op is Ops.KERNEL:
            yield from self._handwritten(node)
        elif pieces := self.pieces.get(node):
            if node not in self.layouts:
                main = max(pieces, key=lambda piece: points(piece.site.axes)) if node.op is Ops.CONCAT else pieces[0]
                value = self._value(main)
                if main.computes and value.op is Ops.CONST:
                    self.constants[node] = value
                    return
                axes = [lone_atom(place) for place in main.source.at]
                order = choose_order(value, axes, main.computes, self.target, self.fixed) if axes else None
                self.layouts[node] = self._new_layout(node, order and with_channels_last(order, node, self.target))
            if node.op is Ops.PAD and not pieces[0].computes:
                yield self._border(node)
            yield from (self._kernel(node, self.layouts[node], piece) for piece in pieces)

    def _kernel(self, node: UOp, layout: Layout, piece: Piece) -> Kernel:
        value = self._value(piece)
        if node.op is Ops.CUMULATIVE and piece.source.node is not node:
            axis = lone_atom(piece.place[node.arg.axes[0]])
            value = UOp(Ops.SCAN, node.dtype, (value, axis), node.arg.op) if axis else value
        axes = [axis for axis in piece.site.axes if not piece.computes or axis in ranges_of([_at(layout, piece)])]
        axes = axes if element_count(node.shape) != 0 else list(piece.site.axes)
        body = sink([store(layout.memory, _at(layout, piece), value, axes, how=piece.how)])
        self.coordinates[body.src[0]] = tuple(place if ranges_of([place]) <= set(axes) else 0 for place in piece.place)
        origins = piece.site.origins | ({node.origin} if node.origin else set())
        return Kernel(body, frozenset(origins), self.reasons.get(node) or "it is a result")

    def _border(self, node: UOp) -> Kernel:
        (axes, index), layout = ranges_over(node.shape), self.layouts[node]
        inside = INDEX_MAPS[Ops.PAD](node, index)[1]
        outside = ~inside if inside.op is not Ops.CONST else UOp.const(inside.dtype, inside is not TRUE)
        zeros = store(layout.memory, offset(index, layout.strides), UOp.const(node.dtype, 0), axes, outside)
        return Kernel(sink([zeros]), frozenset(filter(None, [node.origin])), self.reasons[node])

    def _handwritten(self, node: UOp) -> Iterator[Step]:
        program, reason = node.arg, "a tile kernel writes it"
        results = (UOp(Ops.RESULT, like.dtype, (node,), number) for number, like in enumerate(program.results))
        written = [self._fix_layout(result, reason).memory for result in results]
        for memory in (written[number] for number in sorted(program.cleared)):
            yield replace(Kernel.of(store_zeros(memory), reason="a tile kernel may not write all of it"), alone=True)
        launch = node.replace(src=[*(self.layouts[source].memory for source in node.src), *written])
        work = program.operations + sum(estimate(memory.arg.size) for memory in launch.src)
        schedule = Schedule((), cycles=work * 4 // self.target.vector_bytes)  # a vector of 32-bit values each cycle
        yield Sealed(Handwritten(sink([launch]), frozenset(filter(None, [node.origin])), reason, schedule))

    def _loop(self, node: UOp) -> Iterator[Step]:
        loop, state = node.arg, []
        turns, blanks = (loop.turns, loop.blanks) if isinstance(loop, CountedLoop) else (None, ())
        for number, piece in enumerate(self.pieces[node]):
            result = UOp(Ops.RESULT, piece.source.node.dtype, (node,), number)
            state.append(self._fix_layout(result, _ALWAYS_STORED[Ops.RESULT]))
            if number not in blanks:
                yield self._kernel(result, state[-1], piece)
        layouts = state + [self.layouts[source] for source in node.src[len(state) :]]
        captured = range(len(state), len(layouts))
        is_branch = loop.body.results[:1] == (FALSE,)
        is_short = is_branch or (turns is not None and upper(turns) < MIN_TURNS)
        constants = frozenset(number for number in captured if not is_short or layouts[number].memory in self.fixed)
        condition = self.plan_function(loop.condition, (), frozenset(), None)
        body = self.plan_function(loop.body, tuple((n, n) for n in range(len(state))), constants, turns)
        yield Repeat(tuple(layout.memory for layout in layouts), len(state), condition, body, turns)


def _at(layout: Layout, piece: Piece) -> Index:
    return offset(piece.place, layout.strides)


def _steps_with(place: Index, axis: UOp) -> bool:
    """Whether a coordinate differs at each step of a range, whatever the other ranges do."""
    step = coefficient_of(place, axis)
    return isinstance(step, int) and step != 0 and not ranges_of([place - step * index_of(axis)])


def rangeify(
    function: Function, updates: Updates, constants: frozenset[int], target: Target, plan_function: PlanFunction
) -> Plan:
    """`plan_function` plans the condition and the body of each loop."""
    plan = Rangeify(function, updates, constants, target, plan_function).run()
    steps = [step for step in plan.steps if not isinstance(step, Kernel) or not _is_empty(step)]
    return replace(
        plan.with_steps(steps),
        updates=tuple((plan.outputs[result], plan.inputs[param]) for result, param in updates),
    )


def _is_empty(kernel: Kernel) -> bool:
    return any(extent_of(axis) == 0 for axis in kernel.body.src[0].bound_ranges)
