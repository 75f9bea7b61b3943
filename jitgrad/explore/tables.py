"""Takes rows of cells, and numbers of any size. Gives them as aligned text for a terminal."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence

from jitgrad.ir.uop import Origin

_PREFIXES = {-3: "n", -2: "u", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}
WIDEST_CELL = 40
_LONGEST_LABEL = 200  # characters: more than anybody reads


def scaled(number: float, unit: str = "") -> str:
    """Three digits and a prefix, as in `12.3 ms`."""
    rounded = float(f"{number:.3g}")
    power = min(max(math.floor(math.log10(rounded) / 3), -3), 5) if 0 < rounded < math.inf else 0
    return f"{rounded / 1000.0**power:.3g} {_PREFIXES[power]}{unit}".rstrip()


def format_lines(origins: Iterable[Origin]) -> str:
    """As in `model.py:12,15 train.py:40`."""
    files: dict[str, list[str]] = {}
    for origin in sorted(origins):
        files.setdefault(origin.file, []).append(str(origin.line))
    return " ".join(f"{printable(os.path.basename(file))}:{','.join(lines)}" for file, lines in files.items())


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name cannot steer a terminal or break a file."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def format_table(heads: Sequence[str], rows: Iterable[Sequence[str]], words: Sequence[str]) -> str:
    """The columns called `words` are aligned on the left and cut short, and the others on the right."""
    cells = [[shortened(cell, WIDEST_CELL) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.ljust if head in words else str.rjust for head in heads]
    lines = ("  ".join(align(cell, n) for align, cell, n in zip(aligns, row, widths, strict=True)) for row in cells)
    return "\n".join(map(str.rstrip, lines))


def shortened(text: str, most: int = _LONGEST_LABEL) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
