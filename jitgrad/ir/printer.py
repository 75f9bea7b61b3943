"""Readable text for a graph, a kernel or a tile program. It reads like Python, and is for people only."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from jitgrad.ir import dtypes
from jitgrad.ir.affine import TRUE
from jitgrad.ir.opcodes import COMPARISONS, Ops
from jitgrad.ir.payloads import Function, Shape
from jitgrad.ir.tiles import Loop, TileKernel, free_variables
from jitgrad.ir.trampoline import Steps, run_steps
from jitgrad.ir.uop import UOp, toposort

_INDENT = "    "
_LONGEST_INLINE = 60  # half a line: a longer expression gets a name


def _listed(items: Iterable[Any]) -> str:
    return ", ".join(map(str, items))


def _indented(lines: Iterable[str]) -> list[str]:
    return [_INDENT + line for line in lines]


def format_type(node: UOp, shape: Shape | None = None) -> str:
    shape = node.shape if shape is None else shape
    return f"{node.dtype}[{_listed(shape)}]" if shape else str(node.dtype)


def _constant(node: UOp) -> str:
    """A narrow float shows the fewest digits that identify it as a float32."""
    return str(np.float32(node.arg) if node.dtype.is_float and node.dtype is not dtypes.float64 else node.arg)


def _settings(record: Any, *hidden: str) -> list[str]:
    return [f"{each.name}={getattr(record, each.name)}" for each in fields(record) if each.name not in hidden]


_PAYLOADS: dict[Ops, Callable[[Any], list[str]]] = {
    Ops.PARAM: lambda param: [str(param.number)],
    Ops.SIZE: lambda size: [size.name],
    Ops.IOTA: lambda shape: [_listed(shape)],
    Ops.CONCAT: lambda axis: [f"axis={axis}"],
    Ops.SCATTER: lambda op: ["add"] if op else [],
    Ops.CHECK: lambda message: [repr(message)],
    Ops.COLLECTIVE: lambda transfer: [transfer.kind, *[repr(transfer.label)] * bool(transfer.label)],
    Ops.RESULT: lambda number: [str(number)],
    Ops.KERNEL: lambda program: [repr(program.name)],
    Ops.LOOKUP: lambda table: [f"<{len(table)} values>"],
    Ops.COMPOSITE: lambda composite: _settings(composite, "shape", "function", "otherwise", "gradient", "lowerings"),
    **dict.fromkeys((Ops.RESHAPE, Ops.EXPAND, Ops.PERMUTE, Ops.FLIP), lambda numbers: [str(numbers)]),
    **dict.fromkeys((Ops.WINDOW, Ops.SPREAD), lambda window: _settings(window, "extent")),
    **dict.fromkeys((Ops.SHRINK, Ops.PAD), lambda spans: [f"[{_listed(f'{s.start}::{s.step}' for s in spans)}]"]),
    **dict.fromkeys((Ops.REDUCE, Ops.CUMULATIVE), lambda how: [how.op.name.lower(), f"axes={how.axes}"]),
    Ops.INSTRUCTION: lambda instruction: _settings(instruction, "shape", "map"),
}


def operation_name(node: UOp) -> str:
    """`add` or `reduce`, or for a composite or an instruction its own name, such as `Softmax`."""
    return type(node.arg).__name__ if node.op in (Ops.COMPOSITE, Ops.INSTRUCTION) else node.op.name.lower()


def format_payload(node: UOp) -> list[str]:
    """What the node holds besides its sources, for a node that is shown alone."""
    if node.op is Ops.CONST:
        return [_constant(node)]
    if node.op is Ops.AFFINE:
        return [_affine(node, [_Text(f"#{place}") for place in range(len(node.src))]).text]
    if node.op in (Ops.FOLD, Ops.SCAN):
        return [node.arg.name.lower()]
    return [_STEMS[node.op](node.arg)] if node.op in _STEMS else _PAYLOADS.get(node.op, lambda arg: [])(node.arg)


def _call(node: UOp, operands: Iterable[str]) -> str:
    payload = _PAYLOADS[node.op](node.arg) if node.op in _PAYLOADS else ()
    return f"{operation_name(node)}({_listed([*operands, *payload])})"


def value_names(roots: Sequence[UOp]) -> dict[UOp, str]:
    """What `format_graph` calls each node, sources first."""
    numbers = itertools.count()
    return {node: _constant(node) if node.op is Ops.CONST else f"v{next(numbers)}" for node in toposort(roots)}


def format_graph(roots: Sequence[UOp]) -> str:
    """One line for each value, with its dtype, its shape and the line of the user's program that made it."""
    return "\n".join(_graph_lines([each for root in roots for each in (root.src if root.op is Ops.SINK else (root,))]))


