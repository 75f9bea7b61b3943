"""What work costs, in vector instructions for each element, and the limits on a kernel's size."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp
from jitgrad.ir.opcodes import ELEMENTWISE, MATHS, MOVEMENT
from jitgrad.ir.target import Target

HEAVY = 24
"""Work beyond this is not copied into a second kernel, where it would also have to be compiled again."""
MAX_NODES = 600
"""LLVM's time grows faster than a kernel's length from about here."""
MAX_FOLDS = 12
SERIAL_POINTS = 1 << 16
"""Below this many elements, sharing a kernel out among threads gains too little to shape it for."""
OP_COSTS = {
    **dict.fromkeys(ELEMENTWISE, 1),
    **dict.fromkeys(MATHS, 16),
    **dict.fromkeys((Ops.DIV, Ops.SQRT, Ops.RSQRT), 8),
    **dict.fromkeys((Ops.FLOORDIV, Ops.MOD), 24),
}
_LENGTHS = dict.fromkeys(MOVEMENT, 0) | dict.fromkeys(MATHS, 16) | dict.fromkeys((Ops.SIN, Ops.COS, Ops.TAN), 48)


def length_of(node: UOp) -> int:
    """What a node counts towards `MAX_NODES`. A maths function is expanded later, with its rare paths."""
    return _LENGTHS.get(node.op, 1)


def is_worth_sharing(elements: int, tasks: int, target: Target) -> bool:
    """Whether work that makes so many tasks is worth another kernel that makes more. A GPU's task is a whole block."""
    return elements > SERIAL_POINTS * (max(tasks, 1) if target.is_gpu else 1)
