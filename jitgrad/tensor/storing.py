"""Takes a pending graph and who else holds its parts. Decides what to store, and which buffers to write over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import upper
from jitgrad.ir.opcodes import ELEMENTWISE, MOVEMENT
from jitgrad.ir.shapes import element_count
from jitgrad.tensor.outline import MARKERS, Outline

# A held intermediate is worth storing while that costs about what the program's own traffic does, or fits a core's
# cache. Beyond that it is a broadcast that fusion keeps out of memory.
_SIZE_RATIO = 4
_ALWAYS_SMALL = 1 << 18

_IN_PLACE = ELEMENTWISE | {Ops.SCATTER, Ops.CHECK, Ops.RESHAPE, *MARKERS}
_VIEWS = MOVEMENT | {Ops.IOTA, *MARKERS}


@dataclass(frozen=True, slots=True)
class Storing:
    """Places are those of an Outline. Buffers are numbered through its inputs and then the `results`."""

    results: tuple[int, ...]
    updates: tuple[tuple[int, int], ...]
    roots: tuple[int, ...]
    """The buffer of each root."""
    memos: tuple[tuple[int, int], ...]
    """The places of the nodes that remember their value, each with its buffer."""


def private_places(outline: Outline, sources: dict[int, list[int]]) -> set[int]:
    """The nodes over a buffer or a marker. The others may be part of a cached Function too, where no value must linger
    and whose hold on them means nothing."""
    private = set(outline.inputs)
    for place, below in sources.items():
        if outline.nodes[place].op in MARKERS or not private.isdisjoint(below):
            private.add(place)
    return private


def plan_storing(outline: Outline, held: Sequence[bool], may_overwrite: bool) -> Storing:
    """`held` says of each node, and then of each input's buffer, whether anything outside the graph can see it."""
    nodes, sources = outline.nodes, outline.sources()
    numbers = {place: number for number, place in enumerate(outline.inputs)}
    plain: dict[int, int] = {}
    cheap: set[int] = set()
    private = private_places(outline, sources)
    for place, below in sources.items():
        op = nodes[place].op
        plain[place] = plain[below[0]] if op in MARKERS and below else place
        if place in numbers or (op in _VIEWS and cheap.issuperset(below)):
            cheap.add(place)

    roots = range(outline.roots)
    markers = [place for place in sources if nodes[place].op in MARKERS]
    limit = max(_ALWAYS_SMALL, _SIZE_RATIO * max(_bytes(nodes[place]) for place in (*roots, *numbers, *markers)))
    kept = [
        place
        for place in range(outline.roots, len(nodes))
        if held[place] and place not in cheap and 0 < _bytes(nodes[place]) <= limit
    ]
    results = tuple(dict.fromkeys(plain[place] for place in (*roots, *kept) if plain[place] not in numbers))
    numbers |= {place: len(outline.inputs) + number for number, place in enumerate(results)}
    wanted = [plain[root] for root in roots]
    in_place = may_overwrite and not outline.may_be_interrupted()
    updates = _updates(outline, sources, held, results, wanted) if in_place else ()
    # A node over a buffer that is written over will mean something else, so it must remember nothing. Nobody holds it.
    worthwhile = private - cheap
    remembering = [place for place in (*roots, *kept) if place in worthwhile and (held[place] or not updates)]
    memos = tuple((place, numbers[plain[place]]) for place in remembering)
    return Storing(results, updates, tuple(numbers[place] for place in wanted), memos)


def _updates(
    outline: Outline, sources: dict[int, list[int]], held: Sequence[bool], results: Sequence[int], wanted: list[int]
) -> tuple[tuple[int, int], ...]:
    """Pairs each root with the first buffer it is computed from, element by element, that dies with the graph."""
    nodes = outline.nodes
    visible = {place for place in sources if held[place]} | set(wanted).intersection(outline.inputs)
    for place in reversed(sources):
        if place in visible:
            visible.update(sources[place])
    free = {
        place: number
        for number, place in enumerate(outline.inputs)
        if nodes[place].op is Ops.BUFFER and place not in visible and not held[len(nodes) + number]
    }
    updates, searched = [], set()
    for number, result in enumerate(results):
        shape, dtype = nodes[result].shape, nodes[result].dtype
        path = [result] if result in wanted else []
        while path and free:
            place = path.pop()
            node = nodes[place]
            if place in free and node.shape == shape and node.dtype is dtype:
                updates.append((number, free.pop(place)))
                break
            if place not in searched and node.op in _IN_PLACE and _bytes(node) == _bytes(nodes[result]):
                searched.add(place)
                path += sources[place][:1] if node.op is Ops.SCATTER else reversed(sources[place])
    return tuple(updates)


def _bytes(node: UOp) -> int:
    return upper(element_count(node.shape)) * node.dtype.itemsize
