"""Indices and extents in canonical form: a plain `int` where constant, an `Affine` otherwise.

An `Affine` is a sum of products of atoms with integer coefficients. It is affine in the loop indices; products arise
because a stride may be a run-time size. An atom is any int64 node: a range, a size, a division that did not simplify,
a loaded index. Index arithmetic is exact, as no address comes near 64 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from jitgrad.ir import dtypes
from jitgrad.ir.bounds import product_bounds
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Index, Size
from jitgrad.ir.uop import UOp

Product = tuple[UOp, ...]
Terms = dict[Product, int]
EXACT_LIMIT = 2**60
"""Integers of less than this size can be kept as indices: a few of them add up without wrapping around."""
TRUE, FALSE = UOp.const(dtypes.bool, True), UOp.const(dtypes.bool, False)
_ZERO = UOp.const(dtypes.int64, 0)
_CONST, _AFFINE, _IMOD, _RANGE = Ops.CONST, Ops.AFFINE, Ops.IMOD, Ops.RANGE  # quicker to read than members of an Enum
_CANONICAL = frozenset({_AFFINE, Ops.IDIV, _IMOD, Ops.LE, Ops.AND, Ops.NOT, Ops.WHERE, Ops.LOAD, Ops.MIN, Ops.MAX})
"""The operations that `rebuild` has a rule for."""


class Affine:
    """Immutable. `terms` maps products of atoms to coefficients, none of them zero; the empty product is 1."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        def name(atom: UOp) -> str:
            if atom.op in (Ops.IDIV, Ops.IMOD):
                return f"(({index_of(atom.src[0])}) {'//' if atom.op is Ops.IDIV else '%'} ({index_of(atom.src[1])}))"
            return str(atom.arg.name) if atom.op is Ops.SIZE else f"{atom.op.name.lower()}{atom.serial}"

        products = (([] if c == 1 and p else [str(c)]) + [name(atom) for atom in p] for p, c in self.terms.items())
        return " + ".join("*".join(factors) for factors in products).replace("+ -", "- ")

    def __add__(self, other: Index) -> Index:
        if not other:
            return self
        terms = self.terms.copy()
        for product, coefficient in terms_of(other).items():
            terms[product] = terms.get(product, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            return self if other == 1 else Affine({p: c * other for p, c in self.terms.items()}) if other else 0
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                product = tuple(sorted(left + right, key=_age))
                terms[product] = terms.get(product, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        return divide(self, divisor)[0]

    def __rfloordiv__(self, dividend: int) -> Index:
        return divide(dividend, self)[0]

    def __mod__(self, divisor: Index) -> Index:
        return divide(self, divisor)[1]

    def __rmod__(self, dividend: int) -> Index:
        return divide(dividend, self)[1]

    @property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for product, coefficient in self.terms.items():
            least, greatest = product_bounds(coefficient, product)
            low, high = low + least, high + greatest
        return low, high


_age, _places = attrgetter("serial"), itemgetter(1)


def terms_of(index: Index) -> Terms:
    return index.terms if isinstance(index, Affine) else {(): index} if index else {}


def from_terms(terms: Terms) -> Index:
    if 0 in terms.values():
        terms = {product: coefficient for product, coefficient in terms.items() if coefficient}
    if not terms or (len(terms) == 1 and () in terms):
        return terms.get((), 0)
    for product, coefficient in terms.items():
        for atom in product:
            if atom.op is _IMOD and atom.src[1].op is _CONST and len(terms) > 1:  # x // n * n + x % n is x
                dividend, divisor, place = index_of(atom.src[0]), int(atom.src[1].arg), product.index(atom)
                stride = from_terms({product[:place] + product[place + 1 :]: coefficient})
                whole = _quotient(dividend, divisor) * (divisor * stride)
                if all(terms.get(p) == c for p, c in terms_of(whole).items() if p):
                    others = from_terms({p: c for p, c in terms.items() if p is not product})
                    return others - whole + dividend * stride
    return Affine(terms)


def size(name: str, low: int = 0, high: int = 2**40) -> Index:
    """An extent that is given when the compiled function runs."""
    return index_of(UOp(Ops.SIZE, dtypes.int64, (), Size(name, low, high)))


def index_of(node: UOp) -> Index:
    """The index that an int64 node computes."""
    if node.op is _CONST:
        return int(node.arg)
    if node.op is not _AFFINE:
        return Affine({(node,): 1})
    if node._index is None:
        node._index = combine(node, [index_of(source) for source in node.src])
    index: Index = node._index
    return index


def combine(node: UOp, atoms: list[Index]) -> Index:
    """An AFFINE node's value with these in place of its sources."""
    constant, products = node.arg
    terms: Terms = {(): constant}
    for coefficient, places in products:
        term = atoms[places[0]]
        for place in places[1:]:
            term = term * atoms[place]
        for product, factor in terms_of(term).items():
            terms[product] = terms.get(product, 0) + coefficient * factor
    return from_terms(terms)


def node_of(index: Index) -> UOp:
    """The int64 node that computes an index."""
    if isinstance(index, int):
        return UOp.const(dtypes.int64, index)
    if atom := lone_atom(index):
        return atom
    atoms = atoms_of(index)
    place = dict(zip(atoms, range(len(atoms)), strict=True)).__getitem__
    terms = [(coefficient, (*map(place, product),)) for product, coefficient in index.terms.items() if product]
    terms.sort(key=_places)
    node = UOp(_AFFINE, dtypes.int64, atoms, (index.terms.get((), 0), tuple(terms)))
    if node._index is None:
        node._index = index
    return node


def atoms_of(index: Index) -> list[UOp]:
    return sorted(set().union(*terms_of(index)), key=_age)


def ranges_of(indices: Iterable[Index]) -> frozenset[UOp]:
    return frozenset().union(*[atom.ranges for index in indices for product in terms_of(index) for atom in product])


def coefficient_of(index: Index, atom: UOp) -> Index:
    """What multiplies `atom` in `index`. Uses of it inside other atoms do not count."""
    terms = terms_of(index)
    products = [product for product in terms if atom in product]
    if not products or products == [(atom,)]:
        return terms.get((atom,), 0)
    return from_terms({tuple(a for a in product if a is not atom): terms[product] for product in products})


def lower(index: Index) -> int:
    """A lower bound, which knows that a range or a remainder stays below its run-time limit."""
    if isinstance(index, int):
        return index
    plain = index.bounds[0]
    for product, coefficient in index.terms.items():
        for atom in product if coefficient < 0 else ():
            top = _symbolic_top(atom)
            if top is not None and product.count(atom) == 1 and all(each.vmin >= 0 for each in product):
                others = from_terms({tuple(a for a in product if a is not atom): coefficient})
                return max(plain, lower(index + others * (top - index_of(atom))))
    return plain


def upper(index: Index) -> int:
    return -lower(-index)


def _symbolic_top(atom: UOp) -> Index | None:
    if atom.op in (_RANGE, _IMOD) and atom.src[-1].op is not _CONST:
        return index_of(atom.src[-1]) - 1
    return None


def divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """The quotient, rounded down, and the remainder, for a positive divisor."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor) if divisor else (0, 0)
    if divisor == 0:  # only an empty tensor has such an extent, and nothing reads it
        return 0, 0
    whole, rest = _split_multiples(dividend, divisor)
    if isinstance(divisor, int):
        if (block := lower(rest) // divisor) == upper(rest) // divisor:
            return whole + block, rest - block * divisor
    elif lower(rest) >= 0 and lower(divisor - rest) > 0:
        return whole, rest
    for factor in _common_factors(rest, divisor):  # (f * a + b) / (f * n), where b stays below f
        high, low = _split_multiples(rest, factor)
        if lower(low) >= 0 and lower(factor - low) > 0:
            quotient, remainder = divide(high, _split_multiples(divisor, factor)[0])
            return whole + quotient, remainder * factor + low
    return whole + _quotient(rest, divisor), _remainder(rest, divisor)


def _split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest` with index == whole * divisor + rest, moving only the terms that divide exactly."""
    if isinstance(divisor, Affine) and len(divisor.terms) > 1:
        leading = max(divisor.terms, key=len)
        guess = _split_multiples(index, Affine({leading: divisor.terms[leading]}))[0]
        return guess, index - guess * divisor
    ((factors, scale),) = terms_of(divisor).items()
    whole: Terms = {}
    rest: Terms = {}
    for product, coefficient in terms_of(index).items():
        if not product and not factors:
            whole[()], rest[()] = divmod(coefficient, scale)
        elif coefficient % scale == 0 and all(product.count(atom) >= factors.count(atom) for atom in factors):
            left = list(product)
            for atom in factors:
                left.remove(atom)
            whole[tuple(left)] = coefficient // scale
        else:
            rest[product] = coefficient
    return from_terms(whole), from_terms(rest)


def _common_factors(index: Index, divisor: Index) -> list[Index]:
    if len(terms_of(divisor)) > 1:
        return []
    ((factors, scale),) = terms_of(divisor).items()
    shared = {
        from_terms({tuple(atom for atom in dict.fromkeys(factors) if atom in product): math.gcd(coefficient, scale)})
        for product, coefficient in terms_of(index).items()
        if product
    }
    return sorted(shared - {1, divisor}, key=upper, reverse=True)


def lone_atom(index: Index) -> UOp | None:
    """The atom that `index` is, if it is no more than one."""
    if isinstance(index, Affine) and len(index.terms) == 1:
        ((product, coefficient),) = index.terms.items()
        if coefficient == 1 and len(product) == 1:
            return product[0]
    return None


def _quotient(dividend: Index, divisor: Index) -> Index:
    inner = lone_atom(dividend)
    if inner is not None and inner.op is Ops.IDIV and lower(index_of(inner.src[1]) * divisor) < EXACT_LIMIT:
        return index_of(inner.src[0]) // (index_of(inner.src[1]) * divisor)
    return index_of(UOp(Ops.IDIV, dtypes.int64, (node_of(dividend), node_of(divisor))))


def _remainder(dividend: Index, divisor: Index) -> Index:
    inner = lone_atom(dividend)
    if inner is not None and inner.op is Ops.IMOD and _split_multiples(index_of(inner.src[1]), divisor)[1] == 0:
        return index_of(inner.src[0]) % divisor
    return index_of(UOp(Ops.IMOD, dtypes.int64, (node_of(dividend), node_of(divisor))))


def digits_of(number: Index, extents: Sequence[Index]) -> list[Index]:
    """The row-major indices of the element with this number, which must lie below the product of the extents."""
    digits: list[Index] = []
    for extent in reversed(extents[1:]):
        number, digit = divide(number, extent)
        digits.insert(0, digit)
    return [number, *digits] if extents else []


def ceil_div(dividend: Index, divisor: int) -> Index:
    return (dividend + (divisor - 1)) // divisor


def minimum(a: Index, b: Index) -> Index:
    if lower(b - a) >= 0:
        return a
    return b if lower(a - b) >= 0 else index_of(node_of(a).minimum(node_of(b)))


def maximum(a: Index, b: Index) -> Index:
    if lower(a - b) >= 0:
        return a
    return b if lower(b - a) >= 0 else index_of(node_of(a).maximum(node_of(b)))


def nonnegative(index: Index) -> UOp:
    """The condition `0 <= index`, the one form that masks are made of; a constant where bounds decide it."""
    if lower(index) >= 0:
        return TRUE
    if upper(index) < 0:
        return FALSE
    common = math.gcd(*(coefficient for product, coefficient in terms_of(index).items() if product))
    return UOp(Ops.LE, dtypes.bool, (_ZERO, node_of(from_terms({p: c // common for p, c in terms_of(index).items()}))))


def tested_index(condition: UOp) -> Index | None:
    """The `index` of a condition `0 <= index`."""
    return index_of(condition.src[1]) if condition.op is Ops.LE and condition.src[0] is _ZERO else None


def within(index: Index, extent: Index) -> UOp:
    return all_of((nonnegative(index), nonnegative(extent - 1 - index)))


def conditions_of(mask: UOp) -> list[UOp]:
    """The conditions that `all_of` joined."""
    return [c for c in mask.toposort(lambda node: node.op is Ops.AND) if c.op is not Ops.AND and c is not TRUE]


def all_of(masks: Iterable[UOp]) -> UOp:
    conditions = {condition for mask in masks if mask is not TRUE for condition in conditions_of(mask)}
    joined = TRUE
    for condition in sorted(conditions, key=_age):
        joined = condition if joined is TRUE else joined & condition
    return FALSE if FALSE in conditions else joined


def rebuild(node: UOp, src: list[UOp]) -> UOp:
    """`node` over new sources, with indices and masks in canonical form again."""
    if tuple(src) == node.src:
        return node
    if node.op not in _CANONICAL:
        return node.replace(src=src)
    if node.op is Ops.LOAD:
        return UOp.const(node.dtype, 0) if src[2] is FALSE else node.replace(src=src)
    if node.op is _AFFINE:
        return node_of(combine(node, [index_of(source) for source in src]))
    if node.op in (Ops.IDIV, Ops.IMOD):
        return node_of(divide(index_of(src[0]), index_of(src[1]))[node.op is Ops.IMOD])
    if node.op is Ops.LE and src[0] is _ZERO:
        return nonnegative(index_of(src[1]))
    if node.op is Ops.AND and node.dtype is dtypes.bool and (TRUE in src or FALSE in src):
        return FALSE if FALSE in src else src[src[0] is TRUE]
    if node.op is Ops.NOT and src[0] in (TRUE, FALSE):
        return FALSE if src[0] is TRUE else TRUE
    if node.op is Ops.WHERE and src[0].op is Ops.CONST:
        return src[1] if src[0].arg else src[2]
    if node.op in (Ops.MIN, Ops.MAX) and node.dtype is dtypes.int64:
        return node_of((minimum if node.op is Ops.MIN else maximum)(index_of(src[0]), index_of(src[1])))
    return node.replace(src=src)


def substitute(index: Index, values: Mapping[UOp, Index]) -> Index:
    """`index` with some atoms replaced, also inside other atoms."""
    if isinstance(index, int):
        return index
    rebuilt: dict[UOp, UOp] = {}
    root = node_of(index)
    for node in root.toposort(lambda node: node not in values):
        rebuilt[node] = node_of(values[node]) if node in values else rebuild(node, [rebuilt[s] for s in node.src])
    return index_of(rebuilt[root])


def evaluate(index: Index, sizes: Mapping[str, int]) -> int:
    """The value of an extent, given the run-time sizes by name."""
    if isinstance(index, int):
        return index
    total = 0
    for product, term in index.terms.items():
        for atom in product:
            if atom.op is Ops.SIZE:
                term *= sizes[atom.arg.name]
            else:
                term *= _ON_SIZES[atom.op](*[evaluate(index_of(source), sizes) for source in atom.src])
        total += term
    return total


_ON_SIZES: dict[Ops, Callable[[int, int], Any]] = {
    Ops.IDIV: lambda a, b: divide(a, b)[0],
    Ops.IMOD: lambda a, b: divide(a, b)[1],
    Ops.MIN: min,
    Ops.MAX: max,
}
