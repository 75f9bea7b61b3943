"""jitgrad, through its public API with default options."""

from types import SimpleNamespace

import jitgrad as jg
import jitgrad.nn.functional as F
from benchmarks.frameworks import (
    ELEMENTWISE,
    LAYERS,
    LEARNING_RATE,
    Framework,
    functions_of,
    parameters_of,
    training_step,
)
from jitgrad import Tensor, optim


class Jitgrad(Framework):
    xp = SimpleNamespace(
        **functions_of(jg, ELEMENTWISE),
        **functions_of(F, LAYERS),
        permute=jg.permute_dims,
        unstack=jg.unstack,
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
        return lambda *inputs: function(*inputs).realize()

    def compiled(self, weights):
        return jg.jit(self.bind(weights))

    def training(self, weights):
        return jg.jit(training_step(self.bind(weights), optim.Adam(parameters_of(weights), lr=LEARNING_RATE)))
