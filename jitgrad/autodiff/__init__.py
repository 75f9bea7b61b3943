"""Reverse-mode differentiation, from graph to graph."""

from jitgrad.autodiff.reverse import gradient_rules, gradients, leaves_of

__all__ = ["gradient_rules", "gradients", "leaves_of"]
