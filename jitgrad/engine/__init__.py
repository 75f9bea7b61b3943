"""From a function's graph to something that can be called: the passes, the caches and the link step."""

from jitgrad.engine.compiled import Compiled, Executable, compile_function
from jitgrad.engine.generic import Code, Families
from jitgrad.engine.kernels import statistics

__all__ = ["Code", "Compiled", "Executable", "Families", "compile_function", "statistics"]
