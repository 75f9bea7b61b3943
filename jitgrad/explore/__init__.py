"""Views of what the compiler does with a function."""

from jitgrad.explore.analysis import Analysis, KernelCost, analyze
from jitgrad.explore.debugger import Debugger, debug
from jitgrad.explore.graphs import Comparison, Graph, MemoryEstimate, Pattern, graph_of
from jitgrad.explore.inspection import inspect_ir
from jitgrad.explore.nans import NanSource, find_nan
from jitgrad.explore.profiler import KernelTime, Profile, profile
from jitgrad.explore.stepping import Stop
from jitgrad.explore.viewer import view

__all__ = [
    "Analysis",
    "Comparison",
    "Debugger",
    "Graph",
    "KernelCost",
    "KernelTime",
    "MemoryEstimate",
    "NanSource",
    "Pattern",
    "Profile",
    "Stop",
    "analyze",
    "debug",
    "find_nan",
    "graph_of",
    "inspect_ir",
    "profile",
    "view",
]
