"""Takes a planned call and the passes that it went through. Gives what the viewer's page shows, as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import cache, cached_property
from typing import Any

from jitgrad.explore.analysis import KernelCost, analysis_of, costs_of
from jitgrad.explore.graphs import Graph
from jitgrad.explore.history import Firing, Stage, change_of, changed_nodes
from jitgrad.explore.labels import COLOURS, code_of, family_of, place_of, title_of
from jitgrad.explore.listing import format_step
from jitgrad.explore.lowering import Lowering
from jitgrad.explore.tables import scaled, shortened
from jitgrad.ir import Ops, UOp
from jitgrad.ir.payloads import Function
from jitgrad.ir.printer import format_graph, format_payload, format_tiles, format_type
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.uop import GradientOrigin, LabelledOrigin, Origin, sink
from jitgrad.llvm.emitter import emit_kernel
from jitgrad.llvm.loader import assembly
from jitgrad.schedule.analysis.census import kernels_of, working_steps
from jitgrad.schedule.plan import Kernel, Plan, Step

Record = dict[str, Any]


class Contents:
    """Nodes, graphs, source lines and texts are each written once, and elsewhere referred to by number."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.names = {param: each.name for param, each in lowering.inputs.items()}
        self.nodes: dict[UOp, int] = {}
        self.opened: set[UOp] = set()
        """The nodes that are drawn with their sources somewhere."""
        self.graphs: dict[UOp, Record] = {}
        self.lines: dict[Origin, int] = {}
        self.texts: dict[str, int] = {}
        self._format_step = cache(format_step)
        self._codes: dict[int, list[int]] = {}

    def record(self, title: str, stages: Sequence[Stage], seconds: Sequence[float] | None) -> Record:
        """`seconds` are those of the kernels of a call, if they can run here."""
        self._graph(sink(self.lowering.job.function.results), "As traced")
        passes = [self._pass(runs) for runs in _by_pass(stages)]
        kernels, total = self._kernels(seconds)
        sources = {node: self._numbers(node.src) for node in list(self.nodes) if node in self.opened}
        nodes = [self._node(node, sources.get(node, [])) for node in self.nodes]
        return {
            "title": title,
            "colours": COLOURS,
            "levels": ["Loop nest", "Tiles", "LLVM IR", "PTX" if self.lowering.job.target.is_gpu else "Assembly"],
            "total": total,
            "graphs": list(self.graphs.values()),
            "passes": passes,
            "kernels": kernels,
            "nodes": nodes,
            "lines": list(map(_line_record, self.lines)),
            "texts": list(self.texts),
        }

    def _numbers(self, nodes: Iterable[UOp]) -> list[int]:
        return [self.nodes.setdefault(node, len(self.nodes)) for node in nodes]

    def _drawn(self, nodes: Sequence[UOp]) -> list[int]:
        self.opened.update(nodes)
        return self._numbers(nodes)

    def _line(self, origin: Origin) -> int:
        forward = Origin(*origin) if isinstance(origin, GradientOrigin) else origin
        return self.lines.setdefault(forward, len(self.lines))

    def _text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def _node(self, node: UOp, sources: list[int]) -> Record:
        settings = shortened(", ".join(format_payload(node))) if node not in self.names else ""
        parts = fields(node.arg) if node.op in (Ops.WHILE, Ops.COMPOSITE) else ()
        functions = {part.name: each for part in parts if isinstance(each := getattr(node.arg, part.name), Function)}
        return {
            "title": title_of(node, self.names),
            "constant": settings if node.op is Ops.CONST else None,
            "settings": "" if node.op is Ops.CONST else settings,
            "type": format_type(node),
            "family": family_of(node),
            "sources": sources,
            "line": node.origin and self._line(node.origin),
            "gradient": isinstance(node.origin, GradientOrigin),
            "body": "\n\n".join(f"{name}:\n{format_graph(each.results)}" for name, each in functions.items()),
        }

    def _graph(self, root: UOp, name: str) -> int:
        if root not in self.graphs:
            graph, results = Graph(root.src, self.names, self.lowering.sizes), set(root.src)
            sizes = (scaled(count, "B") for count in (graph.memory.inputs, graph.memory.results, graph.memory.peak))
            self.graphs[root] = {
                "number": len(self.graphs),
                "name": name,
                "nodes": self._drawn([node for node in graph.nodes if node.op is not Ops.CONST or node in results]),
                "results": self._numbers(root.src),
                "path": self._numbers(graph.critical_path),
                "summary": f"{len(graph.operations):,} operations, depth {graph.depth:,}, width {graph.width:,}\n"
                + "{} in, {} out, {} unfused".format(*sizes),
            }
        number: int = self.graphs[root]["number"]
        return number

    def _pass(self, runs: Sequence[Stage]) -> Record:
        first, firings = runs[0].run, [firing for stage in runs for firing in stage.firings]
        record: Record = {
            "name": first.name,
            "level": first.level.split()[0],
            "time": scaled(sum(stage.run.seconds for stage in runs), "s"),
            "rewrites": list(map(self._rewrite, firings)),
        }
        if first.level == "graph":
            graphs = [self._graph(root, f"After {first.name}") for root in (first.before, first.after)]
            before, after = (root.toposort()[:-1] for root in (first.before, first.after))
            removed, added = self._numbers(changed_nodes(before, after)), self._numbers(changed_nodes(after, before))
            record |= {"graphs": graphs, "changes": first.before is not first.after}
            return record | {"removed": removed, "added": added, "note": f"{len(before):,} nodes become {len(after):,}"}
        changing = [stage.run for stage in runs if stage.run.before is not stage.run.after]
        old = dict.fromkeys(text for run in changing for text in self._parts(run.before))
        new = dict.fromkeys(text for run in changing for text in self._parts(run.after))
        removed, added = ([self._text(text) for text in a if text not in b] for a, b in ((old, new), (new, old)))
        note = "only what changed is shown" if removed or added else "it changed no kernel"
        return record | {"removed": removed, "added": added, "changes": bool(removed or added), "note": note}

    def _parts(self, ir: UOp | Plan | Kernel | TileKernel) -> list[str]:
        if isinstance(ir, Plan):
            once = (f"# when a weight has changed\n{self._format_step(step)}" for step in ir.preparation)
            return [*once, *map(self._format_step, ir.steps)]
        if isinstance(ir, Kernel):
            return [format_step(ir)]
        return [format_graph([ir]) if isinstance(ir, UOp) else format_tiles(ir)]

    def _rewrite(self, firing: Firing) -> Record:
        change, (before, after) = change_of(firing), self._numbers((firing.before, firing.after))
        sides = {"removed": self._drawn(change.removed), "added": self._drawn(change.added)}
        return {"rule": firing.rule, "before": before, "after": after, "kept": self._numbers(change.kept), **sides}

    def _kernels(self, seconds: Sequence[float] | None) -> tuple[list[Record], str]:
        """Those of a call and then those that prepare weights, and a line about them all."""
        lowering, analysis = self.lowering, analysis_of(self.lowering)
        costs, whole = analysis.kernels, sum(seconds or ())
        if seconds is None:
            records = [self._kernel(cost, f"at least {scaled(cost.least_seconds, 's')}") for cost in costs]
        else:
            records = [
                self._kernel(cost, _speed(cost, own, whole)) | {"time": scaled(own, "s"), "seconds": own}
                for cost, own in zip(costs, seconds, strict=True)
            ]
        for cost in costs_of(list(working_steps(lowering.plan.preparation)), lowering.sizes, analysis.roofline):
            records.append(self._kernel(cost, "it runs only when a weight has changed") | {"time": "once"})
        timing = "not timed, since it cannot run here alone" if seconds is None else scaled(whole, "s")
        return records, f"{len(costs):,} kernel{'s' * (len(costs) != 1)}, {scaled(analysis.flops, 'FLOP')}, {timing}"

    @cached_property
    def _inputs(self) -> dict[Step, list[str]]:
        """The names that each step reads, also through prepared copies. A loop numbers its buffers afresh."""
        plan, read = self.lowering.plan, {}
        named = {buffer: [name] for buffer, name in zip(plan.inputs, self.names.values(), strict=True)}
        for place, step in enumerate((*plan.preparation, *plan.steps)):
            read[step] = sorted({name for buffer in step.reads for name in named.get(buffer, ())})
            if place < len(plan.preparation):
                named |= dict.fromkeys(step.writes, read[step])
        return read

    def _kernel(self, cost: KernelCost, timing: str) -> Record:
        work = f"{scaled(cost.flops, 'FLOP')} and {scaled(cost.bytes, 'B')}; likely bound by {cost.bound}"
        levels: list[list[int]] = [[self._text(self._format_step(cost.step))], [], [], []]
        for kernel in kernels_of(cost.step):
            renamed = (f"m{new.arg.number} is m{old.arg.number}" for new, old in kernel.canonical()[1].items())
            levels[1].append(self._text(f"# in the loop nest, {', '.join(renamed)}"))
            for level, text in zip(levels[1:], self._code(self.lowering.tiles_of(kernel)), strict=True):
                level.append(text)
        return {
            "name": cost.name,
            "time": "",
            "seconds": 0,
            "inputs": ", ".join(self._inputs.get(cost.step, ())),
            "lines": list(map(self._line, cost.lines)),
            "facts": [("time", timing), ("work", work), ("cut because", cost.reason)],
            "texts": levels,
        }

    def _code(self, tiles: TileKernel) -> list[int]:
        if id(tiles) not in self._codes:
            target = self.lowering.job.target
            llvm = emit_kernel(tiles, tiles.name, target).text
            self._codes[id(tiles)] = list(map(self._text, (format_tiles(tiles), llvm, assembly(llvm, target))))
        return self._codes[id(tiles)]


def _line_record(origin: Origin) -> Record:
    """A search looks in a label but not in code, where a word would match all the nodes of its line."""
    code = code_of(origin)
    return {"place": place_of(origin), "code": code, "label": code * isinstance(origin, LabelledOrigin)}


def _speed(cost: KernelCost, seconds: float, whole: float) -> str:
    if not seconds:
        return "it did not run"
    rates = f"{scaled(cost.flops / seconds, 'FLOP/s')}, {scaled(cost.bytes / seconds, 'B/s')}"
    return f"{scaled(seconds, 's')}, {seconds / whole:.1%} of the call; {rates}"


def _by_pass(stages: Sequence[Stage]) -> list[list[Stage]]:
    """A tile pass runs once for each kernel, and is shown once."""
    runs: dict[object, list[Stage]] = defaultdict(list)
    for stage in stages:
        runs[stage.run.name if isinstance(stage.run.after, TileKernel) else stage.run].append(stage)
    return list(runs.values())
