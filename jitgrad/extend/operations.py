"""Takes a user's functions of tensors. Gives an operation that stays one node until it is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from jitgrad import ops
from jitgrad.engine.devices import require_target_names
from jitgrad.errors import TracingError
from jitgrad.ir import Ops, UOp
from jitgrad.ir.interpreter.numbers import from_storage
from jitgrad.ir.payloads import Function
from jitgrad.ops import nodes
from jitgrad.ops.arguments import require_function
from jitgrad.ops.control import call, function_of, inline
from jitgrad.ops.custom import Custom
from jitgrad.rewrite import UPat, Where
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import current_mode, no_grad
from jitgrad.tensor.lazy.operations import Result, apply, cast
from jitgrad.tensor.lazy.placement import common_device, free_device
from jitgrad.tensor.lazy.scalars import pin
from jitgrad.tensor.lazy.terms import Term, stand_in
from jitgrad.tensor.running.conversion import term_of
from jitgrad.tensor.running.eager import PENDING_LIMIT, limit_pending
from jitgrad.tensor.transforms.bodies import Body, Closed

_Function = TypeVar("_Function", bound=Callable[..., Any])

GRADIENT_ORDERS = 3
"""A gradient that calls its own operation is followed this far. Higher derivatives are the decomposition's."""
MOST_CONSTANTS = 256
"""A pass writes an array's elements into the graph one by one, and more of them would be slow to compile."""

_tracing: ContextVar[tuple[Callable[..., Any], ...]] = ContextVar("jitgrad custom operations", default=())


class CustomOp:
    """What `custom_op` gives. Positional arguments are tensors, and keywords are settings such as numbers or strings.

    Called on nodes, as in a pass, it gives nodes.
    """

    def __init__(self, decomposition: Callable[..., Any], name: str | None = None) -> None:
        require_function("custom_op", decomposition)
        functools.update_wrapper(self, decomposition, updated=())
        self.name = str(name or getattr(decomposition, "__name__", type(decomposition).__name__))
        self.decomposition = decomposition
        self.backward: Callable[..., Any] | None = None
        self.lowerings: dict[str, Callable[..., Any]] = {}

    def __repr__(self) -> str:
        return f"CustomOp({self.name!r})"

    def gradient(self, function: _Function) -> _Function:
        """Decorates `function(grad, result, *args, **settings)`, which gives a gradient or None for each argument.

        If the operation has several results, `grad` and `result` are tuples.
        """
        require_function(f"{self.name}.gradient", function)
        self.backward = function
        return function

    def lowering(self, *targets: str) -> Callable[[_Function], _Function]:
        """Decorates what to compile in place of the decomposition on these targets. It may return NotImplemented."""
        if not targets or not all(isinstance(target, str) for target in targets):
            raise TypeError(f"{self.name}.lowering takes the names of targets, as in @{self.name}.lowering('cpu')")
        require_target_names(targets, f"{self.name}.lowering: ")

        def register(function: _Function) -> _Function:
            require_function(f"{self.name}.lowering", function)
            self.lowerings.update(dict.fromkeys(targets, function))
            return function

        return register

    def pattern(self, *arguments: UPat, name: str | None = None, result: int = 0) -> UPat:
        """Matches a result of an operation of this name whose first arguments match. `name` captures that result."""
        named = Where(lambda payload: isinstance(payload, Custom) and payload.name == self.name)
        return UPat(Ops.RESULT, src=(UPat(Ops.COMPOSITE, src=(*arguments, ...), arg=named),), arg=result, name=name)

    @staticmethod
    def settings(result: UOp) -> dict[str, Any]:
        """The keywords of the call that `pattern` has matched."""
        return dict(result.src[0].arg.settings)

    def __call__(self, *args: Any, **settings: Any) -> Any:
        settings = {key: self._setting(key, value) for key, value in sorted(settings.items())}
        with Body(self.name) as body:
            trace = _Trace(self, body, settings)
            results = trace.on_nodes(args) if any(isinstance(each, UOp) for each in args) else trace.on_tensors(args)
        return tuple(results) if trace.several else results[0]

    def _setting(self, key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._setting(key, each) for each in value)
        if isinstance(value, Handle | UOp) or not isinstance(value := pin(value), Hashable):
            kind = type(value).__name__
            raise TypeError(f"{self.name}: the keyword {key} is a setting, not a {kind}; tensors go by position")
        return value


def custom_op(decomposition: Callable[..., Any], *, name: str | None = None) -> CustomOp:
    """Make an operation of a pure function of tensors, which says what it computes. Use it as a decorator.

    It gives a tensor or a tuple of them. Its gradient is the function's, unless `CustomOp.gradient` gives another.
    """
    return CustomOp(decomposition, name)


@contextmanager
def _entering(function: Callable[..., Any]) -> Iterator[None]:
    token = _tracing.set((*_tracing.get(), function))
    try:
        yield
    finally:
        _tracing.reset(token)


