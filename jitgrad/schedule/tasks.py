"""How a kernel's outer axes are cut into tasks for the threads."""

from __future__ import annotations

from collections.abc import Mapping

from jitgrad.ir import UOp
from jitgrad.ir.target import Target
from jitgrad.schedule.ranges import points

FORK_CYCLES = 3000
"""What sharing a kernel out costs, with the cache lines that move between cores."""
TASKS_PER_CORE = 8
"""Enough that a thread that falls behind leaves little for the others to wait for."""


def tasks_wanted(cycles: float, target: Target) -> int:
    if target.cores == 1 or cycles < 2 * FORK_CYCLES:
        return 1
    rounds = max(1, min(TASKS_PER_CORE, int(cycles // (4 * FORK_CYCLES * target.cores))))
    return min(rounds * target.cores, int(cycles // FORK_CYCLES))


def tile_count(axis: UOp, step: int) -> int:
    return max(-(-points([axis]) // step), 1)


def cut(steps: Mapping[UOp, int], pieces: int) -> dict[UOp, int]:
    """How many tiles of each axis go in a block, to make about `pieces` blocks. Outer axes are cut first.

    `steps` gives each axis's tile size. An axis that would be cut very unevenly is taken one tile at a time instead.
    """
    counts = {}
    for place, (axis, step) in enumerate(steps.items()):
        tiles = tile_count(axis, step)
        uneven = 1 < pieces < tiles < 4 * pieces and tiles % pieces and place < len(steps) - 1
        counts[axis] = 1 if uneven else -(-tiles // pieces)
        pieces = -(-pieces // -(-tiles // counts[axis]))
    return counts
