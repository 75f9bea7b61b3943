"""Takes a graph's nodes. Gives source for Graphviz."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from jitgrad.explore.labels import COLOURS, family_of, place_of, title_of
from jitgrad.explore.tables import printable, shortened
from jitgrad.ir import Ops, UOp
from jitgrad.ir.printer import format_payload, format_type

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
"""In a quoted label, Graphviz still reads backslashes and HTML's entities."""


def _quoted(lines: Sequence[str]) -> str:
    return '"' + "\\n".join(printable(shortened(line)).translate(_ESCAPES) for line in lines if line) + '"'


def format_dot(nodes: Sequence[UOp], names: Mapping[UOp, str], results: Sequence[UOp], path: Sequence[UOp]) -> str:
    """Results have a double border, and `path` is bold. A constant is written into the nodes that read it."""
    outputs, bold = set(results), set(itertools.pairwise(path))
    shown = (node for node in nodes if node.op is not Ops.CONST or node in outputs)
    numbers = {node: number for number, node in enumerate(shown)}
    lines = ["digraph {", '  node [shape=box, style="filled,rounded", fontname="Helvetica", fontsize=10];']
    for node, number in numbers.items():
        constants = [format_payload(source)[0] for source in node.src if source not in numbers]
        settings = [] if node in names else [*constants, *format_payload(node)]
        place = place_of(node.origin) if node.origin else ""
        label = _quoted([title_of(node, names), ", ".join(settings), format_type(node), place])
        border = ", peripheries=2" * (node in outputs)
        lines.append(f'  v{number} [label={label}, fillcolor="{COLOURS[family_of(node)]}"{border}];')
        for source in filter(numbers.__contains__, node.src):
            lines.append(f"  v{numbers[source]} -> v{number}{' [penwidth=2.5]' * ((source, node) in bold)};")
    return "\n".join([*lines, "}", ""])
