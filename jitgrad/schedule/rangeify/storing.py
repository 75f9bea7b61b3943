"""The one decision of rangeify: given every use of a graph node, whether to store it, and why.

Costs are in vector instructions for each element.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import TRUE, atoms_of, ranges_of, upper
from jitgrad.ir.opcodes import ELEMENTWISE, MOVEMENT, PRODUCTS
from jitgrad.ir.shapes import element_count
from jitgrad.ir.target import Target
from jitgrad.ir.uop import Origin
from jitgrad.schedule.costs import (
    HEAVY,
    MAX_FOLDS,
    MAX_NODES,
    OP_COSTS,
    SERIAL_POINTS,
    is_worth_sharing,
    length_of,
)
from jitgrad.schedule.rangeify.expressions import MAX_DIVISIONS, Element, divisions_in
from jitgrad.schedule.rangeify.movement import INDEX_MAPS
from jitgrad.schedule.ranges import TINY_EXTENT, estimate, is_tiny, narrowed, points, ranges_over

LOAD_COST = 2
STORE_COST = 6
"""A vector written to the second or third cache takes about as long as this many sums."""
KERNEL_COST = 4000
"""One more kernel, in the same units times elements: about 100 ns."""
GPU_LOAD_COST, GPU_KERNEL_COST = 8, 10**7
"""A GPU does this much arithmetic while a value comes from its second cache, and while a kernel starts."""
WIDEST_TILE = 256
"""The most columns that a GPU's block takes of a contraction."""


@dataclass(eq=False)
class Site:
    """A kernel in the making: what it has taken in so far limits what else can join."""

    axes: Sequence[UOp]
    innermost: UOp | None
    """The range that its result is likely to be contiguous along."""
    takes_folds: bool = True
    rows: frozenset[UOp] | None = None
    folds: int = 0
    terms: int = 0
    """How many terms its largest reduction has."""
    nodes: int = 0
    origins: set[Origin] = field(default_factory=set)


class Role(Enum):
    PLAIN = auto()
    REDUCED = auto()
    OPERAND = auto()
    """Under a contraction, which stages it: each element is computed once, whatever loops enclose it."""


class Use(NamedTuple):
    element: Element
    site: Site
    loops: tuple[UOp, ...]
    role: Role


def is_short(node: UOp) -> bool:
    """Whether a REDUCE is over so few elements that it counts as elementwise work."""
    count = element_count(tuple(node.src[0].shape[axis] for axis in node.arg.axes))
    return isinstance(count, int) and count <= TINY_EXTENT and not is_contraction(node)


def is_contraction(node: UOp) -> bool:
    """Whether a REDUCE sums products in which each factor is reused along some axis of the other."""
    product = node.src[0]
    if node.arg.op is not Ops.ADD or product.op not in PRODUCTS:
        return False
    index = ranges_over(product.shape)[1]
    varying = []
    for factor in product.src:
        places = index
        while factor.op in MOVEMENT or factor.op is Ops.CAST:
            places = places if factor.op is Ops.CAST else INDEX_MAPS[factor.op](factor, places)[0]
            factor = factor.src[0]
        varying.append(ranges_of(places if factor.shape else ()) - ranges_of(index[axis] for axis in node.arg.axes))
    return min(points(varying[0] - varying[1]), points(varying[1] - varying[0])) > 1


class Work(NamedTuple):
    """What computing one element of a node takes, if what is heavy and shared beneath it gets stored."""

    cost: int
    reduces: bool = False
    """Whether that includes a long reduction which nothing else reads."""
    contracts: bool = False


