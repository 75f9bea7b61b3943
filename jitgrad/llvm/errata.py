"""From the PTX that LLVM writes to PTX that NVIDIA's assembler gets right.

For sm_90, ptxas 13.0 miscompiles `max.s16` if the result is then compared with an operand. LLVM forms such instructions
from selects and differences too, so they are all replaced here, after it has had its say.
"""

from __future__ import annotations

import re

_SHORT_EXTREME = re.compile(r"\b((?:max|min)(?:\.relu)?)\.([su])16(x2)?\s+(\S+), (\S+), (\S+);")


def mended(ptx: str) -> str:
    """With each maximum and minimum of 16-bit integers taken in 32 bits."""
    return _SHORT_EXTREME.sub(_widened, ptx)


def _widened(instruction: re.Match[str]) -> str:
    name, sign, is_pair, result, left, right = instruction.groups()
    move, a, b = ("mov.b32", "{a0, a1}", "{b0, b1}") if is_pair else ("mov.b16", "a0", "b0")
    lanes = "".join(
        f"cvt.{sign}32.{sign}16 x, a{n}; cvt.{sign}32.{sign}16 y, b{n}; {name}.{sign}32 x, x, y; cvt.u16.u32 a{n}, x; "
        for n in range(2 if is_pair else 1)
    )
    registers = ".reg .b16 a<2>, b<2>; .reg .b32 x, y;"
    return f"{{ {registers} {move} {a}, {left}; {move} {b}, {right}; {lanes}{move} {result}, {a}; }}"
