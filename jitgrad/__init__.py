"""jitgrad: a CPU-first tensor compiler with automatic differentiation. This is also its Array API namespace."""
# ruff: noqa: F403

import contextlib as _contextlib
import gc as _gc
import importlib as _importlib
import math as _math
import typing as _typing

# The imports make many objects and no garbage, and the cycle collector's passes would add a tenth to their time.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from jitgrad import hints as _hints
    from jitgrad import nn as nn
    from jitgrad import optim as optim
    from jitgrad import random as random
    from jitgrad.errors import TracingError as TracingError
    from jitgrad.files import *
    from jitgrad.ir import DType as DType
    from jitgrad.ir import dtypes as dtypes
    from jitgrad.settings import options as options
    from jitgrad.tensor import Tensor as Tensor
    from jitgrad.tensor import checkpoint as checkpoint
    from jitgrad.tensor import cond as cond
    from jitgrad.tensor import enable_grad as enable_grad
    from jitgrad.tensor import grad as grad
    from jitgrad.tensor import jit as jit
    from jitgrad.tensor import manual_seed as manual_seed
    from jitgrad.tensor import no_grad as no_grad
    from jitgrad.tensor import realize as realize
    from jitgrad.tensor import scan as scan
    from jitgrad.tensor import synchronize as synchronize
    from jitgrad.tensor import value_and_grad as value_and_grad
    from jitgrad.tensor import vmap as vmap
    from jitgrad.tensor import while_loop as while_loop
    from jitgrad.tensor.creation import *
    from jitgrad.tensor.datatypes import *
    from jitgrad.tensor.functions import *
    from jitgrad.tensor.selecting import *
finally:
    if _was_collecting:
        _gc.enable()

with _contextlib.suppress(ImportError):
    from jitgrad import einops_backend as einops_backend

bool = dtypes.bool
int8, int16, int32, int64 = dtypes.SIGNED
uint8, uint16, uint32, uint64 = dtypes.UNSIGNED
float16, bfloat16, float32, float64 = dtypes.FLOATS

e, inf, nan, pi, newaxis = _math.e, _math.inf, _math.nan, _math.pi, None
__array_api_version__ = "2024.12"

if _typing.TYPE_CHECKING:
    from jitgrad import distributed as distributed
    from jitgrad import explore as explore
    from jitgrad import onnx as onnx
    from jitgrad.explore import *
else:
    _TOOLS = ("analyze", "debug", "explore", "find_nan", "graph_of", "inspect_ir", "profile", "view")

    def __dir__():
        return sorted({*globals(), *_TOOLS})

    def __getattr__(name):
        if name in _TOOLS:  # so that a program which uses none does not wait for their import
            tools = _importlib.import_module("jitgrad.explore")
            return tools if name == "explore" else getattr(tools, name)
        if name in ("distributed", "onnx"):  # each needs an extra, and under a launcher the first starts MPI
            return _importlib.import_module(f"jitgrad.{name}")
        raise _hints.no_attribute(__name__, name)
