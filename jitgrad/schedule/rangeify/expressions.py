"""One element of a graph node as a schedule-level expression."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import sub
from typing import NamedTuple

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import (
    EXACT_LIMIT,
    FALSE,
    TRUE,
    all_of,
    conditions_of,
    divide,
    index_of,
    node_of,
    nonnegative,
    ranges_of,
    terms_of,
    within,
)
from jitgrad.ir.bounds import unwrapped_bounds
from jitgrad.ir.opcodes import MOVEMENT
from jitgrad.ir.payloads import Index, Shape
from jitgrad.ir.shapes import with_extent
from jitgrad.ir.uop import toposort
from jitgrad.schedule.rangeify.movement import INDEX_MAPS
from jitgrad.schedule.ranges import estimate, fold, ranges_over

MAX_DIVISIONS = 8
"""Reshapes that cut across each other nest divisions, as do rounds of a hash. An index with more is not simplified."""
_DIVISIONS = (Ops.IDIV, Ops.IMOD)


class Element(NamedTuple):
    """The element of `node` at `index`. Where `mask` is false the index may lie outside, and any value will do."""

    node: UOp
    at: Shape
    mask: UOp

    @property
    def ranges(self) -> frozenset[UOp]:
        return ranges_of(self.at) | self.mask.ranges


class Recipe(NamedTuple):
    """What an element is computed from: other elements, under the ranges that a reduction binds."""

    sources: Sequence[Element]
    bound: Sequence[UOp] = ()
    inside: Sequence[UOp] = ()
    """For a movement or a CONCAT, where each source gives the element."""


def element_of(node: UOp, index: Shape, mask: UOp = TRUE) -> Element:
    return Element(node, index, mask) if node.shape else Element(node, (), TRUE)


def recipe_for(element: Element, index_value: Callable[[Element], Index]) -> Recipe:
    """`index_value` gives the value of an element of a gather's indices."""
    node, index, mask = element
    if node.op in MOVEMENT:
        index, inside = INDEX_MAPS[node.op](node, index)
        both = mask if inside is TRUE else all_of((mask, inside))
        return Recipe([] if both is FALSE else [element_of(node.src[0], index, both)], inside=[inside])
    if node.op is Ops.CONCAT:
        parts = sorted(_parts(element), key=lambda part: estimate(part[0].node.shape[node.arg]))
        return Recipe([source for source, _ in parts], inside=[inside for _, inside in parts])
    if node.op is Ops.REDUCE:
        bound, inner = ranges_over(tuple(node.src[0].shape[axis] for axis in node.arg.axes), element.ranges)
        places = dict(zip(node.arg.axes, inner, strict=True))
        return Recipe([element_of(node.src[0], tuple(places.get(a, i) for a, i in enumerate(index)), mask)], bound)
    if node.op is Ops.GATHER:
        index = tuple(index_value(element_of(source, index, mask)) for source in node.src[1:])
        return Recipe([element_of(node.src[0], index, mask)])
    sources = node.src[:1] if node.op in (Ops.CHECK, Ops.STORED) else node.src
    return Recipe([element_of(source, index, mask) for source in sources])


def _parts(element: Element) -> Iterator[tuple[Element, UOp]]:
    """The element of each part of a CONCAT that may be meant, and when it is."""
    node, index, mask = element
    extents = tuple(part.shape[node.arg] for part in node.src)
    for part, extent, (place, inside) in zip(node.src, extents, _places_in(index[node.arg], extents), strict=True):
        if inside is not FALSE and extent != 0:
            at = with_extent(index, node.arg, 0 if extent == 1 else place)
            yield Element(part, at, mask if extent == 1 else all_of((mask, inside))), inside


@lru_cache(maxsize=16)  # a stack inside another is read at one place many times
def _places_in(place: Index, extents: Shape) -> list[tuple[Index, UOp]]:
    """Where a place falls in each of some parts laid end to end, and whether that is inside it."""
    places = accumulate(extents[:-1], sub, initial=place)
    return [(at, within(at, extent)) for at, extent in zip(places, extents, strict=True)]