def estimate_work(order: Sequence[UOp]) -> dict[UOp, Work]:
    readers: dict[UOp, set[UOp]] = defaultdict(set)
    for node in order:
        for source in node.src:
            readers[source].add(node)
    places = {node: place for place, node in enumerate(order)}
    work: dict[UOp, Work] = {}
    ends: set[UOp | None] = set()
    for node in order:
        repeats = node.op in (Ops.EXPAND, Ops.GATHER)
        below = {s: work[s] if not repeats and len(readers[s]) == 1 else _shared(work[s]) for s in node.src}
        cost = sum(each.cost for each in below.values())
        flags = any(each.reduces for each in below.values()), any(each.contracts for each in below.values())
        if node.op is Ops.REDUCE and is_short(node):
            work[node] = Work(_size(node.src[0]) // max(_size(node), 1) * (cost + 1), flags[0])
        elif node.op is Ops.REDUCE:
            work[node] = Work(cost + HEAVY + 1, True, is_contraction(node))
        elif node.op in ELEMENTWISE or node.op in MOVEMENT or node.op in (Ops.CONST, Ops.IOTA, Ops.SIZE):
            blocks = node.op in (Ops.PAD, Ops.SPREAD, Ops.WINDOW)
            work[node] = Work(cost + OP_COSTS.get(node.op, 0), flags[0], flags[1] and not blocks)
        elif (
            node.op is Ops.CONCAT
            and not flags[0]
            and (is_stack(node) or _is_rolled(node) or _has_light_parts([below[s] for s in node.src]))
        ):
            work[node] = Work(cost // len(below) + 1)
        elif node.op in (Ops.GATHER, Ops.CHECK):
            work[node] = Work(LOAD_COST + (cost if node.op is Ops.GATHER else below[node.src[0]].cost))
        else:
            work[node] = Work(LOAD_COST, reduces=node.op is Ops.CONCAT)
        if node in ends:
            work[node] = Work(work[node].cost + HEAVY, True, True)
        if work[node].contracts and len(readers[node]) > 1:
            ends.add(_meeting_point(node, readers, places))
    return work


def _meeting_point(node: UOp, readers: Mapping[UOp, set[UOp]], places: Mapping[UOp, int]) -> UOp | None:
    """Where a node's readers become one again after a little elementwise work, as those of GELU's input do."""
    pending = set(readers[node])
    for _ in range(HEAVY):
        first = min(pending, key=places.__getitem__)
        if first.op not in ELEMENTWISE or (len(pending) > 1 and not readers[first]) or len(pending) > HEAVY:
            break
        if len(pending) == 1:
            return first
        pending = pending - {first} | readers[first]
    return None


def _shared(work: Work) -> Work:
    return Work(LOAD_COST if work.cost > HEAVY else work.cost)


def _has_light_parts(parts: Collection[Work]) -> bool:
    """A few parts that are little more than loads, such as an image and its repeated edges, are read where they lie."""
    return len(parts) <= 3 and all(part.cost <= 2 * LOAD_COST for part in parts)


def _is_rolled(node: UOp) -> bool:
    """Whether a CONCAT is of two slices of one value. If that is stored, they are read where they lie."""
    return len(node.src) == 2 and all(part.op is Ops.SHRINK and part.src == node.src[0].src for part in node.src)


def _size(node: UOp) -> int:
    return estimate(element_count(node.shape))


def is_stack(node: UOp) -> bool:
    """Whether a CONCAT is along a tiny axis, so that its parts can be the rows of one tile."""
    return upper(node.shape[node.arg]) <= TINY_EXTENT


def evaluations(use: Use) -> int:
    """How often a use computes its element, once that is lifted out of the loops that it does not vary with."""
    varying = use.element.ranges
    if use.role is Role.OPERAND or varying == use.site.rows:
        return points(varying)
    return points(axis for axis in _enclosing(use) if axis in varying or not is_tiny(axis))


def _enclosing(use: Use) -> tuple[UOp, ...]:
    varying = use.element.ranges
    return use.loops[: max((depth + 1 for depth, axis in enumerate(use.loops) if axis in varying), default=0)]


def reason_to_store(node: UOp, uses: Collection[Use], work: Work, target: Target) -> str | None:
    """None if the node is better computed where it is used."""
    size, cost = _size(node), work.cost
    if narrowed(node) is not node:
        return None  # its source takes half the memory, and tensor cores need that
    if node.op is Ops.CONCAT and work.reduces:
        return "each part is written in its place"
    if node.src and any(divisions_in(use.element.at) > MAX_DIVISIONS for use in uses):
        return "its reader's index has grown too tangled"
    if node.op is Ops.RESHAPE and node.src[0].op is not Ops.PARAM and any(map(_divides_slowly, uses)):
        return "its reader would divide to find each element"
    if node.op is Ops.PAD and any(use.role is Role.OPERAND and evaluations(use) > size for use in uses):
        return "a contraction reads its padding many times"
    if node.op is Ops.REDUCE and not is_short(node):
        return _reason_to_store_reduction(node, uses, size, target)
    if node.op not in ELEMENTWISE and node.op not in (Ops.REDUCE, Ops.GATHER, Ops.CONCAT):
        return None
    if work.contracts and _obstacle_to_contraction(uses, size):
        return "it finishes a contraction, which its reader cannot hold"
    if target.is_gpu and cost > LOAD_COST + 2 and any(map(_feeds_many_blocks, uses)) and size <= _largest_below(node):
        return "each block of a contraction would compute it again"
    if node.op is Ops.REDUCE and not all(map(_has_room_for_fold, uses)):
        return "its reader cannot hold a reduction"
    if cost and any(use.site.nodes > MAX_NODES for use in uses):
        return "its reader has grown too long"
    counts: dict[tuple[Site, Element], int] = {}
    for use in uses:
        counts[use.site, use.element] = max(counts.get((use.site, use.element), 0), evaluations(use))
    total = sum(counts.values())
    repeated = len({site for site, _ in counts}) > 1 or (len(counts) > 1 and total > size)
    if repeated and (cost > HEAVY or len(counts) * cost > 4 * HEAVY) and size <= _largest_below(node) * 8:
        return f"it is needed in {len(counts)} places"
    load, kernel = (GPU_LOAD_COST, GPU_KERNEL_COST) if target.is_gpu else (LOAD_COST, KERNEL_COST)
    if total * cost > size * (cost + STORE_COST) + total * load + kernel:
        return f"it would be computed {total / max(size, 1):.1f} times over"
    return None


def _feeds_many_blocks(use: Use) -> bool:
    return use.role is Role.OPERAND and points(set(use.site.axes) - use.element.ranges) > WIDEST_TILE


def _has_room_for_fold(use: Use) -> bool:
    return use.site.takes_folds and use.site.folds < MAX_FOLDS and use.role is not Role.OPERAND


def _divides_slowly(use: Use) -> bool:
    """Whether a RESHAPE leaves divisions that no split of a range removes, as when it is read through padding."""
    node, index, mask = use.element
    if mask is TRUE and all(isinstance(extent, int) for extent in node.shape):
        return False
    atoms = (atom for place in INDEX_MAPS[Ops.RESHAPE](node, index)[0] for atom in atoms_of(place))
    mixed = [atom for atom in atoms if atom.op in (Ops.IDIV, Ops.IMOD) and len(atom.ranges) > 1]
    return any(mask is not TRUE or atom.src[1].op is not Ops.CONST for atom in mixed)


def _largest_below(node: UOp) -> int:
    """The size of the largest thing that a node is broadcast from, a few steps down."""
    frontier, sizes = {node}, [1]
    for _ in range(HEAVY):
        leaves = {each for each in frontier if each.op not in ELEMENTWISE}
        sizes += (estimate(element_count((e.src[0] if e.op is Ops.EXPAND else e).shape)) for e in leaves)
        frontier = {source for each in frontier - leaves for source in each.src}
    return max(sizes + [estimate(element_count(each.shape)) for each in frontier])


def _obstacle_to_reduction(uses: Collection[Use], size: int) -> str | None:
    if len({(use.site, use.element) for use in uses}) > 1:
        return "its readers disagree on how to index it"
    element = next(iter(uses)).element
    if not all(map(_has_room_for_fold, uses)):
        return "its reader cannot hold a reduction"
    if element.mask is not TRUE or points(element.ranges) > size:
        return "it is read through padding or more than once"
    return None


def _obstacle_to_contraction(uses: Collection[Use], size: int) -> str | None:
    element, site, *_ = next(iter(uses))
    if site.folds or element.ranges != set(site.axes) or any(use.role is not Role.PLAIN for use in uses):
        return "a contraction takes only elementwise work after it"
    return _obstacle_to_reduction(uses, size)


def _reason_to_store_reduction(node: UOp, uses: Collection[Use], size: int, target: Target) -> str | None:
    if is_contraction(node):
        return _obstacle_to_contraction(uses, size)
    if obstacle := _obstacle_to_reduction(uses, size):
        return obstacle
    element, site, *_ = next(iter(uses))
    varying = element.ranges
    tasks = target.cores if site.rows in (None, varying) else points(site.rows or ())
    if tasks < target.cores and _size(node.src[0]) > SERIAL_POINTS:  # within a row, even a GPU runs these in turn
        return "its reader's rows are too few to share among threads"
    if all(_needs_no_rows(use) for use in uses):
        return None
    if not varying <= set(site.axes) or site.rows not in (None, varying):
        return "it is broadcast along other axes than its reader's rows"
    if site.innermost in varying and 2 * _size(node.src[0]) < points(site.axes):
        return "its reader would have to run down its columns"
    strip = 4 * target.vector_bytes // node.dtype.itemsize if site.innermost in varying else 1
    elements = max(_size(node.src[0]), points(site.axes))
    large = is_worth_sharing(elements, points(varying) // strip, target) or site.terms > max(elements, SERIAL_POINTS)
    if points(varying) < strip * target.cores and large:
        return "its rows are too few to share among threads"
    return None


def _needs_no_rows(use: Use) -> bool:
    """Whether a reduction is computed once for each of its elements with its reader's loops as they stand."""
    around = {*_enclosing(use), *(axis for axis in use.loops if axis in use.site.axes)}
    return all(is_tiny(axis) and use.role is Role.REDUCED for axis in around - use.element.ranges)


def admit(node: UOp, uses: Collection[Use]) -> Role | None:
    """Record that a node joins its readers' kernels, and give the role of its sources where that changes."""
    for site in {use.site for use in uses}:
        site.nodes += length_of(node)
        if node.origin and node.src and node.op not in MOVEMENT:  # constants and their broadcasts serve many lines
            site.origins.add(node.origin)
    if node.op is not Ops.REDUCE:
        return None
    contraction = is_contraction(node)
    for use in uses:
        use.site.folds += 1
        use.site.terms = max(use.site.terms, _size(node.src[0]))
        use.site.takes_folds &= not contraction
        if not is_short(node) and not _needs_no_rows(use):
            use.site.rows = use.element.ranges
    return Role.OPERAND if contraction else Role.REDUCED
