"""`Tensor`, a thin handle on a pending or stored value, and the transforms of functions of tensors.

Each part imports only from those before it: `lazy`, `state`, `running`, the modules here, which are `Tensor` and its
functions, `capture` and `transforms`.
"""

import sys

from jitgrad.hints import TensorPackage
from jitgrad.tensor.lazy.mode import enable_grad, no_grad
from jitgrad.tensor.lazy.scalars import runtime_scalar
from jitgrad.tensor.lifting import lift
from jitgrad.tensor.random import draw, manual_seed
from jitgrad.tensor.running.eager import realize
from jitgrad.tensor.tensor import Tensor, synchronize
from jitgrad.tensor.transforms.control import checkpoint, cond, scan, while_loop
from jitgrad.tensor.transforms.grad import grad, value_and_grad
from jitgrad.tensor.transforms.jit import jit
from jitgrad.tensor.transforms.vmap import vmap

__all__ = [
    "Tensor", "checkpoint", "cond", "draw", "enable_grad", "grad", "jit", "lift", "manual_seed", "no_grad", "realize",
    "runtime_scalar", "scan", "synchronize", "value_and_grad", "vmap", "while_loop",
]  # fmt: skip

# Pickles of version 0.1.0 look for this package's functions under these names.
for _former in ("control", "eager", "gradients", "mapping", "mode", "tracing"):
    sys.modules[f"{__name__}.{_former}"] = sys.modules[__name__]

sys.modules[__name__].__class__ = TensorPackage