def _graph_lines(roots: Sequence[UOp]) -> list[str]:
    names = value_names(roots)
    lines: list[str] = []
    for node in (node for node in names if node.op is not Ops.CONST):
        line = f"{names[node]}: {format_type(node)} = {_call(node, (names[source] for source in node.src))}"
        lines.append(f"{line:<80}  # {os.path.basename(node.origin.file)}:{node.origin.line}" if node.origin else line)
        for part in fields(node.arg) if node.op in (Ops.WHILE, Ops.COMPOSITE) else ():
            if isinstance(function := getattr(node.arg, part.name), Function):
                lines += _function_lines(part.name, function)
    return [*lines, f"return {_listed(names[root] for root in roots)}"]


def _function_lines(title: str, function: Function) -> list[str]:
    return _indented([f"{title}:", *_indented(_graph_lines(function.results))])


class _Text(NamedTuple):
    text: str
    precedence: int = 10

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


_SUM, _PRODUCT, _PREFIX = 5, 6, 7
_PREFIXES = {Ops.NEG: "-", Ops.NOT: "~"}
_INFIXES = {
    **{op: (symbol, 0) for op, symbol in ((Ops.LT, "<"), (Ops.LE, "<="), (Ops.EQ, "=="), (Ops.NE, "!="))},
    Ops.OR: ("|", 1),
    Ops.XOR: ("^", 2),
    Ops.AND: ("&", 3),
    Ops.SHL: ("<<", 4),
    Ops.SHR: (">>", 4),
    Ops.ADD: ("+", _SUM),
    Ops.SUB: ("-", _SUM),
    Ops.MUL: ("*", _PRODUCT),
    Ops.DIV: ("/", _PRODUCT),
    **dict.fromkeys((Ops.FLOORDIV, Ops.IDIV), ("//", _PRODUCT)),
    **dict.fromkeys((Ops.MOD, Ops.IMOD), ("%", _PRODUCT)),
}


def _affine(node: UOp, atoms: list[_Text]) -> _Text:
    """Longest stride first. The node's own order is by age, and so depends on what else the process has compiled."""
    constant, products = node.arg
    terms = [(n, sorted(atoms[place].within(_PREFIX) for place in places)) for n, places in (*products, (constant, ()))]
    text = ""
    for coefficient, factors in sorted(terms, key=lambda t: (t[0] < 0, -len(t[1]), -abs(t[0]), t[1])):
        if coefficient:
            text += " - " if coefficient < 0 else " + "
            text += "*".join(factors if factors and abs(coefficient) == 1 else [*factors, str(abs(coefficient))])
    return _Text(text[3:] if text.startswith(" + ") else f"-{text[3:]}", _SUM)


def _expression(node: UOp, operands: list[_Text]) -> _Text:
    if node.op is Ops.AFFINE:
        return _affine(node, operands)
    if node.op in _PREFIXES:
        return _Text(_PREFIXES[node.op] + operands[0].within(_PREFIX + 1), _PREFIX)
    if node.op in _INFIXES:
        symbol, precedence = _INFIXES[node.op]
        left, right = operands[0].within(precedence + (node.op in COMPARISONS)), operands[1].within(precedence + 1)
        return _Text(f"{left} {symbol} {right}", precedence)
    texts = [operand.text for operand in operands]
    if node.op in (Ops.CAST, Ops.BITCAST):
        return _Text(f"{node.dtype}({texts[0]})" if node.op is Ops.CAST else f"bitcast({texts[0]}, {node.dtype})")
    return _Text(_call(node, [*texts, node.arg.name.lower()] if node.op is Ops.SCAN else texts))


