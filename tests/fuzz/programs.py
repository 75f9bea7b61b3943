"""Random programs, as lines of Python over the public API, with the values that NumPy gives for them.

There are three flavours:
- "plain" has small whole numbers in the common dtypes, for which any order of summation gives the same answer.
- "wild" adds every dtype, special values, empty axes and writes. A line stays only if its answer is fixed to the bit.
- "smooth" has real numbers and ends in gradients, and is compared within a tolerance.
"""

import math
import random
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad.ir import Ops, dtypes
from jitgrad.ir.payloads import Function
from jitgrad.ir.uop import sink
from tests.engine.running import param
from tests.fuzz import reference
from tests.fuzz.moves import MOVES

SMALL = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33)
LARGE = (*SMALL, 64, 70, 100, 129, 300, 600, 1100, 5000, 70_001)
DTYPES = {
    "plain": ("float32",) * 5 + ("float64", "int32", "int64", "uint8", "int16"),
    "wild": ("float32",) * 4 + tuple(dtypes.BY_NAME),
    "smooth": ("float32", "float32", "float64"),
}
SPECIAL = (np.nan, np.inf, -np.inf, -0.0, 0.5, -2.5, 0.1, 1e-40, 6e-8, 2049, 65504, -1e10, 3e38, 2.0**31)


@dataclass(frozen=True)
class Line:
    name: str
    expression: str
    writes: str = ""
    """What stands between the name and the expression of a write, such as "[0] =" or " +="."""

    @property
    def text(self):
        return f"{self.name}{self.writes or ' ='} {self.expression}"


@dataclass(eq=False)
class Value:
    name: str
    dtype: str
    array: np.ndarray
    notes: set = field(default_factory=set)
    """"zeros" if the signs of its zeros are unspecified, and "rough" if it is right only to a few ulp."""

    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)
    size = property(lambda self: self.array.size)
    is_float = property(lambda self: "float" in self.dtype)

    def __str__(self):
        return self.name


