"""Seeded matrix products and convolutions on small whole numbers, with work before and after them."""

import random

import numpy as np

from jitgrad import ops
from jitgrad.ir import dtypes
from jitgrad.ir.affine import size
from jitgrad.ir.payloads import Function
from tests.engine.running import param

EXTENTS = (2, 3, 5, 8, 16, 17, 31, 33, 48, 70)


class Product:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.params, self.arrays, self.sizes, self.updates = [], [], {}, {}
        self.dtype = self.random.choice([dtypes.float32] * 4 + [dtypes.float64])
        result = self.random.choice([self.matmul, self.matmul, self.deep, self.convolution])()
        if self.random.random() < 0.5 and not self.sizes:
            result = ops.maximum(ops.add(result, self.new(*result.shape[-1:])), -2)
        if self.random.random() < 0.3:
            result = ops.matrix_transpose(result)
        self.function = Function(tuple(self.params), (result,))
        self.constants = [n for n in range(len(self.params)) if self.random.random() < 0.3]

    def new(self, *shape):
        self.params.append(param(len(self.params), [size(n) if n in self.sizes else n for n in shape], self.dtype))
        self.arrays.append(self.numbers.integers(-3, 4, [self.sizes.get(n, n) for n in shape]).astype(self.dtype.name))
        return self.params[-1]

    def operand(self, *shape):
        turned = self.random.random() < 0.4
        x = ops.matrix_transpose(self.new(*shape[:-2], *shape[:-3:-1])) if turned else self.new(*shape)
        return ops.maximum(x, -1) if self.random.random() < 0.2 else x

    def matmul(self):
        extents = self.random.choices(EXTENTS, k=3)
        for place, name in enumerate("mkn"):
            if self.random.random() < 0.15:
                self.sizes[name], extents[place] = extents[place], name
        (m, k, n), batch = extents, self.random.choice([(), (), (3,)])
        return ops.matmul(self.operand(*batch, m, k), self.operand(*self.random.choice([batch, ()]), k, n))

    def deep(self):
        """Long enough for blocks of the reduction, or for threads to share it."""
        m, k, n = self.random.choice([5, 17]), self.random.choice([513, 1100, 9001]), self.random.choice([9, 33])
        return ops.matmul(self.operand(m, k), self.operand(k, n))

    def convolution(self):
        groups, taps, stride = self.random.choice([1, 1, 2]), self.random.choice([1, 2, 3]), self.random.choice([1, 2])
        inputs, outputs = self.random.choices([1, 3, 8, 17], k=2)
        x = self.new(self.random.choice([1, 2]), groups * inputs, *self.random.choices([5, 9, 18], k=2))
        return ops.conv2d(x, self.new(groups * outputs, inputs, taps, taps), None, stride, taps // 2, 1, groups)
