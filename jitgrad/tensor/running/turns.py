"""Keeps collectives in the order of their lines.

Each one reads and assigns a hidden counter tensor, the *turn*, which traces and loops carry like any other state.
Outside a trace a collective runs at once, so reading a tensor never communicates.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from jitgrad.ir import UOp, dtypes
from jitgrad.ir.uop import toposort
from jitgrad.ops import nodes
from jitgrad.ops.collective_order import TURN, communicates, sign_of_end
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.operations import apply
from jitgrad.tensor.lazy.placement import CPU, settle
from jitgrad.tensor.lazy.terms import Term, copied, detached
from jitgrad.tensor.running.eager import compute


@cache
def turn() -> Handle:
    return wrap(copied(ctypes.c_int64(0), dtypes.int64, (), placed=True), None)


def run_together(terms: Iterable[Term]) -> None:
    """In one program, whatever their devices, so that the collectives under them run once."""
    if current_mode().scope is None and (pending := [term for term in terms if term.buffer is None]):
        compute(pending)


def pass_turn(following: Term, results: Sequence[Term]) -> None:
    run_together([following, *results])
    turn()._local()._rebind(following)


def ends_of_collectives(roots: Sequence[UOp], operands: Mapping[UOp, int]) -> list[UOp]:
    """A value for each collective between the operands and the roots."""
    order = toposort(roots, lambda node: node not in operands)
    return [sign_of_end(node) for node in order if node not in operands and communicates(node)]


def _after(value: UOp, *ends: UOp) -> UOp:
    return nodes.stored(value, TURN, ends)


def pass_turn_after(ends: Sequence[Term], results: Sequence[Term]) -> None:
    """The collectives in a gradient come after all earlier ones, and before all later ones."""
    pass_turn(settle(apply(_after, turn()._local()._term, *map(detached, ends)), CPU), results)
