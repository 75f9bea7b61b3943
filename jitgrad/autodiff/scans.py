"""Takes a scan, and gives its gradient as a scan the other way, or itself with some products done ahead of it.

The forward scan records what it carried and its costly products, and each backward step computes the rest again. The
gradient of what all steps share, such as a weight, is summed after the loop where that is cheaper.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from jitgrad.autodiff.batching import batch
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import lower, upper
from jitgrad.ir.opcodes import ELEMENTWISE, MOVEMENT
from jitgrad.ir.payloads import Function, Param
from jitgrad.ir.shapes import element_count
from jitgrad.ir.uop import sink, toposort
from jitgrad.ops import nodes
from jitgrad.ops.contraction import Contraction
from jitgrad.ops.control import Scan, call, function_of, inline, is_stacked, zeros
from jitgrad.ops.neural.convolution import Convolution
from jitgrad.ops.neural.layers import Linear
from jitgrad.rewrite import PatternMatcher, UPat

Pullback = Callable[[Function, Sequence[int], Sequence[int]], Function]
"""Takes a function, the numbers of some results, and those of some parameters. Gives the function that takes the same
arguments and then those results' gradients, and gives those parameters' gradients."""

_ROOM = 4
"""What else is kept of a step, in each direction, is at most this many times what it carries, takes and gives."""
_DEEP = 32
"""A product with this many terms in each sum costs more to compute again than to write and read."""
_SMALL = 1 << 16
"""The elements of a running total that surely stays in the cache."""
_FEW_ROWS, _MANY_STEPS = 8, 8
"""Reading the weight sets the pace of a product with so few rows, and so many steps together have enough."""
_PLAIN = ELEMENTWISE | MOVEMENT | {Ops.PARAM, Ops.CONST}
_LINEAR = MOVEMENT | {Ops.ADD, Ops.SUB, Ops.NEG, Ops.CONCAT}


def _size(values: Iterable[UOp]) -> int:
    return sum(upper(element_count(value.shape)) for value in values)


def _terms(node: UOp) -> int:
    """How many products make one element of a node."""
    if isinstance(labels := node.arg, Contraction):
        extents = dict(zip(labels.left + labels.right, node.src[0].shape + node.src[1].shape, strict=True))
        return upper(element_count(tuple(extent for label, extent in extents.items() if label not in labels.result)))
    return upper(element_count(node.src[1].shape[1:])) if isinstance(node.arg, Linear | Convolution) else 0


def _varying(roots: Iterable[UOp], changing: Iterable[UOp]) -> dict[UOp, None]:
    """The nodes that differ from step to step, with sources first."""
    varying = dict.fromkeys(changing)
    for node in toposort(roots):
        if not varying.keys().isdisjoint(node.src):
            varying[node] = None
    return varying


def _recorded_products(forward: Iterable[UOp], gradients: Sequence[UOp], room: int) -> list[UOp]:
    """The costly products that the gradients read, each with what is added to it."""
    costly, recorded = set[UOp](), []
    for node in forward:
        if _terms(node) >= _DEEP or (node.op is Ops.ADD and not costly.isdisjoint(node.src)):
            costly.add(node)
    for node in toposort(gradients, lambda node: node not in costly):
        if node in costly and _size([node]) <= room:
            room -= _size([node])
            recorded.append(node)
    return recorded


class _Totals:
    """The sums over all steps of some of a step's values. Each is a linear function of running totals, and of products
    and sums over stacks. No step then sums over a batch, whose members so stay apart."""

    def __init__(self, values: Sequence[UOp], changing: Iterable[UOp], stacked: Iterable[UOp], records: int) -> None:
        self.values, self.varying, self.stacked = values, _varying(values, changing), dict.fromkeys(stacked)
        order = [node for node in toposort(values, self._is_linear) if node in self.varying]
        products, room = set[UOp](), _ROOM * records
        for node in (node for node in order if isinstance(node.arg, Contraction)):
            if _size(new := [source for source in node.src if source not in self.stacked]) <= room:
                room -= _size(new)
                self.stacked.update(dict.fromkeys(new))
                products.add(node)
        later = set(products)
        for node in filter(self._is_linear, order):
            is_light = node.op is Ops.REDUCE and (
                node.src[0] in self.stacked or _size(node.src) <= max(records, _SMALL)
            )
            if is_light or not later.isdisjoint(node.src):
                later.add(node)
        reached = toposort(values, lambda node: node in later and node not in products)
        ends = [node for node in reached if node in self.varying and node not in later]
        self.products = [node for node in reached if node in products]
        self.summed = [node for node in ends if node in self.stacked]
        self.running = [node for node in ends if node not in self.stacked]

    def _is_linear(self, node: UOp) -> bool:
        varies = [source in self.varying for source in node.src]
        if node.op in (Ops.MUL, Ops.DIV):
            return varies == [True, False] or (varies == [False, True] and node.op is Ops.MUL)
        return all(varies) and (node.op in _LINEAR or (node.op is Ops.REDUCE and node.arg.op is Ops.ADD))

    def finish(self, totals: Sequence[UOp], stacks: Mapping[UOp, UOp], shared: Mapping[UOp, UOp]) -> list[UOp]:
        """`stacks` has those of the stacked values, and `shared` the arguments that are the same for all steps."""
        sums = {node: total.cast(node.dtype) for node, total in zip(self.running, totals, strict=True)}
        for node in self.products:
            old = node.arg
            label = next(("step", n) for n in itertools.count() if ("step", n) not in old.left + old.right + old.result)
            labels = replace(old, left=(label, *old.left), right=(label, *old.right))
            sums[node] = node.replace(src=map(stacks.__getitem__, node.src), arg=labels)
        for node in self.summed:
            sums[node] = nodes.drop_axes(nodes.reduce(Ops.ADD, stacks[node], (0,)), (0,))
        return list(sink(self.values).substitute({**shared, **sums}).src)


def scan_gradient(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: Pullback) -> list[UOp]:
    """The gradients of the sources numbered `wanted`."""
    scan, function, carried = node.arg, node.arg.function, node.arg.carried
    params = function.params
    flowing = [number for number in range(carried) if params[number].dtype.is_float]
    sliced = [number for number in wanted if is_stacked(node.src[number], params[number])]
    summed = [number for number in wanted if number >= carried and number not in sliced]
    rows = [number for number in seeds if number >= carried]
    step = pullback(function, flowing + rows, flowing + summed + sliced)
    flows, rest = step.results[: len(flowing)], step.results[len(flowing) :]
    shares, slices = rest[: len(summed)], rest[len(summed) :]
    incoming, given = step.params[len(params) :][: len(flowing)], step.params[len(params) + len(flowing) :]

    changing = [*params[:carried], *(param for param, x in zip(params, node.src, strict=True) if is_stacked(x, param))]
    records = _size([*changing, *function.results[carried:]])
    kept = (*params[:carried], *_recorded_products(_varying(function.results, changing), step.results, _ROOM * records))
    recording = replace(scan, function=Function(params, function.results[:carried] + kept))
    arguments = [*call(recording, node.src)[carried:], *node.src[carried:], *map(seeds.__getitem__, rows)]
    known = dict(zip((*kept, *params[carried:], *given), arguments, strict=True))
    stacks = {name: argument for name, argument in known.items() if is_stacked(argument, name)}

    totals = _Totals(shares, [*changing, *incoming, *given], [*stacks, *slices], records)
    wanted_rows = [value for value in totals.stacked if value not in stacks]
    results = (*flows, *totals.running, *wanted_rows)
    read = set(toposort(results, lambda each: each not in known))
    taken = {name: argument for name, argument in known.items() if name in read}
    starts = [seeds.get(n) or zeros(params[n]) for n in flowing] + [nodes.widen(zeros(x)) for x in totals.running]

    def backward(values: Sequence[UOp]) -> list[UOp]:
        new = inline(Function((*incoming, *taken), results), [*values[: len(flowing)], *values[len(starts) :]])
        for place in range(len(flowing), len(starts)):
            new[place] = values[place] + nodes.widen(new[place])
        return new

    operation = Scan(scan.shape, function_of(backward, [*starts, *taken]), len(starts), not scan.reverse)
    finals = call(operation, [*starts, *taken.values()])
    stacks |= zip(wanted_rows, finals[len(starts) :], strict=True)
    sums = totals.finish(finals[len(flowing) : len(starts)], stacks, {x: known[x] for x in params if x not in changing})
    values = [*finals[: len(flowing)], *sums, *map(stacks.__getitem__, slices)]
    found = dict(zip(flowing + summed + sliced, values, strict=True))
    return [found[number].cast(params[number].dtype) for number in wanted]


def _is_thin(product: UOp, varying: Mapping[UOp, None]) -> bool:
    """Whether a node multiplies a few rows by what all steps share, and its result is not far larger than those."""
    rows = [source for source in product.src if source in varying]
    if not isinstance(product.arg, Contraction | Linear) or len(rows) != 1 or (terms := _terms(product)) < _DEEP:
        return False
    return terms <= _size(rows) <= _FEW_ROWS * terms and _DEEP <= _size([product]) <= _ROOM**2 * _size(rows)


def _products_ahead(node: UOp) -> UOp | None:
    """A thin product that needs no carry, such as a recurrent cell's of its input, is done for all steps at once."""
    scan, params, results = node.arg, node.arg.function.params, node.arg.function.results
    sliced = _varying(results, (param for param, x in zip(params, node.src, strict=True) if is_stacked(x, param)))
    ready, products = set[UOp](), list[UOp]()
    for each in toposort(results) if lower(scan.shape[0]) >= _MANY_STEPS else ():
        if ready.issuperset(each.src) and each.op in _PLAIN and each not in params[: scan.carried]:
            ready.add(each)
        elif ready.issuperset(each.src) and _is_thin(each, sliced):
            products.append(each)
    if not products:
        return None
    stacks = batch(Function(params, tuple(products)), node.src, scan.shape[0])
    added = {x: UOp(Ops.PARAM, x.dtype, (), Param(number, x.shape)) for number, x in enumerate(products, len(params))}
    function = Function((*params, *added.values()), sink(results).substitute(added).src)
    return node.replace(src=(*node.src, *stacks), arg=replace(scan, function=function))


products_ahead = PatternMatcher([(UPat.composite(Scan).named("node"), _products_ahead)])