@dataclass
class _Block:
    """The inside of a loop: what it binds, its lines, and the named values that last as long as a pass does."""

    binds: frozenset[UOp]
    header: str
    lines: list[str] = field(default_factory=list)
    names: dict[UOp, _Text] = field(default_factory=dict)


class _Listing:
    """Statements as indented loops and values as infix expressions. A shared or long value is named once."""

    def __init__(self, nodes: list[UOp], varies_with: Callable[[UOp], frozenset[UOp]], hoists: bool) -> None:
        self.varies_with = varies_with
        self.hoists = hoists
        self.readers = Counter(source for node in nodes for source in node.src)
        self.labels: dict[UOp, str] = {}
        self.stems: Counter[str] = Counter()
        self.numbers = itertools.count()
        self.blocks = [_Block(frozenset(), "")]
        for memory in sorted((node for node in nodes if node.op is Ops.MEMORY), key=_memory_order):
            self.add(f"{self.label(memory)}: {format_type(memory, (memory.arg.size,))}")

    def add(self, line: str) -> None:
        self.blocks[-1].lines.append(line)

    def open(self, header: str, *binds: UOp) -> None:
        self.blocks.append(_Block(frozenset(binds), header))

    def close(self) -> list[str]:
        block = self.blocks.pop()
        return [block.header, *_indented(block.lines or ["pass"])]

    def label(self, node: UOp) -> str:
        """The name of a range, variable, size or memory, with a suffix if another has it."""
        while node.op is Ops.AFTER:
            node = node.src[0]
        if node not in self.labels:
            stem = _STEMS[node.op](node.arg)
            self.labels[node] = f"{stem}_{self.stems[stem]}" if self.stems[stem] else stem
            self.stems[stem] += 1
        return self.labels[node]

    def value(self, node: UOp, named: bool = False) -> Steps[_Text]:
        if node.op in _STEMS or node.op is Ops.AFTER:
            return _Text(self.label(node))
        if node.op is Ops.RESULT:
            return _Text(self.label(Loop.of(node.src[0]).carried[node.arg]))
        if not node.src:
            return _Text(_constant(node) if node.op is Ops.CONST else _call(node, ()))
        home = next((b for b in reversed(self.blocks) if b.binds & self.varies_with(node)), self.blocks[0])
        if node in home.names:
            return home.names[node]
        if node.op is Ops.FOLD:
            first, *rest = yield self._fold(node)
        else:
            text: _Text = yield self._inline(node)
            if not named and self.readers[node] == 1 and len(text.text) <= _LONGEST_INLINE:
                return text
            first, rest = text.text, []
        home.names[node] = _Text(f"v{next(self.numbers)}")
        lines = (home if self.hoists else self.blocks[-1]).lines
        lines += [f"{home.names[node].text}: {format_type(node)} = {first}", *rest]
        return home.names[node]

    def _values(self, nodes: Iterable[UOp]) -> Steps[list[_Text]]:
        texts = []
        for node in nodes:
            texts.append((yield self.value(node)))
        return texts

    def _inline(self, node: UOp) -> Steps[_Text]:
        if node.op is Ops.LOAD:
            return _Text((yield self._element(*node.src)))
        return _expression(node, (yield self._values(node.src)))

    def _element(self, memory: UOp, index: UOp, mask: UOp) -> Steps[str]:
        place, condition = yield self._values((index, mask))
        return f"{self.label(memory)}[{place.text}{'' if mask is TRUE else f' if {condition.text}'}]"

    def _open_ranges(self, node: UOp, ordered: int = 0) -> Steps[None]:
        for place, bound in enumerate(node.bound_ranges):
            extent = yield self.value(bound.src[0])
            self.open(f"for {self.label(bound)} in range({extent.text}):{'  # in order' * (place < ordered)}", bound)

    def _close_ranges(self, node: UOp) -> None:
        for _ in node.bound_ranges:
            lines = self.close()
            self.blocks[-1].lines += lines

    def _fold(self, node: UOp) -> Steps[list[str]]:
        self.open(f"fold({node.arg.name.lower()}):")
        yield self._open_ranges(node)
        self.add(f"yield {(yield self.value(node.src[0])).text}")
        self._close_ranges(node)
        return self.close()

    def statement(self, node: UOp) -> Steps[None]:
        if node.op in (Ops.BLOCK, Ops.SINK):
            for each in node.src:
                yield self.statement(each)
        elif node.op is Ops.LOOP:
            yield self._loop(Loop.of(node))
        elif node.op is Ops.PREFETCH:
            self.add(f"prefetch {(yield self._element(node.src[0], node.src[1], TRUE))}")
        elif node.op is Ops.INSTRUCTION and not node.shape:
            self.add((yield self._inline(node)).text)
        elif node.op is Ops.BARRIER:
            self.add("barrier")
        elif node.op is Ops.STORE:
            memory, index, value, mask = node.src[:4]
            yield self._open_ranges(node, node.arg.ordered)
            element, text = (yield self._element(memory, index, mask)), (yield self.value(value))
            sign = f"atomic {node.arg.atomic.name.lower()}=" if node.arg.atomic else "+" * node.arg.accumulate + "="
            self.add(f"{element} {sign} {text.text}")
            self._close_ranges(node)
        else:
            yield self.value(node, named=True)

    def _loop(self, loop: Loop) -> Steps[None]:
        start, stop, *initial = yield self._values((loop.start, loop.stop, *loop.initial))
        for variable, text in zip(loop.carried, initial, strict=True):
            self.add(f"{self.label(variable)}: {format_type(variable)} = {text.text}")
        limits = stop.text if start.text == "0" else f"{start.text}, {stop.text}"
        self.open(f"for {self.label(loop.counter)} in range({limits}):", loop.counter, *loop.carried)
        yield self.statement(loop.body)
        if following := (yield self._values(loop.following)):
            self.add(f"{_listed(map(self.label, loop.carried))} = {_listed(text.text for text in following)}")
        lines = self.close()
        self.blocks[-1].lines += lines


