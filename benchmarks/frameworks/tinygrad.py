"""tinygrad on the CPU, for which it needs clang."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit
from tinygrad.nn.optim import Adam

from benchmarks.frameworks import ELEMENTWISE, LEARNING_RATE, Framework, functions_of, parameters_of


def _blocking(function):
    device = Device[Device.DEFAULT]

    def call(*inputs):
        result = function(*inputs)
        device.synchronize()
        return result

    return call


class Tinygrad(Framework):
    xp = SimpleNamespace(
        **functions_of(Tensor, ELEMENTWISE),
        **functions_of(Tensor, ("conv2d", "pad", "permute", "relu", "scaled_dot_product_attention", "softmax")),
        batch_norm=lambda x, mean, variance, weight, bias: x.batchnorm(weight, bias, mean, (variance + 1e-5).rsqrt()),
        cross_entropy=Tensor.sparse_categorical_crossentropy,
        embedding=lambda indices, table: table[indices],
        gelu=partial(Tensor.gelu, approximate="none"),
        layer_norm=lambda x, shape, weight, bias: x.layernorm() * weight + bias,
        linear=lambda x, weight, bias: x.linear(weight.T, bias),
        max_pool2d=lambda x, side, stride=None, padding=0: x.max_pool2d(side, stride, padding=padding),
        nchw=lambda x: x,
        unstack=lambda x: [x[n] for n in range(x.shape[0])],
    )

    def tensor(self, array, layout):
        return Tensor(array.astype(np.int32) if array.dtype == np.int64 else array).realize()

    def mode(self):
        return Context(TRAINING=int(self.case.kind == "training"), NUM_CPU_THREADS=self.threads)

    def eager(self, weights):
        function = self.bind(weights)
        return _blocking(lambda *inputs: function(*inputs).realize())

    def compiled(self, weights):
        return _blocking(TinyJit(self.bind(weights), prune=True))

    def training(self, weights):
        loss_of, optimizer = self.bind(weights), Adam(parameters_of(weights), lr=LEARNING_RATE)

        def step(*inputs):
            optimizer.zero_grad()
            loss = loss_of(*inputs).backward()
            return loss.realize(*optimizer.schedule_step())

        return _blocking(TinyJit(step))
