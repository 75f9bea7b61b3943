"""`Tensor`, a thin handle on a pending or stored value, and the transforms of functions of tensors."""

import sys

from jitgrad.hints import TensorPackage
from jitgrad.tensor.control import checkpoint, cond, scan, while_loop
from jitgrad.tensor.eager import realize
from jitgrad.tensor.gradients import grad, value_and_grad
from jitgrad.tensor.lifting import lift
from jitgrad.tensor.mapping import vmap
from jitgrad.tensor.mode import enable_grad, no_grad
from jitgrad.tensor.random import draw, manual_seed
from jitgrad.tensor.scalars import runtime_scalar
from jitgrad.tensor.tensor import Tensor, synchronize
from jitgrad.tensor.tracing import jit

__all__ = [
    "Tensor", "checkpoint", "cond", "draw", "enable_grad", "grad", "jit", "lift", "manual_seed", "no_grad", "realize",
    "runtime_scalar", "scan", "synchronize", "value_and_grad", "vmap", "while_loop",
]  # fmt: skip

sys.modules[__name__].__class__ = TensorPackage
