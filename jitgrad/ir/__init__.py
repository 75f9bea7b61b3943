"""The one node type, its operations, and the tools that read it."""

from jitgrad.ir.dtypes import DType
from jitgrad.ir.opcodes import Ops
from jitgrad.ir.uop import UOp

__all__ = ["DType", "Ops", "UOp"]