def compute(element: Element, recipe: Recipe, values: list[UOp]) -> UOp:
    """The element's expression, given those of its recipe's sources."""
    node = element.node
    if node.op is Ops.IOTA:
        return node_of(element.at[0])
    if node.op is Ops.REDUCE:
        return fold(node.arg.op, values[0], recipe.bound)
    if node.op in (Ops.GATHER, Ops.CHECK, Ops.STORED):
        return values[0]
    if node.op in MOVEMENT and not values:
        return UOp.const(node.dtype, 0)
    if node.op in MOVEMENT:
        return _zero_outside(recipe.inside[0], values[0])
    if node.op is Ops.CONCAT:  # the longest part is tested first, so that the others drop out of its interior
        chosen = values[0] if values else UOp.const(node.dtype, 0)
        for inside, value in zip(recipe.inside[1:], values[1:], strict=True):
            chosen = inside.where(value, chosen)
        return chosen
    return _as_index_arithmetic(node, values) or UOp(node.op, node.dtype, values, node.arg)


def _zero_outside(inside: UOp, value: UOp) -> UOp:
    if inside is TRUE or (value.op is Ops.LOAD and set(conditions_of(inside)) <= set(conditions_of(value.src[2]))):
        return value
    return inside.where(value, UOp.const(value.dtype, 0))


def divisions_in(indices: Iterable[Index]) -> int:
    atoms = [atom for place in indices for product in terms_of(place) for atom in product if atom.op in _DIVISIONS]
    return sum(node.op in _DIVISIONS for node in toposort(atoms)) if atoms else 0


def exact_index(value: UOp) -> Index | None:
    """The index that an integer expression equals, if it is made of ranges and sizes."""
    if value.op is Ops.CAST and value.src[0].dtype is dtypes.int64 and value.bounds == value.src[0].bounds:
        value = value.src[0]
    if value.dtype.is_integer and value.op in _INDEX_OPS and max(-value.vmin, value.vmax) < EXACT_LIMIT:
        return index_of(value)
    return None


def gathered_index(value: UOp) -> Index:
    """A gather's index. Positions that are added to data stay apart from it, so that `x[i + arange(n)]` loads a run."""
    if value.op in (Ops.ADD, Ops.SUB) and (step := exact_index(value.src[1])) is not None:
        return index_of(value.src[0]) + (step if value.op is Ops.ADD else -step)
    return index_of(value)


def _as_index_arithmetic(node: UOp, values: list[UOp]) -> UOp | None:
    """Integer arithmetic on positions becomes an index, so that a gather by it is an ordinary load."""
    if node.op not in _INDEX_RULES or not values[0].dtype.is_integer:
        return None
    indices = [index for value in values if (index := exact_index(value)) is not None]
    if len(indices) < len(values) or (node.op is Ops.MUL and all(value.ranges for value in values)):
        return None
    if divisions_in(indices) > MAX_DIVISIONS or (node.op not in (Ops.LE, Ops.LT) and _may_wrap(node, values)):
        return None
    result = _INDEX_RULES[node.op](*indices)
    if result is None or isinstance(result, UOp):
        return result
    return UOp.const(node.dtype, result) if isinstance(result, int) else node_of(result).cast(node.dtype)


def _may_wrap(node: UOp, values: list[UOp]) -> bool:
    bounds = unwrapped_bounds(UOp(node.op, node.dtype, values)) if node.dtype.is_integer else None
    return bounds is None or bounds[0] < node.dtype.lowest or bounds[1] > node.dtype.highest


_INDEX_OPS = (Ops.CONST, Ops.RANGE, Ops.SIZE, Ops.AFFINE, Ops.IDIV, Ops.IMOD)
_INDEX_RULES: dict[Ops, Callable[..., Index | UOp | None]] = {
    Ops.CAST: lambda a: a,
    Ops.NEG: lambda a: -a,
    Ops.ADD: lambda a, b: a + b,
    Ops.SUB: lambda a, b: a - b,
    Ops.MUL: lambda a, b: a * b,
    Ops.FLOORDIV: lambda a, b: divide(a, b)[0],
    Ops.MOD: lambda a, b: divide(a, b)[1],
    Ops.SHR: lambda a, b: divide(a, 1 << b)[0] if isinstance(b, int) and 1 << b < EXACT_LIMIT else None,
    Ops.AND: lambda a, b: divide(a, b + 1)[1] if isinstance(b, int) and b > 0 and b & (b + 1) == 0 else None,
    Ops.LE: lambda a, b: nonnegative(b - a),
    Ops.LT: lambda a, b: nonnegative(b - a - 1),
}
