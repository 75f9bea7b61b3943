"""jitgrad, through its public API with default options."""

import copy
from types import SimpleNamespace

import jitgrad as jg
import jitgrad.nn.functional as F
from benchmarks.frameworks import (
    ARRAYS,
    ELEMENTWISE,
    LAYERS,
    LEARNING_RATE,
    Framework,
    functions_of,
    parameters_of,
    training_step,
)
from jitgrad import Tensor, nn, optim


class _BlankLSTM(nn.LSTM):
    def reset_parameters(self):
        """Drawing weights would compile a kernel, and so take LLVM's start out of every row's cold figures."""


def _lstm(x, *weights):
    layer = copy.copy(_LSTM)
    layer.input_size, layer.hidden_size = weights[0].shape[1], weights[1].shape[1]
    layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0, layer.bias_hh_l0 = weights
    return layer(x)[0]


_LSTM = _BlankLSTM(1, 1)
_BY_AXIS = {
    "amin": lambda x, axis: x.min(axis=axis),
    "concat": lambda arrays, axis: jg.concat(arrays, axis=axis),
    "cumsum": lambda x, axis: jg.cumulative_sum(x, axis=axis),
    "logsumexp": lambda x, axis: jg.logsumexp(x, axis=axis),
    "roll": lambda x, shift, axis: jg.roll(x, shift, axis=axis),
    "stack": lambda arrays, axis: jg.stack(arrays, axis=axis),
    "unstack": lambda x, axis=0: jg.unstack(x, axis=axis),
}


class Jitgrad(Framework):
    xp = SimpleNamespace(
        **functions_of(jg, ELEMENTWISE),
        **functions_of(F, LAYERS),
        permute=jg.permute_dims,
        **functions_of(jg, (*ARRAYS, "eye", "grad", "scan", "topk", "vmap", "zeros")) | _BY_AXIS,
        **functions_of(F, ("conv1d", "relu6", "sigmoid")),
        add_rows=lambda w, name, rows, values: w[name][0].assign(w[name][0].index_add(0, rows, values)),
        astype=lambda x, name: x.astype(getattr(jg, name)),
        bincount=lambda x, bins: jg.bincount(x, length=bins),
        concat_channels=lambda images: jg.concat(images, axis=1),
        lstm=_lstm,
        normal=Tensor.randn,
        resize=lambda x, size: F.interpolate(x, size, mode="bilinear"),
        segment_sum=jg.segment_sum,
        upsample=lambda x: F.interpolate(x, scale_factor=2),
        nchw=lambda x: x,
    )

    def tensor(self, array, layout):
        return self._on_device(array).realize()

    def weight(self, array, layout):
        return self._on_device(array, requires_grad=self.case.kind == "training").realize()

    def _on_device(self, array, requires_grad=False):
        return Tensor(array, jg.bfloat16 if self.case.is_narrow else None, self.case.device, requires_grad)

    def numpy(self, result):
        return (result.astype(jg.float32) if self.case.is_narrow else result).numpy()

    def synchronize(self):
        jg.synchronize(self.case.device)

    def eager(self, weights):
        function = self.bind(weights)

        def call(*inputs):
            if type(result := function(*inputs)) is tuple or self.case.updates:
                jg.realize(*result if type(result) is tuple else (result, *parameters_of(weights)))
                return result
            return result.realize()

        return call

    def gradient(self, weights):
        def gradients(*inputs):
            of_weights, of_inputs = jg.grad(self.objective, (0, 1))(weights, self.free(inputs), inputs)
            return [*parameters_of(of_weights), *of_inputs]

        return jg.jit(gradients)

    def mode(self):
        return jg.options(device="cuda") if self.case.device == "cuda" else super().mode()

    def compiled(self, weights):
        return jg.jit(self.bind(weights))

    def training(self, weights):
        return jg.jit(training_step(self.bind(weights), optim.Adam(parameters_of(weights), lr=LEARNING_RATE)))
