"""A GPU's schedule for attention and its gradients: the units, the blocks of rows and of keys, and the pipeline."""

from __future__ import annotations

from collections.abc import Iterator

from jitgrad.gpu.heuristics.contract import SMALLEST_SIDE, SPARE_REGISTERS, Tiling
from jitgrad.ir import UOp
from jitgrad.ir.instructions import GROUP
from jitgrad.ir.limits import register_limit
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.attention import Chain
from jitgrad.schedule.analysis.matrices import copies_for, units_for
from jitgrad.schedule.loops import Dots, Kind, Loop, Pipeline, Schedule
from jitgrad.schedule.ranges import points
from jitgrad.tile.pipelined.attention import FEATURE_UNIT, padded
from jitgrad.tile.pipelined.dots import DOTS
from jitgrad.tile.pipelined.sheets import PADDING, WIDEST_PANEL

LONG_ROW = 256
"""With fewer keys, a block is over before warpgroups repay their slower start."""
BUSY_ENOUGH = 0.7
"""The share of the card that is enough to fill. Halving a tile to reach the rest would cost more than they give."""
_SHAPES = {
    Dots.GROUP: [(128, 128, 64, 4), (128, 64, 64, 4), (128, 32, 64, 4), (64, 64, 32, 4), (64, 32, 32, 4)],
    Dots.WARP: [(128, 64, 32, 4), (64, 64, 32, 4), (64, 32, 32, 4), (32, 32, 16, 4)],
    Dots.THREAD: [(128, 64, 16, 16), (64, 64, 16, 16), (64, 32, 16, 8), (32, 32, 16, 8), (16, 16, 8, 4)],
}
"""The rows and keys of a block, and its threads down and across: from the fastest to the smallest."""


def _tilings(chain: Chain, target: Target) -> Iterator[Tiling]:
    for dots in reversed(units_for(chain.operands, target)):
        if dots is not Dots.GROUP or points([chain.keys]) >= LONG_ROW:
            # With few features the exponentials take longest, and several small blocks at once overlap them best.
            shapes = _SHAPES[dots][3 * (dots is Dots.GROUP and padded(chain.columns) <= WIDEST_PANEL) :]
            yield from (Tiling(dots, rows, keys, keys, down, across) for rows, keys, down, across in shapes)


def _width(chain: Chain, tiling: Tiling) -> int:
    return padded(chain.columns, max(tiling.across * DOTS[tiling.dots].lanes, FEATURE_UNIT))


def _slots(chain: Chain, tiling: Tiling, target: Target) -> int:
    """As many as are useful and fit; 0 if the tiling does not."""
    on_cores, width = tiling.dots is not Dots.THREAD, _width(chain, tiling)
    sums = tiling.height * width // tiling.threads + tiling.sums * (len(chain.products) + 0.5)
    if sums + SPARE_REGISTERS > register_limit(tiling.threads, target):
        return 0

    def size(lines: int, length: int) -> int:
        if tiling.dots is Dots.GROUP:
            return 2 * lines * (length + -length % WIDEST_PANEL)
        return 2 * lines * length if on_cores else 4 * (lines * length + PADDING * max(lines, length) // 2)

    fixed = sum(size(tiling.height, padded(each.features)) for each in chain.products)
    fixed += 2048 + (0 if on_cores else 3 * size(tiling.width, tiling.height))  # the weights, in each stretch of keys
    streams: dict[UOp | None, int] = {each.right: padded(each.features) for each in chain.products}
    streams[chain.values if on_cores and width % WIDEST_PANEL == 0 else None] = width
    room = (target.max_scratch_bytes - fixed) // sum(size(tiling.width, length) for length in streams.values())
    return 0 if room < 2 + tiling.lag else min(room, 2 + tiling.lag * tiling.threads // GROUP)


def propose_chain(chain: Chain, target: Target) -> Schedule | None:
    """The fastest tiling that fits and keeps the card busy, or else the one that comes closest."""
    rows, keys = points([chain.rows]), points([chain.keys])
    fitting = [(tiling, slots) for tiling in _tilings(chain, target) if (slots := _slots(chain, tiling, target))]
    if not fitting or min(rows, keys) < SMALLEST_SIDE:
        return None

    def busy(tiling: Tiling) -> float:
        blocks = -(-rows // tiling.height)
        return (
            min(points(chain.batch) * blocks / target.cores, BUSY_ENOUGH)
            if 2 * tiling.height <= 3 * max(rows, 32)
            else 0
        )

    return schedule_for(chain, *max(fitting, key=lambda each: busy(each[0])), target)


def schedule_for(chain: Chain, tiling: Tiling, slots: int, target: Target) -> Schedule:
    loops = (
        *(Loop(axis, Kind.THREAD) for axis in (*chain.batch, chain.rows, chain.columns)),
        Loop(chain.keys, Kind.REDUCE),
        *tiling.pieces(chain.rows, chain.keys),
        Loop(chain.columns, Kind.UPCAST, _width(chain, tiling)),
    )
    return Schedule(loops, pipeline=Pipeline(tiling.dots, copies_for(tiling.dots, target), slots))
