"""Gradient rules of the operations that call functions. They give such operations, and so hold to any order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from jitgrad.autodiff.batching import Mapped, batch, batched
from jitgrad.autodiff.collectives import collective_gradient
from jitgrad.autodiff.scans import Pullback, scan_gradient
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import WhileLoop
from jitgrad.ops import nodes
from jitgrad.ops.collectives import Collective
from jitgrad.ops.control import Branch, Checkpoint, Scan, call, inline, zeros
from jitgrad.ops.custom import Custom

Rule = Callable[[UOp, Mapping[int, UOp], Sequence[int], Pullback], Sequence[UOp]]
"""Takes a node, the gradients of its results by number, and the numbers of the sources whose gradients it gives."""


def _branch(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: Pullback) -> list[UOp]:
    first, second = (pullback(each, list(seeds), wanted) for each in (node.arg.function, node.arg.otherwise))
    return call(Branch((), first, second), [*node.src, *seeds.values()])


def _checkpoint(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: Pullback) -> list[UOp]:
    """The work starts only once the seeds are there, and is all done before any gradient is passed on."""
    sources = [nodes.stored(source, "recomputed", seeds.values()) for source in node.src]
    gradients = inline(pullback(node.arg.function, list(seeds), wanted), [*sources, *seeds.values()])
    return [nodes.stored(gradient, after=gradients) for gradient in gradients]


def _mapped(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: Pullback) -> list[UOp]:
    function, (size,) = node.arg.function, node.arg.shape
    gradients = batch(pullback(function, list(seeds), wanted), [*node.src, *seeds.values()], size)
    whole = {n: batched(gradient, function.params[n], size) for n, gradient in zip(wanted, gradients, strict=True)}
    return [
        each if each.shape == node.src[n].shape else nodes.drop_axes(nodes.reduce(Ops.ADD, each, (0,)), (0,))
        for n, each in whole.items()
    ]


def _custom(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: Pullback) -> list[UOp]:
    """The user's gradient covers the arguments. Whatever else the operation reads has the decomposition's."""
    found: dict[int, UOp] = {}
    if node.arg.gradient is not None:
        results = call(node.arg, node.src)
        given = [seeds.get(number) or zeros(result) for number, result in enumerate(results)]
        found.update(enumerate(inline(node.arg.gradient, [*node.src, *given, *results])))
    if rest := [number for number in wanted if number not in found]:
        shares = inline(pullback(node.arg.function, list(seeds), rest), [*node.src, *seeds.values()])
        found.update(zip(rest, shares, strict=True))
    return [found[number] for number in wanted]


def _loop(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: Pullback) -> list[UOp]:
    raise NotImplementedError(
        "gradient: cannot differentiate through while_loop, which keeps no record of its steps; "
        "detach its inputs, or use scan"
    )


control_rules: dict[type, Rule] = {
    Scan: scan_gradient,
    Branch: _branch,
    Checkpoint: _checkpoint,
    Mapped: _mapped,
    Custom: _custom,
    Collective: collective_gradient,
    WhileLoop: _loop,
}
