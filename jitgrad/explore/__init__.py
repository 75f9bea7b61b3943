"""Views of what the compiler does with a function."""

from jitgrad.explore.inspection import inspect_ir

__all__ = ["inspect_ir"]
