"""jitgrad: a CPU-first tensor compiler with automatic differentiation. This is also its Array API namespace."""
# ruff: noqa: F401, F403

from math import e, inf, nan, pi

from jitgrad.errors import TracingError
from jitgrad.ir import DType, dtypes
from jitgrad.ir.dtypes import (
    bfloat16,
    bool,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)  # fmt: skip
from jitgrad.ops import isdtype
from jitgrad.settings import options
from jitgrad.tensor import (
    Tensor,
    enable_grad,
    grad,
    jit,
    manual_seed,
    no_grad,
    realize,
    synchronize,
    value_and_grad,
    while_loop,
)  # fmt: skip
from jitgrad.tensor.creation import *
from jitgrad.tensor.functions import *
from jitgrad.tensor.inspection import NamespaceInfo as __array_namespace_info__
from jitgrad.tensor.inspection import can_cast, finfo, iinfo, result_type

__array_api_version__ = "2024.12"
newaxis = None
