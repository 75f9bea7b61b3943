"""The verifier of each level: its operations, the rules that it adds, and what must hold of a whole kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

from jitgrad.errors import CompilerError
from jitgrad.ir.limits import limit_faults
from jitgrad.ir.opcodes import ELEMENTWISE, GRAPH_OPS, SCHEDULE_OPS, TILE_OPS, Ops
from jitgrad.ir.payloads import (
    Call,
    TileProgram,
    WhileLoop,
)
from jitgrad.ir.printer import format_type
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import TileKernel, free_variables
from jitgrad.ir.uop import UOp, toposort
from jitgrad.ir.verify.forms import STATEMENTS, BrokenRule, require
from jitgrad.ir.verify.rules import EVERY_LEVEL, Rule, broadcasts, one_shape
from jitgrad.ir.verify.threads import meeting_faults


class _Level:
    def __init__(self, name: str, ops: frozenset[Ops], own: list[tuple[Iterable[Ops], Rule]]) -> None:
        self.name = name
        self.rules: dict[Ops, list[Rule]] = {op: [] for op in ops}
        for applies_to, rule in EVERY_LEVEL + own:
            for op in ops.intersection(applies_to):
                self.rules[op].append(rule)

    def verify(self, nodes: Iterable[UOp]) -> None:
        for node in nodes:
            try:
                require(node.op in self.rules, "does not belong to this level")
                for rule in self.rules[node.op]:
                    rule(node)
            except BrokenRule as broken:
                raise self.error(f"{_describe(node)} {broken}") from None

    def error(self, problem: str) -> CompilerError:
        return CompilerError(f"invalid {self.name}: {problem}")


def _describe(node: UOp) -> str:
    payload = "" if node.arg is None or isinstance(node.arg, WhileLoop | Call | TileProgram) else f" with {node.arg!r}"
    origin = f" from {node.origin.file}:{node.origin.line}" if node.origin else ""
    return f"{node.op.name}({', '.join(map(format_type, node.src))}) -> {format_type(node)}{payload}{origin}"


_GRAPH = _Level("graph", GRAPH_OPS, [(ELEMENTWISE, lambda node: one_shape(node.src))])
_SCHEDULE = _Level(
    "kernel", SCHEDULE_OPS, [((Ops.MEMORY,), lambda node: require(node.arg.space == "global", "is not global"))]
)
_TILE = _Level(
    "tile program",
    TILE_OPS,
    [
        (TILE_OPS, lambda node: require(all(isinstance(n, int) for n in node.shape), "has a run-time shape")),
        ((*ELEMENTWISE, Ops.AFFINE, Ops.IDIV, Ops.IMOD, Ops.LOAD, Ops.STORE), broadcasts),
    ],
)


def verify_graph(roots: Sequence[UOp]) -> None:
    """Raise CompilerError unless the nodes under the roots obey the rules of the graph level."""
    """Check a graph, and the functions of the loops in it."""
    graphs = [roots]
    for each in graphs:
        _GRAPH.verify(nodes := toposort(each))
        graphs += (part.results for n in nodes if n.op is Ops.WHILE for part in (n.arg.condition, n.arg.body))


def verify_kernel(sink: UOp) -> None:
    """Check the body of a kernel at the schedule level."""
    _SCHEDULE.verify(sink.toposort())
    if sink.op is not Ops.SINK or any(store.op not in (Ops.STORE, Ops.KERNEL) for store in sink.src):
        raise _SCHEDULE.error("the root is not a SINK of STOREs")
    if sink.ranges:
        raise _SCHEDULE.error(f"no FOLD or STORE binds range {min(free.arg for free in sink.ranges)}")


def verify_tiles(kernel: TileKernel, target: Target | None = None) -> None:
    """Check a tile kernel, and with a target also that it fits that target's limits."""
    nodes = kernel.body.toposort()
    _TILE.verify(nodes)
    if kernel.body.op not in STATEMENTS:
        raise _TILE.error("the body is not a statement")
    if free := free_variables(nodes)[kernel.body] - {kernel.task}:
        raise _TILE.error(f"no LOOP binds variable {min(variable.arg.name for variable in free)}")
    for node in nodes:
        from_outside = node.op is Ops.SIZE or (node.op is Ops.MEMORY and node.arg.space == "global")
        if from_outside and node not in kernel.arguments:
            raise _TILE.error(f"{_describe(node)} is not among the arguments")
    for fault in chain(meeting_faults(kernel, nodes), limit_faults(kernel, nodes, target) if target else ()):
        raise _TILE.error(fault)
