"""Takes terms. Gives their gradients by `jitgrad.autodiff`, and for `backward` adds those to the leaves' `.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jitgrad import autodiff, ops
from jitgrad.errors import TracingError
from jitgrad.ir.uop import sink
from jitgrad.tensor.lazy.graphs import Graph
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import ModeChange, current_mode
from jitgrad.tensor.lazy.operations import Bundle, apply, cast
from jitgrad.tensor.lazy.placement import CPU
from jitgrad.tensor.lazy.scopes import BOUNDARY
from jitgrad.tensor.lazy.terms import SAME, Leaf, Role, Term, detached, marked
from jitgrad.tensor.running.conversion import placed, term_of
from jitgrad.tensor.running.eager import realize
from jitgrad.tensor.running.remembering import remembered
from jitgrad.tensor.running.turns import ends_of_collectives, pass_turn_after
from jitgrad.tensor.state.passes import before_gradients

if TYPE_CHECKING:
    from jitgrad.tensor.tensor import Tensor


class GradientLeavesTrace(TracingError):
    """`backward` in a trace has reached a tensor whose graph lies outside it."""


def has_no_history(term: Term) -> bool:
    return not term.kind.derived


def gradients_at(graph: Graph, seed: Term | None, points: Sequence[Term]) -> dict[Term, Term]:
    """The gradient of the graph's first root at each of the points that it reaches. No `seed` means ones."""
    places, mode = graph.places, current_mode()
    wanted = tuple(places[point] for point in points if point in places)
    seed_place = None if seed is None else places[seed]

    def build() -> tuple[Bundle, list[int]]:
        nodes = graph.nodes(params := graph.params(), tracking=True)
        first = ops.ones_like(nodes[0]) if seed_place is None else nodes[seed_place]
        root, *ends = before_gradients(sink(nodes[place] for place in (0, *wanted))).src
        found = zip(wanted, autodiff.gradients([root], [first], ends), strict=True)
        parts = {place: part for place, part in found if part is not None}
        # Each term that the gradients read is an operand, so a value that is there already is not computed again.
        operands = {nodes[place]: place for place in reversed(graph.layout.order)}
        operands |= {param: place for place, param in params.items()}
        ends = ends_of_collectives(list(parts.values()), operands)
        devices = [graph.terms[place].kind.device for place in parts] + [CPU] * len(ends)
        return Bundle.of([*parts.values(), *ends], operands, mode.recording, devices), list(parts)

    known = remembered(build, "gradients", graph.structure, tuple(graph.scalars), wanted, seed_place, mode.recording)
    terms, count = known[0].terms(graph.terms), len(known[1])
    if len(terms) > count:
        pass_turn_after(terms[count:], terms[:count])
    return dict(zip(map(graph.terms.__getitem__, known[1]), terms, strict=False))


def backward(tensor: Handle, gradient: Any, retain_graph: bool, create_graph: bool) -> None:
    local = tensor._local()
    if not local._term.kind.tracked:
        raise RuntimeError(
            "backward: this tensor does not require gradients. Either nothing it came from does, or it was made under "
            "no_grad, or an earlier backward has freed its graph (which retain_graph=True prevents)"
        )
    if gradient is None and any(extent != 1 for extent in local.shape):
        raise ValueError(
            f"backward: a tensor of shape {local.shape} needs a `gradient`; only a single value does not, so take its "
            "sum() or mean() first"
        )
    with ModeChange(recording=create_graph):
        totals = _totals(local._term, gradient, retain_graph)
    if not retain_graph and not local._is_leaf():
        local._term = detached(local._term)
    realize(local, *totals.values())  # first, so that an IndexError leaves the gradients as they were
    for owner, total in totals.items():
        owner._grad = total


def _totals(root: Term, gradient: Any, retain_graph: bool) -> dict[Handle, Tensor]:
    """What the `.grad` of each leaf under `root` is to be."""
    scope = current_mode().scope
    seed = None if gradient is None else as_result(term_of(gradient, root.kind.dtype))
    if seed is not None and seed.shape != root.shape:
        raise ValueError(f"backward: the gradient has shape {seed.shape}, but the tensor {root.shape}")
    graph = Graph([root, seed or root], has_no_history)
    if scope is not None:
        if any(term.step is BOUNDARY for term in graph.terms):
            inside = scope.transform or "trace"
            raise GradientLeavesTrace(f"backward: inside a {inside}, gradients cannot flow to tensors from outside it")
        scope.spent.update(() if retain_graph else (term for term in graph.terms if term.kind.derived))
    leaves = ((term, term.step.owner()) for term in graph.terms if isinstance(term.step, Leaf))
    owners = {term: owner for term, owner in leaves if owner is not None and owner._is_leaf()}
    totals: dict[Handle, Term] = {}
    for point, part in gradients_at(graph, seed, list(owners)).items():
        if part.shape == (owner := owners[point])._term.shape:
            if owner not in totals and (old := owner._gradient()) is not None:
                totals[owner] = term_of(old)
            part = placed(cast(part, owner.dtype), owner.device)
            totals[owner] = apply(ops.add, totals[owner], part) if owner in totals else part
    if scope is not None:
        scope.note_gradients(totals.values())
    return {owner: wrap(total, scope) for owner, total in totals.items()}


def as_result(term: Term) -> Term:
    """The term as an operation that changes nothing would give it: never a leaf, and plain under `no_grad`."""
    return marked(term, SAME, Role.DERIVED) if current_mode().recording and term.kind.tracked else detached(term)
