"""Python numbers that are inputs of the compiled code, and the record of what a trace did with them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from jitgrad.ir import DType, dtypes
from jitgrad.ir.affine import evaluate
from jitgrad.ir.payloads import Index, Shape
from jitgrad.tensor.lazy.graphs import CARRIERS
from jitgrad.tensor.lazy.handle import Handle, wrap
from jitgrad.tensor.lazy.mode import current_mode
from jitgrad.tensor.lazy.operations import cast
from jitgrad.tensor.lazy.scopes import Scope
from jitgrad.tensor.lazy.terms import Kind, Term, copied, kind_of, stand_in

NUMBERS = (int, float, np.integer, np.floating)
_VALUES = (bool, int, complex, str, bytes, range, slice, frozenset, np.dtype, np.integer, np.bool_)
_ON_EXTENTS, _DIVISIONS = (operator.add, operator.sub, operator.mul, operator.neg), (operator.floordiv, operator.mod)


def is_number(value: object) -> bool:
    """Whether it may become a run-time input. Bools and enumerations are told apart by identity, so they may not."""
    return type(value) in (int, float) or issubclass(type(value), (np.integer, np.floating))


def same(first: Any, second: Any) -> bool:
    """Whether no code could tell the two apart, except by `is`."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if issubclass(type(first), (float, np.floating)):
        return bool(
            first.tobytes() == second.tobytes() if isinstance(first, np.generic) else first.hex() == second.hex()
        )
    return issubclass(type(first), _VALUES) and bool(first == second)


class Extents(dict[Index, int]):
    """The values of run-time extents in one call."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def __missing__(self, extent: Index) -> int:
        value = self[extent] = evaluate(extent, self.sizes)
        return value

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple([evaluate(extent, self.sizes) for extent in shape])

    def kind(self, kind: Kind) -> Kind:
        return kind_of(kind.dtype, self.shape(kind.shape), kind.device, kind.role)


class Ledger:
    """The arithmetic that one trace did on run-time scalars, and the results that must not change for it to hold."""

    scope: Scope

    def __init__(self, extents: Extents | None) -> None:
        self.extents = extents
        """None unless the trace has dynamic axes."""
        self.symbols: dict[int, Index | None] = {}
        """By `id`, the scalars that are run-time extents, and with None those that are integer formulas of them."""
        self.steps: dict[tuple[Any, ...], RuntimeScalar] = {}
        """In the order in which they were computed."""
        self.pinned: dict[int, RuntimeScalar] = {}
        """Those that must keep their value for the trace to hold."""
        self.printed: dict[int, RuntimeScalar] = {}
        """Those that were turned into text."""
        self.feeds: dict[tuple[int, DType], tuple[RuntimeScalar, Term, Handle]] = {}
        """The memory that each is put in, the stand-in for that, and the tensor that operations read."""
        self.settings: set[tuple[int, Any]] = set()
        """The places that `runtime_scalar` read, as the `id` of the container and the key."""
        self.planted: set[tuple[int, Any]] = set()
        """The places that held run-time scalars when the trace began."""

    def derive(self, function: Callable[..., Any], *operands: Any) -> RuntimeScalar:
        key = (function, *[(type(each), repr(each)) if is_number(each) else id(each) for each in operands])
        if key not in self.steps:
            step = self.steps[key] = RuntimeScalar(function(*map(concrete, operands)), self, function, operands)
            keeps_whole = function in _ON_EXTENTS or (function in _DIVISIONS and concrete(operands[1]) > 0)
            if keeps_whole and type(step._value) is int and any(id(each) in self.symbols for each in operands):
                self.symbols[id(step)] = None
        return self.steps[key]

    def shape(self, shape: Shape) -> tuple[Any, ...]:
        """A shape as the traced code sees it, with run-time scalars for run-time extents."""
        seen = tuple(n if isinstance(n, int) else self.derive(operator.getitem, self.extents, n) for n in shape)
        self.symbols |= {id(scalar): n for scalar, n in zip(seen, shape, strict=True) if not isinstance(n, int)}
        return seen


def concrete(value: Any) -> Any:
    """The value that a run-time scalar has now. Unlike `pin`, this does not tie the trace to that value."""
    return value._value if type(value) is RuntimeScalar else value


def pin(value: Any) -> Any:
    """The value of a run-time scalar. The trace is then guarded on that value, and holds for no other."""
    if type(value) is not RuntimeScalar:
        return value
    if (ledger := _active_ledger()) is not None and value._ledger is ledger:
        ledger.pinned[id(value)] = value
    return value._value


def symbolic(value: Any) -> Any:
    """Like `pin`, but a number that stands for a run-time extent gives that."""
    if type(value) is not RuntimeScalar or (ledger := _active_ledger()) is None or id(value) not in ledger.symbols:
        return pin(value)
    return ledger.symbols[id(value)] or value._function(*map(symbolic, value._operands))  # type: ignore[misc]


def derive(function: Callable[..., Any], *operands: Any) -> RuntimeScalar:
    """`function` of the operands, recorded so that it is computed again at each call if any is a run-time scalar."""
    ledger = _active_ledger()
    own = [each if type(each) is RuntimeScalar and each._ledger is ledger else concrete(each) for each in operands]
    if ledger is None or not any(type(each) is RuntimeScalar for each in own):
        return RuntimeScalar(function(*map(concrete, own)))
    return ledger.derive(function, *own)


def _active_ledger() -> Ledger | None:
    scope = current_mode().scope
    return None if scope is None else scope.ledger


def _called(function: Callable[..., Any], /, *arguments: Any, **settings: Any) -> Any:
    """A pure function of numbers, which is called again at each call if it is given run-time scalars."""
    if not settings and RuntimeScalar in map(type, arguments) and all(isinstance(x, NUMBERS) for x in arguments):
        result = derive(function, *arguments)
        if is_number(result._value):
            return result
        if isinstance(result._value, (bool, np.bool_)):
            return pin(result)
    return function(*map(pin, arguments), **settings)


@functools.cache
def math_substitutes() -> dict[int, Any]:
    """By `id`, what a trace finds in place of `math` and of its functions, which would pin their arguments."""
    functions = {name: each for name, each in vars(math).items() if type(each) is BuiltinFunctionType}
    module = ModuleType(math.__name__)
    vars(module).update(vars(math), **{name: functools.partial(_called, each) for name, each in functions.items()})
    return {id(math): module} | {id(each): getattr(module, name) for name, each in functions.items()}


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: RuntimeScalar, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if all(isinstance(other, NUMBERS) for other in others):
            return derive(function, *operands)
        return NotImplemented if isinstance(others[0], Handle) else function(*map(pin, operands))

    return method


def _deciding(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method whose outcome Python acts on."""
    compute = _arithmetic(function)
    return lambda self, *others: pin(compute(self, *others))


