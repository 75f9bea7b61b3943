"""ONNX models as jitted, differentiable functions."""

try:
    import onnx as _onnx  # noqa: F401
except ImportError as error:
    raise ImportError('jitgrad.onnx needs the onnx package: pip install "jitgrad[onnx]"') from error

from jitgrad.onnx import backend
from jitgrad.onnx.model import Model, load
from jitgrad.onnx.records import Port

__all__ = ["Model", "Port", "backend", "load"]
