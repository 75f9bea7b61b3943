"""Views of what the compiler does with a function."""

from jitgrad.explore.analysis import Analysis, KernelCost, analyze
from jitgrad.explore.inspection import inspect_ir
from jitgrad.explore.profiler import KernelTime, Profile, profile

__all__ = ["Analysis", "KernelCost", "KernelTime", "Profile", "analyze", "inspect_ir", "profile"]
