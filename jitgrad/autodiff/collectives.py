"""The gradient and batching rules of collectives. A gradient is that of the sum of all ranks' losses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from jitgrad.ir import UOp
from jitgrad.ir.payloads import Index
from jitgrad.ir.uop import sink
from jitgrad.ops import nodes
from jitgrad.ops.collectives import Kind, Request, collective, reduced
from jitgrad.ops.control import call, is_stacked, zeros
from jitgrad.ops.manipulation import swapaxes


def collective_gradient(node: UOp, seeds: Mapping[int, UOp], wanted: Sequence[int], pullback: object) -> list[UOp]:
    """A result that this rank has not used may have a gradient on others, so it sends zeros for that."""
    request: Request = node.arg.request
    results = call(node.arg, node.src)
    given = [seeds.get(number) or zeros(results[number]) for number in wanted]
    which = f"tensors {[number - 1 for number in wanted]} of " * (len(wanted) < len(results) - 1)

    def sent(kind: Kind, values: Sequence[UOp], op: str = "sum") -> list[UOp]:
        adjoint = replace(request, kind=kind, op=op, label=f"the gradient of {which}{request.label}", backward=0)
        return collective(adjoint, node.src[0], values)[1:]

    def extremum() -> list[UOp]:
        """Ranks that tie share the gradient."""
        hits = [node.src[number].eq(results[number]) for number in wanted]
        sums = sent(
            "all_reduce", [*given, *(nodes.widen(hit.cast(x.dtype)) for hit, x in zip(hits, given, strict=True))]
        )
        triples = zip(hits, sums, sums[len(hits) :], strict=False)
        return [hit.where((nodes.widen(total) / ties).cast(total.dtype), 0) for hit, total, ties in triples]

    rules: dict[Kind, Callable[[], list[UOp]]] = {
        "all_reduce": extremum if request.op in ("max", "min") else lambda: sent("all_reduce", given, request.op),
        "all_gather": lambda: [reduced(each, "sum") for each in sent("all_to_all", given)],
        "all_to_all": lambda: sent("all_to_all", given),
        "broadcast": lambda: [
            each if request.is_root else nodes.stored(zeros(each), after=[each]) for each in sent("all_reduce", given)
        ],
    }
    return rules[request.kind]()


def batch_collective(node: UOp, sources: list[UOp], size: Index) -> UOp:
    """One call for the whole batch, whose axis goes behind that of the ranks."""
    request: Request = node.arg.request
    batched = list(map(is_stacked, sources[1:], node.src[1:]))

    def swapped(values: Sequence[UOp], *kinds: Kind) -> list[UOp]:
        pairs = zip(values, batched, strict=True)
        return [swapaxes(x, 0, 1) if stacked and request.kind in kinds else x for x, stacked in pairs]

    turn, *results = collective(request, sources[0], swapped(sources[1:], "all_to_all"))
    return sink([turn, *swapped(results, "all_to_all", "all_gather")])
