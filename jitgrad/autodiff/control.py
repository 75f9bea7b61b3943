"""Gradient rules of the operations that call functions. They give such operations, and so hold to any order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from jitgrad.autodiff.batching import Mapped, batch, batched
from jitgrad.autodiff.collectives import collective_gradient
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Function, WhileLoop
from jitgrad.ir.uop import toposort
from jitgrad.ops import nodes
from jitgrad.ops.collectives import Collective
from jitgrad.ops.control import Branch, Checkpoint, Scan, call, function_of, inline, is_stacked, zeros
from jitgrad.ops.custom import Custom

Pullback = Callable[[Function, Sequence[int], Sequence[int]], Function]
"""Takes a function, the numbers of some results, and those of some parameters. Gives the function that takes the same
arguments and then those results' gradients, and gives those parameters' gradients."""

Rule = Callable[[UOp, Mapping[int, UOp], Sequence[int], Pullback], Sequence[UOp]]
"""Takes a node, the gradients of its results by number, and the numbers of the sources whose gradients it gives."""


def _scan(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: Pullback) -> list[UOp]:
    """A scan the other way, over a record of what was carried. Each of its steps computes the forward step again."""
    scan, function, carried = node.arg, node.arg.function, node.arg.carried
    params = function.params
    flowing = [number for number in range(carried) if params[number].dtype.is_float]
    sliced = [number for number in wanted if is_stacked(node.src[number], params[number])]
    summed = [number for number in wanted if number >= carried and number not in sliced]
    rows = [number for number in seeds if number >= carried]
    step = pullback(function, flowing + rows, flowing + summed + sliced)

    recording = replace(scan, function=Function(params, function.results[:carried] + params[:carried]))
    arguments = [*call(recording, node.src)[carried:], *node.src[carried:], *map(seeds.__getitem__, rows)]
    others = (*params, *step.params[len(params) + len(flowing) :])
    read = set(toposort(step.results))
    taken = {param: argument for param, argument in zip(others, arguments, strict=True) if param in read}
    starts = [seeds.get(n) or zeros(params[n]) for n in flowing] + [nodes.widen(zeros(params[n])) for n in summed]

    def backward(values: Sequence[UOp]) -> list[UOp]:
        names = (*step.params[len(params) :][: len(flowing)], *taken)
        results = inline(Function(names, step.results), [*values[: len(flowing)], *values[len(starts) :]])
        for place in range(len(flowing), len(starts)):
            results[place] = values[place] + nodes.widen(results[place])
        return results

    operation = Scan(scan.shape, function_of(backward, [*starts, *taken]), len(starts), not scan.reverse)
    found = dict(zip(flowing + summed + sliced, call(operation, [*starts, *taken.values()]), strict=True))
    return [found[number].cast(params[number].dtype) for number in wanted]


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
    Scan: _scan,
    Branch: _branch,
    Checkpoint: _checkpoint,
    Mapped: _mapped,
    Custom: _custom,
    Collective: collective_gradient,
    WhileLoop: _loop,
}