_STEMS: dict[Ops, Callable[[Any], str]] = {
    Ops.RANGE: lambda number: f"r{number}",
    Ops.SIZE: lambda size: size.name,
    Ops.THREAD: lambda count: "thread",
    Ops.VARIABLE: lambda variable: variable.name,
    Ops.MEMORY: lambda memory: f"{'m' if memory.space == 'global' else memory.space}{memory.number}",
}


def _memory_order(node: UOp) -> tuple[str, int]:
    return node.arg.space, node.arg.number


def format_kernel(sink: UOp) -> str:
    """The memories, then each STORE under its loops. A named value stands in the outermost loop that it can."""
    if sink.src and (launch := sink.src[0]).op is Ops.KERNEL:
        return _call(launch, (f"m{memory.arg.number}" for memory in launch.src))
    listing = _Listing(sink.toposort(), lambda node: node.ranges, hoists=True)
    run_steps(listing.statement(sink))
    return "\n".join(listing.blocks[0].lines)


def format_tiles(kernel: TileKernel) -> str:
    """The memories, then the statements of one task. A named value stands where it is first needed."""
    nodes = kernel.body.toposort()
    listing = _Listing(nodes, free_variables(nodes).__getitem__, hoists=False)
    threads = f", threads={kernel.threads}" * (kernel.threads > 1)
    listing.open(f"for {listing.label(kernel.task)} in parallel({kernel.tasks}{threads}):", kernel.task)
    run_steps(listing.statement(kernel.body))
    header = f"kernel {kernel.name}({_listed(map(listing.label, kernel.arguments))}):"
    return "\n".join([header, *_indented([*listing.blocks[0].lines, *listing.close()])])
