"""Takes a pending graph and who else holds its parts. Decides what to store, and which buffers to write over."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import upper
from jitgrad.ir.opcodes import ELEMENTWISE, MOVEMENT
from jitgrad.ir.shapes import element_count
from jitgrad.ir.uop import toposort
from jitgrad.tensor.lazy.graphs import Layout
from jitgrad.tensor.lazy.placement import is_away

# A held intermediate is worth storing while that costs about what the program's own traffic does, or fits a core's
# cache. Beyond that it is a broadcast that fusion keeps out of memory.
_SIZE_RATIO = 4
_ALWAYS_SMALL = 1 << 18

_IN_PLACE = ELEMENTWISE | {Ops.SCATTER, Ops.CHECK, Ops.RESHAPE}
_VIEWS = MOVEMENT | {Ops.IOTA, Ops.CONST, Ops.PARAM}


@dataclass(frozen=True, slots=True)
class Storing:
    results: tuple[UOp, ...]
    updates: tuple[tuple[int, int], ...]
    stores: tuple[tuple[int, int], ...]
    """The place of each term that gets a buffer, with that buffer. They are numbered through the inputs, and then
    through the results that are no updates."""


def plan_storing(layout: Layout, nodes: Sequence[UOp], held: Sequence[bool], may_overwrite: bool) -> Storing:
    """`held` says of each term, and then of each input's buffer, whether anything outside the graph refers to it."""
    roots, numbers = range(layout.roots), {nodes[place]: number for number, place in enumerate(layout.inputs)}
    cheap: set[UOp] = set()
    for node in toposort(nodes):
        if node.op in _VIEWS and cheap.issuperset(node.src):
            cheap.add(node)
    sizes = [math.prod(kind.shape) * kind.dtype.itemsize for kind in layout.kinds]
    starts = [place for place, below in enumerate(layout.operands) if not any(nodes[each].shape for each in below)]
    limit = max(_ALWAYS_SMALL, _SIZE_RATIO * max(sizes[place] for place in (*roots, *starts)))
    away = {place for place, kind in enumerate(layout.kinds) if is_away(kind, layout.device)}
    named = [
        place
        for place, template in enumerate(layout.templates)
        if template is not None and nodes[place].dtype is not dtypes.void
        if place in roots or (held[place] and place not in away)
    ]
    cheap -= {nodes[place] for place in named if _is_part_of_written(nodes[place], nodes[: layout.roots])}
    worthwhile = (place for place in named if place in roots or (nodes[place] not in cheap and sizes[place] <= limit))
    results = tuple(dict.fromkeys(nodes[place] for place in worthwhile if nodes[place] not in numbers))
    stored = {place for place in named if nodes[place] in numbers or nodes[place] in results}

    free = _dying_inputs(layout, nodes, held, stored) if may_overwrite and away.isdisjoint(roots) else {}
    free = {node: number for node, number in free.items() if layout.inputs[number] not in away}
    updates = _updates(results, set(nodes[: layout.roots]), free)
    fresh = (node for number, node in enumerate(results) if number not in updates)
    numbers |= {node: number for number, node in enumerate(fresh, len(layout.inputs))}
    numbers |= {results[number]: param for number, param in updates.items()}
    return Storing(results, tuple(updates.items()), tuple((place, numbers[nodes[place]]) for place in sorted(stored)))


def _is_part_of_written(node: UOp, roots: Sequence[UOp]) -> bool:
    """Whether a node views a part of what an assignment writes into, which it would keep from being done in place."""
    source = node
    while source.op in MOVEMENT:
        source = source.src[0]
    is_part = source is not node and upper(element_count(node.shape)) < upper(element_count(source.shape))
    return is_part and any(root.op is Ops.SCATTER and root.src[0] is source for root in roots)


def _dying_inputs(layout: Layout, nodes: Sequence[UOp], held: Sequence[bool], stored: set[int]) -> dict[UOp, int]:
    """The parameters whose buffers nothing can see once the terms at `stored` have theirs, with their numbers."""
    visible = {place for place in layout.order if held[place]} | stored
    for place in reversed(layout.order):
        if place in visible and (place not in stored or layout.kinds[place].derived):
            visible.update(layout.operands[place])
    seen = {nodes[place] for place in visible}
    inputs = enumerate(nodes[place] for place in layout.inputs)
    return {node: number for number, node in inputs if node not in seen and not held[len(nodes) + number]}


def _updates(results: Sequence[UOp], roots: set[UOp], free: dict[UOp, int]) -> dict[int, int]:
    """Pairs each root with the first free parameter that it is computed from, element by element."""
    updates, searched = {}, set()
    for number, result in enumerate(results):
        path = [result] if result in roots else []
        while path and free:
            node = path.pop()
            if node in free and node.shape == result.shape and node.dtype is result.dtype:
                updates[number] = free.pop(node)
                break
            if node not in searched and node.op in _IN_PLACE and _bytes(node) == _bytes(result):
                searched.add(node)
                path += node.src[:1] if node.op is Ops.SCATTER else reversed(node.src)
    return updates


def _bytes(node: UOp) -> object:
    return math.prod(node.shape) * node.dtype.itemsize
