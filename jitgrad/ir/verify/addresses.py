"""Takes a kernel at the schedule or the tile level. Raises CompilerError if an access is sure to leave its memory.

Each access is tried at the two corners of its loops where its index is least and greatest. The loops do pass through
those points, so nothing sound is refused. An index that comes from data is not followed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from jitgrad.errors import CompilerError
from jitgrad.ir.affine import coefficient_of, index_of, lower, substitute, upper
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.payloads import Index
from jitgrad.ir.tiles import Loop, TileKernel
from jitgrad.ir.uop import UOp, toposort

_Ends: TypeAlias = dict[UOp, tuple[Index, Index]]
"""The first and the last value of each counter, outermost first."""
_DATA = (Ops.LOAD, Ops.RESULT, Ops.FOLD, Ops.SCAN)


def verify_addresses(kernel: UOp | TileKernel) -> None:
    """The kernel must have passed its level's verifier."""
    tasks: _Ends = {} if isinstance(kernel, UOp) else {kernel.task: (0, kernel.tasks - 1)}
    for access, ends in _accesses(kernel if isinstance(kernel, UOp) else kernel.body, tasks):
        memory = access.memory.arg
        for index in _extremes(access, ends):
            if upper(index) < 0 or lower(index - memory.size) >= 0:
                place = f"the {memory.size} elements of {memory.space} memory {memory.number}"
                raise CompilerError(f"a {access.op.name} reaches index {index}, outside {place}")


def _accesses(root: UOp, outermost: _Ends) -> Iterator[tuple[UOp, _Ends]]:
    """Each LOAD and STORE once, with the loops around it."""
    pending, seen = [(root, outermost)], set()
    while pending:
        node, ends = pending.pop()
        if node in seen or node.op in (Ops.AFTER, Ops.RESULT):  # they lead to statements that stand elsewhere
            continue
        seen.add(node)
        if node.op is Ops.LOOP:
            loop = Loop.of(node)
            ends = ends | {loop.counter: (index_of(loop.start), index_of(loop.stop) - 1)}
        elif node.bound_ranges:
            ends = ends | {axis: (0, index_of(axis.src[0]) - 1) for axis in node.bound_ranges}
        if node.op in (Ops.LOAD, Ops.STORE):
            yield node, ends
        pending += ((source, ends) for source in node.src)


def _extremes(access: UOp, ends: _Ends) -> Iterator[Index]:
    """The index at each of the two corners, unless a loop is empty there or the mask may be false."""
    parts = toposort((access.src[1], access.mask), lambda node: node.op not in _DATA)
    if any(node.op in _DATA for node in parts):
        return
    ends = ends | {node: (0, node.vmax) for node in parts if node.op in (Ops.IOTA, Ops.THREAD)}
    index = index_of(access.src[1])
    for greatest in (False, True):
        corner: dict[UOp, Index] = {}
        for counter, span in ends.items():
            first, last = (substitute(end, corner) for end in span)
            if upper(last - first) < 0:
                break
            corner[counter] = last if (lower(coefficient_of(index, counter)) >= 0) == greatest else first
        else:
            if lower(substitute(index_of(access.mask), corner)):
                yield substitute(index, corner)
