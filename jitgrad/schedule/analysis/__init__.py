"""Ways to read a kernel, which change nothing: its axes, and whether it is a contraction or attention."""
