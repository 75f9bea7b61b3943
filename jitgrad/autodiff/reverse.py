"""The walk from outputs back to leaves. It gives gradients as ordinary nodes, which can be differentiated again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jitgrad.autodiff.composites import composite_rules
from jitgrad.autodiff.control import control_rules
from jitgrad.autodiff.elementwise import elementwise_rules
from jitgrad.autodiff.structural import structural_rules
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Function
from jitgrad.ir.uop import GradientOrigin, Origin, sink, toposort
from jitgrad.ops import nodes
from jitgrad.ops.arguments import require_broadcast
from jitgrad.ops.control import inline, params_like, without_leaves, zeros

gradient_rules = elementwise_rules + structural_rules + composite_rules
"""`ctx` is a node's gradient, of its shape and dtype. A rule gives a gradient or None for each of its sources."""


def _is_tracked(node: UOp) -> bool:
    return node.tracked


def gradients(outputs: Sequence[UOp], seeds: Sequence[UOp], wrt: Sequence[UOp]) -> list[UOp | None]:
    """For each LEAF in `wrt`, the gradient of the sum of all `outputs * seeds`, or None where none reaches it."""
    walk = _Walk(wrt, max((node.serial for node in (*outputs, *seeds)), default=0))
    walk.schedule(toposort(outputs, _is_tracked))
    for output, seed in zip(outputs, seeds, strict=True):
        require_broadcast("gradient", "a seed", seed.shape, output.shape)
        walk.send(output, nodes.expand(seed.cast(output.dtype), output.shape), output.origin)
    while walk.pending:
        walk.step()
    return [walk.found.get(leaf) for leaf in wrt]


def _pullback(function: Function, seeded: Sequence[int], wanted: Sequence[int]) -> Function:
    params = params_like([*function.params, *(function.results[number] for number in seeded)])
    count = len(function.params)
    points = {number: UOp(Ops.LEAF, params[number].dtype, (params[number],), _pullback) for number in wanted}
    results = inline(function, [points.get(number, params[number]) for number in range(count)])
    found = gradients([results[number] for number in seeded], params[count:], list(points.values()))
    shares = sink(share or zeros(point) for share, point in zip(found, points.values(), strict=True))
    return Function(params, without_leaves(shares).src)


class _Walk:
    def __init__(self, wrt: Iterable[UOp], newest: int) -> None:
        self.wanted = frozenset(wrt)
        self.newest = newest
        """The last serial of the forward graph."""
        self.relevant: set[UOp] = set()
        """The nodes through which a gradient reaches a wanted leaf."""
        self.pending: list[UOp] = []
        """Relevant nodes still to visit, with each after its sources."""
        self.arrived: dict[UOp, tuple[UOp, Origin | None]] = {}
        """The gradient so far of each node, and the source line of a reader, for a node that has none."""
        self.found: dict[UOp, UOp] = {}
        self.seeds: dict[UOp, dict[int, UOp]] = {}
        """For each node with several results, the gradients of those, by number."""

    def schedule(self, order: Iterable[UOp]) -> None:
        for node in order:
            if node in self.wanted or (node.tracked and not self.relevant.isdisjoint(node.src)):
                self.relevant.add(node)
                self.pending.append(node)

    def send(self, node: UOp, gradient: UOp | None, origin: Origin | None) -> None:
        if gradient is None or node not in self.relevant:
            return
        if gradient.shape != node.shape:
            gradient = nodes.reduce_all(Ops.ADD, gradient)  # an operand without axes stood for every element
        if node in self.arrived:
            gradient = self.arrived[node][0] + gradient
        self.arrived[node] = gradient, origin
        if origin is not None:
            for new in gradient.toposort(self._is_unlabelled):
                if self._is_unlabelled(new):
                    new.origin = GradientOrigin(*origin)

    def _is_unlabelled(self, node: UOp) -> bool:
        return node.origin is None and node.serial > self.newest and bool(node.src)

    def _through_call(self, node: UOp, seeds: dict[int, UOp]) -> None:
        if node.op is Ops.KERNEL:
            raise NotImplementedError(
                f"gradient: the tile kernel {node.arg.name} has none. Make it the lowering of a custom operation, "
                "or detach its inputs"
            )
        wanted = [number for number, source in enumerate(node.src) if source in self.relevant]
        for number, share in zip(wanted, control_rules[type(node.arg)](node, seeds, wanted, _pullback), strict=True):
            self.send(node.src[number], share, node.origin)

    def step(self) -> None:
        node = self.pending.pop()
        if node in self.seeds:
            self._through_call(node, dict(sorted(self.seeds.pop(node).items())))
        if node not in self.arrived:
            return
        gradient, inherited = self.arrived.pop(node)
        origin = node.origin or inherited
        if node in self.wanted:
            self.found[node] = gradient
        if node.op is Ops.RESULT:
            self.seeds.setdefault(node.src[0], {})[node.arg] = gradient
        elif (shares := gradient_rules.rewrite(node, gradient)) is not None:
            for source, share in zip(node.src, shares, strict=True):
                self.send(source, share, origin)
        elif node.op is Ops.COMPOSITE:
            # The decomposition is walked at once and alone. So two contractions never add their gradients at an EXPAND
            # that they share, which would leave a sum over a sum of products. A node that the rest of the graph also
            # reads is visited again for what arrives later.
            inside, sources = node.arg.decompose(*node.src), frozenset(node.src)
            order = inside.toposort(lambda each: each.tracked and each not in sources)
            self.schedule(each for each in order if each not in sources)
            self.send(inside, gradient, origin)
        else:
            raise NotImplementedError(f"gradient: there is no rule for {node.op.name} with {node.arg}")
