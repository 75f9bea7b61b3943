"""Patterns over nodes, tables of rules, the rewriting of whole graphs, and the driver that runs passes."""

from jitgrad.rewrite.graph import graph_rewrite
from jitgrad.rewrite.matcher import PatternMatcher, Rule
from jitgrad.rewrite.observing import Observer, PassRun, observing
from jitgrad.rewrite.passes import Pass, PassManager
from jitgrad.rewrite.pattern import UPat, Where

__all__ = [
    "Observer",
    "Pass",
    "PassManager",
    "PassRun",
    "PatternMatcher",
    "Rule",
    "UPat",
    "Where",
    "graph_rewrite",
    "observing",
]