class _Trace:
    """One call. All the operation's functions run at once, on the same stand-ins, so they see the same outside."""

    def __init__(self, operation: CustomOp, body: Body, settings: dict[str, Any]) -> None:
        self.operation, self.body, self.settings, self.name = operation, body, settings, operation.name
        self.several = False
        self.arguments: list[Term] = []

    def on_tensors(self, args: Sequence[Any]) -> list[Any]:
        operands = [term_of(each) for each in args]
        device = common_device(self.name, [term.kind for term in operands])
        payload, closed, taken = self._traced([self.body.argument(term, term.shape) for term in operands])
        values = call(payload, [closed.sources[number] for number in taken])
        device = device or common_device(self.name, [term.kind for term in closed.operands])
        if len(values) > 1:
            return self.body.finish(closed, values, [device] * len(values), {})
        numbers = {source: number for number, source in enumerate(closed.sources[: len(closed.operands)])}
        term = Result.of(values[0], numbers, current_mode().recording, device or free_device()).term(closed.operands)
        if self.body.outer is not None:
            term.weight = 0
        elif term.weight > PENDING_LIMIT:
            limit_pending(term)
        return [wrap(term, self.body.outer)]

    def on_nodes(self, args: Sequence[Any]) -> list[UOp]:
        if not all(isinstance(each, UOp) for each in args):
            raise TypeError(f"{self.name}: in a pass, every positional argument must be a UOp")
        stand_ins = [self.body.argument(stand_in(n.dtype, n.shape), n.shape, n.tracked) for n in args]
        payload, closed, taken = self._traced(stand_ins)
        count, others = len(closed.operands), taken[len(args) :]
        constants = [self._constant(closed.operands[n]) if n < count else closed.sources[n] for n in others]
        return call(payload, [*args, *constants])

    def _constant(self, term: Term) -> UOp:
        """An array that the functions have made, as nodes. A pass cannot give the compiled function more inputs."""
        if self.body.scope.views or term.buffer is None or term.buffer.view().size > MOST_CONSTANTS:
            raise TracingError(
                f"{self.name}: an operation that a pass builds cannot read tensors from outside, nor arrays of over "
                f"{MOST_CONSTANTS} elements; make them arguments"
            )
        dtype = term.kind.dtype
        values = [nodes.full((1,), value, dtype) for value in from_storage(term.buffer.view(), dtype).ravel().tolist()]
        return nodes.reshape(nodes.concat(values, 0), term.shape) if values else nodes.full(term.shape, 0, dtype)

    def _traced(self, arguments: list[Term]) -> tuple[Custom, Closed, list[int]]:
        """The payload, what the functions have been closed as, and which of its sources the node takes."""
        self.arguments = arguments
        with self.body.running():
            output = self._run(self.operation.decomposition)
            self.several = isinstance(output, tuple | list)
            results = self._terms("the function", output)
            lowerings = self._lowerings(results)
            more, gradients = self._gradients(results)
        if self.body.writes() or self.body.scope.draws.taken:
            raise TracingError(f"{self.name}: an operation cannot assign to outside tensors, or draw at random")
        parts = [results, *lowerings.values(), gradients]
        closed = self.body.close([term for part in parts for term in part], [*arguments, *more])
        params, values = closed.function.params, iter(closed.function.results)
        extra = range(len(arguments), len(arguments) + len(more))
        taken = [number for number in range(len(params)) if number not in extra]

        def function(part: list[Term], numbers: list[int]) -> Function:
            own = Function(tuple(params[number] for number in numbers), tuple(next(values) for _ in part))
            return function_of(functools.partial(inline, own), own.params)

        decomposition, *lowered = (function(part, taken) for part in parts[:-1])
        gradient = function(gradients, [*taken, *extra]) if more else None
        settings = tuple(self.settings.items())
        return Custom((), decomposition, self.name, settings, gradient, tuple(lowerings), tuple(lowered)), closed, taken

    def _run(self, function: Callable[..., Any], *first: Any) -> Any:
        with _entering(function):
            return function(*first, *self.body.tensors(self.arguments), **self.settings)

    def _terms(self, role: str, output: Any) -> list[Term]:
        values = output if isinstance(output, tuple | list) else [output]
        if not values or not all(isinstance(value, Handle) for value in values):
            found = ", ".join(type(value).__name__ for value in values) or "nothing"
            raise TypeError(f"{self.name}: {role} must return a tensor or a tuple of tensors, not {found}")
        return [term_of(value) for value in values]

    def _lowerings(self, results: list[Term]) -> dict[str, list[Term]]:
        """A lowering that calls its own operation gets the decomposition."""
        lowerings, found = self.operation.lowerings, {}
        for target, function in () if any(each in _tracing.get() for each in lowerings.values()) else lowerings.items():
            with no_grad():
                output = self._run(function)
            if output is not NotImplemented:
                terms = found[target] = self._terms(role := f"the lowering for {target}", output)
                if (given := _described(terms)) != (wanted := _described(results)):
                    raise TypeError(f"{self.name}: {role} gives {given}, but the operation gives {wanted}")
        return found

    def _gradients(self, results: list[Term]) -> tuple[list[Term], list[Term]]:
        """The stand-ins for the results' gradients and for the results, and the gradients of the arguments."""
        function, arguments = self.operation.backward, self.arguments
        needed = current_mode().recording and any(term.kind.tracked for term in arguments)
        if function is None or not needed or _tracing.get().count(function) >= GRADIENT_ORDERS:
            return [], []
        likes = [stand_in(term.kind.dtype, term.shape, term.kind.device) for term in results * 2]
        more = [self.body.argument(like, like.shape, carried=True) for like in likes]
        tensors, count = self.body.tensors(more), len(results)
        output = self._run(function, *((tuple(tensors[:count]), tuple(tensors[count:])) if self.several else tensors))
        shares = output if isinstance(output, tuple | list) else [output]
        if len(shares) != len(arguments):
            raise TypeError(f"{self.name}: the gradient gives {len(shares)} values for {len(arguments)} arguments")
        gradients = []
        for number, (share, argument) in enumerate(zip(shares, arguments, strict=True)):
            term = apply(ops.zeros_like, argument) if share is None else self._terms("the gradient", share)[0]
            if term.shape != argument.shape:
                raise TypeError(
                    f"{self.name}: the gradient of argument {number} has shape {term.shape}, not {argument.shape}"
                )
            gradients.append(cast(term, argument.kind.dtype))
        return more, gradients


def _described(terms: Sequence[Term]) -> str:
    return ", ".join(f"{term.kind.dtype} of shape {term.shape}" for term in terms)
