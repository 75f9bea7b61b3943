"""Races jitgrad against its peers: `python -m benchmarks --help`.

To profile or inspect one row: `function, arguments = benchmarks.load("softmax")`.
"""

from benchmarks.contestants import load

__all__ = ["load"]
