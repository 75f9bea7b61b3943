"""The order of axes in a temporary buffer. It suits the kernel that writes it, and readers follow it in their turn."""

from __future__ import annotations

from collections.abc import Sequence, Set

from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import atoms_of, coefficient_of, index_of
from jitgrad.ir.target import Target
from jitgrad.schedule.analysis.contraction import Contraction, main_load
from jitgrad.schedule.ranges import distance, estimate, extent_of, stride_of

LAST_AXIS_BIAS = 0.95
"""Row-major order is kept unless another saves this much, since readers that reshape prefer it."""
CHANNEL_UNIT = 8
"""The 16-bit elements in a GPU's widest access."""


def _pitch(access: UOp, axis: UOp) -> int:
    """How far apart the elements along an axis lie, or those of the source's axis that it picks from."""
    index = index_of(access.src[1])
    atoms = [atom for atom in atoms_of(index) if axis in atom.ranges]
    if len(atoms) == 1 and atoms[0].op not in (Ops.IDIV, Ops.IMOD):
        return abs(estimate(coefficient_of(index, atoms[0])))
    return distance(access, axis)


def choose_order(
    value: UOp, axes: Sequence[UOp | None], drop_dead: bool, target: Target, constants: Set[UOp]
) -> list[int]:
    """The places in `axes`, outermost first. With `drop_dead`, those that `value` does not vary along are left out.

    A contraction gets its best vector axis last, which makes a convolution's channels contiguous. Anything else is
    laid out as its largest input is.
    """
    live = {place: axis for place, axis in enumerate(axes) if axis and (axis in value.ranges or not drop_dead)}
    order = list(live)
    if contraction := Contraction.find(value, live.values()):
        own = {axis for operand in contraction.operands for axis in contraction.own_axes(operand)}
        costs = {place: contraction.vector_cost(axis, target, constants) for place, axis in live.items() if axis in own}
        best = min(costs, key=lambda place: costs[place] * (LAST_AXIS_BIAS if place == order[-1] else 1))
        source, width = main_load(contraction.operand_along(live[best])), extent_of(live[best])
        # Heads that lie side by side in attention's values stay so, and their reader sees one long row.
        beside = {place for place in order if source and place not in costs and stride_of(source, live[place]) == width}
        order.sort(key=lambda place: (place == best, place in beside))
    elif (source := main_load(value)) and all(axis in source.src[1].ranges for axis in live.values()):
        order.sort(key=lambda place: -_pitch(source, live[place]))
    return order if drop_dead else [place for place in range(len(axes)) if place not in live] + order


def with_channels_last(order: list[int], node: UOp, target: Target) -> list[int]:
    """The order, but for a padded image on a GPU, whose windows are aligned vectors only along its channels."""
    if not target.is_gpu or node.op is not Ops.PAD or len(node.shape) < 3 or node.shape[1] % CHANNEL_UNIT != 0:
        return order
    _, channels, *places = (new != old for new, old in zip(node.shape, node.src[0].shape, strict=True))
    return sorted(order, key=lambda place: place == 1) if all(places) and not channels else order
