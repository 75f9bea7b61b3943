"""Tile kernels in Python. One source runs on a CPU and on a GPU, and is called like any other operation."""
# ruff: noqa: F403

from jitgrad.kernel import maths
from jitgrad.kernel.arrays import Array
from jitgrad.kernel.language import (
    arange,
    barrier,
    block_count,
    block_id,
    ceil_div,
    fence,
    full,
    loop,
    shared,
    thread_id,
    wait,
    when,
    zeros,
)
from jitgrad.kernel.launch import Output, kernel
from jitgrad.kernel.maths import *
from jitgrad.kernel.tiles import Tile, dot
from jitgrad.kernel.tuning import autotune

__all__ = [
    "Array", "Output", "Tile", "arange", "autotune", "barrier", "block_count", "block_id", "ceil_div", "dot", "fence",
    "full", "kernel", "loop", "shared", "thread_id", "wait", "when", "zeros",
]  # fmt: skip
__all__ += maths.__all__
