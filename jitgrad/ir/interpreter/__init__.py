"""The meaning of each level of the IR, in NumPy. It is the tests' oracle and a debugger, and never runs users' work."""

from jitgrad.ir.interpreter.graph import evaluate
from jitgrad.ir.interpreter.kernel import run_kernel
from jitgrad.ir.interpreter.tiles import run_tiles

__all__ = ["evaluate", "run_kernel", "run_tiles"]
