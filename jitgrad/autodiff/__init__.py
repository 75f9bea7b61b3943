"""Reverse-mode differentiation, from graph to graph."""

from jitgrad.autodiff.reverse import gradient_rules, gradients

__all__ = ["gradient_rules", "gradients"]
