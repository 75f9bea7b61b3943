"""Random programs on small whole numbers, for which any order of summation gives the same answer."""

import math
import random

import numpy as np

from jitgrad import ops
from jitgrad.ir import dtypes
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.payloads import Function
from tests.engine.running import param

SMALL = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33)
LARGE = (*SMALL, 64, 70, 100, 129, 300, 600, 1100, 5000, 70_001)
DTYPES = (dtypes.float32,) * 5 + (dtypes.float64, dtypes.int32, dtypes.int64, dtypes.uint8, dtypes.int16)


class Program:
    def __init__(self, seed, extents=SMALL, most=4000):
        self.random, self.extents, self.most = random.Random(seed), extents, most
        self.numbers = np.random.default_rng(seed)
        self.params, self.arrays, self.pool = [], [], []
        self.dtype = self.random.choice(DTYPES)
        self.pool.append(self.new(self.shape()))
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        for _ in range(self.random.randint(1, 9)):
            node = self.random.choice(moves)(self.pick())
            if node is not None and math.prod(node.shape) <= 2 * most and self.is_exact(node):
                self.pool.append(node)
        results = [self.pool[-1], *self.random.choices(self.pool, k=self.random.randint(0, 2))]
        self.function = Function(tuple(self.params), tuple(results))
        self.updates = {}
        for number, result in enumerate(results):
            twins = [p.arg.number for p in self.params if (p.shape, p.dtype) == (result.shape, result.dtype)]
            if (twins := [n for n in twins if n not in self.updates.values()]) and self.random.random() < 0.5:
                self.updates[number] = self.random.choice(twins)
        unchanged = [n for n in range(len(self.params)) if n not in self.updates.values()]
        self.constants = [n for n in unchanged if self.random.random() < 0.3]

    def is_exact(self, node):
        (values,) = evaluate([node], dict(zip(self.params, self.arrays, strict=True)))
        return not node.dtype.is_float or np.abs(values).max(initial=0) < 2**12

    def shape(self, rank=None):
        rank = rank or self.random.randint(1, 4)
        while math.prod(shape := self.random.choices(self.extents, k=rank)) > self.most:
            pass
        return tuple(shape)

    def new(self, shape, dtype=None, low=-3, high=4):
        dtype = dtype or self.dtype
        self.params.append(param(len(self.params), shape, dtype))
        self.arrays.append(self.numbers.integers(low, high, shape).astype(dtype.storage))
        return self.params[-1]

    def pick(self):
        return self.pool[-1] if self.random.random() < 0.7 else self.random.choice(self.pool)

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def partner(self, x):
        """Something that broadcasts against `x`."""
        fitting = [y for y in self.pool if len(y.shape) == len(x.shape) and y is not x]
        fitting = [y for y in fitting if all(a == b or 1 in (a, b) for a, b in zip(x.shape, y.shape, strict=True))]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return self.new(tuple(n if self.random.random() < 0.7 else 1 for n in x.shape))

    def slices(self, x):
        def one(n):
            ends = sorted(self.random.randint(0, n) for _ in range(2))
            return self.random.choice(
                [slice(None)] * 3
                + [
                    slice(ends[0], ends[1] + 1),
                    slice(None, None, 2),
                    slice(None, None, -1),
                    slice(1, None),
                    slice(None, None, -5),
                ]
            )

        return tuple(map(one, x.shape))

    def move_binary(self, x):
        return self.random.choice([ops.add, ops.subtract, ops.multiply, ops.maximum])(x, self.partner(x))

    move_binary_again = move_binary

    def move_select(self, x):
        return ops.where(ops.greater(x, 0), x, self.partner(x))

    def move_heavy(self, x):
        wave = ops.sin(ops.exp(ops.astype(ops.clip(x, 0, 3), dtypes.float32)))
        return ops.astype(ops.floor(ops.add(ops.multiply(wave, 3), 3)), x.dtype)

    def move_permute(self, x):
        return ops.permute_dims(x, self.random.sample(range(len(x.shape)), len(x.shape)))

    def move_reshape(self, x):
        size, shape = math.prod(x.shape), []
        for _ in range(self.random.randint(0, 3) if size else 0):
            shape.append(self.random.choice([n for n in range(1, min(size, 400) + 1) if size % n == 0]))
            size //= shape[-1]
        return ops.reshape(x, (*shape, size))

    def move_slice(self, x):
        return ops.getitem(x, self.slices(x))

    def move_pad(self, x):
        return ops.pad(x, [self.random.choice([(0, 0), (1, 1), (2, 0), (0, 3)]) for _ in x.shape])

    def move_stencil(self, x):
        axis, padded = self.axis(x), ops.pad(x, 1)
        inner = [slice(1, -1)] * len(x.shape)
        sides = [ops.getitem(padded, (*inner[:axis], s, *inner[axis + 1 :])) for s in (slice(2, None), slice(-2))]
        return ops.subtract(ops.add(*sides), x)

    def move_reduce(self, x):
        axes = tuple(self.random.sample(range(len(x.shape)), self.random.randint(1, len(x.shape))))
        reduce = self.random.choice([ops.sum, ops.sum, ops.max, ops.min] if all(x.shape) else [ops.sum])
        return ops.astype(reduce(x, axis=axes, keepdims=True), x.dtype)

    def move_center(self, x):
        return ops.subtract(x, self.move_reduce(x))

    def move_argmax(self, x):
        if all(x.shape):
            return ops.astype(
                self.random.choice([ops.argmax, ops.argmin])(x, axis=self.axis(x), keepdims=True), x.dtype
            )

    def move_scan(self, x):
        return ops.cumulative_sum(x, axis=self.axis(x), dtype=x.dtype)

    def move_matmul(self, x):
        other = self.random.choice(self.extents)
        if len(x.shape) > 1 and math.prod(x.shape) * other < 60 * self.most:
            batch = x.shape[:-2] if self.random.random() < 0.3 else ()
            if self.random.random() < 0.5:
                return ops.matmul(x, self.new((*batch, x.shape[-1], other)))
            return ops.matmul(x, ops.matrix_transpose(self.new((*batch, other, x.shape[-1]))))

    def move_gram(self, x):
        if len(x.shape) > 1 and math.prod(x.shape) * x.shape[-1] < 60 * self.most:
            return ops.matmul(ops.matrix_transpose(x), x)

    def move_convolve(self, x):
        if len(x.shape) >= 3 and x.dtype.is_float and all(x.shape) and math.prod(x.shape) < self.most // 2:
            channels, taps = x.shape[-3], self.random.choice([1, 2, 3])
            groups = self.random.choice([1, 1, channels])
            outputs = channels if groups > 1 else self.random.choice([1, 5, 16, 40])
            weight = self.new((outputs, channels // groups, taps, taps))
            return ops.conv2d(x, weight, None, self.random.choice([1, 1, 2]), taps // 2, 1, groups)

    def move_concat(self, x):
        return ops.concat([x, ops.flip(x), x][: self.random.randint(2, 3)], axis=self.axis(x))

    def move_take(self, x):
        if all(x.shape):
            axis = self.axis(x)
            places = self.new(self.shape(1), dtypes.int64, -x.shape[axis], x.shape[axis])
            if math.prod(x.shape) // x.shape[axis] * places.shape[0] <= self.most:
                return ops.take(x, places, axis=axis)

    def move_assign(self, x):
        key = self.slices(x)
        part = ops.getitem(x, key)
        return ops.setitem(x, key, self.random.choice([ops.flip(part), ops.add(part, 1), 2]))

    def move_scatter(self, x):
        if all(x.shape):
            axis = self.axis(x)
            places = self.new(x.shape, dtypes.int64, 0, min(x.shape[axis], self.random.choice([3, 10**6])))
            return self.random.choice([ops.scatter, ops.scatter_add])(x, places, self.new(x.shape), axis)

    def move_positions(self, x):
        axis = self.axis(x)
        places = ops.reshape(ops.arange(x.shape[axis]), (-1, *(1,) * (len(x.shape) - 1 - axis))) if all(x.shape) else 0
        wanted = ops.astype(self.partner(x), dtypes.int64)
        return ops.where(self.random.choice([ops.equal, ops.less])(wanted, places), x, 0)