class Program:
    def __init__(self, seed, extents=SMALL, most=4000, flavour="plain", length=None):
        """A `length` cuts the seed's program short."""
        self.seed, self.extents, self.most, self.flavour = seed, extents, most, flavour
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtypes = DTYPES[flavour]
        self.inputs, self.lines, self.values, self.recipes = {}, [], {}, {}
        self.pool = [self.new(self.shape(), self.random.choice(self.dtypes))]
        steps = self.random.randint(1, 9)
        for _ in range(4 * steps):
            if len(self.lines) < min(steps, length or steps):
                self.random.choice(MOVES[flavour])(self, self.pick())
        self.results = list(
            dict.fromkeys([self.pool[-1], *self.random.choices(self.pool, k=self.random.randint(0, 2))])
        )
        self.inputs = {name: array for name, array in self.inputs.items() if name in self.body}
        self.weights = self.numbers.standard_normal(self.results[0].shape).astype(np.float32)

    def shape(self, rank=None):
        odd = self.flavour == "wild" and not rank and self.random.random() < 0.1
        rank = rank or self.random.randint(0 if odd else 1, 4)
        while math.prod(shape := self.random.choices((0, 1, 3) if odd else self.extents, k=rank)) > self.most:
            pass
        return tuple(shape)

    def new(self, shape, dtype, span=None):
        """An input: integers within `span`, or else the flavour's values."""
        with np.errstate(all="ignore"):
            array = reference.stored(self.numbers.integers(*span or (-3, 4), shape), dtype)
            if self.flavour == "smooth" and not span:
                array = reference.stored(self.numbers.standard_normal(shape), dtype)
            elif self.flavour == "wild" and not span and dtype != "bool" and self.random.random() < 0.4:
                if "float" in dtype:
                    special = reference.stored(self.random.sample(SPECIAL, self.random.choice([1, 3, 14])), dtype)
                else:
                    limits = np.iinfo(dtype)
                    special = np.array([limits.min, limits.max, limits.max // 2 + 1, limits.bits, 100], dtype)
                chosen = self.numbers.random(shape) < self.random.choice([0.02, 0.3])
                array = np.where(chosen, self.numbers.choice(special, shape), array)
        value = Value(f"x{len(self.values)}_", dtype, array)
        self.values[value.name], self.inputs[value.name] = value, array.copy()
        return value

    def pick(self):
        usable = [value for value in self.pool if "rough" not in value.notes]
        return usable[-1] if self.random.random() < 0.7 else self.random.choice(usable)

    def preview(self, expression):
        return reference.evaluate(expression, self._arrays())

    def let(self, expression, dtype, *notes):
        """Add a line that makes a value, unless that is too large."""
        line, arrays = Line(f"v{len(self.values)}_", expression), self._arrays()
        reference.run(line, arrays, dtype)
        value = Value(line.name, dtype, arrays[line.name], {*notes, *self._notes(expression)})
        if expression in self.values:
            value.notes = self.values[expression].notes
        tame = self.flavour == "wild" or not value.is_float or np.abs(value.array).max(initial=0) < 2**12
        if value.size <= 2 * self.most and tame:
            self.values[value.name] = value
            self.lines.append(line)
            self.pool.append(value)
            return value

    def write(self, x, how, expression):
        """Add a line that changes `x`. Only in a wild program is that ever an input."""
        if x.name not in self.inputs or self.flavour == "wild":
            self.lines.append(Line(x.name, expression, how))
            reference.run(self.lines[-1], self._arrays(), x.dtype)
            x.notes |= self._notes(expression)

    def _arrays(self):
        return {name: value.array for name, value in self.values.items()}

    def _notes(self, expression):
        return {note for name, value in self.values.items() if name in expression for note in value.notes}

    @property
    def body(self):
        lines = [line.text for line in self.lines] + [f"return [{', '.join(map(str, self.results))}]"]
        return "".join(f"    {line}\n" for line in lines)

    @property
    def source(self):
        return f"def program({', '.join(self.inputs)}):\n{self.body}"

    def callable(self):
        """The program on tensors. A smooth one also returns the gradients of a weighted sum of its first result."""
        scope = {"jg": jg, "F": F, "inf": np.inf, "nan": np.nan}
        exec(self.source, scope)
        program, weights = scope["program"], jg.Tensor(self.weights)

        def with_gradients(*inputs):
            def loss(floats):
                floats = iter(floats)
                results = program(*(next(floats) if x.dtype.is_float else x for x in inputs))
                return (results[0] * weights).sum()

            return program(*inputs) + list(jg.grad(loss)([x for x in inputs if x.dtype.is_float]))

        return with_gradients if self.flavour == "smooth" else program

    def tensors(self):
        return [jg.Tensor(array, self.values[name].dtype) for name, array in self.inputs.items()]

    @cached_property
    @jg.options(device="cpu")
    def _graph(self):
        roots = sink([result.uop for result in self.callable()(*self.tensors())])
        buffers = [node for node in roots.toposort() if node.op is Ops.BUFFER]
        params = {node: param(number, node.shape, node.dtype) for number, node in enumerate(buffers)}
        arrays = [np.array(jg.Tensor(node).realize()._term.buffer.view()) for node in buffers]
        return Function(tuple(params.values()), roots.substitute(params).src), arrays

    function = property(lambda self: self._graph[0])
    arrays = property(lambda self: self._graph[1])

    @cached_property
    def updates(self):
        """Some of the function's results, each with a parameter to be written over."""
        updates, choice = {}, random.Random(self.seed)
        for number, result in enumerate(self.function.results):
            twins = [p.arg.number for p in self.function.params if (p.shape, p.dtype) == (result.shape, result.dtype)]
            if (twins := [n for n in twins if n not in updates.values()]) and choice.random() < 0.5:
                updates[number] = choice.choice(twins)
        return updates

    @cached_property
    def constants(self):
        choice = random.Random(~self.seed)
        return [n for n in range(len(self.arrays)) if n not in self.updates.values() and choice.random() < 0.3]
