"""From a graph to scheduled kernels.

The modules here are the level's data and tools. `rangeify` makes a plan, `passes` improve it, and `analysis` reads it.
"""
