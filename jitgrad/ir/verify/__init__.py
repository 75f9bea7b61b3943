"""The rules of each level. Each verifier returns nothing, or raises CompilerError naming the node and the rule."""

from jitgrad.ir.verify.levels import verify_graph, verify_kernel, verify_tiles

__all__ = ["verify_graph", "verify_kernel", "verify_tiles"]