def _printing(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: RuntimeScalar, *arguments: Any) -> str:
        if (ledger := _active_ledger()) is not None and self._ledger is ledger:
            ledger.printed[id(self)] = self
        return function(self._value, *arguments)

    return method


class RuntimeScalar:
    """Acts as its value. Arithmetic is done again at each call, and whatever needs the plain number pins it.

    It is no subclass of `float`, whose value `math` would read without asking.
    """

    __slots__ = ("_function", "_ledger", "_operands", "_value")

    def __init__(
        self,
        value: Any,
        ledger: Ledger | None = None,
        function: Callable[..., Any] | None = None,
        operands: tuple[Any, ...] = (),
    ) -> None:
        self._value, self._ledger, self._function, self._operands = value, ledger, function, operands

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # asking for what is not there reveals nothing
        return getattr(pin(self), name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self._value), (pin(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pin(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **settings: Any) -> Any:
        return _called(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **settings)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(pow), _arithmetic(pow, True)
    __and__, __rand__ = _arithmetic(operator.and_), _arithmetic(operator.and_, True)
    __or__, __ror__ = _arithmetic(operator.or_), _arithmetic(operator.or_, True)
    __xor__, __rxor__ = _arithmetic(operator.xor), _arithmetic(operator.xor, True)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift), _arithmetic(operator.lshift, True)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift), _arithmetic(operator.rshift, True)
    __neg__, __pos__, __invert__ = _arithmetic(operator.neg), _arithmetic(operator.pos), _arithmetic(operator.invert)
    __abs__, __round__, __trunc__ = _arithmetic(abs), _arithmetic(round), _arithmetic(math.trunc)
    __floor__, __ceil__ = _arithmetic(math.floor), _arithmetic(math.ceil)

    __lt__, __le__, __eq__ = _deciding(operator.lt), _deciding(operator.le), _deciding(operator.eq)
    __gt__, __ge__, __ne__ = _deciding(operator.gt), _deciding(operator.ge), _deciding(operator.ne)
    __bool__, __index__, __hash__ = _deciding(bool), _deciding(operator.index), _deciding(hash)
    __int__, __float__, __complex__ = _deciding(int), _deciding(float), _deciding(complex)
    __repr__, __str__, __format__ = _printing(repr), _printing(str), _printing(format)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


def runtime_scalar(container: Any, key: Any) -> Any:
    """`container[key]` as an input of the compiled code: read again at each call, and never compiled in.

    The item may be a tuple of numbers. Anything else that is no number comes back as it is.
    """
    item, ledger = container[key], _active_ledger()
    several = isinstance(item, (tuple, list))
    if ledger is not None and several and RuntimeScalar in map(type, item):  # only some were seen to change
        return tuple(ledger.derive(operator.pos, each) if is_number(each) else each for each in item)
    if not all(map(is_number, item if several else [item])):
        return item
    if ledger is None:
        return tuple(map(RuntimeScalar, item)) if several else RuntimeScalar(item)
    if (id(container), key) in ledger.planted:  # so the traced code has put this plain number there itself
        return item
    ledger.settings.add((id(container), key))
    whole = ledger.derive(operator.getitem, container, key)
    if not several:
        return whole
    return tuple(ledger.derive(operator.getitem, whole, place) for place in range(pin(ledger.derive(len, whole))))


def weak_kind(value: Any) -> Any:
    """A plain scalar that promotes as `value` does."""
    return False if isinstance(value, (bool, np.bool_)) else 0 if isinstance(value, (int, np.integer)) else 0.0


def scalar_term(scalar: RuntimeScalar, dtype: DType) -> Term | None:
    """The scalar as a term without axes, or None if `dtype` cannot hold it."""
    if dtype.is_integer and not dtype.lowest <= scalar <= dtype.highest:
        return None
    carrier, pack = CARRIERS[dtype]
    ledger = _active_ledger()
    if ledger is None or scalar._ledger is not ledger:
        return cast(copied(pack(scalar._value), carrier, ()), dtype)
    if (id(scalar), dtype) not in ledger.feeds:
        term = stand_in(carrier, ())
        ledger.feeds[id(scalar), dtype] = ledger.derive(pack, scalar), term, wrap(cast(term, dtype), ledger.scope)
    return ledger.feeds[id(scalar), dtype][2]._local()._term


def default_dtype(scalar: Any) -> DType:
    kind = pin(derive(weak_kind, scalar))
    return dtypes.bool if kind is False else dtypes.float32 if isinstance(kind, float) else dtypes.int64
