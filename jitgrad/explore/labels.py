"""Takes a node or a source line. Gives what the drawings and the debugger say of it."""

from __future__ import annotations

import linecache
import os
from collections.abc import Mapping

from jitgrad.explore.tables import shortened
from jitgrad.ir import Ops, UOp
from jitgrad.ir.opcodes import ELEMENTWISE, MOVEMENT
from jitgrad.ir.printer import operation_name
from jitgrad.ir.uop import GradientOrigin, LabelledOrigin, Origin

INPUTS = frozenset({Ops.PARAM, Ops.BUFFER})

_FAMILIES = {
    **dict.fromkeys((*INPUTS, Ops.CONST, Ops.SIZE, Ops.MEMORY, Ops.RANGE, Ops.VARIABLE), "input"),
    **dict.fromkeys(ELEMENTWISE, "elementwise"),
    **dict.fromkeys((*MOVEMENT, Ops.CONCAT, Ops.AFFINE, Ops.IDIV, Ops.IMOD), "movement"),
    **dict.fromkeys((Ops.REDUCE, Ops.CUMULATIVE, Ops.FOLD, Ops.SCAN), "reduction"),
    Ops.COMPOSITE: "composite",
}
COLOURS = {
    "input": "#eef0f3",
    "elementwise": "#dbeafe",
    "movement": "#fef6d8",
    "reduction": "#fed7aa",
    "composite": "#e9d5ff",
    "other": "#cffafe",
}
"""For each family of operations. Red and green are left to mark changes."""


def family_of(node: UOp) -> str:
    return _FAMILIES.get(node.op, "other")


def is_operation(node: UOp) -> bool:
    return bool(node.src) or node.op is Ops.IOTA


def title_of(node: UOp, names: Mapping[UOp, str]) -> str:
    """An input's name, or else the operation's."""
    return names.get(node) or operation_name(node)


def place_of(origin: Origin) -> str:
    """`model.py:12`, or `the gradient of model.py:12`."""
    return "the gradient of " * isinstance(origin, GradientOrigin) + f"{os.path.basename(origin.file)}:{origin.line}"


def code_of(origin: Origin) -> str:
    """The text of the line, if it is Python that can be read from a file or a notebook's cell."""
    if isinstance(origin, LabelledOrigin):
        return shortened(origin.label)
    linecache.checkcache(origin.file)  # or an edited file would show its old lines
    is_python = origin.file.endswith(".py") or origin.file in linecache.cache
    return shortened(linecache.getline(origin.file, origin.line).strip()) if is_python else ""
