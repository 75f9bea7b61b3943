"""Operations over all ranks. Each call is one node, which decomposes into an agreement and transfers of buckets.

Transfers only move bytes. An all-reduce sends each rank its share of every rank's bucket, reduces that in a kernel, and
gathers the shares. So every dtype works, and each element is computed once, which gives all ranks the same bits.

A call takes and gives the *turn*, an int64 that counts the calls so far. It keeps equal calls apart and unread ones
alive, and the ranks compare it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from jitgrad.ir import DType, Ops, UOp
from jitgrad.ir.affine import ceil_div
from jitgrad.ir.payloads import Call, Index, Shape, Span, Transfer
from jitgrad.ir.shapes import element_count
from jitgrad.ir.uop import sink
from jitgrad.ops import nodes
from jitgrad.ops.control import call, function_of, zeros

BUCKET_BYTES, MESSAGE_BYTES = 1 << 20, 128 << 10
"""A bucket is closed once it has this many bytes, and this many for each rank. A message then takes longer than its
latency on a 10 Gbit/s link, while a model of a million weights still has several buckets to overlap."""

REDUCTIONS = {"sum": Ops.ADD, "mean": Ops.ADD, "max": Ops.MAX, "min": Ops.MIN}

Kind = Literal["all_reduce", "all_gather", "all_to_all", "broadcast"]


@dataclass(frozen=True)
class Request:
    """`all_gather` adds an axis of ranks in front, and `all_to_all` sends each rank its slice along such an axis."""

    kind: Kind
    ranks: int
    label: str
    """The call in the user's terms."""
    op: str = "sum"
    root: int = 0
    is_root: bool = False
    backward: int = 0
    """Numbers the backward pass of a trace, if the values are all gradients that it gave."""


@dataclass(frozen=True)
class Collective(Call):
    """The first source and result are the turn. `function` gives only the results' types."""

    request: Request

    def decompose(self, *sources: UOp) -> UOp:
        (turn, *values), request = sources, self.request
        merges = request.kind in ("all_reduce", "broadcast")
        buckets = _buckets(values, max(BUCKET_BYTES, request.ranks * MESSAGE_BYTES) if merges else 0)
        parts = [[values[number] for number in bucket] for bucket in buckets]
        sent = [_packed(each, request.ranks if request.kind == "all_reduce" else 1) for each in parts]
        tensors = tuple(tuple((part.dtype.name, part.shape) for part in each) for each in parts)
        agreement = Transfer("agree", (), label=request.label, tensors=tensors)
        chain = [UOp(Ops.COLLECTIVE, turn.dtype, (turn, *sent[:1], turn), agreement)]

        def transfer(value: UOp, how: Transfer) -> UOp:
            chain.append(UOp(Ops.COLLECTIVE, value.dtype, (chain[-1], value), how))
            return chain[-1]

        arrived = list(_TRANSFERS[request.kind](request, sent, transfer))
        results = dict(enumerate(self.function.results[1:]))
        for bucket, whole in zip(buckets, arrived, strict=True):
            # No reader comes before the last transfer has started, since it would wait for its own.
            whole = whole if whole is chain[-1] else nodes.stored(whole, after=chain[-1:])
            results.update(zip(bucket, _unpacked(whole, [results[number].shape for number in bucket]), strict=True))
        return sink([nodes.stored(chain[0], after=chain[-1:]), *results.values()])


def collective(request: Request, turn: UOp, values: Sequence[UOp]) -> list[UOp]:
    """The next turn, and then the result for each value."""
    added = (request.ranks,) * (request.kind == "all_gather")
    types = function_of(lambda params: [params[0], *(zeros(each, added) for each in params[1:])], [turn, *values])
    return call(Collective((), types, request), [turn, *values])


def reduced(stack: UOp, op: str) -> UOp:
    """Over the first axis, which goes."""
    total = nodes.mean(nodes.widen(stack), (0,)) if op == "mean" else nodes.reduce(REDUCTIONS[op], stack, (0,))
    return nodes.drop_axes(total.cast(stack.dtype), (0,))


def _buckets(values: Sequence[UOp], full_bytes: int) -> list[list[int]]:
    """The numbers of the values that travel together, last first as a backward pass gives them. They follow from the
    shapes and dtypes alone, so all ranks find the same. A large value, or one of run-time size, goes by itself."""
    buckets: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for number, value in reversed(list(enumerate(values))):
        size = element_count(value.shape) * value.dtype.itemsize
        if not isinstance(size, int) or size >= full_bytes:
            buckets.append([number])
            continue
        bucket, filled = filling.pop(value.dtype, ([], 0))
        bucket.append(number)
        if filled + size >= full_bytes:
            buckets.append(bucket)
        else:
            filling[value.dtype] = bucket, filled + size
    return buckets + [bucket for bucket, _ in filling.values()]


def _packed(parts: Sequence[UOp], shares: int) -> UOp:
    """The parts end to end, with zeros to make the shares equal. A lone part that needs none stays as it is."""
    count: Index = sum(element_count(part.shape) for part in parts)
    padded = ceil_div(count, shares) * shares
    if len(parts) == 1 and padded == count:
        return parts[0]
    if not isinstance(count, int):
        return nodes.pad(nodes.flatten(parts[0]), {0: Span(0, 1, padded)})
    return nodes.concat([*map(nodes.flatten, parts), nodes.full((padded - count,), 0, parts[0].dtype)], 0)


def _unpacked(whole: UOp, shapes: Sequence[Shape]) -> Iterator[UOp]:
    start: Index = 0
    for shape in shapes:
        part = nodes.narrow(nodes.flatten(whole), 0, start, count := element_count(shape))
        yield whole if whole.shape == shape and len(shapes) == 1 else nodes.reshape(part, shape)
        start = start + count


Send = Callable[[UOp, Transfer], UOp]


def _all_reduce(request: Request, sent: Sequence[UOp], transfer: Send) -> Iterator[UOp]:
    """A bucket's shares are reduced once the next bucket is on its way, so they travel while that is computed."""
    shapes = ((request.ranks, ceil_div(element_count(each.shape), request.ranks)) for each in sent)
    shares = (transfer(each, Transfer("exchange", shape)) for each, shape in zip(sent, shapes, strict=True))
    following = next(shares, None)
    for each in sent:
        current, following = following, next(shares, None)
        assert current is not None
        yield transfer(reduced(current, request.op), Transfer("gather", each.shape))


def _one_each(describe: Callable[[Request, Shape], Transfer]) -> Callable[..., Iterator[UOp]]:
    return lambda request, sent, transfer: (transfer(each, describe(request, each.shape)) for each in sent)


_TRANSFERS: dict[Kind, Callable[[Request, Sequence[UOp], Send], Iterator[UOp]]] = {
    "all_reduce": _all_reduce,
    "all_gather": _one_each(lambda request, shape: Transfer("gather", (request.ranks, *shape))),
    "all_to_all": _one_each(lambda request, shape: Transfer("exchange", shape)),
    "broadcast": _one_each(lambda request, shape: Transfer("broadcast", shape, request.root)),
}
