"""`graph_rewrite` beside tinygrad's, with the same rules over the same graph: `python -m benchmarks.rewriting`."""

import argparse
import gc
import random
import time
from collections import Counter
from types import SimpleNamespace

import tinygrad
from tinygrad.uop import ops as theirs

from jitgrad import ir, rewrite

ROUNDS = 5
LIBRARIES = {
    "jitgrad": SimpleNamespace(UOp=ir.UOp, Ops=ir.Ops, int=ir.dtypes.int32, rewrite=rewrite),
    "tinygrad": SimpleNamespace(UOp=theirs.UOp, Ops=theirs.Ops, int=tinygrad.dtypes.int32, rewrite=theirs),
}
WASTE = {"none": 0.0, "few": 0.02, "many": 0.3}
"""The share of operations that a rule can simplify. With any, nearly every node above them is built again."""


def rules_for(library):
    """Written with the constructors, since each library's operators add or fold things of their own."""
    Ops, UPat = library.Ops, library.rewrite.UPat
    x, y, c, d = UPat.var("x"), UPat.var("y"), UPat(Ops.CONST, name="c"), UPat(Ops.CONST, name="d")

    def either(op, *sources):
        return UPat(op, src=list(sources))

    def folded(ctx, x, c, d):  # tinygrad's callbacks cannot be closures, so the library is their context
        return ctx.UOp(ctx.Ops.ADD, ctx.int, (x, ctx.UOp(ctx.Ops.CONST, ctx.int, (), (c.arg + d.arg) % 1000)))

    return library.rewrite.PatternMatcher(
        [
            (either(Ops.ADD, x, UPat(Ops.CONST, arg=0)), lambda x: x),
            (either(Ops.MUL, x, UPat(Ops.CONST, arg=1)), lambda x: x),
            (either(Ops.ADD, either(Ops.ADD, x, c), d), folded),
            (UPat(Ops.MAX, src=(x, x)), lambda x: x),
            (either(Ops.XOR, either(Ops.XOR, x, y), y), lambda x, y: x),
            (either(Ops.MUL, x, c), lambda ctx, x, c: ctx.UOp(ctx.Ops.ADD, ctx.int, (x, x)) if c.arg == 2 else None),
        ]
    )


def graph_for(library, count, waste):
    """Each node reads the one before it and a recent one."""
    generator, ops = random.Random(0), library.Ops

    def node(op, *sources, arg=None):
        return library.UOp(op, library.int, sources, arg)

    def constant(value):
        return node(ops.CONST, arg=value)

    wasteful = [
        lambda a, b: node(ops.ADD, constant(0), a),
        lambda a, b: node(ops.MUL, a, constant(generator.choice([1, 2]))),
        lambda a, b: node(ops.ADD, node(ops.ADD, a, constant(3)), constant(4)),
        lambda a, b: node(ops.XOR, node(ops.XOR, a, b), b),
    ]
    made = [node(ops.MUL, constant(n), constant(n + 1)) for n in range(10, 30)]
    for _ in range(count):
        a, b = made[-1], made[-generator.randint(2, 20)]
        plain = generator.random() >= waste
        made.append(
            node(generator.choice([ops.ADD, ops.MUL, ops.MAX]), a, b) if plain else generator.choice(wasteful)(a, b)
        )
    return made[-1]


def measure(library, count, waste):
    """The least seconds, and how many nodes of each operation the graph has before and after."""
    rules, graph, times = rules_for(library), graph_for(library, count, waste), []
    for _ in range(ROUNDS):
        result = None
        gc.collect()
        start = time.thread_time()
        result = library.rewrite.graph_rewrite(graph, rules, library)
        gc.collect(1)  # the young objects' turn in the collector counts, whenever it comes
        times.append(time.thread_time() - start)
    return min(times), [Counter(node.op.name for node in root.toposort()) for root in (graph, result)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    count = parser.parse_args().nodes
    print("| Rules that fire | Nodes before | Nodes after | jitgrad, ms | tinygrad, ms | Ratio |\n" + "|---" * 6 + "|")
    for name, waste in WASTE.items():
        (own, counts), (other, other_counts) = (measure(library, count, waste) for library in LIBRARIES.values())
        assert counts == other_counts, "the two must do the same work"
        before, after = (each.total() for each in counts)
        print(f"| {name} | {before:,} | {after:,} | {own * 1e3:.0f} | {other * 1e3:.0f} | {other / own:.1f} |")


if __name__ == "__main__":
    main()
