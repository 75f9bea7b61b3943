"""`einsum`: a string of subscripts and its operands become contractions of two at a time."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import combinations
from typing import NamedTuple

from jitgrad.ir import Ops, UOp, affine
from jitgrad.ir.payloads import Index
from jitgrad.ops import nodes
from jitgrad.ops.contraction import Labels, aligned, contract
from jitgrad.ops.promotion import promote

__all__ = ["einsum"]

_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_NOMINAL_EXTENT = 1024  # what a run-time extent counts as when orders are compared: more than a typical small axis


class _Term(NamedTuple):
    value: UOp
    labels: Labels


def _parts(subscripts: str) -> tuple[str, str | None, str]:
    """The letters before an ellipsis, the ellipsis if there is one, and the letters after it."""
    found = _SUBSCRIPTS.fullmatch(subscripts)
    if found is None:
        raise ValueError(f"einsum: {subscripts!r} must be letters, with at most one '...'")
    return found[1], found[2], found[3]


def _term(subscripts: str, x: UOp) -> _Term:
    """Letters label themselves. The axes under an ellipsis are numbered from its end, as broadcasting pairs them."""
    before, ellipsis, after = _parts(subscripts)
    spare = len(x.shape) - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise ValueError(f"einsum: {subscripts!r} does not fit an operand of shape {x.shape}")
    return _Term(x, (*before, *range(-spare, 0), *after))


def _result_labels(subscripts: str | None, terms: list[_Term]) -> Labels:
    uses = Counter(label for term in terms for label in term.labels)
    unnamed = sorted(label for label in uses if isinstance(label, int))
    if subscripts is None:
        return (*unnamed, *sorted(label for label in uses if isinstance(label, str) and uses[label] == 1))
    before, ellipsis, after = _parts(subscripts)
    if unnamed and not ellipsis:
        raise ValueError(f"einsum: the result {subscripts!r} needs '...' for the operands' unnamed axes")
    for letter in before + after:
        if letter not in uses or subscripts.count(letter) > 1:
            raise ValueError(f"einsum: {letter!r} must appear in an operand, and only once in the result")
    return (*before, *unnamed, *after)


def _extents(terms: list[_Term]) -> dict[Hashable, Index]:
    extents: dict[Hashable, Index] = {}
    for value, labels in terms:
        for label, extent in zip(labels, value.shape, strict=True):
            known = extents.setdefault(label, extent)
            if extent != value.shape[labels.index(label)] or (known != extent and 1 not in (known, extent)):
                shown = label if isinstance(label, str) else "..."
                raise ValueError(f"einsum: an axis labelled {shown!r} has extents {known} and {extent}")
            extents[label] = known if extent == 1 else extent
    return extents


def _diagonal(term: _Term) -> _Term:
    """The term with each label once."""
    labels = tuple(dict.fromkeys(term.labels))
    if labels == term.labels:
        return term
    shape = tuple(term.value.shape[term.labels.index(label)] for label in labels)
    indices = [nodes.positions(shape, labels.index(label)) for label in term.labels]
    return _Term(nodes.gather(term.value, indices), labels)


def _summed(term: _Term, kept: Labels) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(nodes.drop_axes(nodes.reduce(Ops.ADD, term.value, axes), axes), kept)


def _surviving(terms: list[_Term], chosen: tuple[int, ...], result: Labels) -> Labels:
    """The labels of the chosen terms that the result or another term still needs."""
    needed = {*result, *(label for number, term in enumerate(terms) if number not in chosen for label in term.labels)}
    return tuple(dict.fromkeys(label for number in chosen for label in terms[number].labels if label in needed))


def _best_pair(terms: list[_Term], result: Labels, extents: dict[Hashable, Index]) -> tuple[int, int]:
    """Greedily, the pair that shrinks the operands most, and among those the one that multiplies least."""

    def size(labels: Iterable[Hashable]) -> int:
        known = (extents[label] for label in labels)
        return math.prod(n if isinstance(n, int) else min(affine.upper(n), _NOMINAL_EXTENT) for n in known)

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        left, right = (terms[number].labels for number in pair)
        return size(_surviving(terms, pair, result)) - size(left) - size(right), size({*left, *right})

    return min(combinations(range(len(terms)), 2), key=cost)


def einsum(subscripts: str, /, *operands: UOp) -> UOp:
    """A sum of products in Einstein's notation, as in `einsum("bij,bjk->bik", a, b)`.

    `...` stands for axes that broadcast, and a letter repeated in an operand takes its diagonal. Without `->`, the
    result has the letters that appear once, in alphabetical order.
    """
    if not isinstance(subscripts, str):
        raise TypeError("einsum: the first argument must be a string of subscripts")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(named := inputs.split(",")) != len(operands):
        raise ValueError(f"einsum: {subscripts!r} names {len(named)} operands, but there are {len(operands)}")
    values = promote("einsum", *operands)
    terms = [_term(letters, nodes.widen(value)) for letters, value in zip(named, values, strict=True)]
    result, extents = _result_labels(output if arrow else None, terms), _extents(terms)
    terms = [_summed(_diagonal(term), _surviving(terms, (number,), result)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        pair = _best_pair(terms, result, extents)
        labels = _surviving(terms, pair, result) if len(terms) > 2 else result
        product = _Term(contract(*terms[pair[0]], *terms[pair[1]], labels), labels)
        terms = [term for number, term in enumerate(terms) if number not in pair] + [product]
    return aligned(*terms[0], result).cast(values[0].dtype)
