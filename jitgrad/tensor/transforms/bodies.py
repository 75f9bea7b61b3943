"""Runs the functions that a transform was given, on stand-ins. Gives closed functions, and the operands they take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from jitgrad import ops
from jitgrad.errors import TracingError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Function, Param, Shape
from jitgrad.ir.uop import sink
from jitgrad.ops.control import without_leaves
from jitgrad.tensor.lazy.graphs import CARRIERS, Graph, Variation
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import ModeChange, current_mode
from jitgrad.tensor.lazy.operations import Bundle, apply, placeholder
from jitgrad.tensor.lazy.placement import free_device
from jitgrad.tensor.lazy.scopes import BOUNDARY, Draws, Scope, View
from jitgrad.tensor.lazy.templates import MARK
from jitgrad.tensor.lazy.terms import Role, Step, Term, marked, stand_in, unmarked
from jitgrad.tensor.random import draw
from jitgrad.tensor.running.conversion import term_of
from jitgrad.tensor.running.eager import realize
from jitgrad.tensor.running.remembering import remembered
from jitgrad.tensor.running.turns import run_together, turn
from jitgrad.tensor.state.passes import before_gradients

_variation_of = lru_cache(maxsize=256)(lambda _structure: Variation())


class Closed(NamedTuple):
    """`function` takes `sources`, the first of which stand for `operands`. The rest are constants."""

    function: Function
    sources: list[UOp]
    operands: list[Term]


class Body:
    """One trace. What the traced code does to tensors from outside is kept in views, until `finish`."""

    def __init__(self, name: str) -> None:
        self.name, self.outer = name, current_mode().scope
        draws = Draws(stand_in(dtypes.uint64, ()), stand_in(dtypes.uint64, ()))
        self.scope = Scope(self.outer.ledger if self.outer else None, draws, name)
        self.given: dict[Term, Term] = {}
        """The operand for each stand-in that is no view's."""

    def __enter__(self) -> Body:
        return self

    def __exit__(self, *error: object) -> None:
        self.scope.close()

    def argument(self, operand: Term, shape: Shape, carried: bool = False) -> Term:
        """A stand-in. What is `carried` may come to need gradients at a later step, so the trace records for it."""
        kind = operand.kind
        term = stand_in(kind.dtype, shape, kind.device)  # type: ignore[arg-type]
        self.given[term] = operand
        if kind.tracked or (carried and kind.dtype.is_float):
            return marked(term, BOUNDARY if kind.tracked else Step(MARK), Role.DERIVED)
        return term

    def record_for(self, tensor: Handle) -> None:
        """Record for a plain tensor from outside, as for what is carried. The trace then sees where it is detached."""
        local = self.scope.view(tensor)
        local._term = self.scope.views[id(tensor)].start = marked(local._term, Step(MARK), Role.DERIVED)

    def tensors(self, terms: Iterable[Term]) -> list[Any]:
        return [wrap(term, self.scope) for term in terms]

    def running(self) -> ModeChange:
        return ModeChange(scope=self.scope)

    def writes(self) -> dict[View, Term]:
        """The new value of each tensor from outside that has been assigned to."""
        scope = self.scope
        for view in scope.views.values():
            local = view.local
            untouched = not view.gradient_written or (local._grad is None and scope.read_gradient(local) is None)
            if not untouched or local._is_leaf() != (view.start.kind.role is Role.LEAF):
                raise TracingError(
                    f"{self.name}: `.grad` and `requires_grad` must be the same after the function as before it"
                )
        return {view: view.local._term for view in scope.views.values() if view.written}

    def continue_draws(self) -> None:
        """The draws are those that the code would have made outside."""
        draws = self.scope.draws
        if draws.taken:
            self.given[draws.key], self.given[draws.counter] = map(term_of, draw(draws.taken))

    def branch_draws(self, shape: Shape = ()) -> None:
        """The outside gives one draw, of keys that each start a sequence of their own."""
        draws = self.scope.draws
        if draws.taken:
            self.given[draws.key] = apply(ops.integers, *map(term_of, draw()), 0, 2**64 - 1, shape, dtypes.uint64)
            self.given[draws.counter] = apply(UOp.const, dtypes.uint64, 0)

    def close(self, results: Sequence[Term], first: Sequence[Term] = ()) -> Closed:
        """The parameters are the arguments `first`, the other values that are read, and the constants that have been
        seen to change."""
        graph = Graph(results)
        varying = _variation_of(graph.structure).observe(graph.scalars)
        constants = {number: scalar for number in varying if isinstance(scalar := graph.scalars[number], UOp)}
        read = dict.fromkeys([*map(unmarked, first), *map(graph.terms.__getitem__, graph.layout.inputs)])
        views = {view.stand_in: view for view in self.scope.views.values()}
        operands = [term_of(views[term].original) if term in views else self.given.get(term, term) for term in read]
        sources = [placeholder(number, term.kind) for number, term in enumerate(operands)]
        sources += [UOp.const(CARRIERS[scalar.dtype][0], scalar.arg) for scalar in constants.values()]
        shapes = [term.shape for term in read] + [()] * len(constants)
        params = tuple(UOp(Ops.PARAM, source.dtype, (), Param(n, shapes[n])) for n, source in enumerate(sources))

        scalars = list(graph.scalars)
        for (number, scalar), param in zip(constants.items(), params[len(read) :], strict=True):
            scalars[number] = param.cast(scalar.dtype)
        inputs = {graph.places[term]: param for term, param in zip(read, params, strict=False) if term in graph.places}
        places = tuple(graph.places[term] for term in results)

        def build() -> tuple[UOp, ...]:
            nodes = graph.nodes(inputs, scalars, tracking=True)
            return before_gradients(without_leaves(sink(map(nodes.__getitem__, places)))).src

        values = remembered(build, "body", graph.structure, tuple(scalars), tuple(inputs.items()), places)
        return Closed(Function(params, values), sources, operands)

    def finish(
        self, closed: Closed, values: Sequence[UOp], devices: Sequence[str | None], written: Mapping[int, View]
    ) -> list[Any]:
        """Tensors for nodes over the sources. Those whose numbers are in `written` are assigned to the originals."""
        numbers = {source: number for number, source in enumerate(closed.sources[: len(closed.operands)])}
        mode, homes = current_mode(), tuple(device or free_device() for device in devices)
        build = partial(Bundle.of, values, numbers, mode.recording, homes)
        bundle = remembered(build, "results", tuple(values), tuple(numbers), mode.recording, homes)
        tensors = [wrap(term, self.outer) for term in bundle.terms(closed.operands)]
        originals: dict[int, Handle] = {number: view.original for number, view in written.items()}
        closed.operands.clear()  # or they would be stored, as if the user held them
        self.given.clear()
        if any(original is turn() for original in originals.values()):
            run_together(tensor._term for tensor in tensors)
        elif not mode.differentiating:  # together, so that they share their work
            realize(*tensors)
        for number, original in originals.items():
            original._local()._rebind(tensors[number]._term)
        return tensors
